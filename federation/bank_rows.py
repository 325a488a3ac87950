"""A bank's private rows, in memory or in chunks, with the forms of them that several requests share."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import AccountIndex
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.histograms import Edges, compute_histograms
from dpxfin.datasets.stored_table import StoredTable
from dpxfin.datasets.table import Table
from dpxfin.mechanisms import NoiseStream
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.spec import implements

SUBSAMPLE_ROWS = 1 << 20  # about this many rows of a bank stay in memory for DP-SGD
SUBSAMPLE_FLOATS = 1 << 26
MIN_SUBSAMPLE_BATCHES = 64

type ClassRates = tuple[float, float]  # of negatives and positives
type PrivateRows = BankRows | StoredBankRows


class BankRows:
    """One bank's rows in memory. They may serve several runs.

    Args:
        values: The raw features, shape [rows, raw features].
        labels: The label of each row.
        account_hashes: Each row's account or customer, if that is the unit. The rows must then be in the order of
            `Table.sort_by_account`.
    """

    def __init__(
        self, values: NDArray[np.float32], labels: NDArray[np.bool_], account_hashes: NDArray[np.uint64] | None = None
    ) -> None:
        self.values, self.labels, self.account_hashes = values, labels, account_hashes
        self.accounts = None if account_hashes is None else AccountIndex.from_sorted_rows(account_hashes, labels)
        self.input_count, self.has_accounts = int(values.shape[1]), account_hashes is not None
        self._encoded: tuple[tuple[bytes, bytes], TrainingRows] | None = None

    def read_chunks(self) -> Iterator["BankRows"]:
        """Yield the rows as one chunk."""
        yield self

    @implements("TRN-2")
    def count_classes(self) -> NDArray[np.int64]:
        """Return the exact class counts: one histogram, to which each unit adds 1."""
        return np.bincount(self.labels, minlength=2) if self.accounts is None else self.accounts.count_accounts_by_bin()

    @implements("TRN-2")
    def compute_histograms(self, edges: Edges) -> NDArray[np.int64]:
        """Return the exact histograms for `edges`, concatenated. Each unit adds 1 to one bin of each."""
        return compute_histograms(self._unit_values, edges)

    def encode_rows(self, encoding: Encoding) -> TrainingRows:
        """Return the rows as DP-SGD reads them. The result for the latest `encoding` is cached."""
        key = encoding.sources.tobytes(), encoding.shapes.tobytes()
        if self._encoded is None or self._encoded[0] != key:
            self._encoded = key, TrainingRows.from_raw_features(self.values, self.labels, encoding, self.accounts)
        return self._encoded[1]

    @cached_property
    def unit_indices(self) -> NDArray[np.intp] | None:
        """The index of each row's account or customer, ascending. None if the unit is one row."""
        if (accounts := self.accounts) is None:
            return None
        return np.arange(len(accounts.starts)).repeat(accounts.negative_counts + accounts.positive_counts)

    @cached_property
    def _unit_values(self) -> NDArray[np.float32]:
        return self.values if self.accounts is None else self.values[self.accounts.select_representative_rows()]


@implements("SCL-1")
class StoredBankRows:
    """One bank's rows, of which one chunk at a time is in memory. Its counts equal those of `BankRows`.

    Args:
        table: At least one row, in chunks of whole units in the order of `Table.sort_by_account`.
    """

    def __init__(self, table: StoredTable) -> None:
        self._table, self.input_count, self.has_accounts = table, table.input_count, table.schema.unit != "transaction"

    def read_chunks(self) -> Iterator[BankRows]:
        """Yield chunks of whole units."""
        return (BankRows(chunk.values, chunk.labels, chunk.accounts) for chunk in self._table.read_chunks())

    def count_classes(self) -> NDArray[np.int64]:
        """Return the sum of `BankRows.count_classes` over the chunks."""
        return np.asarray(sum(chunk.count_classes() for chunk in self.read_chunks()))

    def compute_histograms(self, edges: Edges) -> NDArray[np.int64]:
        """Return the sum of `BankRows.compute_histograms` for `edges` over the chunks."""
        return np.asarray(sum(chunk.compute_histograms(edges) for chunk in self.read_chunks()))


def create_bank_rows(table: Table | StoredTable) -> PrivateRows:
    """Wrap the rows of `table`, which must be in the order of `Table.sort_by_account`."""
    return BankRows(table.values, table.labels, table.accounts) if isinstance(table, Table) else StoredBankRows(table)


@implements("SCL-2")
def choose_keep_rates(
    sample_rates: ClassRates, expected_batch_size: float, max_sample_rate: float, input_count: int
) -> tuple[ClassRates, ClassRates]:
    """Split DP-SGD's sample rates into one subsample for the run and a sample of it for each step. No row is read.

    Args:
        sample_rates: The requested rates.
        expected_batch_size: The requested batch size. Its ratio to the rates estimates the bank's size.
        max_sample_rate: The rate at which the plan accounts for a step.
        input_count: The number of raw features in a row.

    Returns:
        The rates at which rows are kept, and the rates at which a step samples the kept rows. Their products are
        `sample_rates`, and no rate of a step exceeds `max_sample_rate`.

    >>> choose_keep_rates((1 / 1024, 1 / 8), expected_batch_size=4096, max_sample_rate=0.2, input_count=9)
    ((0.25, 1.0), (0.00390625, 0.125))
    """
    row_count = min(SUBSAMPLE_ROWS, SUBSAMPLE_FLOATS / input_count)
    batch_count = max(row_count / expected_batch_size, MIN_SUBSAMPLE_BATCHES, 1 / max_sample_rate)
    negative, positive = (
        (rate * batch_count, min(1 / batch_count, max_sample_rate)) if 0 < rate * batch_count < 1 else (1.0, rate)
        for rate in sample_rates
    )
    return (negative[0], positive[0]), (negative[1], positive[1])


@implements("SCL-2")
def subsample_rows(rows: PrivateRows, keep_rates: ClassRates, stream: NoiseStream) -> BankRows:
    """Keep each row independently, in one pass. The accountant assumes no amplification from it.

    Args:
        rows: A bank's rows.
        keep_rates: The probabilities of keeping a negative and a positive row.
        stream: The source of secret randomness.

    Returns:
        The kept rows, in memory.
    """
    if isinstance(rows, BankRows) and min(keep_rates) >= 1:
        return rows
    values, labels, hashes = [], [], []
    for chunk in rows.read_chunks():
        kept: slice | NDArray[np.intp] = slice(None)
        if min(keep_rates) < 1:
            rates = np.where(chunk.labels, keep_rates[1], keep_rates[0])
            kept = np.flatnonzero(stream.sample_uniforms(len(rates)) < rates)
        values.append(chunk.values[kept])
        labels.append(chunk.labels[kept])
        if chunk.account_hashes is not None:
            hashes.append(chunk.account_hashes[kept])
    kept_values, kept_labels = np.concatenate(values), np.concatenate(labels)
    if not hashes:
        return BankRows(kept_values, kept_labels)
    values.clear()
    kept_hashes = np.concatenate(hashes)
    order = np.lexsort((kept_labels, kept_hashes))  # stable, so each unit's rows keep their canonical order
    return BankRows(kept_values.take(order, axis=0), kept_labels[order], kept_hashes[order])

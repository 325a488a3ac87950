"""The split of one table into simulated banks and held-out rows, in memory or as a stream."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets import partitions
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.schema import Schema
from dpxfin.datasets.stored_table import StoredTable
from dpxfin.datasets.table import Table, require_both_classes
from dpxfin.federation.settings import TrainingSettings
from dpxfin.mechanisms import keyed_generator
from dpxfin.runtime.batch_spool import BatchSpool
from dpxfin.runtime.threads import map_ahead
from dpxfin.spec import implements


@dataclass(frozen=True)
class Consortium:
    """One table, split among simulated banks.

    Attributes:
        banks: Each bank's training rows, by name.
        test: The held-out rows.
        test_banks: The index of the bank to which each held-out row would go.
    """

    banks: Mapping[str, Table]
    test: Table
    test_banks: NDArray[np.int64]

    @property
    def schema(self) -> Schema:
        """The schema that all rows share."""
        return self.test.schema


@dataclass(frozen=True)
class StoredConsortium:
    """A table of any size, split among simulated banks.

    Attributes:
        banks: Each bank's training rows, by name.
        test: The held-out rows.
    """

    banks: Mapping[str, StoredTable]
    test: StoredTable


class _ChunkSplitter:
    """Splits the consecutive chunks of a table as if they were one, and validates the split after the last."""

    def __init__(self, settings: TrainingSettings, key: bytes, *, has_test_table: bool) -> None:
        if has_test_table and settings.split_date is not None:
            raise DataError("give a test file or a split date, not both")
        self._settings, self._key, self._has_test_table = settings, key, has_test_table
        self._row_rngs: dict[str, np.random.Generator] = {}
        self._row_count = self._positive_count = 0
        self._time_range = np.inf, -np.inf

    def assign_banks(self, chunk: Table) -> partitions.BankAssignment:
        settings, rng = self._settings, keyed_generator(self._key, "partition")
        return partitions.assign_banks(
            chunk,
            rng,
            partition=settings.partition,
            banks=settings.banks,
            concentration=settings.concentration,
            row_rng=self._row_rngs.setdefault("partition", rng),
        )

    def select_held_out_rows(self, chunk: Table) -> NDArray[np.bool_]:
        self._row_count += len(chunk)
        self._positive_count += chunk.positive_count
        if self._has_test_table:
            return np.zeros(len(chunk), dtype=bool)
        if self._settings.split_date is not None and chunk.times is not None:
            first, last = self._time_range
            self._time_range = chunk.times.min(initial=first), chunk.times.max(initial=last)
        rng = keyed_generator(self._key, "split")
        return partitions.select_held_out_rows(
            chunk, rng, split_date=self._settings.split_date, row_rng=self._row_rngs.setdefault("split", rng)
        )

    def validate_split(self, name: str, schema: Schema, bank_sizes: Mapping[str, int]) -> None:
        require_both_classes(name, schema, self._row_count, self._positive_count)
        if self._settings.split_date is not None:
            partitions.require_split_date_within(name, self._settings.split_date, *self._time_range)
        partitions.require_training_rows(name, bank_sizes)


def create_consortium(table: Table, settings: TrainingSettings, key: bytes, test: Table | None = None) -> Consortium:
    """Split a table into training and held-out rows, and partition the training rows among banks.

    Args:
        table: All rows.
        settings: The partition, the number of banks and the split date.
        key: The key of the random split and partition.
        test: Held-out rows. If given, all of `table` is used for training.

    Raises:
        DataError: If both `test` and a split date are given, the table lacks a class, or a bank has no rows.
    """
    splitter = _ChunkSplitter(settings, key, has_test_table=test is not None)
    assignment, is_held_out = splitter.assign_banks(table), splitter.select_held_out_rows(table)
    rows_by_bank = assignment.group_rows(~is_held_out)
    splitter.validate_split(table.name, table.schema, {name: len(rows) for name, rows in rows_by_bank.items()})
    if test is None:
        test, test_banks = table.select(np.flatnonzero(is_held_out)), assignment.bank_indices[is_held_out]
    else:
        test_banks = _ChunkSplitter(settings, key, has_test_table=True).assign_banks(test).bank_indices
    tables = map_ahead(table.sort_by_account, rows_by_bank.values())
    return Consortium(dict(zip(rows_by_bank, tables, strict=True)), test, test_banks)


@implements("SCL-1")
def store_consortium(
    chunks: Iterable[Table],
    settings: TrainingSettings,
    key: bytes,
    spool: BatchSpool,
    test_chunks: Iterable[Table] | None = None,
) -> StoredConsortium:
    """Compute the split of `create_consortium` in one pass over a table, and store the rows.

    Args:
        chunks: At least one chunk of whole units, as from `read_table_chunks`.
        settings: The partition, the number of banks and the split date.
        key: The key of the random split and partition.
        spool: Receives the rows.
        test_chunks: Held-out rows. If given, all of `chunks` are used for training.

    Raises:
        DataError: As for `create_consortium`.
    """
    splitter = _ChunkSplitter(settings, key, has_test_table=test_chunks is not None)
    banks: dict[str, StoredTable] = {}
    test = None
    for chunk in chunks:
        assignment, is_held_out = splitter.assign_banks(chunk), splitter.select_held_out_rows(chunk)
        chunk = replace(chunk, times=None, senders=None)
        if test is None:
            banks = {name: StoredTable(chunk.name, chunk.schema, spool) for name in assignment.names}
            test = StoredTable(chunk.name, chunk.schema, spool)
        test.append(chunk.select(np.flatnonzero(is_held_out)))
        chunk = replace(chunk, row_indices=None)
        for name, rows in assignment.group_rows(~is_held_out).items():
            banks[name].append(chunk.sort_by_account(rows))
        del chunk  # before the next one is computed
    assert test is not None
    splitter.validate_split(test.name, test.schema, {name: len(rows) for name, rows in banks.items()})
    for chunk in test_chunks or ():
        test.append(chunk)
    return StoredConsortium(banks, test)

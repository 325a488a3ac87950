"""A simulated table, generated one batch at a time so that its rows are never all in memory."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import batched
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dpxfin.datasets.amlworld import HEADER
from dpxfin.datasets.simulator.accounts import AccountPopulation, generate_accounts
from dpxfin.datasets.simulator.exports import DEFAULT_BANK_COUNT, EXPORT_SCHEMA, ExportConverter, format_export_csv
from dpxfin.datasets.simulator.laundering import (
    AttemptGroup,
    flatten_attempts,
    generate_attempts,
    generate_isolated_laundering,
)
from dpxfin.datasets.simulator.legitimate import generate_background_payments, generate_launderer_transfers
from dpxfin.datasets.simulator.payments import PaymentRecords, create_conversions, shuffle_payments
from dpxfin.datasets.simulator.profile import HUB_POSITIVE_COUNT, PATTERN_POSITIVE_COUNT, POSITIVE_COUNT, PREVALENCE
from dpxfin.datasets.simulator.serialization import ARROW_SCHEMA, build_record_batch, format_csv_rows
from dpxfin.runtime.files import require_new_path, stage_output

if TYPE_CHECKING:
    import pandas as pd

MIN_ROWS = 100
MAX_ROWS = 100_000_000
MAX_PREVALENCE = 0.5
MAX_POSITIVES = 5_000_000  # laundering payments, unlike background payments, are held in memory
_BATCH_SIZE = 250_000


@dataclass(frozen=True)
class _BatchPlan:
    """One batch's precomputed payments, and the arguments that generate its background payments."""

    precomputed: PaymentRecords
    negative_count: int
    hub_positive_count: int
    seed: np.random.SeedSequence


@dataclass(frozen=True, eq=False)
class Simulation:
    """A simulated table in AMLworld's layout, as returned by `simulate`.

    It stores the accounts and the laundering payments, and regenerates identical background payments on every read.

    Attributes:
        rows: The number of rows.
        positives: The number of rows that are labelled as laundering.
    """

    rows: int
    positives: int
    _accounts: AccountPopulation = field(repr=False)
    _attempt_groups: tuple[AttemptGroup, ...] = field(repr=False)
    _batch_plans: tuple[_BatchPlan, ...] = field(repr=False)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Generate the rows in shuffled order.

        Yields:
            Batches of at most 250,000 rows. Ids are text, and the second account column is named "Account.1".
        """
        for plan in self._batch_plans:
            rng = np.random.default_rng(plan.seed)
            background = generate_background_payments(
                rng, self._accounts, negative_count=plan.negative_count, hub_positive_count=plan.hub_positive_count
            )
            payments = shuffle_payments(rng, np.concatenate([background, plan.precomputed]))
            yield build_record_batch(self._accounts, payments)

    def to_frame(self) -> "pd.DataFrame":
        """Return all rows as one DataFrame, with the columns and the order of `batches`."""
        frame: pd.DataFrame = pa.Table.from_batches(self.batches(), ARROW_SCHEMA).to_pandas()
        return frame

    def write(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write all rows to a file atomically.

        Args:
            path: The output file. Its suffix selects the format: .csv (IBM's format), .csv.gz or .parquet.
            overwrite: Whether an existing file may be replaced.

        Raises:
            ValueError: The suffix is unsupported, `path` is inside a release, or it exists and may not be replaced.
        """
        _write_table(Path(path), ARROW_SCHEMA, self.batches(), self._generate_csv_chunks(), overwrite)

    def to_exports(self, banks: int = DEFAULT_BANK_COUNT) -> "pd.DataFrame":
        """Return the payments as bank exports, with an outgoing and an incoming row for each.

        Args:
            banks: The number of institutions, from 1 to 250.

        Returns:
            All institutions' rows, with the columns of `EXPORT_SCHEMA` and in the order of `batches`.

        Raises:
            ValueError: `banks` is out of range.
        """
        frame: pd.DataFrame = pa.Table.from_batches(self._generate_exports(banks), EXPORT_SCHEMA).to_pandas()
        return frame

    def write_exports(self, path: str | Path, *, banks: int = DEFAULT_BANK_COUNT, overwrite: bool = False) -> None:
        """Write the rows of `to_exports` to a file atomically.

        Args:
            path: The output file. Its suffix selects the format: .csv, .csv.gz or .parquet.
            banks: The number of institutions, from 1 to 250.
            overwrite: Whether an existing file may be replaced.

        Raises:
            ValueError: `banks` is out of range, or `write` would reject `path`.
        """
        batches = self._generate_exports(banks)
        _write_table(Path(path), EXPORT_SCHEMA, batches, format_export_csv(batches), overwrite)

    def write_patterns(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write every laundering attempt and its typology atomically, in the format of IBM's pattern files.

        Args:
            path: The output file.
            overwrite: Whether an existing file may be replaced.

        Raises:
            ValueError: `path` is inside a release, or it exists and may not be replaced.
        """
        path = Path(path)
        require_new_path(path, overwrite=overwrite)
        with stage_output(path) as temporary_path, temporary_path.open("w", encoding="ascii", newline="\n") as file:
            for group in self._attempt_groups:
                name, suffix = group.typology.name, group.typology.header_suffix.format(group.size)
                text = format_csv_rows(build_record_batch(self._accounts, group.payments.ravel())).to_pybytes().decode()
                for lines in batched(text.splitlines(keepends=True), group.payments.shape[1]):
                    file.write(f"BEGIN LAUNDERING ATTEMPT - {name}{suffix}\n")
                    file.writelines([*lines, f"END LAUNDERING ATTEMPT - {name}\n\n"])

    def _generate_exports(self, bank_count: int) -> Iterator[pa.RecordBatch]:
        return map(ExportConverter(bank_count, len(self._accounts.ids)).convert_batch, self.batches())

    def _generate_csv_chunks(self) -> Iterator[bytes | memoryview]:
        yield f"{','.join(HEADER)}\n".encode()
        for batch in self.batches():
            yield memoryview(format_csv_rows(batch))


def _write_table(
    path: Path,
    schema: pa.Schema,
    batches: Iterator[pa.RecordBatch],
    csv_chunks: Iterator[bytes | memoryview],
    overwrite: bool,
) -> None:
    """Write `batches` as Parquet, or `csv_chunks`, as the suffix of `path` selects."""
    name = path.name.lower()
    if not name.endswith((".csv", ".csv.gz", ".parquet")):
        raise ValueError(f"the output path must end in .csv, .csv.gz or .parquet, got {path}")
    require_new_path(path, overwrite=overwrite)
    with stage_output(path) as temporary_path, temporary_path.open("wb") as file:
        if name.endswith(".parquet"):
            from pyarrow.parquet import ParquetWriter

            with ParquetWriter(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
        elif name.endswith(".gz"):
            # The gzip header omits the file name and the time, so that the seed determines every byte.
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as gzip_file:
                gzip_file.writelines(csv_chunks)
        else:
            file.writelines(csv_chunks)


def simulate(rows: int, *, seed: int | None = None, prevalence: float = PREVALENCE) -> Simulation:
    """Simulate a table of payments with the statistics of AMLworld's HI-Small.

    Args:
        rows: The exact number of rows, from 100 to 100 million.
        seed: A non-negative integer that determines every row. None takes a seed from the operating system.
        prevalence: The fraction of rows that are laundering, from 0 to 0.5. The default is HI-Small's, 0.00102.
            Any value above 0 gives at least one positive.

    Returns:
        The table, which can be iterated, converted to a DataFrame or written to a file.

    Raises:
        ValueError: An argument is out of range, or the table would have more than 5 million positives.

    >>> simulate(100_000, seed=1)
    Simulation(rows=100000, positives=102)
    """
    _validate_arguments(rows, seed, prevalence)
    rows = int(rows)
    positive_count = max(round(rows * prevalence), int(prevalence > 0))
    if positive_count > MAX_POSITIVES:
        raise ValueError(
            f"rows * prevalence must be at most {MAX_POSITIVES:,} positives, got {positive_count:,}. "
            "Lower rows or prevalence."
        )
    batch_sizes = np.diff(np.r_[0:rows:_BATCH_SIZE, rows])
    root_seed, *batch_seeds = np.random.SeedSequence(seed).spawn(1 + len(batch_sizes))
    rng = np.random.default_rng(root_seed)

    accounts = generate_accounts(rng, rows)
    attempt_groups = generate_attempts(rng, accounts, round(positive_count * PATTERN_POSITIVE_COUNT / POSITIVE_COUNT))
    pattern_payments = flatten_attempts(attempt_groups)
    hub_positive_count = round(positive_count * HUB_POSITIVE_COUNT / POSITIVE_COUNT)
    isolated = generate_isolated_laundering(rng, accounts, positive_count - len(pattern_payments) - hub_positive_count)
    laundering = np.concatenate([pattern_payments, isolated])
    transfers = generate_launderer_transfers(rng, accounts, laundering)
    negatives = np.concatenate(
        [create_conversions(accounts, laundering), transfers, create_conversions(accounts, transfers)]
    )
    precomputed = shuffle_payments(rng, np.concatenate([laundering, negatives[: rows - positive_count]]))

    # Hypergeometric counts make every row index equally likely to be a positive.
    precomputed_counts = rng.multivariate_hypergeometric(batch_sizes, len(precomputed))
    hub_counts = rng.multivariate_hypergeometric(batch_sizes - precomputed_counts, hub_positive_count)
    negative_counts = batch_sizes - precomputed_counts - hub_counts
    chunks = np.split(precomputed, precomputed_counts.cumsum()[:-1])
    batch_plans = map(_BatchPlan, chunks, negative_counts.tolist(), hub_counts.tolist(), batch_seeds)
    return Simulation(rows, positive_count, accounts, attempt_groups, tuple(batch_plans))


def _validate_arguments(rows: object, seed: object, prevalence: object) -> None:
    if not isinstance(rows, Integral) or not MIN_ROWS <= int(rows) <= MAX_ROWS:
        raise ValueError(f"rows must be an integer from {MIN_ROWS} to {MAX_ROWS:,}, got {rows!r}")
    if seed is not None and (not isinstance(seed, Integral) or int(seed) < 0):
        raise ValueError(f"seed must be a non-negative integer, got {seed!r}")
    if not isinstance(prevalence, Real) or not 0 <= float(prevalence) <= MAX_PREVALENCE:
        raise ValueError(f"prevalence must be a fraction of rows from 0 to {MAX_PREVALENCE}, got {prevalence!r}")

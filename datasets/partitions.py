"""Assignment of rows to banks, and the train/test split.

A privacy unit's assignment depends only on that unit, public settings and independent randomness.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import sample_account_uniforms
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.readers.times import parse_split_date
from dpxfin.datasets.table import Table
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector

Partition = Literal["bank", "iid", "dirichlet"]
DEFAULT_BANK_COUNT = 5
MAX_BANKS = 250
HELD_OUT_FRACTION = 0.3


@dataclass(frozen=True)
class BankAssignment:
    """A partition of a table's rows among banks.

    Attributes:
        names: The bank names.
        bank_indices: Each row's index into `names`, shape [row_count].
    """

    names: tuple[str, ...]
    bank_indices: NDArray[np.int64]

    def group_rows(self, is_selected: NDArray[np.bool_]) -> dict[str, Indices]:
        """Return the ascending indices of the rows in the mask `is_selected`, by bank name."""
        keys = np.where(is_selected, self.bank_indices, len(self.names)).astype(np.uint16)
        stops = np.bincount(keys, minlength=len(self.names)).cumsum()[: len(self.names)]
        return dict(zip(self.names, np.split(np.argsort(keys, kind="stable"), stops)[:-1], strict=True))


@implements("TRN-3")
def select_held_out_rows(
    table: Table, rng: np.random.Generator, *, split_date: str | None = None, row_rng: np.random.Generator | None = None
) -> NDArray[np.bool_]:
    """Select the test rows, by date or by a Bernoulli sample of privacy units.

    Args:
        table: The rows to split.
        rng: The random generator. It is unused if `split_date` is set.
        split_date: The first date of the test period. None holds out each unit with probability `HELD_OUT_FRACTION`.
        row_rng: As in `assign_banks`.

    Returns:
        A mask that is true for test rows, shape [row_count].

    Raises:
        DataError: `split_date` is malformed, or it is set and the table has no time column.
    """
    if split_date is None:
        return _sample_unit_uniforms(table, rng, row_rng) < HELD_OUT_FRACTION
    if table.times is None:
        raise DataError(f"split_date requires a time column, but {table.name} has none. Set `time` under [data].")
    return table.times >= parse_split_date(split_date)


def require_split_date_within(name: str, split_date: str, first_time: float, last_time: float) -> None:
    """Raise `DataError` if `split_date` leaves a side of the table `name` empty, given `first_time` and `last_time`."""
    if not first_time < parse_split_date(split_date) <= last_time:
        first, last = (np.datetime64(int(seconds), "s") for seconds in (first_time, last_time))
        raise DataError(f"split_date {split_date} is outside {name}, which runs from {first} to {last}")


@implements("TRN-3")
def assign_banks(
    table: Table,
    rng: np.random.Generator,
    *,
    partition: Partition | None = None,
    banks: int | None = None,
    concentration: float = 1.0,
    row_rng: np.random.Generator | None = None,
) -> BankAssignment:
    """Assign each privacy unit to a bank.

    Args:
        table: The rows to partition.
        rng: The random generator.
        partition: "bank" uses the sending bank, "iid" samples a bank uniformly, and "dirichlet" samples it from a
            separate distribution for each class. None selects "bank" if the table has a bank column, and else "iid".
        banks: The number of banks. None selects the length of `bank_names` when partitioning by those, and else
            `DEFAULT_BANK_COUNT`.
        concentration: The Dirichlet parameter α. Smaller values give more label skew.
        row_rng: For a later chunk of a table, the `rng` of its first chunk, which goes on to sample each transaction.
            `rng` then starts in the same state for every chunk.

    Returns:
        The bank names, and each row's bank.

    Raises:
        DataError: The partition is "bank", and the table has no bank column or `bank_names` has another length.
    """
    if partition == "bank" or (partition is None and table.senders is not None):
        return _partition_by_sender(table, banks)
    bank_count = banks or DEFAULT_BANK_COUNT
    class_distributions = np.full((2, bank_count), 1 / bank_count)
    if partition == "dirichlet":
        class_distributions = rng.dirichlet(np.full(bank_count, concentration), size=2)
    samples = _sample_unit_uniforms(table, rng, row_rng)
    negative_banks, positive_banks = (np.searchsorted(cdf[:-1], samples) for cdf in class_distributions.cumsum(axis=1))
    unit_labels = table.labels if table.accounts is None else np.isin(table.accounts, table.accounts[table.labels])
    return BankAssignment(_generate_bank_names(bank_count), np.where(unit_labels, positive_banks, negative_banks))


def group_training_rows(table: Table, assignment: BankAssignment, is_training: NDArray[np.bool_]) -> dict[str, Indices]:
    """Group the training rows by bank.

    Args:
        table: The table, whose name appears in the error message.
        assignment: Each row's bank.
        is_training: A mask that is true for training rows, shape [row_count].

    Returns:
        Row indices by bank name.

    Raises:
        DataError: A bank has no training rows.
    """
    rows_by_bank = assignment.group_rows(is_training)
    require_training_rows(table.name, {name: len(rows) for name, rows in rows_by_bank.items()})
    return rows_by_bank


def require_training_rows(name: str, bank_sizes: Mapping[str, int]) -> None:
    """Raise `DataError` if one of `bank_sizes`, the training rows of the table `name` by bank, is 0."""
    if empty_banks := [bank for bank, row_count in bank_sizes.items() if not row_count]:
        raise DataError(
            f"{name}: {len(bank_sizes)} banks are more than the data allows. Every bank needs a training row, "
            f"but none of the {sum(bank_sizes.values()):,} is assigned to {', '.join(empty_banks[:3])}"
            f"{' and others' * (len(empty_banks) > 3)}. "
            "Lower --banks, use --partition iid, or list the banks in `bank_names` under [data]."
        )


@implements("UNI-1")
def _sample_unit_uniforms(table: Table, rng: np.random.Generator, row_rng: np.random.Generator | None) -> Vector:
    if table.accounts is None:
        return (row_rng or rng).random(len(table))
    return sample_account_uniforms(table.accounts, rng)


def _partition_by_sender(table: Table, bank_count: int | None) -> BankAssignment:
    if table.senders is None:
        raise DataError(f"partition 'bank' requires a bank column, but {table.name} has none. Set `bank` under [data].")
    if names := table.schema.settings.bank_names:
        if bank_count not in (None, len(names)):
            raise DataError(f"banks must be unset or equal the length of bank_names, {len(names)}, got {bank_count}")
        return BankAssignment(names, table.senders.astype(np.int64))
    bank_count = bank_count or DEFAULT_BANK_COUNT
    return BankAssignment(_generate_bank_names(bank_count), (table.senders % bank_count).astype(np.int64))


def _generate_bank_names(bank_count: int) -> tuple[str, ...]:
    return tuple(f"bank-{number}" for number in range(1, bank_count + 1))

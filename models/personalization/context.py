"""The times, parties, amounts and labels from which a bank computes its local features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from dpxfin.datasets.accounts import Hashes, hash_names, mix_bits
from dpxfin.datasets.currencies import read_usd_rates
from dpxfin.datasets.customers import read_directions
from dpxfin.datasets.features.extraction import FeatureExtractor
from dpxfin.datasets.readers import cells
from dpxfin.datasets.readers.sources import Batch, Data
from dpxfin.datasets.schema import Schema, open_table
from dpxfin.datasets.settings import DataSettings
from dpxfin.spec.arrays import Indices, Vector

DAY = 86_400
UNKNOWN_LABEL = -1
UNKNOWN_PARTY = 0
CONTEXT_DTYPES = {
    "times": np.float64,
    "customers": np.uint64,
    "accounts": np.uint64,
    "counterparties": np.uint64,
    "is_incoming": np.bool_,
    "amounts": np.float32,
    "labels": np.int8,
}


class ColumnRoles(BaseModel):
    """The columns that local features and validation read. None or an empty tuple marks an undeclared role.

    Attributes:
        time: The column of payment times.
        clock: The column of times of day, if `time` has only dates.
        customer: The columns that together identify a customer.
        account: The columns that together identify an account.
        counterparty: The columns that together identify a counterparty.
        direction: The column that says whether the account pays or is paid.
        amount: The amount column.
        currency: The column of currency codes, by which amounts are converted to US dollars.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    time: str | None = None
    clock: str | None = None
    customer: tuple[str, ...] = ()
    account: tuple[str, ...] = ()
    counterparty: tuple[str, ...] = ()
    direction: str | None = None
    amount: str | None = None
    currency: str | None = None

    @classmethod
    def from_schema(cls, schema: Schema, overrides: DataSettings) -> Self:
        """Take each role from the release's `schema`, or from the bank's `overrides` if the release has none."""
        declared = overrides.model_dump(exclude_none=True) | schema.settings.model_dump(exclude_none=True)
        roles: dict[str, Any] = {}
        if schema.layout == "amlworld":
            roles = {"time": "Timestamp", "amount": "Amount Paid"}
            roles |= {"account": ("From Bank", "Account"), "counterparty": ("To Bank", "Account.1")}
        single_roles = ("time", "clock", "direction", "amount", "currency")
        roles |= {role: declared[role] for role in single_roles if role in declared}
        roles |= {role: (declared[role],) for role in ("customer", "account", "counterparty") if role in declared}
        return cls(**roles)

    @property
    def cluster_name(self) -> str:
        """The unit that validation resamples: "customer", "account" or "row"."""
        return "customer" if self.customer else "account" if self.account else "row"


@dataclass(frozen=True)
class ContextRows:
    """The role columns of a table, each of shape [row_count]. An undeclared role is all zeros.

    Attributes:
        times: Seconds since 1970.
        customers: Hashes of customer ids, with `UNKNOWN_PARTY` for an empty cell.
        accounts: Hashes of account ids. Without an account column, they equal `customers`.
        counterparties: Hashes of counterparty ids. An id has the same hash as an account and as a counterparty.
        is_incoming: Whether the counterparty pays the account.
        amounts: The inverse hyperbolic sine of the absolute amount, with NaN if it is missing.
        labels: 1, 0 or `UNKNOWN_LABEL`.

    Raises:
        ValueError: A column has the wrong type or shape.
    """

    times: Vector
    customers: Hashes
    accounts: Hashes
    counterparties: Hashes
    is_incoming: NDArray[np.bool_]
    amounts: NDArray[np.float32]
    labels: NDArray[np.int8]

    def __post_init__(self) -> None:
        for name, column in vars(self).items():
            if column.dtype != CONTEXT_DTYPES[name] or column.shape != (self.times.size,):
                raise ValueError(
                    f"{name} must be {np.dtype(CONTEXT_DTYPES[name])} of shape ({self.times.size},), "
                    f"got {column.dtype} of shape {column.shape}"
                )

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts` in order."""
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in CONTEXT_DTYPES})

    def select(self, rows: Indices | NDArray[np.bool_] | slice) -> Self:
        """Return the rows at the indices, mask or slice `rows`."""
        return replace(self, **{name: column[rows] for name, column in vars(self).items()})

    def merge(self, other: Self) -> Self:
        """Append the rows of `other` that are not among these rows. Labels are ignored in the comparison."""
        is_new = ~np.isin(other.compute_row_hashes(), self.compute_row_hashes())
        return self.concatenate([self, other.select(is_new)])

    def compute_row_hashes(self) -> Hashes:
        """Hash each row's time, parties, direction and amount."""
        hashes = mix_bits(self.times.view(np.uint64))
        for column in (self.accounts, self.counterparties, self.is_incoming, self.amounts.view(np.uint32)):
            hashes = mix_bits(hashes ^ column)
        return hashes

    def compute_cluster_codes(self) -> Indices:
        """Number the customers, or else the accounts, from 0. A row with neither is a cluster of its own."""
        parties = np.where(self.customers == UNKNOWN_PARTY, self.accounts, self.customers)
        parties = np.where(parties == UNKNOWN_PARTY, np.arange(len(self), dtype=np.uint64), parties)
        return np.unique(parties, return_inverse=True)[1]


def read_context_rows(data: Data, schema: Schema, roles: ColumnRoles, *, has_labels: bool | None) -> ContextRows:
    """Read the role columns of a table.

    Args:
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        schema: The release's schema, with the table's format settings.
        roles: The columns to read.
        has_labels: True requires the label column, False never reads it, and None reads it if it is present, with
            an empty cell for a label that is not known yet.

    Returns:
        The rows in input order.

    Raises:
        DataError: A column is absent, or a cell does not match its role.
    """
    extractor = FeatureExtractor(open_table(data, schema.settings), schema, mixed_currencies=True)
    find_column = extractor.header.find_column
    if allows_empty := has_labels is None:
        has_labels = bool(extractor.header.match_columns(schema.label))

    def read_seconds(batch: Batch, name: str) -> Vector:
        seconds = extractor.read_times(batch, find_column(name))
        batch.require(find_column(name), ~np.isnan(seconds), "is where a date is needed")
        return seconds

    def read_batch(batch: Batch) -> ContextRows:
        columns: dict[str, Any] = {name: np.zeros(len(batch.rows), dtype) for name, dtype in CONTEXT_DTYPES.items()}
        if roles.time:
            columns["times"] = read_seconds(batch, roles.time)
        if roles.time and roles.clock:
            columns["times"] = columns["times"] // DAY * DAY + read_seconds(batch, roles.clock) % DAY
        parties = {"customers": roles.customer, "accounts": roles.account or roles.customer}
        for field, names in (parties | {"counterparties": roles.counterparty}).items():
            columns[field] = _hash_identifiers(batch, [find_column(name) for name in names])
        if roles.direction:
            columns["is_incoming"] = ~read_directions(batch, find_column(roles.direction))
        if roles.amount:
            amounts = extractor.read_numbers(batch, find_column(roles.amount))
            if roles.currency:
                amounts = amounts * read_usd_rates(batch, find_column(roles.currency))
            columns["amounts"][:] = np.arcsinh(np.abs(np.where(np.isfinite(amounts), amounts, np.nan)))
        columns["labels"][:] = (
            cells.read_label_codes(
                batch, find_column(schema.label), schema.settings.positive, allows_empty=allows_empty
            )
            if has_labels
            else UNKNOWN_LABEL
        )
        return ContextRows(**columns)

    return ContextRows.concatenate([read_batch(extractor.map_values(batch)) for batch in extractor.source.batches()])


def _hash_identifiers(batch: Batch, columns: Sequence[int]) -> Hashes:
    """Hash the ids in `columns` together. A row in which one is empty, such as a cash payment, has no party."""
    hashes, is_empty = np.zeros(len(batch.rows), np.uint64), np.zeros(len(batch.rows), bool)
    for column in columns:
        text = pc.ascii_trim_whitespace(batch.cells[column].cast(pa.string()).fill_null(""))
        is_blank = pc.equal(text, "")
        filled = Batch(batch.source, (batch.names[column],), [pc.if_else(is_blank, "0", text)], batch.rows)
        encoded = cells.read_identifiers(filled, 0).dictionary_encode()
        hashes = mix_bits(hashes) ^ hash_names(encoded.dictionary)[np.asarray(encoded.indices)]
        is_empty |= np.asarray(is_blank)
    return np.where(is_empty, np.uint64(UNKNOWN_PARTY), hashes)

"""Concatenation of raw feature batches, and computation of the history features."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes, encode_names, hash_names, hash_rows, mix_bits
from dpxfin.datasets.customers import count_sides, find_channel_input
from dpxfin.datasets.features.customer_history import (
    CustomerColumns,
    compute_customer_history,
    select_customer_features,
)
from dpxfin.datasets.features.extraction import MISSING, FeatureExtractor, RawFeatures, list_inputs
from dpxfin.datasets.features.history import PaymentColumns, compute_history_features
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.row_keys import hash_strings
from dpxfin.datasets.schema import Schema, normalize_name, open_table
from dpxfin.datasets.unit_partitions import (
    ROW_INDEX,
    get_partition_size,
    partition_by_unit,
    restore_row_order,
    to_numpy,
    to_record_batch,
)
from dpxfin.runtime.threads import map_ahead

PACKED_FIELDS = tuple(attribute.name for attribute in fields(RawFeatures))
_BATCH_FLOAT_COUNT = 1 << 21

type History = Data | Literal[False] | None  # False states that a table has no earlier payments
type Columns = dict[str, NDArray[Any]]  # further columns by name, which stay with their rows


@dataclass(frozen=True)
class JoinedRows:
    """Rows with all their raw features.

    Attributes:
        values: Raw features, history features included, shape [row_count, input_count].
        times: Seconds since 1970, if there is a time column.
        accounts: The hash of each row's account or customer, if that is the privacy unit.
        columns: The caller's further columns.
    """

    values: NDArray[np.float32]
    times: NDArray[np.float64] | None
    accounts: Hashes | None
    columns: Columns = field(default_factory=dict)


def resolve_history(schema: Schema, history: History) -> "Data | None":
    """Check the `history` argument of a function that scores rows.

    Args:
        schema: The model's schema.
        history: Earlier payments, False to state that there are none, or None.

    Returns:
        The earlier payments, or None.

    Raises:
        ValueError: The model has history features and `history` is None, or it has none and `history` is a table.
    """
    if history is None and schema.history:
        raise ValueError(
            f"this model has history features, and without earlier payments every {schema.unit} would appear new. "
            "Give them with --history FILE (history=FILE in Python), or pass --no-history (history=False) if the "
            "table itself holds all the history that there is."
        )
    if history is None or history is False:
        return None
    if not schema.history:
        raise ValueError("this model has no history features, so it has no use for earlier payments")
    return history


def extract_batches(data: Data, schema: Schema, history: History = None) -> Iterator[NDArray[np.float32]]:
    """Extract the raw features of an unlabelled table. Memory does not grow with the table.

    Args:
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        schema: The model's schema.
        history: Earlier payments that history features also read, or False if there are none.

    Returns:
        Arrays of shape [side_count * row_count, input_count], in input order. See `count_sides`.

    Raises:
        ValueError: The table is invalid, or `resolve_history` rejects `history`.
    """
    earlier = resolve_history(schema, history)
    if not schema.history:
        extractor = FeatureExtractor(open_table(data, schema.settings), schema)
        return (part.values for part in map_ahead(extractor.extract_features, extractor.source.batches()))
    return _extract_with_history(data, schema, earlier)


def _extract_with_history(data: Data, schema: Schema, earlier: "Data | None") -> Iterator[NDArray[np.float32]]:
    partitions = join_partitions(((part, {}) for part in extract_parts(data, schema)), schema, earlier)
    first = next(partitions)
    side_count = count_sides(schema)
    batch_size = max(1, _BATCH_FLOAT_COUNT // first.values.shape[1] // side_count) * side_count
    if ROW_INDEX not in first.columns:
        yield from np.split(first.values, range(batch_size, len(first.values), batch_size))
        return
    batches = (to_record_batch({"values": rows.values, **rows.columns}) for rows in chain(iter([first]), partitions))
    del first
    for chunk in restore_row_order(batches, 4 * batch_size):
        values = np.array(to_numpy(chunk["values"]), np.float32)
        yield from np.split(values, range(batch_size, len(values), batch_size))


def join_partitions(
    batches: Iterable[tuple[RawFeatures, Columns]],
    schema: Schema,
    earlier: "Data | None" = None,
    directory: Path | None = None,
) -> Iterator[JoinedRows]:
    """Apply `join_raw_features` to a table of accounts or customers, one partition of whole units at a time.

    Args:
        batches: Each batch's raw features and further columns, in file order.
        schema: The table's schema.
        earlier: Earlier payments that history features also read.
        directory: Where the temporary file of a large table is created.

    Yields:
        A small table as one partition in file order. Each partition of a larger one has the column `ROW_INDEX`.
    """
    batches, earlier_parts = iter(batches), extract_parts(earlier, schema) if schema.history else iter(())
    partition_size = free_size = get_partition_size(len(list_inputs(schema)))
    leading_batches, leading_earlier_parts = [], []
    while free_size >= 0 and (batch := next(batches, None)) is not None:
        leading_batches.append(batch)
        free_size -= len(batch[0].values)
    while free_size >= 0 and (part := next(earlier_parts, None)) is not None:
        leading_earlier_parts.append(part)
        free_size -= len(part.values)
    if free_size >= 0:
        parts, columns = map(list, zip(*_drain(leading_batches), strict=True))
        yield replace(join_raw_features(parts, schema, leading_earlier_parts), columns=concatenate_columns(columns))
        return

    def pack_table() -> Iterator[pa.RecordBatch]:
        row_count = 0
        for part, columns in chain(_drain(leading_batches), batches):
            row_indices = np.arange(row_count, row_count := row_count + len(part.values))
            yield pack_raw_features(part, schema, {**columns, ROW_INDEX: row_indices})

    earlier_batches = (
        pack_raw_features(part, schema, {}) for part in chain(_drain(leading_earlier_parts), earlier_parts)
    )
    tables = [pack_table(), earlier_batches]
    for rows, earlier_rows in partition_by_unit(tables, hash_packed_units, partition_size, directory):
        if rows is not None:
            names = [name for name in rows.schema.names if name not in PACKED_FIELDS]
            yield replace(
                join_packed_rows(rows, schema, earlier_rows), columns={name: to_numpy(rows[name]) for name in names}
            )


def pack_raw_features(part: RawFeatures, schema: Schema, columns: Columns) -> pa.RecordBatch:
    """Convert `part` of a table with `schema`, and further `columns`, to rows that may be separated and reordered."""
    if count_sides(schema) > 1 and schema.history and part.units is not None:
        part = replace(part, counterparties=part.units.take(np.arange(len(part.units)) ^ 1))
    return to_record_batch({**vars(replace(part, senders=None)), **columns})


def hash_packed_units(rows: pa.RecordBatch) -> Hashes:
    """Return a non-cryptographic hash of the unit of each of the packed `rows`."""
    return hash_strings(rows["units"])


def join_packed_rows(rows: pa.RecordBatch, schema: Schema, earlier_rows: "pa.RecordBatch | None") -> JoinedRows:
    """Apply `join_raw_features` to packed `rows` and `earlier_rows` of `schema`, which hold whole units."""

    def unpack_rows(batch: pa.RecordBatch) -> RawFeatures:
        arrays: dict[str, Any] = dict.fromkeys(PACKED_FIELDS)
        for name in set(PACKED_FIELDS).intersection(batch.schema.names):
            arrays[name] = batch[name] if pa.types.is_string(batch[name].type) else to_numpy(batch[name])
        return RawFeatures(**arrays)

    return join_raw_features([unpack_rows(rows)], schema, [] if earlier_rows is None else [unpack_rows(earlier_rows)])


def concatenate_columns(columns: Sequence[Columns]) -> Columns:
    """Concatenate the `columns` of consecutive batches, by name."""
    return {name: np.concatenate([entry[name] for entry in columns]) for name in columns[0]}


def _drain[Item](items: list[Item]) -> Iterator[Item]:
    """Yield the items in order, and drop each from the list so that its memory can be freed."""
    while items:
        yield items.pop(0)


def join_raw_features(
    parts: list[RawFeatures], schema: Schema, earlier_parts: Iterable[RawFeatures] = ()
) -> JoinedRows:
    """Concatenate batches of raw features in memory, and append the history features.

    Args:
        parts: The batches. The list is cleared to free memory early.
        schema: The table's schema.
        earlier_parts: Earlier payments that history features also read.

    Returns:
        The rows of `parts`, in order.
    """
    rows = sum(len(part.values) for part in parts)
    if schema.history:
        parts += earlier_parts
    values = np.concatenate([part.values for part in parts])
    times = _concatenate([part.times for part in parts])
    if parts[0].units is None:
        parts.clear()
        return JoinedRows(values, times, None)
    accounts, names = encode_names([part.units for part in parts])
    hashes = hash_names(names)[accounts[:rows]]
    if schema.history and times is not None and schema.unit == "customer":
        columns = _collect_customer_columns(schema, parts, values, accounts, times)
        parts.clear()
        values = _append_customer_history(schema, values, columns, rows)
    elif schema.history and times is not None:
        parties = None if parts[0].counterparties is None else encode_names([part.counterparties for part in parts])[0]
        parts.clear()
        is_unique = _mask_duplicates(rows, values, accounts, times, parties)
        payments = _build_payments(
            schema,
            values[is_unique],
            accounts[is_unique],
            times[is_unique],
            None if parties is None else parties[is_unique],
        )
        history = compute_history_features(payments)[:rows]
        values = np.hstack([values[:rows], np.fmax(history, np.float32(MISSING), out=history)])
    parts.clear()
    return JoinedRows(values, None if times is None else times[:rows], hashes)


def extract_parts(data: "Data | None", schema: Schema) -> Iterator[RawFeatures]:
    """Yield the raw features, times and accounts of each batch of `data` under `schema`, or nothing for None."""
    if data is not None:
        extractor = FeatureExtractor(open_table(data, schema.settings), schema)
        for part in map_ahead(extractor.extract_with_parties, extractor.source.batches()):
            yield replace(part, senders=None)


def _concatenate[Scalar: np.generic](arrays: list[NDArray[Scalar] | None]) -> NDArray[Scalar] | None:
    return None if arrays[0] is None else np.concatenate([array for array in arrays if array is not None])


def _collect_customer_columns(
    schema: Schema,
    parts: list[RawFeatures],
    values: NDArray[np.float32],
    customers: NDArray[np.int64],
    times: NDArray[np.float64],
) -> CustomerColumns:
    settings = schema.settings
    accounts = counterparties = channels = None
    if count_sides(schema) > 1 and parts[0].counterparties is None:
        accounts, counterparties = customers, customers.reshape(-1, 2)[:, ::-1].ravel()
    elif count_sides(schema) > 1:  # packed rows, in which a payment's sides are no longer adjacent
        chunks = [*(part.units for part in parts), *(part.counterparties for part in parts)]
        accounts, counterparties = np.split(encode_names(chunks)[0], 2)
    elif settings.account or settings.counterparty:
        # One dictionary encodes both columns, so that equal codes identify a self-payment.
        chunks = [*(part.accounts for part in parts), *(part.counterparties for part in parts)]
        codes = encode_names([chunk for chunk in chunks if chunk is not None])[0]
        accounts = codes[: len(values)] if settings.account else None
        counterparties = codes[-len(values) :] if settings.counterparty else None
    if (channel := find_channel_input(schema)) is not None:
        channels = values[:, [column.name for column in list_inputs(schema)].index(channel)].astype(np.int16)
    is_outgoing = _concatenate([part.is_outgoing for part in parts])
    amounts = _concatenate([part.amounts for part in parts])
    return CustomerColumns(customers, times, accounts, counterparties, is_outgoing, amounts, channels)


def _append_customer_history(
    schema: Schema, values: NDArray[np.float32], columns: CustomerColumns, row_count: int
) -> NDArray[np.float32]:
    arrays = vars(columns).values()
    is_unique = _mask_duplicates(row_count, values, *arrays)
    columns = CustomerColumns(*(None if array is None else array[is_unique] for array in arrays))  # type: ignore[arg-type]
    features, width = select_customer_features(schema), values.shape[1]
    joined = np.empty((row_count, width + len(features)), np.float32)
    joined[:, :width] = values[:row_count]
    compute_customer_history(columns, features, joined[:, width:])
    return joined


def _mask_duplicates(
    rows: int, values: NDArray[np.float32], *columns: NDArray[np.generic] | None
) -> slice | NDArray[np.bool_]:
    """Leave out an earlier payment that the table itself also holds."""
    if rows == len(values):
        return slice(None)
    hashes = hash_rows(values)
    for column in columns:
        if column is not None:
            hashes = mix_bits(hashes ^ column.view(f"u{column.itemsize}"))
    return np.concatenate([np.ones(rows, dtype=bool), ~np.isin(hashes[rows:], hashes[:rows])])


def _build_payments(
    schema: Schema,
    values: NDArray[np.float32],
    accounts: NDArray[np.int64],
    times: NDArray[np.float64],
    counterparties: NDArray[np.int64] | None,
) -> PaymentColumns:
    names = [normalize_name(column.name) for column in list_inputs(schema)]

    def get_feature(name: str) -> NDArray[np.float32]:
        column_values = values[:, names.index(normalize_name(name))]
        return np.where(column_values < MISSING / 2, np.float32(np.nan), column_values)

    if schema.layout == "amlworld":
        return PaymentColumns(
            accounts, times, counterparties, get_feature("Amount Paid (ln USD)"), get_feature("Same bank") == 0
        )
    amount = schema.settings.amount
    return PaymentColumns(accounts, times, counterparties, None if amount is None else np.arcsinh(get_feature(amount)))

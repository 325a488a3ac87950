"""Extraction of raw features: one number per input, computed from one row and public settings alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.amlworld import CURRENCY_CODES, PAYMENT_FORMATS, USD_PER_UNIT
from dpxfin.datasets.currencies import read_usd_rates
from dpxfin.datasets.customers import count_sides, read_directions
from dpxfin.datasets.features.customer_history import list_customer_history_inputs
from dpxfin.datasets.features.history import list_history_inputs
from dpxfin.datasets.readers import cells, formats, times
from dpxfin.datasets.readers.amounts import CreditSigns
from dpxfin.datasets.readers.evidence import Units
from dpxfin.datasets.readers.sources import Batch, Source
from dpxfin.datasets.schema import AMLWORLD_COLUMNS, Column, Header, Schema, find_units, normalize_name
from dpxfin.spec import implements

MISSING = -1e30  # below every raw feature value
LARGEST = 1e29
TEXT_BUCKETS = 1024
_FLAG = (0.0, 1.0)
_HOURS = (0.0, 1.0, 6.0, 12.0, 18.0, 23.0)
_CALENDAR_SCALE = 0.3  # hours and weekdays vary in every row, so at full scale they would dominate the noise
_LOG_AMOUNTS = (0, 3, 5, 6, 7, 8, 9, 10, 11, 13, 16)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_AMLWORLD_INPUTS = (
    Column(name="Payment Format", kind="text", categories=PAYMENT_FORMATS),
    Column(name="Payment Currency", kind="text", categories=tuple(USD_PER_UNIT)),
    Column(name="Amount Paid (ln USD)", kind="number", knots=_LOG_AMOUNTS),
    Column(name="From Bank", kind="text"),
    Column(name="Same account", kind="number", knots=_FLAG),
    Column(name="Same bank", kind="number", knots=_FLAG),
    Column(name="Currency changes", kind="number", knots=_FLAG),
    Column(name="Timestamp", kind="time"),
)
_AMLWORLD_SIDE_INPUTS = (
    _AMLWORLD_INPUTS[0],
    Column(name="Currency", kind="text", categories=tuple(USD_PER_UNIT)),
    Column(name="Amount (ln USD)", kind="number", knots=_LOG_AMOUNTS),
    Column(name="Outgoing", kind="number", knots=_FLAG),
    *_AMLWORLD_INPUTS[4:],
)
_USD_RATES = np.array([*USD_PER_UNIT.values(), np.nan])


def list_inputs(schema: Schema) -> tuple[Column, ...]:
    """List the inputs of `schema` in order, history features last. A time column gives an hour and a weekday."""
    inputs: list[Column] = []
    scale = _CALENDAR_SCALE if schema.reader_version > 1 else 1.0
    for column in _list_row_columns(schema):
        if column.kind == "time":
            inputs.append(Column(name=f"{column.name} (hour)", kind="number", knots=_HOURS, scale=scale))
            inputs.append(Column(name=f"{column.name} (weekday)", kind="text", categories=_WEEKDAYS, scale=scale))
        else:
            inputs.append(column)
    inputs += [Column(name=f"{start} to {end} (days)", kind="number") for start, end in schema.elapsed_pairs]
    return (*inputs, *(list_customer_history_inputs if schema.unit == "customer" else list_history_inputs)(schema))


def _list_row_columns(schema: Schema) -> Sequence[Column]:
    if schema.layout == "amlworld":
        return _AMLWORLD_SIDE_INPUTS if schema.unit == "customer" else _AMLWORLD_INPUTS
    direction, amount = find_converted_columns(schema)
    replacements = {
        direction: Column(name=f"{direction} (outgoing)", kind="number", knots=_FLAG),
        amount: Column(name=f"{amount} (ln USD)", kind="number", knots=_LOG_AMOUNTS),
    }
    return [replacements.get(column.name, column) for column in schema.columns]


def find_converted_columns(schema: Schema) -> tuple[str | None, str | None]:
    """Return the inputs of `schema` that the customer unit converts: the direction, and an amount with a currency."""
    settings = schema.settings
    names = {normalize_name(column.name): column.name for column in schema.columns if schema.unit == "customer"}
    direction, amount = (
        names.get(normalize_name(name)) if name else None
        for name in (settings.direction, settings.currency and settings.amount)
    )
    return direction, amount


@dataclass(frozen=True)
class RawFeatures:
    """The raw features of one batch. It has `count_sides` rows for each row of the file.

    Attributes:
        values: Shape [row_count, input_count].
        times: Seconds since 1970.
        senders: The id of each row's bank.
        units: The account or customer ids, prefixed by the bank id. None for the transaction unit.
        counterparties: Counterparty ids. None for the transaction unit, and for the sides of an AMLworld payment.
        accounts: Account ids, for the customer unit of a generic table.
        is_outgoing: The directions, for the customer unit.
        amounts: Absolute amounts, in US dollars if the currency is known, for the customer unit.
    """

    values: NDArray[np.float32]
    times: NDArray[np.float64] | None
    senders: pa.Array | None
    units: pa.Array | None = None
    counterparties: pa.Array | None = None
    accounts: pa.Array | None = None
    is_outgoing: NDArray[np.bool_] | None = None
    amounts: NDArray[np.float64] | None = None


class FeatureExtractor:
    """Extracts raw features from one source, and caches its decimal mark and date orders.

    Args:
        source: The table.
        schema: The columns to read.
        mixed_currencies: Whether one amount column may state several currencies.
    """

    def __init__(self, source: Source, schema: Schema, *, mixed_currencies: bool = False) -> None:
        self.source, self.schema = source, schema
        self.header = Header(source, schema.settings.rename)
        amlworld = schema.layout == "amlworld"
        names = AMLWORLD_COLUMNS if amlworld else [column.name for column in schema.columns]
        self._column_indices = {name: self.header.find_column(name) for name in names}
        numbers = [column.name for column in schema.columns if column.kind == "number"]
        self._numbers = [
            self._column_indices[name] for name in (["Amount Paid", "Amount Received"] if amlworld else numbers)
        ]
        self._orders: dict[int, formats.InferredFormat] = {}
        self._signs = CreditSigns(schema.settings.credit_sign)
        self._direction_input, self._converted_input = find_converted_columns(schema)
        # An AMLworld row has currency columns, so its amounts may state different currencies.
        self._currencies: dict[int, str] | None = None if amlworld or mixed_currencies else {}
        self._value_maps = {self.header.find_column(name): mapping for name, mapping in schema.settings.values.items()}

    def map_values(self, batch: Batch) -> Batch:
        """Return `batch` with the replacements of the `values` setting applied."""
        if not self._value_maps:
            return batch
        columns = list(batch.cells)
        for index, mapping in self._value_maps.items():
            columns[index] = replace_values(columns[index], mapping)
        return replace(batch, cells=columns)

    @implements("TRN-1")
    def extract_features(self, batch: Batch) -> RawFeatures:
        """Extract the raw features of `batch`. Raises `DataError` for a cell that does not match its type."""
        batch = self.map_values(batch)
        if self.schema.layout == "amlworld":
            return self._extract_amlworld(batch)
        is_outgoing, amounts = self._read_payments(batch) if self.schema.unit == "customer" else (None, None)
        values = _stack_columns(self._extract_table(batch, is_outgoing, amounts))
        return RawFeatures(values, None, None, is_outgoing=is_outgoing, amounts=amounts)

    def extract_with_parties(self, batch: Batch) -> RawFeatures:
        """Extract the raw features of `batch`, and the declared bank, time and party columns."""
        features, settings = self.extract_features(batch), self.schema.settings

        def read_identifiers(name: str) -> pa.Array:
            return cells.read_identifiers(self.map_values(batch), self.header.find_column(name))

        def read_times(name: str) -> NDArray[np.float64]:
            return self._read_required_times(batch, self.header.find_column(name)).repeat(count_sides(self.schema))

        if settings.time is not None:
            features = replace(features, times=read_times(settings.time))
        if settings.clock is not None and features.times is not None:
            clock = read_times(settings.clock)
            features = replace(features, times=features.times // 86_400 * 86_400 + clock % 86_400)
        if count_sides(self.schema) > 1:
            return features
        if settings.bank is not None:
            features = replace(features, senders=read_identifiers(settings.bank))
        if self.schema.unit != "transaction":
            units = features.units if settings.account is None else read_identifiers(settings.account)
            if self.schema.unit == "customer":
                features = replace(features, accounts=units)
                units = units if settings.customer is None else read_identifiers(settings.customer)
            # A unit stays at one bank because the same id at another bank is another unit.
            features = replace(
                features, units=units if features.senders is None else _join_identifiers(features.senders, units)
            )
            if settings.counterparty is not None:
                features = replace(features, counterparties=read_identifiers(settings.counterparty))
        return features

    def _read_payments(self, batch: Batch) -> tuple[NDArray[np.bool_] | None, NDArray[np.float64] | None]:
        """Read the declared direction and amount. A currency column converts the amount to US dollars."""
        settings, find_column = self.schema.settings, self.header.find_column
        is_outgoing = read_directions(batch, find_column(settings.direction)) if settings.direction else None
        if not settings.amount:
            return is_outgoing, None
        amounts = np.minimum(np.abs(self.read_numbers(batch, find_column(settings.amount))), LARGEST)
        if settings.currency:
            amounts *= read_usd_rates(batch, find_column(settings.currency))
        return is_outgoing, amounts

    def _read_required_times(self, batch: Batch, column: int) -> NDArray[np.float64]:
        timestamps = self.read_times(batch, column)
        batch.require(column, ~np.isnan(timestamps), "is where a date is needed")
        return timestamps

    def read_times(self, batch: Batch, column: int) -> NDArray[np.float64]:
        """Parse the column at index `column` of `batch` to seconds of local time, with NaN if missing."""
        settings, is_current = self.schema.settings, self.schema.reader_version > 1
        time_zone = settings.time_zone or ("UTC" if is_current else None)
        order = settings.date_order or self._infer_date_order(column).value
        month_first = is_current and settings.date_order == "month-first"
        return times.read_times(batch, column, order, time_zone, dotted_month_first=month_first)

    def read_numbers(self, batch: Batch, column: int) -> NDArray[np.float64]:
        """Parse the column at index `column` of `batch` to numbers, with NaN if missing."""
        formats.reject_ambiguous_numbers(batch, column, self._decimal.ambiguous_marks)
        is_converted = column == self._column_indices.get(self._converted_input or "")
        currencies = None if is_converted else self._currencies
        return cells.read_numbers(batch, column, self._decimal.value, currencies, self._signs)

    def record_formats(self) -> Schema:
        """Return the schema with the decimal mark and the date orders that were inferred from the rows read so far.

        Raises:
            AmbiguityError: Too few units show a format for it to be published.
        """
        orders = {self.header.names[column]: order for column, order in sorted(self._orders.items())}
        for inferred in (self._decimal, *orders.values()):
            if inferred.weak_evidence_error is not None:
                raise inferred.weak_evidence_error
        has_comma = self._decimal.value == "," and self.schema.settings.decimal is None
        date_orders = {name: order.value for name, order in orders.items() if order.value != "unknown"}
        return self.schema.model_copy(update={"decimal_mark": "," if has_comma else None, "date_orders": date_orders})

    @cached_property
    def _units(self) -> Units:
        schema = self.schema
        return find_units(self.source, schema.settings, schema.unit, is_amlworld=schema.layout == "amlworld")

    @cached_property
    def _decimal(self) -> formats.InferredFormat:
        if declared := self.schema.settings.decimal:
            return formats.InferredFormat(declared)
        return formats.infer_decimal_mark(self._units, self._numbers, self.schema.decimal_mark)

    def _infer_date_order(self, column: int) -> formats.InferredFormat:
        if column not in self._orders:
            stored_orders = self.schema.date_orders.items()
            stored = next((order for name, order in stored_orders if column in self.header.match_columns(name)), None)
            self._orders[column] = formats.infer_date_order(self._units, column, stored)
        return self._orders[column]

    def _extract_table(
        self, batch: Batch, is_outgoing: NDArray[np.bool_] | None, amounts: NDArray[np.float64] | None
    ) -> list[NDArray[np.generic]]:
        raw_columns: list[NDArray[np.generic]] = []
        seconds: dict[str, NDArray[np.float64]] = {}
        for column in self.schema.columns:
            index = self._column_indices[column.name]
            if is_outgoing is not None and column.name == self._direction_input:
                raw_columns.append(is_outgoing)
            elif amounts is not None and column.name == self._converted_input:
                raw_columns.append(np.log1p(amounts))
            elif column.kind == "number":
                raw_columns.append(self.read_numbers(batch, index))
            elif column.kind == "text":
                raw_columns.append(encode_text(batch.cells[index], column, self.schema.reader_version))
            else:
                seconds[column.name] = self.read_times(batch, index)
                raw_columns.extend(_split_hour_and_weekday(seconds[column.name]))
        return raw_columns + [(seconds[end] - seconds[start]) / 86_400 for start, end in self.schema.elapsed_pairs]

    def _extract_amlworld(self, batch: Batch) -> RawFeatures:
        indices = self._column_indices
        timestamps = self._read_required_times(batch, indices["Timestamp"])
        sender, payer, receiver, payee = (
            cells.read_identifiers(batch, indices[name]) for name in AMLWORLD_COLUMNS[1:5]
        )
        same_bank = np.asarray(pc.equal(sender, receiver))
        currency, currency_hash, paid = self._read_money(batch, "Amount Paid", "Payment Currency")
        received_currency, received_hash, received = self._read_money(batch, "Amount Received", "Receiving Currency")
        paid = np.where(np.isnan(paid), received, paid)  # missing when neither currency is known
        raw_columns = [
            _encode_categories(batch.cells[indices["Payment Format"]], PAYMENT_FORMATS),
            currency,
            np.log1p(paid),
            _encode_categories(sender, ()),
            same_bank & np.asarray(pc.equal(payer, payee)),
            same_bank,
            currency_hash != received_hash,
            *_split_hour_and_weekday(timestamps),
        ]
        if self.schema.unit == "customer":
            amounts = np.column_stack([paid, np.where(np.isnan(received), paid, received)]).ravel()
            is_outgoing = np.tile([True, False], len(paid))
            values = _stack_columns(raw_columns).repeat(2, axis=0)
            values[1::2, 1] = received_currency
            values[:, 2:4] = _stack_columns([np.log1p(amounts), is_outgoing])
            banks = _interleave(sender, receiver)
            units = _join_identifiers(banks, _interleave(payer, payee))
            return RawFeatures(values, timestamps.repeat(2), banks, units, is_outgoing=is_outgoing, amounts=amounts)
        parties = (payer, _join_identifiers(receiver, payee)) if self.schema.unit == "account" else (None, None)
        return RawFeatures(_stack_columns(raw_columns), timestamps, sender, *parties)

    def _read_money(
        self, batch: Batch, amount: str, currency: str
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """A currency's code and hash, and the amount in US dollars."""
        values = self.read_numbers(batch, self._column_indices[amount])
        batch.require(self._column_indices[amount], ~np.isnan(values), "is where an amount is needed")
        hashes = hash_currencies(batch.cells[self._column_indices[currency]], self.schema.reader_version)
        codes = np.minimum(hashes, len(USD_PER_UNIT))
        return codes, hashes, np.minimum(np.abs(values), LARGEST) * _USD_RATES[codes]


def replace_values(values: pa.Array, mapping: Mapping[str, str]) -> pa.Array:
    """Convert `values` to text, and replace each cell that has the same code as a key of `mapping`."""
    replacements = {cells.normalize_code(cells.normalize_category(old)): new for old, new in mapping.items()}
    encoded = values.cast(pa.string()).fill_null("").dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    mapped = [replacements.get(cells.normalize_code(cells.normalize_category(text)), text) for text in texts]
    return pa.array(mapped, pa.string()).take(encoded.indices)


def encode_text(values: pa.Array, column: Column, reader_version: int) -> NDArray[np.int64]:
    """Return the raw feature of the text `values` of `column`, under the rules of `reader_version`."""
    return (
        _encode_normalized_codes(values, column)
        if reader_version > 1
        else _encode_categories(values, column.categories)
    )


def hash_currencies(values: pa.Array, reader_version: int) -> NDArray[np.int64]:
    """Return the AMLworld index of each of `values`, or else a larger hash. `reader_version` 2 knows ISO codes."""
    known = _index_categories(tuple(USD_PER_UNIT)) | (_index_categories(CURRENCY_CODES) if reader_version > 1 else {})
    return cells.map_distinct(values, lambda text: known.get(text, len(USD_PER_UNIT) + cells.hash_text(text)))


def _stack_columns(columns: Sequence[NDArray[np.generic]]) -> NDArray[np.float32]:
    values = np.empty((len(columns), len(columns[0])), dtype=np.float32)
    with np.errstate(over="ignore"):  # clipping follows
        for output_row, column in zip(values, columns, strict=True):
            output_row[:] = column
    values.clip(-LARGEST, LARGEST, out=values)
    return np.ascontiguousarray(np.fmax(values, np.float32(MISSING), out=values).T)


def _interleave(first: pa.Array, second: pa.Array) -> pa.Array:
    return pa.concat_arrays([first, second]).take(np.arange(2 * len(first)).reshape(2, -1).T.ravel())


def _join_identifiers(bank: pa.Array, account: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(bank, account, "\x1f")


@lru_cache(maxsize=1 << 11)
def _index_categories(categories: tuple[str, ...]) -> dict[str, int]:
    return {cells.normalize_category(category): code for code, category in enumerate(categories)}


def _encode_categories(column: pa.Array, categories: tuple[str, ...]) -> NDArray[np.int64]:
    """The position among declared categories (past the end for any other text), or else a hash bucket."""
    known = _index_categories(categories)
    if known:
        return cells.map_distinct(column, lambda text: known.get(text, len(categories)))
    return cells.map_distinct(column, cells.hash_text) % TEXT_BUCKETS


def _encode_normalized_codes(values: pa.Array, column: Column) -> NDArray[np.int64]:
    """Encode like `_encode_categories`, but give 742, 0742 and 742.0 one code, unless each is a declared category."""
    declared = _index_categories(column.categories)
    indices = {cells.normalize_code(key): index for key, index in declared.items()} | declared

    def encode_key(key: str) -> int:
        code = cells.normalize_code(key)
        if declared:
            return indices.get(key, indices.get(code, len(column.categories)))
        return cells.hash_text(code) % TEXT_BUCKETS

    return cells.map_distinct(values, encode_key)


def _split_hour_and_weekday(seconds: NDArray[np.float64]) -> Iterator[NDArray[np.float64]]:
    days = np.floor(seconds / 86_400)
    yield np.floor(seconds / 3_600) - 24 * days
    yield days + 3 - 7 * np.floor((days + 3) / 7)  # 1 January 1970 was a Thursday

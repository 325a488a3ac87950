"""The ONNX nodes from a table's columns to raw features. They mirror `FeatureExtractor`."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.amlworld import CURRENCY_CODES, PAYMENT_FORMATS, USD_PER_UNIT
from dpxfin.datasets.currencies import USD_RATES, read_usd_rates
from dpxfin.datasets.customers import DIRECTION_VALUES, count_sides, read_directions
from dpxfin.datasets.features import extraction
from dpxfin.datasets.features.extraction import LARGEST, TEXT_BUCKETS
from dpxfin.datasets.readers import cells
from dpxfin.datasets.readers.batches import Batch, DataError
from dpxfin.datasets.schema import AMLWORLD_COLUMNS, Column, Schema, normalize_name
from dpxfin.models.exporting.builder import GraphBuilder, Operand, Tensor
from dpxfin.models.exporting.text import add_lookup, add_text_digests, add_text_hash

_ID_COLUMNS = AMLWORLD_COLUMNS[1:5]
_AMLWORLD_KINDS = {"Timestamp": "time", "Amount Paid": "number", "Amount Received": "number"}
_DESCRIPTIONS = {
    "text": "The cell's text in Unicode form NFKC, or an empty string if it is missing.",
    "number": "The number, with 1 for yes and 0 for no, or NaN if it is missing.",
    "time": "Seconds of local time since 1970, or NaN if it is missing.",
}


def list_column_kinds(schema: Schema) -> dict[str, str]:
    """List the columns that the features of a row read, each with "text", "number" or "time"."""
    if schema.layout == "amlworld":
        return {name: _AMLWORLD_KINDS.get(name, "text") for name in AMLWORLD_COLUMNS}
    kinds: dict[str, str] = {column.name: column.kind for column in schema.columns}
    currency = schema.settings.currency
    if currency and extraction.find_converted_columns(schema)[1]:
        is_input = normalize_name(currency) in map(normalize_name, kinds)
        return kinds if is_input else kinds | {currency: "text"}
    return kinds


class ColumnGraph:
    """Declares one graph input for each column of `list_column_kinds`, and computes raw features from them.

    Args:
        builder: The graph.
        schema: The model's schema.
        input_names: The name of each column's input.

    Attributes:
        conditions: Boolean tensors of shape [row_count, 1]. A row in which one is false has no valid score.

    Raises:
        ValueError: The `values` setting replaces cells of a column that is not categorical.
    """

    def __init__(self, builder: GraphBuilder, schema: Schema, input_names: Iterable[str]) -> None:
        self._builder, self._schema, self._add = builder, schema, builder.add_node
        kinds = list_column_kinds(schema)
        id_names = _ID_COLUMNS if schema.layout == "amlworld" else ()
        self._value_maps = {normalize_name(name): mapping for name, mapping in schema.settings.values.items()}
        self._inputs: dict[str, Tensor] = {}
        for (name, kind), input_name in zip(kinds.items(), input_names, strict=True):
            if (kind != "text" or name in id_names) and self._value_maps.get(normalize_name(name)):
                raise ValueError(
                    f"the model replaces cells of the column {name!r} through `values`, which an ONNX graph can do "
                    "only for categories. Export it with --numeric-inputs (numeric_inputs=True in Python)."
                )
            dtype = object if kind == "text" else np.float64
            self._inputs[name] = builder.add_input(input_name, dtype, ["rows", 1], _DESCRIPTIONS[kind])
        texts = {name: self._inputs[name] for name, kind in kinds.items() if kind == "text"}
        digests = add_text_digests(builder, [*texts.values()], [texts[name] for name in id_names]) if texts else {}
        self._digests = {name: digests[tensor] for name, tensor in texts.items()}
        self.conditions = [digest.is_valid for digest in digests.values()]
        for name in (name for name in kinds if name not in texts):
            self._reject_rows("IsInf", self._inputs[name])

    def add_features(self) -> list[Tensor]:
        """Return the inputs before the history features, as doubles of shape [row_count, 1 or side_count]."""
        return self._add_amlworld_features() if self._schema.layout == "amlworld" else list(self._add_table_features())

    def _add_table_features(self) -> Iterator[Tensor]:
        add, schema = self._add, self._schema
        direction, amount = extraction.find_converted_columns(schema)
        for column in schema.columns:
            if column.name == direction:
                yield self._encode_text(column.name, lambda batch: read_directions(batch, 0), DIRECTION_VALUES)
            elif column.name == amount:
                currency_key = normalize_name(schema.settings.currency or "")
                currency = next(name for name in self._inputs if normalize_name(name) == currency_key)
                rates = self._encode_text(currency, lambda batch: read_usd_rates(batch, 0), [*USD_RATES, "xxx"])
                yield self._add_log1p(self._convert_amounts(column.name, rates))
            elif column.kind == "text":
                yield self._encode_categories(column, schema.reader_version)
            elif column.kind == "time":
                yield from self._split_hour_and_weekday(column.name)
            else:
                yield self._inputs[column.name]
        for pair in schema.elapsed_pairs:
            start, end = (add("Floor", self._inputs[name]) for name in pair)
            yield add("Div", add("Sub", end, start), 86_400.0)

    def _add_amlworld_features(self) -> list[Tensor]:
        add, cast = self._add, self._builder.add_cast
        for name in _AMLWORLD_KINDS:
            self._reject_rows("IsNaN", self._inputs[name])
        sender, payer, receiver, payee = (self._digests[name].code for name in _ID_COLUMNS)
        currency, currency_hash, paid = self._read_money("Amount Paid", "Payment Currency")
        received_currency, received_hash, received = self._read_money("Amount Received", "Receiving Currency")
        paid, same_bank = add("Where", add("IsNaN", paid), received, paid), add("Equal", sender, receiver)
        payment_format = Column(name="Payment Format", kind="text", categories=PAYMENT_FORMATS)
        if count_sides(self._schema) > 1:
            amounts = add("Concat", paid, add("Where", add("IsNaN", received), paid, received), axis=1)
            is_outgoing = add("Expand", np.array([1.0, 0.0]), add("Shape", amounts))
            features = [add("Concat", currency, received_currency, axis=1), self._add_log1p(amounts), is_outgoing]
        else:
            features = [currency, self._add_log1p(paid), self._add_bucket(sender)]
        flags = [
            add("And", same_bank, add("Equal", payer, payee)),
            same_bank,
            add("Not", add("Equal", currency_hash, received_hash)),
        ]
        return [
            self._encode_categories(payment_format, reader_version=1),
            *features,
            *(cast(flag, np.float64) for flag in flags),
            *self._split_hour_and_weekday("Timestamp"),
        ]

    def _read_money(self, amount: str, currency: str) -> tuple[Tensor, Tensor, Tensor]:
        """Return the currency's code and hash, and the amount in US dollars."""
        add, cast, version = self._add, self._builder.add_cast, self._schema.reader_version
        unknown = cast(add("Add", add_text_hash(self._builder, self._digests[currency].key), len(USD_PER_UNIT)), float)
        names = [*USD_PER_UNIT, *CURRENCY_CODES]
        hashes = self._encode_text(
            currency, lambda batch: extraction.hash_currencies(batch.cells[0], version), names, unknown
        )
        codes = add("Min", hashes, float(len(USD_PER_UNIT)))
        rates = add("Gather", np.array([*USD_PER_UNIT.values(), np.nan]), cast(codes, np.int64))
        return codes, hashes, self._convert_amounts(amount, rates)

    def _convert_amounts(self, name: str, rates: Tensor) -> Tensor:
        amounts = self._add("Abs", self._inputs[name])
        return self._add("Mul", self._add("Where", self._add("Greater", amounts, LARGEST), LARGEST, amounts), rates)

    def _add_log1p(self, amounts: Tensor) -> Tensor:
        return self._add("Log", self._add("Add", amounts, 1.0))

    def _add_bucket(self, checksums: Tensor) -> Tensor:
        return self._builder.add_cast(self._add("Mod", add_text_hash(self._builder, checksums), TEXT_BUCKETS), float)

    def _split_hour_and_weekday(self, name: str) -> tuple[Tensor, Tensor]:
        add = self._add

        def floor_divide(values: Tensor, divisor: float) -> Tensor:
            return add("Floor", add("Div", values, divisor))

        def compute_remainder(values: Tensor, divisor: float) -> Tensor:
            return add("Sub", values, add("Mul", floor_divide(values, divisor), divisor))

        hours, days = floor_divide(self._inputs[name], 3_600.0), floor_divide(self._inputs[name], 86_400.0)
        return compute_remainder(hours, 24.0), compute_remainder(add("Add", days, 3.0), 7.0)

    def _encode_categories(self, column: Column, reader_version: int) -> Tensor:
        digest, is_normalized = self._digests[column.name], reader_version > 1
        default = float(len(column.categories)) or self._add_bucket(digest.code if is_normalized else digest.key)
        return self._encode_text(
            column.name,
            lambda batch: extraction.encode_text(batch.cells[0], column, reader_version),
            column.categories,
            default,
            coded_texts=column.categories if is_normalized else (),
        )

    def _encode_text(
        self,
        name: str,
        convert: Callable[[Batch], NDArray[np.generic]],
        known_texts: Iterable[str],
        default: Operand = math.inf,
        coded_texts: Collection[str] = (),
    ) -> Tensor:
        """Tabulate the readers' own `convert` on every text that it treats specially. Infinity marks a rejected text.

        A missing marker takes precedence over a text's key, and its key over its code.
        """
        digest, value_map = self._digests[name], self._value_maps.get(normalize_name(name), {})

        def tabulate_results(keys: Iterable[str], suffix: str) -> Mapping[str, float]:
            results = {}
            for key in keys:
                column = extraction.replace_values(pa.array([key + suffix]), value_map)
                try:
                    results[key] = float(convert(Batch("", (name,), [column], np.ones(1, np.int64)))[0])
                except DataError:
                    results[key] = math.inf
            return results

        # Normalization removes the period, which keeps a key such as "none" from being a missing marker.
        codes = tabulate_results(
            map(cells.normalize_code, map(cells.normalize_category, [*value_map, *coded_texts])), "."
        )
        keys = tabulate_results(["", *cells.DATABASE_NULL_MARKERS, *map(cells.normalize_category, known_texts)], ".")
        result = add_lookup(self._builder, digest.key, keys, add_lookup(self._builder, digest.code, codes, default))
        missing = add_lookup(self._builder, digest.key, tabulate_results(sorted(cells.MISSING_MARKERS), ""), math.inf)
        encoded = self._add("Where", digest.is_missing, missing, result)
        self._reject_rows("IsInf", encoded)
        return encoded

    def _reject_rows(self, operator: str, values: Tensor) -> None:
        self.conditions.append(self._add("Not", self._add(operator, values)))

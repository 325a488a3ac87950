"""Detection of columns that are missing, or are written in another way than the model was trained on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.extraction import LARGEST, MISSING, TEXT_BUCKETS, FeatureExtractor, list_inputs
from dpxfin.datasets.readers.cells import clean_text, hash_text, is_missing
from dpxfin.datasets.readers.sources import Data, DataError, Source
from dpxfin.datasets.schema import Column, Header, Schema, open_table

MIN_ROW_COUNT = 100  # fewer rows can all be rare or missing by chance
_AMLWORLD_CHECKED_INPUTS = ("Payment Format", "Amount Paid (ln USD)", "Amount (ln USD)")
_VALUES_REMEDY = "Map them to the training values with `values` under [data]."


@dataclass(frozen=True)
class _InputProfile:
    """What most training rows had in one input, according to the noised frequencies of the encoding."""

    column: Column
    known_codes: NDArray[np.float32]
    known_fraction: float  # of rows with a known category, or with any number
    is_unsigned: bool = False  # whether the numbers were mostly 0 or above, and not only 0

    def classify_rows(self, values: NDArray[np.float32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which raw features are missing, and which are unexpected: an unseen category, or the number -1."""
        if self.column.kind == "number":
            return values < MISSING / 2, values == -1
        is_absent = np.zeros(len(values), dtype=bool) if self.column.categories else values == _get_missing_code()
        return is_absent, ~is_absent & ~np.isin(values, self.known_codes)

    def count_rows(self, values: NDArray[np.float32]) -> NDArray[np.int64]:
        """Count all rows, the missing ones, the unexpected ones and the zeros."""
        return np.array([len(values), *map(np.count_nonzero, (*self.classify_rows(values), values == 0))])

    def describe_problem(self, counts: NDArray[np.int64]) -> tuple[str, str] | None:
        """Return the problem that the sum of `count_rows` shows and its remedy, if there is one."""
        row_count, missing_count, unexpected_count, zero_count = counts
        if missing_count == row_count and self.known_fraction > 0.5:
            return "is missing in every row", "Export it, or correct `rename` under [data]."
        if self.column.kind == "number":
            if self.is_unsigned and unexpected_count and missing_count + unexpected_count + zero_count == row_count:
                return "has only 0 and -1, where the training rows had positive values", _VALUES_REMEDY
        elif self.known_fraction > 0.5 and missing_count + unexpected_count == row_count:
            return "has only missing values or categories that the model has not seen", _VALUES_REMEDY
        elif self.known_fraction > 0.9 and 2 * unexpected_count > row_count:
            fraction = unexpected_count / row_count
            return f"has categories that the model has not seen in {fraction:.0%} of its rows", _VALUES_REMEDY
        return None


def find_uncovered_inputs(
    schema: Schema, encoding: Encoding, batches: Iterable[NDArray[np.float32]], data: "Data | None" = None
) -> dict[int, str]:
    """Find the inputs in which the rows lack the kind of values that most training rows had.

    Args:
        schema: The model's schema. Of AMLworld's inputs, only the payment format and the amount are checked.
        encoding: The model's encoding. The center of an indicator feature is its noised training frequency.
        batches: Raw features, each of shape [row_count, input_count].
        data: The table, from which a message takes its sample value.

    Returns:
        An error message for each such input, by index.
    """
    profiles = _build_profiles(schema, encoding)
    return _describe_problems(schema, profiles, sum(_count_rows(profiles, values) for values in batches), data)


def require_coverage(
    schema: Schema, encoding: Encoding, batches: Iterable[NDArray[np.float32]], data: "Data | None" = None
) -> Iterator[NDArray[np.float32]]:
    """Yield `batches`, then raise `DataError` with the messages of `find_uncovered_inputs` for them.

    `schema`, `encoding` and `data` are as in that function. Fewer than `MIN_ROW_COUNT` rows are not checked.
    """
    profiles, unchecked, counts, row_count = None, [], [], 0
    for values in batches:
        row_count += len(values)
        if schema.reader_version > 1:
            unchecked.append(values)
        while unchecked and row_count >= MIN_ROW_COUNT:
            profiles = _build_profiles(schema, encoding) if profiles is None else profiles
            counts.append(_count_rows(profiles, unchecked.pop()))
        yield values
    if profiles and (messages := _describe_problems(schema, profiles, sum(counts), data)):
        raise DataError(" ".join(messages.values()))


def require_declared_categories(source: Source, schema: Schema, values: NDArray[np.float32]) -> None:
    """Reject a training table in which a column has values, but none of its fixed categories.

    Args:
        source: The table.
        schema: Its schema.
        values: Its raw features, shape [row_count, input_count].

    Raises:
        DataError: With the column, a sample value and the categories.
    """
    if schema.reader_version < 2 or len(values) < MIN_ROW_COUNT:
        return
    header = Header(source, schema.settings.rename)
    for index, column in _list_checked_inputs(schema).items():
        if column.categories and values[0, index] == len(column.categories) == values[:, index].min():
            column_index = header.find_column(column.name)
            problem = (
                f"is not among the categories {', '.join(map(repr, column.categories[:10]))}, and no other row is. "
                "Map the column's values to them with `values` under [data]."
            )
            source.first.require(column_index, is_missing(clean_text(source.first.cells[column_index])), problem)


def _get_missing_code() -> int:
    return hash_text("") % TEXT_BUCKETS


def _list_checked_inputs(schema: Schema) -> dict[int, Column]:
    inputs = enumerate(list_inputs(schema.model_copy(update={"history": False})))
    if schema.layout == "amlworld":
        return {index: column for index, column in inputs if column.name in _AMLWORLD_CHECKED_INPUTS}
    return {index: column for index, column in inputs if not column.name.endswith("(weekday)")}


def _build_profiles(schema: Schema, encoding: Encoding) -> dict[int, _InputProfile]:
    profiles = {}
    for index, column in _list_checked_inputs(schema).items():
        shapes = encoding.shapes[:, encoding.sources == index]
        starts, _, stops, frequencies, _ = shapes
        if column.kind == "text":
            is_known = stops - starts <= 2  # a wider feature covers several hash buckets, not one category
            if not column.categories:
                is_known &= stops - 1 != _get_missing_code()
            profiles[index] = _InputProfile(column, stops[is_known] - 1, float(frequencies[is_known].sum()))
        elif len(starts):
            # Networks have an indicator of missing values. Trees have bins, which cover all other values.
            is_indicator, has_bins = stops < MISSING / 4, (np.abs(stops) <= LARGEST).any()
            known_fraction = frequencies.sum() if has_bins else 1 - frequencies[is_indicator].sum()
            profiles[index] = _InputProfile(column, stops[:0], float(known_fraction), _is_unsigned(shapes))
    return profiles


def _is_unsigned(shapes: NDArray[np.float32]) -> bool:
    """Estimate how often 1 and -1 occurred, by fitting a mixture of 0, 1 and -1 to the features' means."""
    unscaled = Encoding(np.zeros(shapes.shape[1], dtype=np.int64), np.vstack([shapes[:4], np.ones_like(shapes[:1])]))
    at_zero, *others = unscaled.compute_features(np.array([[0], [1], [-1]], dtype=np.float32))
    positive_fraction, negative_fraction = np.linalg.lstsq((np.array(others) - at_zero).T, -at_zero)[0]
    return bool(positive_fraction > 0.02 and negative_fraction < 0.1 * positive_fraction)


def _count_rows(profiles: dict[int, _InputProfile], values: NDArray[np.float32]) -> NDArray[np.int64]:
    return np.array([profile.count_rows(values[:, index].copy()) for index, profile in profiles.items()])


def _describe_problems(
    schema: Schema, profiles: dict[int, _InputProfile], counts: NDArray[np.int64] | int, data: "Data | None"
) -> dict[int, str]:
    messages = {}
    for (index, profile), input_counts in zip(profiles.items(), np.reshape(counts, (-1, 4)), strict=True):
        if description := profile.describe_problem(input_counts):
            sample = None if data is None or not input_counts[2] else _find_sample(schema, data, index, profile)
            example = f", such as {sample[:40]!r}" if sample else ""
            messages[index] = f"column {profile.column.name!r} {description[0]}{example}. {description[1]}"
    return messages


def _find_sample(schema: Schema, data: Data, index: int, profile: _InputProfile) -> str | None:
    """Read `data` again, up to the first unexpected cell of the input at `index`."""
    extractor = FeatureExtractor(open_table(data, schema.settings), schema)
    for column in extractor.header.match_columns(profile.column.name):
        for batch in extractor.source.batches():
            values = extractor.extract_features(batch).values[:: count_sides(schema), index]
            if (is_unexpected := profile.classify_rows(values)[1]).any():
                return str(batch.cells[column][int(is_unexpected.argmax())].as_py())
    return None

"""Inference of a file's decimal mark and date order."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.readers.amounts import normalize_amounts, unwrap_text
from dpxfin.datasets.readers.batches import AmbiguityError, Batch
from dpxfin.datasets.readers.cells import clean_text, is_missing, is_number
from dpxfin.datasets.readers.evidence import SAMPLE_UNIT_COUNT, Units
from dpxfin.datasets.readers.times import parse_iso_times
from dpxfin.spec import implements

_DECIMAL_REMEDY = 'Set decimal = "." or "," under [data].'
_DATE_REMEDY = 'Set date_order = "day-first" or "month-first" under [data].'
_DAY_AND_MONTH = r"^(?P<first>\d{1,2})[-/](?P<second>\d{1,2})[-/]"
_SHORT_DATE = r"^(?P<first>\d\d)[-/.](?P<second>\d{1,2})[-/.](?P<third>\d\d)(?:\D|$)"


@dataclass(frozen=True)
class InferredFormat:
    """A decimal mark or a date order.

    Attributes:
        value: The mark or the order with which the file is read.
        weak_evidence_error: What to raise if `value` is to be published, because too few units show it.
        ambiguous_marks: The marks with which a number such as 1.234 must be rejected.
    """

    value: str
    weak_evidence_error: AmbiguityError | None = None
    ambiguous_marks: str = ""


@implements("TRN-1")
def infer_decimal_mark(units: Units, columns: Iterable[int], training_mark: str | None) -> InferredFormat:
    """Infer the decimal mark from the cells of the first 5,000 rows that allow only one.

    Args:
        units: The table.
        columns: The indices of its numeric columns.
        training_mark: The mark of the training file, which applies unless the table shows another.

    Returns:
        The mark. A comma-delimited file shows the dot, so a dot in it is never taken for grouping.
    """
    batch, is_comma_delimited = units.source.first, units.source.separator == ","
    if not (columns := [column for column in columns if pa.types.is_string(batch.cells[column].type)]):
        return InferredFormat(training_mark or ".", ambiguous_marks="" if training_mark else ".,")
    row_count = min(len(batch.rows), SAMPLE_UNIT_COUNT)
    evidence, comma_cell = {mark: np.zeros(row_count, dtype=bool) for mark in ".,"}, (0, 0)
    for column in columns:
        text = normalize_amounts(clean_text(batch.cells[column][:row_count]))
        allows_dot, allows_comma = is_number(text, "."), is_number(text, ",")
        evidence["."] |= allows_dot & ~allows_comma
        evidence[","] |= (needs_comma := allows_comma & ~allows_dot)
        comma_cell = (column, int(needs_comma.argmax())) if needs_comma.any() else comma_cell
    mark = "," if evidence[","].sum() > evidence["."].sum() else "." if evidence["."].any() else training_mark or "."
    if not evidence[mark].any() and is_comma_delimited and mark == ",":
        return InferredFormat(mark, ambiguous_marks=".,")
    counter = units.create_counter()
    counter.add_rows(batch, evidence[mark])
    if mark == training_mark or units.is_decisive(counter.count):
        return InferredFormat(mark, ambiguous_marks="." if is_comma_delimited and mark == "," else "")
    if mark == ".":
        return InferredFormat(mark, ambiguous_marks="," if is_comma_delimited and not training_mark else ".,")
    problem = f"has a decimal comma, which too few other rows confirm. {_DECIMAL_REMEDY}"
    return InferredFormat(mark, AmbiguityError(batch.error(*comma_cell, problem), comma_cell[0], "decimal"), ".,")


def reject_ambiguous_numbers(batch: Batch, column: int, marks: str) -> None:
    """Reject numbers such as 1.234, whose mark can be decimal or grouping.

    Args:
        batch: The rows.
        column: The column index.
        marks: The ambiguous marks.

    Raises:
        AmbiguityError: A cell has two possible values.
    """
    cells = batch.cells[column]
    for mark in marks if pa.types.is_string(cells.type) else "":
        if (has_mark := np.asarray(pc.match_substring(cells, mark))).any():
            text = normalize_amounts(clean_text(cells))
            if (is_ambiguous := has_mark & is_number(text, ".") & is_number(text, ",")).any():
                error = batch.error(column, int(is_ambiguous.argmax()), f"can be read in two ways. {_DECIMAL_REMEDY}")
                raise AmbiguityError(error, column, "decimal")


@implements("TRN-1")
def infer_date_order(units: Units, column: int, training_order: str | None) -> InferredFormat:
    """Infer whether 01/02/2024 has the day or the month first, from the dates that allow only one order.

    Args:
        units: The table. It is read until enough units have shown the order.
        column: The column index.
        training_order: The order of the training file, which applies unless the table shows another.

    Returns:
        "day-first", "month-first", or "unknown" if the order does not matter.

    Raises:
        AmbiguityError: A date is valid in both orders and too few units decide, or the year may come first.
    """
    counters = {order: units.create_counter() for order in ("day-first", "month-first")}
    order = training_order or "unknown"
    ambiguity_error: AmbiguityError | None = None
    weak_evidence_error: AmbiguityError | None = None

    def build_error(is_selected: NDArray[np.bool_], problem: str) -> AmbiguityError | None:
        if not is_selected.any():
            return None
        error = batch.error(column, int(is_selected.argmax()), f"{problem}. {_DATE_REMEDY}")
        return AmbiguityError(error, column, "date_order")

    for batch in units.source.batches():
        cells, is_pending = batch.cells[column], bool(ambiguity_error or weak_evidence_error)
        if not pa.types.is_string(cells.type) or (not is_pending and parse_iso_times(cells) is not None):
            break
        encoded = cells.dictionary_encode()
        text, indices = unwrap_text(clean_text(encoded.dictionary)), np.asarray(encoded.indices)
        if training_order is None and batch is units.source.first:
            _reject_leading_years(batch, column, text, indices)
        parts = pc.extract_regex(text, _DAY_AND_MONTH)
        if parts.null_count == len(parts):
            if not is_pending and not is_missing(text).all():
                break
            continue
        first, second = (np.asarray(part.cast(pa.int64()).fill_null(0))[indices] for part in parts.flatten())
        evidence = {"day-first": first > 12, "month-first": second > 12}
        for name, counter in counters.items():
            counter.add_rows(batch, evidence[name])
        if any(counter.count for counter in counters.values()):
            order = max(counters, key=lambda name: (counters[name].count, evidence[name].sum()))
            if order == training_order or units.is_decisive(counters[order].count):
                return InferredFormat(order)
            problem = f"is {order}, which too few other rows confirm"
            weak_evidence_error = weak_evidence_error or build_error(evidence[order], problem)
        is_ambiguous = (first != second) & (first <= 12) & (second <= 12)
        ambiguity_error = ambiguity_error or build_error(is_ambiguous, "can be read in two ways")
    if ambiguity_error and order != training_order:
        raise ambiguity_error
    return InferredFormat(order, weak_evidence_error)


def _reject_leading_years(batch: Batch, column: int, text: pa.Array, indices: NDArray[np.integer]) -> None:
    """Reject dates such as 24/05/28 whose last field varies more than their first, as a day does."""
    parts = pc.extract_regex(text, _SHORT_DATE)
    is_short = np.asarray(parts.is_valid())
    first, second, third = (np.asarray(part.cast(pa.int64())) for part in parts.filter(is_short).flatten())
    allows_leading_year = (second <= 12) & (third >= 1) & (third <= 31)
    if is_short.any() and allows_leading_year.all() and len(np.unique(third)) > len(np.unique(first)):
        problem = 'may start with the year. Set date_order = "year-first", "day-first" or "month-first" under [data].'
        raise AmbiguityError(batch.error(column, int(is_short[indices].argmax()), problem), column, "date_order")

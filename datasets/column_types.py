"""Inference of each column's type. The types are published, so no single unit may change one.

Every cell of a number or time column must parse, so a unit that disagrees with such a type causes an error. An
inference that tolerates exceptions reads `Units.sample`, and rejects a table that is near its threshold.
"""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.readers.amounts import normalize_amounts, unwrap_text
from dpxfin.datasets.readers.batches import AmbiguityError
from dpxfin.datasets.readers.cells import FLAG_VALUES, clean_text, has_unit, is_missing, is_number
from dpxfin.datasets.readers.evidence import SAMPLE_UNIT_COUNT, Units
from dpxfin.datasets.readers.times import decode_compact_times, decode_elapsed_times, is_time, parse_plain_numbers
from dpxfin.spec import implements

Kind = Literal["number", "text", "time"]

_MARGIN_WIDTH = 8  # a unit changes one row of the sample and its position, which moves a margin by at most 4
_MAX_EXCEPTION_FRACTION = 0.05
_MIN_NAMED_IDENTIFIER_COUNT, _MIN_UNNAMED_IDENTIFIER_COUNT = 90, 900
_MAX_IDENTIFIER_STEP = 20
_MIN_UNNAMED_TIME_COUNT = 20  # distinct values
_PLAUSIBLE_SECONDS = (946_684_800, 2_208_988_800)  # the years 2000 to 2039
_FLAGS = pa.array(list(FLAG_VALUES))


def _compile_name_pattern(words: str, fragments: str) -> re.Pattern[str]:
    """Match any of `words` as a whole word of a name in any naming style, or any of `fragments` anywhere."""
    capitalized = "|".join(f"{word.capitalize()}|{word.upper()}" for word in words.split("|"))
    return re.compile(rf"(?i:(^|[\W_])({words})($|[\W_])|{fragments})|[a-z]({capitalized})($|[^a-z])")


_IDENTIFIER_NAME = re.compile(
    r"(?i:((^|[\W_])(id|no|num|number|key|ref|reference|seq|sequence)|nr|nummer|num[eé]ro)\.?$)|[a-z](ID|Id|No|Number)$"
)
_TIME_NAME = _compile_name_pattern(
    "ts|dt|at|on|day|tag|dia|when", "date|time|datum|zeit|fecha|epoch|unix|book|buchung|posted|created|valuta"
)
_QUANTITY_NAME = _compile_name_pattern(
    "amt|sum|zip|plz", "amount|betrag|montant|balance|saldo|price|income|salary|limit|total|code|phone|account"
)


def infer_column_kind(cells: pa.Array) -> Kind:
    """Return the type that most of the first 5,000 non-missing `cells` have."""
    if pa.types.is_temporal(cells.type):
        return "time"
    if not pa.types.is_string(cells.type):
        return "number"
    text = _select_present_text(cells)[:SAMPLE_UNIT_COUNT]
    # A tie, or a lone cell, leaves the column a number, so that a stray text is refused and changes no type.
    distinct, counts = text.value_counts().flatten()
    amounts, counts = normalize_amounts(distinct), np.asarray(counts)
    is_numeric = is_number(amounts, ".") | is_number(amounts, ",") | has_unit(distinct)
    if len(text) < 2 or 2 * counts[is_numeric].sum() >= len(text):
        return "number"
    return "time" if 2 * counts[is_time(distinct)].sum() >= len(text) else "text"


@implements("TRN-1")
def infer_column_type(units: Units, index: int, name: str, role: str | None) -> Kind | Literal["identifier"]:
    """Infer the type of a column that `[data]` does not declare.

    Args:
        units: The table.
        index: The column index.
        name: The column name, which suggests whether its numbers are times or identifiers.
        role: "time" or "amount", if `[data]` gives the column that role.

    Returns:
        The type. Yes/no flags are numbers, and "identifier" is a running number that must not be an input.

    Raises:
        AmbiguityError: One unit could change the result.
    """
    kind = infer_column_kind(units.source.first.cells[index])
    if kind == "text" and _is_flag_column(units, index, name):
        return "number"
    if kind != "number" or role == "amount":
        return kind
    numbers = _read_sample_numbers(units.sample[index])
    is_named_identifier = role is None and bool(_IDENTIFIER_NAME.search(name))
    is_named_quantity = role is None and bool(_QUANTITY_NAME.search(name))
    may_be_time = not (is_named_identifier or is_named_quantity)
    is_named_time = role == "time" or (may_be_time and bool(_TIME_NAME.search(name)))
    seconds = decode_elapsed_times(numbers)
    is_elapsed = (seconds >= _PLAUSIBLE_SECONDS[0]) & (seconds < _PLAUSIBLE_SECONDS[1])
    is_time_cell = ~np.isnan(decode_compact_times(numbers)) | (is_elapsed & is_named_time)
    if may_be_time and _is_time_column(units, index, name, is_time_cell):
        return "time"
    if role is None:
        # The sample of grouped units skips rows, so its steps have no bound.
        max_step = np.inf if units.columns and not (is_named_time or is_named_quantity) else _MAX_IDENTIFIER_STEP
        margin = _compute_identifier_margin(numbers, is_named_identifier, max_step)
        if margin >= 0:
            return "identifier"
        if margin >= -_MARGIN_WIDTH:
            raise _build_error(units, index, name, "may be a running identifier", '"number"')
    is_mostly_elapsed = is_elapsed.sum() > (1 - _MAX_EXCEPTION_FRACTION) * len(numbers)
    if may_be_time and is_mostly_elapsed and len(np.unique(numbers)) >= _MIN_UNNAMED_TIME_COUNT:
        raise _build_error(units, index, name, "may be a Unix time or a spreadsheet's date", '"time" or "number"')
    return "number"


def has_dates(units: Units, index: int, name: str) -> bool:
    """Return whether the time column at `index` holds dates, and not only times of day.

    Raises:
        AmbiguityError: One unit could change the result. The message calls the column `name`.
    """
    text = unwrap_text(_select_present_text(units.sample[index]))
    margin = len(text) - 2 * np.asarray(pc.match_substring_regex(text, r"^\d{1,2}:")).sum()
    if -2 <= margin < 0 and not units.is_exempt:
        message = (
            f"{units.source.name}, column {name!r}: too few rows show whether it holds dates or only times of day, "
            f"such as {text[0].as_py()[:40]!r}. Name it as `clock`, or list it in `ignore` under [data]."
        )
        raise AmbiguityError(message, index, "ignore")
    return bool(margin >= 0)


def _select_present_text(cells: pa.Array) -> pa.Array:
    text = clean_text(cells)
    return text.filter(~is_missing(text))


def _read_sample_numbers(cells: pa.Array) -> NDArray[np.float64]:
    """Return the present cells as numbers, with NaN for any that has a sign, a symbol or grouping."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        numbers = np.asarray(cells.cast(pa.float64(), safe=False), dtype=np.float64)
        return numbers[~np.isnan(numbers)]
    return parse_plain_numbers(unwrap_text(_select_present_text(cells)))


def _is_flag_column(units: Units, index: int, name: str) -> bool:
    """Return whether every cell is a form of yes or no. Two units with another value make the column text."""
    counter, flags, first_error = units.create_counter(), set[str](), None
    for batch in units.source.batches():
        encoded = batch.cells[index].dictionary_encode(null_encoding="encode")
        text = clean_text(encoded.dictionary)
        is_flag = np.asarray(pc.is_in(text, _FLAGS))
        flags.update(text.filter(is_flag).to_pylist())
        is_other = (~is_flag & ~is_missing(text))[np.asarray(encoded.indices)]
        counter.add_rows(batch, is_other)
        if not flags or counter.count > 1 or (counter.count and units.is_exempt):
            return False
        if first_error is None and is_other.any():
            problem = f'is the only value that is not yes or no. Correct it, or set types = {{ "{name}" = "text" }}.'
            first_error = AmbiguityError(batch.error(index, int(is_other.argmax()), problem), index, "types")
        if first_error is None and flags not in ({"f"}, {"n"}, {"t"}, {"y"}):  # one letter may start a sorted column
            break
    if first_error is not None:
        raise first_error
    return True


def _is_time_column(units: Units, index: int, name: str, is_time_cell: NDArray[np.bool_]) -> bool:
    """Return whether all numbers are times. If about half are, or only one, the column is ambiguous."""
    time_count, other_count = int(is_time_cell.sum()), int((~is_time_cell).sum())
    if time_count and not other_count and (time_count > 1 or units.is_exempt):
        return True
    if time_count and other_count <= time_count + 2 and not units.is_exempt:
        raise _build_error(units, index, name, "is among numbers that may be times", '"time" or "number"')
    return False


def _compute_identifier_margin(numbers: NDArray[np.float64], is_named: bool, max_step: float) -> float:
    """Return a value that is not negative for distinct integers that have an identifier's name or count up or down."""
    min_count = _MIN_NAMED_IDENTIFIER_COUNT if is_named else _MIN_UNNAMED_IDENTIFIER_COUNT
    if len(numbers) < min_count - 1:
        return -np.inf
    integers = numbers[numbers == np.floor(numbers)]
    match_count = len(np.unique(integers))
    if not is_named:
        steps = np.diff(integers)
        match_count = min(match_count, 1 + max(((way >= 1) & (way <= max_step)).sum() for way in (steps, -steps)))
    exception_margin = match_count - (1 - _MAX_EXCEPTION_FRACTION) * len(numbers)
    return float(min(exception_margin, _MARGIN_WIDTH * (len(numbers) - min_count)))


def _build_error(units: Units, index: int, name: str, problem: str, kinds: str) -> AmbiguityError:
    value = _select_present_text(units.sample[index])[0].as_py()[:40]
    message = (
        f"{units.source.name}, column {name!r}: {value!r} {problem}. Under [data], give the column the type {kinds} "
        "in `types`, or list it in `ignore`."
    )
    return AmbiguityError(message, index, "types")

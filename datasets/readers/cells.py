"""Cells to numbers, category codes and labels. A cell that does not fit its column is an error."""

import re
import unicodedata
import zlib
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.readers.amounts import CreditSigns, identify_currencies, normalize_amounts
from dpxfin.datasets.readers.batches import EMPTY_TEXT, Batch, convert_to_text

MISSING_MARKERS = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"])
# Text columns of reader version 1 treat these as ordinary categories.
DATABASE_NULL_MARKERS = ("\\n", "(null)", "<null>", "[null]", "<na>", "#null!", ".")
_NULL_MARKERS = pa.array([*MISSING_MARKERS, *DATABASE_NULL_MARKERS, "nat"])
FLAG_VALUES = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1, "n": 0, "y": 1, "f": 0, "t": 1}
_FLAG_WORD_SET = frozenset(filter(str.isalpha, FLAG_VALUES))
_FLAG_WORDS = pa.array(sorted(_FLAG_WORD_SET))
_GROUPING = {".": "[, '’\u00a0\u202f]", ",": "[. '’\u00a0\u202f]"}


def clean_text(cells: pa.Array) -> pa.Array:
    """Convert `cells` to trimmed, lowercase strings, with "" for null."""
    return pc.utf8_lower(pc.utf8_trim_whitespace(convert_to_text(cells)))


def is_missing(text: pa.Array) -> NDArray[np.bool_]:
    """Return which cells of the trimmed, lowercase `text` are empty or a null marker."""
    return np.asarray(pc.is_in(text, _NULL_MARKERS))


def is_number(text: pa.Array, decimal: str) -> NDArray[np.bool_]:
    """Return which cells of `text` are numbers with the mark `decimal`, with or without digit grouping."""
    grouping = _GROUPING[decimal]  # groups of three digits, or of two and then three as in India
    integer_part = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+|[1-9]\d?({grouping}\d\d)+{grouping}\d{{3}})"
    pattern = rf"^[-+−]?({integer_part}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$"
    return np.asarray(pc.match_substring_regex(text, pattern))


def has_unit(text: pa.Array) -> NDArray[np.bool_]:
    """Return which cells of `text` are numbers with a unit, such as 3.5 kg. They must not become categories."""
    pattern = r"^(-?[$€£¥] ?-?\d[\d., ]*|-?\d[\d., ]*[$€£¥%]|-?([\d,]*\d|\d{1,3}([. ']\d{3})+)[.,]\d+ ?[a-z]{1,4})$"
    return np.asarray(pc.match_substring_regex(text, pattern))


def read_numbers(
    batch: Batch,
    column: int,
    decimal: str,
    currencies: dict[int, str] | None = None,
    signs: CreditSigns | None = None,
) -> NDArray[np.float64]:
    """Parse a column of numbers, amounts or yes/no flags.

    Args:
        batch: The rows.
        column: The column index.
        decimal: The decimal mark.
        currencies: The first currency seen in each column, updated in place. None allows mixed currencies.
        signs: The table's convention for credit and debit marks. By default credits are positive where that is certain.

    Returns:
        Finite numbers, with NaN for a missing cell. Yes is 1 and no is 0.

    Raises:
        DataError: A cell is not a finite number, states a second currency, or has an ambiguous sign.
    """
    cells, original = batch.cells[column], None
    if _starts_with_flag(cells) and (flags := _read_flags(batch, column)) is not None:
        return flags
    try:
        values = _cast_numbers(cells, decimal)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        original = clean_text(cells)
        if pc.any(pc.is_in(original, _FLAG_WORDS)).as_py() and (flags := _read_flags(batch, column)) is not None:
            return flags
        missing, text = is_missing(original), normalize_amounts(original)
        if not (is_valid := missing | is_number(text, decimal)).all():
            row = int(is_valid.argmin())
            raise batch.error(column, row, _describe_invalid_number(text[row : row + 1], decimal)) from None
        if currencies is not None and text is not original:
            _require_one_currency(batch, column, pc.if_else(missing, None, original), currencies)
        digits = pc.replace_substring_regex(text, _GROUPING[decimal], "")
        digits = pc.replace_substring(pc.replace_substring(digits, decimal, "."), "−", "-")
        values, original = _cast_numbers(pc.if_else(missing, None, digits), "."), None if text is original else original
    batch.require(column, ~np.isinf(values), "is not a finite number")
    return (signs or CreditSigns(None)).apply_signs(batch, column, values, original)


def _describe_invalid_number(cell: pa.Array, decimal: str) -> str:
    other_mark = "," if decimal == "." else "."
    if is_number(cell, other_mark)[0]:
        return f"is not a number with the decimal mark {decimal!r}. Correct it, or set decimal under [data]."
    if cell[0].as_py().startswith("#"):
        return 'is not a number but a spreadsheet error. Correct it, or map it to "" with `values` under [data].'
    return (
        "is not a number. Correct it, remove its unit, or map it with `values` under [data]. "
        "If the column holds codes, list it in `text`."
    )


def _starts_with_flag(cells: pa.Array) -> bool:
    """Detect most flag columns before the cast to numbers, which is slow when it fails."""
    return isinstance(cells, pa.StringArray) and len(cells) > 0 and cells[0].as_py().strip().lower() in _FLAG_WORD_SET


def _read_flags(batch: Batch, column: int) -> NDArray[np.float64] | None:
    """Return the flags as 0, 1 and NaN, or None if most values are not flags."""

    def encode_flag(text: str) -> int:
        return FLAG_VALUES.get(code, -1) if (code := normalize_code(text)) else 2

    codes = map_distinct(batch.cells[column], encode_flag)
    if 2 * (codes < 0).sum() > (codes < 2).sum():
        return None
    problem = "is not yes or no. Correct it, map it with `values`, or list the column in `text` under [data]."
    batch.require(column, codes >= 0, problem)
    return np.where(codes == 2, np.nan, codes)


def _require_one_currency(batch: Batch, column: int, text: pa.Array, currencies: dict[int, str]) -> None:
    stated = identify_currencies(text)
    if stated.null_count < len(stated):
        expected = currencies.setdefault(column, stated.drop_null()[0].as_py())
        error_message = (
            f"is in another currency than the column's amounts in {expected.upper()}. Convert them to one currency, "
            "export the currency as a separate column, or list the column in `ignore` under [data]."
        )
        batch.require(column, pc.equal(stated, expected).fill_null(True), error_message)


def _cast_numbers(cells: pa.Array, decimal: str) -> NDArray[np.float64]:
    if decimal == "," and pa.types.is_string(cells.type):
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    is_numeric = isinstance(cells, pa.DoubleArray | pa.Int64Array)  # NumPy converts these itself
    return np.asarray(cells if is_numeric else cells.cast(pa.float64(), safe=False), dtype=np.float64)


@lru_cache(maxsize=1 << 16)
def normalize_category(text: str) -> str:
    """Normalize the case, Unicode form, surrounding whitespace and trailing period of `text`."""
    return unicodedata.normalize("NFKC", text).lower().strip().removesuffix(".")


@lru_cache(maxsize=1 << 16)
def normalize_code(key: str) -> str:
    """Return one form for the equivalent forms of the category `key`.

    >>> normalize_code("0742.0"), normalize_code("5,411"), normalize_code('="0742"')
    ('742', '5411', '742')
    """
    if key in DATABASE_NULL_MARKERS:
        return ""
    if key.startswith('="') and key.endswith('"'):
        key = key[2:-1]
    if match := re.fullmatch(r"([1-9]\d{0,2}([,.'’ ])\d{3}(?:\2\d{3})*)(?:[.,]00?)?", key):
        return match[1].replace(match[2], "")
    if match := re.fullmatch(r"'?(?:\+|(-))?0*(\d+)(?:[.,](?:0{1,2}|0{4,}))?", key):
        return (match[1] or "") + match[2]
    return key


def map_distinct(cells: pa.Array, convert: Callable[[str], int]) -> NDArray[np.int64]:
    """Apply `convert` to each distinct text once. Missing cells reach it as the empty text."""
    encoded = cells.dictionary_encode(null_encoding="encode") if len(cells) > 1 else None
    texts = clean_text(cells if encoded is None else encoded.dictionary).to_pylist()
    keys = ("" if text in MISSING_MARKERS else normalize_category(text) for text in texts)
    codes = np.fromiter(map(convert, keys), dtype=np.int64, count=len(texts))
    return codes if encoded is None else codes.take(np.asarray(encoded.indices, np.intp))


@lru_cache(maxsize=1 << 16)
def hash_text(text: str) -> int:
    """Return a 28-bit public hash of `text`. Stored models depend on it, so it must not change."""
    return (zlib.crc32(text.encode()) * 0x9E3779B1 & 0xFFFFFFFF) >> 4


def read_identifiers(batch: Batch, column: int) -> pa.Array:
    """Parse a column of bank or account ids.

    Args:
        batch: The rows.
        column: The column index.

    Returns:
        Lowercase strings without leading zeros, which spreadsheets drop.

    Raises:
        DataError: An id is empty or in scientific notation.
    """
    text = pc.ascii_lower(pc.ascii_trim_whitespace(convert_to_text(batch.cells[column])))
    batch.require(column, pc.not_equal(text, EMPTY_TEXT), "is where an id is needed")
    characters = np.frombuffer(text.buffers()[2] or b"", dtype=np.int8)
    if ((characters < ord("0")) & (characters != ord("-"))).any():  # other punctuation, or not ASCII
        error_message = "is an id that a spreadsheet has turned into a number. Export the column again as text."
        batch.require(column, pc.invert(pc.match_substring_regex(text, r"^\d[.,]\d+e\+\d+$")), error_message)
        grouped = pc.match_substring_regex(text, r"^[1-9]\d{0,2}(\D\d{3})+$")
        text = pc.if_else(grouped, pc.replace_substring_regex(text, r"[.,'’ \x{a0}\x{202f}]", ""), text)
        text = pc.replace_substring_regex(text, r"^(\d+)[.,]0+$", r"\1")
    return pc.ascii_ltrim(text, "0")


def read_labels(batch: Batch, column: int, positive: str | None) -> NDArray[np.bool_]:
    """Parse a label column.

    Args:
        batch: The rows.
        column: The column index.
        positive: The value of the positive class. None accepts 0/1, true/false and yes/no.

    Returns:
        Whether each row is positive.

    Raises:
        DataError: A label is missing or unrecognized.
    """
    return np.asarray(read_label_codes(batch, column, positive) == 1)


def read_label_codes(
    batch: Batch, column: int, positive: str | None, *, allows_empty: bool = False
) -> NDArray[np.integer]:
    """Do as `read_labels`, but return 1 or 0 for each row, and with `allows_empty` -1 for an empty cell."""

    def strip_zero_fraction(text: str) -> str:
        return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)

    def encode_label(text: str) -> int:
        if allows_empty and not text:
            return -1
        if positive is not None and text:
            return int(strip_zero_fraction(text) == strip_zero_fraction(normalize_category(positive)))
        return FLAG_VALUES.get(strip_zero_fraction(text), -2)

    codes = map_distinct(batch.cells[column], encode_label)
    error_message = (
        "is not a label. Use 0/1, true/false or yes/no, or name the positive class with `positive` under [data]."
    )
    batch.require(column, codes >= -1, error_message)
    return codes

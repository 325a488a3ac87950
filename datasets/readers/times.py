"""Parsing of dates and times to seconds of local time."""

import re
from datetime import datetime
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.readers.amounts import unwrap_text
from dpxfin.datasets.readers.cells import clean_text, is_missing
from dpxfin.datasets.readers.months import translate_month_names
from dpxfin.datasets.readers.sources import Batch, DataError

_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ][a-z]{3,9}[- ]\d{2,4}|[a-z]{3,9} \d{1,2},? \d{4}"
_CLOCK = r"\d{1,2}:\d\d(:\d\d(\.\d+)?)? ?([ap]m)? ?(z|utc|[-+]\d\d:?\d\d)?"
_TIME = rf"^(({_DATE})([t ,]+{_CLOCK})?|{_CLOCK})$"
_SERIAL_DATES = (30_000, 50_000)  # a spreadsheet's day numbers, from 1982 to 2036
_UNIX_SECONDS = (1e8, 4.2e9)  # from 1973 to 2103
_PROBE_SIZE = 8  # cells that show cheaply that a column is not ISO 8601
_SLASH_TO_DASH, _TO_SECONDS = pc.ReplaceSubstringOptions("/", "-"), pc.CastOptions.safe(pa.timestamp("s"))
_SERIAL_DATE_OF_1970 = 25_569
_CLOCKS = (" %H:%M", " %H:%M:%S", "", " %I:%M %p", " %I:%M:%S %p")
_NORMALIZATION_RULES = (
    (r"(:\d\d)(\.\d+)? ?([ap]m)? ?(z|utc|[-+]\d\d:?\d\d)?$", r"\1 \3"),
    (r"(\d)t(\d)", r"\1 \2"),
    (r"^(\d{1,2}:)", r"1970 01 01 \1"),
    (r"^(\d{1,2})\.(\d{1,2})\.(\d{4})", r"\3 \2 \1"),  # dotted dates put the day first everywhere
    (r"^(\d{1,2})\.(\d{1,2})\.(\d\d)", r"20\3 \2 \1"),
    (r"[-/., ]+", " "),
    (r" $", ""),
)


_EXPORT_FORMATS = (
    (r"[\p{Zs}\t]+", " "),
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", ""),
    (r"^(\d{4}) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일] ?", r"\1-\2-\3 "),
    (r"^(\d+)\. (\d+)\. (\d+)\.?", r"\1.\2.\3"),
    (r"^(\d{4})(\d\d)(\d\d)[t ](\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5:\6"),  # ISO 8601 basic
    (r"^(\d{1,2})([a-z]{3})(\d{4}|\d\d)(?::|\b)", r"\1-\2-\3 "),  # SAS
    (r"^(\d{4}-\d\d-\d\d)-(\d\d)[.:](\d\d)[.:](\d\d)", r"\1 \2:\3:\4"),  # DB2
    (r"^(\S+[-/.]\d+,? \d{1,2})\.(\d\d)\.(\d\d)", r"\1:\2:\3"),  # Oracle
    (r"^(\S+[-/.]\d+,? \d{1,2})[.h](\d\d)\b", r"\1:\2"),
    (r"(\d:\d\d:\d\d)[:,](\d+)", r"\1.\2"),  # SQL Server
    (r"(:\d\d\S* ?(?:[ap]m )?)(?:gmt|utc)([-+])", r"\1\2"),
    (r"(:\d\d(?:\.\d+)? ?(?:[ap]m ?)?[-+]\d\d)$", r"\1:00"),  # PostgreSQL
    (r" gmt$", " utc"),
    (r" +$", ""),
)
_UTC_OFFSET = r":\d\d(?:\.\d+)? ?(?:[ap]m)? ?(?:z|utc|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d))$"
# Inferred as a time even if no format matches, so that it is rejected instead of being hashed as text.
_RESEMBLES_TIME = r"^(\pL+[.,]* +){0,2}\d.{4,30}\d:\d\d.{0,30}$|^\d{1,2}\.?[- ](de )?\pL{3,10}\.?[- ](de )?(19|20)\d\d$"


def _normalize_export_formats(text: pa.Array) -> pa.Array:
    text = translate_month_names(unwrap_text(text))
    if (np.asarray(pc.match_substring_regex(text, _TIME)) | is_missing(text)).all():
        return text
    for pattern, replacement in _EXPORT_FORMATS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def is_time(text: pa.Array) -> NDArray[np.bool_]:
    """Return which cells of the trimmed, lowercase `text` resemble a date or a time."""
    # Normalizing is slow, and every form has two numbers with a separator, a month's name or a T between them.
    matches = np.array(pc.match_substring_regex(text, r"\d.*[^a-z\d].*\d|\d[a-z]{3,}\d\d|\d{8}t\d"))
    if matches.any():
        candidates = _normalize_export_formats(text.filter(matches))
        matches[matches] = np.asarray(pc.match_substring_regex(candidates, f"{_TIME}|{_RESEMBLES_TIME}"))
    return matches


def _convert_to_seconds(timestamps: pa.Array) -> NDArray[np.float64]:
    local = pc.local_timestamp(timestamps) if getattr(timestamps.type, "tz", None) else timestamps
    return np.asarray(local.cast(pa.timestamp("s"), safe=False).cast(pa.int64()), dtype=np.float64)


def _apply_utc_offsets(text: pa.Array, seconds: NDArray[np.float64], time_zone: str) -> NDArray[np.float64]:
    offsets = pc.extract_regex(text, _UTC_OFFSET)
    has_offset = np.asarray(offsets.is_valid()) & ~np.isnan(seconds)
    signs, *fields = offsets.filter(has_offset).flatten()
    hours, minutes = (np.asarray(pc.utf8_lpad(field, 1, "0").cast(pa.int64())) for field in fields)
    shifts = np.where(np.asarray(pc.equal(signs, "-")), -60, 60) * (60 * hours + minutes)
    instants = pa.array(seconds[has_offset].astype(np.int64) - shifts, pa.timestamp("s", time_zone))
    seconds[has_offset] = _convert_to_seconds(instants)
    return seconds


def parse_plain_numbers(text: pa.Array) -> NDArray[np.float64]:
    """Parse the cells of `text` that are unsigned numbers without grouping. Any other cell is NaN."""
    numbers = pc.if_else(pc.match_substring_regex(text, r"^\d+([.,]\d+)?(e\+?\d\d?)?$"), text, None)
    return np.asarray(pc.replace_substring(numbers, ",", ".").cast(pa.float64()), dtype=np.float64)


def decode_compact_times(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert `numbers` of the form YYYYMMDD, YYYYMMDDhhmm or YYYYMMDDhhmmss to seconds. Any other is NaN.

    >>> decode_compact_times(np.array([19700102, 19700102000130, 19700230]))
    array([86400., 86490.,    nan])
    """
    seconds = np.full(len(numbers), np.nan)
    for factor in (10**6, 100, 1):
        if len(rows := np.flatnonzero((numbers >= 19e12 / factor) & (numbers < 21e12 / factor))):
            digits = numbers[rows].astype(np.int64) * factor
            month, day, hour, minute, second = (digits // 10**power % 100 for power in (8, 6, 4, 2, 0))
            months = (12 * (digits // 10**10 - 1970) + month - 1).astype("datetime64[M]")
            dates = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
            is_valid = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months)
            is_valid &= (hour < 24) & (minute < 60) & (second < 60) & (numbers[rows] % 1 == 0)
            seconds[rows[is_valid]] = (86_400 * dates.astype(np.int64) + 3600 * hour + 60 * minute + second)[is_valid]
    return seconds


def decode_elapsed_times(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert `numbers` that are serial dates, or Unix times in s, ms, µs or ns, to seconds. Any other is NaN.

    >>> decode_elapsed_times(np.array([45_000.5, 1.7e12, 12.0])).tolist()
    [1678881600.0, 1700000000.0, nan]
    """
    seconds = np.full(len(numbers), np.nan)
    is_serial = (numbers >= _SERIAL_DATES[0]) & (numbers < _SERIAL_DATES[1])
    seconds[is_serial] = np.round((numbers[is_serial] - _SERIAL_DATE_OF_1970) * 86_400)
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        is_unix = (numbers >= _UNIX_SECONDS[0] * ticks_per_second) & (numbers < _UNIX_SECONDS[1] * ticks_per_second)
        seconds[is_unix] = np.floor(np.round(numbers[is_unix] / ticks_per_second, 5))
    return seconds


def _decode_numeric_times(numbers: NDArray[np.float64], time_zone: str | None) -> NDArray[np.float64]:
    """Decode any kind of number. Only a Unix time is an instant, which is converted to `time_zone`."""
    compact, elapsed = decode_compact_times(numbers), decode_elapsed_times(numbers)
    elapsed[(numbers >= 19e10) & (numbers < 21e10)] = np.nan  # an invalid YYYYMMDDhhmm, not milliseconds in 1976
    if time_zone and (is_instant := ~np.isnan(elapsed) & (numbers >= _UNIX_SECONDS[0])).any():
        instants = pa.array(elapsed[is_instant].astype(np.int64), pa.timestamp("s", time_zone))
        elapsed[is_instant] = _convert_to_seconds(instants)
    return np.where(np.isnan(compact), elapsed, compact)


def read_times(
    batch: Batch, column: int, order: str, time_zone: str | None = None, *, dotted_month_first: bool = False
) -> NDArray[np.float64]:
    """Parse a column of dates or times.

    Args:
        batch: The rows.
        column: The column's index.
        order: "day-first", "month-first", "year-first" or "unknown".
        time_zone: The zone to which times with a UTC offset are converted. None ignores offsets.
        dotted_month_first: Whether 01.02.2024 is in January.

    Returns:
        Seconds of local time since 1970, with NaN for a missing cell.

    Raises:
        DataError: A cell matches no supported format.
    """
    cells = batch.cells[column]
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        if time_zone and getattr(cells.type, "tz", None):
            cells = cells.cast(pa.timestamp(cells.type.unit, time_zone))
        return _convert_to_seconds(cells)
    if pa.types.is_string(cells.type) and (timestamps := parse_iso_times(cells)) is not None:
        return np.asarray(timestamps.view(pa.int64()), dtype=np.float64)
    encoded = cells.dictionary_encode(null_encoding="encode")
    text = _normalize_export_formats(clean_text(encoded.dictionary))
    if dotted_month_first:
        text = pc.replace_substring_regex(text, r"^(\d{1,2})\.(\d{1,2})\.", r"\1/\2/")
    if order == "year-first":
        for years, century in (("69|[7-9]\\d", 19), ("\\d\\d", 20)):  # as strptime reads a year of two digits
            text = pc.replace_substring_regex(text, rf"^({years})([-/.]\d+[-/.]\d\d?)\b", rf"{century}\1\2")
    seconds = _parse_times(text, order)
    if (is_unparsed := np.isnan(seconds)).any():
        seconds[is_unparsed] = _decode_numeric_times(parse_plain_numbers(text.filter(is_unparsed)), time_zone)
    if time_zone:
        seconds = _apply_utc_offsets(text, seconds, time_zone)
    indices = np.asarray(encoded.indices, np.intp)
    error_message = (
        "is not a date or time in a known form. Write it as ISO 8601, or set date_order under [data]. "
        "If the column holds no times, give it another type in `types`."
    )
    batch.require(column, (is_missing(text) | ~np.isnan(seconds))[indices], error_message)
    return seconds[indices]


def parse_iso_times(cells: pa.Array) -> "pa.Array | None":
    """Parse the strings `cells` if all put the year first, as most files do, or else return None."""
    if len(cells) > _PROBE_SIZE and parse_iso_times(cells[:_PROBE_SIZE]) is None:
        return None
    try:
        return pc.call_function("cast", [pc.call_function("replace_substring", [cells], _SLASH_TO_DASH)], _TO_SECONDS)
    except pa.ArrowInvalid:
        return None


def parse_split_date(text: str) -> float:
    """Parse the year-first date `text` to seconds since 1970, or raise `DataError`."""
    seconds = _parse_times(pa.array([text.strip().lower()]), "unknown")[0] if re.match(r"\s*\d{4}\D", text) else np.nan
    if np.isnan(seconds):
        raise DataError(f"the split date {text!r} is not a date. Write it year first, as in 2022-09-07.")
    return float(seconds)


def _parse_times(text: pa.Array, order: str) -> NDArray[np.float64]:
    """Apply the format of the first unparsed cell to all unparsed cells, repeatedly. Failures are NaN."""
    import pandas as pd

    pending = np.flatnonzero(np.asarray(pc.match_substring_regex(text, _TIME)))
    for pattern, replacement in _NORMALIZATION_RULES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    numeric = {"day-first": ["%d %m"], "month-first": ["%m %d"]}.get(order, [])
    dates = ["%Y %m %d", *map(" ".join, product([*numeric, "%d %b", "%d %B", "%b %d", "%B %d"], ["%Y", "%y"]))]
    if order == "unknown":  # day and month agree in every cell that was seen
        text = pc.replace_substring_regex(text, "|".join(rf"^0?({n}) 0?{n} " for n in range(1, 13)), r"=\0")
        dates += ["=%d %m %Y", "=%d %m %y"]
    time_formats = [date + clock for date, clock in product(dates, _CLOCKS)]
    seconds = np.full(len(text), np.nan)
    while len(pending):
        time_format = next(
            (form for form in time_formats if _matches_format(text[int(pending[0])].as_py(), form)), None
        )
        if time_format is None:
            break
        time_formats.remove(time_format)
        parsed = pd.to_datetime(text.take(pending).to_pandas(), format=time_format, errors="coerce").to_numpy()
        is_parsed = ~np.isnat(parsed)
        seconds[pending[is_parsed]] = parsed[is_parsed].astype("datetime64[s]").astype(np.int64)
        pending = pending[~is_parsed]
    return seconds


def _matches_format(text: str, time_format: str) -> bool:
    try:
        datetime.strptime(text, time_format)
    except ValueError:
        return False
    return True

"""Translation of month names in other languages, from Babel's locale data."""

from collections import defaultdict
from functools import cache
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc

LANGUAGES = (
    *("bg", "ca", "cs", "da", "de", "de_AT", "el", "en", "es", "et", "fi", "fr", "hr", "hu", "id", "it"),
    *("lt", "lv", "ms", "nb", "nl", "pl", "pt", "ro", "ru", "sk", "sl", "sv", "tr", "uk"),
)
_ENGLISH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_ENGLISH_WORDS = {*_ENGLISH_NAMES, *(name[:3] for name in _ENGLISH_NAMES)}
_NAMED_MONTH_DATE = (
    r"^(?:[\pL-]+\.?,? )?(?P<day>\d{1,2})(?:\.|er|º|st|nd|rd|th)?[-/\p{Zs}]*(?:de )?(?P<month>\pL{3,})\.?,?"
    r"[-/\p{Zs}]*(?:de )?(?P<year>\d{4}|\d\d)(?:\p{Zs}?[гр]\.)?(?P<clock>[ ,:].*|)$"
)


def translate_month_names(text: pa.Array) -> pa.Array:
    """Rewrite dates with a day, a month name and a year as `day-mon-year` in English.

    Args:
        text: Trimmed, lowercase cells. Each is rewritten independently of the others.

    Returns:
        The cells. A name that is unknown, or that means different months in two of `LANGUAGES`, is unchanged.

    >>> translate_month_names(pa.array(["3. märz 2024 10:15", "1 de enero de 2024"])).to_pylist()
    ['3-mar-2024 10:15', '1-jan-2024']
    """
    if not pc.any(pc.match_substring_regex(text, r"\pL{3}")).as_py():
        return text
    days, names, years, clocks = pc.extract_regex(text, _NAMED_MONTH_DATE).flatten()
    encoded = names.dictionary_encode()
    months = [name[:3] if name in _ENGLISH_WORDS else _load_months().get(name) for name in encoded.dictionary.tolist()]
    dates = pc.binary_join_element_wise(days, pa.array(months, pa.string()).take(encoded.indices), years, "-")
    return pc.coalesce(pc.binary_join_element_wise(dates, pc.replace_substring_regex(clocks, "^:", " "), ""), text)


@cache
def _load_months() -> dict[str, str]:
    """Map each unambiguous month name, and its first three letters, to the English abbreviation."""
    from babel import Locale

    numbers, prefix_numbers = defaultdict(set), defaultdict(set)
    for language, context, width in product(LANGUAGES, ("format", "stand-alone"), ("wide", "abbreviated")):
        for number, name in Locale.parse(language).months[context][width].items():
            word = name.lower().split()[-1].rstrip(".")
            numbers[word].add(number)
            prefix_numbers[word[:3]].add(number)
    numbers["mrz"].add(3)  # German Windows and Excel
    candidates = prefix_numbers | numbers
    return {word: _ENGLISH_NAMES[min(months) - 1][:3] for word, months in candidates.items() if len(months) == 1}

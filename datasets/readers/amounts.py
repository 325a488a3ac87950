"""Normalization of currency symbols, sign conventions and space characters in amounts."""

import re
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.readers.batches import AmbiguityError, Batch, DataError

_SYMBOL = r"[a-z]{0,3}\p{Sc}[a-z]{0,2}"
_LOCAL_SYMBOLS = ("kr", "zł", "kč", "ft", "lei", "fr", "sfr", "rs", "rp", "rm", "tl", "руб", "грн", "лв", "円", "元")
_FULLWIDTH_DIGIT = r"[\x{ff10}-\x{ff19}]"
_DIGITS = r"([\d.,][\d.,' ]*)"
_CENTS = r"([\d.,']*\d[.,]\d\d)"
_WRAPPED_TEXT = r"""^="(.*)"$|^'([-+(]?\d.*)$"""
_SIGN_RULES = (
    (rf"^\( *-?{_DIGITS}\)$", r"-\1"),
    (rf"^<{_DIGITS}>$", r"-\1"),
    (rf"^{_DIGITS}(-|d[rb]\.?)$", r"-\1"),
    (rf"^(?:- +|d[rb]\.? +){_DIGITS}$", r"-\1"),
    (rf"^{_DIGITS}(\+|cr\.?)$", r"\1"),
    (rf"^(?:\+ +|cr\.? +){_DIGITS}$", r"\1"),
    (rf"^(?:{_DIGITS} (?:[sd]|soll|debit)|(?:[sd]|soll|debit) +{_DIGITS}|{_CENTS}[sd])$", r"-\1\2\3"),
    (rf"^(?:{_DIGITS} (?:[hc]|haben|credit)|(?:[hc]|haben|credit) +{_DIGITS}|{_CENTS}[hc])$", r"\1\2\3"),
)
_LETTER_MARKS = ("s", "h", "d", "c")  # Soll, Haben, debit and credit, unless they are units
_CREDIT_MARKS, _DEBIT_MARKS = ("cr", "h", "c", "haben", "credit"), ("dr", "db", "s", "d", "soll", "debit")
_SIGN_REMEDY = 'Set credit_sign = "positive" or "negative" under [data], for the amounts that are marked as credits.'


@cache
def _build_currency_pattern() -> str:
    from babel.core import get_global

    codes = [code.lower() for code in get_global("all_currencies")]
    return "(?:" + "|".join(map(re.escape, [*codes, *_LOCAL_SYMBOLS])) + ")"


def unwrap_text(text: pa.Array) -> pa.Array:
    """Remove the formula or the apostrophe with which an export makes a spreadsheet keep a cell of `text` as text.

    >>> unwrap_text(pa.array(['="0742"', "'0742"])).to_pylist()
    ['0742', '0742']
    """
    characters = np.frombuffer(text.buffers()[2] or b"", dtype=np.uint8)
    if not ((characters == ord("=")) | (characters == ord("'"))).any():
        return text
    return pc.replace_substring_regex(text, _WRAPPED_TEXT, r"\1\2")


def normalize_amounts(text: pa.Array) -> pa.Array:
    """Remove currency symbols and ISO codes, and write every sign as a leading minus.

    Args:
        text: Trimmed, lowercase cells. Each is rewritten independently of the others.

    Returns:
        The cells, with their decimal and grouping marks unchanged. Debits (DR, DB, D, S) are negative.

    >>> normalize_amounts(pa.array(["($1,200.50)", "eur 3,10-", "7.00 cr"])).to_pylist()
    ['-1,200.50', '-3,10', '7.00']
    """
    text = unwrap_text(text)
    if pc.any(pc.match_substring_regex(text, _FULLWIDTH_DIGIT)).as_py():
        text = pc.if_else(pc.match_substring_regex(text, _FULLWIDTH_DIGIT), pc.utf8_normalize(text, "NFKC"), text)
    candidates = text.filter(pc.match_substring_regex(text, r"^[^:]*\d[^:]*$"))  # no words, no times
    if not pc.any(pc.match_substring_regex(candidates, r"[^\d.,+-]|[-+]$")).as_py():
        return text
    rules = [(r"\p{Cf}", ""), (r"\p{Zs}+", " "), (r"[−‐‑‒–—]", "-"), (r"[’ʼ`´]", "'"), (_SYMBOL, "")]
    if pc.any(pc.match_substring_regex(text, r"^\PL*\pL{2,3}\PL*\d|\d\PL*\pL{2,3}\b|\d.*[^\x00-\x7f]")).as_py():
        currency = _build_currency_pattern()
        rules += [(rf"^([-+( ]*){currency}(?:\. )? *([-+( ]*\d)", r"\1\2"), (rf"(\d[-+) ]*){currency}\.?", r"\1")]
    normalized = text
    for pattern, replacement in [*rules, *_SIGN_RULES]:
        normalized = pc.utf8_trim_whitespace(pc.replace_substring_regex(normalized, pattern, replacement))
    return pc.if_else(pc.match_substring_regex(text, r"\d"), normalized, text)


class CreditSigns:
    """Applies the sign convention of one table's credit and debit marks, and rejects marks that need one.

    Args:
        credit_sign: "positive" or "negative". With None, credits are positive where that is certain.
    """

    def __init__(self, credit_sign: str | None) -> None:
        self._credit_sign = credit_sign
        self._credit_errors: dict[int, DataError] = {}
        self._unmarked_columns: set[int] = set()

    def apply_signs(
        self, batch: Batch, column: int, values: NDArray[np.float64], text: pa.Array | None
    ) -> NDArray[np.float64]:
        """Return `values`, which were parsed with positive credits, under the table's convention.

        Args:
            batch: The rows.
            column: The column index.
            values: The parsed amounts.
            text: The trimmed, lowercase cells, or None if they are plain numbers.

        Raises:
            AmbiguityError: No convention is declared, and a mark is one letter or only the credits are marked.
        """

        def find_marks(marks: tuple[str, ...]) -> NDArray[np.bool_]:
            pattern = rf"(^|[^\pL\p{{Sc}}])({'|'.join(marks)})([^\pL\p{{Sc}}]|$)"
            return np.asarray(pc.match_substring_regex(text, pattern)) & ~np.isnan(values)

        def build_error(is_selected: NDArray[np.bool_], problem: str) -> AmbiguityError:
            error = batch.error(column, int(is_selected.argmax()), f"{problem}. {_SIGN_REMEDY}")
            return AmbiguityError(error, column, "credit_sign")

        is_marked = np.zeros(len(values), dtype=bool) if text is None else find_marks(_CREDIT_MARKS + _DEBIT_MARKS)
        if self._credit_sign is not None:
            return np.where(is_marked, -values, values) if self._credit_sign == "negative" else values
        if is_marked.any():
            if (is_letter := find_marks(_LETTER_MARKS)).any():
                raise build_error(is_letter, "has a unit, which you must remove, or a mark of debit or credit")
            if (is_credit := find_marks(_CREDIT_MARKS)).any():
                problem = "is marked as a credit while other amounts have no mark, so it may be negative"
                self._credit_errors.setdefault(column, build_error(is_credit, problem))
        if column not in self._unmarked_columns and (np.abs(values[~is_marked]) > 0).any():
            self._unmarked_columns.add(column)
        if column in self._unmarked_columns and column in self._credit_errors:
            raise self._credit_errors[column]
        return values


def identify_currencies(text: pa.Array) -> pa.Array:
    """Identify the currency that each amount states.

    Args:
        text: Trimmed, lowercase cells that are valid amounts, or null.

    Returns:
        Each cell's lowercase ISO code, its symbol if Babel has no code for it, or null if it states no currency.

    >>> identify_currencies(pa.array(["€5", "5 eur cr", "$5 cad", "5"])).to_pylist()
    ['eur', 'eur', 'cad', None]
    """
    encoded = pc.replace_substring_regex(text, r"(?:[^\pL\p{Sc}]|ʼ)+", " ").dictionary_encode()
    return pa.array(map(_identify_currency, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _identify_currency(affixes: str) -> str | None:
    words = [word for word in affixes.split() if word not in ("e", *_CREDIT_MARKS, *_DEBIT_MARKS)]
    if not words:
        return None
    word = max(words, key=str.isalpha)  # a code is more specific than a symbol
    return _load_symbol_codes().get(word, word)


@cache
def _load_symbol_codes() -> dict[str, str]:
    from babel import Locale

    # The root locale writes US$ and JP¥ where English writes $ and ¥.
    symbols = [*Locale("root").currency_symbols.items(), *Locale("en").currency_symbols.items()]
    return {symbol.lower(): code.lower() for code, symbol in symbols}

"""Suggestions of the `[data]` roles that the customer unit needs, from column names and sample values."""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa

from dpxfin.datasets.column_types import infer_column_kind
from dpxfin.datasets.currencies import USD_RATES
from dpxfin.datasets.customers import DIRECTION_VALUES
from dpxfin.datasets.readers.cells import clean_text, is_missing
from dpxfin.datasets.schema import normalize_name

ROLES = ("bank", "customer", "account", "counterparty", "direction", "time", "amount", "currency", "channel")
_ID = "(id|no|nr|num|number|key|ref|iban)?"
_NAME_PATTERNS = {
    "customer": f"(customer|cust|client|party){_ID}",
    "account": f"(own|sender|from)?(account|acct|iban){_ID}",
    "counterparty": f"(counterparty|cpty|beneficiary|payee|receiver|recipient|merchant|terminal)(account|acct)?{_ID}",
    "direction": ".*(direction|debitcredit|creditdebit|drcr|crdr|cdtdbt).*|dir|dc|cd|side|flow",
    "time": ".*",
    "amount": ".*(amount|amt).*",
    "currency": ".*(currency|ccy).*|curr?",
}
_UNAMBIGUOUS_DIRECTIONS = ({"in", "out"}, {"incoming", "outgoing"})  # credit and debit may be types of card
_CURRENCY_KEYS = {name.lower() for name in USD_RATES}


def suggest_roles(names: Sequence[str], columns: Sequence[pa.Array], declared: Mapping[str, str]) -> dict[str, str]:
    """Suggest the first fitting column for each role that is not declared.

    Args:
        names: The names of the columns that are free to take a role.
        columns: A sample of each of those columns.
        declared: The column name of each declared role.

    Returns:
        Column names by role. It is empty if the table has neither a customer nor an account column.
    """
    suggestions: dict[str, str] = {}
    for role in _NAME_PATTERNS:
        candidates = (
            name
            for name, cells in zip(names, columns, strict=True)
            if name not in suggestions.values() and _fits_role(role, name, cells)
        )
        has_prerequisite = role != "currency" or "amount" in {*suggestions, *declared}
        if role not in declared and has_prerequisite and (name := next(candidates, None)) is not None:
            suggestions[role] = name
    return suggestions if {"customer", "account"} & {*suggestions, *declared} else {}


def _fits_role(role: str, name: str, cells: pa.Array) -> bool:
    if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
        return False
    matches_name = re.fullmatch(_NAME_PATTERNS[role], normalize_name(name)) is not None
    if not matches_name and role != "direction":
        return False
    if role == "amount":
        return infer_column_kind(cells) == "number"
    text = clean_text(cells).unique()
    is_absent = is_missing(text)
    if role == "currency":
        return not is_absent.all() and set(text.filter(~is_absent).to_pylist()) <= _CURRENCY_KEYS
    if is_absent.any():  # every other role needs a value in each row
        return False
    if role == "direction":
        values = set(text[: len(DIRECTION_VALUES) + 1].to_pylist())
        return values in _UNAMBIGUOUS_DIRECTIONS or (matches_name and values <= DIRECTION_VALUES.keys())
    return role != "time" or infer_column_kind(cells) == "time"

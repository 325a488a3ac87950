"""Which columns of a table identify a privacy unit, and which ones each of the model's inputs is computed from."""

from collections.abc import Iterable

from dpxfin.datasets.customers import count_sides, find_channel_input
from dpxfin.datasets.features.customer_history import list_customer_history_roles
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.features.history import list_history_roles
from dpxfin.datasets.features.origins import list_input_origins
from dpxfin.datasets.schema import Schema, normalize_name

type ColumnNames = tuple[str, ...]

_SENDER, _RECEIVER = ("From Bank", "Account"), ("To Bank", "Account.1")
_AMOUNTS = ("Amount Paid", "Payment Currency", "Amount Received", "Receiving Currency")
_BANKS = _SENDER[0], _RECEIVER[0]


def list_unit_columns(schema: Schema) -> ColumnNames:
    """Return the columns whose values identify a privacy unit of `schema`. There are none if each row is a unit."""
    settings = schema.settings
    if schema.unit == "transaction":
        return ()
    if schema.layout == "table":
        return _deduplicate_names(
            [settings.bank, (settings.customer if schema.unit == "customer" else None) or settings.account]
        )
    if schema.unit == "customer":
        return (*_SENDER, *_RECEIVER)
    return settings.bank or _SENDER[0], settings.account or _SENDER[1]


def list_input_sources(schema: Schema) -> list[tuple[str, ColumnNames]]:
    """Return the name of each input of `schema`, in the order of `list_inputs`, with the columns that it reads."""
    names = [column.name for column in list_inputs(schema)]
    history_roles = (list_customer_history_roles if schema.unit == "customer" else list_history_roles)(schema)
    origins_by_side = [list_input_origins(schema, side) for side in range(count_sides(schema))]
    row_sources = [
        _deduplicate_names(
            name for origins in origins_by_side for origin in origins[index] for name in _expand_origin(schema, origin)
        )
        for index in range(len(names) - len(history_roles))
    ]
    columns_by_role = _map_role_columns(schema)
    history_sources = [
        _deduplicate_names(name for role in ("unit", "time", *roles) for name in columns_by_role[role])
        for roles in history_roles
    ]
    return list(zip(names, [*row_sources, *history_sources], strict=True))


def _expand_origin(schema: Schema, origin: str) -> tuple[str | None, ...]:
    """Add the columns that convert an amount or qualify an account."""
    if schema.layout == "amlworld":  # either amount replaces the other if that one's currency has no rate
        return {_AMOUNTS[0]: _AMOUNTS, _AMOUNTS[2]: _AMOUNTS, _SENDER[1]: _SENDER, _RECEIVER[1]: _RECEIVER}.get(
            origin, (origin,)
        )
    is_converted = schema.unit == "customer" and normalize_name(origin) == normalize_name(schema.settings.amount or "")
    return origin, schema.settings.currency if is_converted else None


def _map_role_columns(schema: Schema) -> dict[str, tuple[str | None, ...]]:
    settings, is_amlworld, is_customer = schema.settings, schema.layout == "amlworld", schema.unit == "customer"
    # Every customer feature is computed by direction, and most of them by account.
    grouping = (settings.account, settings.direction) if is_customer and not is_amlworld else ()
    amounts = (settings.amount, settings.currency if is_customer else None)
    return {
        "unit": (*list_unit_columns(schema), *grouping),
        "time": (settings.time or "Timestamp", settings.clock),
        "counterparty": _RECEIVER if is_amlworld and not settings.counterparty else (settings.counterparty,),
        "amount": _AMOUNTS if is_amlworld else amounts,
        "channel": (find_channel_input(schema),),
        "bank": _BANKS,
        "account": (),
        "direction": (),
    }


def _deduplicate_names(names: Iterable[str | None]) -> ColumnNames:
    return tuple(dict.fromkeys(filter(None, names)))

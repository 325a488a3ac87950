"""Which columns a table has, and of what type. Names and types count as public."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import combinations
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from dpxfin.datasets.amlworld import HEADER
from dpxfin.datasets.column_types import has_dates, infer_column_type
from dpxfin.datasets.readers.cells import clean_text, is_missing, is_number
from dpxfin.datasets.readers.evidence import Units
from dpxfin.datasets.readers.sources import Data, DataError, Source, open_source
from dpxfin.datasets.readers.times import is_time
from dpxfin.datasets.settings import FORMAT_KEYS, DataSettings, is_unset

Unit = Literal["transaction", "account", "customer"]
AMLWORLD_COLUMNS = (*HEADER[:4], "Account.1", *HEADER[5:-1])
AMLWORLD_LABEL = HEADER[-1]
_AMLWORLD_ROLES = {
    "bank": "From Bank",
    "customer": "Account",
    "account": "Account",
    "counterparty": "Account.1",
    "direction": "",
    "amount": "Amount Paid",
    "currency": "Payment Currency",
    "channel": "Payment Format",
}
_ALIASES = {"fromaccount": "account", "toaccount": "account1", "accountduplicated0": "account1"}
_ROW_NUMBERS = re.compile(r"(unnamed\d+|index|indexlevel\d+|level0|id|rowid|row)?")
_MAX_PAIRED_TIME_COLUMNS = 6
# SAML-D's typology column spells out its label.
_LABEL_LEAK_COLUMNS = {"islaundering": "launderingtype"}


class Column(BaseModel):
    """One input of the model.

    Attributes:
        name: The column name.
        kind: Its type.
        knots: Public knots that fix the encoding of a number.
        categories: Public categories that fix the encoding of text.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    kind: Literal["number", "text", "time"]
    knots: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()
    scale: float = Field(default=1.0, gt=0, exclude=True)  # of its encoded features, relative to other inputs


class Schema(BaseModel):
    """The public information needed to read another file like the training file.

    Attributes:
        layout: AMLworld's fixed inputs, or a generic table.
        label: The label column.
        columns: The inputs of a generic table.
        settings: The `[data]` settings.
        unit: The privacy unit.
        history: Whether history features are appended.
        reader_version: The version of the parsing rules.
        elapsed_pairs: The pairs of date columns whose difference is an input.
        identifiers: The columns omitted as running identifiers.
        decimal_mark: The training file's decimal mark, if it was inferred to be a comma.
        date_orders: The order of day and month that was inferred for each of the training file's date columns.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    layout: Literal["amlworld", "table"]
    label: str
    columns: tuple[Column, ...] = ()  # the AMLworld layout has fixed ones
    settings: DataSettings = DataSettings()
    unit: Unit = "transaction"
    history: bool = False
    # Version 1 ignores UTC offsets, and matches codes and currencies as they are written. Stored models depend on it.
    reader_version: Literal[1, 2] = Field(default=1, exclude_if=lambda version: version == 1)
    elapsed_pairs: tuple[tuple[str, str], ...] = Field(default=(), exclude_if=is_unset)
    identifiers: tuple[str, ...] = Field(default=(), exclude_if=is_unset)
    # Unlike the settings of the same kind, these apply only to a file that does not show its own format.
    decimal_mark: Literal[","] | None = Field(default=None, exclude_if=is_unset)
    date_orders: dict[str, Literal["day-first", "month-first"]] = Field(default={}, exclude_if=is_unset)


@lru_cache(maxsize=1 << 14)
def normalize_name(name: str) -> str:
    """Return the column name `name` in lowercase, without whitespace or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


def open_table(data: Data, settings: DataSettings, *, sample: bool = False) -> Source:
    """Open a table with its `[data]` settings.

    Args:
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        settings: Gives the `encoding`, and the `rename` mapping under which several files have the same columns.
        sample: Whether the leading rows suffice, as in `open_source`.

    Returns:
        A source with the first file's column names, before `rename`.

    Raises:
        DataError: The data does not exist, is unreadable, or exceeds a limit.
    """
    renamed = {normalize_name(old): new for old, new in settings.rename.items()}

    def get_column_key(name: str) -> str:
        return normalize_name(renamed.get(normalize_name(name), name))

    return open_source(data, settings.encoding, column_key=get_column_key, sample=sample)


def apply_format_settings(schema: Schema, overrides: DataSettings) -> Schema:
    """Adapt a schema to a file that is written differently from the training file.

    Args:
        schema: The schema of a model or a consortium.
        overrides: The file's settings. Only the `FORMAT_KEYS` that were set explicitly are used.

    Returns:
        A schema with the same inputs. Entries of `rename` and `values` are merged, and other keys are replaced.
    """
    settings = schema.settings
    update = {key: getattr(overrides, key) for key in overrides.model_fields_set.intersection(FORMAT_KEYS)}
    targets = set(map(normalize_name, overrides.rename.values()))
    inherited = {old: new for old, new in settings.rename.items() if normalize_name(new) not in targets}
    values: dict[str, dict[str, str]] = {}
    names: dict[str, str] = {}
    for name, mapping in (*settings.values.items(), *overrides.values.items()):
        values.setdefault(names.setdefault(normalize_name(name), name), {}).update(mapping)
    update |= {"rename": inherited | overrides.rename, "values": values}
    return schema.model_copy(update={"settings": settings.model_copy(update=update)})


class Header:
    """Column lookup by normalized name.

    Args:
        source: The table.
        rename: Maps the file's column names to the schema's.
    """

    def __init__(self, source: Source, rename: Mapping[str, str]) -> None:
        self._source = source
        renamed = {normalize_name(old): new for old, new in rename.items()}
        self.names = [renamed.get(normalize_name(name), name) for name in source.columns]
        self._keys = [normalize_name(name) for name in self.names]
        accounts = [index for index, key in enumerate(self._keys) if key == "account"]
        if len(accounts) == 2:  # AMLworld uses this name for the sender, then for the receiver
            self.names[accounts[1]], self._keys[accounts[1]] = "Account.1", "account1"

    def match_columns(self, name: str) -> list[int]:
        """Return the indices of the columns that match `name`."""
        key = normalize_name(name)
        indices = [index for index, column_key in enumerate(self._keys) if column_key == key]
        indices = indices or [index for index, column_key in enumerate(self._keys) if _ALIASES.get(column_key) == key]
        return indices if len(indices) < 2 else [index for index in indices if self.names[index] == name] or indices

    def find_column(self, name: str) -> int:
        """Return the index of the column `name`, or raise `DataError` if it is absent or duplicated."""
        indices = self.match_columns(name)
        if len(indices) > 1:
            raise DataError(f"{self._source.name} has {len(indices)} columns named {name!r}. Rename all but one.")
        if not indices:
            raise DataError(f"{self._source.name} has no column {name!r}. {self.describe_columns()}")
        return indices[0]

    def describe_columns(self) -> str:
        """List the first 30 column names, for an error message."""
        more = f" and {len(self.names) - 30} more" if len(self.names) > 30 else ""
        return f"Its columns are {', '.join(repr(name[:40]) for name in self.names[:30])}{more}."


def find_units(source: Source, settings: DataSettings, unit: Unit, *, is_amlworld: bool = False) -> Units:
    """Find the columns that assign the rows of a table to privacy units.

    Args:
        source: The table.
        settings: Its `[data]` settings.
        unit: The privacy unit.
        is_amlworld: Whether the table has the AMLworld layout.

    Returns:
        The units. If the table lacks their column, as one to be scored may, each row is a unit.
    """
    names = [(settings.customer if unit == "customer" else None) or settings.account]
    if is_amlworld:
        names = ["Account", "Account.1"] if unit == "customer" else [settings.account or "Account"]
    if unit == "transaction":
        return Units(source)
    header = Header(source, settings.rename)
    return Units(source, [index for name in names if name for index in header.match_columns(name)[:1]])


def has_amlworld_layout(source: Source, settings: DataSettings) -> bool:
    """Return whether `source` has AMLworld's columns, and `settings` do not choose other inputs for a named label."""
    header = Header(source, settings.rename)
    known_count = sum(bool(header.match_columns(name)) for name in AMLWORLD_COLUMNS)
    if settings.label:
        return known_count == len(AMLWORLD_COLUMNS) and not _declares_inputs(settings)
    return known_count >= 5


def _declares_inputs(settings: DataSettings) -> bool:
    return bool(settings.ignore or settings.text or settings.bounds or settings.categories or settings.types)


def infer_schema(source: Source, settings: DataSettings, unit: Unit = "transaction") -> Schema:
    """Detect the AMLworld layout by its column names, or infer each column's majority type.

    Args:
        source: The table. It is read until 5,000 units have been seen.
        settings: The `[data]` settings, which override inferred types.
        unit: The privacy unit, of which no single one may decide a type.

    Returns:
        A schema for the transaction unit.

    Raises:
        DataError: The label or a declared column is absent, a column is nested or ambiguous, or no input remains.
    """
    header = Header(source, settings.rename)
    if has_amlworld_layout(source, settings):
        if _declares_inputs(settings):
            raise DataError("AMLworld files have fixed inputs. To choose your own, also name the label with --label.")
        return Schema(layout="amlworld", label=settings.label or AMLWORLD_LABEL, settings=settings, reader_version=2)
    if settings.label is None:
        raise DataError(
            f"{source.name} is not an AMLworld file, so name its label with --label. {header.describe_columns()}"
        )

    def find_indices(names: Iterable[str | None]) -> list[int]:
        return [header.find_column(name) for name in names if name is not None]

    parties = [settings.bank, settings.customer, settings.account, settings.counterparty]
    skipped = set(find_indices([settings.label, *parties, *settings.ignore]))
    skipped.update(header.match_columns(_LABEL_LEAK_COLUMNS.get(normalize_name(settings.label), "")))
    text_names = [*settings.text, settings.direction, settings.currency, settings.channel]
    declared = {index: Column(name=header.names[index], kind="text") for index in find_indices(text_names)}
    for index, kind in zip(find_indices(settings.types), settings.types.values(), strict=True):
        declared[index] = Column(name=header.names[index], kind=kind)
    for index, (low, high) in zip(find_indices(settings.bounds), settings.bounds.values(), strict=True):
        knots = tuple(low + (high - low) * step / 8 for step in range(9))
        declared[index] = Column(name=header.names[index], kind="number", knots=knots)
    for index, categories in zip(find_indices(settings.categories), settings.categories.values(), strict=True):
        declared[index] = Column(name=header.names[index], kind="text", categories=categories)

    first = source.first
    if normalize_name(settings.label) in map(
        normalize_name, clean_text(first.cells[header.find_column(settings.label)][:5000]).to_pylist()
    ):
        raise DataError(
            f"{source.name} seems to have no header, since {settings.label!r} is also one of that column's values. "
            "Add a row of column names: they are published, so they must not be data."
        )
    columns, identifiers, time_columns, units = [], [], {}, find_units(source, settings, unit)
    roles = {index: role for role in ("amount", "time") for index in find_indices([getattr(settings, role)])}
    for index, name in enumerate(header.names):
        if index in skipped or (index not in declared and _ROW_NUMBERS.fullmatch(normalize_name(name))):
            continue
        cells = first.cells[index]
        if pa.types.is_nested(cells.type):
            raise DataError(
                f"{source.name}, column {name!r} has the nested type {cells.type}. "
                "Flatten it, or list it in `ignore` under [data]."
            )
        if (column := declared.get(index)) is None:
            if (inferred := infer_column_type(units, index, name, roles.get(index))) == "identifier":
                identifiers.append(name)
                continue
            column = Column(name=name, kind=inferred)
        columns.append(column)
        if column.kind == "time" and index not in find_indices([settings.clock]):
            time_columns[index] = name
    dated_names = [
        name for index, name in time_columns.items() if len(time_columns) > 1 and has_dates(units, index, name)
    ]
    if not columns:
        raise DataError(f"{source.name} has no column to learn from besides its label. {header.describe_columns()}")
    return Schema(
        layout="table",
        label=settings.label,
        columns=tuple(columns),
        settings=settings,
        reader_version=2,
        elapsed_pairs=tuple(combinations(dated_names[:_MAX_PAIRED_TIME_COLUMNS], 2)),
        identifiers=tuple(identifiers),
    )


def apply_privacy_unit(schema: Schema, table: Source, unit: Unit, history: bool | None) -> Schema:
    """Adapt a schema to a privacy unit.

    Args:
        schema: The inferred schema.
        table: The table from which it was inferred.
        unit: The privacy unit.
        history: Whether to add history features. None adds them for the account and customer units.

    Returns:
        The adapted schema.

    Raises:
        DataError: A required column is undeclared, or a single unit determines a column's type.
    """
    source, settings = table.name, schema.settings
    if unit == "transaction":
        if history:
            raise DataError(
                "history features let one payment change many rows, so they need the account unit or the customer unit"
            )
        return schema
    history = history is not False
    if unit == "customer":
        _validate_customer_roles(schema, source)
    if schema.layout == "table":
        unit_column = (settings.customer if unit == "customer" else None) or settings.account
        needed = {unit: unit_column, "time": settings.time or not history}
        if missing := [role for role, column in needed.items() if not column]:
            raise DataError(
                f"{source} has no declared {' or '.join(missing)} column, which the {unit} unit needs. In the config, "
                f"under [data], set {' and '.join(f'{role} = COLUMN' for role in missing)}."
                + " Without a time column, set history = false."
                * ("time" in missing)
            )
        numbers = {normalize_name(column.name) for column in schema.columns if column.kind == "number"}
        if settings.amount and normalize_name(settings.amount) not in numbers:
            raise DataError(f"{source} has no column of numbers {settings.amount!r} to serve as the amount")
        _require_types_from_several_units(schema, table, unit, str(unit_column))
    return schema.model_copy(update={"unit": unit, "history": history})


def _validate_customer_roles(schema: Schema, source: str) -> None:
    """Reject a role that the customer unit would otherwise ignore."""
    settings = schema.settings
    if schema.layout == "amlworld":
        for role, expected in _AMLWORLD_ROLES.items():
            if (name := getattr(settings, role)) and normalize_name(name) != normalize_name(expected):
                raise DataError(
                    f"{source} is an AMLworld file, whose customers are its sending and receiving accounts, so "
                    f"{role} = {name!r} does not apply. Remove it from [data]."
                )
        return
    if settings.currency and not settings.amount:
        raise DataError(f"currency = {settings.currency!r} converts the amount, so also set `amount` under [data]")
    text_keys = {normalize_name(column.name) for column in schema.columns if column.kind == "text"}
    if settings.channel and normalize_name(settings.channel) not in text_keys:
        raise DataError(f"channel = {settings.channel!r} must be a text input. Remove it from its other [data] keys.")


def _require_types_from_several_units(schema: Schema, source: Source, unit: Unit, unit_column: str) -> None:
    """Types are published, so one unit's cells must not decide any."""
    settings = schema.settings
    header, first = Header(source, settings.rename), source.first
    units = first.cells[header.find_column(unit_column)]
    declared_names = [*settings.text, *settings.types, settings.direction, settings.currency, settings.channel]
    declared = {normalize_name(name) for name in declared_names if name}
    for column in schema.columns:
        cells = first.cells[header.find_column(column.name)]
        inferred = column.kind != "number" and not column.categories and normalize_name(column.name) not in declared
        if inferred and pa.types.is_string(cells.type):
            text = clean_text(cells)
            other = is_missing(text) | is_number(text, ".") | is_number(text, ",") | is_time(text)
            if len(clean_text(units.filter(~is_missing(text) if column.kind == "time" else ~other)).unique()) < 2:
                raise DataError(
                    f"{source.name}, column {column.name!r}: only one {unit}'s cells make it {column.kind}. "
                    "Correct them, or list the column in `text` or `ignore` under [data]."
                )


def describe_inferred_features(schema: Schema) -> list[str]:
    """Describe what `schema` infers from the table besides column types. All of it counts as public."""
    facts = {
        "decimal mark": [repr(schema.decimal_mark)] if schema.decimal_mark else [],
        "date orders": [f"{name!r} is {order}" for name, order in schema.date_orders.items()],
        "elapsed times": [f"{start!r} to {end!r}" for start, end in schema.elapsed_pairs],
        "columns omitted as running identifiers": [repr(name) for name in schema.identifiers],
    }
    return [f"{title}: {', '.join(names)}" for title, names in facts.items() if names]


def summarize_columns(schema: Schema) -> list[str]:
    """List the columns of `schema` by type, followed by `describe_inferred_features`."""
    names_by_kind: dict[str, list[str]] = {}
    for column in schema.columns:
        names_by_kind.setdefault(column.kind, []).append(repr(column.name))
    lines = [f"{kind}: {', '.join(names)}" for kind, names in names_by_kind.items()]
    return [*(lines or ["the AMLworld layout"]), *describe_inferred_features(schema)]

"""What a user can declare about a table. All of it counts as public."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, field_validator

# These keys describe how a file is written, so they may differ between the files of one model.
FORMAT_KEYS = ("rename", "values", "encoding", "decimal", "date_order", "credit_sign", "time_zone")


def is_unset(value: object) -> bool:
    """Return whether `value` is empty. Such a field is not serialized, which keeps stored digests valid."""
    return not value


class DataSettings(BaseModel):
    """The `[data]` table of a config file. Column names match regardless of case and spacing.

    Attributes:
        label: The label column.
        positive: The label value of the positive class.
        bank: The column that assigns rows to banks.
        bank_names: The public list of banks.
        time: The column of payment times.
        clock: The column of times of day, if `time` has only dates.
        account: The column of account ids.
        counterparty: The column of counterparty ids.
        amount: The amount column for history features.
        ignore: Columns that are not inputs.
        text: Columns that are categorical.
        bounds: The public range of each listed numeric column.
        categories: The public categories of each listed text column.
        rename: Maps the file's column names to the schema's.
        decimal: The decimal mark.
        date_order: The order of day and month in numeric dates. "year-first" is for years of two digits.
        credit_sign: The sign of amounts that are marked as credits. Those marked as debits get the other.
        time_zone: The IANA zone to which times with a UTC offset are converted.
        encoding: The Python codec of text files.
        types: Overrides of inferred column types.
        values: Replacements of cell values, by column.
        customer: The column of customer ids. Without it, each account is one customer.
        direction: The column that says whether a row is incoming or outgoing.
        currency: The column of ISO 4217 codes, by which the customer unit converts the amount.
        channel: The text column by which the customer unit groups some history features.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    label: str | None = None
    positive: str | None = None
    bank: str | None = None
    bank_names: tuple[Annotated[str, Field(pattern=r"^\w[\w .&-]{0,59}$")], ...] = Field((), max_length=250)
    time: str | None = None
    clock: str | None = None
    account: str | None = None
    counterparty: str | None = None
    amount: str | None = None
    ignore: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    bounds: dict[str, tuple[float, float]] = {}
    categories: dict[str, Annotated[tuple[str, ...], Field(min_length=1, max_length=1000)]] = {}
    rename: dict[str, str] = {}
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    credit_sign: Literal["positive", "negative"] | None = Field(default=None, exclude_if=is_unset)
    time_zone: str | None = Field(default=None, exclude_if=is_unset)
    encoding: str | None = Field(default=None, exclude_if=is_unset)
    types: dict[str, Literal["number", "text", "time"]] = Field(default={}, exclude_if=is_unset)
    values: dict[str, dict[str, str]] = Field(default={}, exclude_if=is_unset)
    customer: str | None = Field(default=None, exclude_if=is_unset)
    direction: str | None = Field(default=None, exclude_if=is_unset)
    currency: str | None = Field(default=None, exclude_if=is_unset)
    channel: str | None = Field(default=None, exclude_if=is_unset)

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, name: str | None) -> str | None:
        try:
            return None if name is None else ZoneInfo(name).key
        except (LookupError, ValueError, OSError):
            raise ValueError(f"time_zone must be an IANA name such as 'Europe/Berlin', got {name!r}") from None

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode("utf-8" if name is None else name)
        except (LookupError, ValueError):
            raise ValueError(f"encoding must be a Python text codec such as 'cp1252', got {name!r}") from None
        return name

    @field_validator("bounds")
    @classmethod
    def _validate_bounds(cls, bounds: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        for name, (low, high) in bounds.items():
            if not -1e29 <= low < high <= 1e29:
                raise ValueError(f"the bounds of {name!r} must be [low, high] with low below high, within ±1e29")
        return bounds

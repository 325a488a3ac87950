"""Loading of settings from a TOML file or a mapping, with keyword overrides."""

import tomllib
from collections.abc import Mapping
from datetime import date
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from dpxfin.datasets.settings import DataSettings
from dpxfin.federation.settings import TrainingSettings

MAX_CONFIG_BYTES = 1 << 20
MAX_DOTS_IN_A_KEY = 20
type Config = str | PathLike[str] | Mapping[str, Any] | None


def load_settings(
    config: Config, *, label: str | None = None, **options: object
) -> tuple[TrainingSettings, DataSettings]:
    """Load and validate the settings.

    Args:
        config: A TOML file, a mapping or None.
        label: Overrides the label in `[data]`.
        **options: Override top-level keys. None keeps the configured value.

    Returns:
        The training settings and the data settings.

    Raises:
        ValueError: The file is unreadable, or a key or value is invalid.
    """
    values, location = read_config(config)
    data = values.pop("data", {})
    if not isinstance(data, Mapping):
        raise ValueError(f"{location}data must be a table, written [data]")
    overrides = {name: value for name, value in options.items() if value is not None}
    values |= overrides
    if isinstance(values.get("split_date"), date):
        values["split_date"] = str(values["split_date"])
    return (
        validate_settings(TrainingSettings, values, location, overrides),
        validate_settings(DataSettings, {**data, **({"label": label} if label else {})}, f"{location}[data] ", {}),
    )


def read_config(config: Config) -> tuple[dict[str, Any], str]:
    """Return the values of `config`, and the prefix that names it in error messages."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {}), ""
    path = Path(config)
    if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(
            f"the config {path} {'is larger than the limit of 1 MiB' if path.is_file() else 'is not a file'}"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        # tomllib takes quadratic time and memory on a key with very many parts.
        if any(line.partition("=")[0].count(".") > MAX_DOTS_IN_A_KEY for line in text.splitlines() if _has_key(line)):
            raise RecursionError
        return tomllib.loads(text), f"{path}: "
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply: no setting needs more than 4 levels") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None


def _has_key(line: str) -> bool:
    return not line.lstrip().startswith("#") and ("=" in line or line.lstrip().startswith("["))


def validate_settings[Settings: BaseModel](
    kind: type[Settings], values: Mapping[str, object], location: str, overrides: Mapping[str, object]
) -> Settings:
    """Validate settings, with a one-line error message.

    Args:
        kind: The settings class.
        values: The field values.
        location: The message prefix that names their origin.
        overrides: The values that did not come from `location`.

    Returns:
        The settings.

    Raises:
        ValueError: A key or value is invalid.
    """
    for name, field in kind.model_fields.items():  # pydantic would take true for the number 1
        if isinstance(values.get(name), bool) and bool not in (field.annotation, *get_args(field.annotation)):
            raise ValueError(f"{'' if name in overrides else location}{name} cannot be true or false")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        location = "" if name.split(".")[0] in overrides else location
        if first["type"] == "extra_forbidden":
            close_matches = get_close_matches(name, kind.model_fields, n=1)
            hint = (
                f" Did you mean {close_matches[0]}?"
                if close_matches
                else " Settings of the table go under [data]." * (name in DataSettings.model_fields)
            )
            raise ValueError(f"{location}{name!r} is not a setting.{hint}") from None
        if first["type"] == "value_error":
            raise ValueError(location + first["msg"].removeprefix("Value error, ")) from None
        if first["type"] == "missing":
            raise ValueError(f"{location}{name} is missing") from None
        shown = f", not {first['input']!r:.60}" if isinstance(first["input"], str | int | float) else ""
        raise ValueError(f"{location}{name} {first['msg'].removeprefix('Input ')}{shown}") from None

"""Results as strict JSON."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import JsonValue
from pydantic_core import to_jsonable_python


def to_json(value: object) -> str:
    """Serialize `value` as indented JSON. See `to_json_value` for the supported types."""
    return json.dumps(to_json_value(value), indent=2, allow_nan=False) + "\n"


def to_json_value(value: object) -> JsonValue:
    """Convert dataclasses, pydantic models, NumPy values and containers to JSON types.

    Args:
        value: The value to convert. NaN and infinities become None.

    Raises:
        ValueError: `value` holds an object with no JSON form.

    >>> to_json_value({"sums": np.array([1.5, np.inf])})
    {'sums': [1.5, None]}
    """
    # pydantic's `inf_nan_mode` does not reach the fields of a model, so the parser replaces non-finite numbers.
    text = json.dumps(to_jsonable_python(value, by_alias=False, fallback=_convert_unknown_type))
    result: JsonValue = json.loads(text, parse_constant=lambda _: None)
    return result


def _convert_unknown_type(value: object) -> object:
    match value:
        case np.datetime64():
            return str(value)
        case np.ndarray() | np.generic():
            return value.tolist()
        case Mapping():
            return dict(value)
        case Sequence():
            return list(value)
    raise ValueError(f"{type(value).__name__} cannot be written as JSON. Convert it to a dataclass, mapping or array.")

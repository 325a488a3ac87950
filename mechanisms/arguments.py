"""Checks on privacy parameters, made once at the public boundary.

A NaN that reaches an accountant can come back as ε = 0, so every check rejects it.
"""

import math
import operator

import numpy as np
from numpy.typing import ArrayLike, NDArray


def require_positive(name: str, value: float) -> float:
    """Return `value` as a float.

    Raises:
        ValueError: Naming the parameter `name`, unless `value` is finite and above 0.
    """
    number = _as_float(value)
    if not 0.0 < number < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}")
    return number


def require_non_negative(name: str, value: float) -> float:
    """Return `value` as a float.

    Raises:
        ValueError: Naming the parameter `name`, unless `value` is finite and at least 0.
    """
    number = _as_float(value)
    if not 0.0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")
    return number


def require_rate(name: str, value: float) -> float:
    """Return `value` as a float.

    Raises:
        ValueError: Naming the parameter `name`, unless `value` is a probability from 0 to 1 inclusive.
    """
    number = _as_float(value)
    if not 0.0 <= number <= 1.0:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
    return number


def require_delta(value: float) -> float:
    """Return the δ in `value` as a float.

    Raises:
        ValueError: Unless `value` lies strictly between 0 and 1.
    """
    number = _as_float(value)
    if not 0.0 < number < 1.0:
        raise ValueError(f"delta must lie strictly between 0 and 1, such as 1e-8, got {value!r}")
    return number


def require_count(name: str, value: int, minimum: int = 1) -> int:
    """Return `value` as an int.

    Raises:
        ValueError: Naming the parameter `name`, unless `value` is an integer of at least `minimum`. Floats and
            booleans are rejected.
    """
    try:
        count = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = None
    if count is None or count < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return count


def require_real_array(name: str, values: ArrayLike) -> NDArray[np.float64]:
    """Return `values` as a float64 array.

    Raises:
        ValueError: Naming the parameter `name`, unless `values` are real and rectangular. The message never quotes
            them, since they may be private.
    """
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biufO":
            return array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{name} must be a real number or a rectangular array of real numbers")


def _as_float(value: object) -> float:
    """Convert a real number; anything else becomes NaN, which fails every comparison."""
    if isinstance(value, bool | str | bytes):
        return math.nan
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan

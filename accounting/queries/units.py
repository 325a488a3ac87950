"""Grouping rows by their unit or category. Each row's key is read on its own, whatever the other rows hold."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices


def list_keys(name: str, values: ArrayLike) -> list[Hashable]:
    """Return the one-dimensional `values` as Python objects, without converting them to a common type.

    Raises:
        ValueError: Naming the parameter `name`, unless `values` is one-dimensional with hashable elements.
    """
    array = np.asarray(values, dtype=object)
    if array.ndim == 1 and all(issubclass(key_type, Hashable) for key_type in set(map(type, array))):
        keys: list[Hashable] = array.tolist()
        return keys
    raise ValueError(f"{name} must be one-dimensional, with one number or string in each row")


def index_units(unit_ids: ArrayLike, row_count: int) -> Indices:
    """Number the units from 0, and return each row's number.

    Raises:
        ValueError: Unless `unit_ids` has an id for each of `row_count` rows.
    """
    keys = list_keys("unit_ids", unit_ids)
    if len(keys) != row_count:
        raise ValueError("unit_ids must have one id for each row of values")
    indices_by_key: dict[Hashable, int] = {}
    indices = np.array([indices_by_key.setdefault(key, len(indices_by_key)) for key in keys], dtype=np.intp)
    if any(map(is_missing, indices_by_key)):
        raise ValueError("unit_ids has a missing value: give those rows their unit's id, or remove them")
    return indices


@implements("QRY-4")
def rank_within_units(unit_indices: Indices) -> Indices:
    """Return, for each row, the number of earlier rows with the same element of `unit_indices`."""
    order = np.argsort(unit_indices, kind="stable")
    sorted_indices, ranks = unit_indices[order], np.empty_like(order)
    ranks[order] = np.arange(len(order)) - sorted_indices.searchsorted(sorted_indices)
    return ranks


def is_missing(key: object) -> bool:
    """Return whether `key` is None, NaN, NaT or pandas' NA."""
    try:
        return key is None or bool(key != key)
    except TypeError:  # NA has no truth value
        return True

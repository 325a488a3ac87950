"""Clipping that holds in exact arithmetic for every float64 input."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.mechanisms.arguments import require_positive, require_real_array
from dpxfin.spec import implements

_ROUNDOFF = 2.0**-53
_NEAR_SUBNORMAL = 2.0**-900


@implements("MEC-2")
def clip_l1(values: ArrayLike, *, clip_norm: float) -> NDArray[np.float64]:
    """Scale each vector down to an L1 norm of at most `clip_norm`. Use it with Laplace noise.

    Args:
        values: Vectors along the last axis. One that holds a NaN or an infinity becomes zeros, since an error would
            reveal it.
        clip_norm: The largest norm, above 0.

    Returns:
        A new float64 array of the same shape. A vector within the norm is unchanged.

    Raises:
        ValueError: If `clip_norm` is not positive and finite, or `values` are not real numbers.

    >>> clip_l1([[3.0, -1.0], [0.5, 0.5]], clip_norm=2.0)
    array([[ 1.5, -0.5],
           [ 0.5,  0.5]])
    """
    return _clip_vectors(values, clip_norm, order=1)


@implements("MEC-2")
def clip_l2(values: ArrayLike, *, clip_norm: float) -> NDArray[np.float64]:
    """Scale each vector down to an L2 norm of at most `clip_norm`. Use it with Gaussian noise.

    Args:
        values: Vectors along the last axis. One that holds a NaN or an infinity becomes zeros, since an error would
            reveal it.
        clip_norm: The largest norm, above 0.

    Returns:
        A new float64 array of the same shape. A vector within the norm is unchanged.

    Raises:
        ValueError: If `clip_norm` is not positive and finite, or `values` are not real numbers.

    >>> clip_l2([3.0, 4.0], clip_norm=1.0)
    array([0.6, 0.8])
    """
    return _clip_vectors(values, clip_norm, order=2)


def _clip_vectors(values: ArrayLike, clip_norm: float, order: int) -> NDArray[np.float64]:
    clip_norm = require_positive("clip_norm", clip_norm)
    array = require_real_array("values", values)
    if array.size == 0:
        return array.copy()
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    max_magnitudes = np.abs(rows).max(axis=1, keepdims=True)
    if not (is_finite := np.isfinite(max_magnitudes)).all():
        rows, max_magnitudes = np.where(is_finite, rows, 0.0), np.where(is_finite, max_magnitudes, 0.0)
    tolerance = (rows.shape[1] + 8) * _ROUNDOFF  # bounds the relative error of `norm_ratios`

    with np.errstate(over="ignore", under="ignore"):
        # The largest entry becomes 1, so that no norm overflows or vanishes.
        normalized = rows / np.where(max_magnitudes > 0.0, max_magnitudes, 1.0)
        norms = np.maximum(np.linalg.norm(normalized, ord=order, axis=1, keepdims=True), 1.0)
        norm_ratios = (norms * (max_magnitudes / clip_norm))[:, 0]
        clipped = normalized * ((1.0 - 3.0 * tolerance) / norms) * clip_norm
        if clip_norm < _NEAR_SUBNORMAL:  # rounding errors are absolute here, and the margin does not cover them
            clipped = np.nextafter(clipped, 0.0)

    is_outside = norm_ratios > 1.0
    if (is_ambiguous := np.abs(norm_ratios - 1.0) <= tolerance).any():
        is_outside[is_ambiguous] = _are_exactly_outside(rows[is_ambiguous], clip_norm, order)
    return np.where(is_outside[:, None], clipped, rows).reshape(array.shape)


def _are_exactly_outside(rows: NDArray[np.float64], clip_norm: float, order: int) -> NDArray[np.bool_]:
    """Compare norms with `clip_norm` in unbounded integers, for rows too near the boundary for floats to tell."""
    fractions, exponents = np.frexp(np.column_stack([np.abs(rows), np.full(len(rows), clip_norm)]))
    mantissas = np.ldexp(fractions, 53).astype(np.int64).astype(object)
    powers = (mantissas << (exponents - exponents.min()).astype(object)) ** order
    return np.asarray(powers[:, :-1].sum(axis=1) > powers[:, -1], dtype=np.bool_)

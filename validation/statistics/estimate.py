"""A point estimate with its confidence interval, and the argument checks that this package shares."""

from __future__ import annotations

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.spec import implements

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Indices, Vector

Seed = np.random.Generator | int | None

MAX_RESAMPLES = 1_000_000


@dataclass(frozen=True)
class Estimate:
    """A point estimate with a two-sided confidence interval.

    Attributes:
        value: The point estimate.
        low: The interval's lower end.
        high: Its upper end.
        confidence: Its confidence level.
        method: How it was computed.
    """

    value: float
    low: float
    high: float
    confidence: float = 0.95
    method: str = ""

    def covers(self, true_value: float) -> bool:
        """Return whether the interval contains `true_value`."""
        return self.low <= true_value <= self.high

    def __format__(self, format_spec: str) -> str:
        format_spec = format_spec or ".3f"
        return f"{self.value:{format_spec}} [{self.low:{format_spec}}, {self.high:{format_spec}}]"


@implements("STA-9")
def mean_interval(values: ArrayLike, *, confidence: float = 0.95) -> Estimate:
    """Compute Student's interval for the mean of independent runs.

    Args:
        values: One value per run. With a single run the interval is infinite.
        confidence: The confidence level.

    Raises:
        ValueError: `values` is empty or not finite, or `confidence` is not in (0, 1).

    >>> f"{mean_interval([0.91, 0.93, 0.92])}"
    '0.920 [0.895, 0.945]'
    """
    sample = require_finite_vector(values, "values")
    mean, quantile = float(sample.mean()), compute_student_quantile(confidence, max(1, len(sample) - 1))
    if len(sample) == 1:
        return Estimate(mean, -np.inf, np.inf, confidence, "one run")
    half_width = quantile * float(sample.std(ddof=1) / np.sqrt(len(sample)))
    return Estimate(mean, mean - half_width, mean + half_width, confidence, "Student t")


def share_interval(values: ArrayLike, *, signed: bool = False) -> Estimate:
    """Compute `mean_interval` and clip it to the range of a fraction.

    Args:
        values: One value per run.
        signed: Whether to clip to [-1, 1], for a difference or a correlation, instead of [0, 1].
    """
    estimate = mean_interval(values)
    return replace(estimate, low=max(-1.0 if signed else 0.0, estimate.low), high=min(1.0, estimate.high))


def compute_tail_probability(confidence: float) -> float:
    """Return the probability on each side of a two-sided interval at `confidence`, which must be in (0, 1)."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence is {confidence}. Give a level between 0 and 1, such as 0.95.")
    return (1 - confidence) / 2


def compute_normal_quantile(confidence: float) -> float:
    """Return the standard normal's two-sided critical value at `confidence`."""
    return -NormalDist().inv_cdf(compute_tail_probability(confidence))


def compute_student_quantile(confidence: float, degrees_of_freedom: float) -> float:
    """Return Student's two-sided critical value at `confidence` and `degrees_of_freedom`."""
    from scipy.special import stdtrit

    return -float(stdtrit(degrees_of_freedom, compute_tail_probability(confidence)))


def check_resamples(resamples: int) -> None:
    """Raise ValueError unless `resamples` is an integer from 20 to `MAX_RESAMPLES`."""
    if not isinstance(resamples, int | np.integer) or not 20 <= resamples <= MAX_RESAMPLES:
        raise ValueError(f"resamples is {resamples}. Give an integer from 20 to {MAX_RESAMPLES:,}; 2,000 is usual.")


def require_finite_vector(values: ArrayLike, name: str, *, length: int | None = None) -> Vector:
    """Return `values` as a non-empty, finite vector, or raise a ValueError that names `name`."""
    try:
        vector = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from error
    check_column(vector, name, length)
    if not np.isfinite(vector).all():
        row = int(np.argmin(np.isfinite(vector)))
        raise ValueError(f"{name}[{row}] is {vector[row]}. Every value must be finite.")
    return vector


def check_column(column: NDArray[np.generic], name: str, length: int | None) -> None:
    """Raise ValueError unless `column` is a non-empty vector, with `length` entries if that is given."""
    if column.ndim != 1 or column.size == 0:
        raise ValueError(f"{name} has shape {column.shape}. Give a one-dimensional array with at least one value.")
    if length is not None and len(column) != length:
        raise ValueError(f"{name} has {len(column):,} values, but {length:,} are needed.")


def require_row_weights(weights: ArrayLike, length: int) -> Vector:
    """Return `weights` as `length` positive, finite values, or raise ValueError."""
    vector = require_finite_vector(weights, "weights", length=length)
    if vector.min() <= 0:
        raise ValueError(f"weights[{vector.argmin()}] is {vector.min()}. Weights must be positive: drop such rows.")
    return vector


def encode_groups(groups: ArrayLike, name: str, length: int) -> Indices:
    """Number the `length` entries of `groups` from 0. Hashing is much faster than sorting account names."""
    import pandas as pd

    column = np.asarray(groups)
    check_column(column, name, length)
    codes = pd.factorize(column)[0]
    if codes.min() < 0:
        raise ValueError(f"{name}[{codes.argmin()}] is missing. Every row needs a group.")
    return codes

"""Equivalence tests. They can show that two implementations agree, which failing to find a difference cannot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.spec import implements
from dpxfin.validation.statistics.estimate import Estimate, Seed, require_finite_vector
from dpxfin.validation.statistics.resampling import bootstrap

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Vector

EquivalenceVerdict = Literal["equivalent", "different", "inconclusive"]


@dataclass(frozen=True)
class Samples:
    """One metric from independent runs of two implementations.

    Attributes:
        first: The first implementation's values.
        second: The second implementation's values.
        margin: The largest difference of means that counts as equivalent. Fix it before seeing the runs.
        paired: Whether run i of both sides has the same data or seed.
    """

    first: ArrayLike
    second: ArrayLike
    margin: float
    paired: bool = False


@dataclass(frozen=True)
class Equivalence:
    """The result of an equivalence test. Both p-values are corrected for multiplicity.

    Attributes:
        verdict: "equivalent", "different" or "inconclusive".
        difference: The first mean minus the second, with an uncorrected 95% interval.
        margin: The equivalence margin.
        p_equivalent: The p-value for a difference within the margin.
        p_different: The p-value for a difference beyond it.
        alpha: The significance level.
    """

    verdict: EquivalenceVerdict
    difference: Estimate
    margin: float
    p_equivalent: float
    p_different: float
    alpha: float


def equivalence(
    first: ArrayLike, second: ArrayLike, *, margin: float, paired: bool = False, alpha: float = 0.05, rng: Seed = None
) -> Equivalence:
    """Test whether the means of `first` and `second` are within `margin`, by two one-sided t-tests.

    See `Samples` for `paired`, and `equivalences` for `alpha`, `rng` and the errors.
    """
    return equivalences({"samples": Samples(first, second, margin, paired)}, alpha=alpha, rng=rng)["samples"]


@implements("STA-10")
def equivalences(family: Mapping[str, Samples], *, alpha: float = 0.05, rng: Seed = None) -> dict[str, Equivalence]:
    """Run a family of equivalence tests with Holm's correction.

    Args:
        family: The samples of each test, by name.
        alpha: The bound on the probability of any false "equivalent", and on that of any false "different".
        rng: A seed or a generator for the intervals.

    Returns:
        Each test's result, by name.

    Raises:
        ValueError: `family` is empty, `alpha` is not in (0, 0.5), a margin is not positive, or a side has one run.
    """
    if not 0 < alpha < 0.5:
        raise ValueError(f"alpha is {alpha}. Give an error rate between 0 and 0.5, such as 0.05.")
    if not family:
        raise ValueError("The family is empty. Give at least one pair of samples.")
    generator = np.random.default_rng(rng)
    runs = [(*_require_runs(name, samples), samples) for name, samples in family.items()]
    within, beyond = np.transpose([_compute_p_values(first, second, samples) for first, second, samples in runs])
    return {
        name: Equivalence(
            "equivalent" if p_within <= alpha else "different" if p_beyond <= alpha else "inconclusive",
            _estimate_difference(first, second, samples.paired, generator),
            samples.margin,
            p_within,
            p_beyond,
            alpha,
        )
        for name, (first, second, samples), p_within, p_beyond in zip(
            family, runs, holm(within).tolist(), holm(beyond).tolist(), strict=True
        )
    }


@implements("STA-11")
def holm(p_values: ArrayLike) -> Vector:
    """Adjust `p_values` so that rejecting those at or below α has a family-wise error rate of at most α.

    >>> holm([0.01, 0.04, 0.03])
    array([0.03, 0.06, 0.06])
    """
    raw = require_finite_vector(p_values, "p_values")
    if raw.min() < 0 or raw.max() > 1:
        raise ValueError(f"p_values range from {raw.min()} to {raw.max()}. Each must lie between 0 and 1.")
    # statsmodels' multipletests gives the same, but runs the garbage collector on every call.
    order = np.argsort(raw)
    adjusted = np.empty_like(raw)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1)))
    return adjusted


def _require_runs(name: str, samples: Samples) -> tuple[Vector, Vector]:
    if not 0 < samples.margin < np.inf:
        raise ValueError(f"{name}: the margin is {samples.margin}. Give a positive, finite margin.")
    first = require_finite_vector(samples.first, f"{name}: first")
    second = require_finite_vector(samples.second, f"{name}: second", length=len(first) if samples.paired else None)
    if min(len(first), len(second)) < 2:
        raise ValueError(f"{name}: one run has no variance to test against. Give at least 2 runs on each side.")
    return first, second


def _compute_p_values(first: Vector, second: Vector, samples: Samples) -> tuple[float, float]:
    from statsmodels.stats.weightstats import ttost_ind, ttost_paired

    margin = samples.margin
    spread = np.var(first - second) if samples.paired else first.var() + second.var()
    if spread == 0:  # a t statistic would divide by zero
        gap = abs(first.mean() - second.mean())
        return float(gap >= margin), float(gap <= margin)
    if samples.paired:
        within, above_lower, below_upper = ttost_paired(first, second, -margin, margin)
    else:
        within, above_lower, below_upper = ttost_ind(first, second, -margin, margin, usevar="unequal")
    # The same two statistics, read in the other tail, test for a difference beyond either margin.
    return float(within), min(1.0, 2 * float(1 - max(above_lower[1], below_upper[1])))


def _estimate_difference(first: Vector, second: Vector, paired: bool, rng: np.random.Generator) -> Estimate:
    if paired:
        return bootstrap(np.mean, first - second, rng=rng)
    side = np.arange(len(first) + len(second)) < len(first)
    values = np.concatenate([first, second])
    return bootstrap(
        lambda runs, is_first: runs[is_first].mean() - runs[~is_first].mean(), values, side, strata=side, rng=rng
    )

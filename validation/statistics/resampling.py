"""The bootstrap for any statistic, row by row. For ranking metrics, `evaluate` and `compare` are much faster."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.spec import implements
from dpxfin.validation.statistics.estimate import (
    Estimate,
    Seed,
    check_resamples,
    compute_tail_probability,
    encode_groups,
    require_row_weights,
)

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Indices, Vector

IntervalMethod = Literal["percentile", "bca"]
_JACKKNIFE_GROUPS = 200  # in each stratum; beyond it, units are left out a random group at a time


@dataclass(frozen=True)
class _ResamplingDesign:
    """The units that are drawn (rows or clusters), and the strata that they are drawn within."""

    units: Indices  # of each row
    strata: list[Indices]  # the units of each stratum
    hierarchical: bool

    @implements("STA-5")
    def draw_resamples(self, count: int, rng: np.random.Generator) -> Iterator[Indices]:
        rows, sizes = np.argsort(self.units, kind="stable"), np.bincount(self.units)
        starts = sizes.cumsum() - sizes
        for _ in range(count):
            drawn = np.concatenate([units[rng.integers(len(units), size=len(units))] for units in self.strata])
            if len(sizes) == len(rows):
                yield rows[drawn]
                continue
            lengths = sizes[drawn]
            if self.hierarchical:
                within = rng.integers(lengths.repeat(lengths))
            else:
                within = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
            yield rows[starts[drawn].repeat(lengths) + within]

    def compute_jackknife(
        self, compute_statistic: Callable[[Indices], float], rng: np.random.Generator
    ) -> list[Vector]:
        """For each stratum, the statistic with each of its units left out in turn."""
        return [
            np.array(
                [
                    compute_statistic(np.flatnonzero(~np.isin(self.units, group)))
                    for group in np.array_split(rng.permutation(units), min(len(units), _JACKKNIFE_GROUPS))
                ]
            )
            for units in self.strata
            if len(units) > 1
        ]


def bootstrap(
    statistic: Callable[..., float],
    *columns: ArrayLike,
    strata: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    hierarchical: bool = False,
    weights: ArrayLike | None = None,
    method: IntervalMethod = "bca",
    resamples: int = 2000,
    confidence: float = 0.95,
    rng: Seed = None,
) -> Estimate:
    """Compute a bootstrap interval for `statistic(*columns)`.

    Args:
        statistic: A function of the columns that returns one number.
        *columns: Arrays that are resampled together along their first axis.
        strata: Each row's stratum. Every stratum keeps its size.
        clusters: Each row's cluster. Whole clusters are drawn.
        hierarchical: Whether to resample the rows within each drawn cluster too.
        weights: Row weights, resampled with their rows and passed to `statistic` as `weights`.
        method: "bca" or "percentile".
        resamples: The number of resamples.
        confidence: The confidence level.
        rng: A seed or a generator.

    Raises:
        ValueError: The arguments are inconsistent, or the statistic is not finite on a resample.
    """
    check_resamples(resamples)
    levels = np.array([compute_tail_probability(confidence), 1 - compute_tail_probability(confidence)])
    if method not in ("percentile", "bca"):
        raise ValueError(f"method is {method!r}. Choose 'percentile' or 'bca'.")
    arrays = [np.atleast_1d(column) for column in columns]
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) != 1 or lengths[0] < 2:
        raise ValueError(f"The columns have {lengths} rows. Give columns of one length, at least 2.")
    design = _build_design(lengths[0], strata, clusters, hierarchical)
    checked_weights = None if weights is None else require_row_weights(weights, lengths[0])

    def compute_statistic(rows: Indices) -> float:
        keywords = {} if checked_weights is None else {"weights": checked_weights[rows]}
        value = float(statistic(*(array[rows] for array in arrays), **keywords))
        if not np.isfinite(value):
            raise ValueError(f"The statistic is {value} on the data or a resample. If it needs each class, set strata.")
        return value

    generator = np.random.default_rng(rng)
    value = compute_statistic(np.arange(lengths[0]))
    replicates = np.array([compute_statistic(rows) for rows in design.draw_resamples(resamples, generator)])
    if method == "bca":
        levels = compute_bca_levels(levels, value, replicates, design.compute_jackknife(compute_statistic, generator))
    low, high = np.quantile(replicates, levels).tolist()
    method_terms = [
        "BCa" if method == "bca" else method,
        "stratified" if strata is not None else "",
        "hierarchical" if hierarchical else "cluster" if clusters is not None else "",
        "bootstrap",
    ]
    return Estimate(value, low, high, confidence, " ".join(filter(None, method_terms)))


def paired_bootstrap(
    statistic: Callable[..., float],
    first: ArrayLike,
    second: ArrayLike,
    *shared: ArrayLike,
    strata: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    hierarchical: bool = False,
    weights: ArrayLike | None = None,
    method: IntervalMethod = "bca",
    resamples: int = 2000,
    confidence: float = 0.95,
    rng: Seed = None,
) -> Estimate:
    """Compute a bootstrap interval for `statistic(first, *shared) - statistic(second, *shared)`.

    Both terms use the same resamples. The keyword arguments and errors are those of `bootstrap`.
    """

    def compute_difference(one: ArrayLike, other: ArrayLike, *rest: ArrayLike, **keywords: Vector) -> float:
        return statistic(one, *rest, **keywords) - statistic(other, *rest, **keywords)

    estimate = bootstrap(
        compute_difference,
        first,
        second,
        *shared,
        strata=strata,
        clusters=clusters,
        hierarchical=hierarchical,
        weights=weights,
        method=method,
        resamples=resamples,
        confidence=confidence,
        rng=rng,
    )
    return replace(estimate, method=f"paired {estimate.method}")


@implements("STA-6")
def compute_bca_levels(levels: Vector, value: float, replicates: Vector, jackknife: list[Vector]) -> Vector:
    """Correct percentile levels for the bias and skew of the replicates.

    Args:
        levels: The nominal levels of the interval's ends.
        value: The statistic on the data.
        replicates: The statistic on each resample.
        jackknife: Each stratum's leave-one-out values.
    """
    normal, edge = NormalDist(), 0.5 / len(replicates)
    below = (np.mean(replicates < value) + np.mean(replicates <= value)) / 2
    bias = normal.inv_cdf(float(np.clip(below, edge, 1 - edge)))
    influence = np.concatenate(
        [
            (1 - 1 / len(jackknife_values)) * (jackknife_values.mean() - jackknife_values)
            for jackknife_values in jackknife
        ]
    )
    spread = np.sum(influence**2) ** 1.5
    acceleration = np.sum(influence**3) / (6 * spread) if spread > 0 else 0.0
    shifted = bias + np.array([normal.inv_cdf(level) for level in levels])
    # Past the pole of the correction, the level has already reached 0 or 1.
    return np.array([normal.cdf(z) for z in bias + shifted / np.maximum(1 - acceleration * shifted, 1e-9)])


def _build_design(
    rows: int, strata: ArrayLike | None, clusters: ArrayLike | None, hierarchical: bool
) -> _ResamplingDesign:
    if hierarchical and clusters is None:
        raise ValueError("A hierarchical bootstrap draws clusters, then rows within them. Give clusters.")
    units = np.arange(rows) if clusters is None else encode_groups(clusters, "clusters", rows)
    row_strata = np.zeros(rows, dtype=np.intp) if strata is None else encode_groups(strata, "strata", rows)
    unit_strata = np.empty(units.max() + 1, dtype=np.intp)
    unit_strata[units] = row_strata
    split = np.flatnonzero(unit_strata[units] != row_strata)
    if split.size:
        raise ValueError(f"The cluster of row {split[0]} spans several strata. Give each cluster one stratum.")
    members = np.split(np.argsort(unit_strata, kind="stable"), np.bincount(unit_strata).cumsum()[:-1])
    if all(len(stratum) == 1 for stratum in members):
        raise ValueError("No stratum holds two rows or clusters, so there is nothing to resample. Use finer clusters.")
    return _ResamplingDesign(units, members, hierarchical)

"""Distribution drift, from two histograms over the same bins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.spec import implements
from dpxfin.validation.statistics.estimate import (
    Estimate,
    Seed,
    check_resamples,
    compute_tail_probability,
    require_finite_vector,
)

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Vector

MAX_CELLS = 20_000_000  # bins times resamples


@dataclass(frozen=True)
class Drift:
    """Two drift metrics. An interval that starts at 0 is consistent with no drift.

    Attributes:
        psi: The population stability index.
        ks: The Kolmogorov-Smirnov distance, which is meaningful only for ordered bins.
    """

    psi: Estimate
    ks: Estimate


def drift(
    reference: ArrayLike, current: ArrayLike, *, resamples: int = 2000, confidence: float = 0.95, rng: Seed = None
) -> Drift:
    """Compute PSI and KS between two histograms, with intervals that are also valid without drift.

    Args:
        reference: Row counts per bin in the baseline period.
        current: Row counts in the same bins now.
        resamples: The number of bootstrap resamples.
        confidence: The confidence level.
        rng: A seed or a generator.

    Raises:
        ValueError: A histogram is empty or negative, the lengths differ, or bins times resamples exceeds `MAX_CELLS`.
    """
    check_resamples(resamples)
    level = 1 - 2 * compute_tail_probability(confidence)
    before, after = _require_histograms(reference, current)
    if len(before) * resamples > MAX_CELLS:
        raise ValueError(f"{len(before):,} bins times {resamples:,} resamples exceeds {MAX_CELLS:,}. Use fewer bins.")
    generator = np.random.default_rng(rng)
    p, q = _smooth_counts(before), _smooth_counts(after)
    resampled_before = generator.multinomial(max(1, round(before.sum())), p, resamples).astype(np.float64)
    resampled_after = generator.multinomial(max(1, round(after.sum())), q, resamples).astype(np.float64)

    # Both metrics are distances, which noise inflates: a percentile interval would never reach 0. The triangle
    # inequality bounds each one's error by the size of the noise, which the bootstrap does estimate well.
    ks_value = _compute_ks(before, after)
    ks_noise = np.abs(_subtract_cdfs(resampled_before, resampled_after) - _subtract_cdfs(p, q)).max(axis=-1)
    ks_radius = float(np.quantile(ks_noise, level))
    psi_value = _compute_psi(before, after)
    psi_noise = np.linalg.norm(
        _compute_psi_terms(resampled_before, resampled_after) - _compute_psi_terms(before, after), axis=-1
    )
    root, psi_radius = psi_value**0.5, float(np.quantile(psi_noise, level))
    method = "bootstrap bound on the sampling noise"
    return Drift(
        Estimate(psi_value, max(0.0, root - psi_radius) ** 2, (root + psi_radius) ** 2, confidence, method),
        Estimate(ks_value, max(0.0, ks_value - ks_radius), min(1.0, ks_value + ks_radius), confidence, method),
    )


def psi(reference: ArrayLike, current: ArrayLike) -> float:
    """Return the population stability index between the row counts `reference` and `current`.

    >>> round(psi([500, 500], [800, 200]), 3)
    0.415
    """
    return _compute_psi(*_require_histograms(reference, current))


def _compute_psi(before: Vector, after: Vector) -> float:
    return float(np.sum(_compute_psi_terms(before, after) ** 2))


@implements("STA-12")
def _compute_psi_terms(before: Vector, after: Vector) -> Vector:
    """The signed square root of each bin's term, so that the index is a squared norm."""
    p, q = _smooth_counts(before), _smooth_counts(after)
    return np.asarray(np.sign(q - p) * np.sqrt((q - p) * np.log(q / p)))


@implements("STA-13")
def _compute_ks(before: Vector, after: Vector) -> float:
    return min(1.0, float(np.abs(_subtract_cdfs(before, after)).max()))


def _subtract_cdfs(before: Vector, after: Vector) -> Vector:
    return np.asarray((_normalize_counts(after) - _normalize_counts(before)).cumsum(axis=-1))


def _smooth_counts(counts: Vector) -> Vector:
    return _normalize_counts(counts + 0.5)


def _normalize_counts(counts: Vector) -> Vector:
    return np.asarray(counts / counts.sum(axis=-1, keepdims=True))


def _require_histograms(reference: ArrayLike, current: ArrayLike) -> tuple[Vector, Vector]:
    before = require_finite_vector(reference, "reference")
    after = require_finite_vector(current, "current", length=len(before))
    for name, counts in (("reference", before), ("current", after)):
        if counts.min() < 0 or counts.sum() < 1:
            raise ValueError(f"{name} must count rows in each bin: no count below 0, and at least one row in all.")
    used = before + after > 0  # a bin that neither side uses would otherwise gain weight from the smoothing
    return before[used], after[used]

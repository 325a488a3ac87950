"""The interval of a proportion whose rows are dependent within clusters."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dpxfin.spec import implements
from dpxfin.validation.statistics.estimate import (
    Estimate,
    compute_normal_quantile,
    compute_student_quantile,
    compute_tail_probability,
)

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Vector

_METHOD = "Clopper-Pearson interval at the effective sample size"


@implements("EVA-2")
def estimate_proportion(
    successes: Vector, trials: Vector, *, design_effect: float = 1.0, confidence: float = 0.95
) -> Estimate:
    """Estimate the total of `successes` divided by the total of `trials`, from independent clusters.

    Args:
        successes: Each cluster's number of successes, shape [cluster_count].
        trials: Each cluster's number of trials, in the same shape. The total must be positive.
        design_effect: The number of dependent trials that count as one where the clusters show no variance, as
            when no trial succeeds.
        confidence: The confidence level.

    Returns:
        The proportion and its interval.

    >>> f"{estimate_proportion(np.zeros(100), np.ones(100))}"
    '0.000 [0.000, 0.036]'
    """
    from scipy.special import betaincinv

    trial_count, cluster_count = float(trials.sum()), int(np.count_nonzero(trials))
    proportion = float(successes.sum()) / trial_count
    residual_sum = float(np.sum((successes - proportion * trials) ** 2))
    if cluster_count > 1 and residual_sum > 1e-12:
        variance = residual_sum / trial_count**2 * cluster_count / (cluster_count - 1)
        # The variance is mostly determined by the clusters that have the rarer outcome.
        rare_count = int(min(np.count_nonzero(successes), np.count_nonzero(trials - successes)))
        quantile_ratio = compute_normal_quantile(confidence) / compute_student_quantile(confidence, rare_count + 1)
        effective_count = max(1.0, min(trial_count, proportion * (1 - proportion) / variance * quantile_ratio**2))
    else:
        effective_count = max(float(cluster_count), trial_count / design_effect) if cluster_count > 1 else 1.0
    tail, success_count = compute_tail_probability(confidence), proportion * effective_count
    low = betaincinv(success_count, effective_count - success_count + 1, tail) if proportion > 0 else 0.0
    high = betaincinv(success_count + 1, effective_count - success_count, 1 - tail) if proportion < 1 else 1.0
    return Estimate(proportion, float(low), float(high), confidence, _METHOD)

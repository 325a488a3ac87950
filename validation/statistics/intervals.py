"""From bootstrap replicates to intervals that keep their level with as few as 50 positives.

Plain bootstrap intervals do not: KS and AUPRC are biased upward, AUC is skewed, and a recall of 0 has no variance.
The allowances below were chosen by simulation, and benchmarks/bootstrap.py measures the coverage that they give.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dpxfin.spec import implements
from dpxfin.validation.statistics.estimate import (
    compute_normal_quantile,
    compute_student_quantile,
    compute_tail_probability,
)

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Vector

# A small sample often lacks the rare positive that ranks far from the others, and so does every resample of it.
_UNSEEN_TRIALS = 1 / 8


@dataclass(frozen=True)
class MetricScale:
    """The properties of a metric that its interval depends on.

    Attributes:
        trials: The number of independent units behind the metric.
        ceiling: The metric's value for a perfect ranking.
        counted: Whether the metric counts alerts, and so changes in discrete steps.
        bias_multiple: The multiple of the bootstrap's bias estimate that is subtracted at the lower end.
        null_scale: For KS, sqrt(1 / n₊ + 1 / n₋), the scale of its distribution when the scores have no skill.
    """

    trials: float
    ceiling: float = 1.0
    counted: bool = False
    bias_multiple: float = 0.0
    null_scale: float = 0.0

    def compute_quantile(self, confidence: float) -> float:
        """Return the two-sided critical value at `confidence`: normal for counts, otherwise Student's."""
        return (
            compute_normal_quantile(confidence)
            if self.counted
            else compute_student_quantile(confidence, max(1, self.trials - 1))
        )


@implements("STA-8")
def compute_metric_interval(
    value: float, replicates: Vector, scale: MetricScale, confidence: float
) -> tuple[float, float]:
    """Compute Wilson's interval at the number of trials that explains the bootstrap variance.

    Args:
        value: The metric on the test set.
        replicates: The metric on each resample.
        scale: The metric's properties.
        confidence: The confidence level.

    Returns:
        The lower and upper end.
    """
    # Resampling accounts moves the prevalence, and the ceiling with it.
    ceiling = min(1.0, max(scale.ceiling, value, float(replicates.max())))
    fraction, fractions = value / ceiling, np.clip(replicates / ceiling, 0, 1)
    mean, variance = float(fractions.mean()), float(fractions.var(ddof=1))

    def estimate_trials(distance_to_extreme: float) -> float:
        if variance < 1e-20:  # every resample agrees, as when no positive is found
            return scale.trials
        return mean * (1 - mean) / (variance + (_UNSEEN_TRIALS * distance_to_extreme / scale.trials) ** 2)

    quantile = scale.compute_quantile(confidence)
    lowered = max(0.0, fraction - scale.bias_multiple * max(0.0, mean - fraction))
    low, high = (
        _compute_wilson_bound(lowered, estimate_trials(fraction), -quantile),
        _compute_wilson_bound(fraction, estimate_trials(1 - fraction), quantile),
    )
    if scale.counted:
        low = min(low, _compute_jeffreys_bound(fraction, estimate_trials(fraction), confidence))
        high = max(high, 1 - _compute_jeffreys_bound(1 - fraction, estimate_trials(1 - fraction), confidence))
    # KS is positive even when the classes have one distribution, so include 0 unless Smirnov's test rejects that.
    if value <= scale.null_scale * np.sqrt(-np.log(compute_tail_probability(confidence)) / 2):
        low = 0.0
    return min(value, max(0.0, ceiling * low)), max(value, min(1.0, ceiling * high))


@implements("STA-8")
def compute_difference_interval(
    value: float, replicates: Vector, scale: MetricScale, confidence: float
) -> tuple[float, float]:
    """Compute a symmetric interval for a difference of metrics. Its width is never zero.

    The arguments and the result are those of `compute_metric_interval`.
    """
    step = scale.ceiling / scale.trials * (0.5 if scale.counted else _UNSEEN_TRIALS)
    half_width = scale.compute_quantile(confidence) * float(np.hypot(replicates.std(ddof=1), step))
    return max(-1.0, value - half_width), min(1.0, value + half_width)


def _compute_jeffreys_bound(fraction: float, trials: float, confidence: float) -> float:
    """Return Jeffreys' lower bound for up to two events, where Wilson's is too high, and otherwise 1."""
    from scipy.special import betaincinv

    events = fraction * trials
    return (
        float(betaincinv(events + 0.5, trials - events + 0.5, compute_tail_probability(confidence)))
        if events < 2.5
        else 1.0
    )


def _compute_wilson_bound(fraction: float, trials: float, quantile: float) -> float:
    spread = (fraction * (1 - fraction) * trials + quantile**2 / 4) ** 0.5
    return float((fraction * trials + quantile**2 / 2 + quantile * spread) / (trials + quantile**2))

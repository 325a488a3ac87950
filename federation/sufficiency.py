"""The numbers of positives that a plan's noise calls for, estimated without running the accountant."""

import math
from dataclasses import dataclass

from dpxfin.accounting import gaussian_noise_std
from dpxfin.federation.plan import make_plan
from dpxfin.federation.settings import DEFAULT_EPSILON, TrainingSettings

_COUNT_STANDARD_DEVIATIONS = 3
_ROUND_BUDGET_FRACTION = 0.93  # what the class counts, ten histograms and the calibration leave
# These restate the rule of `hyperparameters`, whose imports would delay `inspect`. A test compares the two.
_IMBALANCE_EXPONENT = 1 / 3
_MAX_NOISE_DRIFT = 0.09
_CUSTOMER_NOISE_DRIFT = 0.036


@dataclass(frozen=True)
class RequiredPositives:
    """Thresholds on the number of positive training rows of all banks together.

    Attributes:
        minimum: Three standard deviations of the noise on the pooled count of positives.
        full_learning_rate: The count below which noise makes DP-SGD lower its learning rate. It is 0 for trees and
            for noise on the update, which have no such threshold.
    """

    minimum: float
    full_learning_rate: float


def estimate_required_positives(settings: TrainingSettings, bank_count: int, prevalence: float) -> RequiredPositives:
    """Estimate how many positives overcome the noise of a run.

    Args:
        settings: Settings that add noise.
        bank_count: The number of banks, each of which adds its own noise.
        prevalence: The fraction of positive rows, in (0, 1).

    Returns:
        The thresholds. DP-SGD's noise multiplier comes from the central limit theorem of Gaussian DP.
    """
    plan = make_plan(settings.model_copy(update={"noise_multiplier": settings.noise_multiplier or 1.0}), (10,))
    minimum = _COUNT_STANDARD_DEVIATIONS * plan.count_noise * math.sqrt(bank_count)
    if settings.model == "trees" or settings.noise_on == "update":
        return RequiredPositives(minimum, 0.0)
    step_count, noise_multiplier = settings.rounds * settings.local_steps, plan.min_noise_multiplier
    if settings.noise_multiplier is None:
        std = gaussian_noise_std(epsilon=settings.epsilon or DEFAULT_EPSILON, delta=settings.delta, sensitivity=1.0)
        noise_multiplier = math.log1p(_ROUND_BUDGET_FRACTION / (std * settings.sample_rate) ** 2 / step_count) ** -0.5
    max_drift = _CUSTOMER_NOISE_DRIFT if settings.unit == "customer" else _MAX_NOISE_DRIFT
    batch_size = noise_multiplier * settings.clip_norm * math.sqrt(step_count * bank_count) / max_drift
    minority = min(prevalence, 1 - prevalence)
    sampled_fraction = settings.sample_rate * minority * (1 + (1 / minority - 1) ** _IMBALANCE_EXPONENT)
    return RequiredPositives(minimum, prevalence * batch_size / sampled_fraction)

"""Class sample rates, expected batch sizes and learning rates, from the noised class counts alone."""

import math
from dataclasses import dataclass

import numpy as np

from dpxfin.federation.aggregation.statistics import MAX_STATISTIC, compute_size_limit, pool_class_counts
from dpxfin.federation.plan import Plan
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

SUFFICIENT_BATCH_PER_NOISE = 60.0  # total batch size per unit of noise multiplier below which noise dominates
_TARGET_CLASS_RATIO = 8.0  # rows of the majority class per row of the minority class in a batch
_MAJORITY_BATCH_LIMIT = 24_576  # over all banks; it lowers the class ratio, but not below the effective one
_IMBALANCE_EXPONENT = 1 / 3  # with 1,000 negatives per positive, 10 count toward the expected batch size
_SUFFICIENT_MINORITY_BATCH = 4096  # over all banks
_SUFFICIENT_MINORITY_BATCH_PER_NOISE = 200.0  # beyond it the noise is negligible
_VERSION_1_MAX_MEAN_BATCH_SIZE = 4096
_MAX_HONEST_SIZE_RATIO = 100.0  # a bank up to this multiple of the median size may raise the learning rate
_MAX_LEARNING_RATES = {"sgd": 2.0, "adam": 0.03}
_MAX_NOISE_DRIFT = 0.09  # per unit of the maximum learning rate
_CUSTOMER_NOISE_DRIFT = 0.036  # clipping biases the weights of a customer's history features, so training stops earlier
_MAX_ALIGNED_PREVALENCE = 0.2
_MAX_ALIGNED_LEARNING_RATE = 0.5
_WARM_START_RATE_FACTOR = 0.5
_TREE_LEARNING_RATE = 0.25
_TREE_SUFFICIENT_ROWS = 150_000  # of each class, over all banks
_TREE_SUFFICIENT_ROWS_PER_NOISE = 1_000  # heavy noise needs more rows
_TREE_SUFFICIENT_SIZE_PER_NOISE = 15.0
_TREE_MAX_SIZE_RATIO = 30.0  # with the leaf-sum tolerance, this admits a bank of about 100 times the median size


@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters that the server derives from the class counts.

    Attributes:
        sample_rates: Sampling probabilities of negatives and positives.
        expected_batch_sizes: Each bank's expected batch size, with the majority class discounted, shape [bank_count].
            For trees, its expected Hessian sum.
        learning_rates: Learning rate of each round.
        prevalence: Fraction of positives among the sampled rows, from which the model starts.
        size_limit: The largest expected batch size that counts toward a bank's aggregation weight.
    """

    sample_rates: tuple[float, float]
    expected_batch_sizes: Vector
    learning_rates: Vector
    prevalence: float = 0.5
    size_limit: float = math.inf

    @property
    @implements("TRN-12")
    def margin_shift(self) -> float:
        """The offset to a margin that undoes the sampling by class."""
        return math.log(self.sample_rates[0] / self.sample_rates[1])


@implements("ROB-9")
def compute_batch_size_limit(plan: Plan, expected_batch_sizes: Vector) -> float:
    """Compute the largest of the banks' `expected_batch_sizes` that counts toward a weight under `plan`."""
    # Noise on the update does not shrink with the batch, so there a larger bank cannot compensate for it.
    noise_multiplier = plan.min_noise_multiplier if plan.settings.noise_on == "gradients" else 0.0
    return compute_size_limit(expected_batch_sizes, SUFFICIENT_BATCH_PER_NOISE * noise_multiplier)


@implements("TRN-7", "TRN-13")
def choose_network_hyperparameters(plan: Plan, counts: Matrix) -> Hyperparameters:
    """Choose the hyperparameters of DP-SGD.

    A bank's own counts set its expected batch size. They reach the other banks only through bounded totals.

    Args:
        plan: The run's plan.
        counts: Each bank's noised numbers of negatives and positives, shape [bank_count, 2].

    Returns:
        The hyperparameters. No sample rate exceeds the plan's.
    """
    bank_count, totals = len(counts), pool_class_counts(counts, plan.count_noise)
    rates, effective_rates = _choose_sample_rates(plan, totals, bank_count)
    batch_sizes = np.clip(np.maximum(counts, 0) @ effective_rates, 1, MAX_STATISTIC)
    mean_batch_size = _compute_mean_batch_size(plan, batch_sizes)
    batch_sizes = np.maximum(batch_sizes, mean_batch_size / 4)  # a tiny one would amplify a small bank's noise
    return Hyperparameters(
        (float(rates[0]), float(rates[1])),
        batch_sizes,
        _choose_learning_rates(plan, mean_batch_size, bank_count),
        prevalence=float(rates[1] * totals[1] / (rates @ totals)),
        size_limit=compute_batch_size_limit(plan, batch_sizes) if plan.min_noise_multiplier else math.inf,
    )


@implements("TRN-17")
def should_align_hidden_units(plan: Plan, hyperparameters: Hyperparameters) -> bool:
    """Return whether positives are rare, and the steps and their noise are too small to deactivate aligned units."""
    return (
        (plan.settings.unit, plan.settings.optimizer, plan.settings.noise_on) == ("customer", "sgd", "gradients")
        and hyperparameters.prevalence < _MAX_ALIGNED_PREVALENCE
        and float(hyperparameters.learning_rates.max()) <= _MAX_ALIGNED_LEARNING_RATE
    )


@implements("TRE-7")
def choose_tree_hyperparameters(plan: Plan, counts: Matrix) -> Hyperparameters:
    """Choose the hyperparameters of boosting.

    Args:
        plan: The run's plan.
        counts: Each bank's noised numbers of negatives and positives, shape [bank_count, 2].

    Returns:
        The hyperparameters. The sample rates subsample a class that has more rows than the noise requires.
    """
    settings, totals = plan.settings, pool_class_counts(counts, plan.count_noise)
    noise_std = plan.min_noise_multiplier * math.sqrt(len(counts))
    sampled_totals = np.minimum(totals, max(_TREE_SUFFICIENT_ROWS, _TREE_SUFFICIENT_ROWS_PER_NOISE * noise_std))
    rates, prevalence = sampled_totals / totals, float(sampled_totals[1] / sampled_totals.sum())
    # Each class carries half of the gradient mass at the initial model, so a rare positive counts for many negatives.
    sizes = np.maximum(np.maximum(counts, 0) @ (rates * [prevalence, 1 - prevalence]) / 2, 1)
    return Hyperparameters(
        (float(rates[0]), float(rates[1])),
        sizes,
        _decay_linearly(settings.learning_rate or _TREE_LEARNING_RATE * _get_rate_factor(plan), settings.rounds),
        prevalence,
        max(
            _TREE_SUFFICIENT_SIZE_PER_NOISE * plan.min_noise_multiplier, _TREE_MAX_SIZE_RATIO * float(np.median(sizes))
        ),
    )


def _choose_sample_rates(plan: Plan, totals: Vector, bank_count: int) -> tuple[Vector, Vector]:
    """Return the sample rates of the two classes, and the rates at which they count toward the expected batch size.

    More rows of the majority class cost no privacy. Most of them have a gradient near zero, so they count for less.
    """
    if plan.version == 1:
        rates = plan.settings.sample_rate * (totals.min() / totals) ** (1 - _IMBALANCE_EXPONENT)
        rates *= min(1.0, bank_count * _VERSION_1_MAX_MEAN_BATCH_SIZE / float(rates @ totals))
        return rates, rates
    noise_std = plan.min_noise_multiplier * math.sqrt(bank_count)
    sufficient_size = max(_SUFFICIENT_MINORITY_BATCH, _SUFFICIENT_MINORITY_BATCH_PER_NOISE * noise_std)
    minority_size, imbalances = min(plan.settings.sample_rate * totals.min(), sufficient_size), totals / totals.min()
    effective_ratios = imbalances**_IMBALANCE_EXPONENT
    ratios = np.clip(min(_TARGET_CLASS_RATIO, _MAJORITY_BATCH_LIMIT / minority_size), effective_ratios, imbalances)
    rates = np.minimum(minority_size * ratios / totals, plan.settings.sample_rate)  # rounding may exceed the plan's
    return rates, minority_size * effective_ratios / totals


@implements("WRM-1")
def _get_rate_factor(plan: Plan) -> float:
    return _WARM_START_RATE_FACTOR if plan.is_warm_start else 1.0


def _decay_linearly(peak: float, round_count: int) -> Vector:
    return peak * (1 - np.arange(round_count) / round_count)


def _compute_sufficient_batch_size(plan: Plan, bank_count: int) -> float:
    """Return the mean batch size at which the noise permits the maximum learning rate."""
    settings = plan.settings
    if settings.noise_on != "gradients":
        return 0.0
    step_count = settings.rounds * settings.local_steps
    max_drift = _CUSTOMER_NOISE_DRIFT if settings.unit == "customer" else _MAX_NOISE_DRIFT
    return plan.min_noise_multiplier * settings.clip_norm * math.sqrt(step_count / bank_count) / max_drift


@implements("ROB-9")
def _compute_mean_batch_size(plan: Plan, batch_sizes: Vector) -> float:
    """Return the mean of the capped sizes, or more where a dominant bank's rows are needed to overcome the noise."""
    capped_mean = np.minimum(batch_sizes, compute_batch_size_limit(plan, batch_sizes)).mean()
    dominant_mean = np.minimum(batch_sizes, _MAX_HONEST_SIZE_RATIO * np.median(batch_sizes)).mean()
    return float(max(capped_mean, min(dominant_mean, _compute_sufficient_batch_size(plan, len(batch_sizes)))))


def _choose_learning_rates(plan: Plan, mean_batch_size: float, bank_count: int) -> Vector:
    """Return decaying rates at which the noise of all steps together moves a parameter by a fixed amount."""
    settings = plan.settings
    peak = settings.learning_rate or _MAX_LEARNING_RATES[settings.optimizer]
    if settings.learning_rate is None:
        peak *= _get_rate_factor(plan)
        peak /= max(1, _compute_sufficient_batch_size(plan, bank_count) / mean_batch_size)
    rates = _decay_linearly(peak, settings.rounds)
    rates[0] *= plan.min_noise_factor / plan.initial_noise_factor if settings.rounds > 1 else 1  # a noisier first round
    return rates

"""The dpxfin-robust aggregator: trust from each bank's noise, direction and history. It is post-processing."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from dpxfin.federation.hyperparameters import compute_batch_size_limit
from dpxfin.federation.plan import Plan
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix, Vector

# Norms and distances are in units of the maximum update norm.
FALSE_ALARM_RATE = 1e-9  # probability that honest noise fails one norm test or one independence test
MAX_SIGNAL_NORM = 4.0  # allows for a batch above its expected size, which is only a noised estimate
DAMPING_MARGIN = 0.9  # local steps may damp one pair's noise slightly more than the median pair's
DECAYS = (0.0, 0.9)  # the last round reveals a sudden change; about twenty reveal a bias below the noise
STANDARD_ERROR_MARGIN = 3.0  # subtracted from a squared distance before it counts against a bank
MIN_TOLERANCE = 0.15  # distance by which banks may always differ
MEDIAN_TOLERANCE_RATIO = 3.0  # they may also differ by this multiple of the median distance
OPPOSITION_ALLOWANCE = 0.01  # per-round component against the reference direction that is never penalized
OPPOSITION_EFFECT_SIZE = 0.04  # per-round difference between an honest and an opposing bank along that direction
EVIDENCE_THRESHOLD = 2.5  # log-likelihood ratio at which trust starts to fall
MAX_EVIDENCE = 10.0  # bounds the ratio on both sides, so that old rounds can be outweighed
_MIN_BANKS_FOR_MAJORITY = 3
_AGREEMENT_ITERATIONS = 3


@implements("ROB-1")
def predict_update_scale(
    plan: Plan, parameter_count: int, learning_rate: float, noise_factors: Vector, expected_batch_sizes: Vector
) -> tuple[float, Vector]:
    """Predict the magnitudes of signal and noise in one round's updates.

    Args:
        plan: The run's plan.
        parameter_count: Length of an update.
        learning_rate: The round's learning rate.
        noise_factors: Each bank's noise factor, shape [bank_count].
        expected_batch_sizes: Each bank's expected batch size, shape [bank_count].

    Returns:
        The maximum norm of a noiseless update, and each bank's per-coordinate noise deviation divided by that norm.
    """
    settings = plan.settings
    multipliers = np.array([plan.compute_noise_multiplier(factor) for factor in noise_factors])
    if settings.noise_on == "update":
        return settings.clip_norm, multipliers
    if settings.optimizer == "adam":  # it rescales the noise by a factor that the server cannot know
        return learning_rate * settings.local_steps * math.sqrt(parameter_count), np.zeros(len(multipliers))
    max_update_norm = learning_rate * settings.local_steps * settings.clip_norm
    return max_update_norm, multipliers / (expected_batch_sizes * math.sqrt(settings.local_steps))


@implements("ROB-2")
def check_update_norms(updates: Matrix, noise_stds: Vector, noise_draw_count: int) -> NDArray[np.bool_]:
    """Test whether each update's norm is possible for an honest bank.

    Args:
        updates: Updates divided by the maximum update norm, shape [bank_count, parameter_count].
        noise_stds: Per-coordinate noise deviation of each update, shape [bank_count].
        noise_draw_count: Number of equal, independent draws of which the noise is the sum.

    Returns:
        True for each update that passes.

    >>> noise = np.random.default_rng(0).normal(size=500)
    >>> check_update_norms(np.stack([noise, 0 * noise, 3 * noise]), np.ones(3), noise_draw_count=4)
    array([ True, False, False])
    """
    with np.errstate(over="ignore"):
        norms = np.linalg.norm(updates, axis=1)
    lower_quantile, upper_quantile = np.sqrt(chdtri(updates.shape[1], [1 - FALSE_ALARM_RATE, FALSE_ALARM_RATE]))
    # Later steps can undo the noise of earlier ones, so only the last step's is certain to remain.
    min_norms = lower_quantile * noise_stds / math.sqrt(noise_draw_count)
    return np.asarray((norms > min_norms) & (norms <= MAX_SIGNAL_NORM + upper_quantile * noise_stds))


@implements("ROB-3")
def check_noise_independence(updates: Matrix, noise_stds: Vector) -> NDArray[np.bool_]:
    """Test that no two updates are closer than independent noise allows.

    Args:
        updates: Updates divided by the maximum update norm, shape [bank_count, parameter_count].
        noise_stds: Per-coordinate noise deviation of each update, shape [bank_count].

    Returns:
        False for both banks of every pair that is too close, and True for the others.
    """
    if len(updates) < _MIN_BANKS_FOR_MAJORITY or not noise_stds.all():
        return np.ones(len(updates), dtype=bool)
    standardized, parameter_count = updates / noise_stds[:, None], updates.shape[1]
    gram = standardized @ standardized.T
    pair_statistics = (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram) / 2
    np.fill_diagonal(pair_statistics, np.nan)
    # Where local steps damp the noise they damp every bank's, and the median pair shows by how much.
    damping = min(1.0, float(np.nanmedian(pair_statistics)) / parameter_count)
    threshold = DAMPING_MARGIN * damping * chdtri(parameter_count, 1 - FALSE_ALARM_RATE)
    return np.asarray(~(pair_statistics < threshold).any(axis=1))


class ExponentialMovingAverage:
    """Each bank's bias-corrected moving average of its updates.

    Attributes:
        decay: Weight of the previous rounds, in [0, 1).
        means: The averages, shape [bank_count, parameter_count].
        variances: Variance of the noise in one coordinate of each average, shape [bank_count].
        total_weights: Sum of each bank's decayed weights, which is 0 before its first update.
    """

    def __init__(self, decay: float, bank_count: int, parameter_count: int) -> None:
        self.decay, self.means = decay, np.zeros((bank_count, parameter_count))
        self.variances, self.total_weights = np.zeros(bank_count), np.zeros(bank_count)

    @implements("ROB-4")
    def add_updates(self, bank_indices: Indices, updates: Matrix, noise_stds: Vector) -> None:
        """Add the `updates` of the banks at `bank_indices`, whose noise has the deviations `noise_stds`."""
        self.total_weights[bank_indices] = self.decay * self.total_weights[bank_indices] + 1
        fractions = 1 / self.total_weights[bank_indices]
        self.means[bank_indices] += fractions[:, None] * (updates - self.means[bank_indices])
        retained_variances = (1 - fractions) ** 2 * self.variances[bank_indices]
        self.variances[bank_indices] = retained_variances + (fractions * noise_stds) ** 2


@implements("ROB-5")
def estimate_squared_distances(means: Matrix, variances: Vector, votes: Vector) -> tuple[Vector, Vector]:
    """Estimate each bank's noiseless squared distance from the weighted mean of the other banks.

    Args:
        means: Each bank's average update, shape [bank_count, parameter_count].
        variances: Per-coordinate noise variance of each average, shape [bank_count].
        votes: Each bank's weight in the mean, shape [bank_count].

    Returns:
        The unbiased estimates, and their standard errors at a true distance of 0.
    """
    other_votes, parameter_count = votes.sum() - votes, means.shape[1]
    differences = (means - votes @ means / votes.sum()) * (votes.sum() / other_votes)[:, None]
    noise_variances = variances + (votes**2 @ variances - votes**2 * variances) / other_votes**2
    estimates = np.vecdot(differences, differences) - parameter_count * noise_variances
    return estimates, math.sqrt(2 * parameter_count) * noise_variances


@implements("ROB-6")
def compute_agreement(means: Matrix, variances: Vector, sizes: Vector) -> Vector:
    """Score how close each bank is to the others.

    Args:
        means: Each bank's average update, shape [bank_count, parameter_count].
        variances: Per-coordinate noise variance of each average, shape [bank_count].
        sizes: Each bank's expected batch size, shape [bank_count].

    Returns:
        1 for a bank within the tolerated distance, falling linearly to 0 at twice that distance.
    """
    agreement = np.ones(len(means))
    if len(means) < _MIN_BANKS_FOR_MAJORITY:
        return agreement
    votes = np.minimum(sizes, np.median(sizes))
    for _ in range(_AGREEMENT_ITERATIONS):
        estimates, standard_errors = estimate_squared_distances(means, variances, votes * agreement)
        # Lower bounds set the tolerance, or small banks' noise would widen it enough to hide a large bank.
        lower_bounds = np.sqrt(np.maximum(estimates - STANDARD_ERROR_MARGIN * standard_errors, 0))
        tolerance = max(MIN_TOLERANCE, MEDIAN_TOLERANCE_RATIO * float(np.median(lower_bounds)))
        agreement = np.clip(2 - lower_bounds / tolerance, 0, 1)
    return agreement


@implements("ROB-7")
def update_opposition_evidence(
    evidence: Vector, updates: Matrix, noise_stds: Vector, reference_direction: Vector
) -> Vector:
    """Advance the sequential test of whether each bank opposes the consortium's direction.

    Args:
        evidence: Each bank's log-likelihood ratio so far, shape [bank_count].
        updates: Updates divided by the maximum update norm, shape [bank_count, parameter_count].
        noise_stds: Per-coordinate noise deviation of each update, or 0 where it is unknown.
        reference_direction: Sum of the trusted updates of earlier rounds, shape [parameter_count].

    Returns:
        The log-likelihood ratios after this round, within ±`MAX_EVIDENCE`.
    """
    if not (norm := np.linalg.norm(reference_direction)):
        return evidence
    opposition = -(updates @ reference_direction) / norm - OPPOSITION_ALLOWANCE
    variances = np.where(noise_stds > 0, noise_stds**2, np.mean(updates**2, axis=1))  # bounds an unknown variance
    increments = OPPOSITION_EFFECT_SIZE * opposition / (variances + (OPPOSITION_EFFECT_SIZE / 2) ** 2)
    return np.clip(evidence + increments, -MAX_EVIDENCE, MAX_EVIDENCE)


class ReputationTracker:
    """The state of dpxfin-robust during one run.

    Args:
        plan: The run's plan.
        expected_batch_sizes: Every bank's expected batch size, shape [bank_count].
        parameter_count: Length of an update.
    """

    def __init__(self, plan: Plan, expected_batch_sizes: Vector, parameter_count: int) -> None:
        self._plan, self._sizes, bank_count = plan, expected_batch_sizes, len(expected_batch_sizes)
        self._capped_sizes = np.minimum(self._sizes, compute_batch_size_limit(plan, self._sizes))
        self._averages = [ExponentialMovingAverage(decay, bank_count, parameter_count) for decay in DECAYS]
        self._reference_direction, self._evidence = np.zeros(parameter_count), np.zeros(bank_count)

    @implements("ROB-8")
    def compute_weights(
        self, bank_indices: Indices, updates: Matrix, noise_factors: Vector, learning_rate: float
    ) -> Vector:
        """Record one round and compute its aggregation weights.

        Args:
            bank_indices: Index of each responding bank, shape [response_count].
            updates: Local minus global parameters, shape [response_count, parameter_count].
            noise_factors: Noise factor of each response, shape [response_count].
            learning_rate: The round's learning rate.

        Returns:
            Weights that add up to 1 or are all 0, shape [response_count].
        """
        settings, sizes = self._plan.settings, self._sizes
        max_update_norm, noise_stds = predict_update_scale(
            self._plan, updates.shape[1], learning_rate, noise_factors, sizes[bank_indices]
        )
        with np.errstate(over="ignore"):
            updates = updates / max_update_norm
        noise_draw_count = settings.local_steps if settings.noise_on == "gradients" else 1
        passed = check_update_norms(updates, noise_stds, noise_draw_count)
        passed[passed] = check_noise_independence(updates[passed], noise_stds[passed])
        accepted, updates, noise_stds = bank_indices[passed], updates[passed], noise_stds[passed]

        trust = np.zeros(len(sizes))
        trust[accepted] = 1
        for average in self._averages:
            average.add_updates(accepted, updates, noise_stds)
            voters = average.total_weights > 0  # absent banks still vote, or one round's few could form a majority
            agreement = compute_agreement(average.means[voters], average.variances[voters], sizes[voters])
            trust[voters] = np.minimum(trust[voters], agreement)
        if len(sizes) >= _MIN_BANKS_FOR_MAJORITY:
            self._evidence[accepted] = update_opposition_evidence(
                self._evidence[accepted], updates, noise_stds, self._reference_direction
            )
            trust *= np.clip(2 - self._evidence / EVIDENCE_THRESHOLD, 0, 1)
            # An excluded bank's gradient grows, so it would dominate the direction if it still contributed.
            votes = trust * np.minimum(sizes, np.median(sizes))
            self._reference_direction += max_update_norm * votes[accepted] @ updates

        weights: Vector = (trust * self._capped_sizes)[bank_indices]
        return weights / weights.sum() if weights.any() else weights

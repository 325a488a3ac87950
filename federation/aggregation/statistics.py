"""Robust pooling of the banks' noised class counts, histograms and leaf sums.

A response cannot be verified, so its influence is bounded by what a majority of the banks reports. Every bound allows
for the noise, and responses within the bounds are simply added. All of this is post-processing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform

from dpxfin.datasets.accounts import ACCOUNT_BIN_SIZES
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

MAX_SIZE_RATIO = 3.0  # a self-reported size counts for at most this multiple of the median size
MAX_CLASS_FRACTION_RATIO = 3.0  # a bank's class fraction counts for at most this multiple of the median fraction
HISTOGRAM_TOLERANCE = 0.2  # distance between two banks' distributions that is accepted in addition to the noise
LEAF_SUM_TOLERANCE = 2.0  # accepted ratio of a bank's leaf-sum norm to the median norm, at equal size
NOISE_MARGIN = 4.0  # in standard deviations
MAX_STATISTIC = 1e12  # above any honest count or sum, and small enough that squares cannot overflow
_SUFFICIENT_ROWS_PER_NOISE = 800.0  # total rows per unit of histogram noise beyond which the encoding stops improving
_CONSISTENCY_THRESHOLD = 6.0  # in standard deviations
_ACCOUNT_BIN_THRESHOLD = 3.5  # in standard deviations


def is_valid_response(response: Vector | None, size: int) -> bool:
    """Return whether `response` is present and consists of exactly `size` finite values."""
    return response is not None and response.shape == (size,) and bool(np.isfinite(response).all())


def stack_responses(responses: Mapping[str, Vector], bank_names: Sequence[str], size: int) -> Matrix:
    """Stack the responses to a count or histogram query.

    Args:
        responses: Response by bank name. A bank may be missing.
        bank_names: All banks, in row order.
        size: Expected length of a response.

    Returns:
        Values clipped to ±`MAX_STATISTIC`, shape [bank_count, size]. A missing or invalid response is a row of NaN.

    Raises:
        ValueError: If no response is valid.
    """
    stacked = np.full((len(bank_names), size), np.nan)
    for index, name in enumerate(bank_names):
        if is_valid_response(responses.get(name), size):
            stacked[index] = responses[name].clip(-MAX_STATISTIC, MAX_STATISTIC)
    if np.isnan(stacked).all():
        raise ValueError(f"no bank of {list(bank_names)} responded with {size} finite counts: check the banks' logs")
    return stacked


@implements("ROB-9")
def compute_size_limit(sizes: Vector, sufficient_total: float) -> float:
    """Compute the largest size that counts for one bank.

    Args:
        sizes: Positive self-reported sizes, shape [bank_count].
        sufficient_total: Public total size below which noise dominates. If the capped sizes add up to less, the limit
            rises until they could reach it, since the small banks alone cannot train a model.

    Returns:
        The limit, at least `MAX_SIZE_RATIO` times the median size.

    >>> compute_size_limit(np.array([10.0, 10.0, 1000.0]), sufficient_total=0)
    30.0
    >>> compute_size_limit(np.array([10.0, 10.0, 1000.0]), sufficient_total=500)
    480.0
    """
    limit = MAX_SIZE_RATIO * float(np.median(sizes))
    is_oversized = sizes > limit
    return max(limit, float(sufficient_total - sizes[~is_oversized].sum()) / max(int(is_oversized.sum()), 1))


@dataclass(frozen=True)
class BankSizes:
    """The number of privacy units that each bank reports, and how much of it counts.

    Attributes:
        sizes: Reported unit counts, raised to the noise's standard deviation, shape [bank_count].
        scales: Factor in (0, 1] that reduces each size to the size limit, shape [bank_count].
        total: Sum of the scaled unit counts, at least 1.
    """

    sizes: Vector
    scales: Vector
    total: float


@implements("ROB-9")
def estimate_bank_sizes(counts: Matrix, histogram_noise: float) -> BankSizes:
    """Estimate the banks' sizes from `counts` [bank_count, bin_count], in which each unit is counted once.

    Args:
        counts: Each bank's response to the count query.
        histogram_noise: Standard deviation of the noise in one histogram bin of one bank.

    Returns:
        The sizes and their scales.
    """
    reported_sizes = counts.sum(axis=1)
    sizes = np.maximum(reported_sizes, max(histogram_noise, 1.0))
    scales = np.minimum(1, compute_size_limit(sizes, _SUFFICIENT_ROWS_PER_NOISE * histogram_noise) / sizes)
    total = max(float(scales @ reported_sizes), histogram_noise * math.sqrt(len(sizes)), 1.0)
    return BankSizes(sizes, scales, total)


@implements("ROB-10")
def repair_counts(
    counts: Matrix, histograms: Sequence[Matrix], *, count_noise: float, histogram_noise: float
) -> Matrix:
    """Replace the counts that are missing or that contradict the same bank's histograms.

    Both responses count every unit once. Where their totals disagree, the one nearer to the median size is used, so
    that a bank with one false response still trains at its true expected batch size.

    Args:
        counts: Responses to the count query, shape [bank_count, bin_count]. A row of NaN is a missing response.
        histograms: Responses for each input of one histogram query, in the same format. A warm start has none.
        count_noise: Standard deviation of the noise in one count.
        histogram_noise: Standard deviation of the noise in one histogram bin.

    Returns:
        Finite counts. A replaced row is the median row, scaled to the total of the bank's histograms if it has any.
    """
    median_counts, is_missing = np.nanmedian(counts, axis=0), np.isnan(counts).any(axis=1)
    counts = np.maximum(np.where(is_missing[:, None], median_counts, counts), -NOISE_MARGIN * count_noise)
    if not histograms:
        return counts
    precisions = [1 / histogram.shape[1] for histogram in histograms]
    histogram_sizes = np.average([histogram.sum(axis=1) for histogram in histograms], axis=0, weights=precisions)
    count_sizes = counts.sum(axis=1)
    noise_std = math.sqrt(counts.shape[1] * count_noise**2 + histogram_noise**2 / sum(precisions))
    is_inconsistent = np.abs(histogram_sizes - count_sizes) > _CONSISTENCY_THRESHOLD * noise_std + 1

    sizes = np.maximum([histogram_sizes, count_sizes], 1)
    histogram_distances, count_distances = np.abs(np.log(sizes / np.median(sizes[1])))
    is_replaced = is_inconsistent & (is_missing | (histogram_distances < count_distances))
    typical_counts = np.maximum(median_counts, 1)
    return np.where(is_replaced[:, None], np.outer(sizes[0], typical_counts / typical_counts.sum()), counts)


@implements("ROB-10", "UNI-5")
def convert_account_counts(counts: Matrix, noise_std: float) -> Matrix:
    """Convert counts of accounts to class counts.

    A size bin multiplies its noise by up to 4,096, so it is used only where it is significant: in the bank's own
    response, or in the sum of the majority of banks with the lowest counts, which a minority cannot inflate.

    Args:
        counts: Accounts without positives by size bin, then accounts with positives, shape [bank_count, bin_count].
        noise_std: Standard deviation of the noise in one count.

    Returns:
        Each bank's approximate number of negative rows and its number of positive accounts, shape [bank_count, 2].
    """
    by_size, positives = counts[:, :-1], counts[:, -1]
    majority_count, threshold = len(counts) // 2 + 1, _ACCOUNT_BIN_THRESHOLD * noise_std
    majority_sums = np.sort(by_size, axis=0)[:majority_count].sum(axis=0)
    is_significant = (by_size > threshold) | (majority_sums > threshold * math.sqrt(majority_count))
    return np.column_stack([(by_size * is_significant) @ ACCOUNT_BIN_SIZES + positives, positives])


@implements("ROB-10")
def pool_class_counts(counts: Matrix, noise_std: float) -> Vector:
    """Add up the banks' class counts, with each bank's size and class fractions bounded.

    Args:
        counts: Noised numbers of negatives and positives, shape [bank_count, 2].
        noise_std: Standard deviation of the noise in one count.

    Returns:
        Totals of negatives and positives. A total below its own noise is raised to that, and is at least 1.

    >>> pool_class_counts(np.array([[990.0, 10.0], [990.0, 10.0], [990.0, 1e9]]), noise_std=0).round()
    array([4890.,  110.])
    """
    margin = NOISE_MARGIN * noise_std
    sizes = np.maximum(counts.sum(axis=1, keepdims=True), max(noise_std, 1.0))
    median_fractions = np.median((np.maximum(counts, 0) + noise_std) / sizes, axis=0)
    excess = np.maximum(counts - (MAX_CLASS_FRACTION_RATIO * median_fractions * sizes + margin), 0)
    bounded_counts = counts - excess + excess[:, ::-1]
    limit = compute_size_limit(sizes[:, 0], _SUFFICIENT_ROWS_PER_NOISE * noise_std)
    totals: Vector = (bounded_counts * np.minimum(1, limit / sizes)).sum(axis=0)
    return np.maximum(totals, max(1.0, noise_std * math.sqrt(len(counts))))


@implements("ROB-11")
def pool_histograms(histograms: Matrix, bank_sizes: BankSizes, noise_std: float) -> tuple[Vector, float]:
    """Add up the banks' histograms of one input, down-weighting those that are far from every majority.

    Args:
        histograms: Noised counts, shape [bank_count, bin_count]. A row of NaN is a bank without a valid response.
        bank_sizes: The sizes that the banks reported in the count query.
        noise_std: Standard deviation of the noise in one bin of one bank.

    Returns:
        The pooled counts, scaled to `bank_sizes.total` units, and the standard deviation of their noise.
    """
    is_valid = ~np.isnan(histograms).any(axis=1)
    histograms, sizes = histograms[is_valid], bank_sizes.sizes[is_valid]
    fractions, root_bin_count = histograms / sizes[:, None], math.sqrt(histograms.shape[1])
    pair_noise = noise_std * np.hypot(1 / sizes[:, None], 1 / sizes)
    # The L2 distance detects spikes. The distance of the cumulative sums detects a small shift in many bins.
    distance_ratios = np.maximum(
        squareform(pdist(fractions)) / (HISTOGRAM_TOLERANCE + (root_bin_count + NOISE_MARGIN) * pair_noise),
        squareform(pdist(fractions.cumsum(axis=1), "chebyshev"))
        / (HISTOGRAM_TOLERANCE + NOISE_MARGIN * root_bin_count * pair_noise),
    )
    majority_ratios = np.sort(distance_ratios, axis=1)[:, len(sizes) // 2]
    weights = bank_sizes.scales[is_valid] / np.maximum(majority_ratios, 1) ** 2
    weights *= (bank_sizes.scales @ bank_sizes.sizes) / (weights @ sizes)
    return weights @ histograms, noise_std * float(np.linalg.norm(weights))


@implements("ROB-12")
def compute_leaf_sum_weights(leaf_sums: Matrix, sizes: Vector, size_limit: float, noise_stds: Vector) -> Vector:
    """Compute weights that bound the norm of each bank's leaf sums by the median bank's norm.

    Args:
        leaf_sums: Gradient and Hessian sums of the leaves in use, shape [bank_count, value_count].
        sizes: Each bank's positive self-reported size, shape [bank_count].
        size_limit: The largest size that counts for one bank.
        noise_stds: Standard deviation of the noise in one sum of each bank, shape [bank_count].

    Returns:
        Weights in (0, 1], shape [bank_count]. A bank within both bounds has weight 1.
    """
    value_count, norms = leaf_sums.shape[1], np.linalg.norm(leaf_sums, axis=1)
    noise_energies, energy_errors = value_count * noise_stds**2, math.sqrt(2 * value_count) * noise_stds**2
    median_signal = math.sqrt(np.median(np.maximum(norms**2 - noise_energies, 0) + energy_errors))
    max_noise_norms = (math.sqrt(value_count) + NOISE_MARGIN) * noise_stds

    def compute_norm_ratios(accepted_sizes: Vector) -> Vector:
        max_signals = LEAF_SUM_TOLERANCE * median_signal * np.maximum(accepted_sizes / np.median(sizes), 1)
        return np.maximum(norms / np.maximum(np.hypot(max_noise_norms, max_signals), 1), 1)

    # Sums that fit the reported size are scaled down to the size limit. Sums that do not are suppressed further.
    weights: Vector = 1 / (compute_norm_ratios(np.minimum(sizes, size_limit)) * compute_norm_ratios(sizes) ** 3)
    return weights

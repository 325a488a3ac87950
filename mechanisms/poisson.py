"""Exact Poisson sampling: every row joins every batch by its own Bernoulli sample, as the accountant assumes."""

import math
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms.arguments import require_count, require_rate
from dpxfin.mechanisms.comparisons import Interval, LazyUniform, is_below
from dpxfin.mechanisms.randomness import generate_random_words
from dpxfin.spec import implements

MAX_TRIAL_COUNT = 2**52  # indices are summed in float64, which is exact up to here
MAX_EXPECTED_SIZE = 2**30  # 8 GB of indices
_UNIFORM_BITS = 53
_CHUNK_SIZE = 1 << 13  # gaps per pass, so that the arrays stay in cache
_FLOAT_TOLERANCE = 2.0**-44  # far above the relative error of a quotient of two float64 logarithms


@implements("MEC-3")
def poisson_sample(count: int, rate: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Sample each of `count` rows independently with probability `rate`.

    Args:
        count: The number of rows, at most 2**52.
        rate: The probability of each row, from 0 to 1.
        rng: The source of random bits. It must be secret for the sampling to amplify privacy.

    Returns:
        The sorted indices of the sampled rows. There may be none.

    Raises:
        ValueError: If an argument is out of range, or more than 2**30 indices are expected.

    >>> poisson_sample(3, 1.0, np.random.default_rng(0))
    array([0, 1, 2])
    """
    count, rate = require_count("count", count, minimum=0), require_rate("rate", rate)
    if count > MAX_TRIAL_COUNT or count * rate > MAX_EXPECTED_SIZE:
        raise ValueError(
            f"cannot sample {count} rows (over all steps) at rate {rate}: the limits are 2**52 rows and 2**30 "
            "expected indices; sample fewer steps at a time"
        )
    if rate == 0.0 or count == 0:
        return np.empty(0, dtype=np.int64)
    if rate == 1.0:
        return np.arange(count, dtype=np.int64)

    chunks, last_index = [], -1.0
    while last_index < count:
        expected_size = (count - last_index) * rate
        gap_count = min(int(expected_size + 3.0 * math.sqrt(expected_size)) + 4, _CHUNK_SIZE)
        indices = _sample_gaps(gap_count, rate, count, rng).cumsum() + last_index
        chunks.append(indices[: indices.searchsorted(count)].astype(np.int64))
        last_index = indices[-1]
    return np.concatenate(chunks)


@implements("MEC-3")
def poisson_batches(
    count: int, rate: float, steps: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Draw `steps` independent Poisson samples at once.

    Args:
        count: The number of rows.
        rate: The probability with which each row joins each batch.
        steps: The number of batches. The limits of `poisson_sample` apply to `count * steps`.
        rng: The source of random bits.

    Returns:
        `indices` and `bounds`. Batch s is `indices[bounds[s]:bounds[s + 1]]`.

    Raises:
        ValueError: If an argument is out of range.

    >>> poisson_batches(3, 1.0, 2, np.random.default_rng(0))
    (array([0, 1, 2, 0, 1, 2]), array([0, 3, 6]))
    """
    count, steps = require_count("count", count, minimum=0), require_count("steps", steps, minimum=0)
    indices = poisson_sample(count * steps, rate, rng)  # the trials of all steps, concatenated
    starts = np.arange(steps + 1, dtype=np.int64) * count
    bounds = indices.searchsorted(starts).astype(np.int64, copy=False)
    indices -= starts[:-1].repeat(bounds[1:] - bounds[:-1])
    return indices, bounds


@implements("MEC-3")
def _sample_gaps(size: int, rate: float, max_skip: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Sample geometric gaps by inversion. A gap skips at most `max_skip` rows, which already ends the sample."""
    numerators = (generate_random_words(size, rng) >> (64 - _UNIFORM_BITS)).view(np.int64).astype(np.float64)
    log_complement = math.log1p(-rate)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        # The bits that were not drawn raise the logarithm by at most 1 / numerator.
        logarithms = np.log(numerators * 2.0**-_UNIFORM_BITS)
        max_skips = logarithms * (1 + _FLOAT_TOLERANCE) / log_complement
        min_skips = (logarithms * (1 - _FLOAT_TOLERANCE) + 1.001 / numerators) / log_complement
    max_skips = np.floor(np.minimum(max_skips, max_skip, out=max_skips), out=max_skips)
    for index in np.flatnonzero(~(min_skips >= max_skips)).tolist():
        uniform = LazyUniform(int(numerators[index]), _UNIFORM_BITS)
        max_skips[index] = _compute_exact_skip(uniform, rate, int(max_skips[index]), rng)
    return np.add(max_skips, 1, out=max_skips)


def _compute_exact_skip(uniform: LazyUniform, rate: float, max_skip: int, rng: np.random.Generator) -> int:
    """Find the largest skip up to `max_skip` for which `uniform` is below (1 - rate) ** skip, by bisection."""
    min_skip = 0

    def bound_power() -> Interval:
        power = (1 - Decimal(rate)) ** skip
        return power, power

    while min_skip < max_skip:
        skip = (min_skip + max_skip + 1) // 2
        min_skip, max_skip = (skip, max_skip) if is_below(uniform, bound_power, rng) else (min_skip, skip - 1)
    return min_skip

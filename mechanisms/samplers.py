"""Exact discrete Laplace and Gaussian samplers (Canonne, Kamath and Steinke 2020), vectorized over int64.

A float scale is an exact ratio of integers. All that follows is uniform integers and integer comparisons.
"""

from collections.abc import Callable
from itertools import count

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms.arguments import require_count, require_positive
from dpxfin.spec import implements

type Integers = NDArray[np.int64]
type Booleans = NDArray[np.bool_]

MAX_SCALE = 2.0**52
MAX_RUN_LENGTH = 1024  # a scale's numerator is below 2**53, so its product with a run length fits in int64
_PROPOSAL_CHUNK_SIZE = 1 << 15  # so that the arrays stay in cache


@implements("MEC-5")
def discrete_laplace(scale: float, size: int, rng: np.random.Generator) -> Integers:
    """Sample integers y with probability proportional to exp(-|y| / scale).

    Args:
        scale: Above 0 and at most 2**52. It is used exactly.
        size: The number of samples.
        rng: The source of uniform integers.

    Returns:
        Independent samples, shape [size].

    Raises:
        ValueError: If `scale` or `size` is out of range.

    >>> discrete_laplace(1e-3, 3, np.random.default_rng(0))
    array([0, 0, 0])
    """
    numerator, shift = _to_dyadic_ratio(scale)
    return _collect_samples(lambda count: _propose_laplace(numerator, shift, count, rng), size, proposals_per_sample=2)


@implements("MEC-6")
def discrete_gaussian(scale: float, size: int, rng: np.random.Generator) -> Integers:
    """Sample integers y with probability proportional to exp(-y² / (2 scale²)).

    Args:
        scale: Above 0 and at most 2**52. It is used exactly.
        size: The number of samples.
        rng: The source of uniform integers.

    Returns:
        Independent samples, shape [size].

    Raises:
        ValueError: If `scale` or `size` is out of range.

    >>> discrete_gaussian(1e-3, 3, np.random.default_rng(0))
    array([0, 0, 0])
    """
    numerator, shift = _to_dyadic_ratio(scale)

    def propose_gaussian(proposal_count: int) -> Integers:
        proposals = _propose_laplace(numerator, shift, proposal_count, rng)
        distances = np.abs((np.abs(proposals) << shift) - numerator)  # | |y| / scale - 1 |, times the numerator
        return proposals.compress(_sample_half_square_bernoulli(distances, numerator, rng))

    return _collect_samples(propose_gaussian, size, proposals_per_sample=3)


def _to_dyadic_ratio(scale: float) -> tuple[int, int]:
    """Write `scale` as numerator / 2**shift. Shifts beyond 63 act alike: they leave 0 of any int64."""
    if (scale := require_positive("scale", scale)) > MAX_SCALE:
        raise ValueError(f"scale must be at most 2**52, so that the noise fits in 64 bits, got {scale!r}")
    numerator, denominator = scale.as_integer_ratio()
    return numerator, min(denominator.bit_length() - 1, 63)


def _collect_samples(propose: Callable[[int], Integers], size: int, proposals_per_sample: int) -> Integers:
    """Collect accepted proposals until there are `size`."""
    samples, sample_count = np.empty(require_count("size", size, minimum=0), dtype=np.int64), 0
    while missing_count := size - sample_count:
        accepted = propose(min(proposals_per_sample * missing_count + 8, _PROPOSAL_CHUNK_SIZE))[:missing_count]
        samples[sample_count : sample_count + len(accepted)] = accepted
        sample_count += len(accepted)
    return samples


@implements("MEC-5")
def _propose_laplace(numerator: int, shift: int, proposal_count: int, rng: np.random.Generator) -> Integers:
    """Run one iteration of Algorithm 2 for each proposal, and return those that it accepts."""
    signed = rng.integers(2 * numerator, size=proposal_count)  # the lowest bit is the sign, the rest the remainder
    signed = signed.compress(_sample_exp_bernoulli(signed >> 1, numerator, rng))
    magnitudes: Integers = ((signed >> 1) + numerator * _sample_run_lengths(len(signed), rng)) >> shift
    is_negative: Integers = signed & 1
    return (magnitudes * (1 - 2 * is_negative)).compress(magnitudes >= is_negative)  # -0 would count zero twice


def _sample_run_lengths(size: int, rng: np.random.Generator) -> Integers:
    """Count the successes before each failure, in one sequence of Bernoulli trials of probability 1/e."""
    successes = np.empty(0, dtype=np.bool_)
    while len(failures := np.flatnonzero(~successes)) < size:
        successes = np.concatenate([successes, _sample_inverse_e_bernoulli(size * 13 // 8 + 16, rng)])
    run_lengths = np.diff(failures[:size], prepend=-1) - 1
    if run_lengths.max(initial=0) >= MAX_RUN_LENGTH:
        raise RuntimeError("the generator is broken: it produced a run whose probability is exp(-1024)")
    return run_lengths.astype(np.int64, copy=False)


@implements("MEC-4")
def _is_first_failure_odd(
    size: int, pending: NDArray[np.intp], run_trial: Callable[[NDArray[np.intp], int], Booleans]
) -> Booleans:
    """Algorithm 1: if trial k succeeds with probability x / k, the first failure is odd with probability exp(-x).

    `pending` lists the entries whose first trial succeeded, and `run_trial(pending, k)` runs trial k for them.
    """
    is_odd = np.ones(size, dtype=np.bool_)
    for k in count(2):
        if not len(pending):
            break
        is_odd[pending] = k % 2 == 1
        pending = pending.compress(run_trial(pending, k))
    return is_odd


def _sample_inverse_e_bernoulli(size: int, rng: np.random.Generator) -> Booleans:
    """Sample True with probability exp(-1)."""
    return _is_first_failure_odd(size, np.arange(size), lambda pending, k: rng.integers(k, size=len(pending)) == 0)


@implements("MEC-4")
def _sample_exp_bernoulli(numerators: Integers, denominator: int, rng: np.random.Generator) -> Booleans:
    """Sample True with probability exp(-numerator / denominator), for ratios of at most 1."""

    def run_trial(pending: NDArray[np.intp], k: int) -> Booleans:
        return rng.integers(denominator * k, size=len(pending)) < numerators[pending]

    first_successes = np.flatnonzero(rng.integers(denominator, size=len(numerators)) < numerators)
    return _is_first_failure_odd(len(numerators), first_successes, run_trial)


@implements("MEC-6")
def _sample_half_square_bernoulli(numerators: Integers, denominator: int, rng: np.random.Generator) -> Booleans:
    """Sample True with probability exp(-z² / 2), where z = numerator / denominator, without squaring anything large.

    With m = floor(z) + 1 this is m² consecutive successes, each of probability exp(-(z / m)² / 2).
    """
    divisors = numerators // denominator + 1
    entries = np.arange(len(divisors)).repeat(divisors * divisors)
    trial_numerators, trial_denominators = numerators[entries], divisors[entries] * denominator

    def run_trial(pending: NDArray[np.intp], k: int) -> Booleans:  # 1 / (2k), z / m and z / m again
        successes: Booleans = rng.integers(2 * k, size=len(pending)) == 0
        for _ in range(2):
            remaining = np.flatnonzero(successes)
            indices = pending[remaining]
            successes[remaining] = rng.integers(trial_denominators[indices]) < trial_numerators[indices]
        return successes

    first_successes = np.flatnonzero(run_trial(np.arange(len(entries)), 1))
    accepted = np.ones(len(divisors), dtype=np.bool_)
    accepted[entries.compress(~_is_first_failure_odd(len(entries), first_successes, run_trial))] = False
    return accepted

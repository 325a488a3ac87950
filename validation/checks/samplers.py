"""Tests of fit, tails and independence, which compare a sampler with the distribution that is accounted.

Every test is exact or conservative at any sample size, for discrete and continuous distributions alike.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft, stats

from dpxfin import mechanisms
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.attacks.bounds import require_error_rate
from dpxfin.validation.checks.result import Check, judge_check

SAMPLE_COUNT = 2**18
SCALE_ERROR = 0.05
_MIN_SAMPLE_COUNT = 2**12
_MIN_PAIR_COUNT = 2**10
_FIT_LEVELS = np.arange(1, 32) / 32
_TAIL_LEVELS = np.array([1e-9, 1e-5, 1e-4, 1e-3, 1e-2])
_STATED_POWER = 0.99


class Distribution(Protocol):
    """The part of the interface of SciPy's frozen distributions that the tests use."""

    def cdf(self, x: ArrayLike, /) -> Any: ...
    def ppf(self, q: ArrayLike, /) -> Any: ...


@dataclass(frozen=True)
class Sampler:
    """A source of random numbers, and the distribution that it claims.

    Attributes:
        name: The start of its checks' ids, such as "samplers.gaussian".
        title: Its name in a report.
        draw_samples: Calls the code under test once, for about the given number of samples.
        distribution: The distribution at a multiple of the claimed scale, so `distribution(1.0)` is the
            claim. A discrete one must be on the integers, and its samples must be an integer array.
        formulas: The ids in the specification that the sampler implements.
    """

    name: str
    title: str
    draw_samples: Callable[[int], NDArray[Any]]
    distribution: Callable[[float], Distribution]
    formulas: tuple[str, ...] = ()


def check_samplers(rng: np.random.Generator, *, false_alarm_rate: float) -> list[Check]:
    """Test both discrete samplers, both mechanisms and Poisson sampling.

    Args:
        rng: The source of all samples.
        false_alarm_rate: An upper bound on the probability that correct code fails any of the checks.

    Returns:
        Three checks for each sampler.

    Raises:
        ValueError: `false_alarm_rate` is not strictly between 0 and 1.
    """
    samplers = _list_samplers(rng)
    rate_per_test = require_error_rate("false_alarm_rate", false_alarm_rate) / len(samplers)
    return [check for sampler in samplers for check in check_distribution(sampler, rng, false_alarm_rate=rate_per_test)]


def check_distribution(
    sampler: Sampler, rng: np.random.Generator, *, false_alarm_rate: float, size: int = SAMPLE_COUNT
) -> list[Check]:
    """Call a sampler twice, and test its fit, tails and independence.

    Args:
        sampler: The sampler and its claimed distribution.
        rng: Breaks ties between discrete samples.
        false_alarm_rate: An upper bound on the probability that correct code fails any of the checks.
        size: Number of samples in each call.

    Returns:
        The three checks.

    Raises:
        ValueError: `false_alarm_rate` is not strictly between 0 and 1, or `size` is below 4,096.

    >>> rng = np.random.default_rng(0)
    >>> normal = Sampler("normal", "Normal noise", rng.standard_normal, lambda factor: stats.norm(scale=factor))
    >>> [(check.name, check.verdict) for check in check_distribution(normal, rng, false_alarm_rate=0.001)]
    [('normal.fit', 'pass'), ('normal.tails', 'pass'), ('normal.independence', 'pass')]
    """
    rate_per_test = require_error_rate("false_alarm_rate", false_alarm_rate) / 3
    mechanisms.require_count("size", size, minimum=_MIN_SAMPLE_COUNT)
    first, second = np.array(sampler.draw_samples(size)).ravel(), np.array(sampler.draw_samples(size)).ravel()
    samples = np.concatenate([first, second])
    finite_count = min(np.isfinite(first).sum(), np.isfinite(second).sum())
    if finite_count < size // 2 or not np.isfinite(samples).all():
        finding = f"A call for {size:,} numbers gave only {finite_count:,} finite ones."
        return [
            Check(f"{sampler.name}.{test}", f"{sampler.title}: {test}", "fail", finding, "Counted the samples.")
            for test in ("fit", "tails", "independence")
        ]
    return [
        _check_fit(sampler, samples, rate_per_test),
        _check_tails(sampler, samples, rate_per_test),
        _check_independence(sampler, first, second, rng, rate_per_test),
    ]


def find_least_likely_count(counts: NDArray[Any], distributions: Any) -> tuple[int, float]:
    """Apply an exact two-sided test to each count.

    Args:
        counts: The observed counts.
        distributions: SciPy's frozen binomial distribution, with one set of parameters for each count.

    Returns:
        The index of the smallest p-value, and that p-value with Bonferroni's correction.
    """
    p_values = 2 * len(counts) * np.minimum(distributions.cdf(counts), distributions.sf(counts - 1))
    min_index = int(p_values.argmin())
    return min_index, min(1.0, float(p_values[min_index]))


def _check_fit(sampler: Sampler, samples: NDArray[Any], false_alarm_rate: float) -> Check:
    """Single bins show a local fault, such as a doubled zero. Ranges of bins show a shift or a wrong scale."""
    edges = np.concatenate([[-np.inf], np.unique(sampler.distribution(1.0).ppf(_FIT_LEVELS)), [np.inf]])
    lows, highs = np.triu_indices(len(edges), k=1)
    description = "between any two of the quantiles at steps of 1/32"
    return _check_counts(sampler, "fit", description, samples, edges[lows], edges[highs], false_alarm_rate)


def _check_tails(sampler: Sampler, samples: NDArray[Any], false_alarm_rate: float) -> Check:
    distribution, infinities = sampler.distribution(1.0), np.full(len(_TAIL_LEVELS), np.inf)
    below = distribution.ppf(_TAIL_LEVELS) - _is_discrete(samples)  # a discrete quantile overshoots its level
    lows, highs = (
        np.concatenate([-infinities, distribution.ppf(1.0 - _TAIL_LEVELS)]),
        np.concatenate([below, infinities]),
    )
    description = "in each tail, at masses from 1e-2 to 1e-5 and at 1e-9"
    return _check_counts(sampler, "tails", description, samples, lows, highs, false_alarm_rate)


@implements("AUD-5")
def _check_counts(
    sampler: Sampler,
    test: str,
    description: str,
    samples: NDArray[Any],
    lows: Vector,
    highs: Vector,
    false_alarm_rate: float,
) -> Check:
    """Test the number of samples in each interval (low, high] against its binomial distribution."""

    def create_count_distribution(factor: float) -> Any:
        distribution = sampler.distribution(factor)
        return stats.binom(len(samples), np.clip(distribution.cdf(highs) - distribution.cdf(lows), 0.0, 1.0))

    ordered, claimed = np.sort(samples).astype(np.float64), create_count_distribution(1.0)
    counts = ordered.searchsorted(highs, side="right") - ordered.searchsorted(lows, side="right")
    min_index, p_value = find_least_likely_count(counts, claimed)

    sides = 2 * len(counts)
    min_counts, max_counts = claimed.ppf(false_alarm_rate / sides), claimed.isf(false_alarm_rate / sides)
    alternatives = create_count_distribution(1.0 - SCALE_ERROR), create_count_distribution(1.0 + SCALE_ERROR)
    power = min(
        float(np.nanmax(alternative.cdf(min_counts - 1) + alternative.sf(max_counts))) for alternative in alternatives
    )
    return Check(
        name=f"{sampler.name}.{test}",
        title=f"{sampler.title}: {test}",
        verdict=judge_check(failed=p_value < false_alarm_rate, conclusive=power >= _STATED_POWER),
        finding=(
            f"Of {len(samples):,} samples, the least likely of {len(counts)} counts was {counts[min_index]:,} against "
            f"{claimed.mean()[min_index]:,.1f} expected (corrected p = {p_value:.2g}); a scale {SCALE_ERROR:.0%} "
            f"off is rejected with power of at least {min(math.floor(power * 1e4), 9999) / 1e4:.4f}."
        ),
        method=f"Exact binomial tests of the number of samples {description}, with Bonferroni's correction.",
        formulas=(*sampler.formulas, "AUD-5"),
        figures={"draws": len(samples), "p_value": p_value, "power": power},
        false_alarm_rate=false_alarm_rate,
    )


@implements("AUD-6")
def _check_independence(
    sampler: Sampler, first: NDArray[Any], second: NDArray[Any], rng: np.random.Generator, false_alarm_rate: float
) -> Check:
    """Correlate two unbiased signs of each sample with those of other samples, at every lag."""
    size = min(len(first), len(second))
    length = fft.next_fast_len(2 * size, real=True)  # padded, so that no pair wraps around
    first_spectrum, second_spectrum = (
        fft.rfft(_extract_signs(samples[:size], sampler.distribution(1.0), rng), length) for samples in (first, second)
    )
    lags = np.arange(1, size - _MIN_PAIR_COUNT + 1)

    def compute_scores(left: Any, right: Any, offsets: NDArray[np.int64]) -> Vector:
        sums = fft.irfft(left * right.conj(), length)[:, offsets]
        return np.asarray(np.abs(sums) / np.sqrt(size - np.abs(offsets)))

    within, between = (
        compute_scores(first_spectrum, first_spectrum, lags),
        compute_scores(first_spectrum, second_spectrum, np.concatenate([-lags, [0], lags])),
    )
    limit = math.sqrt(2.0 * math.log(2.0 * (within.size + between.size) / false_alarm_rate))
    detectable_correlation = (limit + math.sqrt(-2.0 * math.log(1.0 - _STATED_POWER))) / math.sqrt(size / 2)
    metrics = {"within": float(within.max()), "between": float(between.max())}
    return Check(
        name=f"{sampler.name}.independence",
        title=f"{sampler.title}: independence",
        verdict="fail" if max(metrics.values()) > limit else "pass",
        finding=(
            f"The largest correlation was {metrics['within']:.1f} standard errors within a call and "
            f"{metrics['between']:.1f} between calls, against a limit of {limit:.1f}; a correlation of "
            f"{detectable_correlation:.3f} at a lag of up to {size // 2:,} is detected with power of at least "
            f"{_STATED_POWER}."
        ),
        method=(
            "Each sample gives two unbiased signs: above or below the median, and in the outer or inner half. "
            "They are correlated at every lag within one call and between two calls, with Hoeffding's bound and "
            "Bonferroni's correction. A badly wrong distribution also fails, since its signs are biased."
        ),
        formulas=(*sampler.formulas, "AUD-6"),
        figures={**metrics, "limit": limit, "detectable_correlation": detectable_correlation},
        false_alarm_rate=false_alarm_rate,
    )


def _extract_signs(samples: NDArray[Any], distribution: Distribution, rng: np.random.Generator) -> Vector:
    """Return two rows of ±1 from each sample's quantile. That of a discrete sample is uniform within its mass."""
    if _is_discrete(samples):
        values, inverse = np.unique(samples, return_inverse=True)
        ranks = rng.uniform(distribution.cdf(values - 1)[inverse], distribution.cdf(values)[inverse])
    else:
        ranks = distribution.cdf(samples)
    return np.where([ranks > 0.5, np.abs(ranks - 0.5) > 0.25], 1.0, -1.0)


def _is_discrete(samples: NDArray[Any]) -> bool:
    return samples.dtype.kind in "iu"


def tabulate_discrete_gaussian(scale: float) -> Distribution:
    """Tabulate the discrete Gaussian distribution from its definition.

    Args:
        scale: Its scale, up to a few hundred.

    Returns:
        The distribution, truncated at 12 times `scale`.
    """
    support = np.arange(-math.ceil(12 * scale), math.ceil(12 * scale) + 1)
    weights = np.exp(-0.5 * (support / scale) ** 2)
    distribution: Distribution = stats.rv_discrete(values=(support, weights / weights.sum()))
    return distribution


def _list_samplers(rng: np.random.Generator) -> Sequence[Sampler]:
    scale, epsilon = 3.7, 0.5
    widening = 1.0 + 2.0**-13  # what gaussian_mechanism adds to cover its rounding
    row_count, rate = 100, 0.05

    def create_noise_sampler(mechanism: Callable[..., Vector], **settings: float) -> Callable[[int], Vector]:
        def draw_samples(size: int) -> Vector:
            values = np.linspace(-50.0, 50.0, size)
            return mechanism(values, **settings, rng=rng) - values

        return draw_samples

    def sample_gaps(size: int) -> NDArray[np.int64]:
        steps = math.ceil(1.1 * size / (row_count * rate))  # extra steps, so that no long gap is truncated
        indices, bounds = mechanisms.poisson_batches(row_count, rate, steps, rng)
        return np.diff(indices + row_count * np.arange(steps).repeat(np.diff(bounds)), prepend=-1)[:size]

    return [
        Sampler(
            "samplers.discrete_laplace",
            "Discrete Laplace sampler",
            lambda size: mechanisms.discrete_laplace(scale, size, rng),
            lambda factor: stats.dlaplace(1.0 / (factor * scale)),
            ("MEC-4", "MEC-5"),
        ),
        Sampler(
            "samplers.discrete_gaussian",
            "Discrete Gaussian sampler",
            lambda size: mechanisms.discrete_gaussian(scale, size, rng),
            lambda factor: tabulate_discrete_gaussian(factor * scale),
            ("MEC-4", "MEC-6"),
        ),
        Sampler(
            "samplers.laplace",
            "Laplace mechanism's noise",
            create_noise_sampler(mechanisms.laplace_mechanism, sensitivity=scale, epsilon=epsilon),
            lambda factor: stats.laplace(scale=factor * scale / epsilon),
            ("MEC-7", "MEC-8"),
        ),
        Sampler(
            "samplers.gaussian",
            "Gaussian mechanism's noise",
            create_noise_sampler(mechanisms.gaussian_mechanism, noise_std=scale),
            lambda factor: stats.norm(scale=factor * scale * widening),
            ("MEC-7", "MEC-9"),
        ),
        Sampler(
            "samplers.poisson_gaps",
            "Gaps between Poisson-sampled rows",
            sample_gaps,
            lambda factor: stats.geom(factor * rate),
            ("MEC-3",),
        ),
        Sampler(
            "samplers.poisson_sizes",
            "Sizes of Poisson batches",
            lambda size: np.diff(mechanisms.poisson_batches(row_count, rate, size, rng)[1]),
            lambda factor: stats.binom(row_count, factor * rate),
            ("MEC-3",),
        ),
    ]

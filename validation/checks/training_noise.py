"""Tests of DP-SGD's rounded Gaussian noise: at a coarse scale, at a training scale, and in its tail."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats

from dpxfin.mechanisms import NoiseGrid, NoiseStream
from dpxfin.models.sgd.devices import select_training_device
from dpxfin.models.sgd.model import Execution
from dpxfin.models.sgd.training import select_samplers
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.samplers import Sampler, check_distribution, find_least_likely_count

_CHUNK_SIZE, _TAIL_CHUNK_COUNT = 2**18, 64
_TAIL_EDGES = np.array([3.5, 4.0, 4.125, 4.25, 4.5, 5.0, 6.0, np.inf])  # in standard deviations
_TRAINING_LOG2_STD = 18
_FORMULAS = ("MEC-12", "VAL-5")


@dataclass(frozen=True)
class RoundedNormal:
    """The normal distribution with standard deviation `std`, rounded to the nearest integer."""

    std: float

    @implements("VAL-5")
    def cdf(self, x: ArrayLike, /) -> Vector:
        """Return the probability of a sample of at most `x`."""
        return np.asarray(special.ndtr((np.floor(x) + 0.5) / self.std))

    def ppf(self, q: ArrayLike, /) -> Vector:
        """Return the smallest integer at which the distribution function reaches `q`."""
        return np.asarray(np.ceil(self.std * special.ndtri(np.asarray(q)) - 0.5))


def check_training_noise(rng: np.random.Generator, *, device: str, false_alarm_rate: float) -> list[Check]:
    """Test the noise that a `NoiseStream` adds to gradient sums.

    Args:
        rng: The generator of the stream.
        device: The device whose sampler is tested.
        false_alarm_rate: An upper bound on the probability that correct code fails any of the checks.

    Returns:
        Three checks for each of two scales, and one of the far tails.
    """
    stream, checks = NoiseStream(("samplers",), rng), []
    select_samplers(stream, Execution(select_training_device(device)))
    for suffix, log2_std in (("", _TRAINING_LOG2_STD), ("_coarse", 1)):
        sampler = Sampler(
            f"samplers.dpsgd{suffix}",
            f"DP-SGD's noise at a deviation of {2**log2_std:,} grid steps",
            partial(_sample_noise, stream, log2_std),
            partial(_create_distribution, log2_std),
            _FORMULAS,
        )
        checks += check_distribution(sampler, rng, false_alarm_rate=false_alarm_rate / 3)
    return [*checks, _check_tail(stream, false_alarm_rate / 3)]


def _sample_noise(stream: NoiseStream, log2_std: int, size: int) -> NDArray[np.int64]:
    return stream.add_grid_noise(np.zeros(size, dtype=np.int64), NoiseGrid(1.0, 1.0, 1.0, log2_std))


def _create_distribution(log2_std: int, factor: float) -> RoundedNormal:
    return RoundedNormal(factor * 2**log2_std)


def _check_tail(stream: NoiseStream, false_alarm_rate: float) -> Check:
    """Beyond four deviations the sampler uses other code, which the tests of fit rarely reach."""
    std, sample_count = 2**_TRAINING_LOG2_STD, _CHUNK_SIZE * _TAIL_CHUNK_COUNT
    chunks = (_sample_noise(stream, _TRAINING_LOG2_STD, _CHUNK_SIZE) for _ in range(_TAIL_CHUNK_COUNT))
    samples = np.sort(np.concatenate([chunk[np.abs(chunk) >= _TAIL_EDGES[0] * std] for chunk in chunks]))
    lows, highs = (_TAIL_EDGES[indices] * std for indices in np.triu_indices(len(_TAIL_EDGES), k=1))
    lows, highs = np.concatenate([lows, -highs]), np.concatenate([highs, -lows])
    counts = samples.searchsorted(highs, side="right") - samples.searchsorted(lows, side="right")
    distributions = stats.binom(sample_count, RoundedNormal(std).cdf(highs) - RoundedNormal(std).cdf(lows))
    index, p_value = find_least_likely_count(counts, distributions)
    return Check(
        "samplers.dpsgd.reaches_tail",
        "DP-SGD's noise: the mass and shape of its tails",
        "fail" if p_value < false_alarm_rate else "pass",
        f"Of {sample_count:,} samples, the least likely count was {counts[index]:,} between {lows[index] / std:g} and "
        f"{highs[index] / std:g} deviations, against {distributions.mean()[index]:,.1f} expected (p = {p_value:.2g}).",
        "Exact binomial tests of intervals beyond 3.5 deviations on each side, with Bonferroni's correction.",
        _FORMULAS,
        {"draws": sample_count, "p_value": p_value},
        false_alarm_rate,
    )

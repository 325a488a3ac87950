"""The one source of a bank's secret randomness. Every batch is sampled, and all noise is added, through it.

Validation observes a bank by giving it a subclass of `NoiseSource` whose streams record or replay their calls.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms.grid import NoiseGrid
from dpxfin.mechanisms.poisson import poisson_batches
from dpxfin.mechanisms.randomness import KEY_BYTES, keyed_generator, new_key
from dpxfin.mechanisms.releases import (
    gaussian_mechanism,
    laplace_mechanism,
    noisy_counts,
    require_resolvable_sensitivity,
)
from dpxfin.mechanisms.rounded_gaussian import BINS_PER_STD, sample_dyadic_discrete_gaussian, sample_rounded_gaussian
from dpxfin.mechanisms.samplers import discrete_gaussian
from dpxfin.spec import implements

_INDEX_CHUNK_SIZE = 1 << 16
_NOISE_CHUNK_SIZE = 1 << 16

type Sampler = Callable[[int, int, np.random.Generator], NDArray[np.int64]]
type Label = str | int
type Stratum = tuple[NDArray[np.intp], float]  # the indices of some units, and their Poisson sample rate


class DeviceSampler(Protocol):
    """Draws the randomness of DP-SGD on an accelerator, with the distributions of `NoiseStream`."""

    def sample_batches(self, strata: Sequence[Stratum], step_count: int) -> Iterator[NDArray[np.intp]]:
        """Yield `step_count` Poisson batches of unit indices, each unit at the rate of its stratum."""

    def sample_uniforms(self, size: int) -> NDArray[np.float64]:
        """Return `size` uniform numbers in [0, 1)."""

    def sample_noise(self, log2_std: int, size: int) -> NDArray[np.int64]:
        """Return `size` samples of Gaussian noise of standard deviation 2**`log2_std`, rounded to integers."""


class NoiseStream:
    """The randomness of one response. It is not safe to share between threads.

    Args:
        labels: The name of the stream. A bank uses ("bank", its name, the step id).
        rng: A generator that no other stream uses.
    """

    def __init__(self, labels: tuple[Label, ...], rng: np.random.Generator) -> None:
        self.labels = labels
        self._noise_rng, self._sampling_rng = rng, keyed_generator(rng.bytes(32))
        self._buffered_noise: dict[tuple[Sampler, int, int], Iterator[NDArray[np.int64]]] = {}
        self._max_vector_count = 4  # of the first buffer, which a default round uses up
        self._gaussian_sampler: Sampler = sample_rounded_gaussian
        self._device_sampler: DeviceSampler | None = None

    def use_gaussian_sampler(self, sampler: Sampler) -> None:
        """Draw the noise of `add_grid_noise` from `sampler`, a faster implementation of `sample_rounded_gaussian`."""
        self._gaussian_sampler = sampler

    @implements("MEC-15")
    def use_device_sampler[Device: DeviceSampler](self, create_sampler: Callable[[bytes], Device]) -> Device:
        """Draw batches, uniforms and grid noise from `create_sampler(key)`, under a fresh key. Return that sampler."""
        self._device_sampler = sampler = create_sampler(self._noise_rng.bytes(KEY_BYTES))
        return sampler

    @implements("TRN-7")
    def sample_batches(self, strata: Sequence[Stratum], step_count: int) -> Iterator[NDArray[np.intp]]:
        """Yield `step_count` Poisson batches of unit indices, each unit at the rate of its stratum."""
        if self._device_sampler is not None:
            yield from self._device_sampler.sample_batches(strata, step_count)
            return
        expected_size = sum(len(units) * rate for units, rate in strata)
        chunk_size = max(1, int(_INDEX_CHUNK_SIZE / (expected_size + 1)))
        for start in range(0, step_count, chunk_size):
            count = min(chunk_size, step_count - start)
            by_stratum = [self._sample_stratum(units, rate, count) for units, rate in strata]
            for step in range(count):
                yield np.concatenate([np.empty(0, np.intp), *(batches[step] for batches in by_stratum)])

    def sample_uniforms(self, size: int) -> NDArray[np.float64]:
        """Return `size` uniform numbers in [0, 1), for choices for which no amplification is claimed."""
        if self._device_sampler is not None:
            return self._device_sampler.sample_uniforms(size)
        return self._sampling_rng.random(size)

    @implements("MEC-13")
    def add_grid_noise(self, sums: NDArray[np.int64], grid: NoiseGrid) -> NDArray[np.int64]:
        """Add rounded Gaussian noise to a vector of integer sums, which one unit moves by `grid.sensitivity` in L2."""
        if self._device_sampler is not None:
            return sums + self._device_sampler.sample_noise(grid.log2_std, len(sums))
        return self._add_buffered_noise(sums, self._gaussian_sampler, grid.log2_std)

    @implements("DDP-1")
    def add_discrete_noise(self, sums: NDArray[np.int64], *, scale: int, sensitivity: float) -> NDArray[np.int64]:
        """Add discrete Gaussian noise to a vector of integer sums, which one unit moves by `sensitivity` in L2."""
        if scale >= BINS_PER_STD and scale.bit_count() == 1:
            return self._add_buffered_noise(sums, sample_dyadic_discrete_gaussian, scale.bit_length() - 1)
        return sums + discrete_gaussian(scale, len(sums), self._noise_rng)

    def add_count_noise(
        self, counts: NDArray[np.int64], *, noise_std: float, histogram_count: int
    ) -> NDArray[np.int64]:
        """Add discrete Gaussian noise to `histogram_count` histograms, in each of which one unit moves one bin by 1."""
        return noisy_counts(counts, noise_std=noise_std, rng=self._noise_rng)

    def add_gaussian_noise(
        self, values: NDArray[np.float64], *, noise_std: float, sensitivity: float
    ) -> NDArray[np.float64]:
        """Apply `gaussian_mechanism` to exact values, which one unit moves by at most `sensitivity` in L2."""
        require_resolvable_sensitivity(sensitivity=sensitivity, noise_std=noise_std, value_count=values.size)
        return gaussian_mechanism(values, noise_std=noise_std, rng=self._noise_rng)

    def add_laplace_noise(
        self, values: NDArray[np.float64], *, epsilon: float, sensitivity: float
    ) -> NDArray[np.float64]:
        """Apply `laplace_mechanism` to exact values, which one unit moves by at most `sensitivity` in L1."""
        return laplace_mechanism(values, sensitivity=sensitivity, epsilon=epsilon, rng=self._noise_rng)

    def _add_buffered_noise(self, sums: NDArray[np.int64], sampler: Sampler, log2_std: int) -> NDArray[np.int64]:
        key = sampler, log2_std, len(sums)
        if key not in self._buffered_noise or (noise := next(self._buffered_noise[key], None)) is None:
            vector_count = min(max(1, _NOISE_CHUNK_SIZE // len(sums)), self._max_vector_count)
            self._max_vector_count = 64
            samples = sampler(log2_std, vector_count * len(sums), self._noise_rng)
            self._buffered_noise[key] = iter(samples.reshape(vector_count, -1))
            noise = next(self._buffered_noise[key])
        return np.add(noise, sums, out=noise)

    def _sample_stratum(self, units: NDArray[np.intp], rate: float, step_count: int) -> list[NDArray[np.intp]]:
        indices, bounds = poisson_batches(len(units), rate, step_count, self._sampling_rng)
        sampled_units = units[indices]
        return [sampled_units[start:end] for start, end in pairwise(bounds.tolist())]


class NoiseSource:
    """Opens independent streams under one secret key, which is never stored.

    Args:
        key: A key from `new_key`. The default is a fresh one. A key from a seed gives no guarantee.

    >>> source = NoiseSource()
    >>> first, second = (source.open_stream("counts").sample_uniforms(1).item() for _ in range(2))
    >>> first == second
    False
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._key = new_key() if key is None else key
        self._open_counts: Counter[tuple[Label, ...]] = Counter()

    @implements("MEC-1")
    def open_stream(self, *labels: Label) -> NoiseStream:
        """Open a stream that is independent of every earlier one, even of one with the same `labels`."""
        self._open_counts[labels] += 1
        return self.create_stream(labels, keyed_generator(self._key, *labels, self._open_counts[labels]))

    def create_stream(self, labels: tuple[Label, ...], rng: np.random.Generator) -> NoiseStream:
        """Wrap a generator in a stream. A subclass overrides this to observe the calls."""
        return NoiseStream(labels, rng)

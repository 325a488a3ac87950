"""An exact sampler of Gaussian noise rounded to the nearest integer, fast enough for every step of DP-SGD.

It is a rejection sampler. Boxes of equal area cover the region under the density, and one 64-bit word selects a box
and a position in it. 98% of the boxes lie wholly under the density, so their points need no test. The others are
tested in float64 where that is certain, and in arbitrary precision where it is not.
"""

from dataclasses import dataclass
from decimal import Decimal
from functools import cache

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms.arguments import require_count
from dpxfin.mechanisms.comparisons import Interval, LazyUniform, is_below
from dpxfin.mechanisms.randomness import generate_random_words
from dpxfin.mechanisms.samplers import Integers
from dpxfin.spec import implements

MAX_LOG2_STD = 50
PEAK_HEIGHT = 403  # the density is scaled to PEAK_HEIGHT * exp(-x² / 2), and a box has height 1
BINS_PER_STD = 64
TAIL_START = 4  # in standard deviations
MAX_TAIL_DEPTH = 500  # so that a sample is below 2**9 standard deviations

_BOX_BITS, POSITION_BITS = 16, 48
FRACTION_BITS = 54  # a sample x is held as floor(x * 2**54): a bin of 2**-6, and a position in it
FLOAT_TOLERANCE = 2.0**-30  # far above the error of the float64 density, which is below 2**-40
_CHUNK_SIZE = 1 << 13  # words per table look-up, so that its temporary arrays stay in cache


@dataclass(frozen=True)
class BoxTable:
    """The boxes that cover the density, indexed by the top 16 bits of a word.

    Attributes:
        bins: Box i spans x from bins[i] / 64 to (bins[i] + 1) / 64.
        levels: Box i spans heights from levels[i] to levels[i] + 1. Unused indices lie above the peak.
        interior_count: The boxes before this index lie wholly under the density.
        tail_index: Each box from this index on stands for a sequence of ever lower boxes in the tail.
    """

    bins: NDArray[np.int16]
    levels: NDArray[np.int16]
    interior_count: int
    tail_index: int


@cache
@implements("MEC-12")
def build_box_table() -> BoxTable:
    """Build the table of boxes, which is the same for every standard deviation."""
    tail_bin = TAIL_START * BINS_PER_STD
    bins = np.arange(-tail_bin, tail_bin)
    heights = PEAK_HEIGHT * np.exp(-0.5 * (np.stack([bins, bins + 1]) / BINS_PER_STD) ** 2)
    interior_counts = np.floor(heights.min(axis=0) - FLOAT_TOLERANCE).astype(int)
    box_counts = np.ceil(heights.max(axis=0) + FLOAT_TOLERANCE).astype(int)
    levels = np.concatenate([np.arange(box_count) for box_count in box_counts])
    order = np.argsort(levels >= interior_counts.repeat(box_counts), kind="stable")

    right_tail = tail_bin + np.arange(BINS_PER_STD)
    tail_index = 2**_BOX_BITS - 2 * BINS_PER_STD
    unused = np.zeros(tail_index - len(levels))
    return BoxTable(
        np.concatenate([bins.repeat(box_counts)[order], unused, right_tail, -1 - right_tail]).astype(np.int16),
        np.concatenate([levels[order], unused + PEAK_HEIGHT + 1, np.zeros(2 * BINS_PER_STD)]).astype(np.int16),
        int(interior_counts.sum()),
        tail_index,
    )


@implements("MEC-12")
def sample_rounded_gaussian(log2_std: int, size: int, rng: np.random.Generator) -> Integers:
    """Sample Gaussian noise of standard deviation 2**log2_std, rounded to the nearest integer.

    Adding it to integers is post-processing of the continuous Gaussian mechanism, so it is accounted as that.

    Args:
        log2_std: The base-2 logarithm of the standard deviation before rounding, from 0 to 50.
        size: The number of samples.
        rng: The source of random bits. It must be secret for the noise to protect anything.

    Returns:
        Independent samples, shape [size].

    Raises:
        ValueError: If `log2_std` or `size` is not an integer in its range.

    >>> noise = sample_rounded_gaussian(10, 100_000, np.random.default_rng(0))
    >>> noise.dtype, round(noise.std() / 2**10, 1).item()
    (dtype('int64'), 1.0)
    """
    return _sample_integers(log2_std, size, rng, is_discrete=False)


@implements("DDP-2")
def sample_dyadic_discrete_gaussian(log2_std: int, size: int, rng: np.random.Generator) -> Integers:
    """Sample the distribution of `discrete_gaussian` at a scale of 2**log2_std, many times faster.

    Args:
        log2_std: The base-2 logarithm of the scale, from 6 to 50.
        size: The number of samples.
        rng: The source of random bits.

    Returns:
        Independent samples, shape [size].

    Raises:
        ValueError: If `log2_std` or `size` is not an integer in its range.
    """
    require_count("log2_std", log2_std, minimum=BINS_PER_STD.bit_length() - 1)  # each bin must end at an integer
    return _sample_integers(log2_std, size, rng, is_discrete=True)


def require_log2_std(log2_std: int) -> int:
    """Return `log2_std`, or raise `ValueError` unless it is an integer from 0 to 50."""
    if require_count("log2_std", log2_std, minimum=0) > MAX_LOG2_STD:
        raise ValueError(f"log2_std must be at most {MAX_LOG2_STD}, so that the noise fits in 64 bits, got {log2_std}")
    return log2_std


def _sample_integers(log2_std: int, size: int, rng: np.random.Generator, *, is_discrete: bool) -> Integers:
    shift = FRACTION_BITS - require_log2_std(log2_std)
    samples = _sample_fixed_point(require_count("size", size, minimum=0), rng, shift if is_discrete else 0)
    return _round_shifted(samples, shift)


def _round_shifted(points: Integers, shift: int) -> Integers:
    """Divide `points` by 2**shift in place, and round to the nearest integer."""
    points += 1 << (shift - 1)
    points >>= shift
    return points


def _sample_fixed_point(size: int, rng: np.random.Generator, density_shift: int = 0) -> Integers:
    """Sample floor(x * 2**54) for standard normal x. Surplus proposals replace the rejected ones.

    With a `density_shift`, the density at a point is that at the nearest multiple of 2**density_shift.
    """
    proposals, rejected = _propose_points(size + size // 64 + 32, rng, density_shift)
    vacancies = rejected[: rejected.searchsorted(size)]
    replacements = np.delete(proposals[size:], rejected[len(vacancies) :] - size)[: len(vacancies)]
    if missing_count := len(vacancies) - len(replacements):
        replacements = np.append(replacements, _sample_fixed_point(missing_count, rng, density_shift))
    proposals[vacancies] = replacements
    return proposals[:size]


@implements("MEC-12")
def _propose_points(size: int, rng: np.random.Generator, density_shift: int = 0) -> tuple[Integers, NDArray[np.intp]]:
    """Draw uniform points in the boxes. Return their x in fixed point, and the indices of those above the density."""
    table = build_box_table()
    words = generate_random_words(size, rng)
    (tested,) = (words >= table.interior_count << POSITION_BITS).nonzero()
    boxes = words[tested] >> POSITION_BITS
    for start in range(0, size, _CHUNK_SIZE):  # the bin replaces the box in the top 16 bits
        top_bits = words[start : start + _CHUNK_SIZE].view("<u2")[3::4]
        top_bits[:] = table.bins.take(top_bits, mode="wrap")
    points = words.view("<i8")

    (in_tail,) = (boxes >= table.tail_index).nonzero()
    depths = np.zeros(len(tested), dtype=np.int64)
    depths[in_tail] = _sample_tail_depths(len(in_tail), rng)
    tail = tested[in_tail]
    points[tail] += np.sign(points[tail]) * (depths[in_tail].clip(max=MAX_TAIL_DEPTH) - 1) << FRACTION_BITS
    tested_points = _round_shifted(points[tested], density_shift) << density_shift if density_shift else points[tested]
    accepted = _are_under_density(tested_points, table.levels[boxes], depths, rng, bool(density_shift))
    return points, tested[~accepted | (depths > MAX_TAIL_DEPTH)]


def _sample_tail_depths(size: int, rng: np.random.Generator) -> Integers:
    """Sample k ≥ 1 with probability 2**-k, as the index of the first set bit of a random sequence."""
    words = rng.integers(2**16, size=size)
    depths = np.bitwise_count(words ^ (words - 1)).astype(np.int64)
    if (is_zero := words == 0).any():
        depths[is_zero] = 16 + _sample_tail_depths(int(is_zero.sum()), rng)
    return depths


@implements("MEC-12")
def _are_under_density(
    points: Integers, levels: NDArray[np.int16], depths: Integers, rng: np.random.Generator, is_exact: bool = False
) -> NDArray[np.bool_]:
    """Test whether a uniform height in [level, level + 1) / 2**depth is under the density at each point.

    A point has further bits, which are drawn when they are needed, unless `is_exact`.
    """
    fractions = rng.integers(2**POSITION_BITS, size=len(points))
    heights = levels + fractions * 2.0**-POSITION_BITS
    densities = PEAK_HEIGHT * np.exp(depths * np.log(2) - 0.5 * (points * 2.0**-FRACTION_BITS) ** 2)
    accepted: NDArray[np.bool_] = heights < densities
    for index in np.flatnonzero(np.abs(heights - densities) <= FLOAT_TOLERANCE).tolist():
        height = LazyUniform((int(levels[index]) << POSITION_BITS) + int(fractions[index]), POSITION_BITS)
        point = LazyUniform(int(points[index]), FRACTION_BITS)
        accepted[index] = is_exactly_under_density(point, height, int(depths[index]), rng, is_exact)
    return accepted


def is_exactly_under_density(
    point: LazyUniform, height: LazyUniform, depth: int, rng: np.random.Generator, is_exact: bool = False
) -> bool:
    """Decide whether `height` / 2**`depth` is under the density at `point`. With `is_exact` it has no more bits."""

    def bound_density() -> Interval:
        if not is_exact:
            point.draw_bits(rng)
        first, second = (PEAK_HEIGHT * 2**depth * (-x * x / Decimal(2)).exp() for x in point.get_interval())
        return (first, first) if is_exact else (min(first, second), max(first, second))

    return is_below(height, bound_density, rng)

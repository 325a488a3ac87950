"""The rounded Gaussian sampler in compiled code. It leaves every proposal that float64 cannot decide to exact code."""

import math
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms.randomness import KEY_BYTES, open_word_stream
from dpxfin.mechanisms.rounded_gaussian import (
    FLOAT_TOLERANCE,
    FRACTION_BITS,
    PEAK_HEIGHT,
    POSITION_BITS,
    build_box_table,
    require_log2_std,
)
from dpxfin.mechanisms.word_samplers import decide_proposal
from dpxfin.models.sgd.simd import compile_entry_point
from dpxfin.spec import implements

_HALF_BITS = 32
_MAX_HALVES_PER_PROPOSAL = 6
_MAX_WORD_COUNT = 3 << 12  # at a time, so that the words stay in cache
_LOG_TWO = math.log(2)


@implements("MEC-14")
def sample_compiled_gaussian(log2_std: int, size: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Sample the distribution of `sample_rounded_gaussian`, several times faster.

    Args:
        log2_std: The base-2 logarithm of the standard deviation before rounding, from 0 to 50.
        size: The number of samples.
        rng: The source of random bits.

    Returns:
        Independent samples, shape [size].

    Raises:
        ValueError: If `log2_std` is out of range.
    """
    shift, table = FRACTION_BITS - require_log2_std(log2_std), build_box_table()
    constants = table.bins, table.levels, table.interior_count, table.tail_index, shift, FLOAT_TOLERANCE
    samples, sample_count = np.empty(size, dtype=np.int64), 0
    generate_words = open_word_stream(rng.bytes(KEY_BYTES))
    while sample_count < size:
        word_count = (size - sample_count) * (9 if shift > _HALF_BITS else 17) // 16 + _MAX_HALVES_PER_PROPOSAL
        halves = generate_words(min(word_count, _MAX_WORD_COUNT)).view("<u4")
        sample_count, undecided = _fill_samples(samples, sample_count, halves, *constants)
        if undecided >= 0:
            pairs = halves[undecided : undecided + _MAX_HALVES_PER_PROPOSAL].reshape(-1, 2).tolist()
            words = chain(
                (high << _HALF_BITS | low for high, low in pairs), (int(generate_words(1)[0]) for _ in count())
            )
            if (sample := decide_proposal(words, log2_std, rng)) is not None:
                samples[sample_count] = sample
                sample_count += 1
    return samples


@implements("MEC-14")
@compile_entry_point
def _fill_samples(
    samples: NDArray[np.int64],
    sample_count: int,
    halves: NDArray[np.uint32],
    bins: NDArray[np.int16],
    levels: NDArray[np.int16],
    interior_count: int,
    tail_index: int,
    shift: int,
    tolerance: float,
) -> tuple[int, int]:
    """Append accepted proposals. Return the new count, and where an undecided proposal starts in `halves`, or -1."""
    index, end, rounding = 0, len(halves) - _MAX_HALVES_PER_PROPOSAL, 1 << (shift - 1)
    short_limit = interior_count << 16 if shift > _HALF_BITS else 0  # below it, the low half cannot change the sample
    while sample_count < len(samples) and index <= end:
        run_length = 0
        for offset in range(min(len(samples) - sample_count, end + 1 - index)):
            high = np.int64(halves[np.uintp(index + offset)])
            if high >= short_limit:
                break
            point = (np.int64(bins[np.uintp(high >> 16)]) << POSITION_BITS) + ((high & 0xFFFF) << _HALF_BITS)
            samples[np.uintp(sample_count + offset)] = (point + rounding) >> (shift & 63)
            run_length += 1
        index, sample_count = index + run_length, sample_count + run_length
        if sample_count == len(samples) or index > end:
            break

        start, high = index, np.int64(halves[index])
        box, depth, index = high >> 16, 0, index + 2
        point = (np.int64(bins[box]) << POSITION_BITS) + ((high & 0xFFFF) << _HALF_BITS) + halves[start + 1]
        if box >= interior_count:
            fraction, index = (np.int64(halves[index]) << 16) + (np.int64(halves[index + 1]) >> 16), index + 2
            if box >= tail_index:
                depth_bits, depth, index = np.int64(halves[index + 1]), 1, index + 2
                if depth_bits == 0:
                    return sample_count, start
                while not depth_bits & 1:
                    depth_bits, depth = depth_bits >> 1, depth + 1
                point += (1 if point > 0 else -1) * (depth - 1) << FRACTION_BITS
            density = PEAK_HEIGHT * math.exp(depth * _LOG_TWO - 0.5 * (point * 2.0**-FRACTION_BITS) ** 2)
            distance = levels[box] + fraction * 2.0**-POSITION_BITS - density
            if abs(distance) <= tolerance:
                return sample_count, start
            if distance > 0:
                continue
        samples[sample_count] = (point + rounding) >> shift
        sample_count += 1
    return sample_count, -1

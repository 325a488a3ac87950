"""Exact samplers that read one 64-bit word at a time. They define what the compiled samplers must return.

A compiled sampler decides in float64 where that is certain, and leaves every other proposal to this module. The GPU
gives each of its threads a ChaCha20 stream of its own, so any one of its results can be recomputed here.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from dpxfin.mechanisms.comparisons import LazyUniform
from dpxfin.mechanisms.randomness import keyed_generator
from dpxfin.mechanisms.rounded_gaussian import (
    FRACTION_BITS,
    MAX_TAIL_DEPTH,
    POSITION_BITS,
    build_box_table,
    is_exactly_under_density,
)
from dpxfin.spec import implements

WORD_BITS = 64
NOISE_GROUP_SIZE = 4  # samples from one ChaCha20 stream, whose first block nearly always suffices for them


class Purpose(IntEnum):
    """The first word of a nonce, which separates the uses of one key."""

    NOISE = 0
    BATCH = 1
    UNIFORM = 2


@implements("MEC-14")
def decide_proposal(words: Iterator[int], log2_std: int, rng: np.random.Generator) -> int | None:
    """Make one proposal of the rounded Gaussian sampler, and decide it in arbitrary precision.

    Args:
        words: Uniform 64-bit words: the box and the position, then the height and the tail depth if they are needed.
        log2_std: The base-2 logarithm of the standard deviation, from 0 to 50.
        rng: The source of further bits, for a point that is too close to the density.

    Returns:
        The sample, or None if the proposal is rejected.

    >>> decide_proposal(iter([2**63]), 10, np.random.default_rng(0))
    16
    """
    table, (box, position) = build_box_table(), divmod(next(words), 2**POSITION_BITS)
    point = (int(table.bins[box]) << POSITION_BITS) + position
    if box >= table.interior_count:
        height = (int(table.levels[box]) << POSITION_BITS) + (next(words) >> (WORD_BITS - POSITION_BITS))
        depth = _sample_tail_depth(words) if box >= table.tail_index else 0
        if depth > MAX_TAIL_DEPTH:
            return None
        point += (1 if point > 0 else -1) * max(depth - 1, 0) << FRACTION_BITS
        if not is_exactly_under_density(
            LazyUniform(point, FRACTION_BITS), LazyUniform(height, POSITION_BITS), depth, rng
        ):
            return None
    shift = FRACTION_BITS - log2_std
    return int((point + (1 << (shift - 1))) >> shift)


@implements("MEC-15")
def generate_chacha_words(key: bytes, nonce: tuple[int, int, int]) -> Iterator[int]:
    """Yield the ChaCha20 key stream of RFC 8439 as little-endian 64-bit words, from block 0 on.

    Args:
        key: 32 secret bytes.
        nonce: Three 32-bit words: the purpose, the step and the index of the thread.
    """
    encryptor = Cipher(algorithms.ChaCha20(key, struct.pack("<4I", 0, *nonce)), None).encryptor()
    while True:
        yield from struct.unpack("<8Q", encryptor.update(bytes(64)))


@implements("MEC-15")
def sample_noise_group(key: bytes, step: int, group_index: int, log2_std: int) -> list[int]:
    """Return `NOISE_GROUP_SIZE` consecutive entries of one step's rounded Gaussian noise.

    Args:
        key: 32 secret bytes.
        step: The number of noise vectors that were drawn from `key` before this one.
        group_index: The index of the first entry, divided by `NOISE_GROUP_SIZE`.
        log2_std: The base-2 logarithm of the standard deviation, from 0 to 50.
    """
    words = generate_chacha_words(key, (Purpose.NOISE, step, group_index))
    rng, samples = keyed_generator(key, "further bits", step, group_index), list[int]()
    while len(samples) < NOISE_GROUP_SIZE:
        if (sample := decide_proposal(words, log2_std, rng)) is not None:
            samples.append(sample)
    return samples


@implements("MEC-16")
def sample_bernoulli_mask(words: Iterator[int], rate: float) -> int:
    """Return 64 independent bits, each of which is set with a probability of exactly `rate`.

    Args:
        words: Uniform 64-bit words. Bit i of successive words is the binary expansion of one uniform number.
        rate: The probability, from 0 to 1.

    >>> bin(sample_bernoulli_mask(iter([~0b0011, ~0b0101]), 0.75))
    '0b111'
    """
    selected, undecided = 0, 2**WORD_BITS - 1
    while undecided and rate:
        word, rate = next(words), 2 * rate
        if rate >= 1:
            selected, undecided, rate = selected | undecided & ~word, undecided & word, rate - 1
        else:
            undecided &= ~word
    return selected


def _sample_tail_depth(words: Iterator[int]) -> int:
    """Sample k ≥ 1 with probability 2**-k, as the index of the first set bit."""
    depth = 0
    while not (word := next(words)):
        depth += WORD_BITS
    return depth + (word & -word).bit_length()

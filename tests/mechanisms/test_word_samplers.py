"""Each statistical assertion rejects correct code with probability 1e-6, before its seed is fixed."""

import struct
from itertools import islice, product

import numpy as np
import pytest
from scipy import stats

from dpxfin.mechanisms import rounded_gaussian
from dpxfin.mechanisms.rounded_gaussian import build_box_table
from dpxfin.mechanisms.word_samplers import (
    decide_proposal,
    generate_chacha_words,
    sample_bernoulli_mask,
    sample_noise_group,
)
from dpxfin.spec import verifies

KEY = bytes(range(32))


@verifies("MEC-15")
def test_words_are_key_stream_of_rfc_8439():
    """Section 2.3.2 prints block 1 of this key and nonce."""
    words = islice(generate_chacha_words(KEY, (0x09000000, 0x4A000000, 0)), 8, 10)
    assert struct.pack("<2Q", *words).hex() == "10f1e7e4d13b5915500fdd1fa32071c4"


@verifies("MEC-14")
@pytest.mark.parametrize("log2_std", [0, 50])
def test_decisions_equal_those_of_array_sampler(monkeypatch, log2_std):
    table, rng = build_box_table(), np.random.default_rng(0)
    boxes = [0, table.interior_count - 1, table.tail_index - 1, table.tail_index, table.tail_index + 64]
    boxes += [*range(table.interior_count, table.interior_count + 900, 30)]
    decisions = []
    for box, fraction, depth in product(boxes, [2**40, 2**47], [1, 2]):
        word = box << 48 | int(rng.integers(2**48))
        monkeypatch.setattr(rounded_gaussian, "generate_random_words", lambda *_, w=word: np.array([w], np.uint64))
        monkeypatch.setattr(rounded_gaussian, "_sample_tail_depths", lambda size, _, d=depth: np.full(size, d))
        heights = type("Heights", (), {"integers": lambda high, size, f=fraction: np.full(size, f)})
        points, rejected = rounded_gaussian._propose_points(1, heights)
        expected = None if len(rejected) else rounded_gaussian._round_shifted(points, 54 - log2_std)[0]
        decisions.append(decide_proposal(iter([word, fraction << 16, 5 << (depth - 1)]), log2_std, rng))
        assert decisions[-1] == expected
    assert 0 < decisions.count(None) < len(decisions)


@verifies("MEC-14")
@pytest.mark.parametrize(("depth", "expected"), [(65, 68), (500, 503), (501, None)])
def test_tail_depth_continues_across_words_and_ends_at_500(monkeypatch, depth, expected):
    monkeypatch.setattr("dpxfin.mechanisms.word_samplers.is_exactly_under_density", lambda *_: True)
    words = [build_box_table().tail_index << 48, 0, *[0] * ((depth - 1) // 64), 1 << (depth - 1) % 64]
    assert decide_proposal(iter(words), 0, np.random.default_rng(0)) == expected


@verifies("MEC-15")
def test_noise_groups_are_normal_and_differ_by_key_step_and_index():
    indices = product([KEY, KEY[::-1]], range(20), range(25))
    samples = np.array([sample_noise_group(*arguments, 40) for arguments in indices])
    assert len(np.unique(samples)) == 4000
    assert stats.kstest(samples.ravel() / 2**40, "norm").pvalue > 1e-6
    assert stats.kstest(samples.ravel() / 2**40 / 1.5, "norm").pvalue < 1e-6


@verifies("MEC-16")
def test_mask_selects_exactly_the_uniform_numbers_below_rate():
    """Bit i of the words spells i / 64, so every number of six bits occurs once."""
    words = [sum((lane >> bit & 1) << lane for lane in range(64)) for bit in range(5, -1, -1)]
    for numerator in range(65):
        assert sample_bernoulli_mask(iter([*words, 0]), numerator / 64) == 2**numerator - 1

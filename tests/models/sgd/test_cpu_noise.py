"""Each statistical assertion rejects correct code with probability 1e-6, before its seed is fixed."""

from itertools import islice

import numpy as np
import pytest
from scipy import stats

from dpxfin.mechanisms.rounded_gaussian import build_box_table
from dpxfin.mechanisms.word_samplers import decide_proposal
from dpxfin.models.sgd import cpu_noise
from dpxfin.models.sgd.cpu_noise import sample_compiled_gaussian
from dpxfin.spec import verifies


def script_words(monkeypatch, halves):
    """Make the sampler read `halves` as its first block of words, and random words after that."""
    blocks, rng = [np.array(halves, dtype="<u4").view("<u8")], np.random.default_rng(0)

    def generate_words(size):
        return blocks.pop() if blocks else rng.integers(2**64, size=size, dtype=np.uint64)

    monkeypatch.setattr(cpu_noise, "open_word_stream", lambda key: generate_words)


def split_words(words):
    return [half for word in words for half in divmod(word, 2**32)]


@verifies("MEC-14")
@pytest.mark.parametrize("log2_std", [0, 15, 21, 22, 50])
def test_samples_equal_exact_decisions_on_same_words(monkeypatch, log2_std):
    table, rng, halves, expected = build_box_table(), np.random.default_rng(log2_std), [], []
    edges = [0, table.interior_count - 1, table.interior_count, table.tail_index - 1, table.tail_index, 2**16 - 1]
    ranges = (0, table.interior_count), (table.interior_count, table.tail_index), (table.tail_index, 2**16)
    for box in rng.permutation([*edges, *(box for bounds in ranges for box in rng.integers(*bounds, 150))]).tolist():
        words = [box << 48 | int(rng.integers(2**48)), *rng.integers(2**64, size=2, dtype=np.uint64).tolist()]
        words[1] >>= 8 * (box >= table.tail_index)  # so that points in the tail are often accepted
        unread = iter(words)
        expected.append(decide_proposal(unread, log2_std, rng))
        read_count = 2 * (len(words) - len(list(unread)))
        halves += split_words(words)[: 1 if read_count == 2 and log2_std <= 21 else read_count]
    assert None in expected
    expected = [sample for sample in expected if sample is not None]
    assert max(expected) >= 5 * 2**log2_std and min(expected) <= -5 * 2**log2_std
    script_words(monkeypatch, halves + [0] * (6 + len(halves) % 2))
    assert sample_compiled_gaussian(log2_std, len(expected), rng).tolist() == expected


@verifies("MEC-14")
@pytest.mark.parametrize("height", [0, 2**63])
def test_undecided_proposal_is_left_to_exact_code(monkeypatch, height):
    """The compiled code reads only 32 bits of the tail depth. Only the height of 0 is under the density there."""
    words, decisions = [build_box_table().tail_index << 48, height, 2**40], []

    def record_decision(unread, log2_std, rng):
        decisions.append(list(islice(unread, 3)))
        return None if height else 12345

    script_words(monkeypatch, split_words(words))
    monkeypatch.setattr(cpu_noise, "decide_proposal", record_decision)
    (sample,) = sample_compiled_gaussian(4, 1, np.random.default_rng(0))
    assert decisions == [words]
    assert (sample == 12345) == (height == 0)


@verifies("MEC-14")
@pytest.mark.parametrize(
    ("log2_std", "size", "tolerance"), [(1, 2_000_000, 2**-30), (30, 2_000_000, 2**-30), (1, 9000, 9)]
)
def test_samples_follow_rounded_normal_distribution(monkeypatch, log2_std, size, tolerance):
    monkeypatch.setattr(cpu_noise, "FLOAT_TOLERANCE", float(tolerance))  # 9 leaves nearly every test undecided
    samples, std = sample_compiled_gaussian(log2_std, size, np.random.default_rng(0)), 2**log2_std
    edges = np.concatenate([[-np.inf], np.arange(-6, 6) * std // 2 + 0.5, [np.inf]])

    def compute_p_value(scale):
        return stats.chisquare(np.histogram(samples, edges)[0], size * np.diff(stats.norm.cdf(edges / scale))).pvalue

    assert compute_p_value(std) > 1e-6 > compute_p_value((1 + 12 / size**0.5) * std)


def test_sampler_rejects_std_that_would_overflow():
    with pytest.raises(ValueError, match="log2_std must be at most 50"):
        sample_compiled_gaussian(51, 1, np.random.default_rng(0))

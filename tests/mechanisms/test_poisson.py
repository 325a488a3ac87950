from fractions import Fraction
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dpxfin.mechanisms import poisson, poisson_batches, poisson_sample
from dpxfin.spec import verifies

ERROR_RATE = 1e-6
pytestmark = pytest.mark.filterwarnings("error")


@verifies("MEC-3")
@pytest.mark.parametrize("rate", [0.1, 0.3, 0.9])
def test_two_step_patterns_have_independent_bernoulli_probabilities(rate):
    rows, pairs = 2, 200_000
    sampled_counts = np.bitwise_count(np.arange(16)).astype(int)
    expected = pairs * rate**sampled_counts * (1 - rate) ** (4 - sampled_counts)

    def compute_p_value(true_rate):
        indices, bounds = poisson_batches(rows, true_rate, 2 * pairs, np.random.default_rng(0))
        is_sampled = np.zeros((2 * pairs, rows), dtype=int)
        is_sampled[np.arange(2 * pairs).repeat(np.diff(bounds)), indices] = 1
        return stats.chisquare(np.bincount(is_sampled.reshape(pairs, 4) @ [1, 2, 4, 8], minlength=16), expected).pvalue

    assert compute_p_value(rate) > ERROR_RATE
    assert compute_p_value(1.05 * rate) < ERROR_RATE


@given(st.integers(0, 50), st.floats(0, 1) | st.sampled_from([0.0, 5e-324, 1e-308, 1.0]), st.integers(0, 6))
def test_batches_are_sorted_distinct_rows(count, rate, steps):
    indices, bounds = poisson_batches(count, rate, steps, np.random.default_rng(0))
    assert indices.dtype == bounds.dtype == np.int64
    assert (len(bounds), bounds[0], bounds[-1]) == (steps + 1, 0, len(indices))
    for step in range(steps):
        batch = indices[bounds[step] : bounds[step + 1]].tolist()
        assert batch == sorted(set(batch) & set(range(count)))
    if rate in (0.0, 1.0):
        assert len(indices) == count * steps * rate


def test_empty_batches_are_not_redrawn():
    sizes = np.diff(poisson_batches(100, 0.01, 5000, np.random.default_rng(0))[1])
    assert stats.binomtest(int((sizes == 0).sum()), 5000, 0.99**100).pvalue > ERROR_RATE


@verifies("MEC-3")
def test_large_batch_is_not_truncated(monkeypatch):
    monkeypatch.setattr(poisson, "generate_random_words", lambda size, rng: np.full(size, 2**64 - 2**40, np.uint64))
    assert poisson_sample(500, 0.01, np.random.default_rng(0)).tolist() == list(range(500))


@verifies("MEC-3", "MEC-11")
@pytest.mark.parametrize("rate", [0.3, 0.01])
@pytest.mark.parametrize("skip", [1, 7, 40])
def test_ambiguous_gap_is_decided_by_further_bits_in_exact_proportion(monkeypatch, rate, skip):
    """The first 53 bits of each uniform leave it on either side of (1 - rate) ** skip."""
    numerator, fraction_below = divmod((1 - Fraction(rate)) ** skip * 2**53, 1)
    monkeypatch.setattr(poisson, "generate_random_words", lambda size, rng: np.full(size, numerator << 11, np.uint64))
    gaps = poisson._sample_gaps(600, rate, 1000, np.random.default_rng(0))
    assert set(gaps) <= {skip, skip + 1}
    assert stats.binomtest(int((gaps == skip + 1).sum()), 600, float(fraction_below)).pvalue > ERROR_RATE


@verifies("MEC-3")
def test_gaps_continue_beyond_float_resolution(monkeypatch):
    """A uniform whose first 53 bits are zero skips 53 rows at rate 1/2, and then a geometric number more."""
    monkeypatch.setattr(poisson, "generate_random_words", lambda size, rng: np.zeros(size, np.uint64))
    gaps = poisson._sample_gaps(400, 0.5, 200, np.random.default_rng(0))
    assert gaps.min() == 54
    assert stats.binomtest(int((gaps == 54).sum()), 400, 0.5).pvalue > ERROR_RATE


def test_work_scales_with_batch_size():
    indices = poisson_sample(10**15, 1e-12, np.random.default_rng(0))
    assert 800 < len(indices) < 1200
    assert 0.9e15 < indices[-1] < 1e15


@pytest.mark.parametrize(
    ("count", "rate", "steps"), [(10, 1.5, 1), (10, np.nan, 1), (-1, 0.5, 1), (2**40, 1e-20, 2**40), (10**9, 0.5, 100)]
)
def test_invalid_or_oversized_requests_are_rejected(count, rate, steps):
    with pytest.raises(ValueError):
        poisson_batches(count, rate, steps, np.random.default_rng(0))


@pytest.mark.parametrize(("count", "rate", "expected"), [(1, 1.0, [0]), (0, 0.5, []), (9, 0.0, []), (9, 5e-324, [])])
def test_degenerate_sample_raises_no_floating_point_error(count, rate, expected):
    assert poisson_sample(count, rate, np.random.default_rng(0)).tolist() == expected


def test_expected_size_is_accepted_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(poisson, "_sample_gaps", lambda size, rate, max_skip, rng: np.full(size, max_skip + 1.0))
    assert len(poisson_sample(2**31, 0.5, np.random.default_rng(0))) == 0
    with pytest.raises(ValueError, match="cannot sample 2147483649 rows"):
        poisson_sample(2**31 + 1, 0.5, np.random.default_rng(0))


def test_ordinary_gaps_need_no_exact_comparison(monkeypatch):
    monkeypatch.setattr(poisson, "is_below", lambda *arguments: pytest.fail("float64 should decide every gap"))
    assert 900 < len(poisson_sample(10_000, 0.1, np.random.default_rng(0))) < 1100


@verifies("MEC-3")
@pytest.mark.parametrize(("offset", "expected_exact_count"), [(3, 1), (4, 0)])
def test_quotient_within_float_tolerance_of_integer_is_decided_exactly(monkeypatch, offset, expected_exact_count):
    """At rate 1/2 the quotient is 10 - 2.89 offset / 2**44, and its tolerance is 10 / 2**44."""
    words, compute_exact_skip = np.array([(2**43 + offset) << 11], np.uint64), Mock(wraps=poisson._compute_exact_skip)
    monkeypatch.setattr(poisson, "generate_random_words", lambda size, rng: words)
    monkeypatch.setattr(poisson, "_compute_exact_skip", compute_exact_skip)
    assert poisson._sample_gaps(1, 0.5, 100, np.random.default_rng(0)).tolist() == [10]
    assert compute_exact_skip.call_count == expected_exact_count

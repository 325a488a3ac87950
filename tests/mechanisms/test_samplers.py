"""Each statistical assertion rejects correct code with probability 1e-6, before its seed is fixed."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from dpxfin.mechanisms import discrete_gaussian, discrete_laplace, keyed_generator, new_key, samplers
from dpxfin.spec import verifies

ERROR_RATE = 1e-6
LOG_MASS = {discrete_laplace: lambda x: -np.abs(x), discrete_gaussian: lambda x: -x * x / 2}
each_sampler = pytest.mark.parametrize("sampler", LOG_MASS)


@pytest.fixture
def rng():
    return keyed_generator(new_key(seed=0))


def compute_p_value(samples, sampler, scale):
    """The chi-squared p-value against the mass function as printed, with rare values pooled at the ends."""
    support = np.arange(-2000, 2001)
    expected = np.exp(LOG_MASS[sampler](support / scale))
    expected *= len(samples) / expected.sum()
    edge = support[expected >= 20].max()
    pooled = np.bincount(support.clip(-edge, edge) + edge, weights=expected)
    return stats.chisquare(np.bincount(samples.clip(-edge, edge) + edge, minlength=len(pooled)), pooled).pvalue


@verifies("MEC-5", "MEC-6")
@each_sampler
@pytest.mark.parametrize("scale", [0.3, 0.5, 1, 2, 3.7306, 41.1])
def test_samples_follow_mass_function_and_reject_five_percent_scale_error(sampler, scale, rng):
    samples = sampler(scale, 300_000, rng)
    assert samples.dtype == np.int64
    assert compute_p_value(samples, sampler, scale) > ERROR_RATE
    assert compute_p_value(samples, sampler, 1.05 * scale) < ERROR_RATE


@verifies("MEC-5", "MEC-6")
@each_sampler
def test_single_samples_follow_mass_function(sampler, rng):
    samples = np.concatenate([sampler(1.5, 1, rng) for _ in range(1500)])
    assert compute_p_value(samples, sampler, 1.5) > ERROR_RATE
    assert compute_p_value(samples, sampler, 2.0) < ERROR_RATE


@verifies("MEC-5", "MEC-6")
@pytest.mark.parametrize(("sampler", "distribution"), [(discrete_laplace, "laplace"), (discrete_gaussian, "norm")])
@pytest.mark.parametrize("scale", [2.0**52, 2.0**52 - 0.5])
def test_largest_scales_neither_overflow_nor_lose_low_bits(sampler, distribution, scale, rng):
    samples = sampler(scale, 200_000, rng)
    assert stats.kstest(samples / scale, distribution).pvalue > ERROR_RATE
    assert stats.kstest(samples / scale / 1.05, distribution).pvalue < ERROR_RATE
    assert stats.chisquare(np.bincount(samples[np.abs(samples) > 2**53] % 8)).pvalue > ERROR_RATE


@each_sampler
@pytest.mark.parametrize("scale", [5e-324, 1e-30, 2.0**-63, 1e-3])
def test_tiny_scales_give_zeros(sampler, scale, rng):
    assert sampler(scale, 100, rng).tolist() == [0] * 100


@verifies("MEC-4")
@pytest.mark.parametrize(
    ("sample_bernoulli", "numerator", "exponent"),
    [(samplers._sample_exp_bernoulli, numerator, numerator / 7) for numerator in (1, 4, 7)]
    + [
        (samplers._sample_half_square_bernoulli, numerator, (numerator / 7) ** 2 / 2)
        for numerator in (3, 7, 13, 14, 18)
    ],
)
def test_bernoulli_samples_have_exponential_probability(sample_bernoulli, numerator, exponent, rng):
    success_count = int(sample_bernoulli(np.full(200_000, numerator), 7, rng).sum())
    assert stats.binomtest(success_count, 200_000, np.exp(-exponent)).pvalue > ERROR_RATE
    assert stats.binomtest(success_count, 200_000, np.exp(-1.1 * exponent)).pvalue < ERROR_RATE


@each_sampler
def test_sampler_draws_only_uniform_integers(sampler, rng):
    assert sampler(3.3, 1000, SimpleNamespace(integers=rng.integers)).any()


def test_overflowing_run_length_raises(monkeypatch, rng):
    monkeypatch.setattr(samplers, "MAX_RUN_LENGTH", 3)
    with pytest.raises(RuntimeError, match="generator"):
        discrete_laplace(1.0, 1000, rng)


@each_sampler
def test_sampler_accepts_zero_size_and_rejects_invalid_arguments(sampler, rng):
    assert sampler(1.0, 0, rng).shape == (0,)
    for scale, size in [(0.0, 1), (np.nan, 1), (2.0**52 + 1, 1), (1.0, -1), (1.0, 2.5)]:
        with pytest.raises(ValueError):
            sampler(scale, size, rng)


@verifies("MEC-5", "MEC-6")
@each_sampler
def test_distribution_matches_opendp(sampler, rng):
    """OpenDP takes no seed, so this test has a real error rate, of 1e-9."""
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib")
    domain = dp.vector_domain(dp.atom_domain(T="i32"))
    if sampler is discrete_laplace:
        peer = dp.m.make_laplace(domain, dp.l1_distance(T="i32"), 2.5)
    else:
        peer = dp.m.make_gaussian(domain, dp.l2_distance(T="i32"), 2.5)
    peer_samples = np.array(peer(np.zeros(40_000, dtype=np.int32)))

    def compare_with_peer(scale):
        table = [np.bincount(samples.clip(-6, 6) + 6) for samples in (peer_samples, sampler(scale, 200_000, rng))]
        return stats.chi2_contingency(table).pvalue

    assert compare_with_peer(2.5) > 1e-9
    assert compare_with_peer(2.5 * 1.1) < 1e-9


@verifies("MEC-5")
def test_run_lengths_count_successes_before_each_failure(monkeypatch, rng):
    chunks = iter([[True, True, False, False], [True] * 1023 + [False], [True] * 1024 + [False]])
    monkeypatch.setattr(samplers, "_sample_inverse_e_bernoulli", lambda size, rng: np.array(next(chunks)))
    assert samplers._sample_run_lengths(3, rng).tolist() == [2, 0, 1023]
    assert samplers._sample_run_lengths(0, rng).tolist() == []
    with pytest.raises(RuntimeError, match=r"^the generator is broken"):
        samplers._sample_run_lengths(1, rng)

"""Each statistical assertion rejects correct code with probability 1e-6, before its seed is fixed."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from dpxfin.mechanisms.word_samplers import sample_noise_group
from dpxfin.models.sgd.gpu import sampler as sampler_module
from dpxfin.models.sgd.gpu.sampler import MAX_STEP_COUNT, GpuSampler
from dpxfin.spec import verifies

KEY = bytes(range(1, 33))


@verifies("MEC-14", "MEC-15")
@pytest.mark.parametrize("log2_std", [0, 50])
def test_noise_equals_exact_sampler_up_to_far_tail(runtime, log2_std):
    groups = GpuSampler(runtime, KEY).sample_noise(log2_std, 1 << 22).reshape(-1, 4)
    assert groups.min() < -4.8 * 2**log2_std and groups.max() > 4.8 * 2**log2_std
    for index in [*range(300), *np.argsort(np.abs(groups).max(axis=1))[-100:].tolist()]:
        assert groups[index].tolist() == sample_noise_group(KEY, 0, index, log2_std)


@verifies("MEC-15")
@pytest.mark.parametrize("size", [1, 6, 400])
def test_host_replaces_undecided_groups_by_same_samples(runtime, monkeypatch, size):
    expected = GpuSampler(runtime, KEY).draw_noise(20, size, 2000 // size).cpu().numpy()
    monkeypatch.setattr(sampler_module, "sample_noise_group", spy := Mock(wraps=sample_noise_group))
    sampler = GpuSampler(runtime, KEY, tolerance=np.inf)
    assert_array_equal(sampler.sample_noise(20, size), expected[0])
    assert_array_equal(sampler.draw_noise(20, size, len(expected) - 1).cpu().numpy(), expected[1:])
    assert spy.call_count > 10


@verifies("MEC-15")
def test_noise_is_normal_and_fresh_for_each_step_and_key(runtime):
    samplers = GpuSampler(runtime, KEY), GpuSampler(runtime, KEY[::-1])
    noise = np.concatenate([sampler.draw_noise(50, 9999, 5).cpu().numpy().ravel() for sampler in samplers * 2])
    assert len(np.unique(noise)) == len(noise)
    assert stats.kstest(noise / 2**50, "norm").pvalue > 1e-6 > stats.kstest(noise / 2**50 / 1.05, "norm").pvalue


@verifies("MEC-16")
def test_units_are_sampled_independently_at_rate_of_their_stratum(runtime, monkeypatch):
    monkeypatch.setattr(sampler_module, "_CHUNK_ENTRY_COUNT", 50_000)
    rates, step_count = np.repeat([0.3, 0.004, 0.0, 1.0], [64, 129, 70, 3]), 4000
    strata = [(np.flatnonzero(rates == rate), rate) for rate in (0.5, 0.3, 0.004, 0.0, 0.6, 1.0)]
    is_sampled = np.zeros((step_count, len(rates)))
    for step, batch in enumerate(GpuSampler(runtime, KEY).sample_batches(strata, step_count)):
        np.add.at(is_sampled[step], batch, 1)
    assert not is_sampled[:, rates == 0].any() and (is_sampled[:, rates == 1] == 1).all()
    for rate in (0.3, 0.004):
        counts = is_sampled[:, rates == rate].sum(axis=0)
        lower, upper = stats.binom.interval(1 - 1e-6 / len(counts), step_count, rate)
        assert lower <= counts.min() and counts.max() <= upper
        total, trial_count = int(counts.sum()), step_count * len(counts)
        assert stats.binomtest(total, trial_count, rate).pvalue > 1e-6
        assert stats.binomtest(total, trial_count, 1.25 * rate).pvalue < 1e-6
    assert is_sampled[:, :64].sum(axis=1).var() == pytest.approx(64 * 0.21, rel=0.12)  # over five standard errors
    assert len(np.unique(is_sampled, axis=0)) == step_count


def test_no_stratum_gives_empty_batches(runtime):
    assert [len(batch) for batch in GpuSampler(runtime, KEY).sample_batches([], 2)] == [0, 0]


@verifies("MEC-15")
def test_uniforms_continue_across_calls(runtime):
    expected, sampler = GpuSampler(runtime, KEY).sample_uniforms(20_000), GpuSampler(runtime, KEY)
    assert_array_equal(np.concatenate([sampler.sample_uniforms(size) for size in (7, 0, 19_993)]), expected)
    assert stats.kstest(expected, "uniform").pvalue > 1e-6 > stats.kstest(0.95 * expected, "uniform").pvalue


@verifies("MEC-15")
def test_sampler_refuses_to_wrap_its_nonce(runtime):
    sampler = GpuSampler(runtime, KEY)
    sampler.draw_noise(0, 0, MAX_STEP_COUNT)
    with pytest.raises(ValueError, match=r"at most 2\*\*32 steps"):
        sampler.sample_noise(0, 1)

"""Each statistical assertion rejects correct code with probability 1e-6, before its seed is fixed."""

from unittest.mock import ANY, Mock, call

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from dpxfin.mechanisms import NoiseGrid, NoiseSource, NoiseStream, keyed_generator, new_key, noise_source
from dpxfin.spec import verifies

ERROR_RATE = 1e-6
GRID = NoiseGrid(step=1.0, clip_bound=1.0, sensitivity=1.0, log2_std=40)
ADD_NOISE = {
    "grid": lambda stream, values: stream.add_grid_noise(values, GRID),
    "counts": lambda stream, values: stream.add_count_noise(values, noise_std=2.0**40, histogram_count=1),
    "gaussian": lambda stream, values: stream.add_gaussian_noise(values * 1.0, noise_std=2.0**40, sensitivity=2.0**40),
}
each_method = pytest.mark.parametrize("add_noise", ADD_NOISE.values(), ids=ADD_NOISE)


def open_stream(*labels):
    return NoiseSource(new_key(0)).open_stream(*labels)


@verifies("MEC-13")
@each_method
@pytest.mark.parametrize(("size", "call_count"), [(200, 100), (70_000, 2)])
def test_every_call_adds_fresh_noise_of_requested_std(add_noise, size, call_count):
    stream, values = open_stream(), np.arange(size) * 2**36
    noise = np.concatenate([add_noise(stream, values) - values for _ in range(call_count)])
    assert_array_equal(values, np.arange(size) * 2**36)
    assert len(np.unique(noise)) >= len(noise) - 1
    assert stats.kstest(noise / 2**40, "norm").pvalue > ERROR_RATE > stats.kstest(noise / 2**40 / 1.2, "norm").pvalue


def test_buffered_noise_follows_each_grid():
    stream, zeros = open_stream(), np.zeros(1000, dtype=np.int64)
    for log2_std in (5, 20, 5):
        assert stream.add_grid_noise(zeros, NoiseGrid(1, 1, 1, log2_std)).std() == pytest.approx(2**log2_std, rel=0.12)


@verifies("MEC-1")
@each_method
def test_streams_repeat_only_under_same_key_labels_and_order(add_noise):
    def sample_noise(stream):
        return tuple(add_noise(stream, np.zeros(4, dtype=np.int64)))

    source = NoiseSource(new_key(0))
    streams = [source.open_stream(label) for label in "aaab"] + [NoiseSource().open_stream("a") for _ in range(2)]
    samples = [sample_noise(stream) for stream in streams]
    assert len(set(samples)) == len(samples)
    assert (samples[0], samples[3]) == (sample_noise(open_stream("a")), sample_noise(open_stream("b")))
    assert streams[3].labels == ("b",)


@verifies("TRN-7")
@pytest.mark.parametrize(("unit_count", "step_count"), [(1000, 2500), (400_000, 7)])
def test_each_stratum_is_sampled_at_its_rate(unit_count, step_count):
    strata = [(np.arange(0, unit_count, 2), 0.02), (np.arange(1, unit_count, 2), 0.4)]
    batches = list(open_stream().sample_batches(strata, step_count))
    assert len({batch.tobytes() for batch in batches}) == len(batches) == step_count
    for (units, rate), count in zip(strata, np.bincount(np.concatenate(batches) % 2), strict=True):
        assert stats.binomtest(count, len(units) * step_count, rate).pvalue > ERROR_RATE


def test_no_strata_give_empty_index_batches():
    assert [(len(batch), batch.dtype) for batch in open_stream().sample_batches([], 2)] == [(0, np.intp)] * 2


def test_uniforms_are_uniform():
    assert stats.kstest(open_stream().sample_uniforms(5000), "uniform").pvalue > ERROR_RATE


@verifies("MEC-9")
def test_gaussian_noise_rejects_sensitivity_below_grid_resolution():
    assert open_stream().add_gaussian_noise(np.zeros(16), noise_std=2.0**27, sensitivity=2.0).shape == (16,)
    with pytest.raises(ValueError, match=r"= 6.71089e\+07 is too large for 17 values: the limit is 6.51052e\+07"):
        open_stream().add_gaussian_noise(np.zeros(17), noise_std=2.0**27, sensitivity=2.0)


@verifies("MEC-1")
def test_stream_key_ends_in_number_of_times_opened():
    source = NoiseSource(new_key(0))
    for open_count in (1, 2):
        expected = NoiseStream(("a",), keyed_generator(new_key(0), "a", open_count))
        assert source.open_stream("a").sample_uniforms(3).tolist() == expected.sample_uniforms(3).tolist()


def test_grid_noise_is_fresh_after_buffer_is_exhausted():
    stream = open_stream()
    assert len({stream.add_grid_noise(np.zeros(2, dtype=np.int64), GRID).tobytes() for _ in range(200)}) == 200


@pytest.mark.parametrize(("size", "vector_counts"), [(1, [4, 64, 64]), (20_000, [3, 3]), (70_000, [1])])
def test_grid_noise_is_sampled_in_bounded_chunks(monkeypatch, size, vector_counts):
    """One call of the sampler for each step would dominate a small model's time, and a larger chunk its memory."""
    sampler = Mock(side_effect=lambda log2_std, size, rng: np.zeros(size, dtype=np.int64))
    monkeypatch.setattr(noise_source, "sample_rounded_gaussian", sampler)
    stream = open_stream()
    for _ in range(sum(vector_counts)):
        stream.add_grid_noise(np.zeros(size, dtype=np.int64), GRID)
    assert [call.args for call in sampler.call_args_list] == [(40, count * size, ANY) for count in vector_counts]


@pytest.mark.parametrize(("unit_count", "step_counts"), [(62, [2048, 1]), (2**18, [1, 1])])
def test_batches_are_sampled_in_bounded_chunks(monkeypatch, unit_count, step_counts):
    sampler = Mock(wraps=noise_source.poisson_batches)
    monkeypatch.setattr(noise_source, "poisson_batches", sampler)
    assert len(list(open_stream().sample_batches([(np.arange(unit_count), 0.5)], sum(step_counts)))) == sum(step_counts)
    assert [sampler_call.args[2] for sampler_call in sampler.call_args_list] == step_counts


def test_one_expected_unit_is_sampled():
    assert [batch.tolist() for batch in open_stream().sample_batches([(np.array([7]), 1.0)], 2)] == [[7], [7]]


@verifies("MEC-8")
def test_laplace_noise_has_requested_scale_and_comes_from_stream():
    values = np.arange(5000.0)
    first, second = (open_stream().add_laplace_noise(values, epsilon=0.5, sensitivity=3.0) - values for _ in range(2))
    assert_array_equal(first, second)
    assert stats.kstest(first / 6, "laplace").pvalue > ERROR_RATE > stats.kstest(first / 9, "laplace").pvalue


@verifies("MEC-14")
def test_grid_noise_comes_from_selected_gaussian_sampler():
    stream = open_stream()
    stream.use_gaussian_sampler(lambda log2_std, size, rng: np.full(size, log2_std))
    assert stream.add_grid_noise(np.array([1, 2]), GRID).tolist() == [41, 42]


@verifies("MEC-15")
def test_device_sampler_gets_fresh_key_and_replaces_all_randomness_of_a_step():
    stream, strata = open_stream(), [(np.arange(3), 0.5)]
    first, sampler = (stream.use_device_sampler(lambda key: Mock(key=key)) for _ in range(2))
    assert len(sampler.key) == 32 and sampler.key != first.key
    sampler.sample_noise.return_value, sampler.sample_batches.return_value = np.array([10, 20]), ["batch"]
    assert stream.add_grid_noise(np.array([1, 2]), GRID).tolist() == [11, 22]
    assert list(stream.sample_batches(strata, 7)) == ["batch"]
    assert stream.sample_uniforms(5) is sampler.sample_uniforms.return_value
    assert sampler.method_calls == [call.sample_noise(40, 2), call.sample_batches(strata, 7), call.sample_uniforms(5)]

"""Each statistical assertion rejects correct code with probability 1e-6, before its seed is fixed."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import stats

from dpxfin.mechanisms import discrete_gaussian, gaussian_mechanism, laplace_mechanism, noisy_counts, samplers
from dpxfin.spec import verifies

ERROR_RATE = 1e-6
pytestmark = pytest.mark.filterwarnings("error")


def release_laplace(values, scale, rng=None):
    return laplace_mechanism(values, sensitivity=scale / 2, epsilon=0.5, rng=rng)


def release_gaussian(values, scale, rng=None):
    return gaussian_mechanism(values, noise_std=scale, rng=rng)


each_release = pytest.mark.parametrize("release", [release_laplace, release_gaussian])


def run_with_fixed_noise(noise, call):
    """Run `call` with every draw fixed at `noise` grid steps. Return its result and the scale that it asked for."""
    scales = []

    def sample_constant(scale, size, rng):
        scales.append(scale)
        return np.full(size, noise)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samplers, "discrete_laplace", sample_constant)
        patch.setattr(samplers, "discrete_gaussian", sample_constant)
        return call(), scales[0]


@verifies("MEC-8", "MEC-9")
@pytest.mark.parametrize(("release", "distribution"), [(release_laplace, "laplace"), (release_gaussian, "norm")])
@pytest.mark.parametrize("scale", [1e-280, 0.3, 1e280])
def test_noise_follows_distribution_at_any_scale(release, distribution, scale):
    values = scale * np.linspace(-1e6, 1e6, 200_000)
    noise = (release(values, scale, np.random.default_rng(0)) - values) / scale
    assert stats.kstest(noise, distribution).pvalue > ERROR_RATE
    assert stats.kstest(noise / 1.05, distribution).pvalue < ERROR_RATE


@verifies("MEC-7")
@each_release
@given(
    value=st.floats(allow_nan=False, allow_infinity=False) | st.floats(-1e4, 1e4),
    scale=st.floats(1e-280, 1e280) | st.floats(0.1, 10),
    noise=st.integers(-(2**53) + 1, 2**53 - 1),
)
def test_output_is_rounded_exact_sum_on_grid(release, value, scale, noise):
    grid = Fraction(float(run_with_fixed_noise(1, lambda: release(0.0, scale))[0]))
    released, scale_in_steps = run_with_fixed_noise(noise, lambda: release(value, scale))
    assert 2**41 <= Fraction(scale) / grid < 2**42
    assert scale_in_steps * samplers.MAX_RUN_LENGTH <= 2**53
    assert released == float(grid * (round(Fraction(value) / grid) + noise))


@verifies("MEC-7")
@each_release
def test_outputs_lie_on_grid_unlike_float_noise(release):
    def is_off_grid(outputs):
        return np.mod(outputs, 2.0**-41).any()

    rng = np.random.default_rng(0)
    assert not any(is_off_grid(release(np.full(1000, value), 1.0, rng)) for value in (0.0, 0.1, 1.0))
    assert is_off_grid(rng.laplace(size=1000))


@verifies("MEC-8")
@given(st.floats(1e-100, 1e100), st.floats(1e-6, 1e30), st.integers(1, 1000))
def test_laplace_scale_covers_rounding_of_every_entry(sensitivity, epsilon, size):
    grid, scale_in_steps = run_with_fixed_noise(
        1, lambda: laplace_mechanism(np.zeros(size), sensitivity=sensitivity, epsilon=epsilon)
    )
    worst_shift = Fraction(sensitivity) / Fraction(grid[0]) + size
    assert worst_shift / scale_in_steps <= epsilon < worst_shift / (scale_in_steps - 1)


@verifies("MEC-9")
@given(st.floats(1e-100, 1e100), st.sampled_from([1, 30, 10**4]), st.floats(1.0, 1e9))
def test_gaussian_scale_covers_rounding_and_smoothing(noise_std, root_of_size, multiple):
    grid, scale_in_steps = run_with_fixed_noise(1, lambda: release_gaussian(0.0, noise_std))
    mu = Fraction(multiple) * root_of_size / 2**28
    worst_shift = mu * Fraction(noise_std) / Fraction(float(grid)) + root_of_size
    assert worst_shift**2 / (scale_in_steps**2 - 2**20) <= mu**2
    assert scale_in_steps * grid < 1.00013 * noise_std


@verifies("MEC-9")
def test_discrete_gaussian_equals_smoothly_rounded_continuous_gaussian():
    """The proof's smoothing step, at a radius small enough for its error to be seen."""
    radius, scale = 0.5, 1.5
    noise, support = np.linspace(-15, 15, 6001)[:, None], np.arange(-20, 21)
    kernel = stats.norm.pdf(support - noise, scale=radius)
    density = stats.norm.pdf(noise, scale=math.sqrt(scale**2 - radius**2))
    smoothed = (density * kernel / kernel.sum(axis=1, keepdims=True)).sum(axis=0) / density.sum()
    discrete = stats.norm.pdf(support, scale=scale)
    gap = np.abs(smoothed / (discrete / discrete.sum()) - 1)[np.abs(support) <= 8].max()
    assert 0 < gap < 3 * math.exp(-2 * math.pi**2 * radius**2)


@each_release
@pytest.mark.parametrize("values", [3, 2.5, [], [1, 2], np.ones((2, 0)), np.ones((2, 3), dtype=np.float32).T])
def test_release_keeps_shape_and_input(release, values):
    before = np.array(values)
    released = release(values, 1e-6)
    assert (released.shape, released.dtype) == (before.shape, np.float64)
    assert np.allclose(released, before, atol=1e-3)
    assert_array_equal(values, before)


@each_release
def test_default_noise_is_fresh_and_seeded_noise_repeats(release):
    assert (release([0.0, 0.0], 1.0) != release([0.0, 0.0], 1.0)).any()
    assert release(0.0, 1.0, np.random.default_rng(1)) == release(0.0, 1.0, np.random.default_rng(1))


@each_release
@pytest.mark.parametrize(
    ("values", "scale", "cause"),
    [
        ([np.nan], 1.0, "finite"),
        ([np.inf], 1.0, "finite"),
        ([2**53 + 1], 1.0, "exact"),
        ([10**30], 1.0, "exact"),
        (["a"], 1.0, "real number"),
        ([1.0], 0.0, "above 0"),
        ([1.0], np.nan, "above 0"),
        ([1.0], 1e-300, "change the units"),
        ([1.0], 1e300, "change the units"),
    ],
)
def test_invalid_input_is_rejected_with_cause(release, values, scale, cause):
    with pytest.raises(ValueError, match=cause):
        release(values, scale)


@pytest.mark.parametrize("epsilon", [0.0, -1.0, np.nan, np.inf, 1e-12])
def test_unusable_epsilon_is_rejected(epsilon):
    with pytest.raises(ValueError, match="epsilon"):
        laplace_mechanism([1.0], sensitivity=1.0, epsilon=epsilon)


@verifies("MEC-10")
@pytest.mark.parametrize("noise_std", [0.5, math.pi, 4999.9])
def test_counts_get_discrete_gaussian_of_exact_scale(noise_std):
    counts = np.array([[0, 1, 2**53 - 1]] * 50)
    released = noisy_counts(counts, noise_std=noise_std, rng=np.random.default_rng(0))
    assert released.dtype == np.int64
    assert_array_equal((released - counts).ravel(), discrete_gaussian(noise_std, 150, np.random.default_rng(0)))


@verifies("MEC-10")
@pytest.mark.parametrize(("scale", "order"), [(0.5, 1.5), (0.5, 4.0), (2.0, 2.3)])
def test_discrete_gaussian_meets_renyi_bound(scale, order):
    with mpmath.workdps(50):
        scale, order = mpmath.mpf(scale), mpmath.mpf(order)
        mass = [mpmath.exp(-(y**2) / (2 * scale**2)) for y in range(-60, 61)]
        moment = sum(mass[i - 1] ** order * mass[i] ** (1 - order) for i in range(1, len(mass))) / sum(mass)
        assert 0.9 < mpmath.log(moment) / (order - 1) / (order / (2 * scale**2)) <= 1 + mpmath.mpf(10) ** -40


@pytest.mark.parametrize("counts", [[0.5], [np.nan], [2.0**60]])
def test_counts_must_be_integers(counts):
    with pytest.raises(ValueError, match="counts"):
        noisy_counts(counts, noise_std=1.0)


@verifies("MEC-9")
def test_gaussian_scale_matches_worked_example():
    assert run_with_fixed_noise(1, lambda: release_gaussian(0.0, 1.0)) == (2.0**-41, 2**41 + 2**28 + 2**10)


@verifies("MEC-7")
@pytest.mark.parametrize(("value", "expected"), [(5e-324, 0.0), ((2**52 - 0.5) * 2.0**10, 2.0**62)])
def test_rounding_to_grid_raises_no_floating_point_error(value, expected):
    with np.errstate(all="raise"):
        assert run_with_fixed_noise(0, lambda: release_gaussian(value, 2.0**51))[0] == expected


def test_default_count_noise_is_fresh():
    assert (noisy_counts([0] * 4, noise_std=1e9) != noisy_counts([0] * 4, noise_std=1e9)).any()


def test_integer_that_float64_would_round_is_rejected():
    for values in (np.array([2**53 + 1]), np.array([2**53 + 1], dtype=np.uint64)):
        with pytest.raises(ValueError, match=r"^values must be exact"):
            release_gaussian(values, 1.0)

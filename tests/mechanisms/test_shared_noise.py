"""Noise shares. Each statistical test has a fixed seed, and would reject a correct sampler at a rate below 1e-6."""

import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from dpxfin.mechanisms import NoiseSource, choose_noise_grid, new_key, rounded_gaussian
from dpxfin.mechanisms.rounded_gaussian import sample_dyadic_discrete_gaussian
from dpxfin.mechanisms.shared_noise import (
    FIXED_POINT_STEP,
    MIN_LOG2_SCALE,
    add_grid_noise_share,
    add_noise_share,
    compute_share_std,
    to_fixed_point,
)
from dpxfin.spec import verifies


def open_stream():
    return NoiseSource(new_key(0)).open_stream("test")


@verifies("DDP-2")
def test_samples_follow_the_discrete_gaussian():
    samples = sample_dyadic_discrete_gaussian(6, 1_000_000, np.random.default_rng(0))
    support = np.arange(-1000, 1001)
    weights = np.exp(-0.5 * (support / 64) ** 2)
    expected = np.bincount(support.clip(-260, 260) + 260, weights) / weights.sum() * len(samples)
    assert stats.chisquare(np.bincount(samples.clip(-260, 260) + 260), expected).pvalue > 1e-6


@verifies("DDP-2")
def test_density_is_evaluated_at_the_returned_integer(monkeypatch):
    tested, are_under_density = [], rounded_gaussian._are_under_density

    def record_points(points, levels, depths, rng, is_exact):
        tested.append((points, is_exact))
        return are_under_density(points, levels, depths, rng, is_exact)

    monkeypatch.setattr(rounded_gaussian, "_are_under_density", record_points)
    points, _ = rounded_gaussian._propose_points(5000, np.random.default_rng(0), 40)
    [(tested_points, is_exact)] = tested
    assert is_exact and len(tested_points) > 50
    assert np.isin(tested_points, (points + 2**39) // 2**40 * 2**40).all()


@verifies("DDP-2")
def test_exact_comparison_agrees_with_the_fast_one(monkeypatch):
    rng = np.random.default_rng(0)
    points = rng.integers(-256, 256, size=200) << 48
    levels = (403 * np.exp(-0.5 * (points * 2.0**-54) ** 2)).astype(np.int16)
    arguments = points, levels, np.zeros(200, dtype=np.int64)
    expected = rounded_gaussian._are_under_density(*arguments, np.random.default_rng(1), True)
    monkeypatch.setattr(rounded_gaussian, "FLOAT_TOLERANCE", 2.0)
    assert_array_equal(rounded_gaussian._are_under_density(*arguments, np.random.default_rng(1), True), expected)


def test_scale_below_the_bin_count_is_rejected():
    with pytest.raises(ValueError, match="log2_std"):
        sample_dyadic_discrete_gaussian(5, 1, np.random.default_rng(0))


@verifies("DDP-1")
@pytest.mark.parametrize("scale", [0.5, 1, 1.5])
def test_convolution_is_within_the_stated_factor_of_the_gaussian_density(scale):
    """Step 1 of the proof, at scales that are small enough for the factor to be visible."""
    with mpmath.workdps(60):
        normalizer = mpmath.fsum(mpmath.npdf(y, 0, scale) for y in range(-60, 61))
        eta = 3 * mpmath.exp(-(mpmath.pi**2) * scale**2)
        for z in range(8):
            terms = (mpmath.npdf(y, 0, scale) * mpmath.npdf(z - y, 0, scale) for y in range(-60, 61))
            ratio = mpmath.fsum(terms) / normalizer**2 / mpmath.npdf(z, 0, scale * mpmath.sqrt(2))
            assert (1 - eta) ** 3 < ratio < (1 + eta) ** 3


@verifies("DDP-1")
@pytest.mark.parametrize("min_honest_banks", [1, 2, 25, 1000])
def test_margin_covers_the_smoothing_at_the_smallest_scale(min_honest_banks):
    total_scale = 2**MIN_LOG2_SCALE * math.sqrt(min_honest_banks)
    noise_std = 2**MIN_LOG2_SCALE / compute_share_std(1.0, min_honest_banks)
    assert noise_std <= math.sqrt(total_scale**2 - 32**2) <= 1.001 * noise_std


@verifies("DDP-1")
def test_shares_of_the_honest_banks_add_up_to_the_planned_noise():
    stream, values = open_stream(), np.full(20_000, 3.0)
    total = sum(add_noise_share(stream, values, noise_std=8.0, sensitivity=1, min_honest_banks=4) for _ in range(4))
    assert stats.kstest(total, stats.norm(12, 8).cdf).pvalue > 1e-6
    assert_array_equal(total % FIXED_POINT_STEP, 0)


@verifies("DDP-1")
@pytest.mark.parametrize(("max_sensitivity", "expected_std"), [(2**14, 2**14), (2**7, 2**10)])
def test_gradient_share_has_the_scale_of_the_grid_or_the_minimum(max_sensitivity, expected_std):
    grid = choose_noise_grid(
        clip_norm=1, noise_multiplier=1, dimension=4, relative_error=0, max_sensitivity=max_sensitivity
    )
    share = to_fixed_point(add_grid_noise_share(open_stream(), np.full(20_000, 5000), grid))
    assert stats.kstest(share, stats.norm(5000, expected_std).cdf).pvalue > 1e-6


def test_value_off_the_grid_is_rejected():
    with pytest.raises(ValueError, match="multiples of"):
        add_noise_share(open_stream(), np.array([0.1]), noise_std=1.0, sensitivity=1, min_honest_banks=2)

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.mechanisms.sums import GaussianSum, IntegerRows, LaplaceSum, choose_laplace_scale
from dpxfin.spec import verifies

ANY_FLOATS = st.floats() | st.floats(-10, 10)
CLIP_NORMS = st.sampled_from([1e-100, 0.3, 1.0, 1e100]) | st.floats(1e-3, 1e3)


def compute_squared_norm(integers):
    return sum(value * value for value in integers.tolist())


@verifies("QRY-1")
@given(arrays(np.float64, (1, 5), elements=ANY_FLOATS), CLIP_NORMS)
def test_laplace_contribution_is_within_sensitivity_in_exact_arithmetic(vector, clip_norm):
    mechanism = LaplaceSum(dimension=5, clip_norm=clip_norm, epsilon=1.0)
    assert int(np.abs(mechanism.sum_vectors(vector)).sum()) * Fraction(mechanism.step) <= Fraction(clip_norm)


@verifies("QRY-1")
@given(st.floats(1, 2**32), st.floats(1e-6, 1e3))
def test_laplace_scale_is_rounded_up(sensitivity, epsilon):
    assert Fraction(choose_laplace_scale(sensitivity, epsilon)) * Fraction(epsilon) >= Fraction(sensitivity)


@verifies("QRY-2")
@given(arrays(np.float64, (1, 5), elements=ANY_FLOATS), CLIP_NORMS, st.floats(1e-3, 1e8))
def test_gaussian_contribution_is_within_sensitivity_in_exact_arithmetic(vector, clip_norm, noise):
    mechanism = GaussianSum(dimension=5, clip_norm=clip_norm, noise_multiplier=noise)
    assert compute_squared_norm(mechanism.sum_vectors(vector)) <= Fraction(mechanism.grid.sensitivity) ** 2
    assert mechanism.noise_std / mechanism.sensitivity == pytest.approx(noise)


@verifies("QRY-2")
def test_gaussian_sensitivity_covers_rounding_that_clip_norm_alone_does_not():
    mechanism = GaussianSum(dimension=50, clip_norm=1.0, noise_multiplier=1.0)
    vectors = np.random.default_rng(0).normal(size=(200, 1, 50)).astype(np.float32)
    max_squared_norm = max(compute_squared_norm(mechanism.sum_vectors(vector)) for vector in vectors)
    assert Fraction(mechanism.grid.clip_bound) ** 2 < max_squared_norm <= Fraction(mechanism.grid.sensitivity) ** 2


@verifies("QRY-1", "QRY-2")
@pytest.mark.parametrize("dimension", [1, 7, 20_001])
@pytest.mark.parametrize("order", ["C", "F"])
def test_sum_is_exactly_the_sum_of_single_contributions(dimension, order):
    vectors = np.asarray(np.random.default_rng(0).normal(size=(37, dimension)), order=order)
    for mechanism in (
        GaussianSum(dimension=dimension, clip_norm=0.7, noise_multiplier=1.0),
        LaplaceSum(dimension=dimension, clip_norm=0.7, epsilon=1.0),
    ):
        assert_array_equal(mechanism.sum_vectors(vectors), sum(mechanism.sum_vectors(row[None]) for row in vectors))


@verifies("QRY-3")
@given(
    arrays(np.float64, (1, 3), elements=ANY_FLOATS), arrays(np.float64, (1, 4), elements=st.floats(-9, 9)), CLIP_NORMS
)
def test_outer_product_is_within_sensitivity_in_exact_arithmetic(coefficients, row, clip_norm):
    mechanism = GaussianSum(dimension=12, clip_norm=clip_norm, noise_multiplier=2.0)
    sums = mechanism.sum_outer_products(coefficients, IntegerRows.quantize_rows(row, 4.0))
    assert compute_squared_norm(sums) <= Fraction(mechanism.grid.sensitivity) ** 2


@verifies("QRY-3")
def test_outer_product_sum_is_additive_and_matches_explicit_clipping():
    coefficients, values = np.split(np.random.default_rng(0).normal(size=(60, 9)), [2], axis=1)
    mechanism = GaussianSum(dimension=14, clip_norm=3.0, noise_multiplier=1.0)

    def sum_rows(indices):
        return mechanism.sum_outer_products(coefficients[indices], IntegerRows.quantize_rows(values[indices], 8.0))

    actual = sum_rows(slice(None))
    assert_array_equal(actual, sum(sum_rows([index]) for index in range(60)))
    expected = mechanism.sum_vectors(np.einsum("ij,ik->ijk", coefficients, values).reshape(60, -1))
    assert_allclose(actual * mechanism.grid.step, expected * mechanism.grid.step, atol=3e-3)


@verifies("QRY-3")
def test_integer_product_does_not_depend_on_other_rows():
    rng = np.random.default_rng(0)
    values, matrix = rng.uniform(-1, 1, (101, 300)), rng.normal(size=(300, 5)) * 1e3
    actual = IntegerRows.quantize_rows(values, 1.0).multiply_matrix(matrix)
    assert_array_equal(
        actual, np.vstack([IntegerRows.quantize_rows(row[None], 1.0).multiply_matrix(matrix) for row in values])
    )
    assert_allclose(actual, values @ matrix, atol=0.5)


@verifies("QRY-1", "QRY-2")
@pytest.mark.parametrize(
    "mechanism",
    [
        GaussianSum(dimension=100_000, clip_norm=3.0, noise_multiplier=2.0),
        LaplaceSum(dimension=100_000, clip_norm=3.0, epsilon=2**0.5 / 2),
    ],
    ids=["gaussian", "laplace"],
)
def test_noise_has_the_stated_deviation(mechanism):
    """The draw is seeded. The tolerance is over 5 standard errors."""
    noised = mechanism.add_noise(np.zeros(100_000, dtype=np.int64), np.random.default_rng(0))
    assert (noised.std(), mechanism.noise_std) == (pytest.approx(6, rel=0.02), pytest.approx(6, rel=1e-6))

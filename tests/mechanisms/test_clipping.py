from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.mechanisms import clip_l1, clip_l2
from dpxfin.spec import verifies

pytestmark = [
    pytest.mark.parametrize(("clip", "order"), [(clip_l1, 1), (clip_l2, 2)]),
    pytest.mark.filterwarnings("error"),
]
floats = st.floats(allow_nan=False, allow_infinity=False)


def is_inside(vector, clip_norm, order):
    return sum(abs(Fraction(entry)) ** order for entry in vector) <= Fraction(clip_norm) ** order


@verifies("MEC-2")
@settings(max_examples=150)
@given(vector=st.lists(floats, max_size=8), clip_norm=floats.filter(lambda value: value > 0))
@example(vector=[1.7e308] * 5, clip_norm=1.7e308)
@example(vector=[5e-324] * 3, clip_norm=5e-324)
@example(vector=[1.0, 1.0, 1.0], clip_norm=1e-323)
@example(vector=[1.0, 1e-200], clip_norm=1.0)
@example(vector=[3.0, 4.0], clip_norm=5.0)
@example(vector=[3.0, 4.0], clip_norm=7.0)
def test_clip_bounds_exact_norm_and_keeps_inside_vectors(clip, order, vector, clip_norm):
    clipped = clip(vector, clip_norm=clip_norm)
    assert is_inside(clipped, clip_norm, order)
    assert (clipped.tolist() == vector) == is_inside(vector, clip_norm, order)


@verifies("MEC-2")
def test_boundary_vectors_end_inside_unlike_plain_division(clip, order):
    rows = np.random.default_rng(0).normal(size=(200, 7))
    divided = rows / np.linalg.norm(rows, ord=order, axis=1, keepdims=True)
    inside = [is_inside(row, 1.0, order) for row in divided]
    clipped = clip(divided, clip_norm=1.0)
    assert 0 < sum(inside) < len(inside)
    assert all(is_inside(row, 1.0, order) for row in clipped)
    assert (clipped == divided).all(axis=1).tolist() == inside


@verifies("MEC-2")
@pytest.mark.parametrize(("size", "clip_norm"), [(50.0, 0.1), (1e308, 1.0), (1e308, 1e-300), (1e-200, 1e-250)])
def test_clip_keeps_direction_at_clip_norm(clip, order, size, clip_norm):
    direction = np.array([1.0, -0.75, 0.0, 0.5])
    expected = direction / np.linalg.norm(direction, ord=order) * clip_norm
    assert_allclose(clip(size * direction, clip_norm=clip_norm), expected, rtol=1e-14)


def test_non_finite_cell_zeroes_only_its_vector(clip, order):
    values = np.array([[[np.nan, 1.0], [0.25, 0.5]], [[-np.inf, 1.0], [0.0, 0.0]]])
    before = values.copy()
    assert_array_equal(clip(values, clip_norm=1.0), [[[0, 0], [0.25, 0.5]], [[0, 0], [0, 0]]])
    assert_array_equal(values, before)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (2, 3, 4)])
def test_clip_returns_new_float64_array_of_same_shape(clip, order, shape):
    values = np.full(shape, 0.1, dtype=np.float32)
    clipped = clip(values, clip_norm=1.0)
    assert (clipped.shape, clipped.dtype) == (shape, np.float64)
    assert not np.shares_memory(clip(clipped, clip_norm=1.0), clipped)


@pytest.mark.parametrize(
    ("values", "clip_norm"), [([1.0], 0), ([1.0], np.nan), ([1j], 1), (["1"], 1), ([[1], [1, 2]], 1)]
)
def test_clip_rejects_invalid_arguments(clip, order, values, clip_norm):
    with pytest.raises(ValueError):
        clip(values, clip_norm=clip_norm)


@verifies("MEC-2")
@pytest.mark.parametrize(("clip_norm", "is_near_subnormal"), [(1.0, False), (2.0**-900, False), (2.0**-901, True)])
def test_clipped_norm_leaves_margin_of_proof(clip, order, clip_norm, is_near_subnormal):
    expected = clip_norm * (1 - 3 * (2 + 8) * 2.0**-53)
    expected = np.nextafter(expected, 0) if is_near_subnormal else expected
    assert clip([1.5 * clip_norm, 0], clip_norm=clip_norm).tolist() == [expected, 0]


@verifies("MEC-2")
def test_non_finite_vector_does_not_exempt_others_from_clipping(clip, order):
    assert_allclose(clip([[np.nan, 1], [0, 5]], clip_norm=1.0), [[0, 0], [0, 1]], rtol=1e-14)


def test_extreme_values_raise_no_floating_point_error(clip, order):
    with np.errstate(all="raise"):
        clipped = clip([[1e308, 1e-308], [0, 0]], clip_norm=1e-10)
    assert_allclose(clipped, [[1e-10, 0], [0, 0]], rtol=1e-14)

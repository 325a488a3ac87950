from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpxfin.mechanisms import choose_noise_grid
from dpxfin.spec import verifies

ARGUMENTS = {
    "clip_norm": 3.0,
    "noise_multiplier": 2.0,
    "dimension": 64,
    "relative_error": 0.02,
    "max_sensitivity": 1500,
}


@verifies("MEC-13")
@given(st.floats(1e-12, 1e9), st.integers(1, 300), st.floats(0, 0.01), st.floats(2**15, 2**44))
def test_noise_covers_clip_norm_float_error_and_rounding(noise_multiplier, root_dimension, error, max_sensitivity):
    grid = choose_noise_grid(
        clip_norm=2.5,
        noise_multiplier=noise_multiplier,
        dimension=root_dimension**2,
        relative_error=error,
        max_sensitivity=max_sensitivity,
    )
    max_norm = Fraction(grid.clip_bound) * (1 + Fraction(error)) + Fraction(root_dimension, 2)
    assert max_norm <= grid.sensitivity <= max_sensitivity
    assert 2**grid.log2_std / max_norm >= noise_multiplier
    assert 0 <= grid.log2_std <= 50
    assert grid.sensitivity > max_sensitivity / 2.001 or grid.log2_std == 50


@verifies("MEC-13")
def test_grid_matches_worked_example():
    grid = choose_noise_grid(**ARGUMENTS)
    assert (grid.log2_std, grid.sensitivity, grid.noise_multiplier) == (11, 1024, 2)
    assert (grid.clip_bound, grid.step) == pytest.approx((1000, 0.003), rel=1e-13)


def test_tiny_noise_is_raised_to_one_grid_step():
    grid = choose_noise_grid(**ARGUMENTS | {"noise_multiplier": 1e-9})
    assert (grid.log2_std, grid.sensitivity) == (0, 1500)


@pytest.mark.parametrize(
    ("name", "value"), [*((name, -1) for name in ARGUMENTS), ("dimension", 0), ("noise_multiplier", 2.0**47)]
)
def test_invalid_argument_is_rejected_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        choose_noise_grid(**ARGUMENTS | {name: value})


@verifies("MEC-13")
def test_clip_bound_leaves_margin_for_its_own_rounding():
    assert choose_noise_grid(**ARGUMENTS | {"relative_error": 0}).clip_bound == 1020 / (1 + 2**-48)

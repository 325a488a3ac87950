from decimal import Decimal, getcontext
from types import SimpleNamespace

import numpy as np
import pytest

from dpxfin.mechanisms.comparisons import LazyUniform, is_below
from dpxfin.spec import verifies


@verifies("MEC-11")
@pytest.mark.parametrize("further_bits_are_zero", [True, False])
def test_comparison_resolves_threshold_beyond_default_decimal_precision(further_bits_are_zero):
    uniform, rng = (
        LazyUniform(2**200 // 3, 200),
        SimpleNamespace(integers=lambda high: 0 if further_bits_are_zero else high - 1),
    )

    def bound_one_third():
        assert getcontext().prec == uniform.bit_count + 30
        return (1 / Decimal(3),) * 2

    assert is_below(uniform, bound_one_third, rng) == further_bits_are_zero


@verifies("MEC-11")
@pytest.mark.parametrize(
    ("numerator", "threshold", "expected", "bit_count"),
    [(0, "0.551", True, 1), (0, "0.55", True, 63), (11, "4.99", False, 1), (11, "5", False, 63)],
)
def test_further_bits_are_drawn_only_within_relative_gap(numerator, threshold, expected, bit_count):
    """With one drawn bit, the required relative gap is a tenth."""
    uniform = LazyUniform(numerator, 1)
    assert is_below(uniform, lambda: (Decimal(threshold),) * 2, np.random.default_rng(0)) == expected
    assert uniform.bit_count == bit_count

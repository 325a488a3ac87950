import math

import numpy as np
import pytest

from dpxfin.mechanisms import require_count, require_delta, require_non_negative, require_positive, require_rate


@pytest.mark.parametrize("check", [require_positive, require_non_negative, require_rate, require_count])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1, None, "1", True, [1, 2], 1j])
def test_invalid_value_is_rejected_by_parameter_name(check, value):
    with pytest.raises(ValueError, match="clip_norm must be"):
        check("clip_norm", value)


def test_range_boundaries_are_exact():
    assert require_non_negative("x", 0) == require_rate("x", 0) == require_count("x", 0, minimum=0) == 0
    assert require_rate("x", 1) == 1.0
    for check, value in [(require_positive, 0), (require_rate, 1.0001), (require_count, 0), (require_count, 2.0)]:
        with pytest.raises(ValueError):
            check("x", value)


@pytest.mark.parametrize("value", [0, 1, math.nan, -1e-5])
def test_delta_lies_strictly_between_zero_and_one(value):
    with pytest.raises(ValueError, match="delta"):
        require_delta(value)


def test_numpy_numbers_become_python_numbers():
    assert type(require_positive("x", np.float32(2))) is float
    assert type(require_count("x", np.int64(2))) is int


def test_smallest_valid_values_are_accepted():
    assert (require_delta(5e-324), require_positive("x", 5e-324), require_count("x", 1)) == (5e-324, 5e-324, 1)

"""The Rényi accountant's numerical parts, against high-precision values."""

import math

import mpmath
import numpy as np
import pytest

from dpxfin.accounting import PoissonGaussian, Pure, rdp
from dpxfin.spec import verifies


def compute_curve(rate, noise, order):
    return rdp.rdp_curve([PoissonGaussian(sample_rate=rate, noise_multiplier=noise)], orders=[order])[0]


@verifies("ACC-20")
def test_default_orders_stay_as_stored_totals_used_them():
    """`verify` recomputes a release's total at these orders."""
    expected = [1 + 0.01 * 1000 ** (index / 49) for index in range(50)] + list(range(12, 32))
    assert rdp.ORDERS.tolist() == pytest.approx(expected + [32 * 2 ** (index / 5) for index in range(61)])


@verifies("ACC-6")
@pytest.mark.parametrize("loss", [1e-12, 4e-5, -4e-5, 1e-3, 0.4, -3.0, 349.0, 351.0])
def test_log_excess_keeps_its_digits(loss):
    with mpmath.workdps(60):
        expected = float(2 * mpmath.log(abs(mpmath.expm1(loss))))  # at order 2 the excess is (r - 1)²
    assert rdp._compute_log_excess(np.array([2.0]), np.array([loss]))[0] == pytest.approx(expected, abs=2e-9, rel=0)


@verifies("ACC-6")
def test_subsampled_curve_is_exact_where_likelihood_ratio_overflows():
    """The moment's last binomial term, q^α exp(α (α - 1) / 2σ²), exceeds the others by e^690."""
    assert compute_curve(0.1, 0.12, 11) == pytest.approx(11 * math.log(0.1) / 10 + 11 / (2 * 0.12**2), rel=1e-10)


@verifies("ACC-6")
def test_subsampled_curve_beyond_quadrature_is_convexity_bound():
    order, noise = 1e6, 1000.0
    assert compute_curve(0.1, noise, order) == pytest.approx(math.log(0.1) / (order - 1) + order / (2 * noise**2))
    order, noise = 1.001, 0.02
    expected = math.log(0.9 + 0.1 * math.exp(order * (order - 1) / (2 * noise**2))) / (order - 1)
    assert compute_curve(0.1, noise, order) == pytest.approx(expected)


@verifies("ACC-7")
def test_divergence_that_is_not_a_number_is_reported_as_infinite(monkeypatch):
    monkeypatch.setattr(rdp, "_compute_step_curve", lambda event, orders: np.array([math.nan, 1.0]))
    assert rdp.rdp_curve([Pure(epsilon=1)], orders=[2, 3]).tolist() == [math.inf, 1.0]


@verifies("ACC-7")
def test_empty_plan_costs_nothing_at_any_order():
    assert rdp.rdp_epsilon([], delta=1e-9, orders=[2]) == 0

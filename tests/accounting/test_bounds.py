"""The choice among the accountants, and the numerical accountants' parts, against independent computations."""

import math

import mpmath
import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar
from scipy.stats import norm

from dpxfin.accounting import (
    Approximate,
    Bound,
    DiscreteGaussian,
    Gaussian,
    GdpFilter,
    PoissonGaussian,
    Pure,
    RdpFilter,
    best_attack_tpr,
    bounds,
    cross_check,
    epsilon_of,
    gaussian_delta,
    gaussian_epsilon,
    independent,
    rdp_epsilon,
)
from dpxfin.accounting.rdp import ORDERS
from dpxfin.spec import verifies

BEYOND_PLD = DiscreteGaussian(noise_multiplier=2, grid=2**-40)


@verifies("ACC-12")
@pytest.mark.parametrize("method", ["rdp", "basic", "advanced", "zcdp", "pld"])
def test_bound_names_accountant_with_least_epsilon(monkeypatch, method):
    function_name = "refine_epsilon_with_pld" if method == "pld" else f"{method}_epsilon"
    monkeypatch.setattr(bounds, function_name, lambda *arguments, **options: 0.0)
    monkeypatch.setattr(bounds, "_compute_min_bound", bounds._compute_min_bound.__wrapped__)  # bypasses the cache
    assert epsilon_of([Pure(epsilon=0.1)], delta=1e-5) == Bound(0.0, 1e-5, method)


@verifies("ACC-12")
def test_gaussian_plan_gets_analytic_bound():
    expected = Bound(gaussian_epsilon(mu=1.0, delta=1e-5), 1e-5, "analytic")
    assert epsilon_of([Gaussian(noise_multiplier=2, count=4)], delta=1e-5) == expected


@verifies("ACC-7", "ACC-14")
@pytest.mark.parametrize("epsilon", [0.0, 0.5, 3.0])
def test_privacy_curve_beyond_pld_limits_inverts_rdp_conversion(epsilon):
    plan = (BEYOND_PLD, Approximate(epsilon=0, delta=1e-12))
    delta = bounds.build_privacy_curve(plan)(epsilon)
    log_deltas = (ORDERS - 1) * (ORDERS / 8 - epsilon + np.log1p(-1 / ORDERS)) - np.log(ORDERS)
    assert delta == pytest.approx(1e-12 + math.exp(log_deltas.min()), rel=1e-9, abs=0)
    assert rdp_epsilon(plan, delta=delta) == pytest.approx(epsilon, abs=1e-9)


@verifies("ACC-14")
@pytest.mark.parametrize("rate", [1e-12, 0.3, 0.7])
def test_attack_bound_is_tight_for_weak_gaussian_mechanism(rate):
    expected = norm.cdf(norm.ppf(rate) + 0.1)
    assert best_attack_tpr([Gaussian(noise_multiplier=10)], false_positive_rate=rate) == pytest.approx(
        expected, rel=1e-6, abs=0
    )


@verifies("ACC-14")
def test_attack_on_empty_plan_is_random_guess():
    assert [best_attack_tpr([], false_positive_rate=rate) for rate in (0, 0.1, 1)] == [0, 0.1, 1]


@verifies("ACC-8")
@pytest.mark.parametrize(("mu", "epsilon"), [(1, 0.9), (1, 30), (0.01, 0.3), (100, 1), (100, 7000)])
def test_gaussian_delta_bounds_high_precision_value(mu, epsilon):
    with mpmath.workdps(50):
        shift = mpmath.mpf(epsilon) / mu
        expected = float(mpmath.ncdf(mu / 2 - shift) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - shift))
    assert gaussian_delta(mu=mu, epsilon=epsilon) == pytest.approx(expected, rel=1e-10, abs=0)


@verifies("ACC-17")
def test_gdp_capacity_is_squared_mu():
    assert GdpFilter(epsilon=gaussian_epsilon(mu=0.5, delta=1e-5), delta=1e-5).capacity == pytest.approx(0.25)


@verifies("ACC-16")
def test_rdp_filter_needs_valid_order_and_positive_capacity():
    assert RdpFilter(epsilon=1e3, delta=0.5, order=1.001).capacity > 0
    conversion_cost = 3 - RdpFilter(epsilon=3, delta=1 / 16, order=2).capacity
    with pytest.raises(ValueError, match="leaves nothing"):
        RdpFilter(epsilon=conversion_cost, delta=1 / 16, order=2)


@verifies("ACC-15")
def test_cross_check_brackets_direction_that_adds_unit():
    """Without the unit the output is N(0, 1), and the best test that it is absent is a threshold on the output."""

    def compute_delta(epsilon):
        def compute_negative_gap(threshold):
            return math.exp(epsilon) * (norm.cdf(threshold) + norm.cdf(threshold - 1)) / 2 - norm.cdf(threshold)

        return -minimize_scalar(compute_negative_gap, bounds=(-4, 1)).fun

    expected = brentq(lambda epsilon: compute_delta(epsilon) - 0.01, 0, 0.6)
    lower, upper = independent._bracket_epsilon([PoissonGaussian(sample_rate=0.5, noise_multiplier=1)], 0.01, True)
    assert 0.95 * expected < lower <= expected <= upper < 1.05 * expected


@verifies("ACC-15")
def test_cross_check_takes_worse_direction_and_distrusts_empty_bracket(monkeypatch):
    plan = [PoissonGaussian(sample_rate=0.5, noise_multiplier=1)]
    for adding_bracket, expected in [((2.0, 2.0), (2.0, 2.0)), ((2.0, math.nan), (0.0, math.inf))]:
        brackets = {False: (1.0, 1.5), True: adding_bracket}
        monkeypatch.setattr(independent, "_bracket_epsilon", lambda plan, delta, adding, b=brackets: b[adding])
        assert cross_check(plan, delta=0.1) == independent.CrossCheck(*expected, 0.1)


@verifies("ACC-15")
@pytest.mark.parametrize(("step_epsilon", "step_delta"), [(0.5, 0.1), (1e-3, 0.0), (0.0, 0.0)])
def test_cross_check_brackets_randomized_response(step_epsilon, step_delta):
    delta = step_delta + 0.05 * step_epsilon + 1e-9
    expected = max(
        0, step_epsilon + math.log1p(-(delta - step_delta) / (1 - step_delta) * (1 + math.exp(-step_epsilon)))
    )
    bracket = cross_check([Approximate(epsilon=step_epsilon, delta=step_delta)], delta=delta)
    assert bracket.lower <= expected <= bracket.upper
    assert bracket.conclusive


def test_cross_check_applies_up_to_its_limits(monkeypatch):
    monkeypatch.setattr(independent, "_bracket_epsilon", lambda plan, delta, adding: (1.0, 1.0))
    plan = [Pure(epsilon=index) for index in range(65)]
    assert [cross_check(plan[:count], delta=0.1).conclusive for count in (64, 65)] == [True, False]
    assert cross_check(plan[:1], delta=4 * independent.estimate_rounding_error(plan[:1])).conclusive


@verifies("ACC-15")
def test_cross_check_widens_bracket_by_rounding_allowance(monkeypatch):
    monkeypatch.setattr(independent, "estimate_rounding_error", lambda plan: 0.01)
    bracket = cross_check([Gaussian(noise_multiplier=1)], delta=0.1)
    expected = [gaussian_epsilon(mu=1, delta=delta) for delta in (0.11, 0.09)]
    assert bracket.lower < expected[0] < expected[1] < bracket.upper < math.inf


def test_cross_check_is_inconclusive_if_rounding_spread_fills_its_grid(monkeypatch):
    monkeypatch.setattr(independent, "_MAX_GRID_POINTS", 2**9)  # 256 points; the spread is 2.15 √count points
    uppers = [cross_check([Pure(epsilon=0.01, count=count)], delta=0.1).upper for count in (880, 900)]
    assert uppers[0] < uppers[1] == math.inf


def test_basic_composition_of_empty_plan_is_float():
    assert repr(bounds.basic_epsilon([], delta=0.1)) == "0.0"

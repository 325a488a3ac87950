import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

from dpxfin.accounting import Approximate, Gaussian, PoissonGaussian, Pure, best_attack_tpr, gaussian_delta
from dpxfin.accounting.tradeoff import GdpBound, compute_gdp_bound, compute_tradeoff_curve
from dpxfin.spec import verifies

RATES = np.array([0, 1e-9, 1e-4, 0.01, 0.3, 0.9, 1])


@verifies("ACC-30")
@pytest.mark.parametrize(("rate", "noise", "count"), [(0.2, 15.0, 200), (0.01, 1.0, 300), (0.5, 1.0, 20)])
def test_mu_bounds_an_independent_curve_between_grid_points_and_is_tight(rate, noise, count):
    bound = compute_gdp_bound(
        [PoissonGaussian(sample_rate=rate, noise_multiplier=noise, count=count)], delta_slack=1e-6
    )
    curve = pld.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=1e-4 * (1 + 9 * (rate > 0.4))
    )
    curve = curve.self_compose(count)
    epsilons = np.linspace(0, 1.5 * curve.get_epsilon_for_delta(1e-6), 311).tolist()
    deltas = curve.get_delta_for_epsilon(epsilons)

    def is_dominated(mu):
        return all(deltas <= np.array([gaussian_delta(mu=mu, epsilon=epsilon) for epsilon in epsilons]) + 1e-6)

    assert is_dominated(bound.mu)
    assert not is_dominated(0.99 * bound.mu)
    central_limit_mu = rate * math.sqrt(count * math.expm1(noise**-2))
    assert is_dominated(central_limit_mu) == (rate == 0.5)  # at the two lower rates it is no bound


@verifies("ACC-30")
def test_gaussian_plan_has_its_exact_mu_and_no_slack():
    assert compute_gdp_bound([Gaussian(noise_multiplier=4.0, count=4)], delta_slack=1e-8) == GdpBound(0.5, 0.0)


@verifies("ACC-30")
def test_pure_step_has_the_mu_of_randomized_response():
    """Its curve has a corner at the error rate 1 / (1 + e), which μ = -2 Φ⁻¹(1 / (1 + e)) = 1.232 just covers."""
    assert 1.232 < compute_gdp_bound([Pure(epsilon=1.0)], delta_slack=1e-8).mu < 1.235


@pytest.mark.parametrize(
    "event", [Approximate(epsilon=1, delta=1e-3), Gaussian(noise_multiplier=1e-3), Pure(epsilon=1e3)]
)
def test_plan_without_a_finite_bound_gives_none(event):
    assert compute_gdp_bound([event], delta_slack=1e-8) is None


@verifies("ACC-14", "ACC-30")
def test_tradeoff_curve_matches_best_attack_and_lies_under_the_gdp_curve():
    plan = [PoissonGaussian(sample_rate=0.05, noise_multiplier=1.5, count=100)]
    actual = compute_tradeoff_curve(plan, RATES, delta=1e-8)
    expected = [best_attack_tpr(plan, false_positive_rate=rate) for rate in RATES[2:]]
    assert actual[2:] == pytest.approx(expected, rel=0.005)
    assert (actual >= RATES).all()
    assert (actual <= compute_gdp_bound(plan, delta_slack=1e-8).bound_tprs(RATES) * 1.001).all()
    with pytest.raises(ValueError, match="false_positive_rates"):
        compute_tradeoff_curve(plan, [math.nan], delta=1e-8)

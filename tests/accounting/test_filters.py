import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as library
from scipy.optimize import brentq

from dpxfin.accounting import BudgetExceeded, Gaussian, GdpFilter, PoissonGaussian, RdpFilter, epsilon_of, rdp_epsilon
from dpxfin.spec import verifies


def build_sgd_event(noise, steps):
    return PoissonGaussian(sample_rate=0.01, noise_multiplier=noise, count=steps)


@verifies("ACC-16")
def test_adaptive_choice_between_equal_plans_costs_more_than_either():
    start, endings, grid = build_sgd_event(1, 1000), [build_sgd_event(0.5, 1), build_sgd_event(1, 2106)], 5e-4
    for ending in endings:
        assert epsilon_of([start, ending], delta=1e-5).epsilon == pytest.approx(3.2535, rel=1e-3)

    def build_pmf(event):
        step = library.from_gaussian_mechanism(
            event.noise_multiplier, sampling_prob=0.01, value_discretization_interval=grid
        )
        return step.self_compose(event.count)._pmf_remove

    # The server sees the loss so far, and picks the ending that is worse from there.
    first = build_pmf(start)
    losses = (first._lower_loss + np.arange(first.size)) * grid
    margins = np.arange(-15, 15, 0.002)
    worse = np.max([build_pmf(ending).get_delta_for_epsilon(margins) for ending in endings], axis=0)
    adaptive = brentq(lambda epsilon: first._probs @ np.interp(epsilon - losses, margins, worse) - 1e-5, 3, 4)
    assert 3.406 <= adaptive <= 3.412

    # At no order does a filter with a budget below the adaptive cost admit both endings.
    for order in (4, 5, 6, 7, 8, 12):
        budget = RdpFilter(epsilon=adaptive, delta=1e-5, order=order)
        assert not (budget.allows(start) and all(budget.spend(start).allows(ending) for ending in endings))


@verifies("ACC-16")
def test_rdp_filter_stops_exactly_at_budget():
    budget = RdpFilter(
        epsilon=rdp_epsilon([build_sgd_event(1, 1000)], delta=1e-5, orders=[8]) + 1e-9, delta=1e-5, order=8
    )
    for _ in range(10):
        budget = budget.spend(build_sgd_event(1, 100))
    with pytest.raises(BudgetExceeded):
        budget.spend(build_sgd_event(1, 1))
    with pytest.raises(ValueError, match="higher order"):
        RdpFilter(epsilon=1, delta=1e-5, order=2)


@verifies("ACC-17")
def test_gdp_filter_matches_analytic_gaussian():
    budget = GdpFilter(epsilon=4.3772, delta=1e-5)  # μ = 1
    budget = budget.spend(Gaussian(noise_multiplier=2, count=3))
    assert not budget.allows(Gaussian(noise_multiplier=1.99))
    assert budget.spend(Gaussian(noise_multiplier=2)).spent == pytest.approx(1)
    with pytest.raises(ValueError, match="unsampled"):
        budget.allows(build_sgd_event(1, 1))

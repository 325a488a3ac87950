"""The parts of the PLD accountant, against direct computations on small cases."""

import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as library
from scipy.stats import binom, norm

from dpxfin.accounting import DiscreteGaussian, PoissonGaussian, Pure, pld
from dpxfin.spec import verifies

PLAN = [Pure(epsilon=0.1)]


def create_step(loss_range=1.0, count=1, compute_delta=None):
    return pld._StepCurve(compute_delta, -loss_range / 4, 3 * loss_range / 4, count)


@verifies("ACC-10")
@pytest.mark.parametrize(
    ("root", "estimate", "expected"), [(0.0, 1, 0.0), (0.5, 0.01, 0.5), (3, 1, 3), (3.01, 1, math.inf), (9, 9, 9)]
)
def test_inverse_of_curve_is_rounded_up(monkeypatch, root, estimate, expected):
    monkeypatch.setattr(pld, "build_pld_curve", lambda *arguments: lambda epsilon: 1e-5 * math.exp(root - epsilon))
    epsilon = pld.refine_epsilon_with_pld(PLAN, 1e-5, estimate)
    tolerance = 1e-10 * (1 + expected) * (expected > 0)  # that of the root finder
    assert expected + tolerance <= epsilon <= expected + 2.5 * tolerance


def test_curve_is_built_up_to_its_limits(monkeypatch):
    monkeypatch.setattr(pld, "_compose_steps", lambda steps, grid: [])
    plan = [Pure(epsilon=index / 100) for index in range(65)]
    for accepted, rejected in [
        ((plan[:64], 1), (plan, 1)),
        ((PLAN, 1), ([], 1)),
        ((PLAN, 1e7), (PLAN, 1e7 + 1)),
        (([Pure(epsilon=0.1, count=4 * 10**12)], 1), ([Pure(epsilon=0.1, count=6 * 10**12)], 1)),
    ]:
        assert [pld.build_pld_curve(events, 0.1, estimate) is None for events, estimate in (accepted, rejected)] == [
            False,
            True,
        ]


@pytest.mark.parametrize("library_delta", [1.0, math.nan, -math.inf])
def test_invalid_or_full_delta_is_reported_as_one(monkeypatch, library_delta):
    class Distribution:
        def get_delta_for_epsilon(self, epsilon):
            return library_delta

    monkeypatch.setattr(pld, "_compose_steps", lambda steps, grid: [Distribution()])
    assert pld.build_pld_curve(PLAN, 0.1, 1)(0) == 1


@verifies("ACC-10")
def test_oversized_plan_is_bounded_on_coarser_grid(monkeypatch):
    sizes, convolve = [], pld._convolve_pmfs
    monkeypatch.setattr(pld, "MAX_POINTS", 5000)
    monkeypatch.setattr(pld, "_convolve_pmfs", lambda pmfs: sizes.append(pmfs[0].size) or convolve(pmfs))
    losses = 0.1 * (2 * np.arange(101) - 100)
    exact = binom.pmf(np.arange(101), 100, 1 / (1 + math.exp(-0.1))) @ np.maximum(0, -np.expm1(3 - losses))
    assert exact <= pld.build_pld_curve([Pure(epsilon=0.1, count=100)], exact, 3)(3) <= 1.1 * exact
    assert 2000 < max(sizes) <= 2700  # half of the limit, which leaves room for the error of the prediction


@pytest.mark.parametrize(
    ("steps", "epsilon", "expected"),
    [
        ([create_step(count=240), create_step(count=160)], 2.5, 17),  # deviation 1, so the grid is 0.035 / √400
        ([create_step()], 2.55, 25),
        ([create_step(loss_range=603), create_step(loss_range=600)], 2.5, 201),
        ([create_step(loss_range=0)], 1e-3, 1),
    ],
    ids=["variance", "fraction of epsilon", "step size limit", "base grid"],
)
def test_grid_is_coarsest_that_keeps_accuracy_and_size(steps, epsilon, expected):
    assert pld._choose_grid_multiple([[step] for step in steps], math.exp(-2.0001), epsilon) == expected


@verifies("ACC-10")
def test_both_directions_match_library():
    steps = pld._build_step_curves([PoissonGaussian(sample_rate=0.5, noise_multiplier=1, count=2)], 1e-5)
    oracle = library.from_gaussian_mechanism(1, sampling_prob=0.5, value_discretization_interval=0.02).self_compose(2)
    expected = [pmf.get_delta_for_epsilon(0.5) for pmf in (oracle._pmf_remove, oracle._pmf_add)]
    assert [pmf.get_delta_for_epsilon(0.5) for pmf in pld._compose_steps(steps, 0.02)] == pytest.approx(
        expected, rel=1e-6
    )
    assert expected[0] > 1.1 * expected[1]


@verifies("ACC-10")
@pytest.mark.parametrize(("delta", "count", "tail_mass"), [(1e-5, 100, 1e-12), (1e-15, 10**6, math.exp(-50))])
def test_truncated_tails_hold_small_fraction_of_delta(delta, count, tail_mass):
    ((removing, _),) = pld._build_step_curves(
        [PoissonGaussian(sample_rate=0.5, noise_multiplier=1, count=count)], delta
    )
    max_output = 1 + norm.isf(tail_mass / 2)
    assert removing.max_loss == pytest.approx(math.log(0.5 + 0.5 * math.exp(max_output - 0.5)))


def test_step_deltas_are_clipped_to_probabilities():
    step = create_step(compute_delta=lambda epsilons: 0.5 - 4 * epsilons)
    assert pld._evaluate_on_grid(step, 0.25)[2].tolist() == [1, 0.5, 0, 0, 0]


@verifies("ACC-11")
@pytest.mark.parametrize(("noise", "shift"), [(0.05, 1), (0.7, 1), (0.01, 20), (3, 2)])
def test_discrete_gaussian_curve_matches_sum_over_outputs(noise, shift):
    step = pld._build_discrete_gaussian_curve(DiscreteGaussian(noise_multiplier=noise, grid=1 / shift))
    outputs, variance = np.arange(-300, 301), (noise * shift) ** 2
    masses, losses = np.exp(-(outputs**2) / (2 * variance)), (shift**2 + 2 * shift * outputs) / (2 * variance)
    epsilons = np.concatenate([np.linspace(step.min_loss, step.max_loss, 41), [-1e4, -0.01, 0, 0.01, 1e5]])
    expected = -np.expm1(np.minimum(epsilons[:, None] - losses, 0)) @ masses / masses.sum()
    with np.errstate(divide="ignore"):
        assert step.compute_delta(epsilons) == pytest.approx(expected, rel=1e-9, abs=1e-25)
    mean, deviation = 0.5 / noise**2, 1 / noise
    assert (step.min_loss, step.max_loss) == pytest.approx((mean - 10 * deviation, mean + 10 * deviation))


def test_discrete_gaussian_curve_is_built_up_to_its_scale_limit():
    assert pld._build_discrete_gaussian_curve(DiscreteGaussian(noise_multiplier=100_000)).count == 1
    assert pld.build_pld_curve([DiscreteGaussian(noise_multiplier=100_001)], 0.1, 1) is None


@verifies("ACC-10")
def test_worst_case_curve_matches_closed_form():
    deltas = pld._build_worst_case_curve(math.log(3), 0.25, 1).compute_delta(np.log([3, 1, 1 / 6]))
    assert deltas == pytest.approx(0.25 + 0.75 * np.array([0, 1 / 2, 5 / 6]))

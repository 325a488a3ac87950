"""Exact values and limits of the accountants and the ledger."""

import math

import numpy as np
import pytest

from dpxfin.accounting import (
    Approximate,
    BudgetExceeded,
    CrossCheck,
    DiscreteGaussian,
    Gaussian,
    GdpFilter,
    Laplace,
    Ledger,
    LedgerError,
    PoissonGaussian,
    Pure,
    RdpFilter,
    Reservation,
    advanced_epsilon,
    basic_epsilon,
    calibrate_noise,
    cross_check,
    entries,
    epsilon_of,
    gaussian_delta,
    gaussian_epsilon,
    parse_ledger,
    pld,
    rdp_curve,
    rdp_epsilon,
    zcdp_epsilon,
)
from dpxfin.accounting.events import count_events, simplify_events

STEP = PoissonGaussian(sample_rate=0.01, noise_multiplier=1.0)


def test_classical_bounds_match_closed_forms():
    plan = [Approximate(epsilon=0.5, delta=0.125, count=2), Laplace(noise_multiplier=4.0, count=3)]
    squares, log_term = 2 * 0.5**2 + 3 * 0.25**2, math.log(1 / 0.125)
    assert basic_epsilon(plan, delta=0.375) == 1.75
    mean = 2 * 0.5 * math.expm1(0.5) + 3 * 0.25 * math.expm1(0.25)
    assert advanced_epsilon(plan, delta=0.375) == pytest.approx(math.sqrt(2 * log_term * squares) + mean, rel=1e-14)
    assert zcdp_epsilon(plan, delta=0.375) == pytest.approx(squares / 2 + math.sqrt(2 * squares * log_term), rel=1e-14)


def test_only_basic_composition_accepts_zero_remaining_delta():
    plan = [Approximate(epsilon=0.5, delta=0.125, count=2)]
    assert basic_epsilon(plan, delta=0.25) == 1.0
    assert basic_epsilon(plan, delta=math.nextafter(0.25, 0)) == math.inf
    assert {bound(plan, delta=0.25) for bound in (advanced_epsilon, zcdp_epsilon, rdp_epsilon)} == {math.inf}


def test_advanced_composition_stops_before_overflow():
    assert advanced_epsilon([Pure(epsilon=700)], delta=0.5) < math.inf
    assert advanced_epsilon([Pure(epsilon=700.5)], delta=0.5) == math.inf


@pytest.mark.parametrize("order", [1.5, 2.0, 30.0])
def test_renyi_divergences_match_closed_forms(order):
    def compute_divergence(event):
        return rdp_curve([event], orders=[order])[0] * (order - 1)

    laplace = (order * math.exp((order - 1) / 2) + (order - 1) * math.exp(-order / 2)) / (2 * order - 1)
    pure = (math.exp(order / 2) + math.exp((1 - order) / 2)) / (1 + math.exp(0.5))
    assert compute_divergence(Laplace(noise_multiplier=2)) == pytest.approx(math.log(laplace), rel=1e-12)
    assert compute_divergence(Pure(epsilon=0.5, count=3)) == pytest.approx(3 * math.log(pure), rel=1e-12)
    assert compute_divergence(DiscreteGaussian(noise_multiplier=2)) == order * (order - 1) / 8
    assert compute_divergence(Pure(epsilon=2**-14)) == order * (order - 1) * 2**-29


@pytest.mark.parametrize("orders", [[], [1.0009], [1.1e9], [[2.0]], [2.0] * 257, [math.nan]], ids=str)
def test_rdp_curve_rejects_orders_outside_limits(orders):
    assert rdp_curve([], orders=[1.001, *[1e9] * 255]).tolist() == [0.0] * 256
    with pytest.raises(ValueError, match="orders must be 1 to 256"):
        rdp_curve([], orders=orders)


def test_gaussian_curve_matches_closed_form_at_zero():
    total_variation = math.erf(0.5 / math.sqrt(2))
    assert total_variation < gaussian_delta(mu=1.0, epsilon=0.0) < total_variation + 1e-14
    assert (gaussian_delta(mu=0.0, epsilon=0.0), gaussian_delta(mu=1e3, epsilon=0.0)) == (0.0, 1.0)
    assert gaussian_epsilon(mu=1.0, delta=gaussian_delta(mu=1.0, epsilon=0.0)) == 0.0
    assert gaussian_epsilon(mu=1e300, delta=0.5) == math.inf


def test_simplify_merges_renames_and_drops_steps():
    unsampled, unused = (PoissonGaussian(sample_rate=rate, noise_multiplier=2.0, count=3) for rate in (1, 0))
    expected = STEP.with_count(5), Gaussian(noise_multiplier=2.0, count=3)
    assert simplify_events([STEP.with_count(2), unsampled, unused, STEP.with_count(3)]) == expected


def test_events_accept_values_at_their_limits():
    assert len(count_events(Pure(epsilon=index) for index in range(256))) == 256
    assert DiscreteGaussian(noise_multiplier=1, grid=2.0**-62).shift == 2**62
    for build_invalid_event in (
        lambda: count_events(Pure(epsilon=index) for index in range(257)),
        lambda: STEP.with_count(10**15 + 1),
        lambda: DiscreteGaussian(noise_multiplier=1, grid=2.0**-63),
        lambda: DiscreteGaussian(noise_multiplier=1, grid=0.25 + 1e-11),
        lambda: Approximate(epsilon=1, delta=1),
    ):
        with pytest.raises(ValueError):
            build_invalid_event()


def test_calibration_stops_at_minimum_noise_multiplier():
    assert calibrate_noise(lambda noise: [Gaussian(noise_multiplier=noise)], epsilon=1e9, delta=0.1) == 1e-3


def test_calibration_evaluates_few_plans():
    noise_multipliers = []

    def build_plan(noise):
        noise_multipliers.append(noise)
        return [PoissonGaussian(sample_rate=0.2, noise_multiplier=noise, count=200)]

    assert calibrate_noise(build_plan, epsilon=1, delta=1e-8) == pytest.approx(14.5856, abs=1e-4)
    assert len(noise_multipliers) <= 8


@pytest.mark.parametrize(
    ("plan", "epsilon", "bracket"),
    [
        ([STEP.with_count(100)], 0.718102732, (0.71421711, 0.721866)),
        ([DiscreteGaussian(noise_multiplier=5, count=10, grid=0.5)], 2.59445229, (2.5893575, 2.5995193)),
        (
            [
                Gaussian(noise_multiplier=3),
                Laplace(noise_multiplier=5, count=3),
                Approximate(epsilon=0.1, delta=1e-7, count=5),
            ],
            1.94454499,
            (1.9411087, 1.947974),
        ),
    ],
    ids=["sampled", "discrete", "mixed"],
)
def test_numerical_accountants_keep_recorded_values(plan, epsilon, bracket):
    """Regression values: they depend on the grids and tail bounds. test_accountants.py has the independent oracles."""
    actual = cross_check(plan, delta=1e-5)
    assert pld.pld_epsilon(plan, delta=1e-5) == pytest.approx(epsilon, rel=1e-7)
    assert (actual.lower, actual.upper) == pytest.approx(bracket, rel=1e-6)
    assert bracket[0] < epsilon < bracket[1]


def test_predicted_size_matches_library_allocation():
    for step in pld._build_step_curves([STEP.with_count(1000)], 1e-5)[0]:
        composed = pld._discretize_step(step, 1e-3).self_compose(1000, 1e-15)
        assert pld._predict_composed_size(step, 1e-3) == pytest.approx(composed.size, abs=2)


def test_pld_applies_down_to_twice_rounding_allowance():
    plan = [Pure(epsilon=0.1, count=50)]
    assert pld.estimate_rounding_error(plan) == pytest.approx(2e-14, rel=1e-12, abs=0)
    assert pld.pld_epsilon(plan, delta=4.1e-14) < pld.pld_epsilon(plan, delta=3.9e-14) == math.inf
    assert cross_check(plan, delta=7.9e-14) == CrossCheck(0.0, math.inf, 7.9e-14)
    assert cross_check([], delta=0.5) == CrossCheck(0.0, 0.0, 0.5)
    assert epsilon_of([], delta=0.5).epsilon == pld.pld_epsilon([], delta=0.5) == 0.0


def test_cross_check_verdicts_switch_at_their_boundaries():
    assert [CrossCheck(1.0, upper, 0.5).conclusive for upper in (1.05 + 1e-6, 1.05 + 1.1e-6)] == [True, False]
    assert [CrossCheck(1.0, 2.0, 0.5).refutes(claim) for claim in (1.0, math.nextafter(1, 0))] == [False, True]


def test_filters_admit_exactly_their_capacity():
    rdp_filter = RdpFilter(epsilon=3.0, delta=0.125, order=2)
    assert rdp_filter.capacity == pytest.approx(3 - math.log(0.5) + math.log(0.25), rel=1e-15)
    event = Gaussian(noise_multiplier=1.0)
    spent = rdp_filter.capacity - 1
    assert RdpFilter(epsilon=3.0, delta=0.125, order=2, spent=spent).spend(event).spent == rdp_filter.capacity
    assert not RdpFilter(epsilon=3.0, delta=0.125, order=2, spent=spent + 1e-15).allows(event)
    with pytest.raises(ValueError, match="Approximate"):
        rdp_filter.allows(Approximate(epsilon=0.1, delta=0.0))
    for invalid in ({"epsilon": 0}, {"delta": 1}, {"spent": -1}):
        with pytest.raises(ValueError, match=next(iter(invalid))):
            GdpFilter(**{"epsilon": 1, "delta": 0.1} | invalid)


@pytest.mark.parametrize("scales", [(1 - 2e-12, 1), (1, 1 - 2e-12)])
def test_lifetime_limit_tolerates_only_rounding(scales):
    run, limit = Reservation("run", "transaction", True, 2.0, 0.25, (STEP,)), np.array([2.0, 0.25])
    Ledger(None, "bank").reserve(run, limit=tuple(limit * (1 - 5e-13)))
    with pytest.raises(BudgetExceeded, match=r"bank 'bank' to epsilon 2 and delta 0.25, above its lifetime limit"):
        Ledger(None, "bank").reserve(run, limit=tuple(limit * scales))


def test_ledger_accepts_exactly_its_size_limits(monkeypatch):
    text = Ledger(None, "bank").text()
    for name in ("MAX_LEDGER_BYTES", "MAX_LINE_BYTES"):
        with monkeypatch.context() as patch:
            for module in ("entries", "ledger"):
                patch.setattr(f"dpxfin.accounting.{module}.{name}", len(text))
            assert parse_ledger(Ledger(None, "bank").text(), source="file").bank == "bank"
            with pytest.raises(LedgerError, match="is full"):
                Ledger(None, "bank1")
            patch.setattr(entries, name, len(text) - 1)
            with pytest.raises(LedgerError, match="at most"):
                parse_ledger(text, source="file")


def test_ledger_allows_only_reserved_runs_and_noise():
    ledger = Ledger(None, "bank")
    ledger.reserve(Reservation("run", "transaction", True, 1.0, 1e-8, (STEP.with_count(3),)))
    assert [ledger.allows("run", STEP.with_count(count)) for count in (1, 3, 4)] == [True, True, False]
    assert (ledger.allows("other", STEP), ledger.allows("run", None), ledger.get_charged_digest("other", "step")) == (
        False,
        False,
        None,
    )
    with pytest.raises(ValueError, match="at least one event"):
        Reservation("empty", "transaction", True, 1.0, 1e-8, ())

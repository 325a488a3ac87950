import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import norm

from dpxfin.accounting import (
    Approximate,
    BudgetExceeded,
    Gaussian,
    Ledger,
    Pure,
    Reservation,
    compose_runs,
    epsilon_of,
    gaussian_noise_std,
    rdp_epsilon,
    read_running_total,
    record_run,
    totals,
)
from dpxfin.accounting.totals import FILTER_ORDERS
from dpxfin.api.budgeting import budget
from dpxfin.spec import verifies


def build_run(name, epsilon=1.0, delta=1e-8, unit="transaction"):
    noise = gaussian_noise_std(epsilon=epsilon, delta=delta, sensitivity=1.0)
    return Reservation(name, unit, True, epsilon, delta, (Gaussian(noise_multiplier=noise),))


def index_runs(runs):
    return {run.run: run for run in runs}


def build_ledger(budgets):
    return index_runs(build_run(str(index), *run_budget) for index, run_budget in enumerate(budgets))


UNGUARANTEED_RUN = Reservation("seeded", "transaction", False, None, 0.0, ())
budget_lists = st.lists(st.tuples(st.floats(0.01, 10), st.sampled_from([1e-12, 1e-8, 1e-4])), min_size=1, max_size=8)


@verifies("ACC-20")
def test_twelve_default_runs_fit_lifetime_limit_of_four_and_a_half():
    plan, ledger = budget(epsilon=1.0), Ledger(None, "bank")
    runs = [Reservation(str(index), "transaction", True, 1.0, 1e-8, plan.events) for index in range(13)]
    for run in runs[:12]:
        ledger.reserve(run, limit=(4.5, 1e-6))
    epsilon, delta = ledger.compute_total()
    assert epsilon_of(plan.events * 12, delta=delta).epsilon < epsilon <= 4.5
    assert delta == pytest.approx(12e-8, rel=1e-15, abs=0)
    with pytest.raises(BudgetExceeded, match="lifetime limit"):
        ledger.reserve(runs[12], limit=(4.5, 1e-6))


@verifies("ACC-20")
@pytest.mark.parametrize("budgets", [[(1, 1e-8)] * 2, [(1, 1e-8)] * 12, [(0.1, 1e-9), *[(2, 1e-6)] * 5]], ids=len)
def test_total_solves_filter_equation_for_gaussian_runs(budgets):
    ledger = build_ledger(budgets)
    rho = sum(0.5 / run.events[0].noise_multiplier ** 2 for run in ledger.values())

    def compute_excess(limit):
        slack = min(0.9 * delta / (1 + math.exp(limit - epsilon)) for epsilon, delta in budgets)
        return min(a * rho + math.log(1 - 1 / a) - math.log(slack * a) / (a - 1) for a in FILTER_ORDERS) - limit

    assert compose_runs([ledger]).epsilon == pytest.approx(brentq(compute_excess, 0, 50), rel=1e-10)


@verifies("ACC-20")
@given(budget_lists)
def test_total_lies_between_exact_value_and_plain_sum(budgets):
    ledger = build_ledger(budgets)
    run_count, epsilon, delta = compose_runs([ledger])
    exact = epsilon_of([run.events[0] for run in ledger.values()], delta=delta).epsilon
    assert exact * (1 - 1e-9) <= epsilon <= compose_runs([ledger], plain_sum=True).epsilon
    assert (run_count, delta) == (len(budgets), math.fsum(run_delta for _, run_delta in budgets))
    assert compose_runs([build_ledger(budgets[:-1])]).epsilon <= epsilon
    assert compose_runs([build_ledger(budgets[::-1])]).epsilon == pytest.approx(epsilon, rel=1e-12)


@verifies("ACC-20")
def test_adaptive_choice_between_both_filters_stays_within_limit():
    """After the first run, the coordinator continues under whichever filter is worse for the observed loss."""
    limit, first_run = 3.0, build_run("first", 1.0, 1e-3)
    worst_case = Reservation("rest", "transaction", True, 2.0, 1e-12, (Pure(epsilon=2.0),))
    assert compose_runs([index_runs([first_run, worst_case])]).epsilon <= limit

    def compute_total(mu):
        rest = Reservation("rest", "transaction", True, 2.5, 1e-3, (Gaussian(noise_multiplier=1 / mu),))
        return compose_runs([index_runs([first_run, rest])]).epsilon

    mu, first_mu = brentq(lambda mu: compute_total(mu) - limit, 0.1, 2), 1 / first_run.events[0].noise_multiplier
    scores = np.linspace(-10, 10, 40_001)
    margins = limit - (first_mu * scores + first_mu**2 / 2)
    gaussian = norm.cdf(mu / 2 - margins / mu) - np.exp(margins) * norm.cdf(-mu / 2 - margins / mu)
    pure = sum(np.maximum(0, -np.expm1(margins - loss)) / (1 + math.exp(-loss)) for loss in (2.0, -2.0))
    pure_delta, adaptive_delta = (
        np.trapezoid(norm.pdf(scores) * d, scores) for d in (pure, np.maximum(pure, gaussian))
    )
    assert pure_delta < adaptive_delta <= first_run.delta


@verifies("ACC-20")
@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([], (0, 0.0, 0.0)),
        ([build_run("a")], (1, 1.0, 1e-8)),
        ([build_run("a", 8.0), build_run("b", 0.01)], (2, 8.01, 2e-8)),
        ([build_run("a"), UNGUARANTEED_RUN], (2, None, 1e-8)),
        ([Reservation(name, "t", True, 0.5, 0.0, (Pure(epsilon=0.01),)) for name in "ab"], (2, 1.0, 0.0)),
        ([Reservation(n, "t", True, 1.0, 0.1, (Approximate(epsilon=0.01, delta=0.1),)) for n in "ab"], (2, 2.0, 0.2)),
        ([Reservation(n, "t", True, 1.0, 0.1, (Pure(epsilon=0, count=10**15),) * 2) for n in "ab"], (2, 2.0, 0.2)),
    ],
    ids=["no run", "one run", "one dominant run", "no guarantee", "zero delta", "event with delta", "count overflow"],
)
def test_total_is_plain_sum_where_filter_gains_nothing(runs, expected):
    assert compose_runs([index_runs(runs)]) == expected


def test_total_is_never_below_largest_reserved_epsilon():
    runs = [Reservation(name, "t", True, 2.0, 1e-8, (Gaussian(noise_multiplier=1000),)) for name in "ab"]
    assert compose_runs([index_runs(runs)]).epsilon == pytest.approx(2.0, rel=1e-12)


def test_run_counts_once_at_its_most_expensive_bank():
    north = index_runs([build_run("a", 2.0), build_run("b", 1.0, 1e-6)])
    south = index_runs([build_run("a", 1.0, 1e-9), build_run("c", 1.5)])
    assert compose_runs([north, south]) == compose_runs([south, north]) == compose_runs([south | north])
    assert compose_runs([north, south], plain_sum=True).epsilon == 4.5
    assert compose_runs([north, south], separate=True) == compose_runs([north])
    assert compose_runs([north, south], separate=True, plain_sum=True).epsilon == 3.0
    assert compose_runs([north, index_runs([UNGUARANTEED_RUN])], separate=True).epsilon is None


def test_default_ledger_is_keyed_by_unit_and_column_names(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    directory = record_run(build_run("a"), ["amount", "label"])
    assert directory.parent == tmp_path / "dpxfin" / "ledgers"
    for run in (build_run("a"), build_run("b"), UNGUARANTEED_RUN):
        assert record_run(run, ["Label", "amount"]) == directory
    assert record_run(build_run("c"), ["amount"]) != directory
    assert record_run(build_run("c", unit="account"), ["amount", "label"]) != directory
    (directory / "damaged.jsonl").write_bytes(bytes(100))
    total = read_running_total(directory)
    assert (total.run_count, total.epsilon, total.delta) == compose_runs([build_ledger([(1.0,)] * 2)])
    assert (total.path, total.unguaranteed_run_count, total.unreadable_run_count) == (directory, 1, 1)


def test_default_ledger_records_concurrent_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        (directory,) = set(pool.map(lambda index: record_run(build_run(str(index)), ["x"]), range(16)))
    assert read_running_total(directory).run_count == len(list(directory.iterdir())) == 16


@verifies("ACC-20")
def test_minimum_limit_leaves_tenth_of_delta_in_tail():
    run = build_run("a")
    tail_epsilon = rdp_epsilon(run.events, delta=0.1 * run.delta, orders=FILTER_ORDERS)
    assert totals._compute_min_limit(totals._compute_run_cost([run])) == pytest.approx((1 + tail_epsilon) / 2)
    assert tail_epsilon > 1


@verifies("ACC-20")
def test_filter_uses_every_default_order_from_four():
    assert totals.FILTER_ORDERS.tolist() == [order for order in totals.ORDERS if order >= 4]


@verifies("ACC-20")
def test_event_with_delta_at_one_bank_leaves_plain_sum():
    approximate = Reservation("0", "transaction", True, 1.0, 1e-8, (Approximate(epsilon=1, delta=1e-8),))
    assert compose_runs([build_ledger([(1.0,)] * 3), index_runs([approximate])]).epsilon == 3


def test_run_with_zero_epsilon_adds_nothing():
    assert compose_runs([index_runs([Reservation("a", "t", True, 0.0, 0.1, (Pure(epsilon=0),))])]) == (1, 0, 0.1)
    assert type(compose_runs([]).epsilon) is float


@verifies("ACC-20")
def test_total_is_plain_sum_if_minimum_limit_exceeds_it():
    """The filter admits these runs at their sum, but the first run's tail puts the minimum limit above it."""
    events = (Gaussian(noise_multiplier=5),)
    epsilon = rdp_epsilon(events, delta=0.3e-8, orders=FILTER_ORDERS)
    runs = [Reservation("a", "t", True, epsilon, 1e-8, events), Reservation("b", "t", True, 0, 0.5, (Pure(epsilon=0),))]
    assert compose_runs([index_runs(runs)]).epsilon == epsilon

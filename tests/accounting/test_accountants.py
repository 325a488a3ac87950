import json
import math
from pathlib import Path

import mpmath
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as library
from pydantic import TypeAdapter
from scipy.stats import norm

from dpxfin.accounting import (
    Approximate,
    DiscreteGaussian,
    Event,
    Gaussian,
    Laplace,
    PoissonGaussian,
    Pure,
    advanced_epsilon,
    basic_epsilon,
    best_attack_tpr,
    calibrate_noise,
    cross_check,
    dpsgd_epsilon,
    epsilon_of,
    gaussian_delta,
    gaussian_epsilon,
    gaussian_noise_std,
    pld_epsilon,
    rdp_curve,
    rdp_epsilon,
    zcdp_epsilon,
)
from dpxfin.spec import verifies

KNOWN = json.loads((Path(__file__).parents[1] / "vectors" / "known-answers.json").read_text())
ORDERS = KNOWN["conventions"]["rdp_orders"]


def build_sgd_event(rate, noise, steps):
    return PoissonGaussian(sample_rate=rate, noise_multiplier=noise, count=steps)


def build_training_plan(noise):
    return [build_sgd_event(0.2, noise, 200), DiscreteGaussian(noise_multiplier=10 * noise, count=60)]


def assert_tight_bound(epsilon, expected):
    assert expected * (1 - 2e-6) <= epsilon <= expected * 1.005


@verifies("ACC-8")
@pytest.mark.parametrize("case", KNOWN["gaussian"]["calibration"])
def test_gaussian_calibration_matches_known_answers(case):
    epsilon, sensitivity = case["epsilon"], case["l2_sensitivity"]
    noise = gaussian_noise_std(epsilon=epsilon, delta=case["delta"], sensitivity=sensitivity)
    assert noise == pytest.approx(case["noise_std"], rel=1e-8)
    classical = gaussian_delta(mu=sensitivity / case["classical_noise_std"], epsilon=epsilon)
    assert classical == pytest.approx(case["classical_true_delta"], rel=1e-8, abs=0)


@verifies("ACC-3", "ACC-8", "ACC-9")
@pytest.mark.parametrize("case", KNOWN["gaussian"]["epsilon_from_noise"])
def test_gaussian_epsilon_matches_known_answers(case):
    plan = [Gaussian(noise_multiplier=case["noise_std"] / case["l2_sensitivity"], count=case["releases"])]
    assert gaussian_epsilon(mu=case["mu"], delta=case["delta"]) == pytest.approx(case["epsilon"], rel=1e-8)
    assert epsilon_of(plan, delta=case["delta"]).epsilon == pytest.approx(case["epsilon"], rel=1e-8)
    assert zcdp_epsilon(plan, delta=case["delta"]) == pytest.approx(case["epsilon_zcdp_conversion"], rel=1e-10)


@verifies("ACC-1", "ACC-2", "ACC-3", "ACC-5", "ACC-10", "ACC-12")
@pytest.mark.parametrize("case", KNOWN["laplace_composition"])
def test_laplace_composition_matches_known_answers(case):
    delta, plan = case["delta"], [Laplace(noise_multiplier=1 / case["epsilon_each"], count=case["releases"])]
    for name, accountant in [("basic", basic_epsilon), ("advanced", advanced_epsilon), ("zcdp", zcdp_epsilon)]:
        assert accountant(plan, delta=delta) == pytest.approx(case[name], rel=1e-10)
    assert rdp_epsilon(plan, delta=delta, orders=ORDERS) == pytest.approx(case["rdp"], rel=1e-6)
    assert_tight_bound(epsilon_of(plan, delta=delta).epsilon, case["exact_scalar_laplace"])
    pure = [Pure(epsilon=case["epsilon_each"], count=case["releases"])]
    assert_tight_bound(epsilon_of(pure, delta=delta).epsilon, case["optimal_any_pure_dp"])
    assert case["optimal_any_pure_dp"] <= rdp_epsilon(pure, delta=delta) <= case["zcdp"]


@verifies("ACC-4", "ACC-6", "ACC-7", "ACC-10", "ACC-15")
@pytest.mark.parametrize("case", KNOWN["accounting"], ids=lambda case: case["name"])
def test_dpsgd_matches_known_answers(case):
    delta, schedule = case["delta"], [(stage["sigma"], stage["steps"]) for stage in case["schedule"]]
    plan = [build_sgd_event(case["q"], noise, steps) for noise, steps in schedule]
    curve = rdp_curve(plan, orders=[float(order) for order in case["rdp_at_order"]])
    assert curve == pytest.approx(list(case["rdp_at_order"].values()), rel=1e-9)
    assert rdp_epsilon(plan, delta=delta, orders=ORDERS) == pytest.approx(case["rdp_epsilon"], rel=1e-6)
    integer_order_epsilon = rdp_epsilon(plan, delta=delta, orders=KNOWN["conventions"]["rdp_integer_orders"])
    assert integer_order_epsilon == pytest.approx(case["rdp_epsilon_integer_orders"], rel=1e-6)
    assert case["pld_epsilon"] < rdp_epsilon(plan, delta=delta) < 1.01 * case["rdp_epsilon"]
    assert_tight_bound(dpsgd_epsilon(sample_rate=case["q"], schedule=schedule, delta=delta), case["pld_epsilon"])
    if sum(steps for _, steps in schedule) <= 1000:
        bracket = cross_check(plan, delta=delta)
        assert bracket.lower <= case["pld_epsilon"] <= bracket.upper
        assert bracket.refutes(0.99 * case["pld_epsilon"])


@verifies("ACC-6")
@pytest.mark.parametrize(("rate", "noise", "order"), [(1e-9, 50, 2), (0.3, 0.15, 7), (0.2, 1500, 4000), (0.1, 0.01, 3)])
def test_subsampled_rdp_is_accurate_at_extremes(rate, noise, order):
    with mpmath.workdps(60):
        q, s = mpmath.mpf(rate), mpmath.mpf(noise)
        moment = mpmath.fsum(
            math.comb(order, k) * q**k * (1 - q) ** (order - k) * mpmath.exp(k * (k - 1) / (2 * s * s))
            for k in range(order + 1)
        )
        exact = float(mpmath.log(moment) / (order - 1))
    assert exact * (1 - 1e-8) <= rdp_curve([build_sgd_event(rate, noise, 1)], orders=[order])[0] <= exact * 1.0002


@pytest.mark.parametrize(
    ("rate", "schedule", "expected"),
    [
        pytest.param(0.01, [(1, 100)] * 10, 1.829, id="rounds add up"),
        pytest.param(0.01, [(1, 1000), (1, 1000)], 2.585, id="a resumed run adds up"),
        pytest.param(0.001, [(1, 10_000_000)], 25.6, id="ten million steps"),
        pytest.param(1, [(0.2, 100)], 1462.3, id="past the range of exp"),
        pytest.param(0.01, [(0.2, 100_000)], 8451, id="little noise for long"),
        pytest.param(0.01, [(0.8, 100)], 1.511, id="no central-limit shortcut"),
        pytest.param(1, [(1, 1)], 4.377, id="the batch covers the data"),
    ],
)
def test_dpsgd_epsilon_handles_difficult_plans(rate, schedule, expected):
    first, second = (dpsgd_epsilon(sample_rate=rate, schedule=schedule, delta=1e-5) for _ in range(2))
    assert first == second
    assert 0.999 * expected <= first <= 1.01 * expected


def test_dpsgd_epsilon_handles_zero_noise_and_zero_steps():
    assert dpsgd_epsilon(sample_rate=0.1, schedule=[(1, 5), (0, 1)], delta=1e-5) == math.inf
    assert dpsgd_epsilon(sample_rate=0.1, schedule=[(1, 0)], delta=1e-5) == 0
    assert dpsgd_epsilon(sample_rate=0, schedule=[(1, 9)], delta=1e-5) == 0


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf, -1.0, "1", True, None])
@pytest.mark.parametrize(
    "call",
    [
        lambda invalid_value: dpsgd_epsilon(sample_rate=invalid_value, schedule=[(1, 1)], delta=1e-5),
        lambda invalid_value: dpsgd_epsilon(sample_rate=0.1, schedule=[(invalid_value, 1)], delta=1e-5),
        lambda invalid_value: dpsgd_epsilon(sample_rate=0.1, schedule=[(1, invalid_value)], delta=1e-5),
        lambda invalid_value: dpsgd_epsilon(sample_rate=0.1, schedule=[(1, 1)], delta=invalid_value),
        lambda invalid_value: dpsgd_epsilon(sample_rate=0.1, schedule=invalid_value, delta=1e-5),
        lambda invalid_value: gaussian_noise_std(epsilon=invalid_value, delta=1e-5, sensitivity=1),
        lambda invalid_value: gaussian_noise_std(epsilon=1, delta=1e-5, sensitivity=invalid_value),
        lambda invalid_value: calibrate_noise(build_training_plan, epsilon=invalid_value, delta=1e-5),
        lambda invalid_value: best_attack_tpr([], false_positive_rate=invalid_value),
        lambda invalid_value: DiscreteGaussian(noise_multiplier=1, grid=invalid_value),
        lambda invalid_value: epsilon_of([Pure(epsilon=1).model_copy(update={"epsilon": invalid_value})], delta=1e-5),
        lambda invalid_value: epsilon_of([invalid_value], delta=1e-5),
    ],
)
def test_accountants_reject_invalid_numbers(call, invalid_value):
    with pytest.raises(ValueError):
        call(invalid_value)


def test_events_accept_only_published_json():
    events = TypeAdapter(Event)
    published = '{"kind":"poisson_gaussian","sample_rate":0.2,"noise_multiplier":14.6,"count":200}'
    assert events.validate_json(published).model_dump_json() == published
    for old, new in [("0.2", "1.2"), ("200", "0"), ("200", "1" + "0" * 20), ("}", ',"x":1}'), ("poisson", "shuffled")]:
        with pytest.raises(ValueError):
            events.validate_json(published.replace(old, new))
    with pytest.raises(ValueError, match="grid must be 1/n"):
        DiscreteGaussian(noise_multiplier=1, grid=2)


@verifies("ACC-11")
@pytest.mark.parametrize(("scale", "count", "grid"), [(0.5, 1, 1), (1.5, 3, 0.25), (40, 100, 1)])
def test_discrete_gaussian_matches_dp_accounting(scale, count, grid):
    plan = [DiscreteGaussian(noise_multiplier=scale, count=count, grid=grid)]
    oracle = library.from_discrete_gaussian_mechanism(scale / grid, round(1 / grid), use_connect_dots=True)
    assert_tight_bound(pld_epsilon(plan, delta=1e-5), oracle.self_compose(count).get_epsilon_for_delta(1e-5))
    bracket = cross_check(plan, delta=1e-5)
    assert bracket.lower <= pld_epsilon(plan, delta=1e-5) <= 1.002 * bracket.upper


@verifies("ACC-11")
def test_discrete_gaussian_can_cost_more_than_continuous():
    continuous = epsilon_of([Gaussian(noise_multiplier=1)], delta=1e-5).epsilon
    assert epsilon_of([DiscreteGaussian(noise_multiplier=1)], delta=1e-5).epsilon > 1.01 * continuous


@verifies("ACC-1", "ACC-10", "ACC-15")
def test_approximate_events_consume_delta():
    plan = [Approximate(epsilon=0.1, delta=1e-7, count=50), Gaussian(noise_multiplier=3)]
    bracket, epsilon = cross_check(plan, delta=1e-5), epsilon_of(plan, delta=1e-5).epsilon
    assert bracket.lower <= epsilon <= bracket.upper < rdp_epsilon(plan, delta=1e-5)
    assert epsilon_of(plan, delta=4e-6).epsilon == math.inf
    assert epsilon_of([Approximate(epsilon=1, delta=1e-5)], delta=1e-5).epsilon == 1


@verifies("ACC-12")
@pytest.mark.parametrize(
    ("plan", "delta"),
    [
        ([build_sgd_event(0.01, 1, 10**15)], 1e-5),
        ([build_sgd_event(0.01, 1, 100)], 1e-30),
        ([build_sgd_event(0.01, 0.5, 10**10)], 1e-5),
        ([build_sgd_event(0.01, 1 + i / 100, 10) for i in range(65)], 1e-5),
        ([DiscreteGaussian(noise_multiplier=3, grid=2**-40)], 1e-5),
    ],
)
def test_epsilon_of_falls_back_to_rdp_beyond_pld_limits(plan, delta):
    bound = epsilon_of(plan, delta=delta)
    assert (bound.method, bound.epsilon) == ("rdp", rdp_epsilon(plan, delta=delta))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 10**15])
@pytest.mark.parametrize(
    "kind", [Gaussian, DiscreteGaussian, Laplace, lambda **fields: PoissonGaussian(sample_rate=0.5, **fields)]
)
def test_extreme_noise_never_understates_epsilon(kind, count):
    low_noise_plan, high_noise_plan = ([kind(noise_multiplier=noise, count=count)] for noise in (5e-324, 1e308))
    assert epsilon_of(low_noise_plan, delta=1e-5).epsilon > 1e100
    assert best_attack_tpr(low_noise_plan, false_positive_rate=0.01) == 1
    assert not cross_check(low_noise_plan, delta=1e-5).conclusive
    assert 0 <= epsilon_of(high_noise_plan, delta=1e-5).epsilon < 1e-3


def test_accountants_reject_too_many_distinct_events():
    with pytest.raises(ValueError, match="at most 256 distinct"):
        dpsgd_epsilon(sample_rate=0.1, schedule=[(1 + i / 1000, 1) for i in range(300)], delta=1e-5)


@verifies("ACC-13")
@pytest.mark.parametrize("epsilon", [0.01, 1, 1000])
def test_calibration_finds_minimum_noise(epsilon):
    noise = calibrate_noise(build_training_plan, epsilon=epsilon, delta=1e-8)
    assert epsilon_of(build_training_plan(noise), delta=1e-8).epsilon <= epsilon
    assert epsilon_of(build_training_plan(0.998 * noise), delta=1e-8).epsilon > epsilon


@verifies("ACC-13")
def test_calibration_matches_analytic_gaussian_and_rejects_infeasible_plan():
    noise = calibrate_noise(lambda noise: [Gaussian(noise_multiplier=noise)], epsilon=1, delta=1e-5)
    assert 3.730631 <= noise <= 3.730632 * 1.001
    with pytest.raises(ValueError, match="no noise multiplier"):
        calibrate_noise(lambda noise: [Gaussian(noise_multiplier=noise), Pure(epsilon=2)], epsilon=1, delta=1e-5)


@verifies("ACC-14")
@pytest.mark.parametrize("rate", [1e-4, 0.01, 0.5, 0.9])
def test_attack_bound_matches_known_optimal_test(rate):
    gaussian = norm.cdf(norm.ppf(rate) + 0.5)
    pure = min(math.e * rate, 1 - (1 - rate) / math.e)
    # One sampled step: the best test of "present" thresholds the output; the best test of "absent" mirrors it.
    thresholds = np.linspace(-10, 10, 200_001)
    mixture = 0.7 * norm.cdf(thresholds) + 0.3 * norm.cdf(thresholds - 1)
    sampled = max(0.7 * rate + 0.3 * norm.cdf(norm.ppf(rate) + 1), np.interp(rate, mixture, norm.cdf(thresholds)))
    for event, best in [
        (Gaussian(noise_multiplier=2), gaussian),
        (Pure(epsilon=1), pure),
        (build_sgd_event(0.3, 1, 1), sampled),
    ]:
        assert best * (1 - 1e-7) <= best_attack_tpr([event], false_positive_rate=rate) <= best * 1.01


@verifies("ACC-15")
def test_cross_check_refutes_claim_without_histograms():
    plan = build_training_plan(15)
    bracket = cross_check(plan, delta=1e-8)
    assert bracket.conclusive
    assert not bracket.refutes(epsilon_of(plan, delta=1e-8).epsilon)
    assert bracket.refutes(epsilon_of(plan[:1], delta=1e-8).epsilon)
    assert bracket.refutes(math.nan)

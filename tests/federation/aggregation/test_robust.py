import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.table import read_table
from dpxfin.federation.aggregation import robust
from dpxfin.federation.aggregation.aggregators import RoundUpdates, create_aggregator
from dpxfin.federation.hyperparameters import Hyperparameters
from dpxfin.federation.plan import Plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key
from dpxfin.models import dpsgd
from dpxfin.reference.robust import RobustReference
from dpxfin.spec import verifies

PARAMETER_COUNT = 800


def create_plan(min_noise_multiplier=15.0, **settings):
    return Plan(TrainingSettings(**{"method": "dpxfin-robust", **settings}), (1,), 1.0, 1.0, min_noise_multiplier)


def run_aggregator(alter, *, batch_sizes=(170.0,) * 10, rounds=20, method="dpxfin-robust"):
    """Return the last result for a weak common signal under the assigned noise, with `alter` applied to the updates."""
    rng, batch_sizes = np.random.default_rng(0), np.array(batch_sizes)
    banks, plan = np.arange(len(batch_sizes)), create_plan(method=method)
    aggregator, factors = (
        create_aggregator(plan, Hyperparameters((0.2, 0.2), batch_sizes, np.empty(0)), PARAMETER_COUNT),
        np.full(len(banks), plan.initial_noise_factor),
    )
    for _ in range(rounds):
        max_update_norm, noise = robust.predict_update_scale(plan, PARAMETER_COUNT, 0.1, factors, batch_sizes)
        updates = max_update_norm * (
            0.15 / np.sqrt(PARAMETER_COUNT) + noise[:, None] * rng.normal(size=(len(banks), PARAMETER_COUNT))
        )
        result = aggregator(RoundUpdates(np.zeros(PARAMETER_COUNT), banks, alter(updates), factors, 0.1))
        factors = result.noise_factors
    return result


def forge_first_three(forge):
    return lambda updates: np.concatenate([np.broadcast_to(forge(updates), (10, PARAMETER_COUNT))[:3], updates[3:]])


@verifies("ROB-1")
def test_predict_update_scale_matches_kernel_noise():
    # 20,001 coordinates pin the deviation to 0.5%, so 3% is six standard errors, and a lost √K would be 100%.
    (model,) = dpsgd(
        [(np.zeros((2, 20_000)), [0, 1])], hidden=(), sample_rate=0.5, expected_batch_size=40, steps=4,
        noise_multiplier=15.0, clip_norm=2.5, learning_rate=0.3, seed=0,
    )  # fmt: skip
    plan = create_plan(local_steps=4, clip_norm=2.5)
    max_update_norm, (noise,) = robust.predict_update_scale(plan, len(model), 0.3, np.array([0.2]), np.array([40.0]))
    assert max_update_norm == pytest.approx(3.0)
    assert model.std() == pytest.approx(max_update_norm * noise, rel=0.03)


@verifies("ROB-2")
@pytest.mark.parametrize("parameters", [2, 30, PARAMETER_COUNT])
def test_check_update_norms_accepts_only_assigned_noise(parameters):
    noise, stds = np.random.default_rng(1).normal(size=(1000, parameters)), np.ones(1000)  # false alarms: 2e-6
    assert robust.check_update_norms(noise, stds, 1).all()
    assert not robust.check_update_norms(0 * noise, stds, 1).any()
    assert not robust.check_update_norms(1e300 * noise, stds, 1).any()


@verifies("ROB-3")
def test_check_noise_independence_detects_shared_noise_at_any_scale():
    stds = np.geomspace(0.01, 1, 50)
    noise = np.random.default_rng(2).normal(size=(50, PARAMETER_COUNT))
    assert robust.check_noise_independence(noise * stds[:, None], stds).all()  # false alarms: under 1e-5
    assert robust.check_noise_independence(0.5 * noise * stds[:, None], stds).all()
    noise[40] = 0.6 * noise[3] + 0.8 * noise[40]
    assert_array_equal(np.flatnonzero(~robust.check_noise_independence(noise * stds[:, None], stds)), [3, 40])


@verifies("ROB-4")
def test_moving_average_skips_absent_banks():
    history = robust.ExponentialMovingAverage(0.5, 2, 1)
    history.add_updates(np.array([0, 1]), np.array([[3.0], [5.0]]), np.array([3.0, 1.0]))
    history.add_updates(np.array([0]), np.array([[6.0]]), np.array([6.0]))
    assert_allclose(history.means, [[3 / 3 + 6 * 2 / 3], [5]])
    assert_allclose(history.variances, [9 / 9 + 36 * 4 / 9, 1])


@verifies("ROB-5")
def test_estimate_squared_distances_subtracts_assigned_noise():
    stds = np.array([0.2, 0.2, 0.5, 1.0, 1.0])
    means = stds[:, None] * np.random.default_rng(3).normal(size=(5, 20_000))
    squares, errors = robust.estimate_squared_distances(means, stds**2, np.arange(1.0, 6))
    assert (np.abs(squares) < 5 * errors).all()  # false alarms: 3e-6
    raw, _ = robust.estimate_squared_distances(means, 0 * stds, np.arange(1.0, 6))
    assert (raw > 5 * errors).all()


@verifies("ROB-6")
def test_compute_agreement_rejects_only_distant_minority():
    means = np.random.default_rng(4).normal(size=(10, 50)) / 20
    assert_array_equal(robust.compute_agreement(means, np.zeros(10), np.ones(10)), 1)
    means[:2] += 1
    sizes = np.array([1e6, 1e6, *[1] * 8])  # claimed size buys no extra vote
    assert_array_equal(robust.compute_agreement(means, np.zeros(10), sizes), [0, 0, *[1] * 8])


@verifies("ROB-6")
def test_compute_agreement_tolerance_ignores_small_bank_noise():
    sizes = np.array([500.0] * 3 + [40.0] * 7)
    stds, noise = 7.5 / sizes, np.random.default_rng(5).normal(size=(10, PARAMETER_COUNT))
    noise *= np.sqrt(PARAMETER_COUNT) / np.linalg.norm(noise, axis=1, keepdims=True)
    multiples = np.array([3.0] * 3 + [1.02] * 7)  # the honest ones are within one standard error
    trust = robust.compute_agreement(noise * (multiples * stds)[:, None], stds**2, sizes)
    assert_array_equal(trust, [0] * 3 + [1] * 7)


@verifies("ROB-7")
def test_opposition_evidence_equals_log_likelihood_ratio():
    projections, variance = np.array([-0.05, -0.01, 0.02]), 0.03**2 + 0.02**2
    evidence = robust.update_opposition_evidence(
        np.zeros(3), np.stack([projections, np.ones(3)], 1), np.full(3, 0.03), np.array([7.0, 0])
    )
    assert_allclose(evidence, ((projections - 0.01) ** 2 - (projections + 0.03) ** 2) / (2 * variance), atol=1e-12)


@verifies("ROB-7", "ROB-8")
@pytest.mark.parametrize(
    "forge",
    [lambda u: 0 * u, lambda u: -3 * u, lambda u: -u, lambda u: -u[0], lambda u: np.full(PARAMETER_COUNT, 1e308)],
    ids=["zeros", "scaled flip", "plain flip", "shared response", "overflow"],
)
def test_robust_aggregator_excludes_three_byzantine_banks(forge):
    result = run_aggregator(forge_first_three(forge), rounds=40)
    assert_allclose(result.weights, [0] * 3 + [1 / 7] * 7)
    assert np.isfinite(result.parameters).all()


def test_paper_aggregator_rewards_zero_updates():
    assert run_aggregator(forge_first_three(lambda u: 0 * u), method="dpxfin").weights[:3].sum() > 0.5


@verifies("ROB-8")
def test_robust_aggregator_caps_size_at_three_medians():
    result = run_aggregator(lambda u: u, batch_sizes=(200.0, 200.0, 400.0, 200.0, 1e5))
    assert_allclose(result.weights, np.array([1, 1, 2, 1, 3]) / 8)
    assert_array_equal(result.noise_factors, 0.2)


@verifies("ROB-8")
def test_robust_aggregator_keeps_model_if_no_bank_is_trusted():
    result = run_aggregator(lambda u: np.full_like(u, 1e9), rounds=2)
    assert result.degenerate
    assert not result.parameters.any()


@pytest.fixture(scope="module")
def table():
    return read_table(create_simulated_source(20_000, prevalence=0.1))


@verifies("ROB-8")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"banks": 1},
        {"banks": 2},
        {"banks": 5},
        {"banks": 10, "participation": 0.2},
        {"noise_on": "update"},
        {"optimizer": "adam"},
        {"noise_multiplier": 0},
    ],
    ids=str,
)
def test_robust_aggregator_equals_dp_fedavg_for_honest_banks(table, options):
    models = []
    for method in ("dpxfin-robust", "dp-fedavg"):
        noise = {"noise_multiplier": 50 if method == "dpxfin-robust" else 10}
        settings = TrainingSettings(method=method, seed=0, rounds=4, partition="iid", **(noise | options))
        models.append(
            train_federation(create_consortium(table, settings, new_key(0)).banks, settings).detector.parameters
        )
    assert_allclose(*models, atol=1e-5)


def test_robust_aggregator_rarely_excludes_small_honest_banks(table):
    settings = TrainingSettings(method="dpxfin-robust", seed=0, rounds=4, partition="iid", banks=100)
    outcome = train_federation(create_consortium(table, settings, new_key(0)).banks, settings)
    # About one honest response in 300 is three standard errors out, so 12 of these 400 has a chance below 1e-7.
    assert sum(np.count_nonzero(record.weights == 0) for record in outcome.rounds) < 12


@verifies("ROB-1", "ROB-2", "ROB-3", "ROB-4", "ROB-5", "ROB-6", "ROB-7", "ROB-8", "ROB-9")
@pytest.mark.parametrize("options", [{}, {"noise_on": "update"}, {"optimizer": "adam"}], ids=str)
@pytest.mark.parametrize(
    ("batch_sizes", "last_weight"),
    [([200.0] * 9, 1 / 9), ([200.0] * 8 + [1e4], 3 / 11), ([20.0] * 8 + [1e4], None)],
    ids=["equal sizes", "median cap binds", "sufficient total binds"],
)
def test_robust_aggregator_matches_reference(options, batch_sizes, last_weight):
    rng, sizes, plan = np.random.default_rng(0), np.array(batch_sizes), create_plan(**options)
    aggregator = create_aggregator(plan, Hyperparameters((0.2, 0.2), sizes, np.empty(0)), PARAMETER_COUNT)
    expected_aggregator = RobustReference(batch_sizes, noise_multiplier=15.0, clip_norm=2.5, local_steps=4, **options)
    parameters, factors, weight_history = np.zeros(PARAMETER_COUNT), np.full(9, plan.initial_noise_factor), []
    for round_index in range(25):
        max_update_norm, noise_stds = robust.predict_update_scale(plan, PARAMETER_COUNT, 0.1, factors, sizes)
        noise = np.maximum(noise_stds, 1e-4)[:, None] * rng.normal(size=(9, PARAMETER_COUNT))
        updates, indices = 0.15 / np.sqrt(PARAMETER_COUNT) + noise, np.arange(9)
        if round_index:
            updates[0] *= -1
            updates[1] = [updates[2], 0 * updates[1], 1.15 * updates[1], 1e3 * updates[1]][round_index % 4]
            indices = np.sort(rng.choice(9, 8, replace=False))
        models = parameters + max_update_norm * updates[indices]
        actual = aggregator(RoundUpdates(parameters, indices, models, factors[indices], 0.1))
        parameters, weights = expected_aggregator.aggregate_round(
            parameters, dict(zip(indices.tolist(), models, strict=True)), learning_rate=0.1
        )
        assert_allclose(actual.weights, weights[indices], atol=1e-9)
        assert_allclose(actual.parameters, parameters, atol=1e-8)
        weight_history.append(weights)
    default_weight = 3 / 11 if "noise_on" in options else 740 / 900
    assert weight_history[0][-1] == pytest.approx(last_weight or default_weight)

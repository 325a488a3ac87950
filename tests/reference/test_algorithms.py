import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from dpxfin import reference
from dpxfin.reference import Recipe, federated_training, random_federated_training, reputation_step
from dpxfin.spec import verifies

SELECTIONS = [[0, 1, 2, 3, 4], [0, 2, 3, 4], [1, 4], [0, 1, 2]]
DIVISORS, RATES, WEIGHTS = [9.0, 10.0, 11.0, 12.0, 13.0], [0.9, 0.7, 0.5, 0.3], np.arange(1.0, 6.0)


def make_banks(rows=20):
    features = np.random.default_rng(0).normal(size=(5, rows, 3))
    return [(bank, (bank[:, 0] > 0.5).astype(float)) for bank in features]


def normals(t, k):
    return np.random.default_rng([t, k]).normal(size=(1, 4))


def run(recipe, selections=SELECTIONS):
    randomness = {"selections": selections, "batches": lambda t, k: [np.arange(t + k, 20)], "normals": normals}
    settings = {"divisors": DIVISORS, "learning_rates": RATES, "weights": WEIGHTS}
    return federated_training(np.zeros(4), make_banks(), recipe, **randomness, **settings)


@verifies("DPX-1", "DPX-2", "DPX-3", "DPX-4")
def test_client_equations_match_worked_example():
    clipped = reference.clip_update(np.array([[6.0, 8.0], [0.6, 0.8], [0.0, 0.0]]), clip_norm=2.0)
    assert_allclose(clipped, [[1.2, 1.6], [0.6, 0.8], [0, 0]])
    z, settings = np.array([1.0, -2.0]), {"noise_multiplier": 3.0, "clip_norm": 2.0}
    assert_allclose(reference.add_static_noise(clipped[0], z, **settings), [7.2, -10.4])
    assert_allclose(reference.add_adapted_noise(clipped[0], z, noise_factor=0.5, **settings), [4.2, -4.4])


@verifies("DPX-11", "DPX-12", "DPX-13", "DPX-14")
@pytest.mark.parametrize("flagged", [0.0, 0.3])
def test_metrics_match_scikit_learn(flagged):
    truth, alerts = np.random.default_rng(0).random((2, 200)) < [[0.2], [flagged]]
    tn, fp, fn, tp = metrics.confusion_matrix(truth, alerts).ravel()
    precision, recall = reference.compute_precision(tp=tp, fp=fp), reference.compute_recall(tp=tp, fn=fn)
    expected = metrics.precision_recall_fscore_support(truth, alerts, average="binary", zero_division=0)
    assert_allclose([precision, recall, reference.compute_f1_score(precision=precision, recall=recall)], expected[:3])
    assert reference.compute_accuracy(tp=tp, tn=tn, fp=fp, fn=fn) == metrics.accuracy_score(truth, alerts)


@verifies("DPX-A1", "DPX-A2")
@pytest.mark.parametrize("method", ["dpxfin", "dp-fedavg", "fedavg"])
@pytest.mark.parametrize("reading", ["dpsgd", "update"])
def test_federated_training_matches_explicit_logistic_model(method, reading):
    history = run(Recipe(method=method, reading=reading, noise_multiplier=1.5, clip_norm=0.2))
    model, factors, banks = np.zeros(4), np.ones(5), make_banks()
    for t, selected in enumerate(SELECTIONS):
        sent = []
        for k in selected:
            x, y = np.c_[banks[k][0], np.ones(20)][t + k :], banks[k][1][t + k :]
            rows = (1 / (1 + np.exp(-x @ model)) - y)[:, None] * x
            noise, step = factors[k] * 1.5 * 0.2 * normals(t, k)[0], -RATES[t] / DIVISORS[k]
            update = step * rows.sum(axis=0)
            if method != "fedavg" and reading == "update":
                update = update * min(1, 0.2 / np.linalg.norm(update)) + noise
            elif method != "fedavg":
                update = step * (sum(row * min(1, 0.2 / np.linalg.norm(row)) for row in rows) + noise)
            sent.append(model + update)
        weights = np.zeros(5)
        weights[selected] = WEIGHTS[selected] / WEIGHTS[selected].sum()
        if method == "dpxfin":
            weights[selected], factors[selected] = reputation_step(sent).weights, reputation_step(sent).noise_factors
        model = weights[selected] @ np.array(sent)
        assert_allclose(history.models[t], model, atol=1e-12)
        assert_allclose(history.weights[t], weights, atol=1e-12)
        assert_array_equal(history.noise_factors[t], factors)


@verifies("DPX-A1")
def test_absent_banks_keep_noise_factor():
    factors = run(Recipe()).noise_factors
    assert factors[1, [0, 2, 3]].min() < 1
    assert_array_equal(factors[2, [0, 2, 3]], factors[1, [0, 2, 3]])


@pytest.mark.parametrize("selected", [[], [0, 0], [5], [-1]])
def test_federated_training_rejects_invalid_selection(selected):
    with pytest.raises(ValueError, match="round 3"):
        run(Recipe(), [*SELECTIONS[:3], selected])


@pytest.mark.parametrize("change", [{"method": "x"}, {"reading": "x"}, {"clip_norm": 0}, {"noise_multiplier": np.nan}])
def test_recipe_rejects_invalid_field(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Recipe(**change)


@pytest.mark.parametrize("reading", ["dpsgd", "update"])
@pytest.mark.parametrize(("sample_rate", "learns"), [((0.1, 0.2), True), ((0.0, 0.2), False)])
def test_random_training_learns_only_from_both_classes(reading, sample_rate, learns):
    banks, recipe = make_banks(400), Recipe(reading=reading, hidden=(8,), noise_multiplier=0.1)
    plan = {"sample_rate": sample_rate, "steps": 5, "divisors": [50] * 5, "learning_rates": [1.0] * 8}
    history = random_federated_training(banks, recipe, generator=np.random.default_rng(0), banks_per_round=4, **plan)
    flagged = reference.compute_margins(history.models[-1], banks[0][0], hidden=(8,)) > 0
    assert np.mean(flagged == banks[0][1]) > 0.9 if learns else flagged.all()
    assert ((history.weights > 0).sum(axis=1) == 3).all()  # one bank is absent and one is the farthest

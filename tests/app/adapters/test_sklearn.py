from dataclasses import replace

import numpy as np
import pytest
from joblib.externals.loky import get_reusable_executor
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from dpxfin.accounting import BudgetExceeded
from dpxfin.accounting.queries import PrivacyBudget, runs
from dpxfin.adapters.sklearn import EXPECTED_FAILED_CHECKS, PrivateLogisticRegression
from dpxfin.mechanisms import releases
from dpxfin.mechanisms.sums import GaussianSum
from dpxfin.spec import verifies

FEATURES, LABELS = make_classification(3000, 6, random_state=0)


@pytest.fixture
def model(tmp_path):
    return PrivateLogisticRegression(bounds=(-5, 5), budget=PrivacyBudget(tmp_path / "t.jsonl", epsilon=1e9, delta=0.1))


@pytest.fixture
def repeatable_noise(monkeypatch):
    for module in (runs, releases):
        monkeypatch.setattr(module, "secure_generator", lambda: np.random.default_rng(0))


def list_failed_checks(model, **options):
    # The checks' tables have as few as 10 rows, so only a very large ε can find their classes.
    results = check_estimator(model.set_params(epsilon=1e4, bounds=(-10, 110)), on_fail=None, on_skip=None, **options)
    assert len(results) > 50
    assert set(EXPECTED_FAILED_CHECKS) <= {result["check_name"] for result in results}
    return [(result["check_name"], result["exception"]) for result in results if result["status"] == "failed"]


def test_check_estimator_passes_apart_from_the_listed_checks(model):
    assert list_failed_checks(model, expected_failed_checks=EXPECTED_FAILED_CHECKS) == []


def test_listed_checks_fail_only_because_noise_is_fresh(model, repeatable_noise):
    assert list_failed_checks(model) == []


@verifies("QRY-5")
def test_every_fit_is_charged_after_clone_and_in_worker_processes(model):
    model.set_params(classes=[0, 1]).fit(FEATURES, LABELS)
    assert not np.array_equal(clone(model).fit(FEATURES, LABELS).coef_, model.coef_)
    try:
        cross_val_score(model, FEATURES, LABELS, cv=4, n_jobs=2, error_score="raise")
    finally:
        get_reusable_executor(reuse=True).shutdown()
    assert model.budget.read_total().run_count == 6


@pytest.mark.parametrize("classes", [None, [0, 1]])
def test_one_fit_uses_a_budget_of_its_own_size(model, classes):
    model.set_params(budget=replace(model.budget, epsilon=1.0, delta=1e-8), classes=classes).fit(FEATURES, LABELS)
    assert 0.99 < model.reservation_.epsilon <= 1
    with pytest.raises(BudgetExceeded):
        model.fit(FEATURES, LABELS)
    with pytest.raises(NotFittedError):
        model.predict(FEATURES)


@pytest.mark.parametrize("class_count", [2, 4])
def test_accuracy_is_near_the_non_private_model(model, repeatable_noise, class_count):
    features, labels = make_classification(8000, 8, n_informative=5, n_classes=class_count, random_state=1)
    features = features * np.geomspace(1, 1e4, 8) + 1e4
    model.set_params(bounds=(1e4 - 10 * np.geomspace(1, 1e4, 8), 1e4 + 10 * np.geomspace(1, 1e4, 8)), epsilon=3)
    standardized = (features - features.mean(axis=0)) / features.std(axis=0)
    expected = LogisticRegression().fit(standardized, labels).score(standardized, labels)
    assert model.fit(features, labels).score(features, labels) > expected - 0.02


@verifies("QRY-3", "QRY-7")
def test_added_row_moves_every_sum_by_at_most_its_sensitivity(model, monkeypatch):
    """Replay the first fit's releases in the second, so that only the added row can change a sum."""
    add_noise, recorded, ratios = GaussianSum.add_noise, [], []

    def record_release(mechanism, sums, rng):
        recorded.append((mechanism, sums, add_noise(mechanism, sums, rng)))
        return recorded[-1][2]

    def replay_release(mechanism, sums, rng):
        expected_mechanism, neighbour_sums, noised = recorded.pop(0)
        assert mechanism == expected_mechanism
        ratios.append(np.linalg.norm(sums - neighbour_sums) / mechanism.grid.sensitivity)
        return noised

    model.set_params(classes=[0, 1])
    monkeypatch.setattr(GaussianSum, "add_noise", record_release)
    expected = model.fit(FEATURES, LABELS).coef_
    monkeypatch.setattr(GaussianSum, "add_noise", replay_release)
    model.fit(np.vstack([np.full(6, 1e9), FEATURES]), np.append(0, LABELS))
    assert len(ratios) == 33
    assert 0.99 < max(ratios) <= 1
    assert np.array_equal(model.coef_, expected)


@verifies("QRY-8")
def test_label_of_one_row_is_not_revealed(model):
    labels = np.array(["no", "yes", "a long and unique label"])[np.append(LABELS[:-1], 2)]
    classes = model.fit(FEATURES, labels).classes_
    assert (classes.tolist(), classes.dtype) == (["no", "yes"], np.dtype("<U3"))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"bounds": None}, "bounds must be"),
        ({"bounds": ([0, 0], [1, 1])}, "6 feature"),
        ({"bounds": (0, [1, 1, 0, 1, 1, 1])}, "feature 2"),
        ({"classes": [0]}, "two or more"),
        ({"classes": [1, 2]}, "not in classes"),
        ({"epsilon": 0}, "epsilon"),
        ({"delta": 0}, "delta"),
        ({"step_count": 0}, "step_count"),
        ({"budget": None}, "PrivacyBudget"),
    ],
)
def test_invalid_parameters_are_rejected_without_a_charge(model, parameters, message):
    with pytest.raises(ValueError, match=message):
        clone(model).set_params(**parameters).fit(FEATURES, LABELS)
    assert model.budget.read_total().run_count == 0


@pytest.mark.parametrize("odd_label", [1.0, "x", True])
def test_one_label_of_another_type_cannot_change_the_classes(model, odd_label):
    with pytest.raises(ValueError, match="y mixes labels of the types"):
        model.fit(FEATURES, [*LABELS[1:].tolist(), odd_label])


def test_negative_zero_does_not_reach_the_classes(model):
    assert not np.signbit(model.fit(FEATURES, np.append(-0.0, LABELS[1:])).classes_).any()

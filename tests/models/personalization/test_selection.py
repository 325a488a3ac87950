"""The selection follows the evidence, and never reads the test rows."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from dpxfin.models.personalization import boosting
from dpxfin.models.personalization.selection import (
    CANDIDATES,
    ENSEMBLE,
    LOCAL,
    SHARED,
    CandidateScore,
    Combination,
    TrainingRows,
    choose_candidate,
    compute_precisions,
    select_candidate,
)
from dpxfin.validation.statistics import auprc

pytest.importorskip("xgboost")


def create_rows(row_count=3000, intercept=-3.0, *, informative="shared"):
    """Only the `informative` part, "shared" or "features", predicts the labels."""
    rng = np.random.default_rng(0)
    signal, values = 2 * rng.normal(size=row_count), rng.normal(size=(row_count, 3)).astype(np.float32)
    labels = rng.random(row_count) < expit(signal + intercept)
    if informative == "features":
        values[:, 0], signal = signal, 4 * rng.normal(size=row_count)
    return TrainingRows(values, values, labels, signal + intercept, np.arange(row_count), np.arange(row_count) * 1.0)


def test_selection_stays_near_shared_model_when_features_are_noise():
    selection = select_candidate(create_rows())
    auprcs = {score.name: score.auprc for score in selection.scores}
    assert auprcs[selection.candidate.name] > 0.85 * auprcs[SHARED.name] > auprcs[LOCAL.name]


@pytest.mark.parametrize(
    ("best", "gain", "expected"),
    [(SHARED, 0.03, ENSEMBLE), (SHARED, 0.06, SHARED), (LOCAL, 0.03, LOCAL), (LOCAL, 0.005, ENSEMBLE)],
)
def test_less_tree_weight_requires_larger_gain(best, gain, expected):
    gains = {candidate: gain * (candidate == best) for candidate in CANDIDATES}
    scores = tuple(CandidateScore(candidate.name, 0.3 + value, value, 0.01) for candidate, value in gains.items())
    assert choose_candidate(scores, ENSEMBLE) == expected


def test_selection_prefers_local_trees_when_shared_model_is_noise():
    selection = select_candidate(create_rows(informative="features"))
    assert selection.candidate.local_weight == 1
    assert selection.candidate != selection.default


@pytest.mark.parametrize("positive_count", [0, 1, 4, 3000])
def test_too_few_labels_of_one_class_give_shared_model(positive_count):
    rows = replace(create_rows(), labels=np.arange(3000) < positive_count)
    assert Combination.fit(select_candidate(rows).candidate, rows, np.arange(3000)).candidate == SHARED


def test_selection_ignores_test_rows():
    rows = create_rows(informative="features")
    expected = select_candidate(rows)
    is_test = np.isin(np.arange(3000), expected.test_rows)
    values = np.where(is_test[:, None], 0, rows.values)
    actual = select_candidate(replace(rows, labels=rows.labels ^ is_test, values=values, training_values=values))
    assert (actual.candidate, actual.scores, actual.margin_shift) == (
        expected.candidate,
        expected.scores,
        expected.margin_shift,
    )
    assert expected.scores
    assert rows.sort_keys[expected.validation_rows].max() < rows.sort_keys[expected.test_rows].min()


def test_precisions_average_to_auprc_with_ties():
    rows = create_rows()
    margins = rows.shared_margins.round()
    assert compute_precisions(margins, rows.labels).mean() == pytest.approx(auprc(margins, rows.labels))


@pytest.mark.parametrize("has_base_margins", [False, True])
def test_trees_stay_calibrated_on_rare_positives_with_subsampled_negatives(monkeypatch, has_base_margins):
    monkeypatch.setattr(boosting, "_MIN_NEGATIVE_COUNT", 8000)
    rows = create_rows(60_000, -8.0, informative="features")
    base_margins = np.full(60_000, -4.0) if has_base_margins else None
    trees = boosting.BoostedTrees.fit(rows.values, rows.labels, np.arange(60_000), base_margins)
    margins = trees.compute_margins(rows.values) - 4 * has_base_margins
    assert rows.labels.mean() < 0.003
    assert 0.7 < expit(margins).mean() / rows.labels.mean() < 1.5  # 7 without the correction


def test_trees_resolve_threshold_in_rare_tail():
    values = np.random.default_rng(0).random((30_000, 1), dtype=np.float32)
    labels = values[:, 0] > 0.998
    trees = boosting.BoostedTrees.fit(values, labels, np.arange(30_000))
    assert auprc(trees.compute_margins(values), labels) > 0.9  # one of 128 plain quantile bins would be 74% negatives

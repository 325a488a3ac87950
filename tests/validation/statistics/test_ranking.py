import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from dpxfin.spec import verifies
from dpxfin.validation.statistics import auc, auprc, ks, minority_f1, recall_at


@st.composite
def draw_tied_rows(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, levels = draw(st.integers(2, 80)), draw(st.sampled_from([1, 2, 10, 1000]))
    labels = np.concatenate([[0, 1], rng.random(rows - 2) < draw(st.floats(0, 1))])
    return rng.integers(levels + 1, size=rows) / levels, labels, rng.integers(1, 6, size=rows)


@verifies("STA-1", "STA-2", "STA-4")
@given(draw_tied_rows())
def test_weighted_metrics_with_ties_equal_scikit_learn(rows):
    scores, labels, weights = rows
    for actual, expected, given_to_them in (
        (auc, roc_auc_score, scores),
        (auprc, average_precision_score, scores),
        (minority_f1, f1_score, scores >= 0.5),
    ):
        expected = expected(labels, given_to_them, sample_weight=weights)
        assert actual(scores, labels, weights=weights) == pytest.approx(expected, abs=1e-12)


@verifies("STA-3")
@pytest.mark.filterwarnings("ignore:ks_2samp")
@given(draw_tied_rows())
def test_ks_equals_scipy_on_rows_repeated_by_weight(rows):
    scores, labels, weights = rows
    classes = [np.repeat(scores[labels == label], weights[labels == label]) for label in (0, 1)]
    assert ks(scores, labels, weights=weights) == pytest.approx(ks_2samp(*classes).statistic, abs=1e-12)


@verifies("STA-4")
@given(draw_tied_rows(), st.floats(0.001, 1))
def test_recall_flags_tied_rows_with_equal_chance(rows, budget):
    scores, labels, weights = rows
    above, tied = (scores > scores[:, None]) @ weights, (scores == scores[:, None]) @ weights
    chance = np.clip((budget * weights.sum() - above) / tied, 0, 1)
    expected = np.average(chance, weights=weights * labels)
    assert recall_at(scores, labels, budget=budget, weights=weights) == pytest.approx(expected, abs=1e-12)

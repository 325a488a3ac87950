import runpy
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import precision_recall_curve
from statsmodels.stats.proportion import proportion_confint

from dpxfin.spec import verifies
from dpxfin.validation.statistics import auc, auprc, compare, evaluate, ks, ranking_bootstrap, recall_at
from dpxfin.validation.statistics.detection import compute_metrics
from dpxfin.validation.statistics.ranking import rank_scores


def simulate_scores(positives, negatives, seed=0, shift=1.5):
    labels = np.arange(positives + negatives) < positives
    return expit(np.random.default_rng(seed).normal(size=len(labels)) + shift * labels - 1), labels


def draw_replicates(scores, labels, weights=None, clusters=None):
    """AUC, AUPRC, KS and recall at 10%, by resample."""
    return ranking_bootstrap.replicate_metrics(
        lambda counts: compute_metrics(counts, [0.1])[..., [0, 1, 2, 4]],
        [rank_scores(scores, labels, weights)],
        clusters=clusters,
        resamples=2000,
        rng=np.random.default_rng(1),
    )[0]


@pytest.fixture(scope="module")
def benchmark():
    path = Path(__file__).resolve().parents[3] / "benchmarks" / "bootstrap.py"
    if not path.exists():
        pytest.skip("needs benchmarks/, which is only in the repository")
    return runpy.run_path(str(path))


@verifies("STA-7")
def test_count_resampling_agrees_with_scipy_row_resampling():
    """Each KS test raises a false alarm with probability 1e-4."""
    scores, labels = simulate_scores(40, 300)
    scores = scores.round(2)

    def metrics(*classes):
        rows = np.concatenate(classes)
        return [auc(rows, labels), auprc(rows, labels), ks(rows, labels), recall_at(rows, labels, budget=0.1)]

    expected = stats.bootstrap(
        (scores[labels], scores[~labels]), metrics, n_resamples=1000, vectorized=False, method="percentile", rng=0
    ).bootstrap_distribution.T

    def compute_p_values(actual):
        return stats.ks_2samp(actual.round(9), expected.round(9), method="asymp").pvalue

    assert compute_p_values(draw_replicates(scores, labels)).min() > 1e-4
    assert compute_p_values(draw_replicates(scores, labels, clusters=np.arange(340))).min() > 1e-4
    assert (
        compute_p_values(draw_replicates(np.tile(scores, 3), np.tile(labels, 3))).max() < 1e-4
    )  # too many rows: too narrow


@verifies("STA-7")
@pytest.mark.parametrize("tie", [False, True])
def test_band_merging_and_pooling_preserve_distribution(monkeypatch, tie):
    """A spread's random error is about 3%, so 12% is four standard errors."""
    scores, labels = simulate_scores(2500, 4000)
    if tie:
        scores[::3] = 0.4
    assert len(rank_scores(scores[1::3], labels[1::3]).counts.positives) > 400
    monkeypatch.setattr(ranking_bootstrap, "MAX_BANDS", 10**6)
    exact = draw_replicates(scores, labels)
    monkeypatch.setattr(ranking_bootstrap, "MAX_BANDS", 400)
    assert len(ranking_bootstrap.coarsen_ranking(rank_scores(scores, labels)).counts.positives) <= 400
    for approximate in (draw_replicates(scores, labels), draw_replicates(scores, labels, clusters=np.arange(6500))):
        np.testing.assert_allclose(approximate.std(axis=0), exact.std(axis=0), rtol=0.12)
        assert np.all(np.abs(approximate.mean(axis=0) - exact.mean(axis=0)) < 0.3 * exact.std(axis=0))


@verifies("STA-8")
def test_intervals_cover_with_fifty_positives(benchmark):
    """At a true coverage of 93.5%, some figure of 7 falls below 89.5% of 400 trials with probability under 0.02."""
    covered = benchmark["measure_coverage"](benchmark["SCENARIOS"][0], 400)
    assert covered.min() > 0.895
    assert 0.93 < covered.mean() < 0.975


@verifies("STA-8")
def test_intervals_cover_only_with_cluster_resampling(benchmark):
    """At a true coverage of 95%, 100 trials fall to 88% with probability under 0.005."""
    scenario = benchmark["Scenario"]("", 240, 2400, rows_per_account=8)
    assert benchmark["measure_coverage"](scenario, 100).mean() > 0.88
    assert benchmark["measure_coverage"](replace(scenario, resample_accounts=False), 100).mean() < 0.85


@verifies("STA-8")
def test_zero_recall_gets_wilson_interval():
    labels = np.arange(1000) < 50
    result = evaluate(np.where(labels, 0.1, 0.2), labels)
    assert result.at(0.05).recall.high == pytest.approx(proportion_confint(0, 50, method="wilson")[1])
    assert result.f1.value == result.f1.low == 0 < result.f1.high


@verifies("STA-4")
def test_budget_metrics_count_top_rows():
    scores, labels = simulate_scores(50, 950)
    true_positives = labels[np.argsort(-scores)[:20]].sum()
    at = evaluate(scores, labels, alert_budgets=[0.02], resamples=50).at(0.02)
    assert [at.recall.value, at.precision.value, at.f1.value] == pytest.approx(
        [true_positives / 50, true_positives / 20, 2 * true_positives / 70]
    )


def test_weights_restore_prevalence_without_narrowing_intervals():
    scores, labels = simulate_scores(300, 100)
    times = np.where(labels, 1, 30)
    weighted = evaluate(scores, labels, weights=times, resamples=500, rng=0)
    repeated = evaluate(scores.repeat(times), labels.repeat(times), resamples=500, rng=0)
    assert (weighted.rows, weighted.positives, weighted.prevalence) == (400, 300, pytest.approx(1 / 11))
    assert weighted.auprc.value == pytest.approx(repeated.auprc.value)
    assert weighted.auprc.high - weighted.auprc.low > 1.5 * (repeated.auprc.high - repeated.auprc.low)


def test_paired_comparison_detects_gap_that_separate_intervals_miss():
    (scores, labels), (baseline, _) = simulate_scores(200, 2000), simulate_scores(200, 2000, shift=1.4)
    gap = compare(scores, baseline, labels, resamples=300, rng=0).auc
    assert gap.value == pytest.approx(auc(scores, labels) - auc(baseline, labels))
    assert gap.low > 0
    assert evaluate(baseline, labels, resamples=300, rng=0).auc.covers(auc(scores, labels))


def test_thinned_curve_lies_on_full_curve():
    scores, labels = simulate_scores(3000, 3000)
    curve = evaluate(scores, labels, resamples=20).pr_curve
    precision, recall, _ = precision_recall_curve(labels, scores)
    assert 100 <= len(curve.recall) <= 200
    assert curve.recall[-1] == 1
    assert set(zip(curve.recall, curve.precision, strict=True)) <= set(zip(recall, precision, strict=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("clusters", [None, list("aabb"), list("abab"), list("aaaa")])
@pytest.mark.parametrize("labels", [[1, 0, 0, 0], [1, 1, 1, 0]])
@pytest.mark.parametrize("scores", [[0.5] * 4, [1, 0.9, 0.1, 0], [0, 0.1, 0.2, 0.3]])
def test_tiny_test_sets_get_wide_intervals(scores, labels, clusters):
    result = evaluate(scores, labels, clusters=clusters, alert_budgets=[0.001, 1], resamples=50, rng=0)
    for item in (result.auc, result.auprc, result.ks, result.f1, result.at(0.001).precision, result.at(1).recall):
        assert 0 <= item.low <= item.value <= item.high <= 1
    assert result.auc.high - result.auc.low > 0.5


def test_memory_does_not_grow_with_rows_times_resamples():
    scores, labels = simulate_scores(50_000, 50_000)
    tracemalloc.start()
    try:
        evaluate(scores, labels, resamples=1000)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0, 0, 0]}, "both classes"),
        ({"labels": [0, 1, 2]}, r"labels\[2\] is 2"),
        ({"labels": [0, 1]}, "labels has 2 values"),
        ({"scores": []}, "at least one value"),
        ({"scores": [0.1, np.nan, 0.3]}, r"scores\[1\] is nan"),
        ({"scores": [0.1, 7, 0.3]}, "probabilities"),
        ({"weights": [1, 0, 1]}, r"weights\[1\]"),
        ({"clusters": ["a", None, "b"]}, r"clusters\[1\] is missing"),
        ({"alert_budgets": [5]}, "alert budget is 5"),
        ({"resamples": 10**9}, "resamples is"),
        ({"confidence": 95}, "confidence is 95"),
    ],
)
def test_evaluate_names_invalid_argument(change, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"scores": [0.1, 0.2, 0.3], "labels": [0, 1, 0], **change})


def test_import_loads_no_heavy_library():
    code = "import sys, dpxfin.validation.statistics; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "scipy", "statsmodels", "matplotlib"} & set(loaded)


@verifies("STA-8")
def test_ks_interval_contains_zero_for_scores_without_skill():
    """With 95% coverage, more than 20 misses in 150 have probability 2e-5."""
    rng, labels = np.random.default_rng(0), np.arange(1000) < 50

    def count_positive_lower_ends(shift):
        scores = expit(rng.normal(size=(150, 1000)) + shift * labels)
        return sum(evaluate(row, labels, alert_budgets=(), resamples=50, rng=rng).ks.low > 0 for row in scores)

    assert count_positive_lower_ends(0.0) <= 20
    assert count_positive_lower_ends(1.5) == 150

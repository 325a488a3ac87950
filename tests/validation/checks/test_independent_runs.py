import numpy as np
import pytest
from scipy import stats

from dpxfin.spec import verifies
from dpxfin.validation.checks import independent_runs
from dpxfin.validation.checks.reference_runs import TrainingCase


@verifies("VAL-2")
def test_equivalence_is_inconclusive_with_two_runs():
    case = TrainingCase("logistic", "median", "gradients", "sgd")
    (check,) = independent_runs.check_equivalence([case], np.random.default_rng(0), device="cpu", runs=2, alpha=1e-3)
    assert check.verdict == "inconclusive"
    assert check.false_alarm_rate > 0.5


@verifies("VAL-2")
def test_inconclusive_probability_matches_simulation():
    metric, runs, level = independent_runs.EquivalenceMetric("", 1.0, 0.9), 16, 0.01
    differences = np.random.default_rng(0).normal(0, metric.deviation, (40_000, runs))
    statistics = (metric.margin - np.abs(differences.mean(axis=1))) / stats.sem(differences, axis=1)
    inconclusive_fraction = np.mean(stats.t.sf(statistics, runs - 1) > level)
    expected = independent_runs.bound_inconclusive_probability(metric, runs, level)
    assert inconclusive_fraction == pytest.approx(expected, abs=0.008)  # 5 standard errors

"""A detector's metrics on a test set, with confidence intervals, and the paired comparison of two detectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.spec import implements
from dpxfin.validation.statistics.estimate import (
    Estimate,
    Seed,
    check_resamples,
    encode_groups,
    require_finite_vector,
)
from dpxfin.validation.statistics.intervals import MetricScale, compute_difference_interval, compute_metric_interval
from dpxfin.validation.statistics.ranking import BandCounts, Ranking, check_budget, rank_scores
from dpxfin.validation.statistics.ranking_bootstrap import replicate_metrics

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Indices, Vector

ALERT_BUDGETS = (0.001, 0.01, 0.05)
_CURVE_POINTS = 100


@dataclass(frozen=True)
class BudgetMetrics:
    """The `recall`, `precision` and `f1` when the top `budget` fraction of rows is flagged."""

    budget: float
    recall: Estimate
    precision: Estimate
    f1: Estimate


@dataclass(frozen=True)
class PrecisionRecall:
    """At most 200 points of the precision-recall curve, in ascending order of recall."""

    recall: tuple[float, ...]
    precision: tuple[float, ...]


@dataclass(frozen=True)
class DetectionMetrics:
    """One detector's metrics, or the differences between two detectors' metrics.

    Attributes:
        auc: The area under the ROC curve.
        auprc: The average precision.
        ks: The Kolmogorov-Smirnov distance between the classes' scores.
        f1: The positive class's F1 at a score threshold of 0.5.
        budgets: The metrics at each alert budget.
    """

    auc: Estimate
    auprc: Estimate
    ks: Estimate
    f1: Estimate
    budgets: tuple[BudgetMetrics, ...]

    def at(self, budget: float) -> BudgetMetrics:
        """Return the metrics at the alert budget `budget`.

        Raises:
            ValueError: `budget` was not among the evaluated `alert_budgets`.
        """
        for metrics in self.budgets:
            if metrics.budget == budget:
                return metrics
        raise ValueError(f"No metrics for budget={budget}. Add it to alert_budgets.")


@dataclass(frozen=True)
class Detection(DetectionMetrics):
    """One detector's metrics, with a description of the test set.

    Attributes:
        rows: The unweighted number of rows.
        positives: The unweighted number of positives.
        prevalence: The weighted fraction of positives.
        pr_curve: The weighted precision-recall curve.
    """

    rows: int
    positives: int
    prevalence: float
    pr_curve: PrecisionRecall


def evaluate(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    alert_budgets: Sequence[float] = ALERT_BUDGETS,
    resamples: int = 2000,
    confidence: float = 0.95,
    rng: Seed = None,
) -> Detection:
    """Compute a detector's metrics with bootstrap confidence intervals.

    Args:
        scores: Each row's predicted probability.
        labels: Each row's label, 0 or 1.
        weights: How many rows each row represents, for an undersampled test set.
        clusters: Each row's account, so that accounts are resampled whole.
        alert_budgets: The fractions of rows to flag.
        resamples: The number of bootstrap resamples.
        confidence: The intervals' confidence level.
        rng: A seed or a generator.

    Returns:
        Every metric as an `Estimate`.

    Raises:
        ValueError: An argument is out of range, the lengths differ, or `labels` holds only one class.
    """
    ranking = _rank_probabilities(scores, labels, weights, "scores")
    codes = _encode_clusters(clusters, ranking)
    (values,), (replicates,) = _bootstrap_metrics([ranking], codes, alert_budgets, resamples, rng)
    method = f"Wilson interval on the {_describe_design(codes)} bootstrap variance"
    estimates = [
        Estimate(value, *compute_metric_interval(value, column, scale, confidence), confidence, method)
        for value, column, scale in zip(
            values.tolist(), replicates.T, _build_scales(ranking, codes, alert_budgets), strict=True
        )
    ]
    return Detection(
        **vars(_group_estimates(estimates, alert_budgets)),
        rows=len(ranking.positive),
        positives=int(ranking.positive.sum()),
        prevalence=float(ranking.counts.prevalence),
        pr_curve=_thin_pr_curve(ranking.counts),
    )


def compare(
    scores: ArrayLike,
    baseline: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    alert_budgets: Sequence[float] = ALERT_BUDGETS,
    resamples: int = 2000,
    confidence: float = 0.95,
    rng: Seed = None,
) -> DetectionMetrics:
    """Compute the differences between two detectors' metrics, with paired bootstrap intervals.

    Args:
        scores: The first detector's predicted probabilities.
        baseline: The second detector's, for the same rows.
        labels: Each row's label, 0 or 1.
        weights: How many rows each row represents, for an undersampled test set.
        clusters: Each row's account, so that accounts are resampled whole.
        alert_budgets: The fractions of rows to flag.
        resamples: The number of bootstrap resamples.
        confidence: The intervals' confidence level.
        rng: A seed or a generator.

    Returns:
        Each metric of `scores` minus that of `baseline`.

    Raises:
        ValueError: As for `evaluate`.
    """
    rankings = [
        _rank_probabilities(scores, labels, weights, "scores"),
        _rank_probabilities(baseline, labels, weights, "baseline"),
    ]
    codes = _encode_clusters(clusters, rankings[0])
    values, replicates = _bootstrap_metrics(rankings, codes, alert_budgets, resamples, rng)
    scales = _build_scales(rankings[0], codes, alert_budgets)
    method = f"symmetric interval on the paired {_describe_design(codes)} bootstrap variance"
    estimates = [
        Estimate(value, *compute_difference_interval(value, column, scale, confidence), confidence, method)
        for value, column, scale in zip(
            (values[0] - values[1]).tolist(), (replicates[0] - replicates[1]).T, scales, strict=True
        )
    ]
    return _group_estimates(estimates, alert_budgets)


def compute_metrics(counts: BandCounts, budgets: Sequence[float]) -> Vector:
    """Stack the metrics of `counts` along a last axis: AUC, AUPRC, KS, F1, then three for each of `budgets`."""
    columns = [counts.compute_auc(), counts.compute_auprc(), counts.compute_ks(), counts.compute_f1()]
    for budget in budgets:
        columns += _compute_budget_metrics(counts.compute_recall(budget), counts.prevalence, budget)
    return np.clip(np.stack(columns, axis=-1), 0, 1)


@implements("STA-4")
def _compute_budget_metrics(recall: Vector, prevalence: Vector, budget: float) -> list[Vector]:
    return [recall, recall * prevalence / budget, 2 * recall * prevalence / (budget + prevalence)]


def _build_scales(ranking: Ranking, clusters: Indices | None, budgets: Sequence[float]) -> list[MetricScale]:
    """Return each metric's scale, in the order of `compute_metrics`."""
    positives, negatives = (
        int(rows.sum() if clusters is None else np.count_nonzero(np.bincount(clusters[rows])))
        for rows in (ranking.positive, ~ranking.positive)
    )
    minority_count, prevalence = min(positives, negatives), ranking.counts.prevalence
    scales = [
        MetricScale(minority_count),
        MetricScale(minority_count, bias_multiple=2),
        MetricScale(minority_count, bias_multiple=3, null_scale=_compute_ks_null_scale(ranking, clusters)),
        MetricScale(positives / 2, counted=True),  # near 0, F1 is twice the recall
    ]
    for budget in budgets:
        # A budget below the prevalence caps the recall, and one above it caps the precision.
        best_recall = np.minimum(1, budget / prevalence)
        trials = max(1.0, positives * float(best_recall))
        scales += [
            MetricScale(trials, float(best), counted=True)
            for best in _compute_budget_metrics(best_recall, prevalence, budget)
        ]
    return scales


@implements("STA-8")
def _compute_ks_null_scale(ranking: Ranking, clusters: Indices | None) -> float:
    """Return sqrt(1 / n₊ + 1 / n₋) for the classes' effective sample sizes, by Kish's formula over the units."""
    inverse_size = 0.0
    for rows in (ranking.positive, ~ranking.positive):
        weights = ranking.weights[rows] if clusters is None else np.bincount(clusters[rows], ranking.weights[rows])
        inverse_size += float(np.sum((weights / weights.sum()) ** 2))
    return float(np.sqrt(inverse_size))


def _bootstrap_metrics(
    rankings: list[Ranking], clusters: Indices | None, budgets: Sequence[float], resamples: int, rng: Seed
) -> tuple[Vector, Vector]:
    check_resamples(resamples)
    for budget in budgets:
        check_budget(budget)
    measure = partial(compute_metrics, budgets=budgets)
    replicates = replicate_metrics(
        measure, rankings, clusters=clusters, resamples=resamples, rng=np.random.default_rng(rng)
    )
    return np.array([measure(ranking.counts) for ranking in rankings]), replicates


def _group_estimates(estimates: list[Estimate], budgets: Sequence[float]) -> DetectionMetrics:
    auc, auprc, ks, f1, *budget_estimates = estimates
    at_budgets = tuple(
        BudgetMetrics(float(budget), *budget_estimates[3 * i : 3 * i + 3]) for i, budget in enumerate(budgets)
    )
    return DetectionMetrics(auc, auprc, ks, f1, at_budgets)


def _rank_probabilities(scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, name: str) -> Ranking:
    values = require_finite_vector(scores, name)
    invalid_rows = np.flatnonzero((values < 0) | (values > 1))
    if invalid_rows.size:
        raise ValueError(f"{name}[{invalid_rows[0]}] is {values[invalid_rows[0]]:g}. Give probabilities, from 0 to 1.")
    return rank_scores(values, labels, weights)


def _encode_clusters(clusters: ArrayLike | None, ranking: Ranking) -> Indices | None:
    return None if clusters is None else encode_groups(clusters, "clusters", len(ranking.positive))


def _describe_design(clusters: Indices | None) -> str:
    return "stratified" if clusters is None else "cluster"


def _thin_pr_curve(counts: BandCounts) -> PrecisionRecall:
    has_positives = counts.positives > 0
    recall, precision = (
        counts.true_positives[has_positives] / counts.true_positives[-1],
        counts.true_positives[has_positives] / counts.alerts[has_positives],
    )
    target_recalls = np.concatenate([np.linspace(0, 1, _CURVE_POINTS), np.geomspace(recall[0], 1, _CURVE_POINTS)])
    indices = np.unique(np.searchsorted(recall, np.minimum(target_recalls, recall[-1])))
    return PrecisionRecall(tuple(recall[indices].tolist()), tuple(precision[indices].tolist()))

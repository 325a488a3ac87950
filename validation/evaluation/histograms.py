"""Histograms of scores that determine a `Performance`, and whose size does not depend on the number of negatives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.evaluation.results import CalibrationBin, Performance, ThresholdMetrics
from dpxfin.validation.statistics import ALERT_BUDGETS, BudgetMetrics, Detection, Estimate, evaluate
from dpxfin.validation.statistics.detection import compute_metrics
from dpxfin.validation.statistics.proportions import estimate_proportion
from dpxfin.validation.statistics.ranking import THRESHOLD, BandCounts


@dataclass(frozen=True)
class Resolution:
    """The cost of the intervals. It has no effect on point estimates.

    Attributes:
        pool_count: The number of pools to which units are hashed, a power of two below 2^16.
        level_count: The number of evenly spaced, and of geometrically spaced, ranks of positives that bound the bands.
        resamples: The number of bootstrap resamples.
    """

    pool_count: int
    level_count: int
    resamples: int


TABLE_RESOLUTION = Resolution(pool_count=1024, level_count=64, resamples=1000)
GROUP_RESOLUTION = Resolution(pool_count=256, level_count=16, resamples=300)


@implements("EVA-1")
class ScoreHistogram:
    """Counts one set of rows. The positives are given first, and the negatives are then added in batches.

    Args:
        positive_scores: The scores of all positives.
        positive_units: The hash of each positive's customer, account or row number.
        thresholds: The ascending thresholds of the threshold table, which also bound the calibration bins.
        resolution: The cost of the intervals.
    """

    def __init__(
        self, positive_scores: Vector, positive_units: Hashes, thresholds: Sequence[float], resolution: Resolution
    ) -> None:
        self._thresholds, self._resolution = thresholds, resolution
        descending_scores, level_count = np.sort(positive_scores)[::-1], resolution.level_count
        levels = descending_scores
        if len(levels) > 2 * level_count:
            ranks = np.append(np.linspace(1, len(levels), level_count), np.geomspace(1, len(levels), level_count))
            levels = levels[np.rint(ranks).astype(np.intp) - 1]
        self._exact_edges = _build_band_edges(descending_scores, ())
        self._edges = _build_band_edges(levels, thresholds)
        self._exact_counts = np.zeros((2, len(self._exact_edges)))  # [label, band]
        self._pool_counts = np.zeros((2, resolution.pool_count, len(self._edges)))  # [label, pool, band]
        self._score_sums = np.zeros(len(self._edges))
        unit_sizes = np.unique(positive_units, return_counts=True)[1]
        self._design_effect = float(unit_sizes @ unit_sizes / unit_sizes.sum()) if len(unit_sizes) else 1.0
        self._add_rows(1, positive_scores, positive_units)

    def add_negatives(self, scores: Vector, units: NDArray[np.unsignedinteger]) -> None:
        """Count negatives with these `scores`. Only the low 16 bits of the hashes `units` are read."""
        self._add_rows(0, scores, units)

    def _add_rows(self, label: int, scores: Vector, units: NDArray[np.unsignedinteger]) -> None:
        self._exact_counts[label] += np.diff(np.sort(scores).searchsorted(self._exact_edges), append=len(scores))
        bands, table = self._edges.searchsorted(scores, side="right") - 1, self._pool_counts[label]
        cells = (units & (len(table) - 1)).astype(np.intp) * len(self._edges) + bands
        table += np.bincount(cells, minlength=table.size).reshape(table.shape)
        self._score_sums += np.bincount(bands, scores, minlength=len(self._edges))

    def measure_performance(self) -> Performance:
        """Compute the metrics of the counted rows, of which there must be at least one."""
        min_scores = np.unique([0.0, *self._thresholds])
        starts = self._edges.searchsorted(min_scores)
        negatives, positives = np.add.reduceat(self._pool_counts, starts, axis=2).transpose(0, 2, 1)  # [bin, pool]
        rows, score_sums = negatives + positives, np.add.reduceat(self._score_sums, starts)
        row_count, positive_count = int(rows.sum()), int(positives.sum())

        def estimate_rate(successes: Vector, trials: Vector) -> Estimate:
            return estimate_proportion(successes, trials, design_effect=self._design_effect)

        def measure_threshold(threshold: float) -> ThresholdMetrics:
            alerts, true_positives = (counts[min_scores >= threshold].sum(axis=0) for counts in (rows, positives))
            precision = estimate_rate(true_positives, alerts) if alerts.any() else None
            recall = estimate_rate(true_positives, positives.sum(axis=0)) if positive_count else None
            return ThresholdMetrics(threshold, int(alerts.sum()), int(true_positives.sum()), precision, recall)

        def measure_bin(index: int) -> CalibrationBin:
            count, rate = int(rows[index].sum()), estimate_rate(positives[index], rows[index])
            mean_score = float(score_sums[index]) / count
            return CalibrationBin(float(min_scores[index]), count, int(positives[index].sum()), mean_score, rate)

        return Performance(
            row_count,
            positive_count,
            estimate_rate(positives.sum(axis=0), rows.sum(axis=0)),
            float(score_sums.sum()) / row_count,
            self._measure_detection(row_count, positive_count) if 0 < positive_count < row_count else None,
            tuple(map(measure_threshold, reversed(self._thresholds))),
            tuple(map(measure_bin, np.flatnonzero(rows.any(axis=1)).tolist())),
        )

    def _measure_detection(self, row_count: int, positive_count: int) -> Detection:
        """Bootstrap the pools over the merged bands, then move each interval to the metric of the exact bands."""
        labels, pools, bands = np.nonzero(self._pool_counts)
        weights, resamples = self._pool_counts[labels, pools, bands], self._resolution.resamples
        merged = evaluate(self._edges[bands], labels, weights=weights, clusters=pools, resamples=resamples, rng=0)
        negatives, positives = self._exact_counts[:, ::-1]
        counts = BandCounts(positives, negatives, int(np.count_nonzero(self._exact_edges >= THRESHOLD)))
        exact_values = iter(compute_metrics(counts, ALERT_BUDGETS).tolist())

        def shift_interval(estimate: Estimate) -> Estimate:
            value = next(exact_values)
            low, high = np.clip(np.array([estimate.low, estimate.high]) - estimate.value + value, 0, 1).tolist()
            return replace(estimate, value=value, low=min(value, low if estimate.low else 0.0), high=max(value, high))

        auc, auprc, ks, f1 = map(shift_interval, (merged.auc, merged.auprc, merged.ks, merged.f1))
        budgets = tuple(
            BudgetMetrics(at.budget, *map(shift_interval, (at.recall, at.precision, at.f1))) for at in merged.budgets
        )
        return Detection(auc, auprc, ks, f1, budgets, row_count, positive_count, merged.prevalence, merged.pr_curve)


def _build_band_edges(levels: Vector, thresholds: Sequence[float]) -> Vector:
    """Return the bands' inclusive lower edges, from 0. Each of `levels` gets a band that holds no other score."""
    return np.unique(np.concatenate([[0.0, THRESHOLD], thresholds, levels, np.nextafter(levels, np.inf)]))

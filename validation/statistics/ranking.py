"""Ranking metrics, computed from the weight of each class in each band of scores.

Every formula works along the last axis, so one function serves the point value and thousands of resamples.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.spec import implements
from dpxfin.validation.statistics.estimate import require_finite_vector, require_row_weights

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Indices, Vector

THRESHOLD = 0.5


@dataclass(frozen=True)
class BandCounts:
    """The weight of each class in each band of scores, highest scores first. Rows in one band count as tied.

    Attributes:
        positives: The weight of positives, shape [..., band_count].
        negatives: The weight of negatives, in the same shape.
        flagged_band_count: The number of bands at or above `THRESHOLD`.
    """

    positives: Vector
    negatives: Vector
    flagged_band_count: int

    @cached_property
    def true_positives(self) -> Vector:
        """The weight of the positives up to and including each band."""
        return self.positives.cumsum(axis=-1)

    @cached_property
    def false_positives(self) -> Vector:
        """The weight of the negatives up to and including each band."""
        return self.negatives.cumsum(axis=-1)

    @cached_property
    def alerts(self) -> Vector:
        """The weight of all rows up to and including each band."""
        return self.true_positives + self.false_positives

    @property
    def prevalence(self) -> Vector:
        """The weighted fraction of positives."""
        return self.true_positives[..., -1] / self.alerts[..., -1]

    @implements("STA-1")
    def compute_auc(self) -> Vector:
        """Return the area under the ROC curve."""
        ordered_pairs = np.vecdot(self.negatives, self.true_positives) - np.vecdot(self.negatives, self.positives) / 2
        return np.asarray(ordered_pairs / (self.true_positives[..., -1] * self.false_positives[..., -1]))

    @implements("STA-2")
    def compute_auprc(self) -> Vector:
        """Return the average precision."""
        # A resample can leave the top bands empty; they add nothing.
        precision = self.true_positives / np.maximum(self.alerts, np.finfo(np.float64).tiny)
        return np.asarray(np.vecdot(self.positives, precision) / self.true_positives[..., -1])

    @implements("STA-3")
    def compute_ks(self) -> Vector:
        """Return the Kolmogorov-Smirnov distance between the classes."""
        gaps = (
            self.true_positives / self.true_positives[..., -1:] - self.false_positives / self.false_positives[..., -1:]
        )
        return np.asarray(np.abs(gaps).max(axis=-1))

    @implements("STA-4")
    def compute_recall(self, budget: float) -> Vector:
        """Return the expected recall when the top `budget` fraction is flagged, with random tie-breaking."""
        alert_limit = budget * self.alerts[..., -1:]
        band = np.argmax(self.alerts >= alert_limit, axis=-1, keepdims=True)
        true_positives, alerts, positives, negatives = (
            np.take_along_axis(column, band, axis=-1)
            for column in (self.true_positives, self.alerts, self.positives, self.negatives)
        )
        expected_true_positives = true_positives - (alerts - alert_limit) * positives / (positives + negatives)
        return np.asarray(np.maximum(expected_true_positives[..., 0], 0) / self.true_positives[..., -1])

    @implements("STA-4")
    def compute_f1(self) -> Vector:
        """Return the positive class's F1 at `THRESHOLD`."""
        if self.flagged_band_count == 0:
            return np.zeros(self.positives.shape[:-1])
        last = self.flagged_band_count - 1
        return 2 * self.true_positives[..., last] / (self.alerts[..., last] + self.true_positives[..., -1])


@dataclass(frozen=True)
class Ranking:
    """Validated rows, each assigned to a band of scores.

    Attributes:
        bands: Each row's band index.
        positive: Each row's label.
        weights: Each row's weight.
        flagged_band_count: The number of bands at or above `THRESHOLD`.
    """

    bands: Indices
    positive: NDArray[np.bool_]
    weights: Vector
    flagged_band_count: int

    @cached_property
    def counts(self) -> BandCounts:
        """The weight of each class in each band."""
        cells = np.bincount(2 * self.bands + self.positive, self.weights, minlength=2 * self.bands.max() + 2)
        return BandCounts(cells[1::2].astype(np.float64), cells[::2].astype(np.float64), self.flagged_band_count)


@implements("STA-7")
def rank_scores(scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> Ranking:
    """Assign one band to each positive's score, and one to the negatives between two such scores.

    Args:
        scores: Finite scores, higher for likelier positives.
        labels: Each row's label, 0 or 1. Both classes must occur.
        weights: How many rows each row represents.

    Raises:
        ValueError: An argument violates these conditions, or the lengths differ.
    """
    values = require_finite_vector(scores, "scores")
    positive = _require_binary_labels(labels, len(values))
    order = np.argsort(-values)
    descending = values[order]
    new_level = np.concatenate([[True], descending[1:] != descending[:-1]])
    starts = np.flatnonzero(new_level)
    has_positive = np.logical_or.reduceat(positive[order], starts)
    flagged = descending[starts] >= THRESHOLD
    new_band = np.concatenate([[False], has_positive[1:] | has_positive[:-1] | (flagged[1:] != flagged[:-1])])
    level_bands = new_band.cumsum()
    bands = np.empty(len(values), dtype=np.intp)
    bands[order] = level_bands[new_level.cumsum() - 1]
    checked_weights = np.ones(len(values)) if weights is None else require_row_weights(weights, len(values))
    return Ranking(bands, positive, checked_weights, int(level_bands[flagged].max(initial=-1)) + 1)


def auc(scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """Return the probability that a positive outranks a negative, with a tie counting half.

    Args:
        scores: Finite scores, higher for likelier positives.
        labels: Each row's label, 0 or 1. Both classes must occur.
        weights: How many rows each row represents.

    >>> auc([0.9, 0.4, 0.4, 0.1], [1, 1, 0, 0])
    0.875
    """
    return float(rank_scores(scores, labels, weights).counts.compute_auc())


def auprc(scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """Return the average precision. Random scores give the prevalence.

    Args:
        scores: Finite scores, higher for likelier positives.
        labels: Each row's label, 0 or 1. Both classes must occur.
        weights: How many rows each row represents.
    """
    return float(rank_scores(scores, labels, weights).counts.compute_auprc())


def ks(scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """Return the Kolmogorov-Smirnov distance between the two classes' score distributions.

    Args:
        scores: Finite scores, higher for likelier positives.
        labels: Each row's label, 0 or 1. Both classes must occur.
        weights: How many rows each row represents.
    """
    return float(rank_scores(scores, labels, weights).counts.compute_ks())


def recall_at(scores: ArrayLike, labels: ArrayLike, *, budget: float, weights: ArrayLike | None = None) -> float:
    """Return the expected recall at an alert budget, with random tie-breaking.

    Args:
        scores: Finite scores, higher for likelier positives.
        labels: Each row's label, 0 or 1. Both classes must occur.
        weights: How many rows each row represents.
        budget: The fraction of rows to flag, in (0, 1].
    """
    check_budget(budget)
    return float(rank_scores(scores, labels, weights).counts.compute_recall(budget))


def minority_f1(scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """Return the positive class's F1 when scores of 0.5 or more are flagged, or 0 if none is.

    Args:
        scores: Finite scores, higher for likelier positives.
        labels: Each row's label, 0 or 1. Both classes must occur.
        weights: How many rows each row represents.
    """
    return float(rank_scores(scores, labels, weights).counts.compute_f1())


def check_budget(budget: float) -> None:
    """Raise ValueError unless `budget` is in (0, 1]."""
    if not 0 < budget <= 1:
        raise ValueError(f"The alert budget is {budget}. Give a fraction of rows above 0 and at most 1, such as 0.01.")


def _require_binary_labels(labels: ArrayLike, row_count: int) -> NDArray[np.bool_]:
    values = require_finite_vector(labels, "labels", length=row_count)
    positive: NDArray[np.bool_] = values == 1
    invalid_rows = np.flatnonzero(~positive & (values != 0))
    if invalid_rows.size:
        raise ValueError(f"labels[{invalid_rows[0]}] is {values[invalid_rows[0]]:g}. Labels must be 0 or 1.")
    if positive.all() or not positive.any():
        raise ValueError(
            f"All {row_count:,} labels are {values[0]:g}. Detection metrics need both classes: use more rows."
        )
    return positive

"""The choice between the shared model, local trees and their combinations, by forward validation."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import expit

from dpxfin.models.personalization.boosting import BoostedTrees
from dpxfin.spec.arrays import Indices, Vector

MIN_TRAINING_POSITIVES = 3  # of each class, for fitting trees
MIN_VALIDATION_CLUSTERS = 10  # with positives, for departing from the default candidate
_SPLIT_QUANTILES = (0.4, 0.6, 0.8)  # the starts of two validation folds and of the test rows
# Validation trees get half of the stored trees' labels, and doubling the labels raises AUPRC by about this fraction.
_LEARNING_CURVE_ALLOWANCE = 0.15


class Candidate(BaseModel):
    """One combination: margin = (1 - local_weight) * shared + local_weight * local + correction_weight * correction.

    Attributes:
        name: The description in reports.
        local_weight: The weight of trees that are fitted to the bank's rows alone.
        correction_weight: The weight of trees that are boosted from the shared margin.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    local_weight: float = Field(0.0, ge=0, le=1)
    correction_weight: float = Field(0.0, ge=0, le=1)

    @property
    def weights(self) -> Vector:
        """The weights of the shared, local and correction margins."""
        return np.array([1 - self.local_weight, self.local_weight, self.correction_weight])


SHARED = Candidate(name="the shared model alone")
LOCAL = Candidate(name="local trees alone", local_weight=1)
HALF_CORRECTED = Candidate(name="the shared model with half of the trees' correction", correction_weight=0.5)
EVEN = Candidate(name="50% shared model, 50% local trees", local_weight=0.5)
MOSTLY_LOCAL = Candidate(name="25% shared model, 75% local trees", local_weight=0.75)
CORRECTED = Candidate(name="the shared model corrected by trees", correction_weight=1)
ENSEMBLE = Candidate(name="50% corrected shared model, 50% local trees", local_weight=0.5, correction_weight=0.5)
CANDIDATES = (SHARED, HALF_CORRECTED, CORRECTED, EVEN, ENSEMBLE, MOSTLY_LOCAL, LOCAL)
# The candidate that applies unless validation rejects it, by the minimum number of clusters with positives.
_DEFAULTS = ((0, SHARED), (5, HALF_CORRECTED), (50, ENSEMBLE))


@dataclass(frozen=True)
class TrainingRows:
    """A bank's labelled rows. Every array has row_count entries along its first axis.

    Attributes:
        values: The raw features that the trees read.
        training_values: The same for fitting, where some rows have out-of-date label features.
        labels: Whether each row is positive.
        shared_margins: The shared model's log-odds.
        clusters: Each row's customer, account or own index, numbered from 0.
        sort_keys: Each row's time, or without times a random number that is equal within a cluster.
    """

    values: NDArray[np.float32]
    training_values: NDArray[np.float32]
    labels: NDArray[np.bool_]
    shared_margins: Vector
    clusters: Indices
    sort_keys: Vector

    def count_positive_clusters(self, rows: Indices) -> int:
        """Count the clusters that have a positive among the indices `rows`."""
        return len(np.unique(self.clusters[rows[self.labels[rows]]]))


@dataclass(frozen=True)
class Combination:
    """A candidate with its fitted trees.

    Attributes:
        candidate: The weights.
        local: The trees that are fitted to the bank's rows alone, or None if they are not needed.
        correction: The trees that are boosted from the shared margin, or None if they are not needed.
        margin_shift: The log-odds that calibrate the mean score to the validation rows' prevalence.
    """

    candidate: Candidate
    local: BoostedTrees | None = None
    correction: BoostedTrees | None = None
    margin_shift: float = 0.0

    @classmethod
    def fit(cls, candidate: Candidate, data: TrainingRows, rows: Indices, margin_shift: float = 0.0) -> Self:
        """Fit the trees that `candidate` needs to `data` at the indices `rows`. Too few labels give `SHARED`."""
        if not _has_both_classes(data.labels[rows], MIN_TRAINING_POSITIVES):
            return cls(SHARED)
        arguments = (data.training_values, data.labels, rows)
        return cls(
            candidate,
            BoostedTrees.fit(*arguments) if candidate.local_weight else None,
            BoostedTrees.fit(*arguments, data.shared_margins) if candidate.correction_weight else None,
            margin_shift,
        )

    def compute_terms(self, values: NDArray[np.float32], shared_margins: Vector) -> NDArray[np.float64]:
        """Return the shared, local and correction margins, shape [row_count, 3], with 0 for absent trees."""
        zeros = np.zeros(len(values))
        terms = (zeros if trees is None else trees.compute_margins(values) for trees in (self.local, self.correction))
        return np.column_stack([shared_margins, *terms])

    def compute_margins(self, values: NDArray[np.float32], shared_margins: Vector) -> Vector:
        """Return each row's log-odds from the trees' raw features `values` and the `shared_margins`."""
        return (self.compute_terms(values, shared_margins) * self.candidate.weights).sum(axis=1) + self.margin_shift


@dataclass(frozen=True)
class CandidateScore:
    """One candidate's result on the validation rows.

    Attributes:
        name: The candidate's description.
        auprc: Its average precision.
        gain: Its average precision minus the default candidate's.
        standard_error: The approximate standard error of `gain`, clustered like the rows.
    """

    name: str
    auprc: float
    gain: float
    standard_error: float


@dataclass(frozen=True)
class Selection:
    """The result of `select_candidate`.

    Attributes:
        candidate: The selected candidate.
        default: The candidate that the number of labels alone would select.
        margin_shift: The calibration of `candidate`.
        scores: Each candidate's validation result. Empty if the validation rows have too few positives.
        validation_rows: The indices of the rows on which candidates were compared.
        test_rows: The indices of the last rows, of which the selection read nothing.
    """

    candidate: Candidate
    default: Candidate
    margin_shift: float
    scores: tuple[CandidateScore, ...]
    validation_rows: Indices
    test_rows: Indices


def select_candidate(data: TrainingRows) -> Selection:
    """Select a candidate on the first 80% of the rows.

    The rows from 40% to 60%, and from 60% to 80%, are each scored by trees that are fitted to all rows before them.
    The default candidate depends on the number of clusters with positives. It is replaced by the candidate whose gain
    in average precision most exceeds its standard error, if there is one. Validation understates the stored trees, so a
    candidate that gives trees less weight than the default must also gain 15% of the default's average precision.

    Args:
        data: The bank's rows. Rows with equal `sort_keys` are never separated.

    Returns:
        The selected candidate, with the evidence and the indices of the unused rows.
    """
    bounds = np.quantile(data.sort_keys, _SPLIT_QUANTILES, method="higher")
    is_test = data.sort_keys >= bounds[-1]
    test_rows, cluster_count = np.flatnonzero(is_test), data.count_positive_clusters(np.flatnonzero(~is_test))
    default = [candidate for min_count, candidate in _DEFAULTS if cluster_count >= min_count][-1]
    folds = [
        (np.flatnonzero(data.sort_keys < start), np.flatnonzero((data.sort_keys >= start) & (data.sort_keys < stop)))
        for start, stop in pairwise(bounds)
    ]
    folds = [fold for fold in folds if len(fold[1]) and _has_both_classes(data.labels[fold[0]], MIN_TRAINING_POSITIVES)]
    rows = np.concatenate([test_rows[:0], *(fold_rows for _, fold_rows in folds)])
    labels = data.labels[rows]
    if data.count_positive_clusters(rows) < MIN_VALIDATION_CLUSTERS or labels.all():
        return Selection(default, default, 0.0, (), rows[:0], test_rows)

    def compute_fold_terms(training_rows: Indices, fold_rows: Indices) -> NDArray[np.float64]:
        combination = Combination.fit(ENSEMBLE, data, training_rows)
        return combination.compute_terms(data.values[fold_rows], data.shared_margins[fold_rows])

    terms = np.concatenate([compute_fold_terms(*fold) for fold in folds])
    scores = _score_candidates(terms, labels, data.clusters[rows], default)
    candidate = choose_candidate(scores, default)
    margin_shift = 0.0 if candidate == SHARED else _compute_margin_shift(terms @ candidate.weights, labels)
    return Selection(candidate, default, margin_shift, scores, rows, test_rows)


def choose_candidate(scores: tuple[CandidateScore, ...], default: Candidate) -> Candidate:
    """Apply the rule of `select_candidate` to the validation `scores` of `CANDIDATES`, given the `default`."""
    allowance = _LEARNING_CURVE_ALLOWANCE * scores[CANDIDATES.index(default)].auprc
    lower_bounds = []
    for candidate, score in zip(CANDIDATES, scores, strict=True):
        has_less_tree_weight = (candidate.weights[1:].cumsum() < default.weights[1:].cumsum()).any()
        is_penalized = has_less_tree_weight and candidate.local_weight <= default.local_weight
        lower_bounds.append(score.gain - score.standard_error - allowance * is_penalized)
    return CANDIDATES[np.argmax(lower_bounds)] if max(lower_bounds) > 0 else default


def compute_precisions(margins: Vector, labels: NDArray[np.bool_]) -> Vector:
    """Return the precision at each positive's margin, in row order. Their mean is the average precision.

    >>> compute_precisions(np.array([4.0, 3.0, 2.0, 1.0]), np.array([True, False, False, True]))
    array([1. , 0.5])
    """
    thresholds = margins[labels]
    true_positive_counts = len(thresholds) - np.sort(thresholds).searchsorted(thresholds)
    return np.asarray(true_positive_counts / (len(margins) - np.sort(margins).searchsorted(thresholds)))


def _score_candidates(
    terms: NDArray[np.float64], labels: NDArray[np.bool_], clusters: Indices, default: Candidate
) -> tuple[CandidateScore, ...]:
    """Compare each candidate with `default`. The standard errors treat the positives' precisions as fixed."""
    default_precisions, scores = compute_precisions(terms @ default.weights, labels), []
    for candidate in CANDIDATES:
        precisions = compute_precisions(terms @ candidate.weights, labels)
        gains = precisions - default_precisions
        standard_error = np.linalg.norm(np.bincount(clusters[labels], gains - gains.mean())) / len(gains)
        scores.append(CandidateScore(candidate.name, *map(float, (precisions.mean(), gains.mean(), standard_error))))
    return tuple(scores)


def _compute_margin_shift(margins: Vector, labels: NDArray[np.bool_]) -> float:
    """Solve for the shift at which the mean score equals the prevalence."""
    limit = np.abs(margins).max() + 30
    from scipy.optimize import brentq  # slow to import, and scoring does not need it

    return float(brentq(lambda shift: expit(margins + shift).mean() - labels.mean(), -limit, limit))


def _has_both_classes(labels: NDArray[np.bool_], min_count: int) -> bool:
    return bool(min_count <= labels.sum() <= len(labels) - min_count)

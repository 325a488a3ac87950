"""DP-FedSHAP as printed. Its noise is in floating point and too small for the ε that it names: never release it."""

import math

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms import clip_l2, require_count, require_positive
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix, Vector


@implements("SHP-1")
def undersample_rows(labels: NDArray[np.bool_], generator: np.random.Generator, *, cap: int = 5_000) -> Indices:
    """Draw equally many rows of each class.

    Args:
        labels: The label of each row.
        generator: Source of randomness.
        cap: The maximum number of rows per class.

    Returns:
        Sorted row indices.
    """
    classes = np.flatnonzero(labels), np.flatnonzero(~labels)
    size = min(cap, *map(len, classes))
    return np.sort(np.concatenate([generator.choice(rows, size, replace=False) for rows in classes]))


@implements("SHP-2")
def find_mostly_missing_columns(values: Matrix, *, limit: float = 0.7) -> NDArray[np.bool_]:
    """Return a mask of the columns of `values` that are NaN in more than the fraction `limit` of the rows."""
    return np.asarray(np.isnan(values).mean(axis=0) > limit)


@implements("SHP-2")
def find_constant_columns(values: Matrix) -> NDArray[np.bool_]:
    """Return a mask of the columns of `values` with fewer than two distinct values, ignoring NaN."""
    return np.array([len(np.unique(column[~np.isnan(column)])) < 2 for column in values.T], dtype=bool)


@implements("SHP-2")
def find_collinear_columns(values: Matrix, *, limit: float = 0.9) -> NDArray[np.bool_]:
    """Find the columns that are rank-correlated with an earlier column.

    Args:
        values: Shape [row_count, column_count]. NaN ranks lowest.
        limit: The largest accepted absolute Spearman correlation.

    Returns:
        A mask of the columns.
    """
    ranks = _compute_unit_ranks(np.where(np.isnan(values), -np.inf, values).T)
    return np.asarray((np.triu(np.abs(ranks @ ranks.T), k=1) > limit).any(axis=0))


@implements("SHP-2", "SHP-9")
def select_top_indices(scores: Vector, count: int) -> Indices:
    """Return the indices of the `count` highest `scores`, highest first. A tie goes to the lower index."""
    return np.argsort(-scores, kind="stable")[:count]


@implements("SHP-3")
def compute_calibration_loss(*, train_auc: float, test_auc: float) -> float:
    """Compute how far `train_auc` and `test_auc` are from the overfitting that the paper's baseline targets.

    >>> compute_calibration_loss(train_auc=0.95, test_auc=0.75)
    0.0
    """
    return abs(train_auc - 0.95) + abs(test_auc - 0.75) + max(0.0, 0.15 - (train_auc - test_auc))


@implements("SHP-6", "SHP-8")
def clip_and_noise(
    vectors: Matrix, generator: np.random.Generator, *, clip_norm: float = 0.8, epsilon: float = 1.2
) -> Matrix:
    """Clip in L2 along the last axis, then add Laplace noise of scale C/ε.

    Args:
        vectors: The attributions.
        generator: Source of randomness.
        clip_norm: The L2 bound C.
        epsilon: The nominal ε.

    Returns:
        The noised vectors.
    """
    scale = clip_norm / require_positive("epsilon", epsilon)
    return clip_l2(vectors, clip_norm=clip_norm) + generator.laplace(scale=scale, size=np.shape(vectors))


@implements("SHP-7")
def compute_attribution_epsilon(*, nominal_epsilon: float, features: int) -> float:
    """Compute the true ε of one vector of `features` values that was noised at `nominal_epsilon`.

    >>> round(compute_attribution_epsilon(nominal_epsilon=1.2, features=40), 2)
    15.18
    """
    return 2 * math.sqrt(require_count("features", features)) * require_positive("nominal_epsilon", nominal_epsilon)


@implements("SHP-12")
def sample_mean_response(
    vectors: Matrix, generator: np.random.Generator, *, queries: int, clip_norm: float = 0.8, epsilon: float = 1.2
) -> Matrix:
    """Sample the mean of repeated `clip_and_noise` responses, as a difference of two gamma draws.

    Args:
        vectors: The attributions.
        generator: Source of randomness.
        queries: Number of responses.
        clip_norm: The L2 bound C.
        epsilon: The nominal ε.

    Returns:
        The mean response for each vector.
    """
    scale = clip_norm / require_positive("epsilon", epsilon)
    above, below = generator.gamma(require_count("queries", queries), scale, size=(2, *np.shape(vectors)))
    return np.asarray(clip_l2(vectors, clip_norm=clip_norm) + (above - below) / queries)


@implements("SHP-9")
def compute_global_importance(attributions: Matrix) -> Vector:
    """Return each feature's mean absolute value in `attributions`, shape [row_count, feature_count]."""
    return np.asarray(np.abs(attributions).mean(axis=0))


@implements("SHP-9")
def compute_top_overlap(first: Vector, second: Vector, *, count: int = 10) -> float:
    """Return the fraction of the `count` top features of `first` that are also among those of `second`."""
    return float(np.isin(select_top_indices(first, count), select_top_indices(second, count)).mean())


@implements("SHP-9")
def compute_spearman(first: Vector | Matrix, second: Vector | Matrix) -> Vector:
    """Compute the rank correlation of `first` and `second` along the last axis, or 0 where one is constant.

    >>> float(compute_spearman(np.array([1.0, 2.0, 3.0]), np.array([1.0, 30.0, 20.0])).round(3))
    0.5
    """
    return np.asarray(np.vecdot(_compute_unit_ranks(first), _compute_unit_ranks(second)).clip(-1, 1))


@implements("SHP-10")
def build_attack_features(attributions: Matrix) -> Matrix:
    """Append to each row of `attributions` its L2 norm, its variance and its largest absolute value."""
    derived = np.linalg.norm(attributions, axis=1), attributions.var(axis=1), np.abs(attributions).max(axis=1)
    return np.column_stack([attributions, *derived])


@implements("SHP-10")
def compute_leakage(attack_accuracy: float) -> float:
    """Return the distance of `attack_accuracy` from random guessing."""
    return abs(attack_accuracy - 0.5)


def _compute_unit_ranks(values: Vector | Matrix) -> Matrix:
    """Ranks along the last axis, with ties averaged, centred and scaled to length 1."""
    from scipy.stats import rankdata

    ranks = rankdata(values, axis=-1) - (np.shape(values)[-1] + 1) / 2
    lengths = np.linalg.norm(ranks, axis=-1, keepdims=True)
    return np.asarray(ranks / np.where(lengths > 0, lengths, 1))

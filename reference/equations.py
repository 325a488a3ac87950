"""Equations 1 to 14 of DPxFin (arXiv:2603.19314), one function each, as printed."""

import numpy as np

from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector


@implements("DPX-1")
def clip_update(update: Vector, *, clip_norm: float) -> Vector:
    """Clip `update` along its last axis to the L2 norm `clip_norm`: Δw / max(1, ‖Δw‖ / C).

    >>> clip_update(np.array([3.0, 4.0]), clip_norm=1.0)
    array([0.6, 0.8])
    """
    clipped: Vector = update / np.maximum(1.0, np.linalg.norm(update, axis=-1, keepdims=True) / clip_norm)
    return clipped


@implements("DPX-2")
def add_static_noise(clipped: Vector, normals: Vector, *, noise_multiplier: float, clip_norm: float) -> Vector:
    """Add N(0, (σC)² I) to a clipped update.

    Args:
        clipped: The clipped update.
        normals: Standard normal draws of the same shape.
        noise_multiplier: The noise multiplier σ.
        clip_norm: The L2 bound C.

    Returns:
        The noised update.
    """
    return clipped + noise_multiplier * clip_norm * normals


@implements("DPX-3", "DPX-18")
def adapt_noise_multiplier(noise_factor: float, noise_multiplier: float) -> float:
    """Return σ' = λσ, the product of `noise_factor` and `noise_multiplier`."""
    return noise_factor * noise_multiplier


@implements("DPX-4")
def add_adapted_noise(
    clipped: Vector, normals: Vector, *, noise_factor: float, noise_multiplier: float, clip_norm: float
) -> Vector:
    """Add N(0, (λσC)² I) to a clipped update.

    Args:
        clipped: The clipped update.
        normals: Standard normal draws of the same shape.
        noise_factor: The bank's factor λ.
        noise_multiplier: The noise multiplier σ.
        clip_norm: The L2 bound C.

    Returns:
        The noised update.
    """
    adapted = adapt_noise_multiplier(noise_factor, noise_multiplier)
    return add_static_noise(clipped, normals, noise_multiplier=adapted, clip_norm=clip_norm)


@implements("DPX-5", "DPX-20", "DPX-21")
def compute_distances_to_mean(models: Matrix) -> Vector:
    """Compute each bank's L2 distance from the unweighted mean model.

    Args:
        models: One finite model per bank, shape [bank_count, parameter_count].

    Returns:
        Distances, shape [bank_count].
    """
    distances: Vector = np.linalg.norm(models - models.mean(axis=0), axis=1)
    return distances


@implements("DPX-6")
def compute_consistency_scores(distances: Vector) -> Vector:
    """Compute each bank's consistency score, 1 - d_i / max_j d_j.

    Args:
        distances: Each bank's distance d_i from the mean model, shape [bank_count].

    Returns:
        Scores in [0, 1]. The bank with the largest distance scores 0.

    >>> compute_consistency_scores(np.array([2.0, 1.0, 4.0]))
    array([0.5 , 0.75, 0.  ])
    """
    return 1.0 - distances / float(distances.max())


@implements("DPX-7")
def compute_raw_reputations(scores: Vector) -> Vector:
    """Return this round's `scores` as the reputations, which have no memory of earlier rounds."""
    return scores


@implements("DPX-8")
def normalize_reputations(reputations: Vector) -> Vector:
    """Divide `reputations` by their sum: rep_i / Σ_j rep_j."""
    return reputations / float(reputations.sum())


@implements("DPX-9")
def assign_noise_factors(weights: Vector) -> Vector:
    """Map `weights` to noise factors: 0.2 from the 70th percentile up, 0.5 from the 50th, and otherwise 1."""
    p50, p70 = np.percentile(weights, [50, 70], method="linear")
    return np.where(weights >= p70, 0.2, np.where(weights >= p50, 0.5, 1.0))


@implements("DPX-10")
def compute_weighted_model(models: Matrix, weights: Vector) -> Vector:
    """Return Σ_i rep_i w_i for `models` [bank_count, parameter_count] and `weights` [bank_count]."""
    return weights @ models


@implements("DPX-11", "DPX-25")
def compute_accuracy(*, tp: float, tn: float, fp: float, fn: float) -> float:
    """Return (`tp` + `tn`) / (`tp` + `tn` + `fp` + `fn`), or 0 if there are no rows."""
    return _divide_or_zero(tp + tn, tp + tn + fp + fn)


@implements("DPX-12")
def compute_recall(*, tp: float, fn: float) -> float:
    """Return `tp` / (`tp` + `fn`), or 0 if there are no positives."""
    return _divide_or_zero(tp, tp + fn)


@implements("DPX-13")
def compute_precision(*, tp: float, fp: float) -> float:
    """Return `tp` / (`tp` + `fp`), or 0 if no row is flagged."""
    return _divide_or_zero(tp, tp + fp)


@implements("DPX-14")
def compute_f1_score(*, precision: float, recall: float) -> float:
    """Return the harmonic mean of `precision` and `recall`, or 0 if both are 0."""
    return 2.0 * _divide_or_zero(precision * recall, precision + recall)


def _divide_or_zero(numerator: float, denominator: float) -> float:
    # The paper leaves 0/0 open. A model that flags nothing should score 0, not NaN.
    return numerator / denominator if denominator else 0.0

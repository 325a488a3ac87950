"""The server's part of a round: DPxFin's reputation step, and the R prototype's three aggregation rules."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.reference import equations
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

# Distances closer together than this fraction of the largest differ by rounding alone.
DEGENERATE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ReputationStep:
    """What the server computes from one round's models.

    Attributes:
        weights: The normalized reputations of equation 8.
        noise_factors: The next round's factors of equation 9.
        aggregate: The next model of equation 10.
        distances: The distances of equation 5.
        degenerate: Whether equation 6 or 8 was 0/0, in which case the weights are equal.
    """

    weights: Vector
    noise_factors: Vector
    aggregate: Vector
    distances: Vector
    degenerate: bool


@implements("DPX-A1", "DPX-15")
def reputation_step(models: ArrayLike) -> ReputationStep:
    """Apply equations 5 to 10 to one round.

    Args:
        models: One finite model per bank, shape [bank_count, parameter_count]. Updates give the same weights as models.

    Returns:
        The weights, the next noise factors and the next model.

    Raises:
        ValueError: If `models` is not a finite, non-empty matrix.

    >>> step = reputation_step([[0.0], [1.0], [5.0]])
    >>> step.weights.round(3), step.noise_factors
    (array([0.333, 0.667, 0.   ]), array([0.5, 0.2, 1. ]))
    """
    matrix = _validate_models(models)
    # The weights ignore scale and origin. Scaling by a power of two is exact and keeps the squares in range.
    # Measuring from the first bank keeps the rounding error small beside the distances, however large the models.
    _, exponent = np.frexp(np.abs(matrix).max())
    scaled = np.ldexp(matrix, -exponent)
    distances = equations.compute_distances_to_mean(scaled - scaled[0])
    degenerate = bool(np.ptp(distances) <= DEGENERATE_TOLERANCE * distances.max())
    if degenerate:
        weights, factors = np.full(len(matrix), 1.0 / len(matrix)), np.ones(len(matrix))
    else:
        weights = equations.normalize_reputations(
            equations.compute_raw_reputations(equations.compute_consistency_scores(distances))
        )
        factors = equations.assign_noise_factors(weights)
    with np.errstate(over="ignore"):  # a distance past the largest float is shown as infinite
        distances = np.ldexp(distances, exponent)
    return ReputationStep(weights, factors, _combine_models(matrix, weights), distances, degenerate)


@implements("RPR-4")
def compute_weighted_mean(models: ArrayLike, weights: ArrayLike) -> Vector:
    """Compute the federated average, Σ n_k w_k / Σ n_k.

    Args:
        models: One finite model per bank, shape [bank_count, parameter_count].
        weights: Non-negative n_k, which need not add up to 1.

    Returns:
        The mean model.

    Raises:
        ValueError: If `models` or `weights` has a wrong shape or an invalid value.
    """
    matrix, fractions = _validate_models(models), np.asarray(weights, dtype=np.float64)
    if (
        fractions.shape != (len(matrix),)
        or not np.isfinite(fractions).all()
        or fractions.min() < 0
        or fractions.max() == 0
    ):
        raise ValueError(f"weights must be {len(matrix)} finite numbers, one a bank, none negative and not all zero")
    fractions = fractions / fractions.max()
    return _combine_models(matrix, fractions / fractions.sum())


@implements("RPR-5")
def compute_coordinate_median(models: ArrayLike) -> Vector:
    """Return each parameter's median over `models`, shape [bank_count, parameter_count]."""
    matrix = _validate_models(models)
    return _average_middle_values(matrix, (len(matrix) - 1) // 2)


@implements("RPR-6")
def compute_trimmed_mean(models: ArrayLike, *, trim: float) -> Vector:
    """Compute each parameter's trimmed mean, as R's `mean(x, trim)`.

    Args:
        models: One finite model per bank, shape [bank_count, parameter_count].
        trim: Fraction in [0, 0.5) to remove from each end, rounded down to whole banks.

    Returns:
        The mean of the remaining values.
    """
    matrix = _validate_models(models)
    if not 0 <= trim < 0.5:
        raise ValueError(f"trim is the fraction cut from each end, so it must be at least 0 and below 0.5, not {trim}")
    return _average_middle_values(matrix, int(trim * len(matrix)))


def _validate_models(models: ArrayLike) -> Matrix:
    """The models as a finite float64 matrix with one row a bank."""
    try:
        matrix = np.asarray(models, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError("models must be numbers, in rows of one length: give one row for each bank") from error
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"models must have the shape [banks, parameters], with one or more of each: {matrix.shape}")
    invalid_rows = np.flatnonzero(~np.isfinite(matrix).all(axis=1))
    if invalid_rows.size:
        raise ValueError(f"the model in row {invalid_rows[0]} holds NaN or infinity: leave that bank out of the round")
    return matrix


def _average_middle_values(models: Matrix, trim_count: int) -> Vector:
    middle_values = np.sort(models, axis=0)[trim_count : len(models) - trim_count]
    return _combine_models(middle_values, np.full(len(middle_values), 1.0 / len(middle_values)))


def _combine_models(models: Matrix, weights: Vector) -> Vector:
    # Weights can add up to one rounding error more than 1, which at the largest float would overflow.
    with np.errstate(over="ignore"):
        return np.clip(equations.compute_weighted_model(models, weights), models.min(axis=0), models.max(axis=0))

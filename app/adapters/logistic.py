"""Logistic regression from noised sums: centre the rows, whiten them, then descend the clipped gradient.

Every statistic comes from a `GaussianRun`. The rest is either applied to each row alone, or post-processing.
"""

import math

import numpy as np
from scipy.special import expit, softmax

from dpxfin.accounting.queries.runs import GaussianRun
from dpxfin.mechanisms.sums import IntegerRows
from dpxfin.spec.arrays import Matrix, Vector

_MEAN_WEIGHT, _RADIUS_WEIGHT, _COVARIANCE_WEIGHT = 0.05, 0.02, 0.15
_MOMENTUM = 0.8
_GRADIENT_CLIP_FRACTION = 0.6  # of a whitened row's typical norm
_EXPECTED_WEIGHT = 0.7  # the prior size of a whitened coefficient, which sets how far noisy gradients are followed
_MIN_VARIANCE = 1e-8  # near the variance of rounding a row to integers
_MAX_WHITENED_MAGNITUDE = 64.0


def list_release_weights(step_count: int) -> list[float]:
    """Return each release's fraction of the budget, in the order in which `fit_logistic` makes them."""
    weights = [_MEAN_WEIGHT, _RADIUS_WEIGHT, _COVARIANCE_WEIGHT]
    return [*weights, *[(1 - sum(weights)) / step_count] * step_count]


def fit_logistic(run: GaussianRun, features: Matrix, targets: Matrix, step_count: int) -> tuple[Matrix, Vector]:
    """Fit a binary or multinomial logistic model.

    Args:
        run: A run whose remaining weights are `list_release_weights(step_count)`.
        features: The rows, scaled to [-1, 1], shape [row_count, feature_count].
        targets: One column of 0 and 1 for two classes, or one for each class. A row of NaN adds no gradient.
        step_count: The number of gradient steps.

    Returns:
        The coefficients, shape [target_count, feature_count], and the intercepts.
    """
    row_count, mean = _estimate_mean(run, features)
    centred = IntegerRows.quantize_rows(features - mean, 2.0)
    whitening, typical_norm = _estimate_whitening(run, centred, row_count)
    whitened = np.column_stack([centred.multiply_matrix(whitening), np.ones(len(features))])
    rows = IntegerRows.quantize_rows(whitened, _MAX_WHITENED_MAGNITUDE)
    weights = _descend_gradient(run, rows, targets, row_count, typical_norm, step_count)
    coefficients = weights[:, :-1] @ whitening.T
    return coefficients, weights[:, -1] - coefficients @ mean


def _estimate_mean(run: GaussianRun, features: Matrix) -> tuple[float, Vector]:
    """Return the noised number of rows and their mean."""
    rows = IntegerRows.quantize_rows(np.column_stack([features, np.ones(len(features))]), 1.0)
    (sums,), noise_std = run.release_outer_products(
        np.ones((len(features), 1)), rows, math.sqrt(rows.integers.shape[1])
    )
    row_count = max(sums[-1], noise_std, 1.0)
    return row_count, np.clip(sums[:-1] / row_count, -1, 1)


def _estimate_whitening(run: GaussianRun, rows: IntegerRows, row_count: float) -> tuple[Matrix, float]:
    """Return a matrix that whitens `rows` where their variance exceeds its noise, and a whitened row's typical norm."""
    feature_count = rows.integers.shape[1]
    max_norm = 1.5 * math.sqrt(feature_count)
    norms = IntegerRows.quantize_rows(rows.norms[:, None] * rows.step, max_norm)
    ((norm_sum,),), noise_std = run.release_outer_products(np.ones_like(norms.integers), norms, max_norm)
    radius = min(max((norm_sum + noise_std) / row_count, noise_std / row_count, 1e-4), max_norm)

    sums, noise_std = run.release_outer_products(rows.integers * rows.step, rows, 1.5 * radius**2)
    variances, directions = np.linalg.eigh((sums + sums.T) / (2 * row_count))
    variances = variances.clip(min=0)
    noise_norm = math.sqrt(2 * feature_count) * noise_std / row_count  # the spectral norm of the symmetrized noise
    regularized = variances + max(noise_norm, _MIN_VARIANCE)
    return directions / np.sqrt(regularized), math.sqrt(1 + float(np.sum(variances / regularized)))


def _descend_gradient(
    run: GaussianRun, rows: IntegerRows, targets: Matrix, row_count: float, typical_norm: float, step_count: int
) -> Matrix:
    """Run Nesterov's method, and return the mean of the second half of its iterates."""
    is_binary = targets.shape[1] == 1
    max_learning_rate, clip_norm = 3.0 if is_binary else 1.5, _GRADIENT_CLIP_FRACTION * typical_norm
    weights, velocity, mean_weights = np.zeros((3, targets.shape[1], rows.integers.shape[1]))
    for step in range(step_count):
        logits = rows.multiply_matrix(weights.T)
        residuals = (expit(logits) if is_binary else softmax(logits, axis=1)) - targets
        sums, noise_std = run.release_outer_products(residuals, rows, clip_norm)
        # Over all steps, the noise alone moves a coefficient by about `_EXPECTED_WEIGHT` at most.
        noise_limit = _EXPECTED_WEIGHT * (1 - _MOMENTUM) * row_count / (noise_std * math.sqrt(step_count))
        update = min(max_learning_rate, noise_limit) * sums / row_count
        velocity = _MOMENTUM * velocity - update
        weights = weights + _MOMENTUM * velocity - update
        if step >= step_count // 2:
            mean_weights += weights / (step_count - step_count // 2)
    return mean_weights

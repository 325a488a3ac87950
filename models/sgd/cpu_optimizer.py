"""The optimizer steps in compiled code: one pass over the parameters, with no fused or reordered operation."""

import math

import numpy as np
from numpy.typing import NDArray

from dpxfin.models.sgd.simd import compile_entry_point
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector


@compile_entry_point
def apply_sgd_step(parameters: Vector, sums: NDArray[np.number], step_size: float) -> None:
    """Subtract `sums` times `step_size` from `parameters`, which have the same shape."""
    for index in range(len(parameters)):
        parameters[index] -= sums[index] * step_size


@implements("TRN-8")
@compile_entry_point
def apply_adam_step(
    parameters: Vector,
    sums: NDArray[np.number],
    moments: Matrix,
    gradient_scale: float,
    learning_rate: float,
    mean_correction: float,
    square_correction: float,
) -> None:
    """Update Adam's two `moments` with the gradient `sums` times `gradient_scale`, and move `parameters`."""
    means, mean_squares = moments[0], moments[1]
    for index in range(len(parameters)):
        gradient = sums[index] * gradient_scale
        mean = means[index] + 0.1 * (gradient - means[index])
        mean_square = mean_squares[index] + 0.001 * (gradient * gradient - mean_squares[index])
        means[index], mean_squares[index] = mean, mean_square
        direction = mean / ((math.sqrt(mean_square / square_correction) + 1e-8) * mean_correction)
        parameters[index] -= learning_rate * direction

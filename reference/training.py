"""DP-SGD with every row's gradient written out. It shares no arithmetic with the PyTorch trainer, which it checks.

The model is a ReLU network with one output logit; `hidden=()` is the logistic model. Its parameters are one flat
vector: layer after layer, each a row-major matrix [inputs + 1, outputs] whose last row is the bias.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from dpxfin.mechanisms import require_non_negative, require_positive
from dpxfin.reference.equations import clip_update
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix, Vector

Optimizer = Literal["sgd", "adam"]


def initialize_parameters(inputs: int, *, hidden: Sequence[int], generator: np.random.Generator) -> Vector:
    """Draw parameters uniformly within ±1/√fan_in in each layer, as PyTorch's linear layer does.

    Args:
        inputs: Number of features.
        hidden: Widths of the hidden layers.
        generator: Source of randomness.

    Returns:
        The flat parameter vector.
    """
    shapes = pairwise([inputs, *hidden, 1])
    return np.concatenate(
        [generator.uniform(-1, 1, (fan_in + 1) * fan_out) / np.sqrt(fan_in) for fan_in, fan_out in shapes]
    )


def compute_margins(parameters: Vector, features: Matrix, *, hidden: Sequence[int]) -> Vector:
    """Compute the network's output.

    Args:
        parameters: The flat parameter vector.
        features: Shape [row_count, feature_count].
        hidden: Widths of the hidden layers.

    Returns:
        The logit of each row.
    """
    return _run_forward_pass(split_layers(parameters, features.shape[1], hidden), features)[1]


@implements("DPX-16")
def compute_row_gradients(parameters: Vector, features: Matrix, labels: Vector, *, hidden: Sequence[int]) -> Matrix:
    """Compute the gradient of each row's binary cross-entropy.

    Args:
        parameters: The flat parameter vector.
        features: Shape [row_count, feature_count].
        labels: 0 or 1 for each row.
        hidden: Widths of the hidden layers.

    Returns:
        Gradients, shape [row_count, parameter_count].
    """
    layers = split_layers(parameters, features.shape[1], hidden)
    inputs, logits = _run_forward_pass(layers, features)
    error = (np.exp(-np.logaddexp(0.0, -logits)) - labels)[:, None]  # the sigmoid, without overflow
    gradients = []
    for layer, layer_inputs in zip(layers[::-1], inputs[::-1], strict=True):
        gradients.append((layer_inputs[:, :, None] * error[:, None, :]).reshape(len(features), layer.size))
        error = (error @ layer[:-1].T) * (layer_inputs[:, :-1] > 0)
    return np.hstack(gradients[::-1])


@implements("DPX-16")
def run_local_training(
    parameters: Vector,
    features: Matrix,
    labels: Vector,
    *,
    hidden: Sequence[int],
    batches: Sequence[Indices],
    noise: Matrix,
    noise_multiplier: float,
    clip_norm: float | None,
    expected_batch_size: float,
    learning_rate: float,
    optimizer: Optimizer = "sgd",
) -> Vector:
    """Take one DP-SGD step for each batch.

    Args:
        parameters: The flat parameter vector.
        features: Shape [row_count, feature_count].
        labels: 0 or 1 for each row.
        hidden: Widths of the hidden layers.
        batches: Row indices of each step. An empty batch still gets its noise.
        noise: Standard normal draws, shape [step_count, parameter_count].
        noise_multiplier: The noise multiplier σ.
        clip_norm: The L2 bound C, or None for training without clipping and noise.
        expected_batch_size: The expected batch size.
        learning_rate: The step size.
        optimizer: The update rule. Adam starts with zero moments.

    Returns:
        The trained parameters.

    Raises:
        ValueError: If an argument is out of range or `noise` has a wrong shape.
    """
    if optimizer not in ("sgd", "adam"):
        raise ValueError(f"optimizer must be 'sgd' or 'adam', not {optimizer!r}")
    require_non_negative("noise_multiplier", noise_multiplier)
    require_positive("expected_batch_size", expected_batch_size)
    if clip_norm is not None:
        require_positive("clip_norm", clip_norm)
    elif noise_multiplier:
        raise ValueError("noise is in units of clip_norm: give one, or else a noise_multiplier of 0")
    if np.shape(noise) != (len(batches), len(parameters)):
        raise ValueError(f"noise must have the shape {(len(batches), len(parameters))}, not {np.shape(noise)}")
    parameters = np.array(parameters, dtype=np.float64)
    first, second = np.zeros_like(parameters), np.zeros_like(parameters)
    for step, (batch, normals) in enumerate(zip(batches, np.asarray(noise, dtype=np.float64), strict=True), start=1):
        rows = np.asarray(batch, dtype=np.intp)
        gradients = compute_row_gradients(parameters, features[rows], labels[rows], hidden=hidden)
        if clip_norm is None:
            total = gradients.sum(axis=0)
        else:
            total = clip_update(gradients, clip_norm=clip_norm).sum(axis=0) + noise_multiplier * clip_norm * normals
        direction = total / expected_batch_size
        if optimizer == "adam":
            first = 0.9 * first + (1 - 0.9) * direction
            second = 0.999 * second + (1 - 0.999) * direction**2
            direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        parameters = parameters - learning_rate * direction
    return parameters


def split_layers(parameters: Vector, inputs: int, hidden: Sequence[int]) -> list[Matrix]:
    """Return each layer's matrix as a view of `parameters`, for `inputs` features and `hidden` layer widths."""
    shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise([inputs, *hidden, 1])]
    ends = np.cumsum([rows * columns for rows, columns in shapes])
    if np.shape(parameters) != (ends[-1],):
        raise ValueError(f"{inputs} features and hidden={hidden} need {ends[-1]} parameters: {np.shape(parameters)}")
    return [flat.reshape(shape) for flat, shape in zip(np.split(parameters, ends[:-1]), shapes, strict=True)]


def _run_forward_pass(layers: Sequence[Matrix], features: Matrix) -> tuple[list[Matrix], Vector]:
    """What each layer sees, with a column of ones for its bias, and the logits."""
    inputs, activations = [], features
    for layer in layers:
        inputs.append(np.column_stack([activations, np.ones(len(features))]))
        outputs = inputs[-1] @ layer
        activations = np.maximum(outputs, 0.0)
    return inputs, outputs[:, 0]

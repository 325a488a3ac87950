"""A ReLU network's gradient, and that gradient's own derivatives, by hand and for many restarts at once.

Arrays are [restarts, rows, units]. Every layer's input ends in a constant 1, which a hidden layer passes on through
one extra unit. So biases need no arithmetic of their own. Weights are [inputs, units], or have a copy per restart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec import implements

Array = NDArray[np.floating[Any]]
Layers = Sequence[Array]


@dataclass(frozen=True)
class PassResult:
    """One forward and backward pass.

    Attributes:
        layers: The weights.
        activations: Each layer's input.
        masks: Each hidden layer's ReLU mask.
        output_gradients: The loss's gradient with respect to each layer's output, after clipping.
        probabilities: The predicted class probabilities.
        clip_factors: Each row's clipping factor, or None without clipping.
        clip_norm: The clipping norm, or 0 without clipping.
    """

    layers: Layers
    activations: list[Array]
    masks: list[Array]
    output_gradients: list[Array]
    probabilities: Array
    clip_factors: Array | None
    clip_norm: float

    def compute_gradient(self) -> list[Array]:
        """Return each layer's weight gradient, summed over the rows."""
        return [
            inputs.mT @ output_gradient
            for inputs, output_gradient in zip(self.activations, self.output_gradients, strict=True)
        ]


def multiply_rows(rows: Array, weights: Array) -> Array:
    """Return `rows @ weights`, as one large product if the restarts share their weights."""
    if weights.ndim == 3:
        return rows @ weights
    return (rows.reshape(-1, rows.shape[-1]) @ weights).reshape(*rows.shape[:-1], -1)


def dot_rows(first: Array, second: Array) -> Array:
    """Return the dot products of `first` and `second` along the last axis, which is kept."""
    return np.einsum("...i,...i->...", first, second)[..., None]  # type: ignore[no-any-return]


@implements("TAB-2")
def run_pass(layers: Layers, inputs: Array, targets: Array, clip_norm: float | None) -> PassResult:
    """Run `layers` on `inputs`, and backpropagate the cross-entropy against the one-hot `targets`.

    Each row's gradient is clipped to `clip_norm`, unless that is None.
    """
    activations, masks = [inputs], []
    for weights in layers[:-1]:
        hidden = multiply_rows(activations[-1], weights)
        mask = (hidden > 0).astype(hidden.dtype)
        hidden *= mask
        mask[..., -1] = 0  # the constant is not a parameter
        activations.append(hidden)
        masks.append(mask)
    logits = multiply_rows(activations[-1], layers[-1])
    first = 0.5 + 0.5 * np.tanh(0.5 * (logits[..., :1] - logits[..., 1:]))  # the softmax of two, with no overflow
    probabilities = np.concatenate([first, 1 - first], axis=-1)
    output_gradients = [probabilities - targets]
    for weights, mask in zip(layers[:0:-1], masks[::-1], strict=True):
        output_gradients.insert(0, multiply_rows(output_gradients[0], weights.mT))
        output_gradients[0] *= mask

    factors = None
    if clip_norm is not None:
        squares = sum(dot_rows(a, a) * dot_rows(s, s) for a, s in zip(activations, output_gradients, strict=True))
        factors = clip_norm / np.maximum(squares, clip_norm**2) ** 0.5
        factors[squares <= clip_norm**2] = 1
        for output_gradient in output_gradients:
            output_gradient *= factors
    return PassResult(layers, activations, masks, output_gradients, probabilities, factors, clip_norm or 0.0)


@implements("TAB-4")
def compute_pullback(pass_result: PassResult, direction: Layers, *, to_weights: bool) -> tuple[Array, list[Array]]:
    """Differentiate the inner product of a pass's weight gradient with `direction`.

    Returns:
        The derivative with respect to the inputs, and that with respect to each layer if `to_weights` is true.
    """
    by_gradient = [
        inputs @ layer_direction for inputs, layer_direction in zip(pass_result.activations, direction, strict=True)
    ]
    by_input = [
        output_gradient @ layer_direction.mT
        for output_gradient, layer_direction in zip(pass_result.output_gradients, direction, strict=True)
    ]
    if pass_result.clip_factors is not None:  # a clipped gradient can only turn, so its own direction is projected out
        projection = (
            sum(map(dot_rows, by_gradient, pass_result.output_gradients))
            * (pass_result.clip_factors < 1)
            / pass_result.clip_norm**2
        )
        for depth, (inputs, output_gradient) in enumerate(
            zip(pass_result.activations, pass_result.output_gradients, strict=True)
        ):
            by_gradient[depth] -= projection * dot_rows(inputs, inputs) * output_gradient
            by_input[depth] -= projection * dot_rows(output_gradient, output_gradient) * inputs

    for depth, mask in enumerate(pass_result.masks):
        by_gradient[depth] *= mask
        by_gradient[depth + 1] += multiply_rows(by_gradient[depth], pass_result.layers[depth + 1])
    by_output: Array = pass_result.probabilities * (
        by_gradient[-1] - dot_rows(pass_result.probabilities, by_gradient[-1])
    )
    if pass_result.clip_factors is not None:
        by_output *= pass_result.clip_factors

    by_weights: list[Array] = []
    for depth in reversed(range(len(pass_result.layers))):
        if to_weights:
            by_weights.insert(0, pass_result.activations[depth].mT @ by_output)
            if depth:
                by_weights[0] += by_gradient[depth - 1].mT @ pass_result.output_gradients[depth]
        by_output = multiply_rows(by_output, pass_result.layers[depth].mT)
        by_output += by_input[depth]
        if depth:
            by_output *= pass_result.masks[depth - 1]
    return by_output, by_weights

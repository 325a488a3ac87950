"""The bank under attack: its network, its local training, and how far a candidate's update is from the real one."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.mechanisms.arguments import require_count, require_positive
from dpxfin.spec import implements
from dpxfin.validation.attacks.tableak.passes import Array, Layers, PassResult, compute_pullback, run_pass


@dataclass(frozen=True)
class Victim:
    """A ReLU network with two outputs, and its local training by SGD. The defaults give FedSGD.

    Attributes:
        weights: One matrix per layer, shape [inputs + 1, outputs], whose last row is the bias.
        epochs: The number of passes over the rows.
        batch_size: The number of rows per step, or None for all.
        learning_rate: The step size.
        clip_norm: The bound on each row's gradient norm, or None for no clipping.
    """

    weights: tuple[Array, ...]
    _: KW_ONLY
    epochs: int = 1
    batch_size: int | None = None
    learning_rate: float = 0.01
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        shapes = [np.shape(layer) for layer in self.weights]
        matrices = shapes and all(len(shape) == 2 for shape in shapes)
        if not (matrices and shapes[-1][1] == 2 and all(a[1] + 1 == b[0] for a, b in pairwise(shapes))):
            raise ValueError(f"weights must chain as [inputs + 1, outputs] and end in 2 outputs, not {shapes}")
        require_count("epochs", self.epochs)
        require_positive("learning_rate", self.learning_rate)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)
        if self.clip_norm is not None:
            require_positive("clip_norm", self.clip_norm)

    @classmethod
    def untrained(cls, inputs: int, rng: np.random.Generator, *, hidden: Sequence[int] = (100, 100)) -> Self:
        """Create TabLeak's network for `inputs` features, with `hidden` units and PyTorch's initialization."""
        sizes = pairwise((inputs, *hidden, 2))
        return cls(tuple((rng.uniform(-1, 1, (n + 1, m)) / math.sqrt(n)).astype(np.float32) for n, m in sizes))

    @property
    def inputs(self) -> int:
        """The number of encoded inputs."""
        return len(self.weights[0]) - 1

    @property
    def dtype(self) -> np.dtype[np.floating[Any]]:
        """The floating-point type of the weights."""
        return self.weights[0].dtype

    @cached_property
    def layers(self) -> list[Array]:
        """The weights, with the unit that carries the constant through each hidden layer."""
        layers = _pad_hidden_layers(self.weights)
        for layer in layers[:-1]:
            layer[-1, -1] = 1
        return layers

    def unflatten_update(self, update: ArrayLike) -> list[Array]:
        """Normalize the flat `update` to unit length, and reshape it like `layers`."""
        flat, sizes = np.asarray(update, dtype=np.float64), [layer.size for layer in self.weights]
        if flat.shape != (sum(sizes),) or not np.isfinite(flat).all() or not flat.any():
            raise ValueError(f"update must hold {sum(sizes):,} finite numbers, in the weights' order and not all zero")
        parts = np.split((flat / np.linalg.norm(flat)).astype(self.dtype), np.cumsum(sizes)[:-1])
        return _pad_hidden_layers([part.reshape(layer.shape) for part, layer in zip(parts, self.weights, strict=True)])

    def encode_labels(self, labels: ArrayLike) -> Array:
        """One-hot encode `labels`, which must be 0 or 1 and fill whole batches."""
        classes = np.asarray(labels)
        if classes.ndim != 1 or not len(classes) or not np.isin(classes, (0, 1)).all():
            raise ValueError("labels must hold a 0 or a 1 for each row")
        if len(classes) % (self.batch_size or 1):
            raise ValueError(f"batch_size {self.batch_size} must divide the {len(classes)} rows")
        return np.eye(2, dtype=self.dtype)[classes.astype(np.intp)]

    def update(self, inputs: Array, labels: ArrayLike) -> NDArray[np.float64]:
        """Return the old weights minus the new ones, after training on the encoded `inputs` and `labels` in order."""
        targets = self.encode_labels(labels)
        if inputs.shape != (len(targets), self.inputs):
            raise ValueError(f"inputs must have shape {(len(targets), self.inputs)}, not {inputs.shape}")
        total, _ = self._replay_training(self.append_bias_input(np.tile(inputs, (1, self.epochs, 1))), targets)
        parts = [layer[0, :, : weights.shape[1]].ravel() for layer, weights in zip(total, self.weights, strict=True)]
        return np.concatenate(parts, dtype=np.float64) * self.learning_rate / (self.batch_size or len(targets))

    def append_bias_input(self, inputs: Array) -> Array:
        """Append the constant 1 to each encoded row of `inputs`."""
        return np.concatenate([inputs, np.ones((*inputs.shape[:-1], 1))], axis=-1, dtype=self.dtype)

    @implements("TAB-3", "TAB-4")
    def compute_loss_and_gradient(self, candidates: Array, targets: Array, observed: Layers) -> tuple[Array, Array]:
        """Compute the cosine distance between each restart's update and the observed one.

        Args:
            candidates: The candidate rows, shape [restarts, epochs × rows, inputs + 1].
            targets: The one-hot labels.
            observed: The observed update, from `unflatten_update`.

        Returns:
            Each restart's loss, and its gradient with respect to `candidates`.
        """
        total, steps = self._replay_training(candidates, targets)
        flat = [layer.reshape(len(layer), -1) for layer in total]
        product = sum(vector @ observed_layer.ravel() for vector, observed_layer in zip(flat, observed, strict=True))
        square = np.maximum(sum(np.vecdot(vector, vector) for vector in flat), 1e-30)
        for layer, observed_layer in zip(
            total, observed, strict=True
        ):  # now the loss's derivative, times the update's length
            layer *= (product / square)[:, None, None]
            layer -= observed_layer

        input_gradients: list[Array] = []
        for index in reversed(range(len(steps))):
            input_gradient, curvature = compute_pullback(steps[index], total, to_weights=index > 0)
            input_gradients.insert(0, input_gradient)
            for layer, layer_curvature in zip(total, curvature, strict=False):
                layer -= self.learning_rate / input_gradient.shape[1] * layer_curvature
        input_gradient = input_gradients[0] if len(input_gradients) == 1 else np.concatenate(input_gradients, axis=1)
        input_gradient /= np.sqrt(square)[:, None, None]
        return 1 - product / np.sqrt(square), input_gradient

    @implements("TAB-2")
    def _replay_training(self, candidates: Array, targets: Array) -> tuple[list[Array], list[PassResult]]:
        """The sum of every step's gradient, and each step's pass."""
        size = self.batch_size or len(targets)
        layers, total, steps = self.layers, list[Array](), []
        for start in range(0, candidates.shape[1], size):
            if total:
                rate = self.learning_rate / size
                layers = [layer - rate * gradient_sum for layer, gradient_sum in zip(self.layers, total, strict=True)]
            batch_targets = targets[start % len(targets) :][:size]
            steps.append(run_pass(layers, candidates[:, start : start + size], batch_targets, self.clip_norm))
            gradient = steps[-1].compute_gradient()
            total = [old + new for old, new in zip(total, gradient, strict=True)] if total else gradient
        return total, steps


def _pad_hidden_layers(matrices: Layers) -> list[Array]:
    return [*(np.pad(matrix, ((0, 0), (0, 1))) for matrix in matrices[:-1]), matrices[-1]]

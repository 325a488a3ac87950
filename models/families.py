"""The model families behind one interface. PyTorch is imported only for a user's own module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from threading import Lock
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.blocks import map_row_blocks
from dpxfin.models.explanations.explainer import Explainer
from dpxfin.models.explanations.networks import create_module_explainer, create_network_explainer
from dpxfin.models.explanations.trees import create_forest_explainer
from dpxfin.models.trees.bins import MAX_BINS, Bins, compute_bin_codes
from dpxfin.models.trees.forest import Forest

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Matrix, Vector

_FEATURE_CHUNK_SIZE = 1 << 17  # encoded features per block
_FOREST_CHUNK_SIZE = 1 << 16  # rows per block
_MODULE_LOCK = Lock()


class ModelFamily(Protocol):
    """A trained model of any family. Its margins are log-odds before the correction for class sampling."""

    @property
    def description(self) -> str:
        """A noun phrase for reports, such as "400 boosted trees"."""

    def compute_margins(self, values: NDArray[np.float32]) -> Vector:
        """Return each row's margin from the raw features `values`, shape [row_count, input_count]."""

    def create_explainer(self, coalition_seed: int) -> Explainer:
        """Return a Shapley explainer. `coalition_seed` selects the coalitions if they are too many to enumerate."""


@dataclass(frozen=True)
class ForestModel:
    """Boosted trees.

    Attributes:
        encoding: The bins of each input.
        forest: The trees. The first is constant.
        input_count: The number of inputs.
    """

    encoding: Encoding
    forest: Forest
    input_count: int

    @property
    def description(self) -> str:
        return f"{len(self.forest) - 1:,} boosted trees"

    @cached_property
    def bin_edges(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Each bin's lower and upper edge, shape [input_count, MAX_BINS]. Bin 0 and absent bins have infinite ones."""
        starts, stops = np.full((2, self.input_count, MAX_BINS), np.inf, dtype=np.float32)
        for index in range(self.input_count):
            bins = Bins.from_encoding(self.encoding, index)
            starts[index, 1 : 1 + len(bins.starts)], stops[index, 1 : 1 + len(bins.stops)] = bins.starts, bins.stops
        return starts, stops

    def compute_margins(self, values: NDArray[np.float32]) -> Vector:
        if len(values) == 1:
            return self._compute_row_margin(values[0])
        return map_row_blocks(
            lambda block: self.forest.compute_margins(compute_bin_codes(block, self.encoding)),
            values,
            _FOREST_CHUNK_SIZE,
        )

    def _compute_row_margin(self, row: NDArray[np.float32]) -> Vector:
        """Vectorize over the bins instead of the rows. The additions are in the same order, so the result is equal."""
        starts, stops = self.bin_edges
        counts = (row[:, None] >= starts).sum(axis=1)
        codes, margin = (counts * (row < stops[np.arange(len(row)), counts])).tolist(), 0.0
        for (first, second), table in self.forest.tables.items():
            margin += table.item(codes[first], codes[second])
        return np.array([margin])

    def create_explainer(self, coalition_seed: int) -> Explainer:
        return create_forest_explainer(self.forest, self.encoding, self.input_count)


@dataclass(frozen=True)
class NetworkModel:
    """A ReLU network. With one layer it is the logistic model.

    Attributes:
        encoding: The mapping from raw features to the network's features.
        layers: One matrix per layer, shape [inputs + 1, outputs], whose last row is the bias.
    """

    encoding: Encoding
    layers: list[Matrix]

    @classmethod
    def from_flat(cls, encoding: Encoding, parameters: Vector, hidden: tuple[int, ...]) -> Self:
        """Split the flat `parameters` into layers with `hidden` units each.

        Raises:
            ValueError: The number of parameters does not match `encoding` and `hidden`.
        """
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise((encoding.width, *hidden, 1))]
        ends = np.cumsum([row_count * column_count for row_count, column_count in shapes])
        if parameters.shape != (ends[-1],):
            raise ValueError(f"parameters must have shape ({ends[-1]},) for hidden={hidden}, got {parameters.shape}")
        parts = np.split(parameters, ends[:-1])
        return cls(encoding, [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)])

    @property
    def description(self) -> str:
        widths = ", ".join(str(layer.shape[1]) for layer in self.layers[:-1])
        return f"a ReLU network with {widths} hidden units" if widths else "a logistic model"

    def forward(self, features: NDArray[np.float32]) -> Vector:
        """Return each row's margin from the encoded `features`, shape [row_count, feature_count]."""
        outputs: NDArray[np.floating] = features
        for depth, layer in enumerate(self.layers):
            # Adding the bias after the product would change the rounding of stored models' scores.
            is_column_major = outputs.flags.f_contiguous and layer.shape[1] > 1  # which saves a transposition
            activations = np.empty((len(features), len(layer)), order="F" if is_column_major else "C")
            np.maximum(outputs, 0.0 if depth else -np.inf, out=activations[:, :-1])
            activations[:, -1] = 1.0
            outputs = activations @ layer
        return np.asarray(outputs[:, 0], dtype=np.float64)

    def compute_margins(self, values: NDArray[np.float32]) -> Vector:
        def compute_block(block: NDArray[np.float32]) -> Vector:
            return self.forward(self.encoding.compute_features(np.asfortranarray(block)))

        return map_row_blocks(compute_block, values, _choose_block_size(self.encoding))

    def create_explainer(self, coalition_seed: int) -> Explainer:
        return create_network_explainer(self.forward, self.layers, self.encoding, coalition_seed)


@dataclass(frozen=True)
class ModuleModel:
    """A user's PyTorch module. It is called from one thread at a time, since it may not be thread-safe.

    Attributes:
        encoding: The mapping from raw features to the module's features.
        forward: The function from encoded features to margins.
    """

    encoding: Encoding
    forward: Callable[[NDArray[np.float32]], Vector]

    @property
    def description(self) -> str:
        return "a custom PyTorch module"

    def compute_margins(self, values: NDArray[np.float32]) -> Vector:
        block_size = _choose_block_size(self.encoding)
        with _MODULE_LOCK:
            return map_row_blocks(
                lambda block: self.forward(self.encoding.compute_features(block)), values, block_size, parallel=False
            )

    def create_explainer(self, coalition_seed: int) -> Explainer:
        return create_module_explainer(self.forward, self.encoding, coalition_seed)


def _choose_block_size(encoding: Encoding) -> int:
    return max(64, _FEATURE_CHUNK_SIZE // encoding.width)

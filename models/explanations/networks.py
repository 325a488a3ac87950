"""Shapley values of networks. Features are centered, so an input at the background has features of 0.

Every matrix product here is a stack of equally shaped products, one per row. One product over all rows would round
a row's result differently depending on its index in the batch, so adding a row could change the others' attributions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.blocks import map_row_blocks
from dpxfin.models.explanations.coalitions import sample_coalitions
from dpxfin.models.explanations.explainer import Explainer
from dpxfin.spec import implements

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Matrix

type RowFunction = Callable[[NDArray[np.float32]], NDArray[np.float64]]

_BLOCK_SIZE = 1 << 19  # floats that are prepared at once
_TILE_SIZE = 1 << 17  # floats of one forward pass, which should stay in cache


@implements("EXP-1")
def create_network_explainer(
    forward: RowFunction, layers: Sequence[Matrix], encoding: Encoding, coalition_seed: int
) -> Explainer:
    """Create the explainer of a logistic model or a ReLU network.

    The first layer is linear, so each input's term in it is computed once and reused for every coalition.

    Args:
        forward: The function from encoded features to margins.
        layers: One matrix per layer, shape [inputs + 1, outputs], whose last row is the bias.
        encoding: The mapping from raw features to the network's features.
        coalition_seed: Selects the coalitions, if there are too many to enumerate.
    """
    first_layer, *later_layers = layers
    player_features = [np.flatnonzero(encoding.sources == source) for source in np.unique(encoding.sources)]
    player_count = len(player_features)
    block_size = max(1, _BLOCK_SIZE // max(encoding.width, player_count * first_layer.shape[1]))

    def compute_terms(features: NDArray[np.float32]) -> list[Matrix]:
        """Return each player's term in the first layer, shape [row_count, unit_count]."""
        rows = features.astype(np.float64)[:, None]
        return [(rows.take(indices, axis=2) @ first_layer[indices])[:, 0] for indices in player_features]

    if not later_layers:
        return _build_explainer(
            forward, lambda features: np.hstack(compute_terms(features)), encoding, block_size, exact=True
        )
    coalitions = sample_coalitions(player_count, np.random.default_rng(coalition_seed))
    masks = np.vstack([coalitions.members.T, np.ones(len(coalitions.members))])  # the last row selects the bias
    tile_size = max(1, _TILE_SIZE // (masks.shape[1] * max(layer.shape[1] for layer in layers)))

    def compute_values(features: NDArray[np.float32]) -> Matrix:
        parts = compute_terms(features)
        terms = np.stack([*parts, np.broadcast_to(first_layer[-1], parts[0].shape)], axis=2)
        shapley_values = np.empty((len(features), player_count))
        for start in range(0, len(terms), tile_size):
            units = np.ascontiguousarray(terms[start : start + tile_size]) @ masks  # [rows, units, coalitions]
            for layer in later_layers:
                units = layer[:-1].T @ np.maximum(units, 0, out=units) + layer[-1][:, None]
            shapley_values[start : start + tile_size] = (units @ coalitions.to_values)[:, 0]
        return shapley_values

    return _build_explainer(forward, compute_values, encoding, block_size, exact=coalitions.exact)


@implements("EXP-1")
def create_module_explainer(forward: RowFunction, encoding: Encoding, coalition_seed: int) -> Explainer:
    """Create the explainer of a black-box model, which is evaluated on every coalition of every row.

    Args:
        forward: The function from encoded features to margins. It is called from one thread.
        encoding: The mapping from raw features to the model's features.
        coalition_seed: Selects the coalitions, if there are too many to enumerate.
    """
    players, feature_players = np.unique(encoding.sources, return_inverse=True)
    coalitions = sample_coalitions(len(players), np.random.default_rng(coalition_seed))
    masks = coalitions.members[:, feature_players].astype(np.float32)

    def compute_values(features: NDArray[np.float32]) -> Matrix:
        return np.array([forward(masks * row) @ coalitions.to_values for row in features])

    block_size = max(1, _BLOCK_SIZE // encoding.width)
    return _build_explainer(forward, compute_values, encoding, block_size, exact=coalitions.exact, parallel=False)


def _build_explainer(
    forward: RowFunction,
    compute_values: RowFunction,
    encoding: Encoding,
    block_size: int,
    *,
    exact: bool,
    parallel: bool = True,
) -> Explainer:
    """Wrap `compute_values`, which covers the inputs that have features. Every other input gets 0."""
    players = np.unique(encoding.sources)

    def compute_attributions(values: NDArray[np.float32]) -> Matrix:
        results = map_row_blocks(
            lambda block: compute_values(encoding.compute_features(block)), values, block_size, parallel=parallel
        )
        attributions = np.zeros(values.shape)
        attributions[:, players] = results.reshape(len(values), len(players))
        return attributions

    (base,) = forward(np.zeros((1, encoding.width), dtype=np.float32))
    return Explainer(float(base), compute_attributions, exact)

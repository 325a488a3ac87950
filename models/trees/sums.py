"""A bank's side of boosting: exact leaf sums, to which one unit adds a vector of L2 norm at most 1 per tree."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.trees.bins import MAX_BINS, BinCodes, Bins
from dpxfin.models.trees.forest import TREE_SIZE, Forest, get_fitted_trees
from dpxfin.spec import implements

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Vector

_MAX_MARGIN, _STEPS_PER_UNIT = 16, 64  # margins are clamped to ±16 and rounded to multiples of 1/64
_GRID = 2.0**-20  # sums of up to 2**33 multiples of it are exact in float64


def compute_response_size(new_tree_count: int) -> int:
    """Return the response length for `new_tree_count` trees: two sums per possible leaf, reachable or not."""
    return new_tree_count * 2 * MAX_BINS


@cache
@implements("TRE-3")
def tabulate_row_contributions() -> Vector:
    """Tabulate every contribution that a row can make to a leaf.

    A margin only selects an entry, so a norm bound on this table holds for any forest.

    Returns:
        A read-only array indexed by [gradient or Hessian, label, rounded margin].
    """
    probability = 1 / (
        1 + np.exp(-np.arange(-_MAX_MARGIN * _STEPS_PER_UNIT, _MAX_MARGIN * _STEPS_PER_UNIT + 1) / _STEPS_PER_UNIT)
    )
    hessian = probability * (1 - probability)
    # The weight ignores the label, which keeps the scores calibrated. Clipping each row would not.
    weight = (1 - _GRID) / np.hypot(np.maximum(probability, 1 - probability), hessian)
    pairs = np.trunc(np.array([[probability, probability - 1], [hessian, hessian]]) * weight / _GRID) * _GRID
    pairs.flags.writeable = False
    return np.asarray(pairs)


@implements("TRE-4")
def validate_forest_request(
    flat: Vector, encoding: Encoding, *, input_count: int, new_tree_count: int, max_tree_count: int
) -> None:
    """Check a coordinator's forest and encoding without reading any row.

    If this returns, binning any rows with `encoding` and computing their leaf sums raises no exception and emits no
    warning. The sums are then exact, and one unit changes each new tree's sums by at most 1 in L2 norm.

    Args:
        flat: The serialized forest, which ends in the round's new trees.
        encoding: The encoding that holds each input's bins.
        input_count: The number of inputs in the bank's table.
        new_tree_count: The planned number of trees per round.
        max_tree_count: The limit on all trees in `flat`, which bounds the bank's work.

    Raises:
        ValueError: The forest or the encoding is malformed or exceeds a limit.
    """
    if flat.size > max_tree_count * TREE_SIZE:
        raise ValueError(f"forest must have at most {max_tree_count:,} trees, got {flat.size / TREE_SIZE:,g}")
    get_fitted_trees(flat, new_tree_count)
    Forest.from_flat(flat, input_count)
    if encoding.shapes.dtype != np.float32:
        raise ValueError(f"encoding's shapes must be float32, got {encoding.shapes.dtype}")
    if encoding.sources.max() >= input_count:
        raise ValueError(f"encoding's sources must be in [0, {input_count}), got {encoding.sources.max()}")
    for input_index in range(input_count):
        Bins.from_encoding(encoding, input_index)


class BoostedRows:
    """One bank's binned rows. Margins are cached, so a forest that extends the last one costs only its new trees.

    Args:
        codes: Bin indices, shape [input_count, row_count].
        labels: Labels, shape [row_count].
        unit_indices: Each row's account or customer, ascending, if that is the unit whose contribution is bounded.
    """

    def __init__(
        self, codes: BinCodes, labels: NDArray[np.bool_], unit_indices: NDArray[np.intp] | None = None
    ) -> None:
        self._codes, self._labels, self._unit_indices = codes, labels, unit_indices
        self._fitted, self._margins = np.empty(0), np.zeros(len(labels))

    @implements("TRE-4")
    def compute_leaf_sums(self, flat: Vector, new_tree_count: int) -> Vector:
        """Sum the rows' gradients and Hessians in each leaf of the new trees, exactly.

        Args:
            flat: The serialized forest. The trees before the new ones determine the margins.
            new_tree_count: The number of new trees at the end of `flat`.

        Returns:
            Gradient and Hessian sums, shape [new_tree_count, 2, 65].

        Raises:
            ValueError: `flat` is malformed. This depends on no row.
        """
        fitted = get_fitted_trees(flat, new_tree_count)
        structures = Forest.from_flat(flat[len(fitted) :], len(self._codes))
        self._update_margins(fitted)
        table = tabulate_row_contributions()
        steps = np.rint(self._margins.clip(-_MAX_MARGIN, _MAX_MARGIN) * _STEPS_PER_UNIT).astype(np.intp)
        pairs = table.reshape(2, -1).take(steps + _MAX_MARGIN * _STEPS_PER_UNIT + self._labels * table.shape[2], axis=1)
        leaf_indices = (structures.route_rows(tree_index, self._codes) for tree_index in range(new_tree_count))
        if self._unit_indices is not None:
            from dpxfin.models.trees.unit_sums import sum_clipped_units  # Numba is slow to import

            return np.array([sum_clipped_units(leaves, pairs, self._unit_indices) for leaves in leaf_indices])
        return np.array(
            [[np.bincount(leaves, terms, MAX_BINS) for terms in pairs] for leaves in leaf_indices], dtype=np.float64
        )

    def _update_margins(self, fitted: Vector) -> None:
        cached_size = len(self._fitted) if np.array_equal(fitted[: len(self._fitted)], self._fitted) else 0
        added = Forest.from_flat(fitted[cached_size:], len(self._codes))
        if not cached_size:
            self._margins[:] = 0
        for tree_index in range(len(added)):
            self._margins += added.leaves[tree_index].take(added.route_rows(tree_index, self._codes))
        self._fitted = fitted.copy()

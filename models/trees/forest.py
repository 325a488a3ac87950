"""A forest of two-level trees, and the flat array in which it is sent and stored."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from dpxfin.models.trees.bins import MAX_BINS, BinCodes
from dpxfin.spec import implements

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Indices, Vector

TREE_SIZE = 2 + 3 * MAX_BINS  # floats in the flat form
_MAX_LEAF_VALUE = 1e3


@dataclass(frozen=True)
class Forest:
    """Two-level trees. Each level maps one input's bin to an offset, and the two offsets sum to a leaf index.

    Attributes:
        inputs: The input index of each level, shape [tree_count, 2].
        branches: The offset for each bin, shape [tree_count, 2, 65]. A tree on one input has a second level of zeros.
        leaves: Each leaf's contribution to the margin, shape [tree_count, 65].
    """

    inputs: Indices
    branches: BinCodes
    leaves: Vector

    def __len__(self) -> int:
        return len(self.leaves)

    def to_flat(self) -> Vector:
        """Serialize the forest as `TREE_SIZE` values per tree: inputs, branches, leaves."""
        return np.column_stack([self.inputs, self.branches.reshape(len(self), 2 * MAX_BINS), self.leaves]).ravel()

    @classmethod
    def from_flat(cls, flat: Vector, input_count: int) -> Self:
        """Parse and validate a serialized forest. No row is read.

        Args:
            flat: `TREE_SIZE` values per tree.
            input_count: The number of inputs that the trees may read.

        Raises:
            ValueError: The array is malformed, or an index or a leaf value is out of range.
        """
        if flat.dtype != np.float64 or flat.ndim != 1 or len(flat) % TREE_SIZE:
            raise ValueError(
                f"forest must be a float64 vector of {TREE_SIZE} values per tree, got {flat.dtype} {flat.shape}"
            )
        if not np.isfinite(flat).all():
            raise ValueError("forest must hold only finite values")
        input_indices, offsets, leaves = np.split(flat.reshape(-1, TREE_SIZE), [2, 2 + 2 * MAX_BINS], axis=1)
        branches = offsets.reshape(-1, 2, MAX_BINS)
        if not _are_indices(input_indices, input_count):
            raise ValueError(f"forest's input indices must be integers in [0, {input_count})")
        if not (_are_indices(branches, MAX_BINS) and _are_indices(branches.max(axis=2).sum(axis=1), MAX_BINS)):
            raise ValueError(f"forest's branches must be integers that sum to a leaf index in [0, {MAX_BINS})")
        if (np.abs(leaves) > _MAX_LEAF_VALUE).any():
            raise ValueError(f"forest's leaves must be within ±{_MAX_LEAF_VALUE:g}, got ±{np.abs(leaves).max():g}")
        return cls(input_indices.astype(np.intp), branches.astype(np.uint8), leaves)

    def route_rows(self, tree_index: int, codes: BinCodes) -> Indices:
        """Return each row's leaf index in tree `tree_index`, from bin indices `codes`, [input_count, row_count]."""
        (first, second), branches = self.inputs[tree_index], self.branches[tree_index].astype(np.intp)
        leaves: Indices = branches[0].take(codes[first])
        if branches[1].any():
            leaves += branches[1].take(codes[second])
        return leaves

    @cached_property
    def tables(self) -> dict[tuple[int, int], Vector]:
        """The sum of all trees on each pair of inputs, as a table over their bins. One input uses the diagonal."""
        tables: dict[tuple[int, int], Vector] = {}
        for (first, second), branches, leaves in zip(self.inputs.tolist(), self.branches, self.leaves, strict=True):
            table = leaves[branches[0][:, None] + branches[1]]
            pair = min(first, second), max(first, second)
            tables[pair] = tables.get(pair, 0) + (table if first <= second else table.T)
        return tables

    @implements("TRE-2")
    def compute_margins(self, codes: BinCodes) -> Vector:
        """Return each row's sum of leaf values, from bin indices `codes`, [input_count, row_count]."""
        margins = np.zeros(codes.shape[1])
        for (first, second), table in self.tables.items():
            margins += table.take(codes[first].astype(np.intp) * MAX_BINS + codes[second])
        return margins


def get_fitted_trees(flat: Vector, new_tree_count: int) -> Vector:
    """Return the fitted trees of the flat forest `flat`: all but the last `new_tree_count`, which have no leaves yet.

    Raises:
        ValueError: `flat` is not a vector of at least `new_tree_count` trees.
    """
    if flat.ndim != 1 or not 0 < new_tree_count * TREE_SIZE <= len(flat):
        raise ValueError(f"forest must end in the round's {new_tree_count} new trees, got shape {flat.shape}")
    return flat[: -new_tree_count * TREE_SIZE]


def _are_indices(values: Vector, stop: int) -> bool:
    return bool(((values >= 0) & (values < stop) & (values == np.floor(values))).all())

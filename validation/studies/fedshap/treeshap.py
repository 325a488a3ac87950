"""Path-dependent TreeSHAP for XGBoost's trees, vectorized over rows.

The values equal XGBoost's `pred_contribs`, which the study checks on every run. That routine processes one row at a
time at a cost per leaf that is quadratic in the depth, which takes minutes on the paper's trees of depth 20.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix
from dpxfin.validation.studies.fedshap.forests import FeatureMatrix, XGBoostForest, XGBoostTree

_FLOAT_CHUNK_SIZE = 1 << 21
type _Floats = NDArray[np.float32]


@dataclass(frozen=True)
class _TreeLevel:
    """The nodes at one depth: every left child, then every right child.

    The edge into a node tests one feature. A row is in one of three states at that edge: it has passed every test of
    the feature on the path, it fails for the first time here, or it failed earlier.
    """

    nodes: Indices
    parent_nodes: Indices
    parent_indices: Indices  # of `parent_nodes` within the level above
    previous_edges: Indices  # the nearest ancestor edge that tests the same feature, or the root
    factors: _Floats  # [node, quadrature point, state]: the edge's factor in the path polynomial
    attribution_weights: _Floats  # [node, state, quadrature point]; the third state has weight 0 and is omitted
    feature_indicators: _Floats  # [feature, parent]: 1 where the parent splits on the feature


@implements("SHP-5")
def compute_tree_shap(forest: XGBoostForest, rows: FeatureMatrix) -> tuple[Matrix, float]:
    """Compute the TreeSHAP attributions of each row.

    Args:
        forest: The model to explain.
        rows: The rows to explain, shape [row_count, feature_count].

    Returns:
        The attributions, shaped like `rows`, and the base value. Together they sum to each row's margin.
    """
    columns = np.ascontiguousarray(rows.T, dtype=np.float32)
    attributions, base_value = np.zeros(columns.shape), forest.base_margin
    for tree in forest.trees:
        base_value += float(tree.values @ tree.cover) / float(tree.cover[0])
        if levels := _build_levels(tree, len(columns)):
            chunk_size = max(16, _FLOAT_CHUNK_SIZE // (len(tree.left) * levels[0].factors.shape[1]))
            for start in range(0, len(rows), chunk_size):
                chunk = slice(start, start + chunk_size)
                attributions[:, chunk] += _explain_tree(tree, levels, columns[:, chunk])
    return attributions.T.copy(), base_value


def _traverse_levels(tree: XGBoostTree, feature_count: int) -> Iterator[tuple[Indices, Indices, Indices, Indices, int]]:
    """Yield each `_TreeLevel`'s first four fields, and the maximum number of distinct features on a path to it."""
    nodes, last_edges = np.zeros(1, dtype=np.intp), np.zeros((1, feature_count), dtype=np.intp)
    while len(parent_indices := np.flatnonzero(tree.left[nodes] >= 0)):
        parent_nodes = nodes[parent_indices]
        nodes = np.concatenate([tree.left[parent_nodes], tree.right[parent_nodes]])
        last_edges = last_edges[np.tile(parent_indices, 2)]
        tested_cells = np.arange(len(nodes)), np.tile(tree.feature[parent_nodes], 2)
        previous_edges = last_edges[tested_cells]
        last_edges[tested_cells] = nodes
        yield nodes, parent_nodes, parent_indices, previous_edges, int(np.count_nonzero(last_edges, axis=1).max())


def _build_levels(tree: XGBoostTree, feature_count: int) -> list[_TreeLevel]:
    """Precompute the tables that do not depend on the explained rows."""
    if not (traversal := list(_traverse_levels(tree, feature_count))):
        return []
    # A path over d features gives a polynomial of degree d - 1, which (d + 1) // 2 points integrate exactly.
    points, weights = np.polynomial.legendre.leggauss((max(level[-1] for level in traversal) + 1) // 2)
    points, weights = (points + 1) / 2, weights / 2
    cover_fractions, levels = np.ones((len(tree.left), 1)), []
    for nodes, parent_nodes, parent_indices, previous_edges, _ in traversal:
        previous_fraction = cover_fractions[previous_edges]
        fraction = previous_fraction * (tree.cover[nodes] / np.tile(tree.cover[parent_nodes], 2))[:, None]
        cover_fractions[nodes] = fraction
        fail_term = fraction * (1 - points)
        pass_term, previous_term = fail_term + points, previous_fraction * (1 - points) + points
        by_state = pass_term / previous_term, fail_term / previous_term, fraction / previous_fraction
        factors = np.stack(np.broadcast_arrays(*by_state), axis=2)
        edge_weights = np.stack(np.broadcast_arrays((1 - fraction) / pass_term, -1 / (1 - points)), axis=1)
        # The previous edge on this feature already counted these leaves, so its term is subtracted.
        edge_weights = (edge_weights - ((1 - previous_fraction) / previous_term)[:, None]) * weights
        indicators = np.arange(feature_count)[:, None] == tree.feature[parent_nodes]
        tables = (table.astype(np.float32) for table in (factors, edge_weights, indicators))
        levels.append(_TreeLevel(nodes, parent_nodes, parent_indices, previous_edges, *tables))
    return levels


def _explain_tree(tree: XGBoostTree, levels: list[_TreeLevel], columns: _Floats) -> _Floats:
    """Multiply the path polynomials from the root down, then accumulate attributions from the leaves up."""
    row_count, point_count = columns.shape[1], levels[0].factors.shape[1]
    passes_tests = np.ones((len(tree.left), row_count), dtype=bool)
    polynomials, stack = np.ones((1, point_count, row_count), dtype=np.float32), []
    for level in levels:
        values = columns[tree.feature[level.parent_nodes]]
        goes_left = values < tree.threshold[level.parent_nodes, None]
        goes_left |= np.isnan(values) & tree.default_left[level.parent_nodes, None]
        passed_before = passes_tests[level.previous_edges]
        passes_tests[level.nodes] = passes = passed_before & np.concatenate([goes_left, ~goes_left])
        states = np.empty((len(passes), 3, row_count), dtype=np.float32)
        states[:, 0], states[:, 1], states[:, 2] = passes, passed_before ^ passes, ~passed_before
        parent_polynomials, polynomials = polynomials[level.parent_indices], level.factors @ states
        polynomials.reshape(2, *parent_polynomials.shape)[...] *= parent_polynomials
        stack.append((level, states, polynomials))

    attributions, subtree_sums = np.zeros(columns.shape, dtype=np.float32), None
    for level, states, polynomials in reversed(stack):
        polynomials *= tree.values[level.nodes, None, None].astype(np.float32)
        if subtree_sums is not None:
            polynomials[subtree_sums[0]] = subtree_sums[1]
        contributions = level.attribution_weights @ polynomials
        contributions *= states[:, :2]
        parent_count = len(level.parent_indices)
        sibling_sums = contributions[:parent_count] + contributions[parent_count:]
        attributions += level.feature_indicators @ (sibling_sums[:, 0] + sibling_sums[:, 1])
        subtree_sums = level.parent_indices, polynomials[:parent_count] + polynomials[parent_count:]
    return attributions

"""The ONNX nodes from raw features to margins, for each model family."""

import json

import numpy as np

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.extraction import MISSING
from dpxfin.models.detector import Detector
from dpxfin.models.exporting.builder import GraphBuilder, Tensor
from dpxfin.models.families import ForestModel, NetworkModel
from dpxfin.models.personalization.boosting import BoostedTrees
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.models.trees.bins import MAX_BINS


def add_margins(builder: GraphBuilder, model: Detector | PersonalizedModel, values: Tensor) -> Tensor:
    """Add the nodes that compute `model.compute_margins`.

    Args:
        builder: The graph.
        model: The model.
        values: Raw features as floats, shape [row_count, input_count].

    Returns:
        Log-odds at the real prevalence as doubles, shape [row_count, 1].

    Raises:
        ValueError: A custom module is missing, or cannot be converted.
    """
    if isinstance(model, PersonalizedModel):
        return _add_personalized_margins(builder, model, values)
    match model.model:
        case ForestModel() as forest:
            margins = _add_forest(builder, forest, values)
        case NetworkModel() as network:
            margins = _add_network(builder, network, _add_encoding(builder, model.encoding, values))
        case _:
            from dpxfin.models.exporting.modules import add_module

            margins = add_module(builder, model, _add_encoding(builder, model.encoding, values))
    return builder.add_node("Add", margins, float(model.margin_shift))


def _add_encoding(builder: GraphBuilder, encoding: Encoding, values: Tensor) -> Tensor:
    add, (start, slope, stop, center, scale) = builder.add_node, encoding.shapes
    sources = add("Gather", values, encoding.sources, axis=1)
    segments = add("Clip", add("Mul", add("Sub", sources, start), slope), np.float32(0), np.float32(1))
    return add("Mul", add("Sub", add("Where", add("Less", sources, stop), segments, np.float32(0)), center), scale)


def _add_network(builder: GraphBuilder, network: NetworkModel, features: Tensor) -> Tensor:
    add, outputs = builder.add_node, builder.add_cast(features, np.float64)
    for depth, layer in enumerate(network.layers):
        outputs = add("Add", add("MatMul", add("Max", outputs, 0.0) if depth else outputs, layer[:-1]), layer[-1])
    return outputs


def _add_forest(builder: GraphBuilder, model: ForestModel, values: Tensor) -> Tensor:
    add, forest, (starts, stops) = builder.add_node, model.forest, model.bin_edges

    def look_up(table: np.ndarray, indices: Tensor) -> Tensor:
        """Index each row of `table`, whose last axis has `MAX_BINS` entries, by its own element of `indices`."""
        offsets = np.arange(0, table.size, MAX_BINS).reshape(table.shape[:-1])
        return add("Gather", table.ravel(), add("Add", indices, offsets))

    is_above_start = add("GreaterOrEqual", add("Unsqueeze", values, [2]), starts)
    counts = add("ReduceSum", builder.add_cast(is_above_start, np.int64), [2], keepdims=0)
    codes = add("Where", add("Less", values, look_up(stops, counts)), counts, 0)
    branches = look_up(forest.branches.astype(np.int64), add("Gather", codes, forest.inputs.astype(np.int64), axis=1))
    return add("ReduceSum", look_up(forest.leaves, add("ReduceSum", branches, [2], keepdims=0)), [1])


def _add_personalized_margins(builder: GraphBuilder, model: PersonalizedModel, values: Tensor) -> Tensor:
    add, combination = builder.add_node, model.combination
    shared_weight, *tree_weights = combination.candidate.weights.tolist()
    shared_values = add("Slice", values, [0], [len(model.shared.inputs)], [1])
    margins = add("Mul", add_margins(builder, model.shared, shared_values), shared_weight)
    for weight, trees in zip(tree_weights, (combination.local, combination.correction), strict=True):
        if trees is not None:
            tree_values = add("Gather", values, list(model.tree_inputs), axis=1)
            margins = add("Add", margins, add("Mul", _add_boosted_trees(builder, trees, tree_values), weight))
    return add("Add", margins, float(combination.margin_shift))


def _add_boosted_trees(builder: GraphBuilder, trees: BoostedTrees, values: Tensor) -> Tensor:
    """Convert XGBoost's JSON model, in which a leaf has no children and stores its value as its split condition."""
    records = json.loads(trees.to_bytes())["learner"]["gradient_booster"]["model"]["trees"]
    left, right, inputs, conditions, defaults_left = (
        np.concatenate([record[key] for record in records])
        for key in ("left_children", "right_children", "split_indices", "split_conditions", "default_left")
    )
    sizes = [len(record["left_children"]) for record in records]
    tree_ids, node_ids = np.arange(len(sizes)).repeat(sizes), np.concatenate([*map(np.arange, sizes)])
    add, is_leaf = builder.add_node, left < 0
    sums = add(
        "TreeEnsembleRegressor",
        add("Where", add("Equal", values, np.float32(MISSING)), np.float32(np.nan), values),
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=tree_ids.tolist(),
        nodes_nodeids=node_ids.tolist(),
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LT").tolist(),
        nodes_featureids=inputs.tolist(),
        nodes_values=conditions.astype(float).tolist(),
        nodes_truenodeids=np.maximum(left, 0).tolist(),
        nodes_falsenodeids=np.maximum(right, 0).tolist(),
        nodes_missing_value_tracks_true=defaults_left.astype(int).tolist(),
        target_treeids=tree_ids[is_leaf].tolist(),
        target_nodeids=node_ids[is_leaf].tolist(),
        target_ids=[0] * int(is_leaf.sum()),
        target_weights=conditions[is_leaf].astype(float).tolist(),
    )
    return add("Add", builder.add_cast(sums, np.float64), float(trees.intercept))

"""XGBoost models as NumPy arrays, so that the banks' models can be merged and their leaf values replaced."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xgboost
from numpy.typing import NDArray
from scipy.special import expit, logit

from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix, Vector

type FeatureMatrix = NDArray[np.float32]  # [row_count, feature_count], with NaN for a missing value
type Labels = NDArray[np.bool_]
type BoosterParameters = Mapping[str, float]  # under XGBoost's names, which the paper also uses


def train_booster(parameters: BoosterParameters, rows: FeatureMatrix, labels: Labels) -> xgboost.Booster:
    """Train a binary XGBoost classifier with a fixed seed.

    Args:
        parameters: Hyperparameters, which must include `n_estimators` and `max_depth`.
        rows: The training rows.
        labels: Their labels, which may all be of one class.

    Returns:
        The trained booster.
    """
    options: dict[str, Any] = {"objective": "binary:logistic", "tree_method": "hist", "seed": 0, **parameters}
    tree_count, options["max_depth"] = int(options.pop("n_estimators")), int(options["max_depth"])
    if labels.all() or not labels.any():
        options["base_score"] = 0.5  # the estimated base score would be an infinite margin
    return xgboost.train(options, xgboost.DMatrix(rows, labels), tree_count)


def predict_margins(booster: xgboost.Booster, rows: FeatureMatrix) -> Vector:
    """Return the log-odds that `booster` predicts for each of `rows`."""
    return np.asarray(booster.inplace_predict(rows, predict_type="margin"), dtype=np.float64)


@dataclass(frozen=True)
class XGBoostTree:
    """One tree, as arrays with one element per node.

    Attributes:
        left: Index of the left child, or -1 at a leaf.
        right: Index of the right child.
        feature: The feature that the node splits on.
        threshold: Rows with a smaller value go left.
        default_left: Whether rows with a missing value go left.
        cover: Sum of the Hessians of the node's training rows.
        values: The leaf value, or 0 at an internal node.
    """

    left: Indices
    right: Indices
    feature: Indices
    threshold: NDArray[np.float32]
    default_left: NDArray[np.bool_]
    cover: Vector
    values: Vector


@dataclass(frozen=True)
class XGBoostForest:
    """An ensemble whose margin is `base_margin` plus one leaf value of each tree.

    Attributes:
        trees: The trees, in boosting order.
        base_margin: The intercept, in log-odds.
        document: XGBoost's JSON model, which supplies the trees' structure when a booster is rebuilt.
    """

    trees: tuple[XGBoostTree, ...]
    base_margin: float
    document: dict[str, Any]

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Self:
        """Parse the trees of `booster`."""
        document = json.loads(booster.save_raw("json"))
        # Since version 3.1, XGBoost writes the base score as a list of one element.
        base_score = float(document["learner"]["learner_model_param"]["base_score"].strip("[]"))
        return cls(tuple(map(_parse_tree, _get_model(document)["trees"])), float(logit(base_score)), document)

    @property
    def leaves(self) -> Vector:
        """The leaf values of all trees, concatenated."""
        return np.concatenate([tree.values for tree in self.trees])[self._is_leaf]

    def replace_leaves(self, leaves: Vector) -> Self:
        """Return a copy with the leaf values `leaves`, which are ordered like the `leaves` property."""
        node_values = np.zeros(len(self._is_leaf))
        node_values[self._is_leaf] = leaves
        pairs = zip(self.trees, np.split(node_values, self._node_offsets[1:]), strict=True)
        return replace(self, trees=tuple(replace(tree, values=values) for tree, values in pairs))

    def find_leaf_indices(self, rows: FeatureMatrix) -> Indices:
        """Return the index in `leaves` that each of `rows` reaches in each tree, shape [row_count, tree_count]."""
        nodes = self.booster.predict(xgboost.DMatrix(rows), pred_leaf=True).reshape(len(rows), -1).astype(np.intp)
        return np.asarray(self._is_leaf.cumsum()[nodes + self._node_offsets] - 1)

    def list_thresholds(self, feature: int) -> NDArray[np.float32]:
        """Return the threshold of every split on the feature with index `feature`."""
        return np.concatenate([tree.threshold[(tree.feature == feature) & (tree.left >= 0)] for tree in self.trees])

    def predict_contributions(self, rows: FeatureMatrix) -> Matrix:
        """Return XGBoost's TreeSHAP attributions for `rows`, with the base value as the last column."""
        return np.asarray(self.booster.predict(xgboost.DMatrix(rows), pred_contribs=True), dtype=np.float64)

    @cached_property
    def booster(self) -> xgboost.Booster:
        """The booster with this forest's current leaf values and base margin."""
        tree_documents = [
            {**source, "id": index, "split_conditions": np.where(tree.left < 0, tree.values, tree.threshold).tolist()}
            for index, (tree, source) in enumerate(zip(self.trees, _get_model(self.document)["trees"], strict=True))
        ]
        document = _replace_trees(self.document, tree_documents)
        learner = document["learner"]
        learner["learner_model_param"] = {**learner["learner_model_param"], "base_score": str(expit(self.base_margin))}
        return xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))

    @cached_property
    def _is_leaf(self) -> NDArray[np.bool_]:
        return np.concatenate([tree.left < 0 for tree in self.trees])

    @cached_property
    def _node_offsets(self) -> Indices:
        return np.cumsum([0, *(len(tree.left) for tree in self.trees[:-1])])


def train_forest(parameters: BoosterParameters, rows: FeatureMatrix, labels: Labels) -> XGBoostForest:
    """Call `train_booster` with `parameters`, `rows` and `labels`, and return the model as arrays."""
    return XGBoostForest.from_booster(train_booster(parameters, rows, labels))


@implements("SHP-4")
def merge_forests(forests: Sequence[XGBoostForest]) -> XGBoostForest:
    """Return one forest that contains every tree of `forests`, and whose margin is the mean of their margins."""
    trees = tuple(replace(tree, values=tree.values / len(forests)) for forest in forests for tree in forest.trees)
    tree_documents = [tree for forest in forests for tree in _get_model(forest.document)["trees"]]
    base_margin = float(np.mean([forest.base_margin for forest in forests]))
    return XGBoostForest(trees, base_margin, _replace_trees(forests[0].document, tree_documents))


def _get_model(document: Mapping[str, Any]) -> Any:
    return document["learner"]["gradient_booster"]["model"]


def _replace_trees(document: Mapping[str, Any], trees: list[Any]) -> dict[str, Any]:
    # XGBoost predicts with only as many trees as the last three fields declare.
    model = {
        **_get_model(document),
        "trees": trees,
        "tree_info": [0] * len(trees),
        "iteration_indptr": list(range(len(trees) + 1)),
        "gbtree_model_param": {**_get_model(document)["gbtree_model_param"], "num_trees": str(len(trees))},
    }
    return {**document, "learner": {**document["learner"], "gradient_booster": {"name": "gbtree", "model": model}}}


def _parse_tree(document: Mapping[str, Any]) -> XGBoostTree:
    left, right, feature = (np.array(document[key]) for key in ("left_children", "right_children", "split_indices"))
    conditions = np.array(document["split_conditions"], dtype=np.float32)  # at a leaf, this is the leaf value
    cover = np.maximum(document["sum_hessian"], 1e-30)
    values = np.where(left < 0, conditions, 0).astype(np.float64)
    return XGBoostTree(left, right, feature, conditions, np.array(document["default_left"], dtype=bool), cover, values)

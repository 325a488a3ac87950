"""Shapley values of a model's margins."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dpxfin.models.detector import Detector
from dpxfin.models.explanations.explainer import Explainer
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.spec.arrays import Indices, Matrix

_MIN_REASON_ATTRIBUTION = 1e-6  # in log-odds: far above rounding error, and too small to change a decision


def create_explainer(detector: Detector | PersonalizedModel, *, coalition_seed: int = 0) -> Explainer:
    """Create the explainer of a model's margins at the real prevalence.

    Args:
        detector: The released or personalized model.
        coalition_seed: Selects the public sample of coalitions, if there are too many to enumerate.
    """
    if isinstance(detector, PersonalizedModel):
        return _create_personalized_explainer(detector, coalition_seed)
    explainer = detector.model.create_explainer(coalition_seed)
    return replace(explainer, base=explainer.base + detector.margin_shift)


def select_reasons(attributions: Matrix, count: int) -> Indices:
    """Select the `count` columns of `attributions` that raise each row's score most.

    Returns:
        Column indices, shape [row_count, count], padded with the number of columns where fewer raise the score.
    """
    padded = np.pad(attributions, ((0, 0), (0, count)))
    order = np.argsort(-padded, axis=1, kind="stable")[:, :count]
    return np.where(np.take_along_axis(padded, order, axis=1) > _MIN_REASON_ATTRIBUTION, order, attributions.shape[1])


def _create_personalized_explainer(model: PersonalizedModel, coalition_seed: int) -> Explainer:
    """Shapley values are linear in the model, so each term's values are added with that term's weight."""
    shared, combination = create_explainer(model.shared, coalition_seed=coalition_seed), model.combination
    shared_weight, *tree_weights = combination.candidate.weights.tolist()
    parts = zip(tree_weights, (combination.local, combination.correction), strict=True)
    weighted_trees = [(weight, trees) for weight, trees in parts if trees is not None]

    def compute_attributions(values: NDArray[np.float32]) -> Matrix:
        shared_values, tree_values = model.split_values(values)
        attributions = np.zeros(values.shape)
        if shared_weight:
            attributions[:, : shared_values.shape[1]] = shared_weight * shared.compute_attributions(shared_values)
        for weight, trees in weighted_trees:
            attributions[:, model.tree_inputs] += weight * trees.compute_attributions(tree_values)[:, :-1]
        return attributions

    any_row = np.zeros((1, len(model.tree_inputs)), dtype=np.float32)
    tree_base = sum(weight * float(trees.compute_attributions(any_row)[0, -1]) for weight, trees in weighted_trees)
    base = shared_weight * shared.base + tree_base + combination.margin_shift
    return Explainer(base, compute_attributions, shared.exact or not shared_weight)

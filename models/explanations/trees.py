"""Exact Shapley values of two-level trees."""

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.explanations.explainer import Explainer
from dpxfin.models.trees.bins import MAX_BINS, compute_bin_codes, compute_bin_fractions
from dpxfin.models.trees.forest import Forest
from dpxfin.spec import implements


@implements("EXP-3")
def create_forest_explainer(forest: Forest, encoding: Encoding, input_count: int) -> Explainer:
    """Decompose a forest into main effects and pairwise interactions, and give each input half of its interactions.

    Args:
        forest: The trees.
        encoding: Holds the bins, and the noised bin fractions that form the background.
        input_count: The number of inputs.
    """
    fractions = compute_bin_fractions(encoding, input_count)
    base, main_effects, interactions = 0.0, np.zeros(fractions.shape), []
    for (first, second), table in forest.tables.items():
        if first == second:
            mean = fractions[first] @ table.diagonal()
            main_effects[first] += table.diagonal() - mean
        else:
            mean = fractions[first] @ table @ fractions[second]
            first_effect, second_effect = table @ fractions[second] - mean, fractions[first] @ table - mean
            main_effects[first] += first_effect
            main_effects[second] += second_effect
            interactions.append((first, second, (table - mean - first_effect[:, None] - second_effect) / 2))
        base += mean

    def compute_attributions(values: NDArray[np.float32]) -> NDArray[np.float64]:
        codes = compute_bin_codes(values, encoding).astype(np.intp)
        attributions = np.take_along_axis(main_effects, codes, axis=1)
        for first, second, half_interaction in interactions:
            attributions[[first, second]] += half_interaction.take(codes[first] * MAX_BINS + codes[second])
        # Row-major order makes NumPy reduce each row in the same order, whatever the number of rows.
        return np.ascontiguousarray(attributions.T)

    return Explainer(float(base), compute_attributions, exact=True)

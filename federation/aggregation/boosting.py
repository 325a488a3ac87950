"""The aggregator for boosted trees: the server sends a flat forest, and the banks respond with leaf sums."""

import math
from collections.abc import Sequence

import numpy as np

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.schema import Column
from dpxfin.federation.aggregation.aggregators import AggregationResult, RoundUpdates
from dpxfin.federation.aggregation.statistics import MAX_STATISTIC, compute_leaf_sum_weights
from dpxfin.federation.hyperparameters import Hyperparameters
from dpxfin.federation.plan import Plan
from dpxfin.models.trees import growing
from dpxfin.models.trees.bins import MAX_BINS, Bins, compute_bin_fractions
from dpxfin.models.trees.forest import Forest, get_fitted_trees
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_UNIFORM_FRACTION = 0.3  # fraction of trees that is spread uniformly over the inputs
_HESSIAN_SMOOTHING = 0.3  # a round's weight in the moving average of the total Hessian


class Booster:
    """The aggregator for trees. Its forest always ends in the next round's trees, whose leaves are still empty.

    Args:
        plan: The run's plan.
        inputs: The raw feature columns.
        encoding: The bins of each input.
        hyperparameters: The output of `choose_tree_hyperparameters`.
        rng: Draws the tree structures. It need not be secret.
    """

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Column],
        encoding: Encoding,
        hyperparameters: Hyperparameters,
        rng: np.random.Generator,
    ) -> None:
        self._plan, self._hyperparameters, self._rng = plan, hyperparameters, rng
        self._trees_per_round = plan.settings.trees_per_round
        self._inputs = [
            growing.SplitInput(Bins.from_encoding(encoding, index), column.kind == "number")
            for index, column in enumerate(inputs)
        ]
        self._bin_fractions = compute_bin_fractions(encoding, len(inputs))
        self._effects, self._tree_counts = np.zeros(self._bin_fractions.shape), np.zeros(len(inputs))
        self._hessian = np.minimum(hyperparameters.expected_batch_sizes, hyperparameters.size_limit).sum()

    def create_initial_forest(self, fitted_trees: Vector | None = None) -> Vector:
        """Return `fitted_trees`, or a constant tree at the noised prevalence, and the first round's empty trees."""
        prevalence, bank_count = self._hyperparameters.prevalence, len(self._hyperparameters.expected_batch_sizes)
        if fitted_trees is None:
            fitted_trees = growing.build_constant_tree(math.log(prevalence / (1 - prevalence))).to_flat()
        return np.concatenate(
            [fitted_trees, self._draw_empty_trees(self._plan.min_noise_multiplier * math.sqrt(bank_count))]
        )

    @implements("TRE-6")
    def __call__(self, updates: RoundUpdates) -> AggregationResult:
        """Fill the round's leaves from the banks' sums in `updates`, and append the next round's empty trees."""
        completed_trees = get_fitted_trees(updates.start_parameters, self._trees_per_round)
        empty_trees = Forest.from_flat(updates.start_parameters[len(completed_trees) :], len(self._inputs))
        bank_sums = updates.responses.clip(-MAX_STATISTIC, MAX_STATISTIC).reshape(
            -1, self._trees_per_round, 2, MAX_BINS
        )
        noise_stds = np.array([self._plan.compute_noise_multiplier(factor) for factor in updates.noise_factors])
        weights = self._compute_weights(empty_trees, bank_sums, updates, noise_stds)
        sums, noise_std = np.tensordot(weights, bank_sums, axes=1), float(np.linalg.norm(weights * noise_stds))

        new_trees = growing.fit_newton_leaves(empty_trees, sums, noise_std, updates.learning_rate)
        self._hessian += _HESSIAN_SMOOTHING * (growing.estimate_totals(empty_trees, sums)[1] - self._hessian)
        for (first, second), branches, leaves in zip(
            new_trees.inputs, new_trees.branches, new_trees.leaves, strict=True
        ):
            self._effects[first] += leaves[branches[0][:, None] + branches[1]] @ self._bin_fractions[second]
            self._tree_counts[first] += 1
        forest = np.concatenate([completed_trees, new_trees.to_flat(), self._draw_empty_trees(noise_std)])
        return AggregationResult(forest, weights, updates.noise_factors)

    def _compute_weights(self, trees: Forest, bank_sums: Vector, updates: RoundUpdates, noise_stds: Vector) -> Vector:
        """Bound each bank's sums over the leaves in use. The noiseless baseline adds them unweighted."""
        if not self._plan.min_noise_multiplier:
            return np.ones(len(bank_sums))
        is_used = np.arange(MAX_BINS) <= trees.branches.max(axis=2).sum(axis=1, keepdims=True)
        used_sums = bank_sums.swapaxes(1, 2)[:, :, is_used].reshape(len(bank_sums), -1)
        sizes = self._hyperparameters.expected_batch_sizes[updates.bank_indices]
        return compute_leaf_sum_weights(used_sums, sizes, self._hyperparameters.size_limit, noise_stds)

    def _draw_empty_trees(self, noise_std: float) -> Vector:
        signal_to_noise = max(self._hessian, 1) / max(noise_std, 1)
        probabilities = self._compute_input_probabilities()
        return growing.draw_structures(
            self._inputs, probabilities, self._trees_per_round, signal_to_noise, self._rng
        ).to_flat()

    @implements("TRE-5")
    def _compute_input_probabilities(self) -> Vector:
        """Favour inputs with a large effect so far. One that has led fewer than two trees counts as the largest."""
        centered_effects = self._effects - (self._effects * self._bin_fractions).sum(axis=1, keepdims=True)
        weights = (centered_effects**2 * self._bin_fractions).sum(axis=1) ** 0.25 + 1e-9
        weights[self._tree_counts < 2] = weights.max()
        probabilities = _UNIFORM_FRACTION / len(weights) + (1 - _UNIFORM_FRACTION) * weights / weights.sum()
        return np.where([len(column.bins.fractions) > 1 for column in self._inputs], probabilities, 1e-9)

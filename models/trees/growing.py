"""The server's side of boosting: random tree structures, and Newton leaf values from noised sums. No row is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpxfin.models.trees.bins import MAX_BINS, Bins
from dpxfin.models.trees.forest import Forest
from dpxfin.spec import implements

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Indices, Vector

_MAX_INTERVALS = 12
_MAX_TWO_LEVEL_FRACTION = 0.8  # of trees with a second level, reached without noise
_SIGNAL_TO_NOISE_PER_LEAF = 10  # the ratio at which that fraction halves
_RIDGE_PER_NOISE = 1.5


@dataclass(frozen=True)
class SplitInput:
    """An input that a tree can split on.

    Attributes:
        bins: The input's bins.
        ordered: Whether bins 1 and above are ordered, as for a numeric input.
    """

    bins: Bins
    ordered: bool


def build_constant_tree(margin: float) -> Forest:
    """Return a forest of one tree that adds `margin` to every row."""
    return Forest(np.zeros((1, 2), np.intp), np.zeros((1, 2, MAX_BINS), np.uint8), np.full((1, MAX_BINS), margin))


@implements("TRE-5")
def draw_structures(
    inputs: Sequence[SplitInput],
    input_weights: Vector,
    tree_count: int,
    signal_to_noise: float,
    rng: np.random.Generator,
) -> Forest:
    """Draw random tree structures, with all leaf values zero.

    Args:
        inputs: The inputs to split on.
        input_weights: Each input's relative probability of selection.
        tree_count: The number of trees.
        signal_to_noise: The total Hessian over the noise standard deviation of one leaf sum. A higher ratio gives more
            leaves.
        rng: The source of randomness.

    Returns:
        A forest of `tree_count` trees.
    """
    sample_points, order = (rng.random() + np.arange(tree_count)) / tree_count, rng.permutation(len(inputs))
    first_inputs = order[np.searchsorted(np.cumsum(input_weights[order])[:-1], sample_points * input_weights.sum())]
    input_indices, branches = (
        np.column_stack([first_inputs, first_inputs]),
        np.zeros((tree_count, 2, MAX_BINS), np.uint8),
    )
    interval_count = int(np.clip(3 * signal_to_noise**0.25, 2, _MAX_INTERVALS))
    for tree_index, first in enumerate(first_inputs):
        branches[tree_index, 0] = _draw_multiway_split(inputs[first], interval_count, rng)
        leaf_count = int(branches[tree_index, 0].max()) + 1
        has_second_level = rng.random() < _MAX_TWO_LEVEL_FRACTION * signal_to_noise / (
            signal_to_noise + _SIGNAL_TO_NOISE_PER_LEAF * leaf_count
        )
        if has_second_level and len(inputs) > 1 and 2 * leaf_count <= MAX_BINS:
            second_weights = np.where(np.arange(len(inputs)) == first, 0, input_weights)
            input_indices[tree_index, 1] = second = rng.choice(len(inputs), p=second_weights / second_weights.sum())
            branches[tree_index, 1] = leaf_count * _draw_binary_split(inputs[second], rng)
    return Forest(input_indices, branches, np.zeros((tree_count, MAX_BINS)))


def _draw_multiway_split(split_input: SplitInput, interval_count: int, rng: np.random.Generator) -> Indices:
    """Give a branch to each category, or to missing values and to each of a few random intervals."""
    fractions, branches = split_input.bins.fractions, np.zeros(MAX_BINS, np.intp)
    if not split_input.ordered:
        branches[: len(fractions)] = np.arange(len(fractions))
        return branches
    weights = np.minimum(fractions[1:-1], fractions[2:]) + 0.01  # a cut beside an empty bin is rarely useful
    cuts = np.argsort(rng.exponential(size=len(weights)) / weights)[: interval_count - 1]
    branches[[1, *(2 + cuts)]] = 1
    return np.cumsum(branches)


def _draw_binary_split(split_input: SplitInput, rng: np.random.Generator) -> Indices:
    """Split one category from the rest, or split at a random threshold."""
    fractions = split_input.bins.fractions
    if not split_input.ordered:
        return np.asarray(np.arange(MAX_BINS) == rng.choice(len(fractions), p=fractions), dtype=np.intp)
    cumulative_fractions = np.cumsum(fractions)
    weights = cumulative_fractions * (1 - cumulative_fractions).clip(0) + 1e-9
    return np.asarray(np.arange(MAX_BINS) > rng.choice(len(fractions), p=weights / weights.sum()), dtype=np.intp)


@implements("TRE-6")
def fit_newton_leaves(structures: Forest, sums: Vector, noise_std: float, learning_rate: float) -> Forest:
    """Set the leaf values by one regularized Newton step.

    Args:
        structures: The round's trees.
        sums: Noised gradient and Hessian sums over all banks, shape [tree_count, 2, 65].
        noise_std: The noise standard deviation of each of `sums`.
        learning_rate: The step size.

    Returns:
        `structures` with their leaf values. Unreachable leaves are 0.
    """
    ridge, (gradient, hessian) = 1 + _RIDGE_PER_NOISE * noise_std, estimate_totals(structures, sums)
    # Each tree would repeat the step that is common to all rows, so subtract it and apply it once per round.
    common_step = -gradient / (max(hessian, 0) + ridge)
    hessians = sums[:, 1].clip(0)
    steps = (-(sums[:, 0] + common_step * hessians) / (hessians + ridge)).clip(-1, 1)
    same_input_counts = (structures.inputs[:, :1] == structures.inputs[:, 0]).sum(axis=1, keepdims=True)
    leaves = np.minimum(learning_rate, 1 / same_input_counts) * steps
    leaves += min(1, 2 * learning_rate) * np.clip(common_step, -1, 1) / len(structures)
    return replace(structures, leaves=leaves * _mask_reachable_leaves(structures))


def estimate_totals(structures: Forest, sums: Vector) -> tuple[float, float]:
    """Estimate the total gradient and Hessian from `sums`, weighting each of `structures` by 1 / its leaf count."""
    is_reachable = _mask_reachable_leaves(structures)
    gradient, hessian = np.average(
        (sums * is_reachable[:, None]).sum(axis=2), axis=0, weights=1 / is_reachable.sum(axis=1)
    )
    return gradient, hessian


def _mask_reachable_leaves(structures: Forest) -> NDArray[np.bool_]:
    return np.asarray(np.arange(MAX_BINS) <= structures.branches.max(axis=2).sum(axis=1, keepdims=True))

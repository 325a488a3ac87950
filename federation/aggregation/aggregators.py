"""Aggregators compute the next global model from one round's noised responses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dpxfin import reference
from dpxfin.federation.aggregation.robust import ReputationTracker
from dpxfin.federation.hyperparameters import Hyperparameters
from dpxfin.federation.plan import Plan
from dpxfin.spec.arrays import Indices, Matrix, Vector


@dataclass(frozen=True)
class RoundUpdates:
    """The valid responses of one round.

    Attributes:
        start_parameters: The global model that the banks received.
        bank_indices: Index of each responding bank among all banks, shape [response_count].
        responses: Local models, or leaf sums for trees, shape [response_count, response_size].
        noise_factors: Noise factor of each response, shape [response_count].
        learning_rate: The round's learning rate.
    """

    start_parameters: Vector
    bank_indices: Indices
    responses: Matrix
    noise_factors: Vector
    learning_rate: float


@dataclass(frozen=True)
class AggregationResult:
    """The output of an aggregator.

    Attributes:
        parameters: The next global model.
        weights: Weight of each response, or NaN if the aggregator has no weights.
        noise_factors: Next noise factor of each responding bank.
        degenerate: Whether the weights were undefined or all zero.
    """

    parameters: Vector
    weights: Vector
    noise_factors: Vector
    degenerate: bool = False


type Aggregator = Callable[[RoundUpdates], AggregationResult]


def create_aggregator(plan: Plan, hyperparameters: Hyperparameters, parameter_count: int) -> Aggregator:
    """Create the aggregator of `plan.settings.method` for one run of a network.

    Args:
        plan: The run's plan.
        hyperparameters: Supplies the banks' expected batch sizes.
        parameter_count: Length of the model's parameter vector.

    Returns:
        The aggregator, which may keep state between rounds.
    """
    match plan.settings.method:
        case "dpxfin-robust":
            return partial(
                _aggregate_robustly, ReputationTracker(plan, hyperparameters.expected_batch_sizes, parameter_count)
            )
        case "dpxfin":
            return _aggregate_by_reputation
        case "dp-fedavg" | "fedavg":
            return partial(
                _aggregate_by_size, np.minimum(hyperparameters.expected_batch_sizes, hyperparameters.size_limit)
            )
        case "median":
            return partial(_aggregate_by_coordinate, reference.compute_coordinate_median)
        case "trimmed-mean":
            return partial(_aggregate_by_coordinate, partial(reference.compute_trimmed_mean, trim=plan.settings.trim))


def _aggregate_by_reputation(updates: RoundUpdates) -> AggregationResult:
    step = reference.reputation_step(updates.responses)
    return AggregationResult(step.aggregate, step.weights, step.noise_factors, step.degenerate)


def _aggregate_robustly(tracker: ReputationTracker, updates: RoundUpdates) -> AggregationResult:
    differences = updates.responses - updates.start_parameters
    weights = tracker.compute_weights(updates.bank_indices, differences, updates.noise_factors, updates.learning_rate)
    if not weights.any():
        return AggregationResult(updates.start_parameters, weights, updates.noise_factors, degenerate=True)
    return AggregationResult(
        reference.compute_weighted_mean(updates.responses, weights), weights, updates.noise_factors
    )


def _aggregate_by_size(sizes: Vector, updates: RoundUpdates) -> AggregationResult:
    weights = sizes[updates.bank_indices] / sizes[updates.bank_indices].sum()
    return AggregationResult(
        reference.compute_weighted_mean(updates.responses, weights), weights, updates.noise_factors
    )


def _aggregate_by_coordinate(estimator: Callable[[Matrix], Vector], updates: RoundUpdates) -> AggregationResult:
    weights = np.full(len(updates.bank_indices), np.nan)
    return AggregationResult(estimator(updates.responses), weights, updates.noise_factors)

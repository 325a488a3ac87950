"""DPxFin's Algorithms 1 and 2 and its two baselines, as printed. Nothing here accounts for privacy.

Rounds and banks count from 0. All randomness comes in as arguments, so that another implementation can share it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np

from dpxfin.mechanisms import require_non_negative, require_positive
from dpxfin.reference import equations
from dpxfin.reference.server import compute_weighted_mean, reputation_step
from dpxfin.reference.training import Optimizer, initialize_parameters, run_local_training
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix, Vector

ReferenceMethod = Literal["dpxfin", "dp-fedavg", "fedavg"]
Reading = Literal["dpsgd", "update"]
BankData = tuple[Matrix, Vector]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that all banks share.

    Attributes:
        method: The aggregator. "fedavg" neither clips nor adds noise.
        reading: "dpsgd" noises each step (Algorithm 2), and "update" the whole update (equations 1 to 4).
        hidden: Widths of the hidden layers.
        noise_multiplier: The noise multiplier σ.
        clip_norm: The L2 bound C.
        optimizer: The local update rule.
    """

    method: ReferenceMethod = "dpxfin"
    reading: Reading = "dpsgd"
    hidden: Sequence[int] = ()
    noise_multiplier: float = 1.0
    clip_norm: float = 1.0
    optimizer: Optimizer = "sgd"

    def __post_init__(self) -> None:
        for name, value, allowed in ("method", self.method, ReferenceMethod), ("reading", self.reading, Reading):
            if value not in get_args(allowed):
                raise ValueError(f"{name} must be one of {get_args(allowed)}, not {value!r}")
        require_non_negative("noise_multiplier", self.noise_multiplier)
        require_positive("clip_norm", self.clip_norm)


@dataclass(frozen=True)
class History:
    """The trajectory of a run, with one row per round.

    Attributes:
        models: The global model after the round.
        weights: Each bank's weight in the round, or 0 if it was absent.
        noise_factors: Each bank's noise factor after the round.
    """

    models: Matrix
    weights: Matrix
    noise_factors: Matrix


@implements("DPX-A2")
def train_client(
    model: Vector,
    bank: BankData,
    recipe: Recipe,
    *,
    noise_factor: float,
    batches: Sequence[Indices],
    normals: Matrix,
    expected_batch_size: float,
    learning_rate: float,
) -> Vector:
    """Run Algorithm 2 at one bank.

    Args:
        model: The global parameters.
        bank: The bank's features and labels.
        recipe: The settings that all banks share.
        noise_factor: The bank's factor λ.
        batches: Row indices of each step.
        normals: Standard normal draws, shape [step_count, parameter_count], or one row under "update".
        expected_batch_size: The expected batch size.
        learning_rate: The step size.

    Returns:
        The local model that the bank sends.
    """
    train = partial(
        run_local_training,
        model,
        *bank,
        hidden=recipe.hidden,
        batches=batches,
        expected_batch_size=expected_batch_size,
        learning_rate=learning_rate,
        optimizer=recipe.optimizer,
    )
    if recipe.method != "fedavg" and recipe.reading == "dpsgd":
        adapted = equations.adapt_noise_multiplier(noise_factor, recipe.noise_multiplier)
        return train(noise=normals, noise_multiplier=adapted, clip_norm=recipe.clip_norm)
    local = train(noise=np.zeros((len(batches), len(model))), noise_multiplier=0.0, clip_norm=None)
    if recipe.method == "fedavg":
        return local
    return model + equations.add_adapted_noise(
        equations.clip_update(local - model, clip_norm=recipe.clip_norm),
        np.reshape(normals, model.shape),
        noise_factor=noise_factor,
        noise_multiplier=recipe.noise_multiplier,
        clip_norm=recipe.clip_norm,
    )


@implements("DPX-A1", "DPX-19")
def federated_training(
    initial: Vector,
    banks: Sequence[BankData],
    recipe: Recipe,
    *,
    selections: Sequence[Sequence[int]],
    batches: Callable[[int, int], Sequence[Indices]],
    normals: Callable[[int, int], Matrix],
    divisors: Sequence[float],
    learning_rates: Sequence[float],
    weights: Sequence[float] | None = None,
) -> History:
    """Run Algorithm 1 on given randomness.

    Args:
        initial: The initial parameters.
        banks: Each bank's features and labels.
        recipe: The settings that all banks share.
        selections: Indices of the banks selected in each round.
        batches: Returns the row indices of each step, given the round and bank indices.
        normals: Returns the standard normal draws, given the round and bank indices.
        divisors: Each bank's expected batch size.
        learning_rates: The step size of each round.
        weights: Each bank's weight under the baselines. The default is equal weights.

    Returns:
        The trajectory.

    Raises:
        ValueError: If the lengths disagree or a selection is invalid.
    """
    sizes = np.ones(len(banks)) if weights is None else np.asarray(weights, dtype=np.float64)
    if not len(divisors) == len(sizes) == len(banks) or len(learning_rates) != len(selections):
        raise ValueError(
            "give one expected_batch_size and weight for each bank, and one learning rate for each round's selection"
        )
    model, factors = np.asarray(initial, dtype=np.float64), np.ones(len(banks))
    rounds = len(selections)
    history = History(np.zeros((rounds, len(model))), np.zeros((rounds, len(banks))), np.zeros((rounds, len(banks))))
    for t, selected in enumerate(map(list, selections)):
        if not selected or len(set(selected) & set(range(len(banks)))) != len(selected):
            raise ValueError(f"round {t} must select one or more different banks of 0 to {len(banks) - 1}: {selected}")
        responses = [
            train_client(
                model,
                banks[k],
                recipe,
                noise_factor=factors[k],
                batches=batches(t, k),
                normals=normals(t, k),
                expected_batch_size=divisors[k],
                learning_rate=learning_rates[t],
            )
            for k in selected
        ]
        if recipe.method == "dpxfin":
            step = reputation_step(responses)
            model, fractions, factors[selected] = step.aggregate, step.weights, step.noise_factors
        else:
            model, fractions = (
                compute_weighted_mean(responses, sizes[selected]),
                sizes[selected] / sizes[selected].sum(),
            )
        history.models[t], history.weights[t, selected], history.noise_factors[t] = model, fractions, factors
    return history


@implements("DPX-23")
def random_federated_training(
    banks: Sequence[BankData],
    recipe: Recipe,
    *,
    generator: np.random.Generator,
    sample_rate: float | tuple[float, float],
    steps: int,
    divisors: Sequence[float],
    learning_rates: Sequence[float],
    weights: Sequence[float] | None = None,
    banks_per_round: int | None = None,
    initial: Vector | None = None,
) -> History:
    """Run Algorithm 1 with Poisson batches.

    Args:
        banks: Each bank's features and labels.
        recipe: The settings that all banks share.
        generator: Source of randomness.
        sample_rate: One sampling probability, or the pair for negatives and positives.
        steps: Local steps per round.
        divisors: Each bank's expected batch size.
        learning_rates: The step size of each round.
        weights: Each bank's weight under the baselines. The default is equal weights.
        banks_per_round: Number of banks selected in each round. The default is all.
        initial: The initial parameters. The default is a random draw.

    Returns:
        The trajectory.
    """
    rates = np.broadcast_to(sample_rate, 2)
    if not ((rates >= 0) & (rates <= 1)).all():
        raise ValueError(f"sample_rate must lie between 0 and 1, not {sample_rate}")
    if initial is None:
        initial = initialize_parameters(banks[0][0].shape[1], hidden=recipe.hidden, generator=generator)
    probabilities = [np.where(labels == 1, rates[1], rates[0]) for _, labels in banks]
    count = len(banks) if banks_per_round is None else banks_per_round
    shape = (steps if recipe.reading == "dpsgd" else 1, len(initial))
    return federated_training(
        initial,
        banks,
        recipe,
        selections=[sorted(generator.choice(len(banks), count, replace=False)) for _ in learning_rates],
        batches=lambda _, k: [
            np.flatnonzero(generator.random(len(probabilities[k])) < probabilities[k]) for _ in range(steps)
        ],
        normals=lambda *_: generator.standard_normal(shape),
        divisors=divisors,
        learning_rates=learning_rates,
        weights=weights,
    )

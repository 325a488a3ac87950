"""The training cases that have a reference implementation, and its version of a recorded run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

import numpy as np

from dpxfin import reference
from dpxfin.datasets.table import Table
from dpxfin.federation.settings import Method, TrainingSettings
from dpxfin.models.sgd.training import Optimizer
from dpxfin.reference import algorithms
from dpxfin.spec.arrays import Indices, Vector
from dpxfin.validation.checks.recording import FederationRecord

NetworkName = Literal["logistic", "mlp"]
NoiseTarget = Literal["gradients", "update"]  # what the noise is added to
MODELS: dict[NetworkName, str] = {"logistic": "Logistic model", "mlp": "MLP"}
METHODS: tuple[Method, ...] = ("dpxfin", "dp-fedavg", "fedavg", "median", "trimmed-mean")

type RoundAndBank = tuple[int, int]


@dataclass(frozen=True)
class TrainingCase:
    """One combination of settings that is compared with the reference.

    Attributes:
        model: The network.
        method: The federated method.
        noise_on: What the noise is added to.
        optimizer: The banks' optimizer.
    """

    model: NetworkName
    method: Method
    noise_on: NoiseTarget
    optimizer: Optimizer

    @property
    def parts(self) -> tuple[str, ...]:
        """The components of the case's id."""
        return self.model, self.method, "none" if self.method == "fedavg" else self.noise_on, self.optimizer

    def create_settings(self, *, noise_multiplier: float, **options: object) -> TrainingSettings:
        """Create the case's settings with `noise_multiplier`, which FedAvg ignores, and further `options`."""
        noise = None if self.method == "fedavg" else noise_multiplier
        return TrainingSettings.model_validate({**vars(self), "noise_multiplier": noise, **options})


def list_cases(model: NetworkName, methods: Sequence[Method] = METHODS) -> list[TrainingCase]:
    """List every combination of noise target and optimizer.

    Args:
        model: The network.
        methods: The federated methods.

    Returns:
        The cases. FedAvg adds no noise, so it has one noise target.
    """
    all_cases = (
        TrainingCase(model, *choice)
        for choice in product(methods, get_args(NoiseTarget), get_args(Optimizer.__value__))
    )
    return [case for case in all_cases if (case.method, case.noise_on) != ("fedavg", "update")]


class ReferenceRun:
    """The reference's version of a recorded run.

    Args:
        banks: Each bank's rows, by name.
        record: Gives the settings, the start parameters, the encoding and the hyperparameters.
    """

    def __init__(self, banks: Mapping[str, Table], record: FederationRecord) -> None:
        self.settings = settings = record.outcome.plan.settings
        self.start, self.hyperparameters = record.rounds[0][0].parameters, record.outcome.hyperparameters
        compute_features = record.outcome.detector.encoding.compute_features
        self.banks = [
            (compute_features(rows.values).astype(float), rows.labels.astype(float)) for rows in banks.values()
        ]
        self.recipe = reference.Recipe(
            method="dpxfin" if settings.method == "dpxfin" else "dp-fedavg" if settings.noisy else "fedavg",
            reading="dpsgd" if settings.noise_on == "gradients" else "update",
            hidden=settings.layers,
            noise_multiplier=settings.noise_multiplier or 0.0,
            clip_norm=settings.clip_norm,
            optimizer=settings.optimizer,
        )

    def train_rounds(
        self, batches: Mapping[RoundAndBank, list[Indices]], normals: Mapping[RoundAndBank, Vector]
    ) -> tuple[reference.History, dict[RoundAndBank, Vector]]:
        """Run the reference on given randomness.

        Args:
            batches: The row indices of each step. Its keys also select the banks of each round.
            normals: The standard normal noise, with one row for each noise call.

        Returns:
            The server's history, and each bank's local model in each round.
        """
        history = self._run_server(batches, normals)
        starts, factors = [self.start, *history.models], np.vstack([np.ones(len(self.banks)), history.noise_factors])
        return history, {
            key: self._train_bank(starts[key[0]], key, factors[key], batches[key], normals[key]) for key in batches
        }

    def _train_bank(
        self, model: Vector, key: RoundAndBank, factor: float, batches: list[Indices], noise: Vector
    ) -> Vector:
        """Return the local model that the bank in `key` trains from `model`."""
        return algorithms.train_client(
            model,
            self.banks[key[1]],
            self.recipe,
            noise_factor=factor,
            batches=batches,
            normals=noise,
            expected_batch_size=self.hyperparameters.expected_batch_sizes[key[1]],
            learning_rate=self.hyperparameters.learning_rates[key[0]],
        )

    def _run_server(
        self, batches: Mapping[RoundAndBank, list[Indices]], normals: Mapping[RoundAndBank, Vector]
    ) -> reference.History:
        """Run all rounds. The coordinate-wise aggregators have no weights, and leave every noise factor at 1."""
        selections = [[key[1] for key in batches if key[0] == index] for index in range(self.settings.rounds)]
        if self.settings.method in ("dpxfin", "dp-fedavg", "fedavg"):
            batch_sizes = self.hyperparameters.expected_batch_sizes.tolist()
            return reference.federated_training(
                self.start,
                self.banks,
                self.recipe,
                selections=selections,
                batches=lambda *key: batches[key],
                normals=lambda *key: normals[key],
                divisors=batch_sizes,
                learning_rates=self.hyperparameters.learning_rates.tolist(),
                weights=np.minimum(batch_sizes, self.hyperparameters.size_limit).tolist(),
            )
        models = [self.start]
        for index, bank_indices in enumerate(selections):
            keys = product([index], bank_indices)
            local_models = [self._train_bank(models[-1], key, 1.0, batches[key], normals[key]) for key in keys]
            models.append(
                reference.compute_coordinate_median(local_models)
                if self.settings.method == "median"
                else reference.compute_trimmed_mean(local_models, trim=self.settings.trim)
            )
        shape = len(selections), len(self.banks)
        return reference.History(np.stack(models[1:]), np.zeros(shape), np.ones(shape))

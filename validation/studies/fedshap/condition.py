"""One experimental condition: a sample, its partition among banks, and the models trained on it on first use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpxfin import reference
from dpxfin.datasets.table import Table
from dpxfin.federation.coordination import FederationResult
from dpxfin.federation.simulation import train_federation
from dpxfin.mechanisms import NoiseGrid, NoiseSource, NoiseStream, keyed_generator, new_key
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix, Vector
from dpxfin.validation.attacks import membership
from dpxfin.validation.studies.fedshap.forests import (
    BoosterParameters,
    FeatureMatrix,
    Labels,
    XGBoostForest,
    merge_forests,
    predict_margins,
    train_booster,
    train_forest,
)
from dpxfin.validation.studies.fedshap.sample import build_feature_matrix
from dpxfin.validation.studies.fedshap.settings import (
    BANK_COUNT,
    EPSILON,
    TEST_FRACTION,
    FedShapSizes,
    build_private_settings,
)
from dpxfin.validation.studies.fedshap.treeshap import compute_tree_shap

SKEWED_FRACTIONS = (0.1, 0.3, 0.6)  # each bank's fraction of the positives; reversed for the negatives
type Trainer = Callable[[Indices], Vector]  # maps the indices of the training rows to the margins of all rows


class _NoiselessStream(NoiseStream):
    """Adds no training noise. Batch sampling and the noise of the histogram queries are unchanged."""

    def add_grid_noise(self, sums: NDArray[np.int64], grid: NoiseGrid) -> NDArray[np.int64]:
        return sums

    def add_gaussian_noise(self, values: Vector, *, noise_std: float, sensitivity: float) -> Vector:
        return values


class _NoiselessSource(NoiseSource):
    """Preserves the plan, the histograms and the hyperparameters, which `noise_multiplier=0` would change."""

    def create_stream(self, labels: tuple[str | int, ...], rng: np.random.Generator) -> NoiseStream:
        return _NoiselessStream(labels, rng)


class TrainTestIndices(NamedTuple):
    """The indices of the `train` rows and of the `test` rows."""

    train: Indices
    test: Indices


@dataclass(frozen=True)
class ReferenceModels:
    """The outputs of an attacker's reference models.

    Attributes:
        confidences: Each model's confidence on each attacked row, shape [model_count, attacked_count].
        inclusion_mask: Whether each model was trained on each attacked row.
    """

    confidences: Matrix
    inclusion_mask: NDArray[np.bool_]

    def run_attacks(self, target_confidences: Vector) -> dict[str, Vector]:
        """Return the membership scores that the loss attack, LiRA and RMIA derive from `target_confidences`."""
        return {
            "Loss": target_confidences,
            "LiRA": membership.lira(target_confidences, self.confidences, self.inclusion_mask),
            "RMIA": membership.rmia(target_confidences, self.confidences, self.inclusion_mask),
        }


@dataclass(frozen=True)
class ExperimentalCondition:
    """A sample and its partition among banks. The split and the models are cached.

    Attributes:
        name: The condition's key in results.json.
        table: The sample, with all its features.
        columns: Indices of the features that the XGBoost models use.
        sizes: The sizes of the run.
        seed: The seed of every random stream.
        max_attacked_members: Maximum number of attacked training rows. As many test rows are attacked.
        skewed: Whether the classes are partitioned by `SKEWED_FRACTIONS` instead of evenly.
    """

    name: str
    table: Table
    columns: list[int]
    sizes: FedShapSizes
    seed: int
    max_attacked_members: int
    skewed: bool = False

    def create_rng(self, *labels: str | int) -> np.random.Generator:
        """Create the random stream that `labels` select, so that a resumed study repeats an uninterrupted one."""
        return keyed_generator(new_key(self.seed), *labels)

    def derive_integer_seed(self, *labels: str | int) -> int:
        """Return a 31-bit seed from the random stream that `labels` select."""
        return int(self.create_rng(*labels).integers(2**31))

    @property
    def labels(self) -> Labels:
        """The label of each row."""
        return self.table.labels

    @property
    def vector_epsilon(self) -> float:
        """The true ε of one attribution vector with the paper's noise."""
        return reference.compute_attribution_epsilon(nominal_epsilon=EPSILON, features=len(self.columns))

    @cached_property
    def rows(self) -> FeatureMatrix:
        """The selected features of each row."""
        return build_feature_matrix(self.table)[:, self.columns]

    @cached_property
    @implements("SHP-1")
    def split(self) -> TrainTestIndices:
        """The stratified split into training and test rows, shuffled within each class."""
        rng = self.create_rng("split")
        classes = [rng.permutation(np.flatnonzero(self.labels == label)) for label in (False, True)]
        test, train = zip(*(np.split(rows, [round(TEST_FRACTION * len(rows))]) for rows in classes), strict=True)
        return TrainTestIndices(np.concatenate(train), np.concatenate(test))

    @cached_property
    @implements("SHP-1")
    def bank_indices(self) -> Indices:
        """The bank of each row. Test rows have one too, because reference models train on them."""
        bank_indices = np.empty(len(self.labels), dtype=np.intp)
        for rows in self.split:
            bank_indices[rows] = np.arange(len(rows)) % BANK_COUNT
            if self.skewed:
                for label, fractions in ((False, SKEWED_FRACTIONS[::-1]), (True, SKEWED_FRACTIONS)):
                    class_rows = rows[self.labels[rows] == label]
                    quantiles = (np.arange(len(class_rows)) + 0.5) / len(class_rows)
                    bank_indices[class_rows] = np.searchsorted(np.cumsum(fractions), quantiles)
        return bank_indices

    @cached_property
    def attacked_indices(self) -> Indices:
        """The attacked rows: a sample of training rows, followed by as many test rows."""
        rng, member_count = self.create_rng("attacked"), min(self.max_attacked_members, len(self.split.test))
        return np.concatenate([rng.choice(rows, member_count, replace=False) for rows in self.split])

    @property
    def is_member(self) -> NDArray[np.bool_]:
        """Whether each attacked row is a training row."""
        return np.arange(len(self.attacked_indices)) < len(self.attacked_indices) // 2

    @cached_property
    def bank_forests(self) -> list[XGBoostForest]:
        """Each bank's model, trained on its shard of the training rows."""
        parameters, shards = self.sizes.bank_hyperparameters, self.partition_by_bank(self.split.train)
        return [train_forest(parameters, self.rows[shard], self.labels[shard]) for shard in shards]

    @cached_property
    def federated_forest(self) -> XGBoostForest:
        """The banks' models, merged."""
        return merge_forests(self.bank_forests)

    @cached_property
    def federated_attributions(self) -> Matrix:
        """The federated model's exact attributions for the attacked rows."""
        return self.explain_attacked_rows(self.federated_forest)

    @cached_property
    def federated_references(self) -> ReferenceModels:
        """The reference models for attacks on the federated model."""
        trainer = self.create_xgboost_trainer(self.sizes.bank_hyperparameters)
        return self.train_references(
            lambda train: np.asarray(np.mean([trainer(shard) for shard in self.partition_by_bank(train)], axis=0))
        )

    def partition_by_bank(self, indices: Indices) -> list[Indices]:
        """Split the row `indices` into one shard per bank."""
        return [indices[self.bank_indices[indices] == bank] for bank in range(BANK_COUNT)]

    def explain_attacked_rows(self, forest: XGBoostForest) -> Matrix:
        """Return the exact attributions of `forest` for the attacked rows."""
        return compute_tree_shap(forest, self.rows[self.attacked_indices])[0]

    def sample_noised_attributions(self, draw: int, epsilon: float = EPSILON) -> Matrix:
        """Return DP-FedSHAP's vectors for the attacked rows, for noise draw number `draw` at the nominal `epsilon`."""
        rng = self.create_rng("attribution noise", draw)
        return reference.clip_and_noise(self.federated_attributions, rng, epsilon=epsilon)

    @implements("SHP-8")
    def sample_noised_leaves(self, draw: int) -> Vector:
        """Clip all banks' leaves as one vector, add noise draw number `draw`, and return the merged model's leaves."""
        leaves = np.concatenate([forest.leaves for forest in self.bank_forests])
        return reference.clip_and_noise(leaves, self.create_rng("leaf noise", draw)) / BANK_COUNT

    def create_xgboost_trainer(self, parameters: BoosterParameters) -> Trainer:
        """Create a trainer that fits one XGBoost model with `parameters` to all its training rows."""
        return lambda train: predict_margins(train_booster(parameters, self.rows[train], self.labels[train]), self.rows)

    def train_private_model(self, model: str, train: Indices, *, noiseless: bool = False) -> FederationResult:
        """Train as `dpxfin train` does, on every feature: the paper's feature selection would void the guarantee.

        Args:
            model: "mlp" or "trees".
            train: Indices of the training rows.
            noiseless: Whether to omit the training noise while keeping the plan.

        Returns:
            The trained detector and its plan.
        """
        settings = build_private_settings(model, self.derive_integer_seed("rival", model, train.tobytes().hex()))
        shards = enumerate(self.partition_by_bank(train), start=1)
        banks = {f"bank-{number}": self.table.select(indices) for number, indices in shards}
        return train_federation(
            banks, settings, noise_source=_NoiselessSource(new_key(settings.seed)) if noiseless else None
        )

    @implements("SHP-20")
    def create_private_trainer(self, model: str, *, noiseless: bool = False) -> Trainer:
        """Create a trainer for dpxfin's `model` or, if `noiseless`, for its control without training noise."""

        def train_and_predict(train: Indices) -> Vector:
            return self.train_private_model(model, train, noiseless=noiseless).detector.compute_margins(
                self.table.values
            )

        return train_and_predict

    def compute_confidences(self, margins: Vector) -> Vector:
        """Convert the `margins` of all rows to the log-odds of each attacked row's true label."""
        return membership.confidences(margins, self.labels)[self.attacked_indices]

    def train_references(self, trainer: Trainer) -> ReferenceModels:
        """Train reference models with `trainer`, each on the unattacked training rows and half the attacked rows."""
        attacked = self.attacked_indices
        masks = membership.reference_design(self.sizes.reference_models, len(attacked), self.create_rng("references"))
        unattacked = np.setdiff1d(self.split.train, attacked)
        margins = [trainer(np.concatenate([unattacked, attacked[mask]])) for mask in masks]
        return ReferenceModels(np.array([*map(self.compute_confidences, margins)]), masks)

    @implements("SHP-17")
    def attack_attributions(self, vectors: Matrix) -> dict[str, Vector]:
        """Attack the federated model through attribution vectors whose sums are not its margins.

        Args:
            vectors: One vector per attacked row. The sums are rescaled to the mean and standard deviation of the
                reference models' margins.

        Returns:
            Each attack's membership scores, by name.
        """
        labels, sums = self.labels[self.attacked_indices], vectors.sum(axis=1)
        # The conversion from margins to confidences is its own inverse.
        margins = membership.confidences(self.federated_references.confidences, labels)
        rescaled_sums = margins.mean() + (sums - sums.mean()) * margins.std() / (sums.std() or 1.0)
        return self.federated_references.run_attacks(membership.confidences(rescaled_sums, labels))

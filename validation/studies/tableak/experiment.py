"""Attack one batch per seed under each defence, and score two baselines that do not read the update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from dpxfin.accounting import gaussian_epsilon
from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.readers.sources import DataError, Source
from dpxfin.datasets.table import Table
from dpxfin.federation.plan import Plan
from dpxfin.mechanisms import keyed_generator, new_key
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation.attacks import tableak
from dpxfin.validation.statistics import mean_interval, share_interval
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.dpxfin_paper.preprocessing import CATEGORICAL_COLUMNS, TABLE_1_FEATURES, read_features
from dpxfin.validation.studies.tableak.results import DefenceResult, ReconstructionAccuracy
from dpxfin.validation.studies.tableak.settings import (
    MAX_CATEGORIES,
    RELATIVE_TOLERANCE,
    Defence,
    TabLeakScale,
    list_defences,
)


@dataclass(frozen=True)
class TargetTable:
    """The table whose rows the attack reconstructs.

    Attributes:
        column_names: The name of each column.
        rows: Numbers and category codes, shape [row_count, column_count].
        labels: The label of each row.
        layout: The encoding of `rows` as network inputs.
    """

    column_names: tuple[str, ...]
    rows: Matrix
    labels: NDArray[np.bool_]
    layout: tableak.Layout

    def select_names(self, mask: NDArray[np.bool_]) -> list[str]:
        """Return the names of the columns where `mask` is true."""
        return list(compress(self.column_names, mask))


@dataclass(frozen=True)
class BatchAccuracy:
    """The accuracy of one reconstruction of one batch. The fields are those of ReconstructionAccuracy."""

    columns: list[float]
    close: list[float]
    whole_rows: float


@dataclass(frozen=True)
class BatchAttackResult:
    """The result of one attack on one batch. Its field names are the keys of a checkpoint.

    Attributes:
        marks: The accuracy of the reconstruction.
        surest: The accuracy on the lowest-entropy quarter of each non-constant column.
        label_error: Absolute error of the recovered number of positives.
    """

    marks: BatchAccuracy
    surest: float
    label_error: int


def load_target(source: Source, table: Table, batch_size: int) -> TargetTable:
    """Select the columns to attack: Table 1's for an AMLworld file, and otherwise the inputs of `dpxfin train`.

    Args:
        source: The file or frame.
        table: The rows of `source`. Missing numbers are replaced by the column's median, and categories beyond
            the MAX_CATEGORIES most frequent are merged.
        batch_size: Rows per attacked update.

    Returns:
        The table to attack.

    Raises:
        DataError: `table` has fewer rows than two batches, or all of its rows are equal.
    """
    if len(table) < 2 * batch_size:
        raise DataError(
            f"{table.name} has {len(table)} rows, and batches of {batch_size} need {2 * batch_size} or more. "
            "Use a larger table."
        )
    column_names: tuple[str, ...]
    if table.schema.layout == "amlworld":
        column_names = TABLE_1_FEATURES
        rows = read_features(source, table.schema)[:, : len(column_names)].astype(np.float64)
        categorical = [name in CATEGORICAL_COLUMNS for name in column_names]
    else:
        inputs, rows = list_inputs(table.schema), table.values.astype(np.float64)
        column_names = tuple(column.name for column in inputs)
        categorical = [column.kind == "text" for column in inputs]
        for values, is_categorical in zip(rows.T, categorical, strict=True):
            if is_categorical:
                categories, counts = np.unique(values, return_counts=True)
                values[np.isin(values, categories[np.argsort(-counts)[MAX_CATEGORIES:]])] = -1
            elif (is_missing := values <= MISSING / 2).any():
                values[is_missing] = 0 if is_missing.all() else np.median(values[~is_missing])
    if (rows == rows[0]).all():
        raise DataError(f"{table.name}: all rows are equal, so there is nothing to reconstruct. Use another table.")
    return TargetTable(column_names, rows, table.labels, tableak.Layout.of(rows, categorical))


@implements("TAB-10")
def compute_noisy_update(
    victim: tableak.Victim, inputs: Matrix, labels: NDArray[np.bool_], noise_multiplier: float, rng: np.random.Generator
) -> Vector:
    """Compute the victim's update with the noise of one DP-SGD step.

    Args:
        victim: The network, its learning rate and its clip norm.
        inputs: The encoded batch.
        labels: The batch's labels.
        noise_multiplier: Standard deviation of the noise on the gradient sum, in units of the clip norm.
        rng: The generator of the noise.

    Returns:
        The update that the attacker observes.
    """
    update = victim.update(inputs, labels)
    noise_std = victim.learning_rate * noise_multiplier * (victim.clip_norm or 0) / len(labels)
    return update + noise_std * rng.standard_normal(len(update))


def attack_batch(target: TargetTable, defence: Defence, scale: TabLeakScale, seed: int) -> BatchAttackResult:
    """Reconstruct one batch from its update, and score the reconstruction.

    Args:
        target: The table.
        defence: How the victim computes its update.
        scale: The batch size and the attack's numbers of restarts and steps.
        seed: Selects the batch and the network, which are the same for every defence.

    Returns:
        The attack's accuracy and label error.
    """
    rows, labels, rng = _sample_batch(target, scale.batch_size, seed)
    layout = target.layout
    victim = tableak.Victim.untrained(layout.inputs, rng)
    victim = replace(victim, clip_norm=defence.clip_norm, epochs=defence.epochs, batch_size=defence.batch_size)
    update = compute_noisy_update(victim, layout.encode(rows), labels, defence.noise_multiplier, rng)
    reconstruction = tableak.reconstruct(
        victim, update, labels, layout, rng, restarts=scale.restart_count, steps=scale.step_count
    )

    entropy = reconstruction.entropy[tableak.match_rows(layout, rows, reconstruction.rows)]
    low_entropy_indices = entropy.argsort(axis=0)[: scale.batch_size // 4]
    is_correct = np.take_along_axis(tableak.score(layout, rows, reconstruction.rows), low_entropy_indices, axis=0)
    recovered_labels = tableak.recover_labels(victim, update, scale.batch_size, rng)
    return BatchAttackResult(
        marks=_score_batch(layout, rows, reconstruction.rows),
        surest=float(is_correct[:, layout.varies].mean()),
        label_error=abs(int(recovered_labels.sum()) - int(labels.sum())),
    )


def score_baselines(target: TargetTable, batch_size: int, seeds: Sequence[int]) -> list[ReconstructionAccuracy]:
    """Score the two baselines on the batches that the attack gets.

    Args:
        target: The table.
        batch_size: Rows per batch.
        seeds: The seed of each batch.

    Returns:
        The accuracy of the random guess and that of the constant guess.
    """
    constant_rows = tableak.guess_constant_rows(target.layout, target.rows, batch_size)
    random_scores, constant_scores = [], []
    for seed in seeds:
        rows, _, rng = _sample_batch(target, batch_size, seed)
        random_scores.append(_score_batch(target.layout, rows, tableak.guess_random_rows(target.rows, batch_size, rng)))
        constant_scores.append(_score_batch(target.layout, rows, constant_rows))
    return [_average_batches("Random guess", random_scores), _average_batches("Constant guess", constant_scores)]


def run_attacks(
    context: StudyContext,
    target: TargetTable,
    default_plan: Plan,
    baselines: Sequence[ReconstructionAccuracy],
    scale: TabLeakScale,
    seeds: Sequence[int],
) -> list[DefenceResult]:
    """Attack every batch under every defence.

    Args:
        context: The checkpoints. Attacks that have a checkpoint are not repeated.
        target: The table.
        default_plan: The plan of a default run, which sets δ and the last defence.
        baselines: The accuracies against which lifts are computed.
        scale: The batch size and the attack's numbers of restarts and steps.
        seeds: The seed of each batch.

    Returns:
        One result per defence, in the order of `list_defences`.
    """
    best_baseline = max(baselines, key=lambda baseline: baseline.accuracy.value)
    best_column_accuracies = np.max([baseline.columns for baseline in baselines], axis=0)
    delta, results = default_plan.settings.delta, []
    for defence in list_defences(default_plan, scale.batch_size):
        attacks = []
        for seed in seeds:
            context.progress(f"{defence.name}, batch {seed}")
            run_attack = partial(attack_batch, target, defence, scale, seed)
            attacks.append(context.load_or_compute(f"{defence.name}, {seed}", BatchAttackResult, run_attack))
        accuracy = _average_batches(defence.name, [attack.marks for attack in attacks])
        noise_multiplier = defence.noise_multiplier
        results.append(
            DefenceResult(
                guess=accuracy,
                noise_multiplier=noise_multiplier,
                epsilon=gaussian_epsilon(mu=1 / noise_multiplier, delta=delta) if noise_multiplier else None,
                lift=mean_interval(np.subtract(accuracy.batches, best_baseline.batches)),
                column_lifts=(accuracy.columns - best_column_accuracies).tolist(),
                surest=float(np.mean([attack.surest for attack in attacks])),
                label_error=float(np.mean([attack.label_error for attack in attacks])),
            )
        )
    return results


def _sample_batch(
    target: TargetTable, batch_size: int, seed: int
) -> tuple[Matrix, NDArray[np.bool_], np.random.Generator]:
    """Return the rows and labels of the batch of `seed`, and the generator that sampled them."""
    rng = keyed_generator(new_key(seed), "tableak")
    indices = rng.choice(len(target.rows), batch_size, replace=False)
    return target.rows[indices], target.labels[indices], rng


def _score_batch(layout: tableak.Layout, true_rows: Matrix, reconstructed_rows: Matrix) -> BatchAccuracy:
    is_correct = tableak.score(layout, true_rows, reconstructed_rows)
    matched_rows = reconstructed_rows[tableak.match_rows(layout, true_rows, reconstructed_rows)]
    is_within_tolerance = np.abs(matched_rows - true_rows) <= RELATIVE_TOLERANCE * np.abs(true_rows)
    return BatchAccuracy(
        columns=is_correct.mean(axis=0).tolist(),
        close=np.where(layout.categorical, is_correct, is_within_tolerance).mean(axis=0).tolist(),
        whole_rows=float(is_correct.all(axis=1).mean()),
    )


def _average_batches(name: str, batches: Sequence[BatchAccuracy]) -> ReconstructionAccuracy:
    accuracies = np.array([batch.columns for batch in batches])
    return ReconstructionAccuracy(
        name=name,
        accuracy=share_interval(accuracies.mean(axis=1)),
        batches=accuracies.mean(axis=1).tolist(),
        columns=accuracies.mean(axis=0).tolist(),
        close=np.mean([batch.close for batch in batches], axis=0).tolist(),
        whole_rows=float(np.mean([batch.whole_rows for batch in batches])),
    )

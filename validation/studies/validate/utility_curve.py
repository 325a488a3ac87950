"""The privacy-utility curve: detection metrics of five training methods, overall and at each bank."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.table import Table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import keyed_generator, new_key
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.checks.recording import draw_seed
from dpxfin.validation.statistics import auc, auprc, share_interval
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.validate.results import CurvePoint, UtilityCurve
from dpxfin.validation.studies.validate.settings import (
    FEDAVG,
    LOCAL,
    MAX_TEST_ROW_COUNT,
    POOLED,
    PRIVATE_METHODS,
    CurveScale,
)


@dataclass(frozen=True)
class _RunScore:
    """One run's contribution to a `CurvePoint`."""

    method: str
    epsilon: float | None
    bank: str | None
    auc: float
    auprc: float


def subsample_table(table: Table, seed: int, scale: CurveScale) -> Table:
    """Bound the time of a run by sampling rows uniformly.

    Args:
        table: The rows.
        seed: The seed of the sample.
        scale: Gives the limits on the number of cells.

    Returns:
        `table` itself if it is within both limits, and otherwise a sample whose expected size meets them.
    """
    input_count, positive_count = table.values.shape[1], int(table.labels.sum())
    minority_count = max(1, min(positive_count, len(table) - positive_count))
    fraction = min(scale.max_cell_count / len(table), scale.max_minority_cell_count / minority_count) / input_count
    if fraction >= 1:
        return table
    return table.select(np.flatnonzero(keyed_generator(new_key(seed), "sample").random(len(table)) < fraction))


def sample_test_rows(labels: NDArray[np.bool_], rng: np.random.Generator) -> tuple[NDArray[np.intp], Vector]:
    """Sample at most about `MAX_TEST_ROW_COUNT` rows of each class.

    Args:
        labels: The label of each test row.
        rng: The source of the sample.

    Returns:
        The indices of the sampled rows, and the inverse of each one's sampling probability.
    """
    class_sizes = np.maximum(np.bincount(labels, minlength=2), 1)
    probabilities = np.minimum(1, MAX_TEST_ROW_COUNT / class_sizes)[labels.astype(int)]
    indices = np.flatnonzero(rng.random(len(labels)) < probabilities)
    return indices, 1 / probabilities[indices]


@implements("VAL-14")
def measure_utility_curve(table: Table, context: StudyContext, scale: CurveScale) -> UtilityCurve:
    """Train each method in several runs, each with its own split, batches and noise.

    Args:
        table: The rows.
        context: Gives the seed, the device and the checkpoints. Its `seeds` overrides `scale.run_count`.
        scale: The size of the curve.

    Returns:
        The mean metrics over the runs.
    """
    sample, run_count = subsample_table(table, context.seed, scale), context.seeds or scale.run_count
    settings = TrainingSettings.model_validate(
        {"device": context.device} | ({"rounds": scale.round_count} if scale.round_count else {})
    )
    groups: defaultdict[tuple[str, float | None, str | None], list[_RunScore]] = defaultdict(list)
    for index in range(run_count):
        run_settings = settings.model_copy(update={"seed": draw_seed(context.create_generator("curve", index))})
        step_name = f"Privacy-utility curve: run {index + 1} of {run_count}"
        compute = partial(_score_methods, sample, run_settings, scale.epsilons)
        for score in context.run_step(step_name, list[_RunScore], compute):
            groups[score.method, score.epsilon, score.bank].append(score)
    points = tuple(
        CurvePoint(
            *key,
            runs=len(scores),
            auc=share_interval([score.auc for score in scores]),
            auprc=share_interval([score.auprc for score in scores]),
        )
        for key, scores in groups.items()
    )
    banks = tuple(sorted({point.bank for point in points if point.bank is not None}))
    sizes = len(table), len(sample), int(sample.labels.sum())
    return UtilityCurve(table.name, *sizes, run_count, settings.rounds, settings.delta, scale.epsilons, banks, points)


def _score_methods(table: Table, settings: TrainingSettings, epsilons: Sequence[float]) -> list[_RunScore]:
    key = new_key(settings.seed)
    consortium = create_consortium(table, settings, key)
    banks = consortium.banks
    indices, weights = sample_test_rows(consortium.test.labels, keyed_generator(key, "test sample"))
    test, bank_indices = consortium.test.select(indices), consortium.test_banks[indices]
    masks: dict[str | None, NDArray[np.bool_]] = {None: bank_indices >= 0}
    masks |= {name: bank_indices == index for index, name in enumerate(banks)}

    def compute_margins(tables: Mapping[str, Table], values: NDArray[np.float32], **changes: object) -> Vector:
        result = train_federation(tables, settings.model_copy(update={"method": "fedavg", **changes}))
        return result.detector.compute_margins(values)

    pooled_table = Table(
        table.name,
        table.schema,
        np.concatenate([rows.values for rows in banks.values()]),
        np.concatenate([rows.labels for rows in banks.values()]),
    )
    local_margins = np.zeros(len(test))
    for name, rows in banks.items():
        local_margins[masks[name]] = compute_margins({name: rows}, test.values[masks[name]])
    margins_by_method: dict[tuple[str, float | None], Vector] = {
        (LOCAL, None): local_margins,
        (POOLED, None): compute_margins({POOLED: pooled_table}, test.values),
        (FEDAVG, None): compute_margins(banks, test.values),
    }
    for title, method in PRIVATE_METHODS.items():
        for epsilon in epsilons:
            margins_by_method[title, epsilon] = compute_margins(banks, test.values, method=method, epsilon=epsilon)
    return [
        _RunScore(
            *method_key,
            name,
            *(metric(margins[mask], test.labels[mask], weights=weights[mask]) for metric in (auc, auprc)),
        )
        for method_key, margins in margins_by_method.items()
        for name, mask in masks.items()
        if len(np.unique(test.labels[mask])) == 2
    ]

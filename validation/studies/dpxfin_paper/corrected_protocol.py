"""The corrected protocol: the split comes first, without SMOTE, at the real prevalence and at equal ε."""

from dataclasses import dataclass

import numpy as np

from dpxfin.datasets.simulator.profile import POSITIVE_COUNT, PREVALENCE
from dpxfin.datasets.table import Table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key
from dpxfin.spec import implements
from dpxfin.validation import statistics
from dpxfin.validation.studies.dpxfin_paper.preprocessing import translate_empty_bank_error
from dpxfin.validation.studies.dpxfin_paper.settings import (
    ALERT_BUDGET,
    CORRECTED_EPSILON,
    DIRICHLET_CONCENTRATION,
    PaperMethod,
    PaperSetting,
)

# Rows and positives of the published sample, which has all of HI-Small's positives and two negatives for each.
_PUBLISHED_SAMPLE_COUNTS = (3 * POSITIVE_COUNT, POSITIVE_COUNT)


@dataclass(frozen=True)
class CorrectedRun:
    """The metrics of the last round's model on the held-out rows, weighted to the real prevalence.

    Attributes:
        auc: Area under the ROC curve.
        auprc: Area under the precision-recall curve.
        recall: Recall when the fraction ALERT_BUDGET of rows is flagged.
        epsilon: Each bank's ε, or None for a method without noise.
    """

    auc: float
    auprc: float
    recall: float
    epsilon: float | None


@implements("REP-8")
def infer_negative_weight(table: Table) -> float:
    """Return HI-Small's negatives per negative of `table` if it has the published sample's counts, and otherwise 1."""
    if (len(table), int(table.labels.sum())) != _PUBLISHED_SAMPLE_COUNTS:
        return 1.0
    return (POSITIVE_COUNT / PREVALENCE - POSITIVE_COUNT) / (len(table) - POSITIVE_COUNT)


@implements("REP-8")
def train_corrected(
    table: Table,
    setting: PaperSetting,
    method: PaperMethod,
    *,
    rounds: int,
    negative_weight: float,
    seed: int,
    device: str,
) -> CorrectedRun:
    """Train one cell of the grid as `dpxfin train` does, and evaluate it.

    Args:
        table: All rows, with the features of `dpxfin train`.
        setting: The partition and the number of banks.
        method: The training method. Both private methods get CORRECTED_EPSILON.
        rounds: Number of rounds.
        negative_weight: The weight of each held-out negative in the metrics.
        seed: Runs with the same seed share their split and their partition.
        device: The training device.

    Returns:
        The run's metrics and ε.

    Raises:
        DataError: A bank gets no training rows, or the held-out rows have only one class.
    """
    settings = TrainingSettings.model_validate(
        {
            "method": method,
            "epsilon": None if method == "fedavg" else CORRECTED_EPSILON,
            "partition": setting.partition,
            "banks": setting.banks,
            "concentration": DIRICHLET_CONCENTRATION,
            "rounds": rounds,
            "seed": seed,
            "device": device,
        }
    )
    with translate_empty_bank_error(table, setting):
        consortium = create_consortium(table, settings, new_key(seed))
    held_out = consortium.test
    held_out.require_both_classes("held-out rows")
    result = train_federation(consortium.banks, settings)
    margins, weights = result.detector.compute_margins(held_out.values), np.where(held_out.labels, 1.0, negative_weight)
    return CorrectedRun(
        statistics.auc(margins, held_out.labels, weights=weights),
        statistics.auprc(margins, held_out.labels, weights=weights),
        statistics.recall_at(margins, held_out.labels, budget=ALERT_BUDGET, weights=weights),
        result.plan.compute_epsilon(),
    )

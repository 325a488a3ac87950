"""The test period, and each arm's metrics on it. The result types' fields are keys of results.json."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.readers.times import parse_split_date
from dpxfin.graph.data import Multigraph, Snapshots
from dpxfin.graph.data.multigraph import Mask
from dpxfin.graph.data.snapshots import TEST
from dpxfin.spec.arrays import Vector
from dpxfin.validation.statistics import Estimate, auprc, minority_f1, share_interval
from dpxfin.validation.statistics.ranking import THRESHOLD

# AMLworld's small files lie between the first and last of these dates, and most payments in their tail are positive.
_FILE_START, _TAIL_START, _FILE_END = map(parse_split_date, ("2022-09-01", "2022-09-11", "2022-09-21"))


@dataclass(frozen=True)
class ArmOutcome:
    """One run's test metrics and costs.

    Attributes:
        auprc: Area under the precision-recall curve.
        f1: F1 of the positive class at a score of 0.5.
        before: AUPRC and F1 before AMLworld's tail, or None if there is no tail.
        tail: AUPRC and F1 in the tail, or None if there is none.
        recall: Recall at a score of 0.5, by typology.
        payload_bytes: Bytes sent about accounts.
        weight_bytes: Bytes of model weights sent.
        epsilon: The payload's ε, or None if it was not protected.
    """

    auprc: float
    f1: float
    before: tuple[float, float] | None = None
    tail: tuple[float, float] | None = None
    recall: dict[str, float] = field(default_factory=dict)
    payload_bytes: int = 0
    weight_bytes: int = 0
    epsilon: float | None = None


type OutcomeMetric = Callable[[ArmOutcome], float]
AUPRC: OutcomeMetric = attrgetter("auprc")
F1: OutcomeMetric = attrgetter("f1")


def build_recall_metric(typology: str) -> OutcomeMetric:
    """Return the metric that reads an outcome's recall of `typology`."""
    return lambda outcome: outcome.recall[typology]


@dataclass(frozen=True)
class CrossBankArm:
    """One configuration of the study, run once for each seed.

    Attributes:
        model: The backbone, baseline or kind of trees.
        method: The interface, or the trees' feature set.
        silos: Number of silos, which is 1 for pooled data.
        outcomes: One outcome for each seed.
    """

    model: str
    method: str
    silos: int
    outcomes: Sequence[ArmOutcome]

    @property
    def name(self) -> str:
        """The arm's label in the report."""
        return ", ".join([*dict.fromkeys([self.model, self.method]), *[f"{self.silos} silos"] * (self.silos > 1)])

    def collect_values(self, metric: OutcomeMetric) -> Vector:
        """Return `metric` for each seed."""
        return np.array([metric(outcome) for outcome in self.outcomes])

    def estimate_mean(self, metric: OutcomeMetric) -> Estimate:
        """Return the mean of `metric` over the seeds, with its interval."""
        return share_interval(self.collect_values(metric))


@dataclass(frozen=True, eq=False)
class EvaluationPeriod:
    """The ground truth of the test period.

    Attributes:
        labels: Each payment's label.
        in_tail: Whether each payment is in the tail of one of AMLworld's small files.
        typologies: Each positive payment's typology, or None without a pattern file.
    """

    labels: Mask
    in_tail: Mask
    typologies: NDArray[np.str_] | None

    @classmethod
    def from_graph(cls, graph: Multigraph, snapshots: Snapshots, typologies: NDArray[np.str_] | None) -> Self:
        """Extract the test period.

        Args:
            graph: The labelled payments.
            snapshots: The period boundaries.
            typologies: The result of `read_typologies` for `graph`, if there is a pattern file.

        Returns:
            The period's ground truth.

        Raises:
            DataError: The test period lacks a class.
        """
        period = snapshots.slice_period(graph.times, TEST)
        labels = graph.labels[period]
        if not _has_both_classes(labels):
            raise DataError(
                f"{graph.name} has {labels.sum():,} positives among the {len(labels):,} payments of its test period, "
                f"from {snapshots.format_dates()[1]}. The study needs both classes there."
            )
        in_tail = graph.times[period] >= _TAIL_START
        in_tail &= graph.times[0] >= _FILE_START and graph.times[-1] < _FILE_END
        return cls(labels, in_tail, None if typologies is None else typologies[-int(labels.sum()) :])

    def evaluate_scores(self, scores: Vector) -> ArmOutcome:
        """Compute the metrics of `scores`, which has one entry for each payment of the period."""

        def compute_metrics(rows: Mask | slice) -> tuple[float, float]:
            return auprc(scores[rows], self.labels[rows]), minority_f1(scores[rows], self.labels[rows])

        detected, names = scores[self.labels] >= THRESHOLD, self.typologies
        recall = (
            {} if names is None else {str(name): float(detected[names == name].mean()) for name in np.unique(names)}
        )
        has_tail = _has_both_classes(self.labels[self.in_tail]) and _has_both_classes(self.labels[~self.in_tail])
        before, tail = (compute_metrics(~self.in_tail), compute_metrics(self.in_tail)) if has_tail else (None, None)
        return ArmOutcome(*compute_metrics(slice(None)), before, tail, recall)


def _has_both_classes(labels: Mask) -> bool:
    return bool(labels.any() and not labels.all())

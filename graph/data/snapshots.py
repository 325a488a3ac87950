"""The temporal split into three cumulative snapshots: training, validation and test."""

from dataclasses import dataclass

import numpy as np

from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.readers.times import parse_split_date
from dpxfin.graph.data.multigraph import SECONDS_PER_DAY, Multigraph
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

TRAINING, VALIDATION, TEST = range(3)
_PERIOD_NAMES = ("training", "validation", "test")
_TARGET_FRACTIONS = np.array([0.6, 0.2, 0.2])
_MAX_CANDIDATE_DAYS = 200  # only midnights near a target can be optimal, so a file of many years stays cheap


@dataclass(frozen=True)
class Snapshots:
    """The boundaries of the three periods. A snapshot holds every payment up to the end of its period.

    Attributes:
        validation_start: First time of the validation period, in seconds.
        test_start: First time of the test period, in seconds.
    """

    validation_start: float
    test_start: float

    @implements("XBK-2")
    def find_bounds(self, times: Vector) -> tuple[int, ...]:
        """Return four indices into the ascending `times`: period p is [bounds[p], bounds[p + 1]).

        >>> Snapshots(2.0, 3.0).find_bounds(np.arange(5.0))
        (0, 2, 3, 5)
        """
        return (0, *np.searchsorted(times, [self.validation_start, self.test_start]).tolist(), len(times))

    def slice_period(self, times: Vector, period: int) -> slice:
        """Return the slice of the ascending `times` in `period`, which is TRAINING, VALIDATION or TEST."""
        return slice(*self.find_bounds(times)[period : period + 2])

    def format_dates(self) -> tuple[str, str]:
        """Return both boundaries in ISO 8601, without the time of day at midnight."""
        first, second = (str(np.datetime64(int(time), "s")) for time in (self.validation_start, self.test_start))
        return first.removesuffix("T00:00:00"), second.removesuffix("T00:00:00")


@implements("XBK-2")
def split_by_time(graph: Multigraph, split_dates: tuple[str, str] | None = None) -> Snapshots:
    """Choose the boundaries of the training, validation and test periods.

    Args:
        graph: The labelled payments.
        split_dates: When validation and testing begin. By default, the midnights closest to a 60/20/20 split.

    Returns:
        The boundaries.

    Raises:
        DataError: A period is empty, or the training or validation period lacks a class.
    """
    snapshots = Snapshots(*map(parse_split_date, split_dates)) if split_dates else _choose_midnights(graph)
    for period, name in enumerate(_PERIOD_NAMES):
        labels = graph.labels[snapshots.slice_period(graph.times, period)]
        if not len(labels) or (period != TEST and (labels.all() or not labels.any())):
            first, last = (np.datetime64(int(time), "s") for time in graph.times[[0, -1]])
            raise DataError(
                f"{graph.name} runs from {first} to {last}. With split_dates {snapshots.format_dates()}, its {name} "
                f"period has {len(labels):,} payments, {labels.sum():,} of them positive. Each period needs payments, "
                "and training and validation need both classes: choose other split_dates."
            )
    return snapshots


def _choose_midnights(graph: Multigraph) -> Snapshots:
    """Minimize the largest relative error of the three periods' fractions."""
    days, first_edges = np.unique(graph.times // SECONDS_PER_DAY, return_index=True)
    if len(days) < 3:
        raise DataError(
            f"{graph.name} has payments on {len(days)} day(s), and the default split needs 3. Pass split_dates."
        )
    candidates = [
        np.argsort(np.abs(first_edges[1:] / len(graph) - target))[:_MAX_CANDIDATE_DAYS] + 1
        for target in _TARGET_FRACTIONS.cumsum()[:2]
    ]
    pairs = np.stack(np.meshgrid(*candidates), axis=-1).reshape(-1, 2)
    fractions = np.diff(first_edges[pairs], prepend=0, append=len(graph)) / len(graph)
    errors = np.abs(fractions / _TARGET_FRACTIONS - 1).max(axis=1)
    best_pair = pairs[np.where(pairs[:, 0] < pairs[:, 1], errors, np.inf).argmin()]
    return Snapshots(*(days[best_pair] * SECONDS_PER_DAY).tolist())

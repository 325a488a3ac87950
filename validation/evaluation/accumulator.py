"""Accumulation of batches of scores. Memory grows with the positives and the customers, but not with the negatives."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_FLOOR, Context
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes
from dpxfin.datasets.row_keys import MISSING_DAY
from dpxfin.runtime.spooling import RecordSpool
from dpxfin.spec.arrays import Indices, Vector
from dpxfin.validation.evaluation.histograms import GROUP_RESOLUTION, TABLE_RESOLUTION, ScoreHistogram
from dpxfin.validation.evaluation.results import Breakdown, Performance

FLAGGED_FRACTIONS = (0.0001, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
BREAKDOWN_FRACTION = 0.01
MAX_GROUP_COUNT = 40
OTHER_GROUP, MISSING_GROUP = "(all others)", "(missing)"
_MIN_FLAGGED_COUNT = 5  # a threshold that flags fewer rows of the sample is omitted
_THRESHOLD_SAMPLE_SIZE = 500_000
_MIN_MERGE_SIZE = 1 << 18
_PERIOD_UNITS = {"day": "D", "week": "W", "month": "M", "year": "Y"}


class ScoreAccumulator:
    """Collects labelled scores in batches, and then measures them. It is a context manager.

    Each negative takes 16 bytes of a `RecordSpool`, which each measurement reads once.
    """

    def __init__(self) -> None:
        self.row_count = 0
        self._negatives = RecordSpool(score=np.float64, unit=np.uint16, day=np.int32, segment=np.uint16)
        self._positive_parts: list[dict[str, NDArray[Any]]] = []
        self._key_counts: dict[str, Counter[int]] = {"day": Counter(), "segment": Counter()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._negatives.__exit__()

    def add_batch(
        self,
        scores: Vector,
        labels: NDArray[np.bool_],
        units: Hashes,
        *,
        days: NDArray[np.int32] | None = None,
        segments: NDArray[np.uint16] | None = None,
    ) -> None:
        """Add rows. All arrays have shape [row_count], and every batch must give the same optional arguments.

        Args:
            scores: Probabilities.
            labels: Whether each row is positive.
            units: The hash of each row's customer, account or row number.
            days: Days since 1970, or `MISSING_DAY`. `measure_periods` requires them.
            segments: Each row's index into the segment names. `measure_segments` requires them.
        """
        self.row_count += len(scores)
        columns: dict[str, NDArray[Any]] = {"score": scores, "unit": units}
        for name, keys in (("day", days), ("segment", segments)):
            columns[name] = np.zeros(len(scores), np.uint16) if keys is None else keys
            distinct_keys, counts = np.unique(columns[name], return_counts=True)
            self._key_counts[name].update(dict(zip(distinct_keys.tolist(), counts.tolist(), strict=True)))
        self._positive_parts.append({name: column[labels] for name, column in columns.items()})
        if not labels.all():
            self._negatives.append(**{name: column[~labels] for name, column in columns.items()})

    def measure_rows(self) -> Performance:
        """Compute the metrics of all rows."""
        thresholds = sorted(set(self._thresholds.values()))
        histogram = ScoreHistogram(self._positives["score"], self._positives["unit"], thresholds, TABLE_RESOLUTION)
        for chunk in self._negatives.read_chunks():
            histogram.add_negatives(np.ascontiguousarray(chunk["score"]), chunk["unit"])
        return histogram.measure_performance()

    def measure_periods(self) -> Breakdown:
        """Compute the metrics of the rows by the shortest calendar period that gives at most 40 groups."""
        days = sorted(self._key_counts["day"])
        for period in _PERIOD_UNITS:
            names = {day: _format_period(day, period) for day in days}
            if len(set(names.values())) <= MAX_GROUP_COUNT:
                break
        return self._measure_groups("day", period, names)

    def measure_segments(self, column: str, names: Sequence[str]) -> Breakdown:
        """Compute the metrics of the rows in each segment of `column`, whose values are `names`."""
        counts = self._key_counts["segment"]
        codes = sorted(counts, key=lambda code: (-counts[code], names[code]))
        return self._measure_groups("segment", column, {code: names[code] or MISSING_GROUP for code in codes})

    def _measure_groups(self, field: str, title: str, names: Mapping[int, str]) -> Breakdown:
        """Group the rows by the name of their key. All but the largest groups are merged."""
        sizes: Counter[str] = Counter()
        for key, name in names.items():
            sizes[name] += self._key_counts[field][key]
        largest = dict(sizes.most_common(MAX_GROUP_COUNT - (len(sizes) > MAX_GROUP_COUNT)))
        group_names = [name for name in sizes if name in largest]
        if len(largest) < len(sizes) and OTHER_GROUP not in largest:
            group_names.append(OTHER_GROUP)
        keys = np.array(sorted(names))
        groups = [group_names.index(names[key] if names[key] in largest else OTHER_GROUP) for key in keys.tolist()]

        def split_rows(row_keys: NDArray[np.integer]) -> Iterator[tuple[int, Indices]]:
            row_groups = np.array(groups, np.uint8)[keys.searchsorted(row_keys)]
            stops = np.bincount(row_groups, minlength=len(group_names)).cumsum()
            return enumerate(np.split(np.argsort(row_groups, kind="stable"), stops[:-1]))

        threshold = next(value for fraction, value in self._thresholds.items() if fraction >= BREAKDOWN_FRACTION)
        histograms = [
            ScoreHistogram(self._positives["score"][rows], self._positives["unit"][rows], [threshold], GROUP_RESOLUTION)
            for _, rows in split_rows(self._positives[field])
        ]
        for chunk in self._negatives.read_chunks():
            for group, rows in split_rows(chunk[field]):
                if len(rows):
                    histograms[group].add_negatives(chunk["score"][rows], chunk["unit"][rows])
        results = (histogram.measure_performance() for histogram in histograms)
        return Breakdown(title, threshold, dict(zip(group_names, results, strict=True)))

    @cached_property
    def _positives(self) -> dict[str, NDArray[Any]]:
        parts = self._positive_parts
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @cached_property
    def _thresholds(self) -> dict[float, float]:
        rng, rate = np.random.default_rng(0), _THRESHOLD_SAMPLE_SIZE / self.row_count
        parts = [self._positives["score"][rng.random(len(self._positives["score"])) < rate]]
        parts += [chunk["score"][rng.random(len(chunk)) < rate] for chunk in self._negatives.read_chunks()]
        return _choose_thresholds(np.concatenate(parts))


class UnitAccumulator:
    """Keeps the highest score of each customer or account, and whether any of its rows is positive."""

    def __init__(self) -> None:
        self._parts: list[tuple[Hashes, Vector]] = []
        self._positive_parts: list[Hashes] = []

    def add_batch(self, scores: Vector, labels: NDArray[np.bool_], units: Hashes) -> None:
        """Add rows with these `scores` and `labels`, and the hashes of their `units`."""
        self._parts.append((units, scores))
        self._positive_parts.append(np.unique(units[labels]))
        merged_count, *pending_counts = (len(part[0]) for part in self._parts)
        if sum(pending_counts) > max(2 * merged_count, _MIN_MERGE_SIZE):
            self._merge_parts()

    def measure_units(self) -> Performance:
        """Compute the metrics of the units."""
        units, scores = self._merge_parts()
        labels = np.zeros(len(units), dtype=bool)
        labels[units.searchsorted(np.concatenate(self._positive_parts))] = True
        thresholds = sorted(set(_choose_thresholds(scores).values()))
        histogram = ScoreHistogram(scores[labels], units[labels], thresholds, TABLE_RESOLUTION)
        histogram.add_negatives(scores[~labels], units[~labels])
        return histogram.measure_performance()

    def _merge_parts(self) -> tuple[Hashes, Vector]:
        """Reduce the parts to the distinct units in ascending order, and the highest score of each."""
        units, scores = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(units)
        units = units[order]
        starts = np.flatnonzero(np.append(True, units[1:] != units[:-1]))
        self._parts = [(units[starts], np.maximum.reduceat(scores[order], starts))]
        return self._parts[0]


def _choose_thresholds(scores: Vector) -> dict[float, float]:
    """Return the score above which each of `FLAGGED_FRACTIONS` lies, rounded down to four significant digits."""
    descending_scores, context = np.sort(scores)[::-1], Context(prec=4, rounding=ROUND_FLOOR)
    return {
        fraction: float(context.create_decimal(descending_scores.item(max(0, round(fraction * len(scores)) - 1))))
        for fraction in FLAGGED_FRACTIONS
        if fraction * len(scores) >= _MIN_FLAGGED_COUNT or fraction == FLAGGED_FRACTIONS[-1]
    }


def _format_period(day: int, period: str) -> str:
    """Name the period that contains `day`. A week is named by its Monday."""
    if day == MISSING_DAY:
        return MISSING_GROUP
    if period == "week":
        return str(np.datetime64(day - (day + 3) % 7, "D"))  # 1 January 1970 was a Thursday
    return str(np.datetime64(day, "D").astype(f"datetime64[{_PERIOD_UNITS[period]}]"))

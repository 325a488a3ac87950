"""A bounded sample of a labelled table, for the measurements that need its rows in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes, mix_bits
from dpxfin.spec.arrays import Vector
from dpxfin.validation.evaluation.sampling import FeatureSample


@dataclass(frozen=True)
class LabelledSample:
    """Rows of a table, in file order. Each class is sampled uniformly, at its own rate.

    Attributes:
        values: Raw features, shape [row_count, side_count, input_count].
        scores: The released model's scores.
        labels: Whether each row is positive.
        units: A 53-bit hash of each row's customer or account, or of its number if it has neither.
        days: Each row's day number, or 0 without a time column.
        row_numbers: Each row's number in the table, from 1.
        weights: How many of the table's rows each one represents.
    """

    values: NDArray[np.float32]
    scores: Vector
    labels: NDArray[np.bool_]
    units: NDArray[np.int64]
    days: NDArray[np.int64]
    row_numbers: NDArray[np.int64]
    weights: Vector

    def select_rows(self, selection: NDArray[np.bool_] | NDArray[np.intp]) -> "LabelledSample":
        """Return the rows at `selection`, which is a mask or indices."""
        return LabelledSample(**{name: column[selection] for name, column in vars(self).items()})

    def draw_uniform(self) -> "LabelledSample":
        """Thin the more densely sampled class, so that the rows are a uniform sample of the table."""
        return self.select_rows(np.random.default_rng(0).random(len(self.weights)) < self.weights / self.weights.max())


class SampleCollector:
    """Keeps one `FeatureSample` of the negatives and one of the positives."""

    def __init__(self) -> None:
        self._samples, self._counts, self._side_count = (FeatureSample(), FeatureSample()), [0, 0], 1

    def add_batch(
        self,
        values: NDArray[np.float32],
        scores: Vector,
        labels: NDArray[np.bool_],
        units: Hashes,
        days: NDArray[np.int32] | None,
    ) -> None:
        """Offer the table's next rows. `values` has one row for each side of a row, and the others one for each row."""
        self._side_count, row_numbers = len(values) // len(scores), sum(self._counts) + 1 + np.arange(len(scores))
        columns = [scores, mix_bits(units) >> 11, np.zeros(len(scores)) if days is None else days, row_numbers]
        for label, sample in enumerate(self._samples):
            is_member = labels == label
            sample.add_rows(values.reshape(len(scores), -1)[is_member], np.column_stack(columns)[is_member])
            self._counts[label] += int(is_member.sum())

    def build_sample(self) -> LabelledSample:
        """Return the sample of all rows that were offered."""
        parts = [sample.get_rows() for sample in self._samples]
        values, columns = map(np.concatenate, zip(*parts, strict=True))
        sizes = np.array([len(part[0]) for part in parts])
        units, days, row_numbers = columns[:, 1:].astype(np.int64).T
        return LabelledSample(
            values.reshape(len(values), self._side_count, -1),
            columns[:, 0],
            np.repeat([False, True], sizes),
            units,
            days,
            row_numbers,
            np.repeat(self._counts / np.maximum(sizes, 1), sizes),
        ).select_rows(np.argsort(row_numbers))

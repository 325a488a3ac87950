"""Selection of each day's highest-scoring units from a stream of batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes, mix_bits
from dpxfin.runtime.spooling import RecordSpool
from dpxfin.spec.arrays import Indices, Vector

_FILTER_SIZE = 1 << 22


@dataclass(frozen=True)
class CandidateRows:
    """Rows that may be the highest-scoring row of an alert. Every array has row_count entries along its first axis.

    Attributes:
        indices: The row's index among all rows that the queue has seen.
        days: Its day number.
        keys: The hash of its unit and day.
        scores: Its score.
        values: Its raw features, shape [row_count, input_count].
        texts: Its cells as strings, one array for each retained column.
    """

    indices: Indices
    days: NDArray[np.int32]
    keys: Hashes
    scores: Vector
    values: NDArray[np.float32]
    texts: Sequence[pa.Array]

    def select(self, rows: Indices) -> Self:
        """Return the rows at the indices `rows`."""
        arrays = (self.indices[rows], self.days[rows], self.keys[rows], self.scores[rows], self.values[rows])
        return type(self)(*arrays, [column.take(rows) for column in self.texts])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts` in order."""
        names = ("indices", "days", "keys", "scores", "values")
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return cls(**arrays, texts=[pa.concat_arrays(chunks) for chunks in zip(*(p.texts for p in parts), strict=True)])


def hash_unit_days(units: Hashes, days: NDArray[np.int32]) -> Hashes:
    """Combine the hashes `units` with the day numbers `days`."""
    return mix_bits(mix_bits(units) + days.astype(np.uint64))


class AlertQueue:
    """Ranks each day's units by their highest score, and keeps the first `per_day`. Ties go to the earlier row.

    A unit that was dropped can return only with a higher score, which is then its highest, so the result is exact.
    The queue is a context manager. Each row takes 16 bytes of a `RecordSpool`, from which `find_member_rows` reads.

    Args:
        per_day: The maximum number of alerts for one day.
    """

    def __init__(self, per_day: int) -> None:
        self._per_day = per_day
        self._parts: list[CandidateRows] = []
        self._full_days, self._min_scores = np.empty(0, np.int32), np.empty(0)
        self._spool = RecordSpool(key=np.uint64, score=np.float64)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.__exit__()

    def filter_rows(self, days: NDArray[np.int32], keys: Hashes, scores: Vector) -> Indices:
        """Record the next rows, and return the indices of those that `add_candidates` needs.

        Args:
            days: Each row's day number.
            keys: The result of `hash_unit_days`.
            scores: Each row's score. NaN omits a row.
        """
        self._spool.append(key=keys, score=scores)
        positions = self._full_days.searchsorted(days)
        is_full = np.append(self._full_days, 0)[positions] == days
        rows = np.flatnonzero(scores > np.where(is_full, np.append(self._min_scores, -1.0)[positions], -1.0))
        return rows[self._rank_rows(days[rows], keys[rows], scores[rows])]

    def add_candidates(self, candidates: CandidateRows) -> None:
        """Add the rows that the last `filter_rows` selected."""
        self._parts.append(candidates)
        ranked_count, *pending_counts = (len(part.keys) for part in self._parts)
        if 4 * sum(pending_counts) > ranked_count or len(self._parts) == 1:  # so that the total time is linear
            self.rank_alerts()

    def rank_alerts(self) -> CandidateRows:
        """Return each alert's highest-scoring row, ordered by day and then by rank."""
        rows = CandidateRows.concatenate(self._parts)
        self._parts = [alerts := rows.select(self._rank_rows(rows.days, rows.keys, rows.scores))]
        is_last = count_predecessors(alerts.days) == self._per_day - 1
        self._full_days, self._min_scores = alerts.days[is_last], alerts.scores[is_last]
        return alerts

    def find_member_rows(self, keys: Hashes, max_count: int) -> tuple[Indices, list[Indices]]:
        """Find the rows that have each of the distinct `keys`.

        Returns:
            Each key's number of rows, and the indices of its `max_count` highest-scoring rows, the highest first.
        """
        alerts, indices, scores = map(np.concatenate, zip(*self._match_rows(keys), strict=True))
        order = np.lexsort((-scores, alerts))
        counts = np.bincount(alerts, minlength=len(keys))
        listed = indices[order][count_predecessors(alerts[order]) < max_count]
        return counts, np.split(listed, np.minimum(counts, max_count).cumsum()[:-1])

    def _match_rows(self, keys: Hashes) -> Iterator[tuple[Indices, Indices, Vector]]:
        order, is_possible, row_offset = np.argsort(keys), np.zeros(_FILTER_SIZE, dtype=bool), 0
        sorted_keys, is_possible[keys % _FILTER_SIZE] = keys[order], True
        for chunk in self._spool.read_chunks():
            rows = np.flatnonzero(is_possible[chunk["key"] & _FILTER_SIZE - 1])
            positions = np.minimum(sorted_keys.searchsorted(chunk["key"][rows]), len(keys) - 1)
            is_match = sorted_keys[positions] == chunk["key"][rows]
            is_match &= ~np.isnan(chunk["score"][rows])
            yield order[positions[is_match]], row_offset + rows[is_match], chunk["score"][rows[is_match]]
            row_offset += len(chunk)

    def _rank_rows(self, days: NDArray[np.int32], keys: Hashes, scores: Vector) -> Indices:
        """Select the first highest-scoring row of each day's leading keys. Among equal scores, input order is kept."""
        order = np.lexsort((-scores, days))
        order = order[np.sort(np.unique(keys[order], return_index=True)[1])]
        return order[count_predecessors(days[order]) < self._per_day]


def count_predecessors(sorted_values: NDArray[np.integer]) -> Indices:
    """Count, for each of `sorted_values`, the equal values before it."""
    return np.arange(len(sorted_values)) - sorted_values.searchsorted(sorted_values)

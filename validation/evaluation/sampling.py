"""A uniform sample of a stream of rows, from which an evaluation builds the monitoring baseline."""

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec.arrays import Vector

MAX_SAMPLE_SIZE = 200_000  # sampling then adds about 5e-5 to a PSI of ten bins
_MAX_CELL_COUNT = 20_000_000


class FeatureSample:
    """Keeps the rows with the lowest random keys: at most 200,000 rows, and at most 20 million raw features."""

    def __init__(self) -> None:
        self._rng, self._max_key = np.random.default_rng(0), 1.0
        self._parts: list[tuple[Vector, NDArray[np.float32], Vector]] = []

    def add_rows(self, values: NDArray[np.float32], scores: Vector) -> None:
        """Add rows with the raw features `values`, shape [row_count, input_count], and their `scores`."""
        keys = self._rng.random(len(values))
        is_kept = keys < self._max_key
        self._parts.append((keys[is_kept], values[is_kept], scores[is_kept]))
        if sum(len(part[0]) for part in self._parts) > 2 * self._get_max_size():
            self._prune_rows()

    def get_rows(self) -> tuple[NDArray[np.float32], Vector]:
        """Return the sample's raw features and scores, in input order."""
        self._prune_rows()
        return self._parts[0][1:]

    def _get_max_size(self) -> int:
        return min(MAX_SAMPLE_SIZE, _MAX_CELL_COUNT // int(self._parts[0][1].shape[1]))

    def _prune_rows(self) -> None:
        keys, values, scores = map(np.concatenate, zip(*self._parts, strict=True))
        if len(keys) > (max_size := self._get_max_size()):
            self._max_key = float(np.partition(keys, max_size)[max_size])
        is_kept = keys < self._max_key
        self._parts = [(keys[is_kept], values[is_kept], scores[is_kept])]

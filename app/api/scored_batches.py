"""A table's batches with their raw features and scores, for the commands that also read other columns."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.coverage import require_coverage
from dpxfin.datasets.customers import count_sides, select_sides
from dpxfin.datasets.features.extraction import FeatureExtractor
from dpxfin.datasets.readers.joining import History, extract_batches, resolve_history
from dpxfin.datasets.readers.sources import Batch, Data, Source
from dpxfin.datasets.schema import open_table
from dpxfin.models.detector import Detector
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.runtime.threads import map_ahead
from dpxfin.spec.arrays import Vector

type Model = Detector | PersonalizedModel
type Progress = Callable[[str], None]


@dataclass(frozen=True)
class ScoredBatch:
    """Consecutive rows of a table with their scores.

    Attributes:
        batch: The rows' cells, as they are in the file.
        row_offset: The number of non-empty rows before them.
        values: Their raw features, `count_sides` rows for each row.
        side_scores: One probability for each row of `values`.
        scores: One probability for each row of `batch`.
    """

    batch: Batch
    row_offset: int
    values: NDArray[np.float32]
    side_scores: Vector
    scores: Vector


@dataclass(frozen=True, kw_only=True)
class _ReportingSource(Source):
    """A source that reports how many rows each pass over it has read."""

    source: Source
    progress: Progress

    @property
    def first(self) -> Batch:
        return self.source.first

    def batches(self) -> Iterator[Batch]:
        row_count = 0
        for batch in self.source.batches():
            if row_count:  # a table of one batch is not a long job
                self.progress(f"Read {row_count:,} rows of {self.name}")
            row_count += len(batch.rows)
            yield batch


def ignore_progress(message: str) -> None:
    """Discard the progress `message`."""


def open_model_table(model: Model, data: Data, progress: Progress) -> Source:
    """Open `data` with the settings of `model`. Reading it calls `progress` before each batch but the first."""
    source = open_table(data, model.schema.settings)
    return _ReportingSource(
        source.name, source.columns, source.read, source.separator, source=source, progress=progress
    )


def open_model_history(model: Model, history: History, progress: Progress) -> History:
    """Open `history` as `open_model_table` does, if it is a table."""
    return history if history is None or history is False else open_model_table(model, history, progress)


def get_shared_model(model: Model) -> Detector:
    """Return the released model that `model` is or extends."""
    return model.shared if isinstance(model, PersonalizedModel) else model


def compute_row_scores(detector: Model, values: NDArray[np.float32]) -> Vector:
    """Return one score of `detector` for each row of a file, from a batch `values` of `read_raw_features`."""
    return _select_row_scores(detector, detector.compute_scores(values))


def read_raw_features(detector: Model, data: Data, history: History = None) -> Iterator[NDArray[np.float32]]:
    """Yield the raw features of `data` for `detector`, `count_sides` rows for each row. `history` is as in `score`."""
    shared = get_shared_model(detector)
    return require_coverage(shared.schema, shared.encoding, _extract_values(detector, data, history), data)


def read_scored_batches(
    model: Model, source: Source, history: History, *, check_coverage: bool = True
) -> Iterator[ScoredBatch]:
    """Score a table, and yield each of its batches with the results.

    A model whose features read other rows takes a second pass over `source` for the cells.

    Args:
        model: The model.
        source: The table.
        history: Earlier payments, or False if there are none.
        check_coverage: Whether to reject a column that is wholly missing or unseen, after the last batch.

    Raises:
        ValueError: A table does not match the model's schema, or `history` is required and None.
    """
    shared, pending_batches = get_shared_model(model), deque[Batch]()
    has_local_inputs = isinstance(model, PersonalizedModel) and model.local_inputs

    def extract_pairs() -> Iterator[tuple[Batch, NDArray[np.float32]]]:
        if model.schema.history or has_local_inputs:
            return _align_values(source.batches(), _extract_values(model, source, history), count_sides(model.schema))
        resolve_history(model.schema, history if model is shared else None)
        extractor = FeatureExtractor(source, model.schema)
        return map_ahead(lambda batch: (batch, extractor.extract_features(batch).values), source.batches())

    def extract_values() -> Iterator[NDArray[np.float32]]:
        for batch, values in extract_pairs():
            pending_batches.append(batch)
            yield values

    row_offset, value_batches = 0, extract_values()
    if check_coverage:
        value_batches = require_coverage(shared.schema, shared.encoding, value_batches, source)
    for values in value_batches:
        side_scores = model.compute_scores(values)
        scores = _select_row_scores(model, side_scores)
        yield ScoredBatch(pending_batches.popleft(), row_offset, values, side_scores, scores)
        row_offset += len(scores)


def _select_row_scores(model: Model, side_scores: Vector) -> Vector:
    return side_scores if count_sides(model.schema) == 1 else side_scores[select_sides(model.schema, side_scores)]


def _extract_values(model: Model, data: Data, history: History) -> Iterator[NDArray[np.float32]]:
    if isinstance(model, PersonalizedModel):
        return model.read_raw_features(data, history)
    return extract_batches(data, model.schema, history)


def _align_values(
    batches: Iterable[Batch], value_batches: Iterator[NDArray[np.float32]], side_count: int
) -> Iterator[tuple[Batch, NDArray[np.float32]]]:
    """Pair each of `batches` with its rows of `value_batches`, which may be split at other rows."""
    parts = [next(value_batches)]
    for batch in batches:
        size = side_count * len(batch.rows)
        while sum(map(len, parts)) < size:
            if (values := next(value_batches, None)) is None:
                raise ValueError(f"{batch.source} changed while it was read. Run the command again.")
            parts.append(values)
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        parts = [joined[size:]]
        yield batch, joined[:size]

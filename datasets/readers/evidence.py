"""Evidence for inferences from a table, counted in privacy units, so that no single unit decides one."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.readers.batches import Batch, Source, convert_to_text
from dpxfin.datasets.readers.cells import clean_text
from dpxfin.spec import implements

SAMPLE_UNIT_COUNT = 5000
MAX_EXEMPT_UNIT_COUNT = 3  # in a table of at most this many units, one unit is enough evidence
MAX_REQUIRED_UNIT_COUNT = 10
_UNITS_PER_REQUIRED_UNIT = 10
_CHUNK_SIZE = 1024


class UnitCounter:
    """Counts rows of which no two belong to one unit, up to `limit`.

    Args:
        unit_columns: The indices of the columns that name a row's units. Without any, each row is a unit.
        limit: The count at which counting stops.
    """

    def __init__(self, unit_columns: Sequence[int], limit: int) -> None:
        self._unit_columns, self._limit = unit_columns, limit
        self._seen_keys: set[str] = set()
        self.count = 0

    def add_rows(self, batch: Batch, is_selected: NDArray[np.bool_]) -> None:
        """Count the rows of `batch` that `is_selected` marks. The mask may cover only the leading rows."""
        rows = np.flatnonzero(is_selected)
        if not self._unit_columns:
            self.count = min(self.count + len(rows), self._limit)
            return
        for start in range(0, len(rows), _CHUNK_SIZE):
            chunk = rows[start : start + _CHUNK_SIZE]
            columns = [_normalize_keys(batch.cells[column].take(chunk)).to_pylist() for column in self._unit_columns]
            for keys in zip(*columns, strict=True):
                if self.count == self._limit:
                    return
                if self._seen_keys.isdisjoint(keys):
                    self._seen_keys.update(keys)
                    self.count += 1


class Units:
    """The privacy units of a table.

    Args:
        source: The table.
        columns: The indices of the columns that name a row's units. Without any, each row is a unit.
    """

    def __init__(self, source: Source, columns: Sequence[int] = ()) -> None:
        self.source, self.columns = source, tuple(columns)

    def create_counter(self) -> UnitCounter:
        """Return a counter of the units that give some evidence, for `is_decisive`."""
        return UnitCounter(self.columns, MAX_REQUIRED_UNIT_COUNT)

    @implements("TRN-1")
    def is_decisive(self, evidence_count: int) -> bool:
        """Return whether `evidence_count` units suffice: a tenth of the table's, but at least 2 and at most 10."""
        if not 0 < evidence_count < MAX_REQUIRED_UNIT_COUNT:
            return evidence_count > 0
        return self.is_exempt or evidence_count >= max(2, self._unit_count / _UNITS_PER_REQUIRED_UNIT)

    @property
    def is_exempt(self) -> bool:
        """Whether the table is so small that any inference rests on one unit."""
        return self._unit_count <= MAX_EXEMPT_UNIT_COUNT

    @cached_property
    def sample(self) -> list[pa.Array]:
        """Each column's cells in the first row of the first 5,000 units.

        Adding a unit inserts at most one row into this sample and drops at most one, however many rows the unit has.
        """
        parts, row_count, seen_keys = [], 0, pa.array([], pa.string())
        for batch in self.source.batches():
            rows = np.arange(len(batch.rows))
            if self.columns:
                keys = _normalize_keys(batch.cells[self.columns[0]])
                rows = np.unique(np.asarray(keys.dictionary_encode().indices), return_index=True)[1]
                rows = rows[~np.asarray(pc.is_in(keys.take(rows), seen_keys))]
                seen_keys = pa.concat_arrays([seen_keys, keys.take(rows)])
            rows = rows[: SAMPLE_UNIT_COUNT - row_count]
            parts.append([cells.take(rows) if self.columns else cells[: len(rows)] for cells in batch.cells])
            if (row_count := row_count + len(rows)) == SAMPLE_UNIT_COUNT:
                break
        return [concatenate_cells(column_parts) for column_parts in zip(*parts, strict=True)]

    @cached_property
    def _unit_count(self) -> int:
        limit = MAX_REQUIRED_UNIT_COUNT * _UNITS_PER_REQUIRED_UNIT
        counter = UnitCounter(self.columns, limit)
        for batch in self.source.batches():
            counter.add_rows(batch, np.ones(len(batch.rows), dtype=bool))
            if counter.count == limit:
                break
        return counter.count


def concatenate_cells(parts: Sequence[pa.Array]) -> pa.Array:
    """Concatenate the `parts` of one column. If their types differ, the result is text, or the first nested part."""
    if len({part.type for part in parts}) > 1:
        if nested_parts := [part for part in parts if pa.types.is_nested(part.type)]:
            return nested_parts[0]
        parts = [convert_to_text(part) for part in parts]
    return parts[0] if len(parts) == 1 else pa.concat_arrays(list(parts))


def _normalize_keys(cells: pa.Array) -> pa.Array:
    """Give one key to all ids that `read_identifiers` takes for one. Merging more ids only lowers a count."""
    text = pc.replace_substring_regex(clean_text(cells), r"[.,](0{1,2}|0{4,})$|[^\pL\d]", "")
    return pc.ascii_ltrim(text, "0")

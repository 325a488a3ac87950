"""A table whose rows are in a `BatchSpool`, and are read one chunk at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import pyarrow as pa

from dpxfin.datasets.schema import Schema
from dpxfin.datasets.table import Table
from dpxfin.datasets.unit_partitions import coalesce_batches, get_partition_size, to_numpy, to_record_batch
from dpxfin.runtime.batch_spool import BatchSpool


class StoredTable:
    """The raw features, labels, accounts and row indices of a table of any size.

    Args:
        name: The name in error messages.
        schema: How the table was read.
        spool: Holds the rows. Several tables may share it.

    Attributes:
        positive_count: The number of positive rows.
        input_count: The number of raw features in a row, or 0 before the first chunk.
    """

    def __init__(self, name: str, schema: Schema, spool: BatchSpool) -> None:
        self.name, self.schema, self._spool, self._key = name, schema, spool, object()
        self._row_count = self.positive_count = self.input_count = 0

    @classmethod
    def from_chunks(cls, chunks: Iterable[Table], spool: BatchSpool) -> Self:
        """Store one or more `chunks` of whole units in `spool`, each in canonical order."""
        table = None
        for chunk in chunks:
            table = cls(chunk.name, chunk.schema, spool) if table is None else table
            table.append(chunk.sort_by_account())
        assert table is not None
        return table

    def __len__(self) -> int:
        return self._row_count

    def append(self, chunk: Table) -> None:
        """Store `chunk`, whose units must have no row in any other chunk."""
        self._row_count += len(chunk)
        self.positive_count += chunk.positive_count
        self.input_count = chunk.values.shape[1]
        if len(chunk):
            names = ("values", "labels", "accounts", "row_indices")
            self._spool.append(self._key, to_record_batch({name: getattr(chunk, name) for name in names}))

    def read_chunks(self) -> Iterator[Table]:
        """Yield the rows in order, as read-only chunks of whole units. Only chunks of transactions are merged."""
        batches: Iterable[pa.RecordBatch] = self._spool.read_batches(self._key)
        if self.schema.unit == "transaction" and self._row_count:
            batches = coalesce_batches(batches, get_partition_size(self.input_count) // 4)
        for batch in batches:
            arrays: dict[str, Any] = {name: to_numpy(batch[name]) for name in batch.schema.names}
            yield Table(self.name, self.schema, **arrays)

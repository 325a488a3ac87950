"""Partitions of whole accounts or customers, through which a table of any size is processed in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes
from dpxfin.runtime.batch_spool import BatchSpool
from dpxfin.spec import implements

MAX_PARTITION_ROWS = 1 << 20
MAX_PARTITION_FLOATS = 1 << 25
ROW_INDEX = "row_index"
_BUCKET_BITS = 8


def get_partition_size(input_count: int) -> int:
    """Return the number of rows, each with `input_count` raw features, that are processed in memory at once."""
    return max(2, min(MAX_PARTITION_ROWS, MAX_PARTITION_FLOATS // input_count) // 2 * 2)  # two sides stay together


def to_record_batch(columns: Mapping[str, "NDArray[np.generic] | pa.Array | None"]) -> pa.RecordBatch:
    """Convert the `columns` that are not None, by name. A matrix becomes a column of fixed-size lists."""

    def convert_column(column: "NDArray[np.generic] | pa.Array") -> pa.Array:
        if not isinstance(column, np.ndarray):
            return column
        if column.ndim == 1:
            return pa.array(column)
        return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])

    return pa.record_batch({name: convert_column(column) for name, column in columns.items() if column is not None})


def to_numpy(column: pa.Array) -> NDArray[np.generic]:
    """Convert a numeric `column` of `to_record_batch` back, without a copy where possible. It may be read-only."""
    if pa.types.is_fixed_size_list(column.type):
        return np.asarray(column.flatten()).reshape(len(column), column.type.list_size)
    return np.asarray(column)


def concatenate_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate one or more `batches` with the same schema."""
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def coalesce_batches(batches: Iterable[pa.RecordBatch], row_count: int) -> Iterator[pa.RecordBatch]:
    """Concatenate consecutive `batches` until each result but the last has at least `row_count` rows."""
    pending: list[pa.RecordBatch] = []
    pending_count = 0
    for batch in batches:
        pending.append(batch)
        if (pending_count := pending_count + len(batch)) >= row_count:
            batch, pending, pending_count = concatenate_batches(pending), [], 0
            yield batch
    if pending:
        yield concatenate_batches(pending)


@implements("SCL-1")
def partition_by_unit(
    tables: Sequence[Iterable[pa.RecordBatch]],
    hash_units: Callable[[pa.RecordBatch], Hashes],
    partition_size: int,
    directory: Path | None = None,
) -> Iterator[list[pa.RecordBatch | None]]:
    """Regroup the rows of several tables, so that all rows of a unit are in one partition.

    Args:
        tables: The batches of each table.
        hash_units: Returns a hash of each row's unit, which depends on that unit alone.
        partition_size: The target number of rows. A partition holds at least one of 256 hash buckets.
        directory: Where the temporary file is created.

    Yields:
        Each table's rows in the partition, or None if it has none there. A unit's rows keep their order.
    """
    with BatchSpool(directory) as spool:
        bucket_sizes = np.zeros(1 << _BUCKET_BITS, np.int64)
        for table_index, batches in enumerate(tables):
            for batch in coalesce_batches(batches, partition_size // 4):
                buckets = (hash_units(batch) >> 64 - _BUCKET_BITS).astype(np.uint8)
                bucket_sizes += np.bincount(buckets, minlength=len(bucket_sizes))
                spool.distribute(str(table_index), buckets, batch)
        partition_indices = (bucket_sizes.cumsum() - bucket_sizes) // partition_size
        for partition_index in np.unique(partition_indices):
            keys = np.flatnonzero(partition_indices == partition_index).tolist()
            yield [_read_buckets(spool, str(table_index), keys) for table_index in range(len(tables))]


def restore_row_order(
    batches: Iterable[pa.RecordBatch], chunk_size: int, directory: Path | None = None
) -> Iterator[pa.RecordBatch]:
    """Sort rows by their column `ROW_INDEX`.

    Args:
        batches: Rows with distinct, non-negative indices.
        chunk_size: Rows are in the same chunk if their indices have the same quotient by this number.
        directory: Where the temporary file is created.

    Yields:
        The non-empty chunks in ascending order.
    """
    with BatchSpool(directory) as spool:
        chunk_indices: set[int] = set()
        for batch in batches:
            keys = np.asarray(batch[ROW_INDEX]) // chunk_size
            keys = keys.astype(np.min_scalar_type(keys.max(initial=0)))  # NumPy sorts small types by radix
            chunk_indices.update(spool.distribute("rows", keys, batch))
        for chunk_index in sorted(chunk_indices):
            if (chunk := _read_buckets(spool, "rows", [chunk_index])) is not None:
                yield chunk.take(np.argsort(np.asarray(chunk[ROW_INDEX])))


def _read_buckets(spool: BatchSpool, name: str, keys: Iterable[int]) -> "pa.RecordBatch | None":
    batches = list(chain.from_iterable(spool.read_batches((name, key)) for key in keys))
    return concatenate_batches(batches) if batches else None

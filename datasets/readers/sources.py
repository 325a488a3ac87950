"""Opening a table from delimited text, a workbook, Parquet or a DataFrame."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from glob import glob
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.readers.batches import MAX_ROWS, Batch, DataError, Source, translate_read_errors
from dpxfin.datasets.readers.text_files import open_text_source

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Batch", "Data", "DataError", "Source", "create_batch_source", "open_source"]

_BATCH_CELLS = 1 << 21
_MAX_COPIED_ROWS = 1_000
_SAMPLE_FRAME_ROWS = 20_000
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".zip", ".xlsx")
_SAMPLE_PARQUET_FILE_COUNT = 50
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

type Data = "str | PathLike[str] | Sequence[str | PathLike[str]] | pd.DataFrame | Source"


@dataclass(frozen=True)
class _ConcatenatedSource(Source):
    """Several files with the same columns. Each batch keeps its file's name and row numbers."""

    parts: tuple[tuple[Source, Sequence[int]], ...] = ()  # each file, and its index of every column

    def _read_batches(self, *, allow_empty: bool = False) -> Iterator[Batch]:
        row_count = 0
        for part, indices in self.parts:
            for batch in part._read_batches(allow_empty=True):
                if (row_count := row_count + len(batch.rows)) > MAX_ROWS:
                    raise DataError(f"{self.name} has more than {MAX_ROWS:,} rows, which is the limit")
                yield Batch(batch.source, self.columns, [batch.cells[index] for index in indices], batch.rows)
        if not row_count and not allow_empty:
            raise DataError(f"{self.name} has a header but no rows")


def open_source(
    data: Data, encoding: str | None = None, *, column_key: Callable[[str], str] = str, sample: bool = False
) -> Source:
    """Open a table for reading.

    Args:
        data: A file, a directory, a glob pattern, a list of files with the same columns, or a DataFrame.
        encoding: The Python codec of delimited text. None means UTF-8.
        column_key: Maps a column name to the key by which the columns of several files are matched.
        sample: Whether the leading rows of the first file suffice. Opening then does not unpack a whole file.

    Returns:
        A source that can be read repeatedly.

    Raises:
        DataError: The data does not exist, is unreadable, or exceeds a limit.
    """
    if isinstance(data, Source):
        return data
    if isinstance(data, list | tuple) and data and all(isinstance(path, str | PathLike) for path in data):
        if sample and len(data) > 1:
            return replace(open_source(data[0], encoding, sample=True), is_truncated=True)
        parts = [open_source(path, encoding, column_key=column_key, sample=sample) for path in data]
        return _concatenate_sources(parts, column_key)
    if not isinstance(data, str | PathLike):
        return _open_frame(cast("pd.DataFrame", data), sample)
    path = Path(data)
    if not path.exists():
        matches = [Path(match) for match in sorted(glob(str(path)))]  # noqa: PTH207 (the pattern may be absolute)
        if not (matches := [match for match in matches if not _is_metadata(match.name) or path.name[:1] in "._"]):
            raise DataError(f"{path} does not exist")
        root = Path(*takewhile(lambda part: not re.search(r"[*?[]", part), path.parts))
        return _open_paths(str(path), root, matches, encoding, column_key, sample)
    with translate_read_errors(str(path)):
        if path.is_dir():
            return _open_paths(str(path), path, [path], encoding, column_key, sample)
        if not path.is_file():
            raise DataError(f"{path} is not a regular file")
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return _open_parquet_file(path)
        return open_text_source(path, encoding, sample=sample)


def _is_metadata(name: str) -> bool:
    """Return whether Spark or the operating system put the file or directory `name` beside the data."""
    return name.startswith(".") or (
        name.startswith("_") and not name.lower().endswith(_TEXT_SUFFIXES) and "=" not in name
    )


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if not any(map(_is_metadata, file.relative_to(path).parts)))
    return sorted(filter(Path.is_file, files), key=str)


def _open_paths(
    name: str, root: Path, paths: Sequence[Path], encoding: str | None, column_key: Callable[[str], str], sample: bool
) -> Source:
    """Open files and directories as one table. A directory `KEY=VALUE` below `root` gives its files a column."""
    with translate_read_errors(name):
        if not (files := [file for path in paths for file in _list_files(path)]):
            raise DataError(f"{name} is a directory without data files")
        is_parquet = _is_parquet(files[0])

    def open_file(file: Path) -> Source:
        with translate_read_errors(str(file)):
            part = _open_parquet_file(file) if _is_parquet(file) else open_source(file, encoding, sample=sample)
        return _add_partition_columns(part, file.relative_to(root).parent.parts, column_key)

    # Opening a text file may unpack it, whereas a Parquet table may have thousands of small files.
    file_count = (_SAMPLE_PARQUET_FILE_COUNT if is_parquet else 1) if sample else len(files)
    source = _concatenate_sources([*map(open_file, files[:file_count])], column_key)
    return replace(source, is_truncated=source.is_truncated or file_count < len(files))


def _is_parquet(path: Path) -> bool:
    if path.suffix.lower() in PARQUET_SUFFIXES or not path.is_file():
        return path.is_file()
    with path.open("rb") as file:  # Hive's files have no suffix
        return file.read(4) == b"PAR1"


def _add_partition_columns(source: Source, directories: Sequence[str], column_key: Callable[[str], str]) -> Source:
    pairs = [[*map(unquote, directory.split("=", 1))] for directory in directories if "=" in directory]
    existing_keys = set(map(column_key, source.columns))
    values = {
        key: "" if value == _NULL_PARTITION else value for key, value in pairs if column_key(key) not in existing_keys
    }

    def read() -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64]]]:
        for batch, rows in source.read():
            columns = [*batch.columns, *(pa.repeat(value, len(rows)) for value in values.values())]
            yield pa.record_batch(columns, names=[*source.columns, *values]), rows

    return replace(source, columns=(*source.columns, *values), read=read) if values else source


def _require_same_columns(name: str, columns: Sequence[str], expected: Sequence[str]) -> None:
    actual_counts, expected_counts = Counter(columns), Counter(expected)
    if differing := sorted((actual_counts - expected_counts) + (expected_counts - actual_counts)):
        raise DataError(
            f"{name} differs from the first file in the columns {differing}. "
            "Export the same columns, or map them with `rename` under [data]."
        )
    if list(columns) != list(expected) and len(actual_counts) < len(columns):
        raise DataError(f"{name} has duplicate column names, so its column order must be that of the first file")


def _concatenate_sources(parts: Sequence[Source], column_key: Callable[[str], str]) -> Source:
    first = parts[0]
    if len(parts) == 1:
        return first
    expected_keys, indexed_parts = [*map(column_key, first.columns)], []
    for part in parts:
        keys = [*map(column_key, part.columns)]
        _require_same_columns(part.name, keys, expected_keys)
        indexed_parts.append((part, range(len(keys)) if keys == expected_keys else [*map(keys.index, expected_keys)]))
    separator = first.separator if len({part.separator for part in parts}) == 1 else None
    name = f"{first.name} and {len(parts) - 1} more"
    return _ConcatenatedSource(name, first.columns, first.read, separator, parts=tuple(indexed_parts))


def create_batch_source(name: str, columns: Sequence[str], batches: Callable[[], Iterable[pa.RecordBatch]]) -> Source:
    """Create a source from typed record batches.

    Args:
        name: The name in error messages.
        columns: The column names.
        batches: Returns a new iterable of the batches on each call.

    Returns:
        A source whose rows are numbered from 1.
    """

    def read() -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64]]]:
        row_count = 0
        for batch in batches():
            yield batch, np.arange(row_count + 1, row_count + 1 + batch.num_rows)
            row_count += batch.num_rows

    return Source(name, tuple(columns), read)


def _open_frame(frame: "pd.DataFrame", sample: bool) -> Source:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"the data must be a path or a pandas DataFrame, not a {type(frame).__name__}")

    def convert_column(name: str, values: Any) -> pa.Array:
        try:
            kind = values.dtype
            cells = _convert_strings(values) if isinstance(values, np.ndarray) and kind.kind == "O" else None
            if isinstance(kind, pd.CategoricalDtype) and isinstance(kind.categories.dtype, pd.StringDtype):
                cells = pa.array(kind.categories.array).take(pa.array(values.codes, mask=values.codes < 0))
            if cells is None and (kind is np.dtype(object) or isinstance(kind, pd.CategoricalDtype)):
                values = pd.Series(values, dtype=kind).astype("string")
            elif cells is None and not isinstance(values, np.ndarray) and not hasattr(values, "__arrow_array__"):
                values = pd.Series(values)  # Arrow reads the zone of timestamps only from a Series
            cells = pa.array(values, from_pandas=True) if cells is None else cells
        except (pa.ArrowException, TypeError, ValueError):
            raise DataError(f"the DataFrame, column {name!r}: {kind} values cannot be read") from None
        if isinstance(cells, pa.ChunkedArray):
            return cells.combine_chunks()
        # Copying a short slice detaches it from its frame's buffers, whose size would otherwise slow each step.
        return pa.concat_arrays([cells]) if len(cells) <= _MAX_COPIED_ROWS else cells

    def read_batches() -> Iterator[pa.RecordBatch]:
        # The public ways to read a column build a Series, which would be a fifth of the time to score one row.
        arrays = cast(Any, rows)._iter_column_arrays()
        table = pa.RecordBatch.from_arrays([*map(convert_column, names, arrays)], names)
        return (table.slice(start, batch_size) for start in range(0, table.num_rows, batch_size))

    names = [str(name) for name in frame.columns.tolist()]
    rows, batch_size = frame.iloc[:_SAMPLE_FRAME_ROWS] if sample else frame, _BATCH_CELLS // max(len(names), 1)
    source = create_batch_source("the DataFrame", names, read_batches)
    return replace(source, is_truncated=len(rows) < len(frame), has_one_batch=len(rows) <= batch_size)


def _convert_strings(objects: NDArray[np.object_]) -> "pa.Array | None":
    """Convert `objects` without pandas if all are strings or missing, or else return None."""
    try:
        cells = pa.array(objects, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return None
    return cells if isinstance(cells, pa.StringArray) else None


def _open_parquet_file(path: Path) -> Source:
    from pyarrow.parquet import ParquetFile

    names = ParquetFile(path).schema_arrow.names
    size = _BATCH_CELLS // max(len(names), 1)
    streaming = {"pre_buffer": False, "buffer_size": 1 << 16}  # else a whole row group is read for its first batch
    return create_batch_source(str(path), names, lambda: ParquetFile(path, **streaming).iter_batches(batch_size=size))

"""A table as a stream of Arrow batches, with row numbers for error messages."""

import csv
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.runtime.threads import prefetch_items

MAX_COLUMNS = 2_000
MAX_ROWS = 200_000_000
MAX_CELL_BYTES = 100_000
NOT_UTF8 = "is not UTF-8 text. Set encoding under [data], such as 'cp1252' or 'utf-16', or save it as 'CSV UTF-8'."
# Arrow takes longer to convert a Python argument than to process one row, so these are built once.
EMPTY_TEXT = pa.scalar("")
_TO_STRING = pc.CastOptions.safe(pa.string())
_TEXT_TYPE_IDS = {kind.id for kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null(), pa.bool_())}


class DataError(ValueError):
    """A table cannot be used. The message names the file, and the row and column where there is one."""


class AmbiguityError(DataError):
    """A column can be read in several ways, and the table does not decide between them.

    Args:
        message: Names the column, a value and the setting.
        column: The column index.
        setting: The `[data]` key that decides.
    """

    def __init__(self, message: object, column: int = 0, setting: str = "") -> None:
        super().__init__(str(message))
        self.column, self.setting = column, setting


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a table.

    Attributes:
        source: The file name.
        names: The column names.
        cells: One array per column.
        rows: Each row's number in the file, for error messages.
    """

    source: str
    names: tuple[str, ...]
    cells: Sequence[pa.Array]
    rows: NDArray[np.int64]

    def error(self, column: int, row_index: int, problem: str) -> DataError:
        """Build an error that states `problem` with the location and value of the cell at `column`, `row_index`."""
        cell = self.cells[column][row_index].as_py()
        shown = "an empty cell" if cell is None or cell == "" else repr(str(cell)[:40])
        return DataError(f"{self.source}, row {self.rows[row_index]}, column {self.names[column]!r}: {shown} {problem}")

    def require(self, column: int, is_valid: pa.Array | NDArray[np.bool_], problem: str) -> None:
        """Raise for the first cell of the column that is not `is_valid`."""
        flags = np.asarray(is_valid)
        if not flags.all():
            raise self.error(column, int(flags.argmin()), problem)


@dataclass(frozen=True)
class Source:
    """A table that can be read repeatedly.

    Attributes:
        name: The name in error messages.
        columns: The column names.
        read: Yields record batches and their row numbers.
        separator: The delimiter of a text file.
        is_truncated: Whether it was opened as a sample and omits rows.
        has_one_batch: Whether `read` is known to yield at most one batch, so that it is called only once.
    """

    name: str
    columns: tuple[str, ...]
    read: Callable[[], Iterable[tuple[pa.RecordBatch, NDArray[np.int64]]]]
    separator: str | None = None
    is_truncated: bool = False
    has_one_batch: bool = False

    def __post_init__(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise DataError(f"{self.name} has {len(self.columns):,} columns; the limit is {MAX_COLUMNS:,}")

    def batches(self) -> Iterator[Batch]:
        """Yield the non-empty rows in file order."""
        yield self.first
        if not self.has_one_batch:
            yield from islice(self._read_batches(), 1, None)

    @cached_property
    def first(self) -> Batch:
        """The first batch. It is cached, because type and format inference read it repeatedly."""
        return next(self._read_batches())

    def _read_batches(self, *, allow_empty: bool = False) -> Iterator[Batch]:
        has_rows = False
        with translate_read_errors(self.name):
            for raw, rows in prefetch_items(self.read()):
                if len(rows) and rows[-1] > MAX_ROWS:
                    raise DataError(f"{self.name} has more than {MAX_ROWS:,} rows, which is the limit")
                batch = self._drop_empty_rows([_normalize_type(cells) for cells in raw.columns], rows)
                if len(batch.rows):
                    has_rows = True
                    yield batch
        if not has_rows and not allow_empty:
            raise DataError(f"{self.name} has a header but no rows")

    def _drop_empty_rows(self, columns: list[pa.Array], rows: NDArray[np.int64]) -> Batch:
        batch = Batch(self.name, self.columns, columns, rows)
        filled, is_full = np.zeros(len(rows), dtype=bool), False
        for column, cells in enumerate(columns):
            if pa.types.is_string(cells.type) and cells.get_total_buffer_size() > MAX_CELL_BYTES:
                short = pc.less_equal(pc.binary_length(cells), MAX_CELL_BYTES)
                if not pc.all(short, min_count=0).as_py():
                    batch.require(column, short, f"starts a cell longer than the limit of {MAX_CELL_BYTES:,} bytes")
            if not is_full:
                text = pa.types.is_string(cells.type)
                filled |= np.asarray(
                    pc.not_equal(pc.utf8_trim_whitespace(cells), EMPTY_TEXT) if text else cells.is_valid()
                )
                is_full = bool(filled.all())
        if is_full:
            return batch
        return Batch(self.name, self.columns, [cells.filter(filled) for cells in columns], rows[filled])


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Re-raise I/O, archive and decoding errors as a `DataError` that names the file `name`."""
    try:
        yield
    except UnicodeError:
        raise DataError(f"{name} {NOT_UTF8}") from None
    except (pa.ArrowException, OSError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise DataError(f"{name} cannot be read: {str(error)[:300]}") from None


def _normalize_type(cells: pa.Array) -> pa.Array:
    """One Arrow type for all kinds of text, with no nulls in it."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    return convert_to_text(cells) if cells.type.id in _TEXT_TYPE_IDS else cells


def convert_to_text(cells: pa.Array) -> pa.Array:
    """Convert `cells` to Arrow's string type, with "" for null."""
    text = cells if isinstance(cells, pa.StringArray) else pc.call_function("cast", [cells], _TO_STRING)
    return text.fill_null(EMPTY_TEXT) if text.null_count else text

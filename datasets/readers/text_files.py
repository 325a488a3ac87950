"""Reading of delimited text that is plain, gzipped, zipped or converted from a workbook."""

import csv
import io
import re
import sys
import tempfile
import threading
import weakref
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from dpxfin.datasets.readers.batches import NOT_UTF8, Batch, DataError, Source
from dpxfin.datasets.readers.workbooks import convert_workbook

MAX_UNPACKED_BYTES = {".gz": 32 << 30, ".zip": 32 << 30, ".xlsx": 2 << 30}
MAX_PACKING_RATIO = 200
_BLOCK_BYTES = 8 << 20
_HEADER_LINES = 60
_SEPARATORS = ",;\t|"


def open_text_source(path: Path, encoding: str | None = None, *, sample: bool = False) -> Source:
    """Open delimited text or a workbook, and detect its separator and header row.

    Args:
        path: A plain, .gz, .zip or .xlsx file.
        encoding: A Python codec name, or None for UTF-8. Workbooks ignore it.
        sample: Whether to unpack or transcode only the leading rows.

    Returns:
        A source of text cells.

    Raises:
        DataError: The file is empty, cannot be decoded, or unpacks to more than the limits.
    """
    open_bytes, is_truncated = _create_opener(path, encoding, sample)
    with open_bytes() as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        lines = list(islice(iter(lambda: text.readline(1 << 20), ""), _HEADER_LINES))
    separator, header, skipped = _find_header(str(path), [line.lstrip("\ufeff") for line in lines])
    offset = len("".join(lines[:skipped]).encode())

    def read() -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64]]]:
        ragged: list[pyarrow.csv.InvalidRow] = []
        stream = open_bytes()  # left to close itself, since Arrow's reader runs ahead of its consumer
        stream.read(offset)
        row_count, size = skipped, 0
        try:
            # A truncated copy may end inside a row, which is always after the first block.
            for batch in islice(_parse_batches(stream, len(header), separator, ragged), 1 if is_truncated else None):
                rows = np.arange(row_count + 1, row_count + 1 + batch.num_rows)
                row_count, size = row_count + batch.num_rows, size + batch.nbytes - 3 * batch.num_rows * len(header)
                if path.suffix.lower() == ".gz":  # it does not state its size. Arrow adds 4 bytes for each separator
                    _require_unpacked_size(path, size)
                gaps = np.array([skipped + row.number for row in ragged], dtype=np.int64) - np.arange(len(ragged))
                rows += np.searchsorted(gaps, rows, side="right")
                if path.suffix.lower() != ".xlsx":  # a workbook's cells were quoted here, and rightly
                    _reject_unclosed_quotes(Batch(str(path), tuple(header), batch.columns, rows), separator)
                yield _drop_repeated_headers(batch, rows, header)
        except pa.ArrowInvalid as error:
            if ragged and "columns, got" in str(error):
                row = ragged[-1]
                raise DataError(
                    f"{path}, row {skipped + row.number}: {row.actual_columns} cells where the header has "
                    f"{row.expected_columns}. Remove the row, or quote cells that hold {separator!r}."
                ) from None
            if "straddl" in str(error):
                cause = f"a quote is never closed, or a row is longer than {_BLOCK_BYTES >> 20} MiB"
                raise DataError(f"{path}, after row {row_count}: {cause}") from None
            if match := re.search(r"Row #(\d+).*invalid UTF8", str(error)):
                raise DataError(f"{path}, row {skipped + int(match[1])}, {NOT_UTF8}") from None
            if "Empty CSV" not in str(error):
                raise

    return Source(str(path), tuple(header), read, separator, is_truncated)


def _parse_batches(
    stream: pa.NativeFile, width: int, separator: str, ragged: list[pyarrow.csv.InvalidRow]
) -> Iterator[pa.RecordBatch]:
    """Batches of text cells. Rows of another width are added to `ragged`, and are an error unless they are empty."""

    def record_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "error" if row.text.strip(_SEPARATORS + ' "') else "skip"

    names, released = [str(index) for index in range(width)], threading.Event()
    weakref.finalize(record_ragged_row, released.set)
    try:
        yield from pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=record_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    finally:
        # Arrow's own thread may be the last to hold the handler, and aborts the process if it lets go as Python exits.
        del record_ragged_row
        released.wait(0 if sys.is_finalizing() else 1)


def _drop_repeated_headers(
    batch: pa.RecordBatch, rows: NDArray[np.int64], header: list[str]
) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
    """Drop the rows that equal the header, which concatenating files leaves."""
    if len(header) < 2 or not pc.any(pc.equal(batch.column(len(header) - 1), header[-1])).as_py():
        return batch, rows
    is_data = np.zeros(len(rows), dtype=bool)
    for cells, name in zip(batch.columns, header, strict=True):
        is_data |= np.asarray(pc.not_equal(pc.utf8_trim(cells, "\ufeff \t"), name))
    return batch.filter(is_data), rows[is_data]


def _reject_unclosed_quotes(batch: Batch, separator: str) -> None:
    """A stray quote makes one cell of the rows after it. That cell has a whole row's separators for each line break."""
    for column, cells in enumerate(batch.cells):
        if np.frombuffer(cells.buffers()[2] or b"", dtype=np.uint8).min(initial=255) <= ord("\r"):  # seldom
            breaks = np.asarray(pc.count_substring_regex(cells, r"[\r\n] *[^\r\n ]"))
            separators = np.asarray(pc.count_substring(cells, separator))
            error_message = "opens a quote that takes in the rows after it. Close the quote, or remove it."
            batch.require(column, (breaks == 0) | (separators < breaks * (len(batch.cells) - 1)), error_message)


def _find_header(name: str, lines: list[str]) -> tuple[str, list[str], int]:
    """The separator, the header's cells, and the number of lines up to the header's end."""

    def parse_records(separator: str) -> list[tuple[list[str], int]]:
        reader = csv.reader(lines, delimiter=separator)
        return [(cells, reader.line_num) for cells in reader if any(cell.strip() for cell in cells)]

    def score_separator(separator: str) -> tuple[tuple[int, int], str, list[str], int] | None:
        try:
            rows = parse_records(separator)
        except csv.Error:  # under the wrong separator, a long line is one oversized cell
            return None
        widths = Counter(len(cells) for cells, _ in rows if len(cells) > 1)
        if not widths:
            return None
        width, repeats = max(widths.items(), key=lambda item: item[::-1])
        # A title that a spreadsheet has padded to the table's width fills far fewer cells than the header does.
        filled = [sum(bool(cell.strip()) for cell in cells) * (len(cells) == width) for cells, _ in rows]
        header, end = next(row for row, count in zip(rows, filled, strict=True) if 1.5 * count >= max(filled))
        return (repeats, width), separator, [cell.strip() for cell in header], end

    if not "".join(lines).strip():
        raise DataError(f"{name} is empty")
    candidates = [match for separator in _SEPARATORS if (match := score_separator(separator))]
    if not candidates:  # a table of one column, or no table
        cells, end = next(iter(parse_records(",")), ([""], 1))
        return ",", [cells[0].strip()], end
    return max(candidates, key=lambda match: match[0])[1:]


def _create_opener(path: Path, encoding: str | None, sample: bool) -> tuple[Callable[[], pa.NativeFile], bool]:
    """Return a function that opens the text as UTF-8, from a temporary copy if needed, and whether it is truncated."""
    suffix = path.suffix.lower()

    def open_original() -> pa.NativeFile:
        return pa.input_stream(str(path), compression="gzip" if suffix == ".gz" else None)

    if encoding is None and suffix not in (".zip", ".xlsx"):
        return open_original, False
    directory = tempfile.TemporaryDirectory(prefix="dpxfin-", ignore_cleanup_errors=True)
    with ExitStack() as stack:
        output = stack.enter_context((Path(directory.name) / "table").open("wb"))
        if suffix in (".zip", ".xlsx"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            _require_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        if suffix == ".xlsx":
            is_truncated = convert_workbook(path, output, sample=sample)
        else:
            stream = archive.open(_get_only_member(path, archive)) if suffix == ".zip" else open_original()
            is_truncated = _copy_as_utf8(path, stack.enter_context(stream), output, encoding, sample)
    return lambda: pa.input_stream(str(Path(directory.name) / "table")), is_truncated


def _copy_as_utf8(path: Path, stream: IO[bytes], output: IO[bytes], encoding: str | None, sample: bool) -> bool:
    """Copy `stream` to `output`, and return whether `sample` stopped the copy early."""
    reader = stream if encoding is None else io.TextIOWrapper(stream, encoding=encoding, newline="")
    try:
        while block := reader.read(1 << 20):
            if sample and output.tell() > 2 * _BLOCK_BYTES:
                return True
            output.write(block.encode() if isinstance(block, str) else block)
            _require_unpacked_size(path, output.tell())
    except UnicodeError:
        raise DataError(f"{path} is not {encoding} text. Correct encoding under [data].") from None
    return False


def _require_unpacked_size(path: Path, size: int) -> None:
    max_bytes = MAX_UNPACKED_BYTES.get(path.suffix.lower())
    if max_bytes is not None and size > min(max_bytes, max(MAX_PACKING_RATIO * path.stat().st_size, 64 << 20)):
        raise DataError(
            f"{path} unpacks to more than the limits of {max_bytes >> 30} GiB and {MAX_PACKING_RATIO} times its size. "
            "Save it as plain CSV."
        )


def _get_only_member(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not Path(member.filename).name.startswith(".")
    ]
    if len(members) != 1 or members[0].flag_bits & 1:
        raise DataError(f"{path} must hold exactly one file, without a password; it holds {len(members)}")
    return members[0]

"""Conversion of an xlsx workbook to CSV."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import IO

from dpxfin.datasets.readers.batches import MAX_COLUMNS, DataError

_WIDTH_SAMPLE_ROWS = 60
_SAMPLE_SHEET_BYTES = 1 << 20  # about 25,000 cells
_ROW_END = re.compile(rb"</(\w+:|)row>")
_STRING_REFERENCE = re.compile(rb"""(\st=["']s["'][^>]*>\s*<(?:\w+:)?v>)(\d+)""")
_STRING_BOUNDARY = re.compile(rb"<(?=(?:\w+:)?si[\s/>]|/(?:\w+:)?sst>)")


def convert_workbook(path: Path, output: IO[bytes], *, sample: bool = False) -> bool:
    """Write the only non-empty sheet of a workbook as CSV in UTF-8.

    Args:
        path: The xlsx file.
        output: Receives the CSV.
        sample: Whether to convert only the leading rows of a large sheet.

    Returns:
        Whether rows were omitted.

    Raises:
        DataError: The workbook is damaged, has data on several sheets, or has too many columns.
    """
    import openpyxl

    text = io.TextIOWrapper(output, encoding="utf-8", newline="")
    try:
        truncated = _truncate_workbook(path) if sample else None
        book = openpyxl.load_workbook(truncated or path, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # the stored dimensions are often wrong
        sheets = [sheet for sheet in book.worksheets if any(cell is not None for row in sheet.values for cell in row)]
        if len(sheets) > 1:
            raise ValueError(
                f"the sheets {[sheet.title for sheet in sheets]} all hold data. Save each as its own file."
            )
        sheet = (sheets or book.worksheets)[0]
        width = max(map(len, islice(sheet.values, _WIDTH_SAMPLE_ROWS)), default=0)
        if width > MAX_COLUMNS:
            raise ValueError(f"it has {width:,} columns; the limit is {MAX_COLUMNS:,}")
        csv.writer(text).writerows(sheet.iter_rows(max_col=width or 1, values_only=True) if width else [])
        book.close()
    except (ValueError, LookupError, TypeError, SyntaxError, AttributeError) as error:
        raise DataError(f"{path} cannot be read as a workbook: {str(error)[:200]}") from None
    text.detach()
    return truncated is not None


def _truncate_workbook(path: Path) -> io.BytesIO | None:
    """Return a copy with only the leading rows and their shared strings, or None if every sheet is small.

    openpyxl parses all shared strings before the first row, so a row limit alone would not bound the time.
    """
    copy = io.BytesIO()
    string_indices: dict[int, int] = {}

    def renumber_string(match: re.Match[bytes]) -> bytes:
        return b"%s%d" % (match[1], string_indices.setdefault(int(match[2]), len(string_indices)))

    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as output:
        sheets = [name for name in archive.namelist() if re.search(r"worksheets/[^/]+\.xml$", name)]
        if all(archive.getinfo(name).file_size <= _SAMPLE_SHEET_BYTES for name in sheets):
            return None
        for name in sheets:
            with archive.open(name) as stream:
                xml = stream.read(_SAMPLE_SHEET_BYTES)
                if stream.read(1):
                    if not (row_ends := list(_ROW_END.finditer(xml))):
                        return None
                    prefix = row_ends[-1][1]
                    xml = xml[: row_ends[-1].end()] + b"</%ssheetData></%sworksheet>" % (prefix, prefix)
            output.writestr(name, _STRING_REFERENCE.sub(renumber_string, xml))
        for name in set(archive.namelist()).difference(sheets):
            with archive.open(name) as stream:
                if name.lower().endswith("sharedstrings.xml"):
                    output.writestr(name, _select_shared_strings(stream, string_indices))
                elif not name.endswith("calcChain.xml"):
                    output.writestr(name, stream.read())
    return copy


def _select_shared_strings(stream: IO[bytes], indices: Iterable[int]) -> bytes:
    """Return a shared string table with only the entries at `indices`, in that order."""
    parts, last_index = [b""], max(indices, default=0)  # the XML before the first entry, then each entry
    while len(parts) < last_index + 3 and (block := stream.read(1 << 20)):
        parts[-1:] = _STRING_BOUNDARY.split(parts[-1] + block)
    root = re.search(rb"<((?:\w+:)?sst)\b", parts[0])
    if root is None or len(parts) == 1:
        return parts[0]
    return b"<".join([parts[0], *(parts[index + 1] for index in indices), b"/%s>" % root[1]])

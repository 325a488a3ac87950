"""Output tables as CSV, in which text cannot become a spreadsheet formula, or as Parquet."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dpxfin.datasets.readers.sources import PARQUET_SUFFIXES, DataError
from dpxfin.runtime.spooling import open_staged_file
from dpxfin.validation.notices import INTERNAL

_FORMULA_CANDIDATE = r"^[\t\r]|(^|[;\t\r\n])[^[:graph:]]*[-=+@＝＋－＠]"  # matches all that `escape_formula` changes
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*")


def escape_formula(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet could start a formula in `text`, also after a semicolon."""
    return re.sub(r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=\s*[-=+@＝＋－＠])", "'", text)


def deduplicate_names(names: Iterable[str], reserved_names: Iterable[str]) -> Iterator[str]:
    """Add a suffix to each of `names` that equals an earlier one or one of `reserved_names`."""
    used_names = set(reserved_names)
    for name in names:
        while name in used_names:
            name += " (input)"
        used_names.add(name)
        yield name


@contextmanager
def open_table_writer(path: Path, names: Sequence[str]) -> Iterator[Callable[[Sequence[pa.Array]], None]]:
    """Open an output table, which appears at `path` only if the block succeeds.

    Args:
        path: The destination. A name that ends in .parquet, .parq or .pq gives Parquet, and any other gives CSV.
        names: The column names.

    Yields:
        A function that appends rows, given one array for each column. It must be called at least once.
    """
    with ExitStack() as stack:
        file = stack.enter_context(open_staged_file(path))
        parquet_writers: list[Any] = []

        def write_parquet(columns: Sequence[pa.Array]) -> None:
            from pyarrow.parquet import ParquetWriter

            batch = pa.record_batch(list(columns), names=list(names), metadata={"notice": INTERNAL})
            if not parquet_writers:
                parquet_writers.append(stack.enter_context(ParquetWriter(file, batch.schema, use_dictionary=False)))
            parquet_writers[0].write_batch(batch.cast(parquet_writers[0].schema))

        def write_csv(columns: Sequence[pa.Array]) -> None:
            batch = pa.record_batch([*map(_escape_cells, columns)], names=list(names))
            pyarrow.csv.write_csv(batch, file, pyarrow.csv.WriteOptions(include_header=False))

        is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
        if not is_parquet:
            file.write(_encode_header(names))

        def write_rows(columns: Sequence[pa.Array]) -> None:
            try:
                (write_parquet if is_parquet else write_csv)(columns)
            except pa.ArrowException as error:
                raise DataError(
                    f"{path} cannot hold the columns {list(names)}: {str(error)[:200]}. Export each id column with one "
                    "text or integer type."
                ) from None

        yield write_rows


def _encode_header(names: Sequence[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(escape_formula, names))  # the default line ending makes it quote both characters
    return text.getvalue().removesuffix("\r\n").encode(errors="replace") + b"\n"


def _escape_cells(cells: pa.Array) -> pa.Array:
    """Apply `escape_formula` to text. A negative number is no formula, so it stays a number."""
    if (
        pa.types.is_binary(cells.type)
        or pa.types.is_large_binary(cells.type)
        or pa.types.is_fixed_size_binary(cells.type)
    ):
        cells = cells.cast(pa.string())
    if not pa.types.is_string(cells.type):
        return cells
    is_candidate = pc.match_substring_regex(cells, _FORMULA_CANDIDATE).fill_null(False)
    texts = cells.filter(is_candidate).to_pylist()
    escaped = [text if _NEGATIVE_NUMBER.fullmatch(text) else escape_formula(text) for text in texts]
    return pc.replace_with_mask(cells, is_candidate, pa.array(escaped, pa.string())) if texts else cells

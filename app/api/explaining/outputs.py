"""Output paths for explanations, and CSV text that a spreadsheet does not evaluate."""

import csv
import io
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

from dpxfin.api.scoring import validate_output_path
from dpxfin.api.table_files import escape_formula
from dpxfin.datasets.readers.joining import History


def resolve_output_paths(out: str | PathLike[str], inputs: Sequence[History], overwrite: bool) -> tuple[Path, Path]:
    """Return the path of the CSV file and of the HTML report beside it.

    Args:
        out: The CSV file's path.
        inputs: The input tables, which must not be overwritten.
        overwrite: Whether existing outputs may be replaced.

    Raises:
        ValueError: Either path is an input, lies in a release or exists without `overwrite`, or `out` ends in .html.
    """
    path = Path(out)
    validate_output_path(path, *inputs, overwrite=overwrite)
    if path.suffix.lower() == ".html":
        raise ValueError(f"out={path} is reserved for the report. Give a name that ends in .csv.")
    validate_output_path(path.with_suffix(".html"), *inputs, overwrite=overwrite)
    return path, path.with_suffix(".html")


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode `rows` as UTF-8 CSV, with every string quoted and escaped by `escape_formula`."""
    text = io.StringIO()
    cells = ([escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(cells)
    return text.getvalue().encode()

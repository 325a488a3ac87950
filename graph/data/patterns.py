"""AMLworld's pattern file, which gives the typology of most laundering payments."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.readers.sources import DataError, Source
from dpxfin.datasets.schema import AMLWORLD_COLUMNS, AMLWORLD_LABEL
from dpxfin.graph.data.multigraph import Multigraph
from dpxfin.graph.data.reading import read_multigraph
from dpxfin.spec.arrays import Indices

NO_TYPOLOGY = "NONE"
MAX_BYTES = 200_000_000
_COLUMNS = (*AMLWORLD_COLUMNS, AMLWORLD_LABEL)
_BEGIN = re.compile(r"BEGIN LAUNDERING ATTEMPT - ([^:]{1,40}?)\s*(:.*)?")


def read_typologies(path: Path, graph: Multigraph) -> NDArray[np.str_]:
    """Look up the typology of each positive edge.

    Args:
        path: AMLworld's pattern file, of at most MAX_BYTES.
        graph: The labelled payments of the same data set.

    Returns:
        One typology for each positive edge, in the graph's order, or NO_TYPOLOGY if the file does not list the edge.

    Raises:
        DataError: The file is missing, too large or malformed, or lists no positive edge of `graph`.
    """
    line_numbers, typologies, rows = zip(*_parse_payments(path), strict=True)

    def read_batches() -> Iterator[tuple[pa.RecordBatch, Indices]]:
        yield pa.record_batch(list(map(list, zip(*rows, strict=True))), names=_COLUMNS), np.array(line_numbers)

    patterns = read_multigraph(Source(str(path), _COLUMNS, read_batches))
    by_hash = dict(zip(patterns.payment_hashes.tolist(), np.take(typologies, patterns.row_indices), strict=True))
    matches = np.array([by_hash.get(key, NO_TYPOLOGY) for key in graph.payment_hashes[graph.labels].tolist()], str)
    if (matches == NO_TYPOLOGY).all():
        raise DataError(f"{path} lists none of the positive payments of {graph.name}. Pass that table's pattern file.")
    return matches


def _parse_payments(path: Path) -> list[tuple[int, str, list[str]]]:
    """Return each payment's line number, typology and cells."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} must be a pattern file of at most {MAX_BYTES // 10**6} MB")
    payments, typology = [], None
    for number, line in enumerate(map(str.strip, path.read_text("utf-8-sig", "replace").splitlines()), start=1):
        if begin := _BEGIN.fullmatch(line):
            typology = begin[1]
        elif line.startswith("END LAUNDERING ATTEMPT"):
            typology = None
        elif typology and len(cells := line.split(",")) == len(_COLUMNS):
            payments.append((number, typology, cells))
        elif line:
            raise DataError(
                f"{path}, line {number}: expected 'BEGIN LAUNDERING ATTEMPT - TYPE', then payments of "
                f"{len(_COLUMNS)} cells, then 'END LAUNDERING ATTEMPT'. Pass AMLworld's pattern file."
            )
    if not payments:
        raise DataError(f"{path} lists no laundering attempt. Pass AMLworld's pattern file.")
    return payments

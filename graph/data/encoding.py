"""The encoding of a payment's row as edge inputs. It uses fixed constants, so both banks compute the same inputs."""

from itertools import pairwise

import numpy as np

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.extraction import LARGEST, TEXT_BUCKETS, list_inputs
from dpxfin.datasets.schema import Column, Schema
from dpxfin.spec import implements

type _BasisFunction = tuple[float, float, float]  # start, slope and stop, as in Encoding
_NO_STOP = 10 * LARGEST
_FOLDED_BUCKETS = 16
_DECADES = (0.0, *(10.0**power for power in range(8)))
_SATURDAY = 5


@implements("XBK-1")
def build_edge_encoding(schema: Schema) -> Encoding:
    """Build the piecewise-linear basis that maps raw features to edge inputs.

    Args:
        schema: The table's columns.

    Returns:
        An encoding that is not fitted to any row. None of its inputs reveals the date.
    """
    basis = [
        (source, *function)
        for source, column in enumerate(list_inputs(schema))
        if not (schema.layout == "amlworld" and column.name == "From Bank")  # an id, which the graph already holds
        for function in _build_basis(column)
    ]
    sources, *parameters = np.array(basis).T
    shapes = np.stack([*parameters, np.zeros(len(basis)), np.ones(len(basis))], dtype=np.float32)
    return Encoding(sources.astype(np.int64), shapes)


def _build_basis(column: Column) -> list[_BasisFunction]:
    if column.name.endswith(" (weekday)"):  # one flag per weekday would reveal the date in a two-week file
        return [(_SATURDAY - 1, 1.0, _NO_STOP)]
    if column.name.endswith(" (hour)"):
        return [(0.0, 1.0, _NO_STOP)]
    if column.categories:
        return [(code - 1, 1.0, code + 1) for code in range(len(column.categories))]
    if column.kind == "text":
        width = TEXT_BUCKETS // _FOLDED_BUCKETS
        return [(code - 1, 1.0, code + width) for code in range(0, TEXT_BUCKETS, width)]
    increasing = [(low, 1 / (high - low), _NO_STOP) for low, high in pairwise(column.knots or _DECADES)]
    return increasing if column.knots else [*increasing, (0.0, -1.0, _NO_STOP)]

"""Small synthetic tables, on which the checks train."""

import numpy as np

from dpxfin.datasets.schema import Column, Schema
from dpxfin.datasets.table import Table

_KNOTS = (-2.0, -1.0, 0.0, 1.0, 2.0)


def generate_table(
    rng: np.random.Generator, row_count: int, column_count: int, knots: tuple[float, ...] = _KNOTS
) -> Table:
    """Generate normal features, and about one positive in three from a logistic model of them.

    Args:
        rng: The source of the rows.
        row_count: The number of rows.
        column_count: The number of features.
        knots: Each feature's declared knots. With none, histogram queries choose them.
    """
    values = rng.standard_normal((row_count, column_count)).astype(np.float32)
    margins = values @ np.resize([1.0, -1.0], column_count) * (4 / np.sqrt(column_count)) - 2
    columns = tuple(Column(name=f"x{index}", kind="number", knots=knots) for index in range(column_count))
    schema = Schema(layout="table", label="label", columns=columns, reader_version=2)
    return Table("toy rows", schema, values, rng.logistic(size=row_count) < margins)


def generate_banks(
    rng: np.random.Generator,
    *,
    row_count: int,
    column_count: int,
    bank_count: int = 5,
    knots: tuple[float, ...] = _KNOTS,
) -> dict[str, Table]:
    """Generate `bank_count` tables by `generate_table`, whose sizes range from `row_count` to twice that."""
    sizes = np.linspace(row_count, 2 * row_count, bank_count).astype(int).tolist()
    return {f"bank-{index + 1}": generate_table(rng, size, column_count, knots) for index, size in enumerate(sizes)}

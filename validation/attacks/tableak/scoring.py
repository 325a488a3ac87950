"""The accuracy of a reconstruction, and two baselines that do not use the update."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from dpxfin.spec import implements
from dpxfin.validation.attacks.tableak.layout import Layout, RowMatrix


@implements("TAB-8")
def match_rows(layout: Layout, rows: RowMatrix, guess: RowMatrix) -> NDArray[np.intp]:
    """Return the permutation of `guess` that matches the most cells of `rows`, within the tolerances of `layout`.

    Raises:
        ValueError: The two tables differ in shape, or do not fit `layout`.
    """
    if rows.shape != guess.shape or rows.shape[1:] != (len(layout.columns),):
        raise ValueError(f"both tables must be [rows, {len(layout.columns)}], not {rows.shape} and {guess.shape}")
    match_counts = sum(
        np.abs(rows[:, None, index] - guess[:, index]) <= tolerance for index, tolerance in enumerate(layout.tolerances)
    )
    return np.asarray(linear_sum_assignment(match_counts, maximize=True)[1], dtype=np.intp)


@implements("TAB-8")
def score(layout: Layout, rows: RowMatrix, guess: RowMatrix) -> NDArray[np.bool_]:
    """Return which cells of `rows` the best permutation of `guess` matches. Their mean is TabLeak's accuracy."""
    return np.abs(rows - guess[match_rows(layout, rows, guess)]) <= layout.tolerances


@implements("TAB-9")
def guess_random_rows(table: RowMatrix, rows: int, rng: np.random.Generator) -> RowMatrix:
    """Return `rows` rows whose cells are drawn independently from the columns of `table`."""
    return np.take_along_axis(table, rng.integers(len(table), size=(rows, table.shape[1])), axis=0)


@implements("TAB-9")
def guess_constant_rows(layout: Layout, table: RowMatrix, rows: int) -> RowMatrix:
    """Return `rows` copies of the row that holds each column's most frequent category or median in `table`."""
    typical = [
        column.levels[int(np.argmax(column.frequencies))] if column.levels else np.median(table[:, column_index])
        for column_index, column in enumerate(layout.columns)
    ]
    return np.tile(np.array(typical, dtype=np.float64), (rows, 1))

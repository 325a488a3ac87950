"""The column statistics that the attacker knows, and the conversion between rows and network inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.spec import implements

RowMatrix = NDArray[np.float64]  # [rows, columns], with a number standing for each category
MAX_INPUTS = 2_000
TOLERANCE = 0.319  # deviations: the interval that holds a quarter of a normal distribution


@dataclass(frozen=True)
class ColumnStatistics:
    """One column's statistics.

    Attributes:
        levels: A categorical column's values. Empty for a numeric column.
        frequencies: The fraction of rows at each level.
        low: The minimum.
        high: The maximum.
        mean: The mean.
        std: The standard deviation.
        is_integer: Whether every value is an integer.
    """

    levels: tuple[float, ...]
    frequencies: tuple[float, ...]
    low: float
    high: float
    mean: float
    std: float
    is_integer: bool

    @property
    def span(self) -> float:
        """The range that a number is a fraction of: 1 for a column that never varies."""
        return self.high - self.low or 1.0


@dataclass(frozen=True)
class Layout:
    """A row's *relaxed* form has a probability for each category, and each number as a fraction of its range."""

    columns: tuple[ColumnStatistics, ...]

    @classmethod
    def of(cls, rows: ArrayLike, categorical: Sequence[bool]) -> Self:
        """Compute a table's statistics, which the attack assumes that the server knows.

        Args:
            rows: The table, shape [rows, columns], with a numeric code for each category.
            categorical: Whether each column is categorical.

        Raises:
            ValueError: A cell is not finite, the shapes differ, or the one-hot encoding exceeds `MAX_INPUTS`.
        """
        table = np.asarray(rows)
        if table.ndim != 2 or not table.size or table.shape[1] != len(categorical):
            raise ValueError(f"rows must have one column for each of the {len(categorical)} flags, not {table.shape}")
        layout = cls(
            tuple(_summarize_column(table, column_index, flag) for column_index, flag in enumerate(categorical))
        )
        if layout.inputs > MAX_INPUTS:
            raise ValueError(
                f"the table has {layout.inputs:,} inputs when one-hot encoded; the limit is {MAX_INPUTS:,}. "
                "Leave out some columns, or merge rare categories."
            )
        return layout

    @cached_property
    def categorical(self) -> NDArray[np.bool_]:
        """Whether each column is categorical."""
        return np.array([bool(column.levels) for column in self.columns])

    @cached_property
    def varies(self) -> NDArray[np.bool_]:
        """Whether each column has more than one value."""
        return np.array([column.high > column.low for column in self.columns])

    @cached_property
    def column_indices(self) -> NDArray[np.intp]:
        """The column that each input belongs to."""
        return np.repeat(np.arange(len(self.columns)), [len(column.levels) or 1 for column in self.columns])

    @property
    def inputs(self) -> int:
        """The number of encoded inputs."""
        return len(self.column_indices)

    @cached_property
    def tolerances(self) -> RowMatrix:
        """The error up to which a reconstructed value of each column counts as correct."""
        return np.array([0.0 if column.levels else TOLERANCE * column.std for column in self.columns])

    @cached_property
    def moments(self) -> tuple[RowMatrix, RowMatrix]:
        """The mean and deviation of each relaxed entry. A deviation of 0 becomes 1."""
        pairs: list[tuple[float, float]] = []
        for column in self.columns:
            number = ((column.mean - column.low) / column.span, column.std / column.span)
            pairs += [(frequency, np.sqrt(frequency * (1 - frequency))) for frequency in column.frequencies] or [number]
        means, deviations = np.array(pairs).T
        return means, np.where(deviations > 0, deviations, 1.0)

    def standardize(self, relaxed: NDArray[np.floating]) -> RowMatrix:
        """Center and scale the rows `relaxed` by `moments`."""
        return (relaxed - self.moments[0]) / self.moments[1]

    @implements("TAB-1")
    def encode(self, rows: RowMatrix) -> RowMatrix:
        """One-hot encode the categories of `rows`, then standardize every input."""
        if rows.shape[-1] != len(self.columns) or not np.isfinite(rows).all():
            raise ValueError(f"rows must hold {len(self.columns)} finite columns, as the layout's table did")
        parts = [
            cells == column.levels if column.levels else (cells - column.low) / column.span
            for column, cells in zip(self.columns, np.split(rows, len(self.columns), axis=-1), strict=True)
        ]
        return self.standardize(np.concatenate(parts, axis=-1, dtype=np.float64))

    @implements("TAB-1")
    def decode(self, relaxed: NDArray[np.floating]) -> RowMatrix:
        """Convert the rows `relaxed` to cells: take the likeliest category, and round integer columns."""
        cells = []
        for column_index, column in enumerate(self.columns):
            block = relaxed[..., self.column_indices == column_index].astype(np.float64)
            if column.levels:
                cells.append(np.take(column.levels, block.argmax(axis=-1)))
            else:
                numbers = column.low + (column.high - column.low) * block[..., 0]
                cells.append(np.round(numbers) if column.is_integer else numbers)
        return np.stack(cells, axis=-1)


def _summarize_column(table: NDArray[np.generic], column_index: int, categorical: bool) -> ColumnStatistics:
    cells = table[:, column_index].astype(np.float64)
    if not np.isfinite(cells).all():
        raise ValueError(f"column {column_index} has a missing or infinite cell. Fill it, or drop its row.")
    levels, counts = np.unique(cells, return_counts=True) if categorical else (np.empty(0), np.empty(0))
    low, high = float(cells.min()), float(cells.max())
    mean, std = (float(cells.mean()), float(cells.std())) if high > low else (low, 0.0)
    frequencies, is_integer = counts / len(cells), bool((cells == np.round(cells)).all())
    return ColumnStatistics(tuple(levels.tolist()), tuple(frequencies.tolist()), low, high, mean, std, is_integer)

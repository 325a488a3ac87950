"""The bins that trees split on, chosen from noised histograms only, and the mapping from values to bins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.features import histograms
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.extraction import LARGEST
from dpxfin.datasets.schema import Column
from dpxfin.spec import implements

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Vector

type BinCodes = NDArray[np.uint8]

MAX_BINS = 65  # the maximum number of bins per input, and of leaves per tree
_QUANTILE_COUNT = 24
_MAX_OCTAVES = 24
_INDICATOR_SLOPE = 1e30  # turns a piecewise-linear basis function into the indicator of its bin


@dataclass(frozen=True)
class Bins:
    """The bins of one input. Bin 0 holds missing numbers and every value outside the other bins.

    Attributes:
        starts: Inclusive lower edges of bins 1 and above, ascending.
        stops: Exclusive upper edges of the same bins.
        fractions: Noised fraction of rows in each bin, bin 0 included. The fractions sum to 1.
    """

    starts: NDArray[np.float32]
    stops: NDArray[np.float32]
    fractions: Vector

    @classmethod
    def from_encoding(cls, encoding: Encoding, input_index: int) -> Self:
        """Read the bins of input `input_index` from `encoding`.

        Raises:
            ValueError: The input has too many bins, or they are not in ascending order.
        """
        starts, _, stops, centers, _ = encoding.shapes[:, encoding.sources == input_index]
        if len(starts) >= MAX_BINS:
            raise ValueError(f"encoding has {len(starts)} bins for input {input_index}; trees allow {MAX_BINS - 1}")
        if (starts[1:] < starts[:-1]).any():
            raise ValueError(f"encoding's bins for input {input_index} must be in ascending order")
        fractions = np.clip(centers.astype(np.float64), 0, 1)
        fractions = np.append(max(1 - fractions.sum(), 0), fractions)
        return cls(starts, stops, fractions / fractions.sum())

    def compute_codes(self, values: NDArray[np.float32]) -> BinCodes:
        """Return the bin index of each of `values`, shape [row_count]."""
        values = np.ascontiguousarray(values)
        codes = np.zeros(len(values), dtype=np.uint8)
        for start in self.starts:  # for so few bins, several times faster than a binary search
            codes += values >= start
        codes *= values < np.append(np.float32(np.inf), self.stops).take(codes)
        return codes


def compute_bin_codes(values: NDArray[np.float32], encoding: Encoding) -> BinCodes:
    """Map raw features to bin indices.

    Args:
        values: Raw features, shape [row_count, input_count].
        encoding: The encoding that holds the bins.

    Returns:
        Bin indices, shape [input_count, row_count].
    """
    return np.stack(
        [Bins.from_encoding(encoding, input_index).compute_codes(column) for input_index, column in enumerate(values.T)]
    )


def compute_bin_fractions(encoding: Encoding, input_count: int) -> Vector:
    """Return the noised fraction of rows per bin of `encoding`, zero-padded to [input_count, maximum bin count]."""
    input_fractions = (Bins.from_encoding(encoding, input_index).fractions for input_index in range(input_count))
    return np.array([np.pad(fractions, (0, MAX_BINS - len(fractions))) for fractions in input_fractions])


@implements("TRE-1")
def choose_candidate_edges(octaves: histograms.Histogram, fine: histograms.Histogram, row_count: float) -> Vector:
    """Choose the last histogram stage's edges: quantiles for a column's bulk, occupied octaves for its tails.

    Args:
        octaves: The input's noised histogram over octaves.
        fine: Its noised histogram from the refinement stage.
        row_count: The noised number of rows.

    Returns:
        At most 64 ascending edges.
    """
    cumulative_counts = np.cumsum(_threshold_counts(fine, 1.5)[1:])
    quantile_masses = np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT * cumulative_counts[-1]
    # Both edges of the bin that holds a quantile are kept only if it is a spike, such as zero.
    quantile_bins = np.searchsorted(cumulative_counts, quantile_masses)
    spikes = quantile_bins[1:][quantile_bins[1:] == quantile_bins[:-1]]
    quantiles = fine.edges[np.clip(np.append(quantile_bins + 1, spikes), 0, len(fine.edges) - 1)]

    counts = _threshold_counts(octaves, 2.5)[1:-1]
    is_occupied_pair = (octaves.counts[1:-2] + octaves.counts[2:-1]) > 2.5 * np.sqrt(2) * octaves.noise_std
    occupied = np.flatnonzero((counts > 0) | np.append(is_occupied_pair, False) | np.append(False, is_occupied_pair))
    occupied = occupied[np.argsort(-octaves.counts[1:-1][occupied], kind="stable")[:_MAX_OCTAVES]]
    edges = np.concatenate([octaves.edges[:1], quantiles, octaves.edges[occupied], octaves.edges[occupied + 1]])
    edges = np.unique(edges)
    return edges[np.unique(np.linspace(0, len(edges) - 1, MAX_BINS - 1).round().astype(np.intp))]


@implements("TRE-1")
def choose_bins(
    inputs: Sequence[Column], input_histograms: Mapping[int, histograms.Histogram], row_count: float
) -> Encoding:
    """Build an encoding with one indicator feature per bin, centered at the bin's fraction of rows.

    Args:
        inputs: The model's input columns.
        input_histograms: The last noised histogram of each input, by input index.
        row_count: The noised number of rows.

    Returns:
        The encoding, with at most 64 bins per input.
    """
    indicators = histograms.choose_encoding(inputs, input_histograms, row_count)
    parts = []
    for input_index, column in enumerate(inputs):
        if column.kind == "text":
            starts, _, stops, fractions, _ = indicators.shapes[:, indicators.sources == input_index].astype(np.float64)
            largest_indices = np.sort(np.argsort(-fractions, kind="stable")[: MAX_BINS - 1])
            starts, stops, fractions = starts[largest_indices] + 1, stops[largest_indices], fractions[largest_indices]
            if len(fractions) and not fractions.any():  # too few rows to tell the categories apart
                fractions = np.full(len(fractions), 1 / len(fractions))
        else:
            starts, stops, fractions = _compute_numeric_bins(input_histograms[input_index])
        parts.append(np.stack(np.broadcast_arrays(input_index, starts, _INDICATOR_SLOPE, stops, fractions, 1)))
    table = np.concatenate(parts, axis=1)
    if not table.size:
        table = np.array([[0], [0], [_INDICATOR_SLOPE], [0], [0], [1]])
    return Encoding(table[0].astype(np.int64), table[1:].astype(np.float32, order="C"))


def _compute_numeric_bins(histogram: histograms.Histogram) -> tuple[Vector, Vector, Vector]:
    counts = np.maximum(histogram.counts, 0)
    counts[0] = _threshold_counts(histogram, 3)[0]
    fractions = counts[1:] / counts.sum() if counts.any() else np.full(len(counts) - 1, 1 / (len(counts) - 1))
    return histogram.edges, np.append(histogram.edges[1:], 10 * LARGEST), fractions


def _threshold_counts(histogram: histograms.Histogram, std_count: float) -> Vector:
    return histogram.counts * (histogram.counts > std_count * histogram.noise_std)

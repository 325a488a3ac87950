"""Selection of an encoding from noised histograms of the raw features.

Only the function that counts rows into bins reads private data. The others post-process the noised, pooled counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.extraction import LARGEST, MISSING, TEXT_BUCKETS
from dpxfin.datasets.schema import Column
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

type Edges = Mapping[int, Vector]  # bin edges by input index

_MISSING_THRESHOLD = MISSING / 2
_UNBOUNDED_STOP = 10 * LARGEST
_OCTAVE_EDGES = 2.0 ** np.arange(-30.5, 60)  # half-integer exponents, so that no integer lies on an edge
_LOWER_QUANTILE_LEVELS = np.array([0.003, 0.01, 0.02, 0.04, 0.08, 0.15, 0.27, 0.42])  # mirrored for the upper half
_VERSION_1_QUANTILE_LEVELS = (np.arange(8) + 0.5) / 8
_MAX_TAIL_LEVEL = 0.08  # the lowest quantile level under heavy noise
_OCCUPANCY_Z_SCORE = 2.5
_MAX_UNDETECTED_FRACTION = 0.03  # empty bins are merged only if a bin with this fraction of the rows is significant
_MAX_CATEGORY_COUNT = 48
_MERGED_BUCKET_COUNT = 64
_TARGET_FEATURE_NORM = 3.0
_COLUMN_BLOCK_SIZE = 16  # the columns of one cache line are gathered together


@dataclass(frozen=True)
class Histogram:
    """The noised histogram of one input, summed over all banks.

    Attributes:
        edges: Ascending bin edges. Bin i counts the values in [edges[i - 1], edges[i]), and both end bins are open.
        counts: Noised counts, shape [len(edges) + 1]. For a numeric input, bin 0 counts the missing values.
        noise_std: The standard deviation of the noise in each count.
    """

    edges: Vector
    counts: Vector
    noise_std: float


class _BasisFunction(NamedTuple):
    """The unscaled parameters of one feature of an `Encoding`, and its estimated variance."""

    start: float
    slope: float
    stop: float
    center: float
    variance: float


def count_stage_histograms(inputs: Sequence[Column]) -> tuple[int, ...]:
    """Count the histograms of each query stage. The schema determines the result, so no row is read.

    Args:
        inputs: The raw feature columns.

    Returns:
        One count per stage. The first stage covers every input, and two more cover any numeric inputs without knots.
    """
    refined_count = sum(map(_needs_refinement, inputs))
    return (len(inputs), refined_count, refined_count) if refined_count else (len(inputs),)


@implements("TRN-2")
def compute_histograms(values: NDArray[np.float32], edges: Edges) -> NDArray[np.int64]:
    """Compute exact histograms. A row adds 1 to exactly one bin of each input, even for unsorted or NaN edges.

    Args:
        values: Raw features, shape [row_count, input_count].
        edges: The bin edges of each input to count.

    Returns:
        The concatenated counts in the order of `edges`, with one more bin than edges for each input.
    """
    counts, indices = [], list(edges)
    for position, input_edges in enumerate(edges.values()):
        if not position % _COLUMN_BLOCK_SIZE:
            columns = values.take(indices[position : position + _COLUMN_BLOCK_SIZE], axis=1).T.copy()
            columns.sort(axis=1)
        ranks = columns[position % _COLUMN_BLOCK_SIZE].searchsorted(np.sort(input_edges.astype(np.float32)))
        cumulative_counts = np.concatenate([[0], ranks, [len(values)]])
        counts.append(cumulative_counts[1:] - cumulative_counts[:-1])
    return np.concatenate(counts)


def choose_stage_edges(
    inputs: Sequence[Column], input_histograms: Mapping[int, Histogram], stage: int, row_count: float, version: int = 2
) -> Edges:
    """Choose the bin edges of one query stage.

    Args:
        inputs: The raw feature columns.
        input_histograms: The latest histogram of each input, by index. It is unused at stage 0.
        stage: 0 for octaves, knots or text codes, 1 for finer bins in the occupied range, and 2 for quantiles.
        row_count: The noised number of rows that the histograms count.
        version: The plan's version. Version 1 has eight evenly spaced quantiles.

    Returns:
        The edges of each input that the stage queries.
    """
    if stage == 0:
        return {index: _choose_initial_edges(column) for index, column in enumerate(inputs)}
    choose_edges = _choose_fine_edges if stage == 1 else partial(_choose_quantile_edges, version=version)
    indices = [index for index, column in enumerate(inputs) if _needs_refinement(column)]
    return {index: _add_missing_edge(choose_edges(input_histograms[index], row_count)) for index in indices}


@implements("TRN-2")
def choose_encoding(
    inputs: Sequence[Column], input_histograms: Mapping[int, Histogram], row_count: float, version: int = 2
) -> Encoding:
    """Choose centered features whose typical L2 norm is the same on every table, so that one clip norm suits all.

    Args:
        inputs: The raw feature columns.
        input_histograms: The final histogram of each input, by index.
        row_count: The noised number of rows that the histograms count.
        version: The plan's version. Version 1 has a knot in every bin.

    Returns:
        The encoding. It has one constant feature if no input yields any.
    """
    features: list[tuple[float, ...]] = []
    for index, column in enumerate(inputs):
        build_basis = _build_text_basis if column.kind == "text" else partial(_build_numeric_basis, version=version)
        features += [(index, *function) for function in build_basis(column, input_histograms[index], row_count)]
    sources, *parameters, variances = np.array(features or [(0, 0.0, 0.0, _UNBOUNDED_STOP, 0.0, 1.0)]).T
    scales = np.array([column.scale for column in inputs])[sources.astype(np.int64)]
    scales *= _TARGET_FEATURE_NORM / np.sqrt(max(variances @ scales**2, 1.0))
    return Encoding(sources.astype(np.int64), np.array([*parameters, scales], dtype=np.float32))


def _needs_refinement(column: Column) -> bool:
    return column.kind == "number" and not column.knots


def _add_missing_edge(edges: Vector) -> Vector:
    """Add the edge that separates missing values, and sort and deduplicate the edges at float32 precision."""
    edges = np.append(_MISSING_THRESHOLD, np.clip(edges, -LARGEST, LARGEST))
    return np.unique(edges.astype(np.float32)).astype(np.float64)


def _choose_initial_edges(column: Column) -> Vector:
    if column.kind == "text":
        return np.arange(1.0, len(column.categories) + 1 if column.categories else TEXT_BUCKETS)
    knots = np.array(column.knots)
    return _add_missing_edge((knots[1:] + knots[:-1]) / 2 if column.knots else np.append(-_OCTAVE_EDGES, _OCTAVE_EDGES))


def _estimate_quantiles(histogram: Histogram, row_count: float, levels: Vector, *, min_z_score: float) -> Vector:
    """Estimate the quantiles at `levels` from the significant bins. The result is empty if those hold too few rows."""
    counts, edges, threshold = histogram.counts[2:-1], histogram.edges[1:], min_z_score * histogram.noise_std
    is_significant = counts > threshold
    for width in (2, 4)[: len(counts) // 4]:  # a diffuse mode is significant only in sums of adjacent bins
        is_significant_window = np.convolve(counts, np.ones(width), "valid") > threshold * np.sqrt(width)
        is_significant |= (np.convolve(is_significant_window, np.ones(width)) > 0) & (counts > histogram.noise_std)
    cumulative = np.cumsum(np.append(0, counts * is_significant))
    if cumulative[-1] < max(1, 0.4 * (row_count - max(histogram.counts[0], 0))):
        return np.empty(0)
    ranks = levels * cumulative[-1]
    bins = np.searchsorted(cumulative, ranks) - 1
    return np.asarray(edges[bins] + np.diff(edges)[bins] * (ranks - cumulative[bins]) / np.diff(cumulative)[bins])


def _choose_fine_edges(histogram: Histogram, row_count: float) -> Vector:
    """Return as many quantiles as the noise allows, and the two coarse edges that enclose them."""
    quantile_count = int(np.clip(row_count / (4 * histogram.noise_std + 1e-9), 16, 512))
    levels = (np.arange(quantile_count) + 0.5) / quantile_count
    quantiles = _estimate_quantiles(histogram, row_count, levels, min_z_score=3.7)
    if not len(quantiles):
        return quantiles
    first_bin, last_bin = np.searchsorted(histogram.edges, quantiles[[0, -1]])
    return np.append(quantiles, histogram.edges[[first_bin - 1, last_bin]])


def _choose_quantile_edges(histogram: Histogram, row_count: float, *, version: int) -> Vector:
    """Return quantiles that reach as far into each tail as the noise allows, and three edges beyond each tail."""
    tail_level = min(_OCCUPANCY_Z_SCORE * histogram.noise_std / row_count, _MAX_TAIL_LEVEL)
    levels = _LOWER_QUANTILE_LEVELS[tail_level <= _LOWER_QUANTILE_LEVELS]
    levels = np.append(levels, 1 - levels[::-1]) if version > 1 else _VERSION_1_QUANTILE_LEVELS
    quantiles = _estimate_quantiles(histogram, row_count, levels, min_z_score=1.5)
    if not len(quantiles):
        return quantiles
    low, median, high, tail_factors = quantiles[0], np.median(quantiles), quantiles[-1], np.array([0.5, 1.5, 4.0])
    return np.concatenate([quantiles, low - tail_factors * (median - low), high + tail_factors * (high - median)])


def _build_numeric_basis(
    column: Column, histogram: Histogram, row_count: float, *, version: int
) -> list[_BasisFunction]:
    """Build one linear segment between adjacent knots, and an indicator of missing values if they are significant."""
    edges, counts = histogram.edges[1:], histogram.counts
    has_missing = counts[0] > 3 * histogram.noise_std
    indicators = [_build_indicator(2 * MISSING, _MISSING_THRESHOLD, counts[0] / row_count)] if has_missing else []
    if len(edges) < 2 and not column.knots:
        return indicators + _build_default_basis()
    knots, counts = (np.array(column.knots), counts) if column.knots else _fit_knots(histogram, row_count, version)
    # Each fraction is computed from the smaller tail, so that it accumulates the noise of fewer bins.
    upper_tails, lower_tails = np.cumsum(counts[::-1])[::-1][2:], np.cumsum(counts)[1:-1]
    fractions = np.where(upper_tails < lower_tails, upper_tails / row_count, 1 - lower_tails / row_count).clip(0, 1)
    fractions = np.resize(fractions, len(knots) - 1)  # knots that are equal in float32 have a single edge
    return indicators + [
        _BasisFunction(low, 1 / max(high - low, 1e-30), _UNBOUNDED_STOP, fraction, fraction * (1 - fraction))
        for low, high, fraction in zip(knots[:-1], knots[1:], fractions, strict=True)
    ]


def _fit_knots(histogram: Histogram, row_count: float, version: int) -> tuple[Vector, Vector]:
    """Return a knot in each occupied bin, and the counts of the missing values and of each knot.

    Several quantiles fall on a frequent value, such as zero. Knots in the empty bins between them would repeat one
    feature, which would then dominate the gradient's norm.
    """
    edges, counts, threshold = histogram.edges[1:], histogram.counts, _OCCUPANCY_Z_SCORE * histogram.noise_std
    midpoints = (edges[1:] + edges[:-1]) / 2
    knots = np.array([2 * edges[0] - midpoints[0], *midpoints, 2 * edges[-1] - midpoints[-1]])
    is_occupied = counts[1:] > threshold
    if version == 1 or threshold > _MAX_UNDETECTED_FRACTION * row_count or not is_occupied.any():
        return knots, counts
    knots = knots[is_occupied]
    # Rare positives are often outliers, so one more segment covers each tail.
    span = float(np.ptp(knots)) or max(abs(knots[0]), 1.0)
    return np.r_[knots[0] - span, knots, knots[-1] + span], np.r_[counts[0], 0, counts[1:][is_occupied], 0]


def _build_default_basis() -> list[_BasisFunction]:
    """Build segments between powers of 3 on both sides of zero, for an input whose scale the noise conceals."""
    knots = np.append(0, 3.0 ** np.arange(-1, 15))
    segments = list(zip(knots[:-1], np.diff(knots), strict=True))
    positive = [_BasisFunction(start, 1 / width, _UNBOUNDED_STOP, 0.0, 0.15) for start, width in segments]
    negative = [_BasisFunction(-start, -1 / width, _UNBOUNDED_STOP, 0.0, 0.0) for start, width in segments[:6]]
    return positive + negative


def _build_text_basis(column: Column, histogram: Histogram, row_count: float) -> list[_BasisFunction]:
    """Build an indicator for each declared category, or else for each hash bucket with a significant count."""
    counts = histogram.counts
    if column.categories:
        codes = np.arange(len(column.categories))
    elif 4 * histogram.noise_std > 0.2 * row_count:  # too few rows to detect the occupied buckets
        width, variance = TEXT_BUCKETS // _MERGED_BUCKET_COUNT, 1 / _MERGED_BUCKET_COUNT
        return [_build_indicator(code, code + width, 0.0, variance) for code in range(0, TEXT_BUCKETS, width)]
    else:
        # An id column fills all buckets uniformly, so no bucket exceeds a threshold that is relative to the median.
        median = max(float(np.median(counts)), 0.0)
        threshold = max(median + 3.7 * histogram.noise_std, 3 * median, row_count / 500)
        top_codes = np.argsort(-counts, kind="stable")[:_MAX_CATEGORY_COUNT]
        codes = np.sort(top_codes[counts[top_codes] > threshold])
    return [_build_indicator(code, code + 1, counts[code] / row_count) for code in codes.tolist()]


def _build_indicator(low: float, high: float, fraction: float, variance: float | None = None) -> _BasisFunction:
    """Build the indicator of [low, high), centered on `fraction`. The default variance is the Bernoulli variance."""
    fraction = min(max(fraction, 0.0), 1.0)
    return _BasisFunction(low - 1, 1.0, high, fraction, fraction * (1 - fraction) if variance is None else variance)

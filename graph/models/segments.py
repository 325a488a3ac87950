"""Reductions of message rows by receiving node, in plain PyTorch for any device and precision.

Row m of `values` belongs to segment `segments[m]`. An empty segment reduces to 0.
"""

from typing import Literal

from torch import Tensor


def sum_segments(values: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Sum the rows of each segment.

    Args:
        values: Shape [row_count, width].
        segments: Each row's segment index, shape [row_count].
        segment_count: Number of output rows.

    Returns:
        The sums, shape [segment_count, width].
    """
    return values.new_zeros(segment_count, values.shape[1]).index_add_(0, segments, values)


def compute_segment_extremes(
    values: Tensor, segments: Tensor, segment_count: int, reduction: Literal["amin", "amax"]
) -> Tensor:
    """Compute each segment's minimum or maximum. Tied rows divide its gradient equally.

    Args:
        values: Shape [row_count, width].
        segments: Each row's segment index, shape [row_count].
        segment_count: Number of output rows.
        reduction: "amin" for the minimum, "amax" for the maximum.

    Returns:
        The extremes, shape [segment_count, width].
    """
    # PyTorch counts an initial value that equals the extreme as a tie, even with include_self=False.
    initial = values.new_full((segment_count, values.shape[1]), float("inf"))
    extremes = initial.scatter_reduce(0, segments[:, None].expand_as(values), values, reduction, include_self=False)
    return extremes.masked_fill(segments.bincount(minlength=segment_count)[:, None] == 0, 0)


def normalize_segments(weights: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Divide positive weights by their segment's sum.

    Args:
        weights: Shape [row_count, head_count].
        segments: Each row's segment index, shape [row_count].
        segment_count: Number of segments.

    Returns:
        Weights of the same shape that sum to 1 in each segment and head.
    """
    return weights / sum_segments(weights, segments, segment_count).index_select(0, segments)


def compute_segment_softmax(scores: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Compute the softmax over the rows of each segment, without overflow.

    Args:
        scores: Shape [row_count, head_count].
        segments: Each row's segment index, shape [row_count].
        segment_count: Number of segments.

    Returns:
        Weights of the same shape that sum to 1 in each segment and head.
    """
    maxima = compute_segment_extremes(scores.detach(), segments, segment_count, "amax")
    return normalize_segments((scores - maxima.index_select(0, segments)).exp(), segments, segment_count)

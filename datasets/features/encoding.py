"""The map from raw features to the model's bounded features."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec import implements

MAX_FEATURE_COUNT = 50_000


@dataclass(frozen=True)
class Encoding:
    """A piecewise-linear basis over the raw features.

    For its raw feature x, a feature equals scale * (clip(slope * (x - start), 0, 1) * [x < stop] - center).

    Attributes:
        sources: The index of the raw feature that each feature reads, shape [feature_count].
        shapes: Each feature's start, slope, stop, center and scale, shape [5, feature_count].

    Raises:
        ValueError: An array has the wrong shape or type, a source is negative, or a parameter is not finite.
    """

    sources: NDArray[np.int64]
    shapes: NDArray[np.float32]

    def __post_init__(self) -> None:
        sources, shapes = self.sources, self.shapes
        if sources.ndim != 1 or sources.dtype != np.int64 or not 0 < len(sources) <= MAX_FEATURE_COUNT:
            raise ValueError(
                f"an encoding's sources must be an int64 vector of 1 to {MAX_FEATURE_COUNT:,} features, "
                f"got {sources.dtype} of shape {sources.shape}"
            )
        if shapes.shape != (5, len(sources)):
            raise ValueError(f"an encoding's shapes must have shape {(5, len(sources))}, got {shapes.shape}")
        if sources.min() < 0:
            raise ValueError(f"an encoding's sources must be non-negative indices, got {sources.min()}")
        if not np.isfinite(shapes).all():
            raise ValueError(f"an encoding's shapes must be finite, got {shapes[~np.isfinite(shapes)][0]}")

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.sources)

    @implements("TRN-1")
    def compute_features(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Evaluate the basis on each row independently.

        Args:
            values: Raw features, shape [row_count, input_count].

        Returns:
            A new array of features, shape [row_count, feature_count]. It is column-major if `values` is, which
            gives the same numbers sooner, because each operation then runs along many rows.
        """
        start, slope, stop, center, scale = self.shapes
        is_column_major = values.flags.f_contiguous and not values.flags.c_contiguous
        features = values.T.take(self.sources, axis=0).T if is_column_major else values.take(self.sources, axis=1)
        is_below_stop = np.less(features, stop, out=np.empty_like(features))
        with np.errstate(over="ignore"):  # clipping maps an overflow to 0 or 1
            features -= start
            features *= slope
            np.clip(features, 0, 1, out=features)
            features *= is_below_stop
            features -= center
            features *= scale
        return features

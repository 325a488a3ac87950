"""`Encoding.compute_features` in one compiled pass, with the same float32 operations in the same order."""

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.sgd.simd import compile_entry_point
from dpxfin.spec import implements


@implements("TRN-1")
def encode_values(encoding: Encoding, values: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return `encoding.compute_features(values)`, several times faster.

    Args:
        encoding: The basis.
        values: Raw features, shape [row_count, input_count].

    Raises:
        ValueError: If the encoding reads a column that `values` lack.
    """
    if (source := encoding.sources.max()) >= values.shape[1]:  # the kernel checks no index
        raise ValueError(f"each encoding source must be below {values.shape[1]}, got {source}")
    features = np.empty((len(values), encoding.width), dtype=np.float32)
    # One array type for each argument, so that the kernel is compiled only once.
    values, shapes = (np.require(array, np.float32, ["C", "W", "A"]) for array in (values, encoding.shapes))
    _fill_features(features, values, encoding.sources.astype(np.uint32), shapes)
    return features


@compile_entry_point
def _fill_features(
    features: NDArray[np.float32], values: NDArray[np.float32], sources: NDArray[np.uint32], shapes: NDArray[np.float32]
) -> None:
    starts, slopes, stops, centers, scales = shapes[0], shapes[1], shapes[2], shapes[3], shapes[4]
    zero, one, inputs = np.float32(0), np.float32(1), np.empty(len(sources), dtype=np.float32)
    for row in range(len(values)):
        for index in range(len(sources)):  # apart from the arithmetic, so that the next loop is vectorized
            inputs[index] = values[row, sources[index]]
        for index in range(len(sources)):
            feature = (inputs[index] - starts[index]) * slopes[index]
            feature = zero if feature < zero else feature
            feature = one if feature > one else feature
            feature *= one if inputs[index] < stops[index] else zero
            features[row, index] = (feature - centers[index]) * scales[index]

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.sgd.cpu_encoding import encode_values
from dpxfin.spec import verifies


@verifies("TRN-1")
@pytest.mark.parametrize("width", [1, 7, 203])
def test_compiled_features_equal_numpy_features_exactly(width):
    rng = np.random.default_rng(width)
    encoding = Encoding(rng.integers(9, size=width), rng.normal(size=(5, width)).astype(np.float32))
    values = rng.normal(size=(500, 9)).astype(np.float32)
    values[:200] = rng.choice([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-44, 0, *encoding.shapes[2, :3]], (200, 9))
    for rows in (values, values[::2], values[:0]):
        assert_array_equal(encode_values(encoding, rows), encoding.compute_features(rows), strict=True)


def test_source_beyond_last_column_is_rejected():
    with pytest.raises(ValueError, match="must be below 2, got 2"):
        encode_values(Encoding(np.array([2]), np.ones((5, 1), np.float32)), np.zeros((1, 2), np.float32))

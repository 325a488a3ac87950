import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies


@verifies("TRN-1")
def test_encoding_clips_centers_and_scales_features():
    encoding = Encoding(np.array([0]), np.float32([[10], [0.5], [20], [0.25], [2]]))
    assert_allclose(encoding.compute_features(np.float32([[-1e30], [11], [15], [20]]))[:, 0], [-0.5, 0.5, 1.5, -0.5])


@verifies("TRN-1")
def test_read_table_isolates_outlier_row(payments):
    outlier = payments.iloc[:1].assign(**{"Amount Paid": 1e10, "Payment Currency": "Zloty", "From Bank": "999999"})
    assert_array_equal(read_table(pd.concat([outlier, payments])).values[1:], read_table(payments).values)


@pytest.mark.parametrize(
    ("sources", "shapes", "message"),
    [
        (np.zeros(0, np.int64), np.ones((5, 0)), r"1 to 50,000 features, got int64 of shape \(0,\)"),
        (np.zeros(50_001, np.int64), np.ones((5, 50_001)), "1 to 50,000 features"),
        (np.zeros(1), np.ones((5, 1)), "got float64"),
        (np.array([0]), np.ones((4, 1)), r"shape \(5, 1\), got \(4, 1\)"),
        (np.array([-1]), np.ones((5, 1)), "non-negative indices, got -1"),
        (np.array([0]), np.full((5, 1), np.inf), "finite, got inf"),
    ],
)
def test_encoding_rejects_invalid_arrays(sources, shapes, message):
    with pytest.raises(ValueError, match=message):
        Encoding(sources, shapes.astype(np.float32))


def test_features_do_not_depend_on_memory_order():
    rng = np.random.default_rng(0)
    encoding = Encoding(rng.integers(0, 3, 8), rng.normal(size=(5, 8)).astype(np.float32))
    values = rng.normal(size=(50, 3)).astype(np.float32)
    actual = encoding.compute_features(np.asfortranarray(values))
    assert actual.flags.f_contiguous
    assert np.array_equal(actual, encoding.compute_features(values))

"""Any forest and encoding is either rejected without reading a row, or gives exact sums of bounded sensitivity."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.trees import sums
from dpxfin.models.trees.bins import MAX_BINS, compute_bin_codes
from dpxfin.models.trees.forest import TREE_SIZE, Forest
from dpxfin.models.trees.sums import BoostedRows, validate_forest_request
from dpxfin.spec import verifies

INPUT_COUNT, NEW_TREE_COUNT, MAX_TREE_COUNT, ROW_COUNT = 3, 2, 6, 8
EXTREME_FEATURES = np.float32([-3.4e38, -1e30, -1, -0.0, 0, 1e-45, 1, 1e29, 3.4e38])
EXTREME_LEAVES = [-1e3, -16, -1 / 128, -0.0, 5e-324, 1 / 128, 16, 1e3]
CORRUPTIONS = [np.nan, np.inf, -1.7e308, -1, -0.0, 0.5, 2, 3, 64, 65, 255, 256, 1000.0000001, 2.0**63, 1.7e308]


def draw_request(rng):
    """Draw a request at the limits of the valid range, then corrupt about half of the requests."""
    tree_count = rng.integers(NEW_TREE_COUNT - 1, MAX_TREE_COUNT + 2)
    first_limit = rng.integers(MAX_BINS)
    branches = [
        rng.integers(limit + 1, size=(tree_count, MAX_BINS)) for limit in (first_limit, MAX_BINS - 1 - first_limit)
    ]
    leaves = rng.choice(EXTREME_LEAVES, (tree_count, MAX_BINS)) * rng.choice([1, 1e-3], (tree_count, 1))
    flat = Forest(rng.integers(INPUT_COUNT, size=(tree_count, 2)), np.stack(branches, axis=1), leaves).to_flat()
    if rng.random() < 0.4:
        offset = rng.choice([0, 1, rng.integers(TREE_SIZE)])
        flat[rng.integers(tree_count) * TREE_SIZE + offset] = rng.choice(CORRUPTIONS)
    bin_counts = rng.choice([0, 1, 5, MAX_BINS - 1, MAX_BINS], INPUT_COUNT, p=[0.2, 0.2, 0.2, 0.37, 0.03])
    bin_counts[0] = max(bin_counts[0], 1)
    sources = rng.permutation(np.arange(INPUT_COUNT).repeat(bin_counts))
    shapes = rng.choice(EXTREME_FEATURES, (5, len(sources)))
    if rng.random() < 0.9:
        shapes[0].sort()
    return flat, Encoding(sources, shapes)


def validate_request(flat, encoding):
    validate_forest_request(
        flat, encoding, input_count=INPUT_COUNT, new_tree_count=NEW_TREE_COUNT, max_tree_count=MAX_TREE_COUNT
    )


def assert_sums_are_exact_and_bounded(flat, encoding, rng):
    values = rng.choice(np.append(EXTREME_FEATURES, np.float32([np.nan, np.inf, -np.inf])), (ROW_COUNT, INPUT_COUNT))
    labels = rng.random(ROW_COUNT) < 0.5

    def compute_sums(rows):
        return BoostedRows(compute_bin_codes(values[rows], encoding), labels[rows]).compute_leaf_sums(
            flat, NEW_TREE_COUNT
        )

    assert compute_sums([]).tobytes() == np.zeros((NEW_TREE_COUNT, 2, MAX_BINS)).tobytes()
    contributions = np.array([compute_sums([row]) for row in range(ROW_COUNT)])
    for tree_sums in contributions.reshape(-1, 2 * MAX_BINS):
        assert sum(Fraction(term) ** 2 for term in tree_sums[tree_sums != 0]) <= 1, "sensitivity exceeded"
    integer_total = (contributions * 2**20).astype(np.int64).sum(axis=0)
    assert_array_equal(compute_sums(rng.permutation(ROW_COUNT)) * 2**20, integer_total)


def count_accepted_requests(request_count):
    rng, accepted_count = np.random.default_rng(0), 0
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        for _ in range(request_count):
            with np.errstate(under="ignore"):
                flat, encoding = draw_request(rng)
            try:
                validate_request(flat, encoding)
            except ValueError:
                continue
            assert_sums_are_exact_and_bounded(flat, encoding, rng)
            accepted_count += 1
    return accepted_count


@verifies("TRE-4")
def test_request_is_rejected_without_rows_or_gives_exact_bounded_sums():
    assert 100 < count_accepted_requests(400) < 300


def test_sensitivity_check_detects_oversized_contributions(monkeypatch):
    oversized_pairs = sums.tabulate_row_contributions() * 1.001
    monkeypatch.setattr(sums, "tabulate_row_contributions", lambda: oversized_pairs)
    with pytest.raises(AssertionError):
        count_accepted_requests(50)


@pytest.mark.parametrize(
    ("flat", "sources", "dtype", "message"),
    [
        (np.zeros(7 * TREE_SIZE), [0], np.float32, "at most 6 trees"),
        (np.zeros(TREE_SIZE), [0], np.float32, "2 new trees"),
        (np.zeros((2, TREE_SIZE)), [0], np.float32, "2 new trees"),
        (np.zeros(2 * TREE_SIZE + 1), [0], np.float32, "values per tree"),
        (np.zeros(2 * TREE_SIZE, np.complex128), [0], np.float32, "float64 vector"),
        (np.tile(np.repeat([0, 1.7e308, 0], [2, 2 * MAX_BINS, MAX_BINS]), 2), [0], np.float32, "branches"),
        (np.tile(np.repeat([0, 33.0, 0], [2, 2 * MAX_BINS, MAX_BINS]), 2), [0], np.float32, "branches"),
        (np.zeros(2 * TREE_SIZE), [3], np.float32, "sources"),
        (np.zeros(2 * TREE_SIZE), [0], np.float16, "float32"),
        (np.zeros(2 * TREE_SIZE), [1] * MAX_BINS, np.float32, "65 bins for input 1"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_validate_forest_request_names_the_violation(flat, sources, dtype, message):
    with pytest.raises(ValueError, match=message):
        validate_request(flat, Encoding(np.array(sources), np.zeros((5, len(sources)), dtype)))

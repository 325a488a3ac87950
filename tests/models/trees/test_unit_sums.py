import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.round_mechanisms import BankState
from dpxfin.mechanisms import NoiseSource
from dpxfin.models.trees.bins import MAX_BINS
from dpxfin.models.trees.forest import TREE_SIZE
from dpxfin.models.trees.sums import tabulate_row_contributions
from dpxfin.models.trees.unit_sums import MAX_NORM, sum_clipped_units
from dpxfin.spec import verifies

STEPS = st.integers(-MAX_NORM, MAX_NORM) | st.sampled_from([-MAX_NORM, 1, MAX_NORM])
ROWS = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, MAX_BINS - 1]), STEPS, STEPS), min_size=1)


def sum_steps(rows):
    units, leaves, *pairs = np.array(rows, np.int64).reshape(-1, 4).T
    return sum_clipped_units(leaves, np.array(pairs) / MAX_NORM, units.copy()) * MAX_NORM


@verifies("UNI-8")
@given(ROWS)
def test_removing_unit_changes_sums_by_its_clipped_vector(rows):
    rows = sorted(rows, key=lambda row: row[0])
    unit = rows[len(rows) // 2][0]
    unit_rows = [row for row in rows if row[0] == unit]
    difference = sum_steps(rows) - sum_steps([row for row in rows if row[0] != unit])
    assert_array_equal(difference, np.rint(sum_steps(unit_rows[::-1])))
    assert sum(int(step) ** 2 for step in difference.ravel()) <= MAX_NORM**2
    unclipped = np.zeros((2, MAX_BINS))
    for _, leaf, *pair in unit_rows:
        unclipped[:, leaf] += pair
    assert_allclose(difference, unclipped / max(1, np.linalg.norm(unclipped) / MAX_NORM), atol=3)


@verifies("UNI-8")
def test_hub_is_clipped_without_overflow():
    row_count = 300_000
    sums = sum_clipped_units(np.arange(row_count) % 2, np.ones((2, row_count)), np.zeros(row_count, np.intp))
    assert_allclose(sums[:, :2], 0.5, atol=2 / MAX_NORM)
    assert np.square(sums).sum() <= 1


@verifies("UNI-8")
def test_units_of_one_row_are_not_clipped():
    pairs = tabulate_row_contributions().reshape(2, -1)
    leaves = np.arange(pairs.shape[1]) % MAX_BINS
    expected = [np.bincount(leaves, terms) for terms in pairs]
    assert_array_equal(sum_clipped_units(leaves, pairs, np.arange(len(leaves))), expected)


@verifies("UNI-8")
@pytest.mark.parametrize(("hashes", "is_bounded"), [(np.zeros(50, np.uint64), True), (None, False)])
def test_bank_bounds_leaf_sums_by_unit(hashes, is_bounded):
    rows = BankRows(np.zeros((50, 1), np.float32), np.ones(50, np.bool_), hashes)
    state = BankState("north", rows, NoiseSource(), model_factory=None, execution=None)
    encoding = Encoding(np.zeros(1, np.int64), np.ones((5, 1), np.float32))
    sums = state.subsample_rows(encoding, (1.0, 1.0)).compute_leaf_sums(np.zeros(TREE_SIZE), 1)
    assert np.linalg.norm(sums) == pytest.approx(1 if is_bounded else 50, rel=1e-4)

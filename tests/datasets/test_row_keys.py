import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dpxfin.datasets.readers.batches import Batch, DataError
from dpxfin.datasets.row_keys import MISSING_DAY, SegmentEncoder, convert_to_days, hash_strings, hash_units


def build_batch(*columns):
    arrays = [pa.array(column) for column in columns]
    return Batch("rows.csv", ("first", "second")[: len(arrays)], arrays, np.arange(1, len(arrays[0]) + 1))


@given(st.lists(st.text("a\0é", max_size=19), min_size=1, max_size=30), st.integers(0, 3))
def test_string_hash_depends_only_on_string(texts, offset):
    hashes = hash_strings(pa.array(["padding"] * offset + texts + ["suffix"]).slice(offset, len(texts))).tolist()
    assert hashes == [int(hash_strings(pa.array([text]))[0]) for text in texts]
    assert len(set(hashes)) == len(set(texts))


def test_sequential_identifiers_do_not_collide_and_fill_pools_evenly():
    hashes = hash_strings(pa.array([f"customer-{number}" for number in range(102_400)]))
    assert len(np.unique(hashes)) == len(hashes)
    assert 8 < np.bincount(hashes % 1024).std() < 12  # 10 for a uniform hash


def test_units_match_after_normalization_and_differ_between_banks():
    hashes = hash_units(build_batch(["1", "01", "2", "ab", "1", "1"], ["ab", " AB", "ab", "1", "", ""]), [0, 1], 0)
    assert np.unique(hashes, return_inverse=True, sorted=True)[0].size == 5
    assert hashes[0] == hashes[1]


def test_rows_without_unit_columns_are_distinct_across_batches():
    batch = build_batch(["a", "a"])
    assert len({*hash_units(batch, [], 0), *hash_units(batch, [], 2)}) == 4


def test_days_round_down_and_mark_missing_times():
    assert_array_equal(convert_to_days(np.array([-1, 86_399, 86_400, np.nan])), [-1, 0, 1, MISSING_DAY])


def test_segment_numbers_persist_across_batches_up_to_limit():
    encoder = SegmentEncoder(0)
    assert_array_equal(encoder.encode_batch(build_batch(["b", "a", " b"])), [0, 1, 0])
    assert_array_equal(encoder.encode_batch(build_batch([None, "a"])), [2, 1])
    with pytest.raises(DataError, match="'first' has more than 10,000 distinct values"):
        encoder.encode_batch(build_batch(np.arange(10_000)))

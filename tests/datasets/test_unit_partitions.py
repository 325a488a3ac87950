"""Out-of-core reading against reading in memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpxfin.datasets.readers.joining import extract_batches
from dpxfin.datasets.schema import open_table
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.simulator.exports import EXPORT_ROLES
from dpxfin.datasets.table import read_table, read_table_chunks
from dpxfin.spec import verifies


@pytest.fixture(scope="module", params=["amlworld-account", "amlworld-customer", "exports-account", "exports-customer"])
def case(request, payments):
    """A table, earlier payments that overlap it, and the result of reading both in memory."""
    layout, unit = request.param.split("-")
    frame, settings = payments, DataSettings()
    if layout == "exports":
        frame, settings = simulate(3000, seed=0, prevalence=0.2).to_exports(3), DataSettings(**EXPORT_ROLES)
    data, earlier = frame.iloc[2000:], frame.iloc[:2500]
    return data, earlier, read_table(data, settings, unit=unit, earlier=earlier)


@verifies("SCL-1")
def test_chunks_hold_whole_units_and_equal_the_table(case, use_small_chunks, tmp_path):
    data, earlier, expected = case
    use_small_chunks()
    source = open_table(data, expected.schema.settings)
    chunks = list(read_table_chunks(source, expected.schema, earlier=earlier, directory=tmp_path))
    assert len(chunks) > 2
    assert sum(len(np.unique(chunk.accounts)) for chunk in chunks) == len(np.unique(expected.accounts))
    assert_array_equal(np.sort(np.concatenate([chunk.row_indices for chunk in chunks])), np.arange(len(expected)))
    for chunk in chunks:
        assert chunk.digest() == expected.select(chunk.row_indices).digest()


@pytest.mark.parametrize("row_count", [1, 4000])
def test_scoring_batches_are_in_file_order(case, use_small_chunks, row_count):
    data, earlier, table = case
    expected = np.concatenate(list(extract_batches(data[:row_count], table.schema, earlier)))
    use_small_chunks()
    batches = list(extract_batches(data[:row_count], table.schema, earlier))
    assert len(batches) > (row_count > 1)
    assert_array_equal(np.concatenate(batches), expected)

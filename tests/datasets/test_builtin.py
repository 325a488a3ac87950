import pytest

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.table import read_table


@pytest.mark.parametrize(("prevalence", "expected_count"), [(None, 2), (0, 0), (0.1, 200)])
def test_source_has_requested_prevalence(prevalence, expected_count):
    assert read_table(create_simulated_source(2000, prevalence=prevalence)).labels.sum() == expected_count

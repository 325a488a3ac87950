import pytest

from dpxfin.graph.data import (
    read_multigraph,
    split_by_time,
)
from dpxfin.spec import verifies


@verifies("XBK-2")
def test_split_by_time_chooses_midnights_nearest_60_20_20(build_table):
    graph = read_multigraph(
        build_table(*[(day, "1", "A", "2", "B", label) for day in range(1, 11) for label in (0, 1)])
    )
    snapshots = split_by_time(graph)
    assert snapshots.format_dates() == ("2022-09-07", "2022-09-09")
    assert snapshots.find_bounds(graph.times) == (0, 12, 16, 20)
    with pytest.raises(ValueError, match="validation period has 0 payments"):
        split_by_time(graph, ("2022-09-09", "2022-09-07"))

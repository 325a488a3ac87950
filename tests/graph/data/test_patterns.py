import pytest

from dpxfin.graph.data import (
    NO_TYPOLOGY,
    read_multigraph,
    read_typologies,
    split_by_time,
)


def test_read_typologies_matches_each_listed_payment(simulation, graph, tmp_path):
    simulation.write_patterns(path := tmp_path / "patterns.txt")
    lines = path.read_text().splitlines()
    assert (read_typologies(path, graph) != NO_TYPOLOGY).sum() == sum(line.startswith("2022") for line in lines)
    path.write_text("\n".join([*lines[:2], "not, a, payment"]))
    with pytest.raises(ValueError, match="line 3"):
        read_typologies(path, graph)


def test_public_subgraph_has_ibm_split_and_listed_patterns(public_data):
    graph = read_multigraph(public_data("amlworld/HI-Small_laundering_subgraph.csv"))
    typologies = read_typologies(public_data("amlworld/HI-Small_Patterns.txt"), graph)
    assert (graph.account_count, split_by_time(graph).format_dates()) == (6_357, ("2022-09-07", "2022-09-09"))
    assert [(typologies == name).sum() for name in (NO_TYPOLOGY, "CYCLE", "FAN-IN")] == [1_968, 287, 318]

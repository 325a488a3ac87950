import numpy as np
import pytest

from dpxfin.graph.data import (
    assign_silos,
    measure_fragmentation,
    read_multigraph,
    split_into_silos,
)
from dpxfin.spec import verifies


@verifies("XBK-3")
@pytest.mark.parametrize("silo_count", [4, 8, 16, 32])
def test_silo_holds_incident_edges_and_supervises_sent_edges(graph, silo_count):
    assignment = assign_silos(graph, silo_count)
    owners = np.array([assignment[name] for name in graph.bank_names])[graph.account_banks]
    silos = split_into_silos(graph, assignment)
    for silo in silos:
        sends, receives = owners[graph.senders] == silo.index, owners[graph.receivers] == silo.index
        assert silo.edges.tolist() == np.flatnonzero(sends | receives).tolist()
        assert (silo.accounts[silo.senders] == graph.senders[silo.edges]).all()
        assert silo.edges[silo.find_supervised_edges(slice(None))].tolist() == np.flatnonzero(sends).tolist()
        assert (silo.labels == (graph.labels & sends)[silo.edges]).all()
    for edges in (100, len(graph)):
        edge_counts = [(silo, np.searchsorted(silo.edges, edges)) for silo in silos]
        frontier_accounts = {
            account for silo, edge_count in edge_counts for account in silo.accounts[silo.find_frontier(edge_count)]
        }
        assert frontier_accounts == {
            account
            for silo, edge_count in edge_counts
            for account in silo.accounts[silo.find_exposed_accounts(edge_count)]
        }


@verifies("XBK-3")
def test_coverage_is_visible_fraction_of_frontier_edges(build_table):
    graph = read_multigraph(
        build_table((1, "1", "A", "2", "B", 0), (2, "2", "B", "2", "C", 0), (3, "2", "B", "2", "B", 0))
    )
    result = measure_fragmentation(graph, split_into_silos(graph, assign_silos(graph, 2)))
    assert (result.cross_share, result.registrations, result.coverage) == pytest.approx((1 / 3, 2, (1 / 3 + 1) / 2))
    with pytest.raises(ValueError, match=r"has 2 banks, too few for 4 silos.*at most 2"):
        assign_silos(graph, 4)

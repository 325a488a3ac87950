from dpxfin.datasets.simulator import simulate
from dpxfin.graph.data import assign_silos, read_multigraph, split_into_silos
from dpxfin.spec import verifies
from dpxfin.validation.studies.cross_bank.trees import exchange_receiver_counts, schedule_releases


@verifies("XBK-15")
def test_receiver_counts_stop_at_last_midnight():
    graph = read_multigraph(simulate(600, seed=0).to_frame())
    silos = split_into_silos(graph, assign_silos(graph, 2))
    almost_exact, noised = (
        exchange_receiver_counts(silos, schedule_releases(graph), epsilon, 0)[0][0] for epsilon in (1e4, 0.5)
    )
    receivers, midnights = graph.receivers[silos[0].edges, None], silos[0].times[:, None] // 86_400 * 86_400
    expected = [
        ((endpoints == receivers) & (graph.times < midnights)).sum(axis=1)
        for endpoints in (graph.receivers, graph.senders)
    ]
    assert (expected == almost_exact.T).all()
    owned = silos[0].owned[silos[0].receivers]
    assert (noised[owned] == almost_exact[owned]).all()
    assert (noised[~owned] != almost_exact[~owned]).mean() > 0.5

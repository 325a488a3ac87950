from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dpxfin.graph.data import Snapshots, assign_silos, split_into_silos
from dpxfin.graph.data.multigraph import count_degrees
from dpxfin.graph.federation import INTERFACES, GraphFederation, GraphSettings, fedsage, views
from dpxfin.graph.federation.exchange import standardize_counts
from dpxfin.graph.models import BACKBONES
from dpxfin.spec import verifies

SINGLE_PERIOD, SPLIT = Snapshots(np.inf, np.inf), Snapshots(72, 96)


def build_settings(**changes):
    return GraphSettings(**{"width": 8, "silos": 3, "seed": 0, "rounds": 1, "device": "cpu", **changes})


def build_federation(graph, snapshots=SINGLE_PERIOD, **changes):
    torch.manual_seed(0)
    graph_settings = build_settings(**changes)
    return GraphFederation(
        split_into_silos(graph, assign_silos(graph, graph_settings.silos)), snapshots, graph_settings
    )


def compute_centralized_states(graph, **changes):
    pooled = build_federation(graph, **{**changes, "silos": 1})
    (view,), states = pooled.get_views(0), torch.zeros(graph.account_count, 8)
    states[view.silo.accounts] = view.compute_first_states(pooled.network.eval(), np.arange(len(view.silo.accounts)))
    return states


@verifies("XBK-10")
@pytest.mark.parametrize("backbone", BACKBONES)
@settings(max_examples=4)
@given(seed=st.integers(0, 1000), silos=st.integers(2, 4), interface=st.sampled_from(INTERFACES), reverse=st.booleans())
def test_owned_and_eobi_states_equal_centralized_states(make_graph, backbone, seed, silos, interface, reverse):
    graph, model = make_graph(seed), {"backbone": backbone, "reverse": reverse, "dropout": 0.2}
    expected = compute_centralized_states(graph, interface=interface, **model)
    federation = build_federation(graph, interface=interface, silos=silos, **model)
    federation.synchronize_states(0)
    for view in federation.get_views(0):
        owned = np.flatnonzero(view.silo.owned)
        torch.testing.assert_close(
            view.compute_first_states(federation.network, owned), expected[view.silo.accounts[owned]]
        )
    expected = compute_centralized_states(graph, **model)
    for method in ("eobi", "observable"):  # Observable is the control: it sees too little to be exact
        federation = build_federation(graph, interface=method, silos=silos, **model)
        view, cache = federation.get_views(0)[0], federation.synchronize_states(0)[0]
        exact = torch.allclose(cache[view.frontier], expected[view.silo.accounts[view.frontier]], atol=1e-5)
        assert exact == (method == "eobi")


@verifies("XBK-10")
@pytest.mark.parametrize("backbone", BACKBONES)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_observable_scores_ignore_invisible_edges(make_graph, backbone, seed):
    graph, other = make_graph(seed), make_graph(seed + 1)
    silo = split_into_silos(graph, assign_silos(graph, 3))[0]
    hidden = ~np.isin(np.arange(len(graph)), silo.edges)
    changed = replace(
        graph,
        features=np.where(hidden[:, None], other.features, graph.features),
        labels=graph.labels ^ hidden,
        receivers=np.where(
            hidden, np.random.default_rng(seed).choice(graph.receivers[hidden], len(graph)), graph.receivers
        ),
    )
    supervised = silo.edges[silo.find_supervised_edges(slice(None))]
    for interface in INTERFACES:  # the other two are the controls
        before, after = (
            build_federation(variant, backbone=backbone, interface=interface).score_period(0)[supervised]
            for variant in (graph, changed)
        )
        assert np.array_equal(before, after) == (interface == "observable")


@verifies("XBK-10")
def test_degree_exchange_sends_exact_counts_in_eight_bytes_per_account(make_graph):
    graph = make_graph()
    federation, registrations = build_federation(graph, SPLIT, interface="observable+degree"), 0
    for snapshot, edges in enumerate((72, 96, 120)):
        expected = standardize_counts(
            count_degrees(graph.senders[:edges], graph.receivers[:edges], graph.account_count)
        )
        for view in federation.get_views(snapshot):
            assert (view.graph.node_inputs[view.frontier, 1:] == expected[view.silo.accounts[view.frontier]]).all()
            registrations += len(view.frontier)
    assert federation.traffic.payload == 8 * registrations


@pytest.mark.parametrize(("interface", "bytes_per_account"), [("observable", 0), ("eobi", 4 * 8)])
def test_states_are_sent_once_per_round(make_graph, interface, bytes_per_account):
    federation = build_federation(make_graph(), interface=interface, backbone="gin", batch_size=15)
    federation.train_round(0.01)
    assert federation.traffic.payload == bytes_per_account * sum(len(view.frontier) for view in federation.get_views(0))
    assert federation.traffic.weights == 2 * 3 * 4 * federation.weights.numel()


@verifies("XBK-9")
def test_train_round_averages_local_models_by_supervised_edges(make_graph):
    local, federated = (
        build_federation(make_graph(), interface=method, backbone="gin") for method in ("local", "edge-dropping")
    )
    local.train_round(0.01), federated.train_round(0.01)
    fractions = torch.tensor([len(view.targets) / 120 for view in local.get_views(0)])
    assert fractions.std() > 0.01
    torch.testing.assert_close(federated.weights[0], fractions @ local.weights)


@pytest.mark.parametrize("interface", ["observable", "eobi", "edge-dropping", "fedgat"])
def test_chunked_scoring_equals_unchunked_scoring(make_graph, interface, monkeypatch):
    expected = build_federation(make_graph(), interface=interface).score_period(0)
    monkeypatch.setattr(views, "EDGE_CHUNK_SIZE", 40)
    monkeypatch.setattr(views, "_TARGET_CHUNK_SIZE", 16)
    np.testing.assert_allclose(build_federation(make_graph(), interface=interface).score_period(0), expected, atol=1e-6)


@verifies("XBK-13")
@pytest.mark.parametrize("method", ["fedgcn", "fedgat"])
def test_baseline_exchange_gives_frontier_centralized_first_states(make_graph, method):
    graph = make_graph()
    federation, expected = (
        build_federation(graph, interface=method),
        compute_centralized_states(graph, interface=method),
    )
    for view in federation.get_views(0):
        actual = view.compute_first_states(federation.network, view.frontier)
        torch.testing.assert_close(actual, expected[view.silo.accounts[view.frontier]], atol=1e-4, rtol=0)
    assert federation.traffic.payload > 0


@verifies("XBK-13")
def test_fedsage_training_reduces_feature_loss(make_graph):
    federation, rng = build_federation(make_graph(edges=600), interface="fedsage+"), np.random.default_rng(0)
    impaired = fedsage.ImpairedGraph.from_silo(federation.silos[0], len(federation.silos[0].edges), 2, rng)

    def compute_loss():
        return impaired.compute_feature_loss(
            federation.generators[0](impaired.aggregates[impaired.accounts])[1], impaired.accounts, rng
        )

    before = compute_loss()
    federation.train_generators()
    assert compute_loss() < before / 2
    assert len(federation.get_views(0)[0].graph.senders) > len(federation.silos[0].edges)

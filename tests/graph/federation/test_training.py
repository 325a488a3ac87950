from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from dpxfin.graph.data import Snapshots, assign_silos, split_into_silos
from dpxfin.graph.federation import (
    BASELINES,
    INTERFACES,
    GraphSettings,
    score_graph,
    train_model,
)
from dpxfin.graph.models import BACKBONES
from dpxfin.validation.statistics import auprc

SPLIT = Snapshots(72, 96)


def build_settings(**changes):
    return GraphSettings(**{"width": 8, "silos": 3, "seed": 0, "rounds": 1, "device": "cpu", **changes})


@pytest.mark.parametrize(
    ("backbone", "method"),
    [*product(BACKBONES, INTERFACES), *product(["gin"], BASELINES)],
)
def test_train_model_scores_every_test_edge_when_silo_has_no_positive(make_graph, backbone, method):
    graph = make_graph()
    silo = split_into_silos(graph, assign_silos(graph, 3))[0]
    graph.labels[silo.edges[silo.find_supervised_edges(slice(None))]] = False
    scores = train_model(graph, SPLIT, build_settings(backbone=backbone, interface=method), auprc).test_scores
    assert len(set(scores)) == 24
    assert ((scores > 0) & (scores < 1)).all()


@pytest.mark.parametrize("method", [*INTERFACES, *BASELINES])
def test_train_model_accepts_silo_without_training_edges(make_graph, method):
    graph = make_graph()
    for endpoints in (graph.senders, graph.receivers):
        endpoints[:96] += endpoints[:96] % 8 == 0  # bank a only appears in the test period
    assert np.isfinite(
        train_model(graph, SPLIT, build_settings(backbone="gin", interface=method, silos=8), auprc).test_scores
    ).all()


def test_train_model_learns_reproducibly_without_test_labels(make_graph):
    graph, graph_settings = (
        make_graph(),
        build_settings(backbone="gin", rounds=25, learning_rate=0.05, fan_out=3, batch_size=20),
    )
    result = train_model(graph, SPLIT, graph_settings, auprc)
    assert auprc(result.test_scores, graph.labels[96:]) > 0.9
    assert result.validation_metrics[result.best_round] == max(result.validation_metrics.values())
    flipped = replace(graph, labels=graph.labels ^ (graph.times >= 96))
    assert np.array_equal(train_model(flipped, SPLIT, graph_settings, auprc).test_scores, result.test_scores)


def test_train_model_handles_account_with_170_000_edges(make_graph):
    graph = make_graph(edges=170_100, accounts=2_000)
    graph.receivers[50:-50] = 0
    graph_settings = build_settings(
        backbone="salt-trans", width=4, interface="eobi", silos=2, edge_updates=False, reverse=False
    )
    result = train_model(graph, Snapshots(400, 800), graph_settings, auprc)
    assert len(result.test_scores) == 169_300
    assert np.isfinite(result.test_scores).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("method", [*INTERFACES, *BASELINES])
def test_train_model_on_cuda_matches_cpu(make_graph, method):
    graph_settings = [build_settings(interface=method, device=device, learning_rate=1e-4) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(
        *(train_model(make_graph(), SPLIT, variant, auprc).test_scores for variant in graph_settings), atol=1e-3
    )


def test_score_graph_names_array_with_wrong_shape(make_graph):
    graph, graph_settings = make_graph(), build_settings(backbone="gin")
    result = train_model(graph, SPLIT, graph_settings, auprc)
    truncated = {"weights": result.parameters["weights"][:, :5]}
    with pytest.raises(ValueError, match=r"array 'weights' has shape \(1, 5\)"):
        score_graph(graph, result.assignment, truncated, graph_settings)

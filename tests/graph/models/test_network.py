import numpy as np
import pytest
import torch

from dpxfin.graph.models import BACKBONES, Adjacency, EdgeClassifier, GraphArchitecture, MessageGraph
from dpxfin.spec import verifies

NODE_COUNT, EDGE_COUNT = 60, 90
NO_CACHED_NODES = np.zeros(NODE_COUNT, dtype=bool)


def build_graph(device="cpu"):
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(NODE_COUNT, size=(2, EDGE_COUNT))
    adjacency = [Adjacency.from_endpoints(receivers, NODE_COUNT), Adjacency.from_endpoints(senders, NODE_COUNT)]
    inputs = np.ones((NODE_COUNT, 1), np.float32), rng.random((EDGE_COUNT, 4), np.float32)
    return MessageGraph(senders, receivers, *inputs, adjacency, adjacency, torch.device(device))


def build_network(backbone):
    torch.manual_seed(0)
    return EdgeClassifier(GraphArchitecture(backbone=backbone, edge_input_count=4, width=8, reverse=True))


@verifies("XBK-4", "XBK-7")
@pytest.mark.parametrize(
    ("backbone", "width", "edge_updates", "published"),
    [
        ("gin", 66, False, 38_535),
        ("gin", 66, True, 73_647),
        ("pna", 20, True, 32_197),
        ("salt-trans", 20, True, 39_637),
    ],
)
def test_parameter_count_matches_multi_gnn_without_second_output(backbone, width, edge_updates, published):
    model = EdgeClassifier(
        GraphArchitecture(backbone=backbone, edge_input_count=4, width=width, edge_updates=edge_updates)
    )
    assert len(model.flatten_parameters()) == published - 26


@verifies("XBK-4", "XBK-9")
@pytest.mark.parametrize("backbone", BACKBONES)
def test_fused_mini_batch_matches_unfused_full_graph(backbone):
    targets = np.array([70, 3, 41])
    expected = build_network(backbone).disable_fusion()(
        build_graph().build_edge_batch(np.arange(EDGE_COUNT), NO_CACHED_NODES)
    )
    batch = build_graph().build_edge_batch(targets, NO_CACHED_NODES)
    assert len(batch.senders) < EDGE_COUNT
    torch.testing.assert_close(build_network(backbone)(batch), expected[targets])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("backbone", BACKBONES)
def test_cuda_matches_cpu_logits_and_gradients(backbone):
    results = []
    for device in ("cpu", "cuda"):
        model = build_network(backbone).to(device)
        logits = model(build_graph(device).build_edge_batch(np.arange(EDGE_COUNT), NO_CACHED_NODES))
        gradients = torch.autograd.grad(logits.sum(), list(model.parameters()), materialize_grads=True)
        results.append([tensor.cpu() for tensor in (logits, *gradients)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)

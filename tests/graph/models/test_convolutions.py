"""Every convolution against a dense float64 reference, written from the spec's formulas.

A reference computes a message for every pair of a node and an edge, and masks the pairs by the incidence matrix.
It shares only the parameters with the layer: no index structure, segment reduction or kernel.
"""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from dpxfin.graph.models import Adjacency, MessageGraph, convolutions, pooling
from dpxfin.spec import verifies

WIDTH, HEAD_COUNT, HEAD_WIDTH, NODE_COUNT, EDGE_COUNT = 12, 3, 4, 40, 300
HEADS = [slice(start, start + HEAD_WIDTH) for start in range(0, WIDTH, HEAD_WIDTH)]
# Edges with one state share a row, so that its gradient is the same however rounding breaks their tie for an extreme.
EDGE_ROWS = np.r_[:112, 111, 113:280, 260:280]


def build_graph():
    """Return a graph with self-loops, identical parallel edges, a hub, and nodes that receive no message."""
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(NODE_COUNT, size=EDGE_COUNT), rng.integers(3, NODE_COUNT - 3, size=EDGE_COUNT)
    edges = rng.normal(size=(EDGE_COUNT, WIDTH)).astype(np.float32)
    receivers[:100], senders[100:110] = 7, receivers[100:110]
    receivers[110], receivers[111:113] = 2, 37  # one message, and two identical messages: no deviation
    return senders[EDGE_ROWS], receivers[EDGE_ROWS], rng.normal(size=(NODE_COUNT, WIDTH)).astype(np.float32), edges


def normalize_rows(weights, incidence):
    masked = weights * incidence
    return masked / torch.where(incidence.any(dim=1), masked.sum(dim=1), 1)[:, None]


def compute_dense_gin(layer, nodes, sources, edges, incidence):
    return layer.mlp(nodes + incidence @ (sources + layer.edge_projection(edges)).relu())


def compute_dense_mean(layer, nodes, sources, edges, incidence):
    return layer.skip(nodes) + layer.mean_projection(normalize_rows(1, incidence) @ (sources + edges))


def compute_dense_pna(layer, nodes, sources, edges, incidence):
    inputs = torch.cat(torch.broadcast_tensors(nodes[:, None], sources, layer.edge_projection(edges)), dim=2)
    averaging, degrees = normalize_rows(1, incidence)[:, :, None], incidence.sum(dim=1, keepdim=True)
    absent = incidence[:, :, None] == 0
    scalers = 1, (degrees + 1).log() / math.log(7), math.log(7) / (degrees.clamp(min=1) + 1).log()
    towers = []
    for message_projection, tower_projection in zip(layer.message_projections, layer.tower_projections, strict=True):
        messages = message_projection(inputs)
        mean = (averaging * messages).sum(dim=1)
        variance = (averaging * messages**2).sum(dim=1) - mean**2
        deviation = torch.where(variance > 1e-5, variance.clamp(min=1e-9).sqrt(), 0)
        minimum, maximum = messages.masked_fill(absent, 1e9).amin(dim=1), messages.masked_fill(absent, -1e9).amax(dim=1)
        statistics = torch.cat([mean, minimum, maximum, deviation], dim=1) * (degrees > 0)
        towers.append(tower_projection(torch.cat([nodes, *(statistics * scaler for scaler in scalers)], dim=1)))
    return layer.output_projection(torch.cat(towers, dim=1))


def compute_dense_transformer(layer, nodes, sources, edges, incidence):
    queries, edge_terms = layer.query(nodes), layer.edge_projection(edges)
    keys, values = layer.key(sources) + edge_terms, layer.value(sources) + edge_terms
    outputs = []
    for head in HEADS:
        scores = queries[:, head] @ keys[:, head].T / math.sqrt(HEAD_WIDTH)
        outputs.append(normalize_rows(scores.exp(), incidence) @ values[:, head])
    return layer.skip(nodes) + torch.cat(outputs, dim=1)


def compute_gat_weights(scores):
    return functional.leaky_relu(scores, 0.2).exp()


def compute_chebyshev_weights(scores):
    """Evaluate the interpolant of degree 16 on [-5, 5] by the Chebyshev recurrence."""
    series = np.polynomial.chebyshev.chebinterpolate(lambda x: compute_gat_weights(torch.tensor(5 * x)).numpy(), 16)
    scaled = (scores / 5).clamp(-1, 1)
    terms = [torch.ones_like(scaled), scaled]
    while len(terms) < len(series):
        terms.append(2 * scaled * terms[-1] - terms[-2])
    return torch.stack(terms, dim=-1) @ torch.tensor(series)


def compute_dense_additive(layer, nodes, sources, edges, incidence, compute_weights=compute_gat_weights):
    values, outputs = layer.value(sources) + layer.edge_projection(edges), []
    for index, head in enumerate(HEADS):
        scores = layer.offset(nodes)[:, index, None] + values[:, head] @ layer.query[head]
        outputs.append(normalize_rows(compute_weights(scores), incidence) @ values[:, head])
    return torch.cat(outputs, dim=1)


def compute_dense_polynomial(*arguments):
    return compute_dense_additive(*arguments, compute_weights=compute_chebyshev_weights)


def compute_dense_gated(layer, nodes, sources, edges, incidence):
    values, outputs = layer.value(sources) * layer.gate(edges).sigmoid(), []
    for relation, head in zip(layer.relation, HEADS, strict=True):
        keys = layer.key(sources)[:, head] @ relation.T
        scores = (layer.query(nodes)[:, head] @ keys.T + layer.edge_bias(edges)[:, head].sum(dim=1)) / 2
        assert (scores * incidence).abs().max() > 5  # the clamp is exercised
        outputs.append(normalize_rows(scores.clamp(-5, 5).exp(), incidence) @ values[:, head])
    return torch.cat(outputs, dim=1)


def build_gated_attention():
    layer = convolutions.GatedAttention(WIDTH, HEAD_COUNT, dropout=0.0)
    torch.nn.init.normal_(layer.relation, std=4)
    return layer


LAYERS = {
    "gin": (lambda: convolutions.GinConvolution(WIDTH), compute_dense_gin),
    "mean": (lambda: convolutions.MeanConvolution(WIDTH), compute_dense_mean),
    "pna": (lambda: convolutions.PnaConvolution(WIDTH, 3), compute_dense_pna),
    "transformer": (lambda: convolutions.TransformerConvolution(WIDTH, HEAD_COUNT), compute_dense_transformer),
    "additive": (lambda: convolutions.AdditiveAttention(WIDTH, HEAD_COUNT), compute_dense_additive),
    "polynomial": (lambda: convolutions.PolynomialAttention(WIDTH, HEAD_COUNT), compute_dense_polynomial),
    "gated": (build_gated_attention, compute_dense_gated),
}


def compute_gradients(output, nodes, edges, layer):
    """Return the output, then the gradients of a fixed random projection of it."""
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    gradients = torch.autograd.grad(output, [nodes, edges, *layer.parameters()], direction, materialize_grads=True)
    return [tensor.double() for tensor in (output, *gradients)]


def run_layer(layer, output_nodes, dtype):
    senders, receivers, *states = build_graph()
    adjacency, edge_ids = [Adjacency.from_endpoints(receivers, NODE_COUNT)], EDGE_ROWS[:, None]
    batch = MessageGraph(senders, receivers, states[0], edge_ids, adjacency, adjacency).build_node_batch(
        np.array(output_nodes)
    )
    nodes, edges = (torch.tensor(array, dtype=dtype, requires_grad=True) for array in states)
    layer = copy.deepcopy(layer).to(dtype)
    output = layer(nodes[batch.accounts], edges[batch.edge_inputs[:, 0]], batch.first_hop[0])
    return compute_gradients(output, nodes, edges, layer)


def run_reference(compute_dense, layer, output_nodes):
    senders, receivers, *states = build_graph()
    nodes, edges = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in states)
    incidence = torch.tensor(np.arange(NODE_COUNT)[:, None] == receivers).double()
    layer = copy.deepcopy(layer).double()
    output = compute_dense(layer, nodes, nodes[senders], edges[EDGE_ROWS], incidence)[list(output_nodes)]
    return compute_gradients(output, nodes, edges, layer)


@verifies("XBK-5", "XBK-6", "XBK-7", "XBK-8", "XBK-13")
@pytest.mark.parametrize("output_nodes", [range(40), [1, 7, 9, 20, 38], [0, 1]], ids=["all", "some", "no messages"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32, fused", "float64, unfused"])
@pytest.mark.parametrize("name", LAYERS)
def test_convolution_matches_dense_outputs_and_gradients(name, dtype, output_nodes, monkeypatch):
    monkeypatch.setattr(pooling, "_BLOCK_FLOATS", 500)  # many blocks, and a hub larger than one
    torch.manual_seed(0)
    build_layer, compute_dense = LAYERS[name]
    layer, tolerance = build_layer(), 2e-4 if dtype == torch.float32 else 1e-8
    actual, expected = run_layer(layer, output_nodes, dtype), run_reference(compute_dense, layer, output_nodes)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@verifies("XBK-13")
def test_polynomial_attention_approximates_exact_attention():
    torch.manual_seed(0)
    exact, approximate = LAYERS["additive"][0](), LAYERS["polynomial"][0]()
    approximate.load_state_dict(exact.state_dict())
    actual, expected = (run_layer(layer, range(40), torch.float32)[0] for layer in (approximate, exact))
    assert 1e-4 < (actual - expected).abs().max() < 0.15  # the outputs are about 1

"""Graph convolutions with edge features.

Every layer has an unfused form in plain PyTorch, for any device and precision. PNA and two of the attention layers
also have a fused form with the same parameters, which runs compiled kernels on the CPU in float32.

A stored model is one vector in the order of `parameters()`, so the order of each layer's attributes is a file format.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dpxfin.graph.models import pooling
from dpxfin.graph.models.batches import Messages
from dpxfin.graph.models.kernels import MIN_VARIANCE
from dpxfin.graph.models.segments import (
    compute_segment_extremes,
    compute_segment_softmax,
    normalize_segments,
    sum_segments,
)
from dpxfin.spec import implements

TYPICAL_DEGREE = 6  # HI-Small's median: a public constant, so that every silo uses the same degree scalers
_NEGATIVE_SLOPE = 0.2
_MAX_SCORE = 5.0  # FedGAT and FraudGT both clamp attention scores to [-5, 5]
_POLYNOMIAL_DEGREE = 16


class Convolution(nn.Module):
    """Base class of the layers that pool each node's incoming messages.

    Attributes:
        fused: Whether to use the fused form, if the layer has one, for float32 inputs on the CPU.
    """

    fused = True

    def forward(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        """Compute the output of each node in `messages.nodes`.

        Args:
            nodes: All node states of the batch, shape [node_count, width].
            edges: All edge states of the batch, shape [edge_count, width].
            messages: The receiving nodes, and the source and edge of each of their messages.

        Returns:
            Shape [len(messages.nodes), width].
        """
        if self.fused and nodes.is_cpu and nodes.dtype == torch.float32:
            return self._convolve_fused(nodes, edges, messages)
        return self._convolve_unfused(nodes, edges, messages)

    def _convolve_unfused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        raise NotImplementedError

    def _convolve_fused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        return self._convolve_unfused(nodes, edges, messages)

    def _reset_parameters(self) -> None:
        """Draw the weights a second time, in storage order. The initial model of a seed depends on this order."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()


@implements("XBK-5")
class GinConvolution(Convolution):
    """GIN with edge features. It has no fused form, because matrix products dominate its cost.

    Args:
        width: Width of the node and edge states.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.edge_projection = nn.Linear(width, width)
        self._reset_parameters()

    def _convolve_unfused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        sources, segments, edges = messages.build_edge_list(edges)
        values = (nodes.index_select(0, sources) + self.edge_projection(edges)).relu_()
        output: Tensor = self.mlp(sum_segments(values, segments, len(messages.nodes)) + messages.select_nodes(nodes))
        return output


@implements("XBK-6")
class PnaConvolution(Convolution):
    """Principal neighbourhood aggregation: four statistics of the messages, under three degree scalers.

    Args:
        width: Width of the node and edge states.
        towers: Number of towers, which must divide `width`.
    """

    def __init__(self, width: int, towers: int) -> None:
        super().__init__()
        self.edge_projection = nn.Linear(width, width)
        self.message_projections = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(towers))
        self.tower_projections = nn.ModuleList(nn.Linear((1 + 3 * 4) * width, width // towers) for _ in range(towers))
        self.output_projection = nn.Linear(width, width)
        self._reset_parameters()

    def _convolve_unfused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        sources, segments, edges = messages.build_edge_list(edges)
        receivers = messages.select_nodes(nodes)
        endpoints = receivers.index_select(0, segments), nodes.index_select(0, sources)
        inputs = torch.cat([*endpoints, self.edge_projection(edges)], dim=1)
        counts = messages.counts[:, None].to(nodes.dtype)
        amplification, attenuation = _compute_degree_scalers(counts)
        outputs = []
        for message_projection, tower_projection in zip(self.message_projections, self.tower_projections, strict=True):
            statistics = _compute_statistics(message_projection(inputs), segments, counts)
            scaled = statistics, statistics * amplification, statistics * attenuation
            outputs.append(tower_projection(torch.cat([receivers, *scaled], dim=1)))
        output: Tensor = self.output_projection(torch.cat(outputs, dim=1))
        return output

    def _convolve_fused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        """Compute the linear messages' node terms once per node, and apply the scalers after the tower projections."""
        receivers, width, tower_count = messages.select_nodes(nodes), nodes.shape[1], len(self.tower_projections)
        weight, bias = _concatenate_parameters(self.message_projections)
        receiver_weight, source_weight, edge_weight = weight.chunk(3, dim=1)
        receiver_terms = functional.linear(receivers, receiver_weight, bias + edge_weight @ self.edge_projection.bias)
        source_terms = functional.linear(nodes, source_weight)
        edge_weight = edge_weight @ self.edge_projection.weight
        statistics = pooling.pool_statistics(messages, edges, edge_weight, source_terms, receiver_terms)

        weight, bias = _concatenate_parameters(self.tower_projections)
        scaler_weights = weight[:, width:].reshape(tower_count, -1, 3, 4, width)
        # One block-diagonal product for all towers is faster than a batch of products this narrow.
        blocks = torch.einsum("tosaw,tu->stoauw", scaler_weights, torch.eye(tower_count)).reshape(3 * width, -1)
        unscaled, amplified, attenuated = functional.linear(statistics, blocks).chunk(3, dim=1)
        amplification, attenuation = _compute_degree_scalers(messages.counts[:, None])
        scaled = unscaled + amplified * amplification + attenuated * attenuation
        output: Tensor = self.output_projection(scaled + functional.linear(receivers, weight[:, :width], bias))
        return output


@implements("XBK-7")
class TransformerConvolution(Convolution):
    """Dot-product attention, with the edge added to both key and value, and a skip connection.

    Args:
        width: Width of the node and edge states.
        head_count: Number of attention heads, which must divide `width`.
    """

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.score_scale = head_count, math.sqrt(width // head_count)
        self.key, self.query, self.value = (nn.Linear(width, width) for _ in range(3))
        self.edge_projection = nn.Linear(width, width, bias=False)
        self.skip = nn.Linear(width, width)
        self._reset_parameters()

    def _convolve_unfused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        sources, segments, edges = messages.build_edge_list(edges)
        receivers, edge_terms = messages.select_nodes(nodes), self.edge_projection(edges)
        keys = self.key(nodes).index_select(0, sources) + edge_terms
        values = self.value(nodes).index_select(0, sources) + edge_terms
        scores = _sum_heads(self.query(receivers).index_select(0, segments) * keys, self.head_count)
        weights = compute_segment_softmax(scores / self.score_scale, segments, len(receivers))
        output: Tensor = _sum_weighted(values, weights, segments, len(receivers)) + self.skip(receivers)
        return output

    def _convolve_fused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        receivers = messages.select_nodes(nodes)
        source_terms = functional.linear(nodes, *_concatenate_parameters([self.key, self.value]))
        offsets_and_slope = torch.tensor([0.0] * self.head_count + [1.0]).expand(len(receivers), -1)
        receiver_terms = torch.cat([self.query(receivers) / self.score_scale, offsets_and_slope], dim=1)
        pooled = pooling.pool_attention(messages, edges, self.edge_projection.weight, source_terms, receiver_terms)
        output: Tensor = pooled + self.skip(receivers)
        return output


@implements("XBK-7")
class AdditiveAttention(Convolution):
    """Graph attention (GAT) over messages that include the edge.

    Args:
        width: Width of the node and edge states.
        head_count: Number of attention heads, which must divide `width`.
    """

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.value, self.edge_projection = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.offset = nn.Linear(width, head_count)
        self.query = nn.Parameter(torch.randn(width) * math.sqrt(head_count / width))

    def _convolve_unfused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        sources, segments, edges = messages.build_edge_list(edges)
        values = self.value(nodes).index_select(0, sources) + self.edge_projection(edges)
        offsets = self.offset(messages.select_nodes(nodes)).index_select(0, segments)
        scores = _sum_heads(values * self.query, self.head_count) + offsets
        weights = self._compute_weights(scores, segments, len(messages.nodes))
        return _sum_weighted(values, weights, segments, len(messages.nodes))

    def _convolve_fused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        receivers, values = messages.select_nodes(nodes), self.value(nodes)
        slopes = receivers.new_full((len(receivers), 1), _NEGATIVE_SLOPE)
        receiver_terms = torch.cat([self.query.expand(len(receivers), -1), self.offset(receivers), slopes], dim=1)
        source_terms = torch.cat([values, values], dim=1)
        return pooling.pool_attention(messages, edges, self.edge_projection.weight, source_terms, receiver_terms)

    def _compute_weights(self, scores: Tensor, segments: Tensor, segment_count: int) -> Tensor:
        return compute_segment_softmax(functional.leaky_relu(scores, _NEGATIVE_SLOPE), segments, segment_count)


def _fit_weight_polynomial() -> list[float]:
    """Return the Chebyshev interpolant of exp(LeakyReLU(score)) in powers of score / _MAX_SCORE, highest first."""
    points = np.polynomial.chebyshev.chebpts1(_POLYNOMIAL_DEGREE + 1)
    weights = np.exp(_MAX_SCORE * np.maximum(points, _NEGATIVE_SLOPE * points))
    series = np.polynomial.chebyshev.chebfit(points, weights, _POLYNOMIAL_DEGREE)
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)[::-1]]


@implements("XBK-13")
class PolynomialAttention(AdditiveAttention):
    """FedGAT's first layer: `AdditiveAttention` with a polynomial instead of the exponential."""

    fused = False
    _coefficients = _fit_weight_polynomial()

    def _compute_weights(self, scores: Tensor, segments: Tensor, segment_count: int) -> Tensor:
        scaled = (scores / _MAX_SCORE).clamp(-1, 1)
        with torch.no_grad():  # Horner's rule for the value and the derivative, so that autograd stores no power
            value, derivative = torch.zeros_like(scaled), torch.zeros_like(scaled)
            for coefficient in self._coefficients:
                derivative.mul_(scaled).add_(value)
                value.mul_(scaled).add_(coefficient)
        return normalize_segments(value + derivative * (scaled - scaled.detach()), segments, segment_count)


@implements("XBK-8")
class GatedAttention(Convolution):
    """FraudGT's attention: the edge biases the score and gates the value.

    Args:
        width: Width of the node and edge states.
        head_count: Number of attention heads, which must divide `width`.
        dropout: Dropout rate of the attention weights.
    """

    def __init__(self, width: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count, self.dropout = head_count, nn.Dropout(dropout)
        self.query, self.key, self.value, self.edge_bias, self.gate = (nn.Linear(width, width) for _ in range(5))
        self.relation = nn.Parameter(torch.eye(width // head_count).repeat(head_count, 1, 1))

    def compute_relations(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        """Compute query ⊙ key + edge bias for each edge.

        Args:
            nodes: Node states, shape [node_count, width].
            edges: Edge states, shape [edge_count, width].
            senders: Each edge's row of `nodes` for the key.
            receivers: Each edge's row of `nodes` for the query.

        Returns:
            Shape [edge_count, width].
        """
        keys = self.key(nodes) @ torch.block_diag(*self.relation).T  # type: ignore[no-untyped-call]
        queries = self.query(nodes).index_select(0, receivers)
        return torch.addcmul(self.edge_bias(edges), queries, keys.index_select(0, senders))

    def _convolve_unfused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        sources, segments, edges = messages.build_edge_list(edges)
        relations = self.compute_relations(nodes, edges, sources, messages.nodes[segments])
        scores = _sum_heads(relations, self.head_count) / math.sqrt(self.relation.shape[1])
        weights = compute_segment_softmax(scores.clamp(-_MAX_SCORE, _MAX_SCORE), segments, len(messages.nodes))
        values = self.value(nodes).index_select(0, sources) * self.gate(edges).sigmoid()
        return _sum_weighted(values, self.dropout(weights), segments, len(messages.nodes))


class MeanConvolution(Convolution):
    """GraphSAGE's mean over messages that include the edge, for the FedGCN and FedSage+ baselines.

    Args:
        width: Width of the node and edge states.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.skip, self.mean_projection = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def _convolve_unfused(self, nodes: Tensor, edges: Tensor, messages: Messages) -> Tensor:
        sources, segments, edges = messages.build_edge_list(edges)
        sums = sum_segments(nodes.index_select(0, sources) + edges, segments, len(messages.nodes))
        means = sums / messages.counts[:, None].clamp(min=1)
        output: Tensor = self.skip(messages.select_nodes(nodes)) + self.mean_projection(means)
        return output


def _compute_statistics(values: Tensor, segments: Tensor, counts: Tensor) -> Tensor:
    """Concatenate each segment's mean, minimum, maximum and standard deviation."""
    means = sum_segments(values, segments, len(counts)) / counts.clamp(min=1)
    squares = (values - means.index_select(0, segments)).square()
    variances = sum_segments(squares, segments, len(counts)) / counts.clamp(min=1)
    deviations = variances.clamp(min=MIN_VARIANCE).sqrt() * (variances > MIN_VARIANCE)
    minima = compute_segment_extremes(values, segments, len(counts), "amin")
    maxima = compute_segment_extremes(values, segments, len(counts), "amax")
    return torch.cat([means, minima, maxima, deviations], dim=1)


def _compute_degree_scalers(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return PNA's amplification and attenuation factors."""
    typical = math.log1p(TYPICAL_DEGREE)
    return counts.log1p() / typical, typical / counts.clamp(min=1).log1p()


def _concatenate_parameters(projections: nn.ModuleList | list[nn.Linear]) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the linear map that concatenates the projections' outputs."""
    weights, biases = zip(*(projection.parameters() for projection in projections), strict=True)
    return torch.cat(weights), torch.cat(biases)


def _sum_heads(products: Tensor, head_count: int) -> Tensor:
    return torch.unflatten(products, 1, (head_count, -1)).sum(dim=2)


def _sum_weighted(values: Tensor, weights: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Sum each segment's values, with one weight for each row and head."""
    weighted = torch.unflatten(values, 1, (weights.shape[1], -1)) * weights[:, :, None]
    return sum_segments(weighted.flatten(1), segments, segment_count)

"""One layer of each backbone: a node update followed by an edge update.

A stored model is one vector in the order of `parameters()`, so the order of each module's attributes is a file format.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpxfin.graph.models.batches import Hop
from dpxfin.graph.models.convolutions import Convolution, GatedAttention
from dpxfin.spec import implements


class EndpointLinear(nn.Module):
    """An affine map of the concatenation of an edge's sender state, receiver state and edge state.

    Args:
        width: Width of the node and edge states.
        output_width: Width of the result.
    """

    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(3 * width, output_width)

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        """Map each row of `edges`, whose endpoints are the rows `senders` and `receivers` of `nodes`."""
        if len(edges) < len(nodes):
            inputs = torch.cat([nodes.index_select(0, senders), nodes.index_select(0, receivers), edges], dim=1)
            return self.linear.forward(inputs)
        # With more edges than nodes, it is cheaper to compute the endpoint terms once per node.
        sender_weight, receiver_weight, edge_weight = self.linear.weight.chunk(3, dim=1)
        output = functional.linear(nodes, sender_weight, self.linear.bias).index_select(0, senders)
        output += functional.linear(nodes, receiver_weight).index_select(0, receivers)
        return output.addmm_(edges, edge_weight.T)


class DirectionalMean(nn.ModuleList):
    """The mean of one convolution along the payments and, optionally, another against them.

    Args:
        build_convolution: Creates one direction's convolution.
        reverse: Whether messages also pass from receiver to sender.
    """

    def __init__(self, build_convolution: Callable[[], Convolution], reverse: bool) -> None:
        super().__init__([build_convolution() for _ in range(1 + reverse)])

    def forward(self, nodes: Tensor, edges: Tensor, hop: Hop) -> Tensor:
        """Convolve the states `nodes` and `edges` into one row for each receiving node of `hop`."""
        outputs: list[Tensor] = [layer(nodes, edges, messages) for layer, messages in zip(self, hop, strict=True)]
        return outputs[0] if len(outputs) == 1 else (outputs[0] + outputs[1]) / 2


@implements("XBK-7")
class SaltUpdate(nn.Module):
    """SALT's node update: an MLP of the node's state, its messages' statistics and its attention output.

    Args:
        width: Width of the node and edge states.
        statistics: The PNA convolutions.
        attention: The attention convolutions.
    """

    def __init__(self, width: int, statistics: DirectionalMean, attention: DirectionalMean) -> None:
        super().__init__()
        self.statistics, self.attention = statistics, attention
        self.mlp = nn.Sequential(nn.Linear(3 * width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, nodes: Tensor, edges: Tensor, hop: Hop) -> Tensor:
        """Convolve the states `nodes` and `edges` into one row for each receiving node of `hop`."""
        inputs = [hop[0].select_nodes(nodes), self.statistics(nodes, edges, hop), self.attention(nodes, edges, hop)]
        output: Tensor = self.mlp(torch.cat(inputs, dim=1))
        return output


@implements("XBK-4")
class ResidualLayer(nn.Module):
    """The residual layer of IBM's Multi-GNN, around any node update.

    Args:
        width: Width of the node and edge states.
        node_update: A `DirectionalMean` or a `SaltUpdate`.
        edge_updates: Whether the layer changes the edge states.
    """

    def __init__(self, width: int, node_update: nn.Module, edge_updates: bool) -> None:
        super().__init__()
        self.node_update, self.norm = node_update, nn.LayerNorm(width)
        self.edge_hidden = EndpointLinear(width, width) if edge_updates else None
        self.edge_output = nn.Linear(width, width) if edge_updates else None

    def update_nodes(self, nodes: Tensor, edges: Tensor, hop: Hop) -> Tensor:
        """Return the new state of each receiving node of `hop`, from the states `nodes` and `edges`."""
        return (hop[0].select_nodes(nodes) + functional.relu(self.norm(self.node_update(nodes, edges, hop)))) / 2

    def update_edges(
        self, old_nodes: Tensor, new_nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor
    ) -> Tensor:
        """Compute the new edge states.

        Args:
            old_nodes: Node states before this layer, which only FraudGT reads.
            new_nodes: Node states after this layer, which only the other backbones read.
            edges: Edge states before this layer.
            senders: Each edge's sending node.
            receivers: Each edge's receiving node.

        Returns:
            The same shape as `edges`.
        """
        if self.edge_hidden is None or self.edge_output is None:
            return edges
        return edges.add(self.edge_output(self.edge_hidden(new_nodes, edges, senders, receivers).relu_()), alpha=0.5)


@implements("XBK-8")
class FraudGtLayer(nn.Module):
    """FraudGT's transformer layer, with the same methods as `ResidualLayer`.

    Args:
        width: Width of the node and edge states.
        head_count: Number of attention heads, which must divide `width`.
        dropout: Dropout rate. The attention weights get 1.5 times this rate.
        reverse: Whether messages also pass from receiver to sender.
    """

    def __init__(self, width: int, head_count: int, dropout: float, reverse: bool) -> None:
        super().__init__()
        self.attention = DirectionalMean(lambda: GatedAttention(width, head_count, 1.5 * dropout), reverse)
        self.node_norm, self.edge_norm, self.output_norm = (nn.LayerNorm(width) for _ in range(3))
        self.node_output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.edge_output = nn.Linear(width, width)
        self.node_mlp, self.edge_mlp = _build_feed_forward(width, dropout), _build_feed_forward(width, dropout)

    def update_nodes(self, nodes: Tensor, edges: Tensor, hop: Hop) -> Tensor:
        """Return the new state of each receiving node of `hop`, from the states `nodes` and `edges`."""
        pooled = self.attention(self.node_norm(nodes), self.edge_norm(edges), hop)
        states: Tensor = self.output_norm(hop[0].select_nodes(nodes) + self.node_output(pooled))
        return torch.add(states, self.node_mlp(states))

    def update_edges(
        self, old_nodes: Tensor, new_nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor
    ) -> Tensor:
        """Compute the new edge states. The arguments are those of `ResidualLayer.update_edges`."""
        attention = self.attention[0]
        assert isinstance(attention, GatedAttention)
        relations = attention.compute_relations(self.node_norm(old_nodes), self.edge_norm(edges), senders, receivers)
        edges = edges + self.edge_output(relations)
        return torch.add(edges, self.edge_mlp(edges))


def _build_feed_forward(width: int, dropout: float) -> nn.Module:
    hidden, output = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
    return nn.Sequential(hidden, nn.GELU(), nn.Dropout(dropout), output, nn.Dropout(dropout))

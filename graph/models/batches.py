"""Mini-batches: the subgraph that two layers need to classify a set of target edges."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpxfin.graph.data.multigraph import Features, Mask
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices


@dataclass(frozen=True, eq=False)
class Messages:
    """One layer's messages in one direction, in compressed sparse row form. Indices refer to the batch.

    Attributes:
        nodes: The receiving nodes, ascending.
        pointers: Node `nodes[i]` receives the messages in [pointers[i], pointers[i + 1]).
        sources: Each message's source node.
        edges: Each message's edge.
    """

    nodes: Tensor
    pointers: Tensor
    sources: Tensor
    edges: Tensor

    @cached_property
    def counts(self) -> Tensor:
        """Number of messages that each of `nodes` receives."""
        return self.pointers.diff()

    def select_nodes(self, node_states: Tensor) -> Tensor:
        """Return the rows of `node_states` for the receiving nodes."""
        return node_states if len(self.nodes) == len(node_states) else node_states.index_select(0, self.nodes)

    def build_edge_list(self, edge_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """List the messages, in no specified order.

        Args:
            edge_states: All edge states of the batch, shape [edge_count, width].

        Returns:
            Each message's source node, its receiver's index in `nodes`, and its edge state.
        """
        pairs = torch.stack([self.sources, torch.repeat_interleave(self.counts, output_size=len(self.sources))])
        if len(self.edges) < len(edge_states):
            edge_states = edge_states.index_select(0, self.edges)
        else:  # every edge carries one message, and the indices are cheaper to reorder than the states
            pairs = torch.empty_like(pairs).index_copy_(1, self.edges, pairs)
        return pairs[0], pairs[1], edge_states


type Hop = tuple[Messages, ...]  # one entry for each direction, forward first, all with the same receiving nodes


@dataclass(frozen=True, eq=False)
class GraphBatch:
    """A subgraph with its own node and edge indices.

    Attributes:
        accounts: Each node's index in the `MessageGraph`.
        node_inputs: Shape [node_count, node_input_count].
        edge_inputs: Shape [edge_count, edge_input_count].
        senders: Each edge's sending node.
        receivers: Each edge's receiving node.
        target_count: Number of leading edges that are classified.
        second_hop_edge_count: Number of leading edges that the second layer reads, targets included.
        first_hop: The first layer's messages.
        second_hop: The second layer's messages.
    """

    accounts: Tensor
    node_inputs: Tensor
    edge_inputs: Tensor
    senders: Tensor
    receivers: Tensor
    target_count: int
    second_hop_edge_count: int
    first_hop: Hop
    second_hop: Hop


@dataclass(frozen=True, eq=False)
class Adjacency:
    """The edges that carry messages in one direction, grouped by receiving node.

    Attributes:
        pointers: Node i receives along `edges[pointers[i]:pointers[i + 1]]`.
        edges: Edge indices, ascending within each node.
    """

    pointers: Indices
    edges: Indices

    @property
    def counts(self) -> Indices:
        """Number of messages that each node receives."""
        return np.diff(self.pointers)

    @classmethod
    def from_endpoints(cls, endpoints: Indices, node_count: int, edge_mask: Mask | None = None) -> Self:
        """Group edges by receiving node.

        Args:
            endpoints: The node that receives each edge's message.
            node_count: Number of nodes.
            edge_mask: Which edges carry a message. By default, all.

        Returns:
            The adjacency, with one group for every node.
        """
        edges = np.arange(len(endpoints)) if edge_mask is None else np.flatnonzero(edge_mask)
        counts = np.bincount(endpoints[edges], minlength=node_count)
        return cls(np.append(0, counts.cumsum()), edges[np.argsort(endpoints[edges], kind="stable")])

    @implements("XBK-9")
    def select_nodes(self, nodes: Indices, fan_out: int | None = None, rng: np.random.Generator | None = None) -> Self:
        """Restrict the adjacency to some nodes, and optionally sample their edges.

        Args:
            nodes: The receiving nodes to select.
            fan_out: Maximum number of edges per node. Each edge of a node has the same inclusion probability.
            rng: Randomness for the sample. Without both `fan_out` and `rng`, every edge is selected.

        Returns:
            An adjacency whose group i belongs to `nodes[i]`.
        """
        degrees = self.pointers[nodes + 1] - self.pointers[nodes]
        counts = degrees if fan_out is None or rng is None else np.minimum(degrees, fan_out)
        pointers = np.append(0, counts.cumsum())
        ranks = np.arange(pointers[-1]) - pointers[:-1].repeat(counts)
        if rng is not None and (counts < degrees).any():
            # Systematic sampling: its cost depends on fan_out, and not on the degree of a hub.
            starts = rng.integers(np.maximum(degrees, 1)).repeat(counts)
            ranks = (ranks * degrees.repeat(counts) + starts) // counts.repeat(counts)
        return type(self)(pointers, self.edges[self.pointers[nodes].repeat(counts) + ranks])


@dataclass(frozen=True, eq=False)
class MessageGraph:
    """A graph with each layer's adjacency, from which batches are built.

    Attributes:
        senders: Each edge's sending node.
        receivers: Each edge's receiving node.
        node_inputs: Shape [node_count, node_input_count].
        edge_inputs: Shape [edge_count, edge_input_count].
        first_hop: The first layer's adjacency along the payments, and optionally a second one against them.
        second_hop: The same for the second layer.
        device: The device of the batches' tensors.
    """

    senders: Indices
    receivers: Indices
    node_inputs: Features
    edge_inputs: Features
    first_hop: Sequence[Adjacency]
    second_hop: Sequence[Adjacency]
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @implements("XBK-9")
    def build_edge_batch(
        self, targets: Indices, cached: Mask, fan_out: int | None = None, rng: np.random.Generator | None = None
    ) -> GraphBatch:
        """Build the batch that classifies some edges.

        Args:
            targets: The edges to classify. Sampling never drops them from the batch.
            cached: The nodes whose first-layer state is cached, and which therefore get no first-layer messages.
            fan_out: Maximum number of messages per node, layer and direction.
            rng: Randomness for the sample. Without both `fan_out` and `rng`, nothing is sampled.

        Returns:
            The two-hop neighbourhood of the targets' endpoints.
        """
        second_nodes = np.flatnonzero(self._mark_endpoints(targets))
        second_hop = [adjacency.select_nodes(second_nodes, fan_out, rng) for adjacency in self.second_hop]
        required = self._mark_endpoints(targets, *(adjacency.edges for adjacency in second_hop))
        first_nodes = np.flatnonzero(required & ~cached)
        first_hop = [adjacency.select_nodes(first_nodes, fan_out, rng) for adjacency in self.first_hop]
        return self._build_batch(targets, first_nodes, first_hop, second_nodes, second_hop)

    def build_node_batch(self, nodes: Indices) -> GraphBatch:
        """Build the batch that computes the first-layer states of the ascending `nodes` from all their messages."""
        first_hop = [adjacency.select_nodes(nodes) for adjacency in self.first_hop]
        return self._build_batch(nodes[:0], nodes, first_hop, nodes[:0], [])

    def _mark_endpoints(self, *edge_groups: Indices) -> Mask:
        mask = np.zeros(len(self.node_inputs), dtype=bool)
        for edges in edge_groups:
            mask[self.senders[edges]] = mask[self.receivers[edges]] = True
        return mask

    def _build_batch(
        self,
        targets: Indices,
        first_nodes: Indices,
        first_hop: list[Adjacency],
        second_nodes: Indices,
        second_hop: list[Adjacency],
    ) -> GraphBatch:
        # Edges are numbered in order of first use, so that a layer reads them mostly sequentially.
        edge_indices, edge_groups = np.full(len(self.senders), -1), list[Indices]()
        for required in (targets, *(adjacency.edges for adjacency in (*second_hop, *first_hop))):
            new_edges = required[edge_indices[required] < 0]
            edge_indices[new_edges] = sum(map(len, edge_groups)) + np.arange(len(new_edges))
            edge_groups.append(new_edges)
        edges = np.concatenate(edge_groups)
        present = self._mark_endpoints(edges)
        present[first_nodes] = True
        node_indices = present.cumsum() - 1

        def build_messages(nodes: Indices, adjacency: Adjacency, sources: Indices) -> Messages:
            arrays = node_indices[nodes], adjacency.pointers, node_indices[sources[adjacency.edges]]
            return Messages(*map(self._to_tensor, (*arrays, edge_indices[adjacency.edges])))

        def build_hop(nodes: Indices, hop: list[Adjacency]) -> Hop:
            directions = zip(hop, (self.senders, self.receivers), strict=False)
            return tuple(build_messages(nodes, adjacency, sources) for adjacency, sources in directions)

        return GraphBatch(
            accounts=self._to_tensor(np.flatnonzero(present)),
            node_inputs=self._to_tensor(self.node_inputs[present]),
            edge_inputs=self._to_tensor(self.edge_inputs.take(edges, axis=0)),
            senders=self._to_tensor(node_indices[self.senders[edges]]),
            receivers=self._to_tensor(node_indices[self.receivers[edges]]),
            target_count=len(targets),
            second_hop_edge_count=sum(map(len, edge_groups[: 1 + len(second_hop)])),
            first_hop=build_hop(first_nodes, first_hop),
            second_hop=build_hop(second_nodes, second_hop),
        )

    def _to_tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

"""One silo's computation on one snapshot, from its own edges and the payloads that it received."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dpxfin.graph.data import Silo
from dpxfin.graph.data.multigraph import Features, Mask
from dpxfin.graph.federation.settings import INTERFACES, GraphSettings
from dpxfin.graph.models import Adjacency, EdgeClassifier, GraphBatch, MessageGraph
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices

EDGE_CHUNK_SIZE = 1 << 18  # a view up to this size memoizes its batches, and a larger one is computed in chunks
_TARGET_CHUNK_SIZE = 1 << 15


@dataclass(frozen=True, eq=False)
class VirtualEdges:
    """Edges that carry messages but are not among the silo's payments. The other endpoint is a placeholder node.

    Attributes:
        accounts: The local account that receives each edge's message.
        directions: 0 for an incoming edge, and 1 for an outgoing edge.
        features: Each edge's model inputs.
    """

    accounts: Indices
    directions: Indices
    features: Features


@dataclass(frozen=True, eq=False)
class SiloView:
    """One silo's message graph for one snapshot. All indices are local to the silo.

    Attributes:
        silo: The subgraph.
        period: The edges of the snapshot's last period.
        graph: The edges that carry messages in each layer.
        cached: The nodes whose first-layer states come from the last synchronization.
    """

    silo: Silo
    period: slice
    graph: MessageGraph
    cached: Mask
    _node_batches: dict[bytes, GraphBatch] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def targets(self) -> Indices:
        """The edges that the silo trains on or scores."""
        return self.silo.find_supervised_edges(self.period)

    @cached_property
    def frontier(self) -> Indices:
        """The other silos' accounts in this snapshot."""
        return self.silo.find_frontier(self.period.stop)

    @cached_property
    def exposed_accounts(self) -> Indices:
        """The owned accounts on another silo's frontier."""
        return self.silo.find_exposed_accounts(self.period.stop)

    @torch.no_grad()
    def compute_first_states(self, network: EdgeClassifier, accounts: Indices) -> Tensor:
        """Compute first-layer states from all messages that the silo has. They are exact for owned accounts.

        Args:
            network: The model.
            accounts: Account indices, ascending.

        Returns:
            Shape [len(accounts), width].
        """
        if not len(accounts):
            return torch.zeros(0, network.architecture.width, device=self.graph.device)
        if self._fits_one_chunk:
            if (key := accounts.tobytes()) not in self._node_batches:
                self._node_batches[key] = self.graph.build_node_batch(accounts)
            return network.compute_first_states(self._node_batches[key])
        message_counts = np.take(sum(adjacency.counts for adjacency in self.graph.first_hop), accounts)
        chunks = np.split(accounts, np.flatnonzero(np.diff(np.cumsum(message_counts + 1) // EDGE_CHUNK_SIZE)) + 1)
        return torch.cat([network.compute_first_states(self.graph.build_node_batch(chunk)) for chunk in chunks])

    def build_cache(self, frontier_states: Tensor) -> Tensor:
        """Return a table with one row per node: `frontier_states` for the frontier, and 0 elsewhere."""
        cache = frontier_states.new_zeros(len(self.cached), frontier_states.shape[1])
        cache[self.frontier] = frontier_states
        return cache

    def iterate_batches(self, settings: GraphSettings, rng: np.random.Generator) -> Iterator[tuple[GraphBatch, Mask]]:
        """Iterate over one epoch. A small view with a single batch is not sampled.

        Args:
            settings: Gives `batch_size` and `fan_out`.
            rng: Randomness for the order and the neighbour samples.

        Yields:
            Batches that contain every target once, each with its labels.
        """
        batch_count = math.ceil(len(self.targets) / settings.batch_size)
        if batch_count == 1 and self._fits_one_chunk:
            yield self._full_batch, self.silo.labels[self.targets]
        elif batch_count:
            for edges in np.array_split(rng.permutation(self.targets), batch_count):
                yield self.graph.build_edge_batch(edges, self.cached, settings.fan_out, rng), self.silo.labels[edges]

    @torch.no_grad()
    def compute_logits(self, network: EdgeClassifier, cache: Tensor | None) -> Tensor:
        """Classify every target from all its messages, without sampling.

        Args:
            network: The model.
            cache: The result of `build_cache`, or None if no node is cached.

        Returns:
            Shape [len(targets)].
        """
        logits = torch.zeros(len(self.targets), device=self.graph.device)
        if len(self.targets) and self._fits_one_chunk:
            logits = network(self._full_batch, cache)
        elif len(self.targets):
            states = logits.new_zeros(len(self.cached), network.architecture.width) if cache is None else cache.clone()
            uncached = np.flatnonzero(~self.cached)
            states[uncached] = self.compute_first_states(network, uncached)
            order = np.argsort(self.silo.senders[self.targets], kind="stable")  # so that chunks share few nodes
            for chunk in np.array_split(order, math.ceil(len(order) / _TARGET_CHUNK_SIZE)):
                batch = self.graph.build_edge_batch(self.targets[chunk], cached=np.ones_like(self.cached))
                logits[chunk] = network(batch, states)
        return logits

    @property
    def _fits_one_chunk(self) -> bool:
        return len(self.graph.senders) <= EDGE_CHUNK_SIZE

    @cached_property
    def _full_batch(self) -> GraphBatch:
        return self.graph.build_edge_batch(self.targets, self.cached)


@implements("XBK-10", "XBK-13")
def build_view(
    silo: Silo,
    period: slice,
    settings: GraphSettings,
    device: torch.device,
    account_inputs: Features | None = None,
    virtual_edges: VirtualEdges | None = None,
) -> SiloView:
    """Decide which edges carry messages in each layer under the settings' interface.

    Args:
        silo: The subgraph.
        period: The silo's edges in the snapshot's last period.
        settings: Gives the interface and the number of directions.
        device: The device of the view's batches.
        account_inputs: Inputs of each local account, appended to the constant input 1.
        virtual_edges: Received or generated edges, appended to the snapshot's.

    Returns:
        The view. Its last node is the placeholder endpoint of the virtual edges.
    """
    method, edge_count, placeholder = settings.interface, period.stop, len(silo.accounts)
    senders, receivers, features = silo.senders[:edge_count], silo.receivers[:edge_count], silo.features[:edge_count]
    node_inputs = np.ones((placeholder + 1, 1), dtype=np.float32)
    if account_inputs is not None:
        node_inputs = np.concatenate([node_inputs, np.pad(account_inputs, ((0, 1), (0, 0)))], axis=1)
    drops_cross_edges = method in ("local", "edge-dropping", "fedsage+")
    edge_mask = ~silo.mark_cross_edges(edge_count) if drops_cross_edges else np.ones(edge_count, dtype=bool)
    directions = np.empty(0, dtype=np.int64)
    if virtual_edges is not None:
        directions, features = virtual_edges.directions, np.concatenate([features, virtual_edges.features])
        senders = np.append(senders, np.where(directions == 0, placeholder, virtual_edges.accounts))
        receivers = np.append(receivers, np.where(directions == 0, virtual_edges.accounts, placeholder))

    first_hop, second_hop, node_count = [], [], len(node_inputs)
    for direction, endpoints in enumerate((receivers, senders)[: settings.direction_count]):
        virtual_mask = directions == direction
        second_mask = np.append(edge_mask, virtual_mask & (method != "fedgat"))
        second_hop.append(Adjacency.from_endpoints(endpoints, node_count, second_mask))
        if method == "fedgat":  # the payload replaces the observed edges of frontier accounts
            first_mask = np.append(silo.owned[endpoints[:edge_count]], virtual_mask)
            first_hop.append(Adjacency.from_endpoints(endpoints, node_count, first_mask))
        elif method == "fedgcn":  # its first hop is aggregated into account_inputs
            first_hop.append(Adjacency.from_endpoints(endpoints[:0], node_count))
        else:
            first_hop.append(second_hop[-1])
    graph = MessageGraph(senders, receivers, node_inputs, features, first_hop, second_hop, device)
    return SiloView(silo, period, graph, np.append(~silo.owned & (method in INTERFACES), False))

"""FedSage+: each silo drops its cross edges, and trains a generator of replacements for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dpxfin.graph.data import Silo
from dpxfin.graph.data.multigraph import Mask
from dpxfin.graph.federation.baselines import aggregate_one_hop, build_adjacencies
from dpxfin.graph.federation.views import VirtualEdges
from dpxfin.graph.models import Adjacency
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices

EPOCH_COUNT = 20
MAX_GENERATED_EDGES = 5  # per account and direction
_HIDDEN_FRACTION, _WIDTH, _BATCH_SIZE, _LEARNING_RATE = 0.3, 32, 512, 0.02


class PaymentGenerator(nn.Module):
    """Predicts an account's missing edges from the aggregates of its remaining ones.

    Args:
        input_count: Number of inputs of each edge.
        direction_count: 1 for incoming edges only, 2 for outgoing edges too.
    """

    def __init__(self, input_count: int, direction_count: int) -> None:
        super().__init__()
        self.direction_count = direction_count
        # The names encoder, counter and decoder are keys of model.safetensors.
        self.encoder = nn.Sequential(nn.Linear(direction_count * (1 + input_count), _WIDTH), nn.ReLU())
        self.counter = nn.Linear(_WIDTH, direction_count)
        hidden, output_count = nn.Linear(_WIDTH, 2 * _WIDTH), direction_count * MAX_GENERATED_EDGES * input_count
        self.decoder = nn.Sequential(hidden, nn.ReLU(), nn.Linear(2 * _WIDTH, output_count), nn.Tanh())

    def forward(self, aggregates: Tensor) -> tuple[Tensor, Tensor]:
        """Generate edges for some accounts.

        Args:
            aggregates: Each account's row of `aggregate_one_hop`.

        Returns:
            The predicted numbers of missing edges, shape [account_count, direction_count], and random edge inputs,
            shape [account_count, direction_count, MAX_GENERATED_EDGES, input_count].
        """
        states = self.encoder(aggregates)
        features = self.decoder(states + torch.randn_like(states))
        return self.counter(states), torch.unflatten(features, 1, (self.direction_count, MAX_GENERATED_EDGES, -1))


@dataclass(frozen=True, eq=False)
class ImpairedGraph:
    """A generator's training data: a silo's internal edges, with a random subset of the accounts hidden.

    Attributes:
        silo: The subgraph.
        accounts: The owned, active accounts that are not hidden.
        aggregates: `aggregate_one_hop` of the remaining edges, with one row per local account.
        missing_edges: The edges that were removed with the hidden accounts, for each direction.
    """

    silo: Silo
    accounts: Indices
    aggregates: Tensor
    missing_edges: list[Adjacency]

    @classmethod
    def from_silo(cls, silo: Silo, edge_count: int, direction_count: int, rng: np.random.Generator) -> Self:
        """Hide accounts, drawn by `rng`, from the first `edge_count` edges of `silo`, in each direction."""
        hidden, internal = rng.random(len(silo.accounts)) < _HIDDEN_FRACTION, ~silo.mark_cross_edges(edge_count)
        removed = hidden[silo.senders[:edge_count]] | hidden[silo.receivers[:edge_count]]
        accounts = np.flatnonzero(silo.owned & silo.mark_active_accounts(edge_count) & ~hidden)
        aggregates = _aggregate_edges(silo, edge_count, direction_count, internal & ~removed)
        return cls(silo, accounts, aggregates, build_adjacencies(silo, edge_count, direction_count, internal & removed))

    def count_missing_edges(self, accounts: Indices) -> Tensor:
        """Return how many edges each of `accounts` lacks in each direction, up to MAX_GENERATED_EDGES."""
        counts = np.stack([adjacency.counts[accounts] for adjacency in self.missing_edges], axis=1)
        return torch.from_numpy(counts).clamp(max=MAX_GENERATED_EDGES).float()

    @implements("XBK-13")
    def compute_feature_loss(self, generated: Tensor, accounts: Indices, rng: np.random.Generator) -> Tensor:
        """Compute the mean squared distance from each generated edge to its account's nearest missing edge.

        Args:
            generated: The edge inputs from `PaymentGenerator`, with one row for each of `accounts`.
            accounts: Local account indices. Those without a missing edge are ignored.
            rng: Samples at most MAX_GENERATED_EDGES missing edges per account and direction.

        Returns:
            A scalar.
        """
        minima = []
        for direction, adjacency in enumerate(self.missing_edges):
            sample = adjacency.select_nodes(accounts, MAX_GENERATED_EDGES, rng)
            rows = np.flatnonzero(sample.counts)
            offsets = np.arange(MAX_GENERATED_EDGES) % sample.counts[rows, None]
            missing = torch.from_numpy(self.silo.features[sample.edges[sample.pointers[rows, None] + offsets]])
            minima.append((generated[rows, direction, :, None] - missing[:, None]).square().sum(dim=3).amin(dim=2))
        distances = torch.cat(minima)
        return distances.sum() / max(1, distances.numel())


def train_generators(
    generators: Sequence[PaymentGenerator], silos: Sequence[Silo], edge_counts: Sequence[int], rng: np.random.Generator
) -> int:
    """Train each silo's generator in place. In each epoch, one peer returns the gradient of its own feature loss.

    Args:
        generators: Each silo's generator.
        silos: Each silo's subgraph.
        edge_counts: Each silo's number of edges in the training snapshot.
        rng: Randomness for the hidden accounts and the batches.

    Returns:
        The number of bytes sent.
    """
    graphs = [
        ImpairedGraph.from_silo(silo, edge_count, generators[0].direction_count, rng)
        for silo, edge_count in zip(silos, edge_counts, strict=True)
    ]
    graphs, byte_count = [graph for graph in graphs if len(graph.accounts)], 0
    for graph in graphs:
        generator, peers = generators[graph.silo.index], [peer for peer in graphs if peer is not graph]
        optimizer = torch.optim.Adam(generator.parameters(), _LEARNING_RATE, fused=True)
        for epoch in range(EPOCH_COUNT):
            accounts = rng.permutation(graph.accounts)[:_BATCH_SIZE]
            counts, generated = generator(graph.aggregates[accounts])
            loss = functional.smooth_l1_loss(counts, graph.count_missing_edges(accounts))
            loss = loss + graph.compute_feature_loss(generated, accounts, rng)
            if peers:
                peer = peers[(graph.silo.index + epoch) % len(peers)]
                loss = loss + peer.compute_feature_loss(generated, rng.choice(peer.accounts, len(accounts)), rng)
                byte_count += 2 * generated.nbytes
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
    return byte_count


@torch.no_grad()
def generate_edges(generator: PaymentGenerator, silo: Silo, edge_count: int) -> VirtualEdges:
    """Generate replacements for a snapshot's cross edges.

    Args:
        generator: The silo's trained generator.
        silo: The subgraph.
        edge_count: Number of its edges in the snapshot.

    Returns:
        The predicted number of edges for each owned, active account and each direction.
    """
    accounts = np.flatnonzero(silo.owned & silo.mark_active_accounts(edge_count))
    aggregates = _aggregate_edges(silo, edge_count, generator.direction_count, ~silo.mark_cross_edges(edge_count))
    counts, features = generator(aggregates[accounts])
    selected = torch.arange(MAX_GENERATED_EDGES) < counts.round()[:, :, None]
    rows, directions, _ = selected.numpy().nonzero()
    return VirtualEdges(accounts[rows], directions, features[selected].numpy())


def _aggregate_edges(silo: Silo, edge_count: int, direction_count: int, edge_mask: Mask) -> Tensor:
    adjacencies = build_adjacencies(silo, edge_count, direction_count, edge_mask)
    return torch.from_numpy(aggregate_one_hop(silo.features, adjacencies))

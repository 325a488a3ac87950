"""The partition of banks into silos, and the subgraph that each silo holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dpxfin.datasets.readers.cells import hash_text
from dpxfin.datasets.readers.sources import DataError
from dpxfin.graph.data.multigraph import Features, Mask, Multigraph, count_degrees
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector

MAX_SILOS = 128


@dataclass(frozen=True, eq=False)
class Silo:
    """The payments incident to one silo's accounts, sorted by time.

    A global index refers to the full graph, and a local index to this silo's `accounts` or `edges`. All methods
    return local indices. A method that takes `edge_count` considers that many of the earliest edges: a snapshot.

    Attributes:
        index: The silo's index, from 0.
        accounts: Global index of each endpoint of the silo's edges, ascending.
        owners: Index of the silo that owns each account.
        edges: Global index of each edge, ascending.
        senders: Each edge's local sending account index.
        receivers: Each edge's local receiving account index.
        times: Each edge's time in seconds.
        features: Each edge's model inputs.
        labels: Each edge's label if this silo owns its sender, and otherwise False.
    """

    index: int
    accounts: Indices
    owners: Indices
    edges: Indices
    senders: Indices
    receivers: Indices
    times: Vector
    features: Features
    labels: Mask

    @property
    def name(self) -> str:
        """The name of the silo's ledger."""
        return f"silo-{self.index + 1}"

    @property
    def owned(self) -> Mask:
        """Whether this silo owns each account."""
        return np.asarray(self.owners == self.index)

    def find_supervised_edges(self, period: slice) -> Indices:
        """Return the edges in `period` that the silo trains on or scores: those that its accounts sent."""
        return np.flatnonzero(self.owned[self.senders[period]]) + (period.start or 0)

    def count_degrees(self, edges: slice | Indices) -> Indices:
        """Return each account's in-degree and out-degree among `edges`. They are complete for owned accounts."""
        return count_degrees(self.senders[edges], self.receivers[edges], len(self.accounts))

    def mark_active_accounts(self, edge_count: int) -> Mask:
        """Return whether each account is an endpoint of one of the first `edge_count` edges."""
        return np.asarray(self.count_degrees(slice(edge_count)).any(axis=1))

    def mark_cross_edges(self, edge_count: int) -> Mask:
        """Return whether each of the first `edge_count` edges has an endpoint in another silo."""
        return np.asarray(self.owners[self.senders[:edge_count]] != self.owners[self.receivers[:edge_count]])

    @implements("XBK-3")
    def find_frontier(self, edge_count: int) -> Indices:
        """Return the other silos' accounts that are endpoints of the first `edge_count` edges."""
        return np.flatnonzero(~self.owned & self.mark_active_accounts(edge_count))

    def find_exposed_accounts(self, edge_count: int) -> Indices:
        """Return the owned accounts that the first `edge_count` edges put on another silo's frontier."""
        cross_edges = np.flatnonzero(self.mark_cross_edges(edge_count))
        return np.flatnonzero(self.owned & self.count_degrees(cross_edges).any(axis=1))


@dataclass(frozen=True)
class Fragmentation:
    """How much a partition hides from each silo.

    Attributes:
        silos: Number of silos.
        cross_share: Fraction of the edges whose endpoints are in different silos.
        registrations: Number of pairs of a silo and one of its frontier accounts.
        coverage: Mean, over those pairs, of the fraction of the account's edges that the silo holds.
    """

    silos: int
    cross_share: float
    registrations: int
    coverage: float


@implements("XBK-3")
def assign_silos(graph: Multigraph, silo_count: int) -> dict[str, int]:
    """Assign banks to silos round-robin, in the order of a fixed hash of their names.

    Args:
        graph: The payments.
        silo_count: Number of silos.

    Returns:
        Each bank's silo index.

    Raises:
        ValueError: `silo_count` is outside [1, MAX_SILOS], or exceeds the number of banks.
    """
    if not 1 <= silo_count <= MAX_SILOS:
        raise ValueError(f"silo_count must be in [1, {MAX_SILOS}], got {silo_count}")
    if silo_count > (bank_count := len(graph.bank_names)):
        raise DataError(
            f"{graph.name} has {bank_count} bank{'s' * (bank_count > 1)}, too few for {silo_count} silos: a bank is "
            f"never split. Set silos to at most {bank_count}."
        )
    names = sorted(graph.bank_names, key=lambda name: (hash_text(name), name))
    return {name: rank % silo_count for rank, name in enumerate(names)}


@implements("XBK-3")
def split_into_silos(graph: Multigraph, assignment: Mapping[str, int]) -> tuple[Silo, ...]:
    """Build each silo's subgraph. An edge between two silos goes to both.

    Args:
        graph: The payments.
        assignment: Each bank's silo index. A missing bank is assigned by its hash.

    Returns:
        The silos, in index order.
    """
    silo_count = max(assignment.values()) + 1
    bank_silos = np.array([assignment.get(name, hash_text(name) % silo_count) for name in graph.bank_names])
    owners = bank_silos[graph.account_banks]
    sender_silos, receiver_silos = owners[graph.senders], owners[graph.receivers]

    def build_silo(index: int) -> Silo:
        edges = np.flatnonzero((sender_silos == index) | (receiver_silos == index))
        endpoints = np.stack([graph.senders[edges], graph.receivers[edges]])
        present = np.bincount(endpoints.ravel(), minlength=graph.account_count) > 0
        senders, receivers = (present.cumsum() - 1)[endpoints]
        accounts, labels = np.flatnonzero(present), graph.labels[edges] & (sender_silos[edges] == index)
        features = graph.features if len(edges) == len(graph) else graph.features[edges]
        return Silo(index, accounts, owners[accounts], edges, senders, receivers, graph.times[edges], features, labels)

    return tuple(map(build_silo, range(silo_count)))


@implements("XBK-3")
def measure_fragmentation(graph: Multigraph, silos: Sequence[Silo]) -> Fragmentation:
    """Measure a partition. This needs the full graph, so no silo could compute it.

    Args:
        graph: The payments.
        silos: The result of `split_into_silos` for `graph`.

    Returns:
        The statistics over all periods. Coverage is 1 if no silo has a frontier.
    """
    self_loops = np.bincount(graph.senders[graph.senders == graph.receivers], minlength=graph.account_count)
    degrees = count_degrees(graph.senders, graph.receivers, graph.account_count).sum(axis=1) - self_loops
    coverage = np.concatenate(
        [(silo.count_degrees(slice(None)).sum(axis=1) / degrees[silo.accounts])[~silo.owned] for silo in silos]
    )
    cross_fraction = sum(len(silo.edges) for silo in silos) / len(graph) - 1
    return Fragmentation(len(silos), cross_fraction, len(coverage), float(coverage.mean()) if len(coverage) else 1.0)

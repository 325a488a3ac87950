"""The per-snapshot exchanges of FedGCN and FedGAT, adapted from node features to edge inputs."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from dpxfin.graph.data import Silo
from dpxfin.graph.data.multigraph import Features, Mask
from dpxfin.graph.federation.exchange import exchange_frontier_rows, standardize_counts
from dpxfin.graph.federation.views import VirtualEdges
from dpxfin.graph.models import Adjacency
from dpxfin.spec import implements

MAX_NEIGHBOURS = 150  # per account and direction
MAX_NEIGHBOUR_ROWS = 10_000_000  # over all recipients


class PayloadTooLargeError(ValueError):
    """A baseline's payload would exceed its memory limit on this graph."""


def build_adjacencies(
    silo: Silo, edge_count: int, direction_count: int, edge_mask: Mask | None = None
) -> list[Adjacency]:
    """Group a snapshot's edges by account.

    Args:
        silo: The subgraph.
        edge_count: Number of its edges in the snapshot.
        direction_count: 1 for incoming edges only, 2 for outgoing edges too.
        edge_mask: Which of the snapshot's edges to include. By default, all.

    Returns:
        One adjacency for each direction.
    """
    directions = (silo.receivers[:edge_count], silo.senders[:edge_count])[:direction_count]
    return [Adjacency.from_endpoints(endpoints, len(silo.accounts), edge_mask) for endpoints in directions]


@implements("XBK-13")
def aggregate_one_hop(features: Features, adjacencies: Sequence[Adjacency]) -> Features:
    """Compute each account's standardized degree and mean edge inputs, in each direction.

    Args:
        features: Edge inputs, shape [edge_count, input_count].
        adjacencies: One adjacency for each direction.

    Returns:
        Shape [account_count, direction_count * (1 + input_count)].
    """
    columns = []
    for adjacency in adjacencies:
        counts, ones = adjacency.counts[:, None], np.ones(len(adjacency.edges), dtype=np.float32)
        sums = csr_array((ones, adjacency.edges, adjacency.pointers), shape=(len(counts), len(features))) @ features
        columns += [standardize_counts(counts), sums / np.maximum(counts, 1).astype(np.float32)]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def exchange_fedgcn_inputs(
    silos: Sequence[Silo], edge_counts: Sequence[int], direction_count: int
) -> tuple[list[Features], int]:
    """Build FedGCN's account inputs: `aggregate_one_hop`, computed by each account's owner.

    Args:
        silos: Each silo's subgraph.
        edge_counts: Each silo's number of edges in the snapshot.
        direction_count: 1 for incoming edges only, 2 for outgoing edges too.

    Returns:
        Each silo's account inputs, and the number of bytes sent.
    """
    tables = [
        aggregate_one_hop(silo.features, build_adjacencies(silo, edge_count, direction_count))
        for silo, edge_count in zip(silos, edge_counts, strict=True)
    ]
    received = exchange_frontier_rows(silos, edge_counts, tables)
    for silo, edge_count, table, rows in zip(silos, edge_counts, tables, received, strict=True):
        table[silo.find_frontier(edge_count)] = rows
    return tables, sum(rows.nbytes for rows in received)


@implements("XBK-13")
def exchange_fedgat_edges(
    silos: Sequence[Silo], edge_counts: Sequence[int], direction_count: int, rng: np.random.Generator
) -> tuple[list[VirtualEdges], int]:
    """Simulate FedGAT: send the frontier's edge inputs, which give the same weighted means as FedGAT's matrices.

    Args:
        silos: Each silo's subgraph.
        edge_counts: Each silo's number of edges in the snapshot.
        direction_count: 1 for incoming edges only, 2 for outgoing edges too.
        rng: Samples at most MAX_NEIGHBOURS edges per account and direction.

    Returns:
        Each silo's received edges, and the number of bytes that FedGAT's matrices would take.

    Raises:
        PayloadTooLargeError: The silos would receive more than MAX_NEIGHBOUR_ROWS edges in total.
    """
    published = []
    for silo, edge_count in zip(silos, edge_counts, strict=True):
        exposed = silo.find_exposed_accounts(edge_count)
        for direction, adjacency in enumerate(build_adjacencies(silo, edge_count, direction_count)):
            sample = adjacency.select_nodes(exposed, MAX_NEIGHBOURS, rng)
            row_accounts = silo.accounts[exposed].repeat(sample.counts)
            published.append((row_accounts, np.full(len(sample.edges), direction), silo.features[sample.edges]))
    accounts, directions, features = (np.concatenate(arrays) for arrays in zip(*published, strict=True))
    rows_by_account = Adjacency.from_endpoints(accounts, 1 + max(int(silo.accounts.max(initial=0)) for silo in silos))

    received, float_count, row_count, input_count = [], 0, 0, features.shape[1]
    for silo, edge_count in zip(silos, edge_counts, strict=True):
        frontier = silo.find_frontier(edge_count)
        rows = rows_by_account.select_nodes(silo.accounts[frontier])
        row_count += len(rows.edges)
        if row_count > MAX_NEIGHBOUR_ROWS:
            raise PayloadTooLargeError(
                f"interface 'fedgat' would exchange at least {row_count:,} neighbour rows; the limit is "
                f"{MAX_NEIGHBOUR_ROWS:,}. Use fewer silos or rows."
            )
        edges = VirtualEdges(frontier.repeat(rows.counts), directions[rows.edges], features[rows.edges])
        matrix_sizes = 2 * np.bincount(2 * edges.accounts + edges.directions)
        float_count += int((2 * input_count * matrix_sizes**2 + (1 + input_count) * matrix_sizes).sum())
        received.append(edges)
    return received, 4 * float_count

"""The routing of per-account rows from each account's owner to the silos that have it on their frontier."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dpxfin.graph.data import Silo
from dpxfin.graph.data.multigraph import Features
from dpxfin.graph.federation.payloads import PayloadProtector
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices

_LOG_COUNT_CENTRE, _LOG_COUNT_SCALE = 1.5, 1.25  # public constants, so that standardization reads no silo's counts


def route_rows[Scalar: np.generic](
    published: Sequence[tuple[Indices, NDArray[Scalar]]], requests: Sequence[Indices]
) -> list[NDArray[Scalar]]:
    """Look up the requested accounts among the rows that their owners published.

    Args:
        published: For each owner, global account indices and one row for each.
        requests: For each recipient, global account indices, all of which some owner published.

    Returns:
        For each recipient, one row for each requested account.
    """
    accounts, rows = (np.concatenate(arrays) for arrays in zip(*published, strict=True))
    order = np.argsort(accounts)
    return [rows[order[np.searchsorted(accounts, request, sorter=order)]] for request in requests]


def exchange_frontier_rows[Scalar: np.generic](
    silos: Sequence[Silo], edge_counts: Sequence[int], tables: Sequence[NDArray[Scalar]]
) -> list[NDArray[Scalar]]:
    """Send each silo the owners' rows for its frontier accounts.

    Args:
        silos: Each silo's subgraph.
        edge_counts: Each silo's number of edges in the snapshot.
        tables: For each silo, one row per local account. Only the rows of exposed accounts are sent.

    Returns:
        For each silo, one row for each account of `find_frontier`.
    """
    published, requests = [], []
    for silo, edge_count, table in zip(silos, edge_counts, tables, strict=True):
        exposed = silo.find_exposed_accounts(edge_count)
        published.append((silo.accounts[exposed], table[exposed]))
        requests.append(silo.accounts[silo.find_frontier(edge_count)])
    return route_rows(published, requests)


@implements("XBK-12")
def release_cumulative_degrees(
    silo: Silo, bounds: Sequence[int], protector: PayloadProtector | None
) -> NDArray[np.int32]:
    """Compute the owned accounts' degrees up to the end of each period.

    Args:
        silo: The owner.
        bounds: Period p holds the local edges in [bounds[p], bounds[p + 1]).
        protector: Adds noise to each period's increments. With None, the degrees are exact.

    Returns:
        In-degree and out-degree, shape [account_count, period_count, 2]. Rows of other silos' accounts are 0.
    """
    increments = np.stack([silo.count_degrees(slice(start, stop)) for start, stop in pairwise(bounds)], axis=1)
    increments[~silo.owned] = 0
    if protector is not None:
        increments[silo.owned] = protector.release_increments(increments[silo.owned])
    return increments.cumsum(axis=1).astype(np.int32)


@implements("XBK-10")
def exchange_degree_inputs(
    silos: Sequence[Silo], edge_counts: Sequence[int], released_degrees: Sequence[NDArray[np.int32]]
) -> tuple[list[Features], int]:
    """Build the account inputs of the interface "observable+degree".

    A frontier account gets its owner's released degrees, raised to the degrees that the recipient observes.

    Args:
        silos: Each silo's subgraph.
        edge_counts: Each silo's number of edges in the snapshot.
        released_degrees: Each silo's `release_cumulative_degrees` for the snapshot, shape [account_count, 2].

    Returns:
        Each silo's standardized degrees, shape [account_count, 2], and the number of bytes sent.
    """
    received, inputs = exchange_frontier_rows(silos, edge_counts, released_degrees), []
    for silo, edge_count, rows in zip(silos, edge_counts, received, strict=True):
        degrees, frontier = silo.count_degrees(slice(edge_count)), silo.find_frontier(edge_count)
        degrees[frontier] = np.maximum(degrees[frontier], rows)
        inputs.append(standardize_counts(degrees))
    return inputs, sum(rows.nbytes for rows in received)


def standardize_counts(counts: Indices) -> Features:
    """Return ln(1 + `counts`), centred and scaled by public constants."""
    return ((np.log1p(counts) - _LOG_COUNT_CENTRE) / _LOG_COUNT_SCALE).astype(np.float32)

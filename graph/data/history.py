"""Counts of the payments strictly before each payment. Payments with equal times do not count one another."""

import numpy as np

from dpxfin.graph.data.multigraph import Features
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector

PAIR_FEATURE_COUNT = 4


def compute_pair_history(senders: Indices, receivers: Indices, times: Vector) -> Features:
    """Compute features of the earlier payments between each payment's two accounts.

    The banks of both accounts hold all of those payments, so the features need no exchange.

    Args:
        senders: Each payment's sending account index.
        receivers: Each payment's receiving account index.
        times: Each payment's time, ascending.

    Returns:
        Shape [edge_count, 4]: whether there is an earlier payment in the same and in the opposite direction, then
        ln(1 + count) / 2 for each direction.
    """
    pair_codes, ranks = _encode_pairs(senders, receivers), _rank_times(times)
    counts = np.stack([_count_earlier(pair_codes[0], ranks, codes, ranks) for codes in pair_codes], axis=1)
    return np.concatenate([counts > 0, np.log1p(counts) / 2], axis=1, dtype=np.float32)


@implements("XBK-15")
def compute_history_counts(senders: Indices, receivers: Indices, times: Vector) -> Features:
    """Compute ten counts of earlier payments for each payment.

    Args:
        senders: Each payment's sending account index.
        receivers: Each payment's receiving account index.
        times: Each payment's time, ascending.

    Returns:
        Shape [edge_count, 10]. For the sender and then the receiver: payments sent, payments received, distinct
        payees and distinct payers. Then the pair's payments in the same and in the opposite direction.
    """
    pair_codes, ranks, endpoints = _encode_pairs(senders, receivers), _rank_times(times), (senders, receivers)
    first_of_pair = np.unique(pair_codes[0], return_index=True)[1]
    events = [(keys[rows], ranks[rows]) for rows in (slice(None), first_of_pair) for keys in endpoints]
    columns = [_count_earlier(*event, accounts, ranks) for accounts in endpoints for event in events]
    columns += [_count_earlier(pair_codes[0], ranks, codes, ranks) for codes in pair_codes]
    return np.stack(columns, axis=1, dtype=np.float32)


def _count_earlier(event_keys: Indices, event_ranks: Indices, query_keys: Indices, query_ranks: Indices) -> Indices:
    """Count, for each query, the events with the same key and a lower time rank."""
    stride = int(query_ranks.max(initial=0)) + 1
    events = np.sort(event_keys * stride + np.minimum(event_ranks, stride - 1))
    order = np.argsort(query_keys, kind="stable")  # sorted queries keep the searched events in the cache
    starts = query_keys[order] * stride
    counts = np.empty(len(query_keys), dtype=np.int64)
    counts[order] = np.searchsorted(events, starts + query_ranks[order]) - np.searchsorted(events, starts)
    return counts


def _rank_times(times: Vector) -> Indices:
    return np.cumsum(np.diff(times, prepend=times[:1]) > 0)


def _encode_pairs(senders: Indices, receivers: Indices) -> tuple[Indices, Indices]:
    """Return a dense code for each payment's ordered pair of accounts, and the code of the reversed pair."""
    low, high = np.minimum(senders, receivers), np.maximum(senders, receivers)
    codes = 2 * np.unique(low * (int(high.max(initial=0)) + 1) + high, return_inverse=True)[1]
    return codes + (senders > receivers), codes + (senders < receivers)

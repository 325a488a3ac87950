"""A table of payments as a directed multigraph, with accounts as nodes and payments as edges."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec.arrays import Indices, Vector

type Mask = NDArray[np.bool_]
type Features = NDArray[np.float32]
SECONDS_PER_DAY = 86_400
_EDGE_FIELDS = ("senders", "receivers", "times", "features", "labels", "row_indices", "payment_hashes")


@dataclass(frozen=True, eq=False)
class Multigraph:
    """Payments sorted by time, so that every snapshot is a prefix. Parallel edges and self-loops are retained.

    Attributes:
        name: Name of the source table, for error messages.
        senders: Each edge's sending account index.
        receivers: Each edge's receiving account index.
        times: Each edge's time in seconds, ascending.
        features: Each edge's model inputs, shape [edge_count, input_count].
        labels: Whether each edge is positive.
        row_indices: Each edge's row index in the source table.
        payment_hashes: A 64-bit hash that identifies each payment across files.
        account_banks: Each account's index in `bank_names`.
        bank_names: The distinct bank identifiers.
    """

    name: str
    senders: Indices
    receivers: Indices
    times: Vector
    features: Features
    labels: Mask
    row_indices: Indices
    payment_hashes: NDArray[np.uint64]
    account_banks: Indices
    bank_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.senders)

    @property
    def account_count(self) -> int:
        """Number of nodes."""
        return len(self.account_banks)

    def select_edges(self, mask: Mask) -> Self:
        """Return the subgraph with all accounts and the edges where `mask` is True."""
        return replace(self, **{name: getattr(self, name)[mask] for name in _EDGE_FIELDS})


def count_degrees(senders: Indices, receivers: Indices, account_count: int) -> Indices:
    """Count the payments that each account received and sent.

    Args:
        senders: Each payment's sending account index.
        receivers: Each payment's receiving account index.
        account_count: Number of accounts.

    Returns:
        In-degree and out-degree, shape [account_count, 2].

    >>> count_degrees(np.array([0, 0]), np.array([1, 0]), 2).tolist()
    [[1, 2], [1, 0]]
    """
    return np.stack([np.bincount(endpoints, minlength=account_count) for endpoints in (receivers, senders)], axis=1)

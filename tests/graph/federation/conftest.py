import numpy as np
import pytest

from dpxfin.graph.data import Multigraph


@pytest.fixture(scope="session")
def make_graph():
    """Payments among 24 accounts at 8 banks, one at each second. The label is whether the first input is high."""

    def build_graph(seed=0, edges=120, accounts=24):
        rng = np.random.default_rng(seed)
        senders, receivers = rng.integers(accounts, size=(2, edges))
        receivers[:4] = senders[:4]  # self-loops
        senders[4:8], receivers[4:8] = senders[8:12], receivers[8:12]  # parallel payments
        features, order = rng.random((edges, 3), np.float32), np.arange(edges)
        banks, names = np.arange(accounts) % 8, tuple("abcdefgh")
        labels, keys = features[:, 0] > 0.7, order.astype(np.uint64)
        return Multigraph("test", senders, receivers, order * 1.0, features, labels, order, keys, banks, names)

    return build_graph

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dpxfin.graph.data.history import compute_history_counts, compute_pair_history
from dpxfin.spec import verifies


@verifies("XBK-15")
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=25))
def test_history_counts_only_strictly_earlier_payments(edges):
    times, senders, receivers = np.array(sorted(edges)).T
    expected = []
    for time, sender, receiver in sorted(edges):
        past, row = [(u, v) for past_time, u, v in edges if past_time < time], []
        for account in (sender, receiver):
            sent, received = [v for u, v in past if u == account], [u for u, v in past if v == account]
            row += [len(sent), len(received), len(set(sent)), len(set(received))]
        expected.append([*row, past.count((sender, receiver)), past.count((receiver, sender))])
    assert compute_history_counts(senders, receivers, times).tolist() == expected
    assert (compute_pair_history(senders, receivers, times)[:, :2] == (np.array(expected)[:, 8:] > 0)).all()

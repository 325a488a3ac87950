import pandas as pd
import pytest

from dpxfin.datasets.readers.sources import open_source
from dpxfin.datasets.settings import DataSettings
from dpxfin.graph.data import (
    GraphColumns,
    infer_layout,
    read_multigraph,
)
from dpxfin.spec import verifies


@verifies("XBK-1")
def test_read_multigraph_identifies_accounts_by_bank_and_id(build_table):
    graph = read_multigraph(
        build_table(
            (8, "010", "A", "2", "A", 1),
            (1, "10", "a", "2", "A", 0),
            (1, "10", "A", "2", "A", 0),
            (2, "2", "A", "2", "A", 0),
        )
    )
    assert (graph.account_count, graph.bank_names) == (2, ("10", "2"))
    assert graph.row_indices.tolist() == [1, 2, 3, 0]
    assert list(zip(graph.senders, graph.receivers, strict=True)) == [(0, 1), (0, 1), (1, 1), (0, 1)]
    assert graph.labels.tolist() == [False, False, False, True]
    assert (graph.features[0] == graph.features[3]).all()  # a week apart: no input gives the date
    assert (graph.features[0] != graph.features[2]).any()


def test_infer_layout_reads_named_columns():
    frame = pd.DataFrame({"step": [30, 1], "amount": [5.0, 7e3], "from": ["a", "b"], "to": ["b", "c"], "fraud": [1, 0]})
    source, settings = open_source(frame), DataSettings(label="fraud")
    columns = GraphColumns(sender="from", receiver="to", banks=None, time="step", step_seconds=3600)
    layout = infer_layout(source, settings, columns, pair_history=False)
    graph = read_multigraph(source, layout)
    assert [column.name for column in layout.table.columns] == ["amount"]
    assert (graph.times.tolist(), len(graph.bank_names)) == ([3600, 108_000], 3)
    with pytest.raises(ValueError, match=r"no column 'Account'.*GraphColumns"):
        infer_layout(source, settings, pair_history=False)

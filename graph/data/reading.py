"""The conversion of a table of payments to a multigraph."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from dpxfin.datasets.features.extraction import FeatureExtractor
from dpxfin.datasets.readers import cells
from dpxfin.datasets.readers.sources import Batch, Data, DataError, Source
from dpxfin.datasets.schema import Header, Schema, has_amlworld_layout, infer_schema, open_table
from dpxfin.datasets.settings import DataSettings
from dpxfin.graph.data.encoding import build_edge_encoding
from dpxfin.graph.data.history import PAIR_FEATURE_COUNT, compute_pair_history
from dpxfin.graph.data.multigraph import Multigraph
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector

MAX_EDGES = 50_000_000
MAX_INPUTS = 1_000
_ROW_CHUNK_SIZE = 1 << 14


class GraphColumns(BaseModel):
    """The columns that make a table a graph. The defaults are AMLworld's.

    Attributes:
        sender: The sending account's column.
        receiver: The receiving account's column.
        banks: The sending and the receiving bank's columns. With None, each account counts as a separate bank.
        time: The payment time's column.
        step_seconds: If set, `time` holds a number of steps of this many seconds.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    sender: str = "Account"
    receiver: str = "Account.1"
    banks: tuple[str, str] | None = ("From Bank", "To Bank")
    time: str = "Timestamp"
    step_seconds: Annotated[float, Field(gt=0)] | None = None


class GraphLayout(BaseModel):
    """The settings with which another table is read like the training table. They are stored with the model.

    Attributes:
        table: The label and the input columns.
        columns: The account, bank and time columns.
        pair_history: Whether the edge inputs end with `compute_pair_history`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    table: Schema
    columns: GraphColumns = GraphColumns()
    pair_history: bool = False

    @property
    def input_count(self) -> int:
        """Number of inputs of each edge."""
        return build_edge_encoding(self.table).width + PAIR_FEATURE_COUNT * self.pair_history


def infer_layout(
    source: Source, settings: DataSettings | None = None, columns: GraphColumns | None = None, *, pair_history: bool
) -> GraphLayout:
    """Infer a table's layout. Outside AMLworld, every column but the label, accounts and banks is an input.

    Args:
        source: The table.
        settings: The [data] settings.
        columns: The account, bank and time columns. By default, AMLworld's.
        pair_history: Whether to append the pair history to the edge inputs.

    Returns:
        The layout.

    Raises:
        DataError: One of `columns` is missing, or an edge would have more than MAX_INPUTS inputs.
    """
    settings, columns = settings or DataSettings(), columns or GraphColumns()
    header = Header(source, settings.rename)
    ids = (columns.sender, columns.receiver, *(columns.banks or ()))
    for name in (*ids, columns.time):
        if not header.match_columns(name):
            raise DataError(
                f"{source.name} has no column {name!r}, and a graph needs each payment's two accounts and its time. "
                f"Name them with GraphColumns, or use `rename` under [data]. {header.describe_columns()}"
            )
    if not has_amlworld_layout(source, settings):
        steps = (columns.time,) if columns.step_seconds else ()
        settings = settings.model_copy(update={"ignore": (*settings.ignore, *ids, *steps)})
    schema = infer_schema(source, settings)
    layout = GraphLayout(table=schema, columns=columns, pair_history=pair_history)
    if layout.input_count > MAX_INPUTS:
        raise DataError(
            f"{source.name} gives each payment {layout.input_count:,} inputs; the limit for a graph is {MAX_INPUTS:,}. "
            "List some columns in `ignore` under [data]."
        )
    return layout


@implements("XBK-1")
def read_multigraph(data: Data, layout: GraphLayout | None = None, *, labelled: bool = True) -> Multigraph:
    """Read a table of payments. An account is a pair of a bank and an id.

    Args:
        data: A path, a data frame or a source.
        layout: How to read the table. By default it is inferred, without pair history.
        labelled: Whether to read the label column. If False, every label is False.

    Returns:
        The payments, sorted by time.

    Raises:
        DataError: A column is missing, a cell is invalid, or there are more than MAX_EDGES rows.
    """
    source = open_table(data, layout.table.settings if layout else DataSettings())
    layout = layout or infer_layout(source, pair_history=False)
    extractor = FeatureExtractor(source, layout.table)
    label = extractor.header.find_column(layout.table.label) if labelled else None
    values, times, labels, payers, payees = [], [], [], [], []
    for batch in source.batches():
        values.append(extractor.extract_features(batch).values)
        times.append(_read_times(batch, extractor, layout.columns))
        mapped, positive = extractor.map_values(batch), layout.table.settings.positive
        labels.append(np.zeros(len(batch.rows), bool) if label is None else cells.read_labels(mapped, label, positive))
        payer, payee = _read_accounts(mapped, extractor.header, layout.columns)
        payers.append(payer)
        payees.append(payee)
        if sum(map(len, times)) > MAX_EDGES:
            raise DataError(f"{source.name} has more than {MAX_EDGES:,} payments, the limit for a graph. Split it.")

    edge_times = np.concatenate(times)
    order = np.argsort(edge_times, kind="stable")
    accounts = pa.chunked_array([*payers, *payees]).cast(pa.large_string()).combine_chunks().dictionary_encode()
    senders, receivers = np.asarray(accounts.indices, dtype=np.int64).reshape(2, -1)[:, order]
    banks = pc.list_element(pc.split_pattern(accounts.dictionary, "\0", max_splits=1), 0).dictionary_encode()
    raw_features, edge_times = np.concatenate(values)[order], edge_times[order]
    graph = Multigraph(
        name=source.name,
        senders=senders,
        receivers=receivers,
        times=edge_times,
        features=np.empty((len(order), layout.input_count), dtype=np.float32),
        labels=np.concatenate(labels)[order],
        row_indices=order,
        payment_hashes=_hash_payments(accounts.dictionary, senders, receivers, edge_times, raw_features),
        account_banks=np.asarray(banks.indices, dtype=np.int64),
        bank_names=tuple(name or "0" for name in banks.dictionary.to_pylist()),
    )
    encoding = build_edge_encoding(layout.table)
    for start in range(0, len(graph), _ROW_CHUNK_SIZE):
        chunk = slice(start, start + _ROW_CHUNK_SIZE)
        graph.features[chunk, : encoding.width] = encoding.compute_features(raw_features[chunk])
    if layout.pair_history:
        graph.features[:, encoding.width :] = compute_pair_history(senders, receivers, edge_times)
    return graph


def append_pair_history(graph: Multigraph) -> Multigraph:
    """Return `graph` as a layout with `pair_history` would have read it."""
    history = compute_pair_history(graph.senders, graph.receivers, graph.times)
    return replace(graph, features=np.concatenate([graph.features, history], axis=1))


def _read_times(batch: Batch, extractor: FeatureExtractor, columns: GraphColumns) -> Vector:
    column = extractor.header.find_column(columns.time)
    if columns.step_seconds is None:
        seconds = extractor.read_times(batch, column)
    else:
        seconds = cells.read_numbers(batch, column, ".") * columns.step_seconds
    batch.require(column, np.abs(seconds) < 1e12, "is not a valid time")
    return seconds


def _read_accounts(batch: Batch, header: Header, columns: GraphColumns) -> list[pa.Array]:
    """Return each payment's sender and receiver, as a bank and an id joined by a zero byte."""
    ids = [cells.read_identifiers(batch, header.find_column(name)) for name in (columns.sender, columns.receiver)]
    banks = (
        [cells.read_identifiers(batch, header.find_column(name)) for name in columns.banks] if columns.banks else ids
    )
    return [pc.binary_join_element_wise(bank, account, "\0") for bank, account in zip(banks, ids, strict=True)]


def _hash_payments(
    names: pa.Array, senders: Indices, receivers: Indices, times: Vector, raw_features: NDArray[np.float32]
) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each payment's accounts, time and raw features."""
    from pandas.util import hash_array

    accounts = hash_array(np.asarray(pc.replace_substring(names, "\0", "/"), dtype=object), categorize=False)
    hashes = hash_array(times)
    for column in (accounts[senders], accounts[receivers], *raw_features.view(np.uint32).T):
        hashes = hash_array(hashes ^ column)
    return np.asarray(hashes, dtype=np.uint64)

"""`dpxfin alerts`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, starmap, zip_longest
from numbers import Integral
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.api.alert_queue import AlertQueue, CandidateRows, count_predecessors, hash_unit_days
from dpxfin.api.config import Config
from dpxfin.api.grouping import RowGrouping
from dpxfin.api.scored_batches import (
    Model,
    Progress,
    ScoredBatch,
    ignore_progress,
    open_model_history,
    open_model_table,
    read_scored_batches,
)
from dpxfin.api.scoring import load, validate_output_path
from dpxfin.api.table_files import deduplicate_names, open_table_writer
from dpxfin.datasets.customers import count_sides, select_sides
from dpxfin.datasets.features.extraction import MISSING
from dpxfin.datasets.features.origins import list_input_origins
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data, Source
from dpxfin.datasets.row_keys import MISSING_DAY, find_file_column, read_text
from dpxfin.datasets.schema import Header
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.explanations.shapley import create_explainer, select_reasons
from dpxfin.spec.arrays import Indices
from dpxfin.validation.notices import INTERNAL

MAX_PER_DAY = 1_000_000
MAX_LISTED_ROWS = 100
REASON_COUNT = 3
_EXPLAINED_CHUNK_SIZE = 10_000
_SIDE_UNIT_NAMES = ["Bank", "Account"]  # of the sender or the receiver
_NOTICE = "Internal: keep inside the bank"


@dataclass(frozen=True)
class AlertResult:
    """The result of `generate_alerts`.

    Attributes:
        notice: States that the result is internal.
        path: The output file.
        rows: The number of rows scored.
        alerts: The number of alerts.
        days: The number of days. Rows without a time count as one day.
        unit: "customer", "account" or "row": what one alert is about.
        time_column: The column that gives the days, or None.
    """

    notice: str
    path: Path
    rows: int
    alerts: int
    days: int
    unit: str
    time_column: str | None


@dataclass(frozen=True)
class _Reason:
    """Inputs whose attributions are added up, and the indices of the file's columns that they are computed from."""

    name: str
    inputs: list[int]
    columns: tuple[int, ...]


def generate_alerts(
    model: str | PathLike[str],
    data: Data,
    *,
    per_day: int,
    out: str | PathLike[str],
    id_column: str | None = None,
    history: History = None,
    overwrite: bool = False,
    config: Config = None,
    module: ModuleFactory | None = None,
    progress: Progress = ignore_progress,
) -> AlertResult:
    """Write each day's highest-scoring customers, or else accounts, or else rows, with the reasons for their scores.

    A customer's score on a day is the highest score of its rows, and its reasons are that row's. No label is needed.

    Args:
        model: A run, a release or a personalized model.
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        per_day: The maximum number of alerts for one day, from 1 to 1,000,000.
        out: The CSV file, or a Parquet file if it ends in .parquet. It is written atomically.
        id_column: A column of transaction ids, by which each alert also lists its rows.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        overwrite: Whether to replace an existing file.
        config: A TOML file or a mapping. Its `[data]` format keys describe the table, and its keys `bank`, `customer`,
            `account` and `time` name the columns that group the rows.
        module: The factory of a custom network, if the run trained one.
        progress: Receives messages during a long job.

    Returns:
        The path, the counts, and the columns that grouped the rows.

    Raises:
        ValueError: The model, a table or `per_day` is invalid, the time column is ambiguous, or `out` exists.
    """
    if isinstance(per_day, bool) or not isinstance(per_day, Integral) or not 1 <= per_day <= MAX_PER_DAY:
        raise ValueError(f"per_day must be an integer from 1 to {MAX_PER_DAY:,}, got {per_day!r}")
    if not isinstance(id_column, str | None):
        raise ValueError(f"id_column must be one column name, got {id_column!r:.60}")
    path = Path(out)
    validate_output_path(path, data, history, overwrite=overwrite)
    loaded_model = load(model, config=config, module=module)
    source, schema = open_model_table(loaded_model, data, progress), loaded_model.schema
    grouping, file_names = RowGrouping(loaded_model, source, config), Header(source, {}).names
    if grouping.time_column is None and len(grouping.time_inputs) > 1:
        raise ValueError(
            f"{source.name} has the time columns {grouping.time_inputs}. Name the one that gives an alert's day with "
            "`time` under [data]."
        )
    id_index = None if id_column is None else find_file_column(source, schema, id_column)
    side_count = count_sides(schema)
    reasons = [_list_reasons(loaded_model, grouping, file_names, side) for side in range(side_count)]
    text_columns = sorted({*chain(*grouping.unit_columns, *(reason.columns for reason in chain(*reasons)))})

    with AlertQueue(int(per_day)) as queue:
        for scored in read_scored_batches(loaded_model, source, open_model_history(loaded_model, history, progress)):
            _enqueue_batch(queue, scored, grouping, text_columns)
            row_count = scored.row_offset + len(scored.scores)
        alerts = queue.rank_alerts()
        row_counts, member_sides = queue.find_member_rows(alerts.keys, MAX_LISTED_ROWS)

    cells, sides = dict(zip(text_columns, alerts.texts, strict=True)), alerts.indices % side_count
    member_rows = [indices // side_count for indices in member_sides]
    leading = {
        "day": pa.array(alerts.days, pa.date32(), mask=alerts.days == MISSING_DAY),
        "rank": pa.array(count_predecessors(alerts.days) + 1),
    }
    trailing = {
        "score": pa.array(alerts.scores),
        "row_count": pa.array(row_counts),
        "rows": pa.array([" ".join(map(str, (rows + 1).tolist())) for rows in member_rows]),
        **({} if id_index is None else {"row_ids": _join_row_ids(source, id_index, member_rows)}),
        **dict(_explain_alerts(loaded_model, alerts.values, sides, reasons, cells, progress)),
        "notice": pa.repeat(_NOTICE, len(row_counts)),
    }
    first_columns, last_columns = grouping.unit_columns[0], grouping.unit_columns[-1]
    unit_names = [file_names[column] for column in first_columns] if first_columns == last_columns else _SIDE_UNIT_NAMES
    unit_cells = (pc.if_else(sides == 0, cells[a], cells[b]) for a, b in zip(first_columns, last_columns, strict=True))
    table = (
        leading | dict(zip(deduplicate_names(unit_names, [*leading, *trailing]), unit_cells, strict=True)) | trailing
    )
    with open_table_writer(path, list(table)) as write_rows:
        write_rows(list(table.values()))
    time_column = None if grouping.time_column is None else file_names[grouping.time_column]
    return AlertResult(
        INTERNAL, path, row_count, len(row_counts), len(np.unique(alerts.days)), grouping.unit, time_column
    )


def _enqueue_batch(queue: AlertQueue, scored: ScoredBatch, grouping: RowGrouping, text_columns: Sequence[int]) -> None:
    """Add each side of each row to `queue`, under the side's own unit and score."""
    batch, scores = grouping.extractor.map_values(scored.batch), scored.side_scores
    units, days = grouping.read_units(batch, scored.row_offset), grouping.read_days(batch)
    side_count = units.shape[1]
    days = (np.full(len(units), MISSING_DAY, np.int32) if days is None else days).repeat(side_count)
    keys = hash_unit_days(units.ravel(), days)
    if side_count > 1:  # a payment within one unit counts once, by its higher side
        lower_sides = select_sides(grouping.extractor.schema, scores)[units[:, 0] == units[:, 1]] ^ 1
        scores = scores.copy()
        scores[lower_sides] = np.nan
    selected = queue.filter_rows(days, keys, scores)
    rows = selected // side_count
    candidates = replace(scored.batch, cells=[cells.take(rows) for cells in scored.batch.cells], rows=batch.rows[rows])
    texts, indices = (
        [read_text(candidates, column) for column in text_columns],
        side_count * scored.row_offset + selected,
    )
    queue.add_candidates(
        CandidateRows(indices, days[selected], keys[selected], scores[selected], scored.values[selected], texts)
    )


def _list_reasons(model: Model, grouping: RowGrouping, file_names: Sequence[str], side: int) -> list[_Reason]:
    """Group the inputs by the columns that they are computed from. Each history or local feature is its own reason."""
    reasons: dict[tuple[int, ...] | int, _Reason] = {}
    for index, (column, origins) in enumerate(zip_longest(model.inputs, list_input_origins(model.schema, side))):
        columns = tuple(map(grouping.extractor.header.find_column, origins or ()))
        name = " and ".join(file_names[origin] for origin in columns) if columns else column.name
        reasons.setdefault(columns or index, _Reason(name, [], columns)).inputs.append(index)
    return list(reasons.values())


def _explain_alerts(
    model: Model,
    values: NDArray[np.float32],
    sides: Indices,
    reasons: Sequence[Sequence[_Reason]],
    cells: Mapping[int, pa.Array],
    progress: Progress,
) -> Iterator[tuple[str, pa.Array]]:
    """Yield the name and value columns of each alert's main reasons, which are empty where fewer raise the score."""
    explainer, parts = create_explainer(model), []
    for start in range(0, len(values), _EXPLAINED_CHUNK_SIZE):
        if start:
            progress(f"Explained {start:,} of {len(values):,} alerts")
        attributions = explainer.compute_attributions(values[start : start + _EXPLAINED_CHUNK_SIZE])
        totals = np.column_stack([attributions[:, reason.inputs].sum(axis=1) for reason in reasons[0]])
        parts.append(select_reasons(totals, REASON_COUNT))  # the sides group their inputs alike

    def describe_reason(alert: int, index: int) -> tuple[str, str]:
        if index == len(reasons[0]):
            return "", ""
        reason = reasons[sides[alert]][index]
        if reason.columns:
            return reason.name, " and ".join(cells[column][alert].as_py() for column in reason.columns)
        value = values[alert, reason.inputs[0]]
        return reason.name, "undefined" if value < MISSING / 2 else f"{value:.6g}"

    for rank, indices in enumerate(np.concatenate(parts).T.tolist(), start=1):
        names, texts = zip(*starmap(describe_reason, enumerate(indices)), strict=True)
        yield from ((f"reason_{rank}", pa.array(names)), (f"value_{rank}", pa.array(texts)))


def _join_row_ids(source: Source, column: int, member_rows: Sequence[Indices]) -> pa.Array:
    """Read the ids of `member_rows` in one more pass over `source`, and join each alert's with spaces."""
    indices = np.concatenate(member_rows)
    sorted_indices, row_offset, parts = np.sort(indices), 0, []
    for batch in source.batches():
        start, stop = sorted_indices.searchsorted([row_offset, row_offset + len(batch.rows)])
        parts.append(read_text(batch, column).take(sorted_indices[start:stop] - row_offset))
        row_offset += len(batch.rows)
    offsets = np.append(0, np.cumsum([len(rows) for rows in member_rows])).astype(np.int32)
    identifiers = pa.concat_arrays(parts).take(sorted_indices.searchsorted(indices))
    return pc.binary_join(pa.ListArray.from_arrays(offsets, identifiers), " ")

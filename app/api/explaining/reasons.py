"""Reasons for each row's score. They get no noise, so they expose the explained rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray
from scipy.special import expit

from dpxfin.api.commands import build_command_line
from dpxfin.api.config import Config
from dpxfin.api.explaining.outputs import encode_csv, resolve_output_paths
from dpxfin.api.explaining.released import describe_training_guarantee, read_card, read_statement
from dpxfin.api.scored_batches import (
    Model,
    Progress,
    ignore_progress,
    open_model_history,
    open_model_table,
    read_raw_features,
)
from dpxfin.api.scoring import load
from dpxfin.api.table_files import deduplicate_names, escape_formula
from dpxfin.datasets.customers import count_sides, select_sides
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.explanations.explainer import Explainer
from dpxfin.models.explanations.shapley import create_explainer, select_reasons
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.runtime.files import write_atomically
from dpxfin.runtime.spooling import open_staged_file
from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation.explanation_reports import ExplainedRow, build_reasons_report
from dpxfin.validation.reporting import Provenance, render

_REASON_COUNT = 3
_CHARTED_ROW_COUNT = 6
_ERROR_SAMPLE_SIZE = 200  # rows on which the sampling error is estimated
_FIXED_COLUMNS = (
    "row",
    "score",
    "margin",
    "base",
    *(f"reason_{rank + 1}" for rank in range(_REASON_COUNT)),
    "protects",
)


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`.

    Attributes:
        inputs: The names of the model's inputs.
        rows: The number of explained rows.
        base: The margin at the background. A row's attributions plus `base` equal its margin.
        importance: Each input's mean absolute attribution.
        error: The estimated root mean square error of an attribution, or 0 if they are exact.
        protects: A statement of which rows have a privacy guarantee.
        attributions: Shapley values in log-odds, shape [rows, inputs], or None if they were written to a file.
        path: The CSV file, if one was written.
        report: The HTML report, if one was written.
    """

    inputs: tuple[str, ...]
    rows: int
    base: float
    importance: Vector
    error: float
    protects: str
    attributions: Matrix | None
    path: Path | None
    report: Path | None


def explain(
    run: str | PathLike[str],
    data: Data,
    *,
    out: str | PathLike[str] | None = None,
    history: History = None,
    overwrite: bool = False,
    config: Config = None,
    module: ModuleFactory | None = None,
    progress: Progress = ignore_progress,
) -> Explanation:
    """Compute each input's Shapley value in each row's margin. The result has no noise, so it is internal.

    Args:
        run: A run directory, its release, or a personalized model.
        data: The rows to explain.
        out: A CSV file to stream the attributions to. An HTML report is written beside it.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        overwrite: Whether existing outputs may be replaced.
        config: Settings for reading `data`.
        module: The factory of the user's own module, if the run trained one.
        progress: Receives messages during a long job.

    Returns:
        The attributions, or their paths, and each input's importance.

    Raises:
        ValueError: The release is damaged, `data` does not fit the model, or `out` cannot be used.
    """
    path, report = (None, None) if out is None else resolve_output_paths(out, (data, history), overwrite)
    detector, card = load(run, config=config, module=module), read_card(run)
    has_guarantee, guarantee = False, "The model is personalized, so this bank's training rows are not protected."
    if not isinstance(detector, PersonalizedModel):
        statement = read_statement(run)
        has_guarantee, guarantee = statement.guarantee, describe_training_guarantee(statement)
    inputs, explainer = detector.inputs, create_explainer(detector)
    names = tuple(column.name for column in inputs)
    protects = f"These reasons expose the explained rows, and are internal. {guarantee}"
    row_count, absolute_sums, error = 0, np.zeros(len(inputs)), 0.0
    attribution_batches: list[Matrix] = []
    top_rows: list[ExplainedRow] = []
    has_two_sides = count_sides(detector.schema) > 1
    with ExitStack() as stack:
        if path is not None:
            file = stack.enter_context(open_staged_file(path))
            file.write(encode_csv([[*_FIXED_COLUMNS, *deduplicate_names(map(escape_formula, names), _FIXED_COLUMNS)]]))
        source, earlier = open_model_table(detector, data, progress), open_model_history(detector, history, progress)
        for values in read_raw_features(detector, source, earlier):
            if has_two_sides:
                values = values[select_sides(detector.schema, detector.compute_margins(values))]
            attributions = explainer.compute_attributions(values)
            margins = explainer.base + attributions.sum(axis=1)
            error = error if row_count else _estimate_sampling_error(detector, explainer, values[:_ERROR_SAMPLE_SIZE])
            if path is None:
                attribution_batches.append(attributions)
            else:
                batch = _build_record_batch(row_count, names, explainer.base, margins, attributions, has_guarantee)
                pyarrow.csv.write_csv(batch, file, pyarrow.csv.WriteOptions(include_header=False))
                for index in np.argsort(-margins, kind="stable")[:_CHARTED_ROW_COUNT].tolist():
                    row_number, row_values = row_count + index + 1, values[index].astype(np.float64)
                    top_rows.append(ExplainedRow(row_number, margins[index], row_values, attributions[index].copy()))
                top_rows = sorted(top_rows, key=lambda row: -row.margin)[:_CHARTED_ROW_COUNT]
            row_count, absolute_sums = row_count + len(margins), absolute_sums + np.abs(attributions).sum(axis=0)
        if report is not None:
            method = "exact" if explainer.exact else f"estimated, with a typical error of {error:.1g} in log-odds"
            findings = [
                f"Explained {row_count:,} row{'s' * (row_count != 1)}. The attributions are Shapley values, {method}.",
                protects,
            ]
            if has_two_sides:
                findings.append(
                    "A payment is explained by its side with the higher score: the sender's if Outgoing is 1, and "
                    "otherwise the receiver's."
                )
            provenance = Provenance.capture(
                build_command_line("explain", run, data, out=out, history=history, config=config)
            )
            page = build_reasons_report(
                inputs,
                absolute_sums / row_count,
                top_rows,
                base=explainer.base,
                findings=findings,
                card=card,
                provenance=provenance,
            )
            write_atomically(report, render(page))
    all_attributions = np.concatenate(attribution_batches) if attribution_batches else None
    return Explanation(
        names, row_count, explainer.base, absolute_sums / row_count, error, protects, all_attributions, path, report
    )


def _estimate_sampling_error(detector: Model, explainer: Explainer, values: NDArray[np.float32]) -> float:
    """Estimate the root mean square error from the difference to a second sample of coalitions."""
    if explainer.exact:
        return 0.0
    differences = explainer.compute_attributions(values) - create_explainer(
        detector, coalition_seed=1
    ).compute_attributions(values)
    return float(np.sqrt(np.mean(differences**2) / 2))


def _build_record_batch(
    row_offset: int, names: Sequence[str], base: float, margins: Vector, attributions: Matrix, has_guarantee: bool
) -> pa.RecordBatch:
    """Build output rows. Reasons are the inputs that raise the score most, padded with empty strings."""
    row_count, labels = len(margins), pa.array([*map(escape_formula, names), ""])
    reasons = select_reasons(attributions, _REASON_COUNT)
    columns = [
        np.arange(row_offset + 1, row_offset + 1 + row_count),
        expit(margins),
        margins,
        np.full(row_count, base),
        *(labels.take(indices) for indices in reasons.T),
        pa.repeat("training rows only" if has_guarantee else "nobody", row_count),
        *attributions.T,
    ]
    return pa.record_batch(columns, names=[str(index) for index in range(len(columns))])

"""`dpxfin evaluate`."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from dpxfin.api.commands import build_command_line
from dpxfin.api.config import Config
from dpxfin.api.explaining.released import read_card
from dpxfin.api.grouping import RowGrouping
from dpxfin.api.scored_batches import (
    Model,
    Progress,
    ignore_progress,
    open_model_history,
    open_model_table,
    read_scored_batches,
)
from dpxfin.api.scoring import compute_model_digest, load, validate_output_path
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.row_keys import SegmentEncoder, find_file_column
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.runtime.files import stage_output, write_atomically
from dpxfin.validation.evaluation.accumulator import ScoreAccumulator, UnitAccumulator
from dpxfin.validation.evaluation.report import build_evaluation_report
from dpxfin.validation.evaluation.results import Evaluation
from dpxfin.validation.evaluation.sampling import FeatureSample
from dpxfin.validation.monitoring import BASELINE_FILE, Baseline, make_baseline
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.reporting import Provenance, write_report


@dataclass(frozen=True)
class EvaluationResult(Evaluation):
    """The result of `evaluate_model`: the fields of `Evaluation`, and two paths.

    Attributes:
        path: The output directory, which `monitor` accepts as its `baseline`.
        report: The internal HTML report.
    """

    path: Path
    report: Path


def evaluate_model(
    model: str | PathLike[str],
    data: Data,
    *,
    out: str | PathLike[str],
    segment: str | None = None,
    history: History = None,
    config: Config = None,
    module: ModuleFactory | None = None,
    progress: Progress = ignore_progress,
) -> EvaluationResult:
    """Measure a model on a bank's labelled rows. It spends no budget, and its output must not leave the bank.

    Args:
        model: A run, a release or a personalized model.
        data: The rows with their labels: a file, a directory, a glob pattern, a list of files or a DataFrame.
        out: A new directory for report.html, results.json and baseline.json, which is written atomically.
        segment: A column by whose values the rows are also measured. It need not be an input of the model.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        config: A TOML file or a mapping. Its `[data]` format keys describe the table, and its keys `bank`, `customer`,
            `account` and `time` name the columns that group the rows.
        module: The factory of a custom network, if the run trained one.
        progress: Receives messages during a long job.

    Returns:
        The paths, and the metrics by row, by customer, over time and by segment.

    Raises:
        ValueError: The model or a table is invalid, the label or `segment` column is missing, or `out` exists.
    """
    path = Path(out)
    validate_output_path(path, data, history)
    loaded_model, card = load(model, config=config, module=module), read_card(model)
    evaluation, baseline = measure_model(
        loaded_model,
        compute_model_digest(model),
        data,
        segment=segment,
        history=history,
        config=config,
        progress=progress,
    )
    command = build_command_line("evaluate", model, data, out=out, segment=segment, history=history, config=config)
    provenance = Provenance.capture(command, {"data": loaded_model.schema.settings.model_dump(exclude_defaults=True)})
    with stage_output(path) as directory:
        report = write_report(directory, build_evaluation_report(evaluation, card, provenance), evaluation)
        write_atomically(directory / BASELINE_FILE, baseline.model_dump_json())
    return EvaluationResult(**vars(evaluation), path=path, report=path / report.name)


def measure_model(
    model: Model,
    model_sha256: str,
    data: Data,
    *,
    segment: str | None = None,
    history: History = None,
    config: Config = None,
    progress: Progress = ignore_progress,
) -> tuple[Evaluation, Baseline]:
    """Compute the results and the monitoring baseline of `evaluate_model`, and write nothing.

    Args:
        model: The result of `load`.
        model_sha256: The result of `compute_model_digest`.
        data: As in `evaluate_model`.
        segment: As in `evaluate_model`.
        history: As in `evaluate_model`.
        config: As in `evaluate_model`. Its format keys must already have been given to `load`.
        progress: As in `evaluate_model`.

    Raises:
        ValueError: A table is invalid, or the label or `segment` column is missing.
    """
    if not isinstance(segment, str | None):
        raise ValueError(f"segment must be one column name, got {segment!r:.60}")
    source = open_model_table(model, data, progress)
    grouping, sample, unit_accumulator = RowGrouping(model, source, config), FeatureSample(), UnitAccumulator()
    grouping.extractor.header.find_column(model.schema.label)  # fails before any history feature is computed
    encoder = None if segment is None else SegmentEncoder(find_file_column(source, model.schema, segment))
    with ScoreAccumulator() as accumulator:
        for scored in read_scored_batches(model, source, open_model_history(model, history, progress)):
            batch = grouping.extractor.map_values(scored.batch)
            labels, units = grouping.read_labels(batch), grouping.read_units(batch, scored.row_offset)
            accumulator.add_batch(
                scored.scores,
                labels,
                units[:, 0],
                days=grouping.read_days(batch),
                segments=None if encoder is None else encoder.encode_batch(batch),
            )
            if grouping.unit != "row":
                unit_accumulator.add_batch(scored.side_scores, labels.repeat(units.shape[1]), units.ravel())
            sample.add_rows(scored.values, scored.side_scores)
        if accumulator.row_count > len(source.first.rows):
            progress(f"Measuring {accumulator.row_count:,} rows")
        evaluation = Evaluation(
            INTERNAL,
            1,
            describe_model(model),
            model_sha256,
            source.name,
            grouping.unit,
            accumulator.measure_rows(),
            None if grouping.unit == "row" else unit_accumulator.measure_units(),
            None if grouping.time_column is None else accumulator.measure_periods(),
            None if segment is None or encoder is None else accumulator.measure_segments(segment, list(encoder.names)),
        )
    baseline = make_baseline(model.inputs, *sample.get_rows(), evaluation.by_row.detection)
    return evaluation, baseline.model_copy(update={"model_sha256": model_sha256, "is_recall_by_side": False})


def describe_model(model: Model) -> str:
    """Return a noun phrase for `model`, such as "400 boosted trees"."""
    if isinstance(model, PersonalizedModel):
        return f"a personalized model ({model.combination.candidate.name})"
    return model.model.description

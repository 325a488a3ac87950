"""`dpxfin monitor`."""

from os import PathLike
from pathlib import Path

import numpy as np
from pydantic import ValidationError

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
from dpxfin.api.scoring import compute_model_digest, find_shared_release, load, validate_output_path
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.row_keys import hash_units
from dpxfin.mechanisms import require_positive
from dpxfin.models.detector import ModuleFactory
from dpxfin.runtime.files import stage_output
from dpxfin.validation.evaluation.accumulator import ScoreAccumulator
from dpxfin.validation.monitoring import (
    BASELINE_FILE,
    Baseline,
    Monitoring,
    build_monitoring_report,
    compare_with_baseline,
)
from dpxfin.validation.reporting import Provenance, write_report
from dpxfin.validation.statistics import ALERT_BUDGETS

MIN_ROWS = 30


def monitor(
    run: str | PathLike[str],
    data: Data,
    *,
    out: str | PathLike[str],
    baseline: str | PathLike[str] | None = None,
    history: History = None,
    alert_budget: float = 0.01,
    max_psi: float = 0.25,
    max_recall_drop: float = 0.05,
    config: Config = None,
    module: ModuleFactory | None = None,
    progress: Progress = ignore_progress,
) -> Monitoring:
    """Compare new rows with a baseline, and write a report.

    Args:
        run: A run, a release or a personalized model.
        data: The new rows. Recall is compared if they have labels.
        out: A new directory for the report, which is written atomically.
        baseline: The output directory of `evaluate_model` for the same model. None uses the rows that a run or a
            personalized model held out, which a release alone does not have.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        alert_budget: The fraction of rows flagged when recall is measured.
        max_psi: The threshold on each population stability index.
        max_recall_drop: The threshold on the decrease in recall.
        config: A TOML file or a mapping whose `[data]` format keys describe the new table.
        module: The factory of a custom network, if the run trained one.
        progress: Receives messages during a long job.

    Returns:
        The drift of the score and each input, and the change in recall.

    Raises:
        ValueError: The model or a table is invalid, the baseline is missing or is another model's, or `out` exists.
    """
    limits = {"max_psi": max_psi, "max_recall_drop": max_recall_drop}
    limits = {name: require_positive(name, value) for name, value in limits.items()}
    if alert_budget not in ALERT_BUDGETS:
        raise ValueError(f"alert_budget must be one that runs record: {', '.join(map(str, ALERT_BUDGETS))}")
    validate_output_path(Path(out), data, history)
    model, card = load(run, config=config, module=module), read_card(run)
    reference = _load_baseline(run, baseline, model)

    source, row_count = open_model_table(model, data, progress), 0
    grouping = RowGrouping(model, source, None if baseline is None else config)
    has_labels = bool(grouping.extractor.header.match_columns(model.schema.label))
    # The new rows are resampled as the baseline's were, and a run of the transaction unit reads no ids.
    is_clustered = baseline is not None or model.schema.unit != "transaction"
    counts = [np.zeros(len(profile.counts), dtype=np.int64) for profile in reference.profiles]
    history_source = open_model_history(model, history, progress)
    with ScoreAccumulator() as accumulator:
        for scored in read_scored_batches(model, source, history_source, check_coverage=False):
            row_count += len(scored.scores)
            for total, profile, column in zip(
                counts, reference.profiles, [scored.side_scores, *scored.values.T], strict=True
            ):
                total += profile.count(column)
            if has_labels:
                batch, row_offset = grouping.extractor.map_values(scored.batch), scored.row_offset
                labels = grouping.read_labels(batch)
                units = (
                    grouping.read_units(batch, row_offset)
                    if is_clustered
                    else hash_units(batch, (), row_offset)[:, None]
                )
                if reference.is_recall_by_side:
                    accumulator.add_batch(scored.side_scores, labels.repeat(units.shape[1]), units.ravel())
                else:
                    accumulator.add_batch(scored.scores, labels, units[:, 0])
        if row_count < MIN_ROWS:
            raise ValueError(f"{source.name} has {row_count} rows, and drift needs at least {MIN_ROWS}")
        detection = accumulator.measure_rows().detection if has_labels else None

    side_count = count_sides(model.schema)
    result = compare_with_baseline(reference, counts, detection, side_count=side_count, budget=alert_budget, **limits)
    options = {"baseline": baseline, "history": history, "alert_budget": alert_budget, "config": config}
    provenance = Provenance.capture(build_command_line("monitor", run, data, out=out, **options, **limits), limits)
    with stage_output(Path(out)) as directory:
        write_report(directory, build_monitoring_report(result, card, provenance), result)
    return result


def _load_baseline(run: str | PathLike[str], directory: str | PathLike[str] | None, model: Model) -> Baseline:
    """Read the baseline in `directory`, or else the one that is stored with `run`, and check it against `model`."""
    remedy = (
        "Run `dpxfin evaluate` on labelled rows, and give its output directory as --baseline (baseline= in Python)."
    )
    path = (find_shared_release(run).parent / "internal" if directory is None else Path(directory)) / BASELINE_FILE
    if not path.is_file():
        cause = "a release alone, or a deployed run, has no baseline" if directory is None else "that is no evaluation"
        raise ValueError(f"{path} is missing: {cause}. {remedy}")
    try:
        baseline = Baseline.model_validate_json(path.read_bytes())
    except ValidationError:
        raise ValueError(f"{path} is damaged, or not a baseline of format 1") from None
    if directory is not None and baseline.model_sha256 != compute_model_digest(run):
        raise ValueError(f"{path} is not an evaluation of the model {run}, so their scores differ. {remedy}")
    if not baseline.profiles or not sum(baseline.profiles[0].counts):
        raise ValueError(f"{path} holds no rows to compare with: the run held none out. {remedy}")
    is_complete = len(baseline.profiles) == 1 + len(model.inputs) and set(baseline.recalls) in (
        set(),
        set(ALERT_BUDGETS),
    )
    if not is_complete or any(len(profile.counts) != len(profile.points) + 1 for profile in baseline.profiles):
        raise ValueError(
            f"{path} is damaged: it does not have one histogram for each input and a recall for each budget"
        )
    return baseline

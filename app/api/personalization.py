"""`dpxfin personalize`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from numbers import Real
from os import PathLike
from pathlib import Path

import numpy as np

from dpxfin.api.commands import build_command_line
from dpxfin.api.config import Config, load_settings
from dpxfin.api.scoring import load_release, validate_output_path
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data
from dpxfin.extras import translate_missing_extras
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.personalization.context import ColumnRoles
from dpxfin.models.personalization.model import DEFAULT_LABEL_DELAY_DAYS, prepare_training
from dpxfin.models.personalization.selection import Combination, select_candidate
from dpxfin.models.personalization.storage import serialize_model
from dpxfin.releases.manifest import CARD, MODEL, STATEMENT, read_checked_file
from dpxfin.runtime.files import stage_output, write_atomically
from dpxfin.validation.card_sections import parse_card_section
from dpxfin.validation.monitoring import make_baseline
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.personalization_report import (
    PERSONALIZED,
    PersonalizationSummary,
    build_personalization_report,
    compare_models,
    conclude_comparison,
)
from dpxfin.validation.reporting import Provenance, write_report

MIN_LABEL_DELAY_DAYS, MAX_LABEL_DELAY_DAYS = 0.001, 3_650


@dataclass(frozen=True)
class PersonalizationResult(PersonalizationSummary):
    """The result of `personalize_model`: the fields of `PersonalizationSummary`, and two paths.

    Attributes:
        path: The model's directory, which `score`, `explain`, `monitor` and `load` accept.
        report: The internal HTML report.
    """

    path: Path
    report: Path


def personalize_model(
    release: str | PathLike[str],
    data: Data,
    *,
    out: str | PathLike[str],
    history: History = None,
    label_delay_days: float | None = None,
    config: Config = None,
    module: ModuleFactory | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> PersonalizationResult:
    """Combine a release with one bank's labelled rows. It spends no budget, and its output must not leave the bank.

    The shared model, local boosted trees and their combinations are compared by validation in time order, or in a
    random order if no time column is declared. With few or no positives, the shared model gets most or all weight.

    Args:
        release: A run or release directory.
        data: The bank's rows with their labels: a file, a directory, a glob pattern, a list of files or a
            DataFrame. They are held in memory.
        out: A new directory for the model and its report, which is written atomically.
        history: Earlier payments, which features read but no tree is fitted to. Their labels are optional.
            None and False both state that there are none.
        label_delay_days: The time from a row until its label is known. The default is 7.
        config: A TOML file or a mapping. Its `[data]` format keys describe the table, and its column roles apply
            where the release declares none.
        module: The factory of a custom network, if the run trained one.
        progress: Receives a message at each stage.

    Returns:
        The paths, the selected candidate, and the comparison of the own, shared and personalized models.

    Raises:
        ValueError: The release, a table or `label_delay_days` is invalid, `out` exists, or XGBoost is not installed.
    """
    delay_days = DEFAULT_LABEL_DELAY_DAYS if label_delay_days is None else label_delay_days
    if not isinstance(delay_days, Real) or not MIN_LABEL_DELAY_DAYS <= delay_days <= MAX_LABEL_DELAY_DAYS:
        raise ValueError(
            f"label_delay_days must be from {MIN_LABEL_DELAY_DAYS} to {MAX_LABEL_DELAY_DAYS:,}, got {delay_days!r}"
        )
    path = Path(out)
    validate_output_path(path, data, history)
    with translate_missing_extras():
        import_module("xgboost")
    shared = load_release(release, config=config, module=module)
    shared_files = {name: read_checked_file(Path(release), name) for name in (MODEL, STATEMENT, CARD)}
    roles = ColumnRoles.from_schema(shared.schema, load_settings(config)[1])

    progress("Reading the table")
    model, rows, values = prepare_training(
        shared, data, None if history is False else history, roles, float(delay_days)
    )
    progress("Validating the candidates")
    selection = select_candidate(rows)
    progress("Comparing the models on the test rows")
    comparison = compare_models(rows, selection)
    progress("Fitting to all rows")
    all_rows = np.arange(len(values))
    model = model.with_combination(Combination.fit(selection.candidate, rows, all_rows, selection.margin_shift))

    summary = PersonalizationSummary(
        INTERNAL,
        model.combination.candidate.name,
        conclude_comparison(comparison).text,
        len(values) // count_sides(shared.schema),
        int(rows.labels.sum()) // count_sides(shared.schema),
        model.local_inputs,
        selection.scores,
        comparison,
    )
    # The score profile must be the stored model's, whereas recall must come from trees that did not see these rows.
    latest_values = values[selection.test_rows, : len(model.inputs)]
    detection = None if comparison is None else comparison.detections[PERSONALIZED]
    baseline = make_baseline(model.inputs, latest_values, model.compute_scores(latest_values), detection)
    command = build_command_line(
        "personalize", release, data, out=out, history=history, label_delay_days=label_delay_days, config=config
    )
    settings = {"label_delay_days": model.label_delay_days, "roles": roles.model_dump(exclude_defaults=True)}
    provenance = Provenance.capture(command, settings, packages=("xgboost", "xgboost-cpu"))
    card = parse_card_section(shared_files[CARD].decode(errors="replace"))
    with stage_output(path) as directory:
        for name, content in serialize_model(model, shared_files, INTERNAL).items():
            write_atomically(directory / name, content)
        write_atomically(directory / "INTERNAL.txt", f"{INTERNAL}\n")
        write_atomically(directory / "internal" / "baseline.json", baseline.model_dump_json())
        report = write_report(
            directory, build_personalization_report(summary, model, selection, card, provenance), summary
        )
    return PersonalizationResult(**vars(summary), path=path, report=path / report.name)

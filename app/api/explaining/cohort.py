"""Importance over a cohort: one noised release, charged to a ledger before it is written."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from dpxfin.accounting import compose_runs, record_run
from dpxfin.api.commands import build_command_line
from dpxfin.api.config import Config, load_settings
from dpxfin.api.explaining.outputs import encode_csv, resolve_output_paths
from dpxfin.api.explaining.released import describe_training_guarantee, read_card, read_statement
from dpxfin.api.runs import lock_ledgers
from dpxfin.api.scored_batches import read_raw_features
from dpxfin.api.scoring import load_release
from dpxfin.api.training import list_column_names
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.readers.sources import Data
from dpxfin.federation.settings import DEFAULT_EPSILON
from dpxfin.mechanisms import NoiseSource, require_positive
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.explanations.cohort import CohortRelease, release_importance, sum_clipped_attributions
from dpxfin.models.explanations.shapley import create_explainer
from dpxfin.releases.card import format_budget
from dpxfin.runtime.files import require_outside_release, stage_output
from dpxfin.spec.arrays import Vector
from dpxfin.validation.explanation_reports import build_cohort_report
from dpxfin.validation.reporting import Provenance, render

DEFAULT_CLIP_NORM = 2.0
_LEDGER_SCOPE = (
    "The total covers only what was charged to this ledger. It leaves out training and releases that were charged "
    "elsewhere: give them all one --ledger. A row that was both trained on and explained bears both budgets."
)
_COHORT_LEDGER_NAME = "cohort"  # the name of its ledger, beside the banks'


@dataclass(frozen=True)
class CohortImportance:
    """Noised sums over the rows, by input. `ledger_total` is the (ε, δ) of the ledger; its ε is None if unbounded.

    `ledger_scope` says what that total leaves out.
    """

    inputs: tuple[str, ...]
    importance: Vector
    noise_std: float
    epsilon: float
    delta: float
    protects: str
    ledger: Path
    ledger_total: tuple[float | None, float]
    ledger_scope: str
    path: Path
    report: Path


def explain_cohort(
    run: str | PathLike[str],
    data: Data,
    *,
    out: str | PathLike[str],
    epsilon: float | None = None,
    delta: float | None = None,
    ledger: str | PathLike[str] | None = None,
    clip_norm: float | None = None,
    overwrite: bool = False,
    config: Config = None,
    module: ModuleFactory | None = None,
) -> CohortImportance:
    """Release the inputs' importance over the rows, under (ε, δ) for adding or removing one of them.

    It is charged to `ledger`, by default the directory `ledger` beside `out`, before any figure is written.
    """
    budget = load_settings(None, epsilon=epsilon, delta=delta)[0]
    epsilon, delta = budget.epsilon or DEFAULT_EPSILON, budget.delta
    clip_norm = require_positive("clip_norm", DEFAULT_CLIP_NORM if clip_norm is None else clip_norm)
    if not 1e-6 <= clip_norm <= 1e6:
        raise ValueError(f"clip_norm must lie between 1e-6 and 1e6, not {clip_norm:g}")
    path, report = resolve_output_paths(out, (data,), overwrite)
    ledger_directory = path.parent / "ledger" if ledger is None else Path(ledger)
    require_outside_release(ledger_directory)
    if ledger_directory.is_file() or any(
        ledger_directory.resolve().is_relative_to(output.resolve()) for output in (path, report)
    ):
        raise ValueError(f"the ledger {ledger_directory} must be a directory, apart from the outputs")
    detector, claims, card = load_release(run, config=config, module=module), read_statement(run), read_card(run)
    if detector.schema.history:
        raise ValueError("--cohort needs a model without history features, through which one row changes many others")
    if count_sides(detector.schema) > 1:
        raise ValueError("--cohort needs a model that reads a row once, but this one reads both sides of a payment")

    attributions = map(create_explainer(detector).compute_attributions, read_raw_features(detector, data))
    clipped_sum = sum_clipped_attributions(attributions, clip_norm)
    names = tuple(column.name for column in list_inputs(detector.schema))
    covered = f"each explained row, at {format_budget(epsilon, delta)}"
    covered += "" if claims.guarantee else ", unless it also trained the model"
    serialize = partial(_format_csv, names, covered)

    protects = f"This release protects {covered}. {describe_training_guarantee(claims)}"
    options = {"epsilon": epsilon, "delta": delta, "clip_norm": clip_norm}
    # The page may leave the bank, and a file's name can say whose rows it holds.
    provenance = Provenance.capture(
        build_command_line("explain", "RUN", "DATA", cohort=True, out="FILE.csv", **options)
    )
    with stage_output(report) as page_file, stage_output(path) as table_file:
        for file in (page_file, table_file):
            file.touch()  # an output that cannot be written must cost no budget
        with ExitStack() as locks:
            ledgers = list(lock_ledgers(ledger_directory, [_COHORT_LEDGER_NAME], "transaction", locks).values())
            release = release_importance(
                clipped_sum, ledgers[0], NoiseSource(), epsilon=epsilon, delta=delta, serialize=serialize
            )
            total = compose_runs(locked_ledger.reservations for locked_ledger in ledgers)[1:]
        record_run(release.reservation, list_column_names(detector.schema))
        sums, noise_std = release.importance, release.noise_std
        order = np.argsort(-sums, kind="stable")
        findings = [protects, f"On this ledger: {format_budget(*total)}. {_LEDGER_SCOPE}"]
        page = build_cohort_report(
            [names[index] for index in order], sums[order], noise_std, findings, card, provenance
        )
        table_file.write_bytes(serialize(release))
        page_file.write_bytes(render(page).encode())
    return CohortImportance(
        names, sums, noise_std, epsilon, delta, protects, ledger_directory, total, _LEDGER_SCOPE, path, report
    )


def _format_csv(names: tuple[str, ...], protects: str, release: CohortRelease) -> bytes:
    sums = release.importance
    fractions = sums.clip(0) / (sums.clip(0).sum() or 1)
    rows = [
        (rank, names[index], sums[index], fractions[index], release.noise_std, protects)
        for rank, index in enumerate(np.argsort(-sums, kind="stable"), start=1)
    ]
    return encode_csv([("rank", "input", "importance", "share", "noise_std", "protects"), *rows])

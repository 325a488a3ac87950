"""`dpxfin build-pack`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import get_args

from dpxfin.api.commands import build_command_line
from dpxfin.api.config import Config
from dpxfin.api.evaluation import measure_model
from dpxfin.api.grouping import RowGrouping
from dpxfin.api.inspection import inspect_table
from dpxfin.api.scored_batches import (
    Progress,
    ignore_progress,
    open_model_history,
    open_model_table,
    read_scored_batches,
)
from dpxfin.api.scoring import compute_model_digest, load_release, validate_output_path
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.lineage import list_input_sources
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.table import compute_data_digest
from dpxfin.models.detector import Detector, ModuleFactory
from dpxfin.releases.card import build_release_card
from dpxfin.releases.manifest import CHECKSUMS, find_release, format_checksums
from dpxfin.releases.verification import read_release_files, verify
from dpxfin.runtime.files import stage_output, write_atomically
from dpxfin.validation.evaluation.results import Evaluation
from dpxfin.validation.monitoring import BASELINE_FILE
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.pack import measurements
from dpxfin.validation.pack.audits import AuditLevel, run_audits
from dpxfin.validation.pack.report import build_pack_report, conclude_pack
from dpxfin.validation.pack.results import DataDescription, PackEvidence, PackFinding, list_pack_findings
from dpxfin.validation.pack.sampling import LabelledSample, SampleCollector
from dpxfin.validation.pack.scope import RunScope
from dpxfin.validation.reporting import Provenance, write_report


@dataclass(frozen=True)
class ValidationPack:
    """The result of `build_validation_pack`.

    Attributes:
        passed: Whether no finding failed: the release verifies and has a guarantee, and no audit failed.
        conclusion: The topics that failed, need review or were not measured.
        findings: The summary, with a topic, a status and a text for each line.
        path: The output directory, which `monitor` accepts as its `baseline`.
        report: The internal HTML document.
    """

    passed: bool
    conclusion: str
    findings: tuple[PackFinding, ...]
    path: Path
    report: Path


def build_validation_pack(
    run: str | PathLike[str],
    data: Data,
    *,
    out: str | PathLike[str],
    segment: str | None = None,
    audits: AuditLevel = "relevant",
    keys: str | Path | None = None,
    history: History = None,
    config: Config = None,
    module: ModuleFactory | None = None,
    progress: Progress = ignore_progress,
) -> ValidationPack:
    """Write the evidence that supports validation of a release at one bank. It spends no budget, and is internal.

    Args:
        run: A run or its release.
        data: The bank's labelled rows, which should not have trained the model.
        out: A new directory for report.html, results.json, baseline.json and SHA256SUMS. It is written atomically.
        segment: A column by whose values detection is also measured.
        audits: Which checks of `validate` to run: "relevant" for those of the code that this run uses, "all" or "none".
        keys: A directory of the banks' public keys, as in `verify`.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        config: A TOML file or a mapping, as in `evaluate_model`.
        module: The factory of a custom network, if the run trained one.
        progress: Receives the name of each step.

    Returns:
        The findings and the paths. A release that fails verification gives a pack that says so.

    Raises:
        ValueError: The model, the statement or a table is unreadable, the label is missing, or `out` exists.
    """
    if audits not in get_args(AuditLevel):
        raise ValueError(f"audits must be one of {', '.join(get_args(AuditLevel))}, got {audits!r}")
    path, release = Path(out), find_release(Path(run))
    validate_output_path(path, data, history)
    progress("Verifying the release")
    detector, verification = load_release(release, config=config, module=module), verify(release, keys=keys)
    if (statement := verification.claims) is None:
        raise ValueError(f"{release} has no readable statement: {verification.problems[-1]}")
    scope = RunScope.from_release(statement, detector)

    progress("Measuring detection")
    evaluation, baseline = measure_model(
        detector,
        compute_model_digest(release),
        data,
        segment=segment,
        history=history,
        config=config,
        progress=progress,
    )
    sample = _collect_sample(detector, data, history, config, progress)
    progress("Fitting the challenger, and measuring stability and attributions")
    evidence = PackEvidence(
        release_sha256={
            name: sha256(content).hexdigest() for name, content in sorted(read_release_files(release).items())
        },
        statement=statement,
        scope=scope,
        verification=verification,
        card=build_release_card(statement) if verification.passed else None,
        data=_describe_data(release, detector, evaluation, data, history, config),
        evaluation=evaluation,
        challenger=measurements.compare_with_challenger(sample),
        stability=measurements.measure_stability(detector, sample),
        attributions=measurements.measure_attributions(detector, sample),
        audits=measurements.NotMeasured("The audits were skipped on request.")
        if audits == "none"
        else run_audits(scope, audits, progress),
        formulas=scope.list_formulas(),
    )

    progress("Writing the pack")
    findings = list_pack_findings(evidence)
    passed = all(finding.status != "fail" for finding in findings)
    options = {"segment": segment, "audits": audits, "keys": keys, "history": history, "config": config}
    command = build_command_line("build-pack", run, data, out=out, **options)
    provenance = Provenance.capture(command, statement.settings, packages=("xgboost", "xgboost-cpu"))
    results = {"notice": INTERNAL, "format": 1, "passed": passed, "findings": findings, **vars(evidence)}
    with stage_output(path) as directory:
        document = build_pack_report(evidence, findings, detector, provenance)
        report = write_report(directory, document, results | {"provenance": provenance})
        write_atomically(directory / BASELINE_FILE, baseline.model_dump_json())
        checksums = format_checksums({file.name: file.read_bytes() for file in directory.iterdir()})
        write_atomically(directory / CHECKSUMS, checksums)
    return ValidationPack(passed, conclude_pack(findings).text, findings, path, path / report.name)


def _collect_sample(
    detector: Detector, data: Data, history: History, config: Config, progress: Progress
) -> LabelledSample:
    source = open_model_table(detector, data, progress)
    grouping, collector = RowGrouping(detector, source, config), SampleCollector()
    for scored in read_scored_batches(detector, source, open_model_history(detector, history, progress)):
        batch = grouping.extractor.map_values(scored.batch)
        units = grouping.read_units(batch, scored.row_offset)[:, 0]
        collector.add_batch(scored.values, scored.scores, grouping.read_labels(batch), units, grouping.read_days(batch))
    return collector.build_sample()


def _describe_data(
    release: Path, detector: Detector, evaluation: Evaluation, data: Data, history: History, config: Config
) -> DataDescription:
    inspection, settings = inspect_table(data, config=config, release=release), detector.schema.settings
    resembles_training_table = False
    with suppress(OSError, ValueError, LookupError, TypeError):  # only a run on this machine has its metrics
        metrics = json.loads((release.parent / "internal" / "metrics.json").read_bytes())
        row_count = (metrics["held_out_rows"] + sum(bank["rows"] for bank in metrics["banks"])) // count_sides(
            detector.schema
        )
        resembles_training_table = (metrics["data"], row_count) == (evaluation.data, evaluation.by_row.count)
    return DataDescription(
        evaluation.data,
        compute_data_digest(data, settings),
        None if history is None or history is False else compute_data_digest(history, settings),
        inspection.row_count,
        [
            (column.name, column.kind, column.role, column.missing_fraction, column.warnings)
            for column in inspection.columns
        ],
        inspection.mismatches or (),
        list_input_sources(detector.schema),
        resembles_training_table,
    )

"""`dpxfin validate` and `dpxfin reproduce`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from dpxfin.api.commands import build_command_line
from dpxfin.api.config import Config, load_settings
from dpxfin.datasets.readers.ieee_cis import find_identity_file
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.schema import open_table
from dpxfin.datasets.table import compute_data_digest
from dpxfin.extras import translate_missing_extras
from dpxfin.mechanisms import require_count
from dpxfin.runtime.files import require_new_path
from dpxfin.validation.reporting import Provenance, write_report
from dpxfin.validation.studies.context import StudyContext

if TYPE_CHECKING:
    from dpxfin.validation.studies.cross_bank import CrossBankOutput
    from dpxfin.validation.studies.dpxfin_paper.results import DpxfinResults
    from dpxfin.validation.studies.fedshap.results import FedShapResults
    from dpxfin.validation.studies.r_prototype.results import RPrototypeResults
    from dpxfin.validation.studies.robustness.claims import RobustnessResults
    from dpxfin.validation.studies.tableak.results import TabLeakResults
    from dpxfin.validation.studies.validate.results import ValidationResults

# The package of each study, which is imported on use because it may need an extra.
STUDIES = {
    "dpxfin": "dpxfin_paper",
    "tableak": "tableak",
    "robustness": "robustness",
    "r-prototype": "r_prototype",
    "fedshap": "fedshap",
    "cross-bank": "cross_bank",
}
_CHECKPOINT_ROOT = ".unfinished"


class StudyOptions(TypedDict, total=False):
    """The keyword arguments of `validate` and `reproduce`.

    Attributes:
        quick: Whether to run a reduced version of the study.
        rows: Number of simulated rows. It is not allowed with a table.
        seeds: Number of repetitions.
        seed: The seed of the simulator and of the first repetition, 0 by default.
        label: The name of the label column.
        config: A settings file or mapping.
        companion: For "cross-bank", AMLworld's patterns file. For "fedshap", IEEE-CIS's identity file.
        negative_weight: For "dpxfin", the number of negatives in the population per negative in the table.
        device: The training device.
        progress: Called with a description of each step as it starts.
    """

    quick: bool
    rows: int | None
    seeds: int | None
    seed: int | None
    label: str | None
    config: Config
    companion: str | PathLike[str] | None
    negative_weight: float | None
    device: str | None
    progress: Callable[[str], None]


@dataclass(frozen=True)
class Study[ResultsT]:
    """A finished study.

    Attributes:
        passed: False if a check failed. The verdicts on a source's claims do not affect it.
        verdict: The report's conclusion.
        report: The path of report.html.
        results: The study's results dataclass, which results.json serializes.
    """

    passed: bool
    verdict: str
    report: Path
    results: ResultsT


def validate(
    data: "Data | None" = None, *, out: str | PathLike[str], **options: Unpack[StudyOptions]
) -> "Study[ValidationResults]":
    """Run every check of the installed code, and measure the privacy-utility curve.

    Args:
        data: The table for the curve, or None for the simulator.
        out: The directory for report.html and results.json. Repeating an interrupted call resumes it.
        **options: See `StudyOptions`.

    Returns:
        The finished study.

    Raises:
        ValueError: An option or the table is invalid, or `out` already holds a report.
    """
    return _run_study("validate", "validate", data, Path(out), options)


@overload
def reproduce(
    study: Literal["dpxfin"], data: "Data | None" = None, *, out: str | PathLike[str], **options: Unpack[StudyOptions]
) -> "Study[DpxfinResults]": ...
@overload
def reproduce(
    study: Literal["tableak"], data: "Data | None" = None, *, out: str | PathLike[str], **options: Unpack[StudyOptions]
) -> "Study[TabLeakResults]": ...
@overload
def reproduce(
    study: Literal["robustness"],
    data: "Data | None" = None,
    *,
    out: str | PathLike[str],
    **options: Unpack[StudyOptions],
) -> "Study[RobustnessResults]": ...
@overload
def reproduce(
    study: Literal["fedshap"], data: "Data | None" = None, *, out: str | PathLike[str], **options: Unpack[StudyOptions]
) -> "Study[FedShapResults]": ...
@overload
def reproduce(
    study: Literal["r-prototype"],
    data: "Data | None" = None,
    *,
    out: str | PathLike[str],
    **options: Unpack[StudyOptions],
) -> "Study[RPrototypeResults]": ...
@overload
def reproduce(
    study: Literal["cross-bank"],
    data: "Data | None" = None,
    *,
    out: str | PathLike[str],
    **options: Unpack[StudyOptions],
) -> "Study[CrossBankOutput]": ...
@overload
def reproduce(
    study: str, data: "Data | None" = None, *, out: str | PathLike[str], **options: Unpack[StudyOptions]
) -> "Study[Any]": ...
def reproduce(
    study: str, data: "Data | None" = None, *, out: str | PathLike[str], **options: Unpack[StudyOptions]
) -> Study[Any]:
    """Reproduce a source as printed and as corrected.

    Args:
        study: A key of STUDIES.
        data: The table, or None for the simulator.
        out: The directory for report.html and results.json. Repeating an interrupted call resumes it.
        **options: See `StudyOptions`.

    Returns:
        The finished study. The type of its `results` depends on `study`.

    Raises:
        ValueError: `study` is unknown, an option or the table is invalid, or `out` already holds a report.
    """
    if study not in STUDIES:
        raise ValueError(f"study must be one of {', '.join(STUDIES)}, got {study!r}")
    return _run_study(f"reproduce {study}", STUDIES[study], data, Path(out), options)


def _run_study(
    command: str, module: str, data: "Data | None", output_directory: Path, options: StudyOptions
) -> Study[Any]:
    _validate_options(command, module, data, options)
    if output_directory.exists() and not output_directory.is_dir():
        require_new_path(output_directory)
    for name in ("report.html", "results.json"):
        require_new_path(output_directory / name)
    context = _create_context(command, module, data, output_directory, options)
    with translate_missing_extras():
        result = import_module(f"dpxfin.validation.studies.{module}").run(context)
    report_path = write_report(output_directory, result.report, result.results)
    shutil.rmtree(output_directory / _CHECKPOINT_ROOT, ignore_errors=True)
    return Study(result.passed, result.report.verdict.text, report_path, result.results)


def _validate_options(command: str, module: str, data: "Data | None", options: StudyOptions) -> None:
    """Reject the options that are unknown, or that the study would ignore."""
    option_names = StudyOptions.__annotations__.keys()
    if unknown_names := options.keys() - option_names:
        raise ValueError(
            f"unknown option {', '.join(sorted(unknown_names))}. A study accepts {', '.join(option_names)}."
        )
    if (weight := options.get("negative_weight")) is not None and module != STUDIES["dpxfin"]:
        raise ValueError(
            f"{command} uses the table's prevalence, got negative_weight={weight}. Leave --negative-weight out."
        )
    if (companion := options.get("companion")) is not None:
        if module not in (STUDIES["fedshap"], STUDIES["cross-bank"]):
            raise ValueError(f"{command} reads no second file, got companion={companion}. Leave --companion out.")
        if not Path(companion).is_file():
            raise ValueError(f"companion {companion} is not a file. Pass the path of an existing file.")
    if (row_count := options.get("rows")) is not None and data is not None:
        raise ValueError(f"rows={row_count} sets the size of the simulator, but a table was given. Leave --rows out.")


def _create_context(
    command: str, module: str, data: "Data | None", output_directory: Path, options: StudyOptions
) -> StudyContext:
    settings, data_settings = load_settings(
        options.get("config"), label=options.get("label"), seed=options.get("seed"), device=options.get("device")
    )
    row_count, seed_count, companion = options.get("rows"), options.get("seeds"), options.get("companion")
    quick, seed = options.get("quick", False), settings.seed or 0
    source = None if data is None else open_table(data, data_settings)
    path = Path(data) if isinstance(data, str | PathLike) and Path(data).is_file() else None
    identity_file = find_identity_file(path) if path is not None and module == STUDIES["fedshap"] else None

    # Checkpoints are reused only for the same command, options and input bytes.
    run_options = {"quick": quick, "rows": row_count, "seeds": seed_count, "seed": seed}
    input_digests = [compute_data_digest(table, data_settings) for table in (data, companion or identity_file)]
    run_key = repr((command, run_options, settings.device, data_settings, *input_digests))
    command_options = {name: value for name, value in options.items() if name != "progress"}
    return StudyContext(
        data=source,
        data_settings=data_settings,
        path=path,
        companion=None if companion is None else Path(companion),
        negative_weight=options.get("negative_weight"),
        quick=quick,
        rows=None if row_count is None else require_count("rows", row_count),
        seeds=None if seed_count is None else require_count("seeds", seed_count),
        seed=seed,
        device=settings.device,
        checkpoint_directory=output_directory / _CHECKPOINT_ROOT / sha256(run_key.encode()).hexdigest()[:16],
        provenance=Provenance.capture(
            build_command_line(command, data, out=output_directory, **command_options),
            {**run_options, "device": settings.device, "data": data_settings.model_dump(exclude_defaults=True)},
            packages=("xgboost", "xgboost-cpu", "numba", "imbalanced-learn"),
        ),
        progress=options.get("progress", lambda message: None),
    )

"""The commands that run a study and write its report."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result

if TYPE_CHECKING:
    from dpxfin.api.studies import Study

Quick = Annotated[bool, Option("--quick", help="Run a reduced version of the study, as a smoke test.")]
Rows = Annotated[int | None, Option(help="Number of simulated rows. Not allowed with DATA.")]
Seeds = Annotated[int | None, Option(help="Number of repetitions, each with its own seed.")]
Seed = Annotated[int | None, Option(help="Seed of the simulator and of the first repetition. [default: 0]")]


@app.command()
def validate(
    data: shell.OptionalData = None,
    *,
    out: shell.ReportDirectory,
    quick: Quick = False,
    rows: Rows = None,
    seeds: Seeds = None,
    seed: Seed = None,
    label: shell.Label = None,
    config: shell.ConfigPath = None,
    device: shell.Device = None,
    json: shell.Json = False,
) -> None:
    """Check the shipped code against references and audits."""
    _run_command(locals(), lambda **options: dpxfin.validate(**options))


@app.command()
def reproduce(
    study: Annotated[str, Argument(help="dpxfin, tableak, robustness, r-prototype, fedshap or cross-bank.")],
    data: shell.OptionalData = None,
    *,
    out: shell.ReportDirectory,
    quick: Quick = False,
    rows: Rows = None,
    seeds: Seeds = None,
    seed: Seed = None,
    label: shell.Label = None,
    config: shell.ConfigPath = None,
    companion: Annotated[Path | None, Option(help="AMLworld's patterns file, or IEEE-CIS's identity file.")] = None,
    negative_weight: Annotated[
        float | None, Option(help="For dpxfin: negatives in the population per negative in a subsampled file.")
    ] = None,
    device: shell.Device = None,
    json: shell.Json = False,
) -> None:
    """Reproduce a source as printed, and as corrected."""
    _run_command(locals(), lambda **options: dpxfin.reproduce(**options))


def _run_command(arguments: dict[str, Any], run_study: Callable[..., "Study[object]"]) -> None:
    """Pass a command's `arguments` to `run_study`, and print the result."""
    options = {name: value for name, value in arguments.items() if name != "json"}
    with handle_command_errors("Repeat the command to resume.") as progress:
        study = run_study(**options, progress=progress)
    print_result(study, f"{study.verdict}\nReport  {study.report}", arguments["json"], passed=study.passed)

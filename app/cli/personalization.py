"""The `personalize` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result


@app.command("personalize")
def personalize_model(
    release: Annotated[Path, Argument(metavar="RELEASE", help="A run, or its release directory.")],
    data: shell.DataPath,
    *,
    out: Annotated[Path, Option(metavar="MODEL", help="A new directory for the model and its report.")],
    history: shell.History = None,
    no_history: shell.NoHistory = False,
    label_delay_days: Annotated[
        float | None, Option(metavar="DAYS", help="The time from a row until its label is known. [default: 7]")
    ] = None,
    config: shell.ConfigPath = None,
    json: shell.Json = False,
) -> None:
    """Combine a release with this bank's labelled rows. No budget is spent."""
    with handle_command_errors() as progress:
        result = dpxfin.personalize_model(
            release,
            data,
            out=out,
            history=shell.select_history(history, no_history),
            label_delay_days=label_delay_days,
            config=config,
            progress=progress,
        )
    lines = [result.notice, f"Selected {result.selected}.", result.conclusion]
    if result.comparison is not None:
        lines += [f"  AUPRC, {name}: {detection.auprc}" for name, detection in result.comparison.detections.items()]
    print_result(result, "\n".join([*lines, f"Model: {result.path}", f"Report: {result.report}"]), json)

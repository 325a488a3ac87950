"""The `build-pack` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result


@app.command("build-pack")
def build_validation_pack(
    run: shell.RunPath,
    data: shell.DataPath,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="A new directory for the pack.")],
    segment: Annotated[str | None, Option(metavar="COLUMN", help="Also measure each value of this column.")] = None,
    audits: Annotated[str, Option(metavar="relevant|all|none", help="Which checks of the code to run.")] = "relevant",
    keys: Annotated[Path | None, Option(metavar="DIR", help="The banks' public keys, for a deployed run.")] = None,
    history: shell.History = None,
    no_history: shell.NoHistory = False,
    config: shell.ConfigPath = None,
    json: shell.Json = False,
) -> None:
    """Write a validation pack for a release and this bank's labelled rows. No budget is spent."""
    options: dict[str, Any] = {"segment": segment, "audits": audits, "keys": keys, "config": config}
    with handle_command_errors() as progress:
        earlier = shell.select_history(history, no_history)
        pack = dpxfin.build_validation_pack(run, data, out=out, history=earlier, progress=progress, **options)
    from dpxfin.validation.notices import INTERNAL

    lines = [f"  {finding.topic} ({finding.status}): {finding.text}" for finding in pack.findings]
    print_result(
        pack, "\n".join([INTERNAL, pack.conclusion, *lines, f"Report  {pack.report}"]), json, passed=pack.passed
    )

"""The command that gives reasons for scores."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result


@app.command()
def explain(
    run: shell.RunPath,
    data: shell.DataPath,
    *,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Where to write. The charts go beside it, in FILE.html.")],
    history: shell.History = None,
    no_history: shell.NoHistory = False,
    cohort: Annotated[bool, Option("--cohort", help="Release noised importance over all the rows instead.")] = False,
    epsilon: Annotated[float | None, Option(help="The cohort's budget. [default: 1]")] = None,
    delta: Annotated[float | None, Option(help="[default: 1e-8]")] = None,
    ledger: Annotated[Path | None, Option(metavar="DIR", help="[default: ledger, beside the output]")] = None,
    clip_norm: Annotated[float | None, Option(help="A row's maximum L2 norm, in log-odds. [default: 2]")] = None,
    config: shell.ConfigPath = None,
    overwrite: shell.Overwrite = False,
    json: shell.Json = False,
) -> None:
    """Give the reasons for each row's score, or private importance over a cohort."""
    cohort_options: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "ledger": ledger, "clip_norm": clip_norm}
    common_options: dict[str, Any] = {"out": out, "config": config, "overwrite": overwrite}
    with handle_command_errors() as progress:
        used_options = [name.replace("_", "-") for name, value in cohort_options.items() if value is not None]
        if used_options and not cohort:
            raise ValueError(
                f"--{used_options[0]} needs --cohort. Reasons for single rows get no noise, and are internal."
            )
        if cohort and history is not None:
            raise ValueError("--cohort takes no --history: it needs a model without history features")
        progress("Explaining the rows")
        result = (
            dpxfin.explain_cohort(run, data, **common_options, **cohort_options)
            if cohort
            else dpxfin.explain(
                run, data, history=shell.select_history(history, no_history), progress=progress, **common_options
            )
        )
    from dpxfin.api.explaining import CohortImportance
    from dpxfin.releases.card import format_budget

    top_names = [result.inputs[index] for index in (-result.importance).argsort(kind="stable")[:3]]
    top_inputs = ("; " if "," in "".join(top_names) else ", ").join(top_names)
    if isinstance(result, CohortImportance):
        headline = f"Released noised importance into {result.path}"
        footer = [
            f"Ledger  {result.ledger}  (on this ledger: {format_budget(*result.ledger_total)})",
            result.ledger_scope,
        ]
    else:
        headline, footer = f"Explained {result.rows:,} row{'s' * (result.rows != 1)} into {result.path}", []
    lines = [headline, f"Most important: {top_inputs}", result.protects, f"Charts  {result.report}", *footer]
    print_result(result, "\n".join(lines), json)

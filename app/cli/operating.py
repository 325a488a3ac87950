"""The commands that put a model to work: score, evaluate, alerts, monitor and export."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A run, a release or a personalized model.")]


@app.command()
def score(
    model: ModelPath,
    data: shell.DataPath,
    *,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the scores: a .csv or .parquet file.")],
    id_column: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column of DATA to copy. Repeat it for several.")
    ] = None,
    history: shell.History = None,
    no_history: shell.NoHistory = False,
    config: shell.ConfigPath = None,
    overwrite: shell.Overwrite = False,
    json: shell.Json = False,
) -> None:
    """Score each row of a table, in input order."""
    with handle_command_errors() as progress:
        result = dpxfin.score_to_file(
            model,
            data,
            out=out,
            id_columns=id_column or (),
            history=shell.select_history(history, no_history),
            config=config,
            overwrite=overwrite,
            progress=progress,
        )
    print_result(result, f"Scored {result.rows:,} rows into {result.path} (internal)", json)


@app.command("evaluate")
def evaluate_model(
    model: ModelPath,
    data: shell.DataPath,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="A new directory for the report and the baseline.")],
    segment: Annotated[str | None, Option(metavar="COLUMN", help="Also measure each value of this column.")] = None,
    history: shell.History = None,
    no_history: shell.NoHistory = False,
    config: shell.ConfigPath = None,
    json: shell.Json = False,
) -> None:
    """Measure a model on this bank's labelled rows. No budget is spent."""
    with handle_command_errors() as progress:
        earlier = shell.select_history(history, no_history)
        result = dpxfin.evaluate_model(
            model, data, out=out, segment=segment, history=earlier, config=config, progress=progress
        )
    from dpxfin.validation.evaluation.report import conclude_evaluation, list_evaluation_findings

    lines = [result.notice, conclude_evaluation(result).text, *list_evaluation_findings(result)]
    print_result(result, "\n".join([*lines, f"Report    {result.report}", f"Baseline  {result.path}"]), json)


@app.command("alerts")
def generate_alerts(
    model: ModelPath,
    data: shell.DataPath,
    *,
    per_day: Annotated[int, Option(metavar="N", help="The maximum number of alerts for one day.")],
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the queue: a .csv or .parquet file.")],
    id_column: Annotated[str | None, Option(metavar="COLUMN", help="Also list an alert's rows by this id.")] = None,
    history: shell.History = None,
    no_history: shell.NoHistory = False,
    config: shell.ConfigPath = None,
    overwrite: shell.Overwrite = False,
    json: shell.Json = False,
) -> None:
    """List each day's highest-scoring customers, with their rows and reasons."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if name not in ("json", "no_history")}
    with handle_command_errors() as progress:
        options["history"] = shell.select_history(history, no_history)
        result = dpxfin.generate_alerts(**options, progress=progress)
    days = f"{result.days:,} day{'s' * (result.days != 1)} of {result.time_column!r}"
    lines = [
        result.notice,
        f"Wrote {result.alerts:,} alert{'s' * (result.alerts != 1)} on {result.rows:,} rows into {result.path}",
        f"An alert is one {result.unit}, on one of {days}."
        if result.time_column is not None
        else f"An alert is one {result.unit}. The table has no time column, so it counts as one day.",
    ]
    if result.unit == "row":
        lines.append("To group the rows, name the `customer` or `account` column under [data] in --config.")
    print_result(result, "\n".join(lines), json)


@app.command()
def monitor(
    run: ModelPath,
    data: shell.DataPath,
    *,
    out: shell.ReportDirectory,
    baseline: Annotated[
        Path | None, Option(metavar="DIR", help="The output of evaluate. [default: the run's held-out rows]")
    ] = None,
    history: shell.History = None,
    no_history: shell.NoHistory = False,
    alert_budget: Annotated[float, Option(metavar="0.001|0.01|0.05", help="The fraction of rows flagged.")] = 0.01,
    max_psi: Annotated[float, Option(help="The drift allowed in the score and each input.")] = 0.25,
    max_recall_drop: Annotated[float, Option(help="The fall in recall allowed.")] = 0.05,
    config: shell.ConfigPath = None,
    json: shell.Json = False,
) -> None:
    """Check new rows for drift and lost recall."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if name not in ("json", "no_history")}
    with handle_command_errors() as progress:
        options["history"] = shell.select_history(history, no_history)
        result = dpxfin.monitor(**options, progress=progress)
    from dpxfin.validation.monitoring import list_monitoring_findings

    verdict = "No threshold is exceeded." if result.passed else "FAILED: a threshold is exceeded."
    lines = [verdict, *list_monitoring_findings(result), f"Report  {out / 'report.html'}"]
    print_result(result, "\n".join(lines), json, passed=result.passed)


@app.command("export")
def export_model(
    model: ModelPath,
    *,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="Where to write the model.")],
    numeric_inputs: Annotated[
        bool, Option("--numeric-inputs", help="Take raw features instead of columns, for any ONNX runtime.")
    ] = False,
    overwrite: shell.Overwrite = False,
    json: shell.Json = False,
) -> None:
    """Write a model as ONNX, with its encoding and prevalence correction."""
    with handle_command_errors():
        result = dpxfin.export_model(model, out=out, numeric_inputs=numeric_inputs, overwrite=overwrite)
    inputs = {**result.columns, **dict.fromkeys(result.features, "feature")}
    lines = [result.notice, f"Wrote {result.path}. Its output is 'score', and its inputs are:"]
    print_result(result, "\n".join([*lines, *(f"    {kind:<8} {name!r}" for name, kind in inputs.items())]), json)

"""The commands that train a model, repair its ledger and simulate its data."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result

if TYPE_CHECKING:
    from dpxfin.accounting import RunningTotal
    from dpxfin.api.training import TrainingResult
    from dpxfin.validation.statistics import Estimate

_METHOD_HELP = (
    "dpxfin-robust (default), dpxfin (the paper's), dp-fedavg, median, trimmed-mean, or fedavg for no privacy."
)
_TREES_NOTE = "\nThe trees come from the banks' leaf sums, added up. No bank was ranked or weighted by reputation."


@app.command()
def train(
    data: shell.OptionalData = None,
    *,
    out: Annotated[Path, Option(metavar="RUN", help="A new directory for the run.")],
    epsilon: Annotated[float | None, Option(help="Each bank's budget for this run. [default: 1]")] = None,
    delta: Annotated[float | None, Option(help="[default: 1e-8]")] = None,
    noise_multiplier: Annotated[float | None, Option(help="Set the paper's σ instead of ε.")] = None,
    method: Annotated[str | None, Option(help=_METHOD_HELP)] = None,
    model: Annotated[str | None, Option(metavar="mlp|logistic|trees", help="[default: mlp]")] = None,
    banks: Annotated[int | None, Option(help="[default: 5]")] = None,
    min_honest_banks: shell.MinHonestBanks = None,
    partition: Annotated[str | None, Option(metavar="bank|iid|dirichlet", help="[default: bank, else iid]")] = None,
    unit: Annotated[
        str | None, Option(metavar="transaction|account|customer", help="What the guarantee protects.")
    ] = None,
    label: shell.Label = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="Held-out rows. [default: a random 30%]")] = None,
    split_date: Annotated[str | None, Option(metavar="DATE", help="Hold out the rows from this date on.")] = None,
    ledger: Annotated[Path | None, Option(metavar="DIR", help="Add this run to a shared ledger directory.")] = None,
    warm_start: shell.WarmStart = None,
    config: shell.ConfigPath = None,
    seed: Annotated[int | None, Option(help="A repeatable run, with no guarantee.")] = None,
    device: shell.Device = None,
    resume: Annotated[bool, Option("--resume", help="Finish an interrupted run.")] = False,
    json: shell.Json = False,
) -> None:
    """Train a detector across banks under differential privacy."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    with handle_command_errors("If the run's directory exists, repeat the command with --resume.") as progress:
        run = dpxfin.train(**options, progress=progress)
    print_result(run, format_run_summary(run), json)


def format_run_summary(run: "TrainingResult") -> str:
    """Format the privacy, detection metrics, columns and paths of `run` for the terminal."""
    from dpxfin.releases.card import UNPROTECTED_LINEAGE_REASON, format_run_budgets, format_scope

    def format_metric(name: str, estimate: "Estimate", note: str = "") -> str:
        return f"    {name:<22}{estimate.value:.3f}  ({estimate.low:.3f} to {estimate.high:.3f}){note}"

    privacy, detection = run.privacy, run.detection
    banks = format_run_budgets(privacy)
    reason = "no noise was added" if privacy.banks[0].epsilon is None else "the noise came from --seed"
    reason = reason if privacy.has_protected_lineage else UNPROTECTED_LINEAGE_REASON
    lines = [
        f"Trained on {run.data}{_TREES_NOTE * (privacy.settings['model'] == 'trees')}\n\nPrivacy of one {privacy.unit}",
        banks + "    " + (format_scope(privacy.ledger) if run.guarantee else f"There is no guarantee: {reason}."),
    ]
    if run.running_total is not None:
        lines += _format_running_total(run.running_total)
    if detection is None:
        lines.append("\nDetection was not measured: the held-out rows do not hold both classes.")
    else:
        lines += [
            f"\nDetection on {detection.rows:,} held-out rows, {detection.positives:,} positive (95% intervals)",
            format_metric("AUC", detection.auc),
            format_metric("AUPRC", detection.auprc, f"  at prevalence {detection.prevalence:.4f}"),
            *(format_metric(f"Recall, {budget.budget:.0%} flagged", budget.recall) for budget in detection.budgets[1:]),
            format_metric("Minority F1 at 0.5", detection.f1),
        ]
    lines += ["\nColumns (see dpxfin inspect)", *(f"    {line}" for line in run.column_summary)]
    release_status = "may leave the bank" if run.guarantee else "NOT private"
    return "\n".join([*lines, f"\nRelease  {run.release}  ({release_status})", f"Report   {run.report}  (internal)"])


def _format_running_total(total: "RunningTotal") -> list[str]:
    from dpxfin.releases.card import format_budget

    lines = ["\nRunning total of your runs on tables with these columns (internal)"]
    if total.run_count:
        lines.append(
            f"    Runs with a guarantee: {total.run_count}, together {format_budget(total.epsilon, total.delta)}"
        )
    if total.collusion_epsilon is not None:
        lines.append(f"    If every other bank colludes: {format_budget(total.collusion_epsilon, total.delta)}")
    if total.unguaranteed_run_count:
        lines.append(f"    Runs without a guarantee, which no ε covers: {total.unguaranteed_run_count}")
    if total.unreadable_run_count:
        lines.append(f"    Unreadable records in {total.path}, which the total omits: {total.unreadable_run_count}")
    return lines


@app.command()
def recover_ledger(
    path: Annotated[Path, Argument(metavar="LEDGER", help="A ledger file, or a directory of ledgers.")],
    *,
    bank: Annotated[str | None, Option(help="The bank's name, if no replica has a readable header.")] = None,
    json: shell.Json = False,
) -> None:
    """Repair a damaged or rolled-back ledger, without lowering what it spent."""
    from dpxfin import accounting
    from dpxfin.releases.card import format_budget

    with handle_command_errors():
        results = accounting.recover_ledger(path, bank=bank)
    lines = []
    for result in results:
        status, total = "repaired" if result.repaired else "intact", format_budget(result.epsilon, result.delta)
        lines.append(f"{result.path}: {status}. Runs: {result.run_count}. Total: {total}.")
        if result.entries_lost:
            lines.append("    Some entries survive in no replica. Their cost is unknown, so the total is unbounded.")
    print_result({"ledgers": results}, "\n".join(lines), json)


@app.command()
def simulate(
    *,
    rows: Annotated[int, Option(help="How many transactions.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .csv.gz or .parquet file.")],
    prevalence: Annotated[float | None, Option(help="The fraction of laundering. [default: 0.00102]")] = None,
    patterns: Annotated[Path | None, Option(metavar="FILE", help="Also write the typology file.")] = None,
    exports: Annotated[bool, Option("--exports", help="Write bank exports: a row for each side of a payment.")] = False,
    banks: Annotated[int | None, Option(help="The number of banks in the exports. [default: 10]")] = None,
    seed: Annotated[int | None, Option(help="Give the same rows again.")] = None,
    overwrite: shell.Overwrite = False,
    json: shell.Json = False,
) -> None:
    """Write simulated transactions in the AMLworld format, or as bank exports."""
    from dpxfin.datasets.simulator import PREVALENCE
    from dpxfin.datasets.simulator.exports import DEFAULT_BANK_COUNT
    from dpxfin.runtime.files import require_new_path

    with handle_command_errors():
        if banks is not None and not exports:
            raise ValueError("--banks needs --exports. An AMLworld file has its own bank ids.")
        for path in filter(None, (out, patterns)):
            require_new_path(path, overwrite=overwrite)
        simulation = dpxfin.simulate(rows, seed=seed, prevalence=PREVALENCE if prevalence is None else prevalence)
        if exports:
            simulation.write_exports(out, banks=DEFAULT_BANK_COUNT if banks is None else banks, overwrite=overwrite)
        else:
            simulation.write(out, overwrite=overwrite)
        if patterns is not None:
            simulation.write_patterns(patterns, overwrite=overwrite)
    row_count = 2 * rows if exports else rows
    print_result({"path": out, "rows": row_count}, f"Wrote {row_count:,} simulated rows to {out}", json)

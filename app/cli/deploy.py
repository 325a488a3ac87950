"""The commands that run a consortium of real banks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, escape_control_characters, handle_command_errors, print_result

if TYPE_CHECKING:
    from dpxfin.api.deployment.execution import DeploymentResult

deploy = typer.Typer(help="Train across real banks on Flower.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(deploy, name="deploy")

CoordinatorPath = Annotated[Path, Argument(metavar="DIRECTORY", help="The coordinator's directory.")]
BankPath = Annotated[Path, Argument(metavar="DIRECTORY", help="The bank's directory.")]
NewRunPath = Annotated[Path, Option(metavar="RUN", help="A new directory for the run.")]
SecureAggregationFlag = Annotated[
    bool, Option("--secure-aggregation", help="Reveal only the sum of the updates. Needs dp-fedavg.")
]


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(escape_control_characters(self.format(record)), err=True)


@contextmanager
def _show_progress_and_logs(resume_hint: str = "") -> Iterator[Callable[[str], None]]:
    """Show progress and log to stderr. A failed run prints `resume_hint` and exits with 1."""
    logger, handler = logging.getLogger("dpxfin"), _StderrLogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with handle_command_errors(resume_hint) as progress:
            try:
                yield progress
            except dpxfin.deploy.RunFailedError as error:
                typer.echo(escape_control_characters(f"FAILED: {error}\n{resume_hint}".strip()), err=True)
                raise typer.Exit(1) from None
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


@deploy.command()
def init(
    out: Annotated[Path, Argument(metavar="DIR", help="A new directory for the parties' directories.")],
    *,
    banks: Annotated[str, Option(metavar="A,B,C", help="The banks' names, in lower case, or their number.")] = "3",
    host: Annotated[str, Option(help="The name or address at which banks reach the coordinator.")] = "127.0.0.1",
    port: int = 9443,
    quorum: Annotated[
        int | None, Option(help="The banks that a step needs. [default: a majority, or all with shared noise]")
    ] = None,
    runs: Annotated[int, Option(help="How many runs each bank's first lifetime budget allows.")] = 1,
    epsilon: Annotated[float | None, Option(help="Each bank's budget for one run. [default: 1]")] = None,
    delta: Annotated[float | None, Option(help="[default: 1e-8]")] = None,
    method: Annotated[str | None, Option(help="As for train, but never without noise.")] = None,
    model: Annotated[str | None, Option(metavar="mlp|logistic|trees", help="[default: mlp]")] = None,
    unit: Annotated[
        str | None, Option(metavar="transaction|account|customer", help="What the guarantee protects.")
    ] = None,
    sample: Annotated[Path | None, Option(metavar="FILE", help="Synthetic rows with the banks' columns.")] = None,
    label: shell.Label = None,
    config: shell.ConfigPath = None,
    secure_aggregation: SecureAggregationFlag = False,
    min_honest_banks: shell.MinHonestBanks = None,
    with_keys: Annotated[bool, Option("--with-keys", help="Make the banks' private keys here, for a trial.")] = False,
    json: shell.Json = False,
) -> None:
    """Write the agreed plan and schema, certificates, and a directory for each party."""
    options: dict[str, Any] = {name: value for name, value in locals().items() if name not in ("json", "banks")}
    with handle_command_errors():
        is_count = banks.isdecimal() and len(banks) < 5
        names = [f"bank-{number + 1}" for number in range(int(banks))] if is_count else banks.split(",")
        result = dpxfin.deploy.init(banks=[name.strip() for name in names], **options)
    from dpxfin.releases.card import format_assumption, format_budget

    consortium, coordinator_directory = result.agreement, result.coordinator
    first_bank = next(iter(result.banks.values()))
    key_steps = [
        f"  dpxfin deploy keys {first_bank}    at each bank, in its directory",
        f"  copy each bank's NAME.json to {coordinator_directory / 'keys'}",
    ]
    settings, policy_steps = consortium.settings, []
    if consortium.uses_secure_sums:
        key_steps.append("  copy each bank's NAME.json to every bank's keys directory, not through the coordinator")
    assumption = format_assumption(settings.min_honest_banks, result.collusion_epsilon, settings.delta)
    if settings.shares_noise:
        assumption += (
            f" This quorum tolerates {consortium.quorum - settings.min_honest_banks} colluding banks and "
            f"{len(consortium.banks) - consortium.quorum} dropouts. "
        )
        policy_steps = [f"  set min_honest_banks = {settings.min_honest_banks} in policy.toml    at each bank"]
    lines = [
        f"{len(consortium.banks)} banks at {consortium.address}, with a quorum of {consortium.quorum}. A run of "
        f"{settings.method} costs each {format_budget(result.epsilon, settings.delta)}. {assumption}Next:",
        *([] if with_keys else key_steps),
        *policy_steps,
        f"  dpxfin deploy coordinator {coordinator_directory}",
        f"  dpxfin deploy bank {first_bank} DATA    at each bank",
        f"  dpxfin deploy train {coordinator_directory} --out RUN",
    ]
    print_result(result, "\n".join(lines), json)


@deploy.command()
def keys(directory: BankPath, json: shell.Json = False) -> None:
    """Generate a bank's private keys and its ledger. Run this at the bank."""
    with handle_command_errors():
        path = dpxfin.deploy.make_keys(directory)
    print_result(
        {"public_keys": path}, f"Send {path} to the coordinator and to auditors. The other files are private.", json
    )


@deploy.command()
def coordinator(
    directory: CoordinatorPath,
    listen: Annotated[str | None, Option(metavar="ADDRESS", help="[default: the agreed host]")] = None,
) -> None:
    """Start the coordinator's SuperLink."""
    with _show_progress_and_logs():
        dpxfin.deploy.coordinator(directory, listen=listen)


@deploy.command()
def bank(
    directory: BankPath,
    data: shell.DataPath,
    patience: Annotated[float, Option(help="The seconds to retry while the coordinator rejects the node.")] = 90.0,
) -> None:
    """Serve a bank on its data file."""
    with _show_progress_and_logs():
        dpxfin.deploy.bank(directory, data, patience=patience)


@deploy.command()
def train(
    directory: CoordinatorPath,
    *,
    out: NewRunPath,
    resume: Annotated[bool, Option("--resume", help="Finish an interrupted run.")] = False,
    warm_start: shell.WarmStart = None,
    timeout: Annotated[float, Option(help="The seconds that a step waits for late banks.")] = 120.0,
    seed: Annotated[int | None, Option(help="Fix the initial model and bank selection. It is not sent.")] = None,
    json: shell.Json = False,
) -> None:
    """Run the agreed training, and write its release."""
    with _show_progress_and_logs("If the run's directory exists, repeat the command with --resume.") as progress:
        run = dpxfin.deploy.train(
            directory, out=out, resume=resume, warm_start=warm_start, timeout=timeout, seed=seed, progress=progress
        )
    print_result(run, _format_summary(run, directory / "keys"), json)


@deploy.command()
def demo(
    *,
    out: NewRunPath,
    rows: Annotated[int, Option(help="How many simulated transactions.")] = 1_000_000,
    secure_aggregation: SecureAggregationFlag = False,
    config: shell.ConfigPath = None,
    json: shell.Json = False,
) -> None:
    """Run a complete deployment with three simulated banks on loopback, and clean up."""
    with _show_progress_and_logs() as progress:
        result = dpxfin.deploy.demo(
            out=out, rows=rows, secure_aggregation=secure_aggregation, config=config, progress=progress
        )
    lines = [
        _format_summary(result.run, result.keys),
        *(f"FAILED: {problem}" for problem in result.verification.problems),
    ]
    if result.verification.passed:
        lines.append("         It passes: the ledgers, ε and every signature.")
    if (detection := result.detection) is not None:
        lines.append(
            f"\nOn {detection.rows:,} held-out simulated rows: AUC {detection.auc.value:.3f}, and AUPRC "
            f"{detection.auprc.value:.3f} at prevalence {detection.prevalence:.4f}"
        )
    print_result(result, "\n".join(lines), json, passed=result.verification.passed)


def _format_summary(run: "DeploymentResult", keys: Path) -> str:
    from dpxfin.releases.card import UNPROTECTED_LINEAGE_REASON, format_run_budgets, format_scope

    privacy = run.privacy
    banks = format_run_budgets(privacy)
    reason = "a bank's policy holds a seed" if privacy.has_protected_lineage else UNPROTECTED_LINEAGE_REASON
    scope = format_scope(privacy.ledger) if run.guarantee else f"There is no guarantee: {reason}."
    missed_steps: dict[str, list[str]] = {}
    for incident in run.incidents:
        missed_steps.setdefault(incident.bank, []).append(incident.step)
    lines = [
        f"Privacy of one {privacy.unit}\n{banks}    {scope}",
        *(
            f"    {name} missed {', '.join(steps[:6])}{' and more' * (len(steps) > 6)}"
            for name, steps in missed_steps.items()
        ),
        f"\nRelease  {run.release}  ({'may be shared' if run.guarantee else 'NOT private'})",
        f"Check    dpxfin verify {run.path} --keys {keys}",
    ]
    return "\n".join(lines)

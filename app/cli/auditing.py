"""The commands with which an auditor checks a claim."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result

if TYPE_CHECKING:
    from dpxfin.releases.verification import Verification
    from dpxfin.spec.traceability import FormulaTrace


@app.command()
def verify(
    run: shell.RunPath,
    keys: Annotated[Path | None, Option(metavar="DIR", help="The banks' public keys, for a deployed run.")] = None,
    json: shell.Json = False,
) -> None:
    """Recompute a release's ε, and check its files."""
    with handle_command_errors():
        result = dpxfin.verify(run, keys=keys)
    print_result(result, _format_verification(result), json, passed=result.passed)


def _format_verification(result: "Verification") -> str:
    from dpxfin.releases.card import UNPROTECTED_LINEAGE_REASON, format_lineage_total, format_scope
    from dpxfin.releases.provenance import describe_code_match

    code = [textwrap.fill(describe_code_match(result.claims.provenance), 110)] if result.claims else []
    if not result.passed or result.claims is None:
        return "\n".join(["FAILED", *(f"  - {problem}" for problem in result.problems), *code])
    lines = [f"Verified: the files match their hashes, and each ε follows from its ledger. Unit: {result.claims.unit}."]
    if not result.guarantee:
        reason = "it used a seed, or no noise" if result.claims.has_protected_lineage else UNPROTECTED_LINEAGE_REASON
        lines = [f"The files match their hashes, but this release has NO GUARANTEE: {reason}."]
    for bank in result.banks:
        if bank.claimed is not None and bank.bracket is not None:
            low, high = bank.bracket
            bracket_text = f"{low:.4f} to {high:.4f}" if high < float("inf") else "inconclusive"
            lines.append(
                f"  {bank.name}: claimed ε = {bank.claimed:.4f} at δ = {bank.delta:g}, recomputed "
                f"{bank.recomputed:.4f}, second accountant {bracket_text}, head {bank.head[:12]}"
            )
        if bank.collusion_claimed is not None:
            lines.append(
                f"    That assumes {result.claims.min_honest_banks} honest banks. If every other bank colludes: "
                f"claimed ε = {bank.collusion_claimed:.4f}, recomputed {bank.collusion_recomputed:.4f}"
            )
    if (signing := result.signing) is not None:
        lines.append(
            f"{len(signing.banks)} banks signed their ledgers and {signing.updates} responses, and "
            f"{', '.join(signing.endorsed_by)} endorsed these files."
        )
        if signing.unconfirmed:
            lines.append(f"Not endorsed by {', '.join(signing.unconfirmed)}, which may have spent more than is shown.")
        if signing.absent:
            lines.append(f"This release says nothing of {', '.join(signing.absent)}: ask whether they took part.")
        if not signing.keys_checked:
            lines.append("The keys came from the release itself. Add --keys to check that they are the banks'.")
    scope = [format_scope(result.claims.ledger)] if result.guarantee else []
    if result.guarantee and result.claims.lineage is not None:
        scope.append(textwrap.fill(format_lineage_total(result.claims.lineage), 110))
    return "\n".join([*lines, *scope, *code, textwrap.fill(result.limits, 110)])


@app.command()
def budget(
    *,
    epsilon: Annotated[float | None, Option(help="Find the minimum noise for this ε. [default: 1]")] = None,
    noise_multiplier: Annotated[float | None, Option(help="Find the ε of this noise instead.")] = None,
    delta: float = 1e-8,
    sample_rate: Annotated[float | None, Option(help="The Poisson rate. [default: the plan of train]")] = None,
    steps: Annotated[int | None, Option(help="The steps of all rounds together.")] = None,
    json: shell.Json = False,
) -> None:
    """Turn a plan into ε, or ε into noise."""
    with handle_command_errors():
        result = dpxfin.budget(
            epsilon=epsilon, noise_multiplier=noise_multiplier, delta=delta, sample_rate=sample_rate, steps=steps
        )
    from dpxfin.releases.card import format_budget

    lines = [
        f"{format_budget(result.epsilon, delta)} by {result.method} (RDP gives {result.rdp_epsilon:.4g})",
        f"Noise multiplier {result.noise_multiplier:.5g}",
        f"At 1% false positives, no attack finds more than {result.attack_tpr:.1%} of the members.",
        *(f"  {event.model_dump_json()}" for event in result.events),
    ]
    print_result(result, "\n".join(lines), json)


@app.command()
def trace(
    formula: Annotated[str | None, Argument(metavar="[ID]", help="Such as DPX-6. Without it, all are listed.")] = None,
    json: shell.Json = False,
) -> None:
    """Show a formula with its code and tests."""
    from dpxfin.spec import load_formulas

    if formula is None:
        entries = list(load_formulas().values())
        print_result(entries, "\n".join(f"{entry.id:<8} {entry.title}" for entry in entries), json)
        return
    with handle_command_errors():
        formula_trace = dpxfin.trace(formula)
    print_result(formula_trace, _format_trace(formula_trace), json)


def _format_trace(formula_trace: "FormulaTrace") -> str:
    formula = formula_trace.formula
    fields = {name: getattr(formula, name) for name in ("source", "symbols", "assumptions", "proof", "departures")}
    fields["departures"] = formula.departures or "None."
    sections = {"Equation": "\n".join(formula.equations)}
    sections |= {name.title(): textwrap.fill(text, 106) for name, text in fields.items() if text}
    sections["Code"] = "\n\n".join(
        f"{location}\n{textwrap.indent(location.source, '    ')}" for location in formula_trace.code
    )
    sections["Tests"] = "\n".join(f"{location}  {location.name}" for location in formula_trace.tests)
    body = (f"{name}\n{textwrap.indent(text, '    ')}" for name, text in sections.items())
    return "\n\n".join([f"{formula.id} {formula.title}  (spec/{formula.page})", *body])

"""The validation report: its verdict and findings, then the evidence."""

import math
from collections.abc import Sequence

from dpxfin.validation.card_sections import build_card_section
from dpxfin.validation.checks.independent_runs import ALPHA, METRICS
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.suite import DefectTrial
from dpxfin.validation.reporting import (
    Badge,
    Block,
    Cell,
    ChartRow,
    Conclusion,
    FormulaCard,
    InlineCode,
    Line,
    LineChart,
    Link,
    Provenance,
    Report,
    Section,
    TableBlock,
    Text,
)
from dpxfin.validation.statistics import Estimate
from dpxfin.validation.studies.report_blocks import build_verdict_badge
from dpxfin.validation.studies.validate.results import UtilityCurve, ValidationResults
from dpxfin.validation.studies.validate.settings import MAX_TEST_ROW_COUNT, METHOD_TITLES

_RELEASE_PREFIXES = ("releases.", "replay.", "conduct", "ledger.")
_DETERMINISTIC_REFERENCE_PREFIXES = ("lockstep.", "server", "oracles.")
_MAX_BANK_CHARTS = 6
_REPORT_FORMULAS = ("VAL-12", "VAL-13", "VAL-14")


def build_report(results: ValidationResults, provenance: Provenance) -> Report:
    """Build the validation report.

    Args:
        results: The study's results.
        provenance: The command, settings and versions to record.

    Returns:
        The report. Checks that did not pass come first.
    """
    unpassed = [check for check in results.checks if check.verdict != "pass"]
    formula_ids = {*_REPORT_FORMULAS, *(formula for check in results.checks for formula in check.formulas)}
    card_note = "This is the card that dpxfin train gives this table by default. This report releases nothing."
    sections = [
        *([Section("Checks that did not pass", build_evidence(unpassed), "not-passed")] if unpassed else []),
        Section("Planted defects", build_defect_blocks(results.defects), "defects"),
        Section("Against the reference", _build_reference_blocks(results), "reference"),
        Section("Audits", build_audit_blocks(results.select_checks("audits.")), "audits"),
        Section("Releases, replay and ledgers", build_evidence(results.select_checks(*_RELEASE_PREFIXES)), "replay"),
        Section("Samplers", build_evidence(results.select_checks("samplers")), "samplers"),
        Section("Accountants", _build_accountant_blocks(results), "accountants"),
        Section("Privacy and utility", _build_curve_blocks(results.curve), "utility"),
        build_card_section(results.privacy_card).with_note(card_note),
        Section("Formulas", [FormulaCard(formula_id) for formula_id in sorted(formula_ids, key=_get_sort_key)]),
    ]
    banner = "Computed from raw rows. No privacy guarantee covers this report: keep it inside the bank."
    title = "Validation report" + " (quick)" * results.quick
    conclusion, findings = _build_verdict(results, unpassed), _build_findings(results)
    return Report(title, conclusion, findings, sections, provenance, banner * results.from_raw_rows)


def _get_sort_key(formula: str) -> tuple[str, int, str]:
    page, _, number = formula.partition("-")
    return page, len(number), number


def _build_verdict(results: ValidationResults, unpassed: Sequence[Check]) -> Conclusion:
    check_count, detected_count = len(results.checks), sum(trial.caught for trial in results.defects)
    if results.passed:
        return Conclusion(
            f"All {check_count} checks pass, and all {detected_count} planted defects are detected.", "pass"
        )
    failed_count = sum(check.verdict == "fail" for check in unpassed)
    return Conclusion(
        f"Not passed. Of {check_count} checks, {failed_count} failed and {len(unpassed) - failed_count} were "
        f"inconclusive; {detected_count} of {len(results.defects)} planted defects are detected.",
        "fail",
    )


def _build_findings(results: ValidationResults) -> list[Cell]:
    def summarize_checks(title: str, anchor: str, prefixes: Sequence[str], text: str) -> Cell:
        checks = results.select_checks(*prefixes)
        return _build_badge(sum(check.verdict == "pass" for check in checks), len(checks)), Link(title, anchor), text

    def get_max_error(precision: str) -> float:
        checks = (check for check in results.select_checks("lockstep.") if check.name.endswith(precision))
        return max((check.figures["largest"] for check in checks), default=math.nan)

    def format_bound(name: str) -> str:
        for metrics in (check.figures for check in results.select_checks(f"audits.{name}") if check.figures):
            return f"{metrics['epsilon_lower_bound']:.3f} (claim: {metrics['epsilon_claimed']:g})"
        return "n/a"

    points = [results.curve.get_point(title, 1.0) for title in METHOD_TITLES]
    utility = ", ".join(f"{point.method} {point.auc.value:.3f}" for point in points if point)
    false_alarm_percentage = math.ceil(1e4 * results.false_alarm_rate) / 100
    return [
        summarize_checks(
            "Reference:",
            "reference",
            ("equivalence.", *_DETERMINISTIC_REFERENCE_PREFIXES),
            f"on shared randomness, training ({results.device}) is within {get_max_error('float64'):.2g} in float64 "
            f"and {get_max_error('float32'):.2g} in float32. Independent runs and two libraries are compared too.",
        ),
        summarize_checks(
            "Audits:",
            "audits",
            ["audits."],
            f"attacks show an ε of at least {format_bound('gaussian')} for the Gaussian mechanism, "
            f"{format_bound('training_step')} for a training step, and "
            f"{format_bound('federation')} for a whole federation.",
        ),
        summarize_checks(
            "Releases, replay and ledgers:",
            "replay",
            _RELEASE_PREFIXES,
            "every noise call must be charged and independent, an adversarial unit must stay within its sensitivity, "
            "and no rollback may regain budget.",
        ),
        summarize_checks("Samplers:", "samplers", ["samplers"], "fit, tails and independence, with stated power."),
        summarize_checks("Accountants:", "accountants", ["accountants."], "compared with dp-accounting and Opacus."),
        (
            _build_badge(sum(trial.caught for trial in results.defects), len(results.defects)),
            Link("Planted defects:", "defects"),
            "each must fail a named check that passes without it.",
        ),
        (
            Link("Utility:", "utility"),
            f"mean AUC on {results.curve.data}, with ε = 1 for the private methods: {utility or 'none'}.",
        ),
        (
            Link("False alarms:", "VAL-13"),
            f"correct code fails, or is inconclusive, with probability at most {false_alarm_percentage:g}%. "
            "A pass supports validation: an audit can refute a privacy claim, never prove it.",
        ),
    ]


def _build_badge(passed_count: int, total: int) -> Badge:
    return Badge(f"{passed_count} of {total}", "pass" if passed_count == total else "fail")


def _build_links(checks: Sequence[Check]) -> tuple[Link, ...]:
    return tuple(
        Link(formula_id, formula_id)
        for formula_id in dict.fromkeys(formula for check in checks for formula in check.formulas)
    )


def build_evidence(checks: Sequence[Check]) -> list[Block]:
    """Build a table of `checks`, followed by each distinct method."""
    methods = list(dict.fromkeys(check.method for check in checks))
    rows: list[list[Cell]] = [
        [
            build_verdict_badge(check.verdict),
            check.title,
            (
                check.finding,
                InlineCode(check.name),
                f"[Method {methods.index(check.method) + 1}]",
                *_build_links([check]),
            ),
        ]
        for check in checks
    ]
    notes = [Text(f"Method {number}. {method}") for number, method in enumerate(methods, start=1)]
    return [TableBlock(["Verdict", "Check", "Finding"], rows), *notes]


def build_defect_blocks(trials: Sequence[DefectTrial]) -> list[Block]:
    """Build the table of `trials`. It links to the formula VAL-12, which the page must include."""
    rows = [
        (
            Badge.from_outcome(trial.caught, "detected", "missed"),
            trial.title,
            (InlineCode(trial.check), f"({trial.honest} → {trial.planted})", trial.finding),
        )
        for trial in trials
    ]
    text = "Each defect is patched into the shipped code from outside, and its check is repeated on the same seed."
    columns = ["Result", "Defect", "Its check, the verdict without and with it, and its finding"]
    return [Text((text, Link("VAL-12", "VAL-12"))), TableBlock(columns, rows)]


def _build_reference_blocks(results: ValidationResults) -> list[Block]:
    checks = [check for check in results.select_checks("equivalence.") if check.figures]
    rows: list[tuple[Cell, ...]] = [
        (
            build_verdict_badge(check.verdict),
            *check.name.split(".")[1:],
            *(_get_difference(check, name) for name in METRICS),
            p_value if (p_value := max(check.figures[f"{name}_p"] for name in METRICS)) >= 1e-4 else "<0.0001",
        )
        for check in checks
    ]
    titles = [f"{metric.title}, margin ±{metric.margin:g}" for metric in METRICS.values()]
    text = (
        f"Independent runs. {checks[0].method if checks else ''} The margins are fixed. The probability of any "
        f"false pass is at most {ALPHA:.0%}. An interval that merely contains zero is inconclusive, and does not pass."
    )
    return [
        *build_evidence(results.select_checks(*_DETERMINISTIC_REFERENCE_PREFIXES)),
        Text((text, *_build_links(checks))),
        TableBlock(
            ["Verdict", "Model", "Method", "Noise on", "Optimizer", *titles, "p"],
            rows,
            "Training minus the reference, with 95% intervals. p is the larger one, corrected within its family.",
            formats={titles[0]: ".4f", titles[1]: ".3f", "p": ".4f"},
        ),
    ]


def _get_difference(check: Check, name: str) -> Estimate:
    return Estimate(check.figures[name], check.figures[f"{name}_low"], check.figures[f"{name}_high"], method="BCa")


def build_audit_blocks(checks: Sequence[Check]) -> list[Block]:
    """Build a table of the claimed ε and the lower bound of each of `checks`, followed by their evidence."""
    keys = ("epsilon_claimed", "epsilon_lower_bound", "delta")
    rows = [(check.title, *(check.figures.get(key) for key in keys)) for check in checks]
    caption = "A lower bound above its claim refutes the claim. One far below it is inconclusive."
    return [TableBlock(["Audit", "Claimed ε", "Lower bound on ε", "δ"], rows, caption), *build_evidence(checks)]


def _build_accountant_blocks(results: ValidationResults) -> list[Block]:
    columns = ["Plan", "Reported", "dp-accounting PLD", "Opacus PRV", "dpxfin RDP", "dp-accounting RDP", "Opacus RDP"]
    rows = [
        (
            f"{row.plan}, δ = {row.delta:g}",
            row.ours,
            row.dp_accounting_pld,
            row.opacus_prv,
            row.our_rdp,
            row.dp_accounting_rdp,
            row.opacus_rdp,
        )
        for row in results.accountants
    ]
    caption = "ε by each accountant. A dash means that the accountant does not cover the plan."
    return [TableBlock(columns, rows, caption), *build_evidence(results.select_checks("accountants."))]


def _build_curve_blocks(curve: UtilityCurve) -> list[Block]:
    sampled = f", a uniform sample of its {curve.rows:,} that bounds the time and overstates the cost of privacy"
    text = (
        f"Data: {curve.data}. {curve.rows_used:,} rows with {curve.positives_used:,} positives were used"
        f"{sampled * (curve.rows_used < curve.rows)}. Each of {curve.runs} runs draws its own split and noise, and "
        f"trains the default MLP for {curve.rounds} rounds. Past {MAX_TEST_ROW_COUNT:,} held-out rows of a class, a "
        "weighted sample is scored. Bands are 95% intervals for the mean over runs on this one table. DP-FedAvg and "
        f"DPxFin have the same ε at δ = {curve.delta:g}; the other three add no noise and have no guarantee. Under "
        "Local only, each bank scores its own rows with its local model. The verdict does not depend on the curve."
    )
    if not curve.points:
        return [Text(text), Text("No run held out both classes, so there is no curve. Use more rows.")]
    overall = [(point.method, point.epsilon, point.auc, point.auprc) for point in curve.points if point.bank is None]
    by_bank = [
        (bank, *(point.auc if (point := curve.get_point(title, 1.0, bank)) else None for title in METHOD_TITLES))
        for bank in curve.banks
    ]
    return [
        Text((text, Link("VAL-14", "VAL-14"))),
        ChartRow([_build_chart(curve, metric, None) for metric in ("auc", "auprc")]),
        TableBlock(["Method", "ε", "AUC", "AUPRC"], overall, "All banks together"),
        ChartRow([_build_chart(curve, "auc", bank) for bank in curve.banks[:_MAX_BANK_CHARTS]]),
        TableBlock(
            ["Bank", *METHOD_TITLES], by_bank, "AUC on each bank's held-out rows, with ε = 1 for the private methods"
        ),
    ]


def _build_chart(curve: UtilityCurve, metric: str, bank: str | None) -> LineChart:
    lines = []
    for title in METHOD_TITLES:
        estimates = [getattr(curve.get_point(title, epsilon, bank), metric) for epsilon in curve.epsilons]
        lines.append(Line.from_estimates(title, curve.epsilons, estimates, band=curve.runs > 1))
    return LineChart(f"{metric.upper()}, {bank or 'all banks'}", lines, x_label="ε", y_label=metric.upper(), log_x=True)

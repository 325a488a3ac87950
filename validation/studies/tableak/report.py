"""The report of the TabLeak study."""

from statistics import fmean

from dpxfin.validation import reporting
from dpxfin.validation.notices import NO_GUARANTEE, SEEDED
from dpxfin.validation.reporting import Cell, Section, TableBlock
from dpxfin.validation.studies.claims import build_claims_table
from dpxfin.validation.studies.tableak.results import DefenceResult, TabLeakResults
from dpxfin.validation.studies.tableak.settings import DEFAULT_DEFENCE, NO_NOISE, RELATIVE_TOLERANCE, TABLE_3


def build_report(results: TabLeakResults, provenance: reporting.Provenance) -> reporting.Report:
    """Build the study's report.

    Args:
        results: The claims and the measurements.
        provenance: The command, settings and versions to record.

    Returns:
        The claims, DPxFin's Table 3 with baselines, the accuracy by column and the attack's formulas.
    """
    accuracies = {result.guess.name: result.guess.accuracy.value for result in results.findings}
    baseline_accuracy = max(baseline.accuracy.value for baseline in results.baselines)
    conclusion = reporting.Conclusion(
        f"TabLeak reconstructs {accuracies[NO_NOISE]:.1%} of cells without noise, and "
        f"{accuracies[DEFAULT_DEFENCE]:.1%} at the default noise. A baseline that does not read the update "
        f"reconstructs {baseline_accuracy:.1%}."
    )
    leaking_defences = "; ".join(_format_label(result) for result in results.findings if result.lift.low > 0) or "none"
    findings: list[Cell] = [
        f"{results.data}; {len(results.seeds)} batches of {results.batch} rows, each attacked with {results.restarts} "
        f"restarts of {results.steps:,} steps.",
        f"Settings in which the 95% interval of the lift over the better baseline is above 0: {leaking_defences}.",
    ]
    if results.constant_columns:
        findings.append(
            f"These columns are constant, so every method reconstructs them: {', '.join(results.constant_columns)}."
        )
    findings += [
        f"Each ε is for this one update and a row known to be in its batch, at δ = {results.delta:g}. A whole default "
        f"run, with its sampling, has ε = {results.default_run_epsilon:.2f}.",
        "The failure of this attack does not rule out a stronger one. Only ε bounds every attack.",
    ]
    table_3_blocks = _build_table_3(results), _build_accuracy_chart(results), _build_confidence_table(results)
    sections = [
        Section("Claims", [build_claims_table(results.claims)]),
        Section("Table 3, with baselines", table_3_blocks),
        _build_column_section(results),
        Section("The attack", [reporting.FormulaCard(f"TAB-{number}") for number in range(1, 11)]),
    ]
    return reporting.Report("TabLeak on one update", conclusion, findings, sections, provenance, SEEDED)


def _build_table_3(results: TabLeakResults) -> TableBlock:
    rows: list[list[Cell]] = []
    for result in results.findings:
        name, accuracy, row_accuracy = result.guess.name, result.guess.accuracy, result.guess.whole_rows
        rows.append([name, _format_privacy(result), accuracy, result.lift, row_accuracy, TABLE_3.get(name)])
    for baseline in results.baselines:
        rows.append([baseline.name, "reads no update", baseline.accuracy, None, baseline.whole_rows, None])
    return TableBlock(
        ["Setting", "Privacy", "Cell accuracy", "Lift", "Row accuracy", "DPxFin's Table 3"],
        rows,
        "A number is correct within 0.319 standard deviations of its column, and a row if all of its cells are. Lift "
        "is over the better baseline, paired by batch. The published values are for the full HI-Small file and an "
        "unstated tier. The FedAvg form is two epochs of two steps, without noise; every other setting is one step.",
        formats={"Cell accuracy": ".1%", "Lift": "+.1%", "Row accuracy": ".1%"},
    )


def _build_accuracy_chart(results: TabLeakResults) -> reporting.BarChart:
    return reporting.BarChart(
        "Cell accuracy",
        [_format_label(result) for result in results.findings],
        [reporting.Bars.from_estimates("TabLeak", [result.guess.accuracy for result in results.findings])],
        value_label="Fraction of cells",
        horizontal=True,
        references=[reporting.ReferenceLine(baseline.name, baseline.accuracy.value) for baseline in results.baselines],
    )


def _build_confidence_table(results: TabLeakResults) -> TableBlock:
    varying_indices = [index for index, name in enumerate(results.columns) if name not in results.constant_columns]
    rows: list[list[Cell]] = []
    for result in results.findings:
        accuracy = fmean(result.guess.columns[index] for index in varying_indices)
        rows.append([_format_label(result), result.noise_multiplier, accuracy, result.surest, result.label_error])
    formats = {"All cells": ".1%", "Lowest-entropy quarter": ".1%", "Error in the count of positives": ".1f"}
    caption = (
        "Accuracy on the non-constant columns. An attacker can rank cells by entropy and estimate the number of "
        "positives without the true rows. The reconstruction itself is given the true labels."
    )
    return TableBlock(["Setting", "Noise multiplier", *formats], rows, caption, formats=formats)


def _build_column_section(results: TabLeakResults) -> Section:
    baseline_names = [baseline.name for baseline in results.baselines]
    defence_labels = [_format_label(result) for result in results.findings]
    accuracies = [*results.baselines, *(result.guess for result in results.findings)]
    lift_rows: list[list[Cell]] = []
    tolerance_rows: list[list[Cell]] = []
    for index, name in enumerate(results.columns):
        lifts = [result.column_lifts[index] for result in results.findings]
        lift_rows.append([name, *(baseline.columns[index] for baseline in results.baselines), *lifts])
        if name in results.numeric_columns and name not in results.constant_columns:
            tolerance_rows.append([name, *(accuracy.close[index] for accuracy in accuracies)])

    header = ["Column", *baseline_names, *defence_labels]
    formats = dict.fromkeys(header[1:], ".0%")
    caption = "The accuracy of each baseline, then the attack's lift over the better one."
    tables = [TableBlock(header, lift_rows, caption, formats=formats | dict.fromkeys(defence_labels, "+.0%"))]
    if tolerance_rows:
        caption = (
            f"Numbers within {RELATIVE_TOLERANCE:.0%} of their true value. In a heavy-tailed column, the tolerance "
            "of 0.319 standard deviations is very wide."
        )
        tables.append(TableBlock(header, tolerance_rows, caption, formats=formats))
    return Section("By column", tables)


def _format_privacy(result: DefenceResult) -> str:
    return NO_GUARANTEE if result.epsilon is None else f"ε = {result.epsilon:.3g}"


def _format_label(result: DefenceResult) -> str:
    return f"{result.guess.name} ({_format_privacy(result)})"

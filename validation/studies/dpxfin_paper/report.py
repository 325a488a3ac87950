"""The report of the DPxFin study."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.validation import reporting
from dpxfin.validation.notices import NO_GUARANTEE
from dpxfin.validation.reporting import BarChart, Bars, Cell, ChartRow, Line, LineChart, Section, TableBlock, Text
from dpxfin.validation.statistics import Estimate, share_interval
from dpxfin.validation.studies.claims import ClaimVerdict, build_claims_table
from dpxfin.validation.studies.dpxfin_paper.preprocessing import FEATURES
from dpxfin.validation.studies.dpxfin_paper.results import DpxfinMeasurements, DpxfinResults, GridCell
from dpxfin.validation.studies.dpxfin_paper.settings import (
    ALERT_BUDGET,
    CORRECTED_EPSILON,
    IID_SETTINGS,
    LOCAL_TEST_FRACTION,
    METHOD_LABELS,
    NON_IID_SETTINGS,
    SETTINGS,
    TABLE_4,
    PaperSetting,
)
from dpxfin.validation.studies.report_blocks import build_verdict_badge

_PRINTED_METRICS = {"accuracy": "Accuracy", "f1": "F1", "precision": "Precision", "recall": "Recall"}
_CORRECTED_METRICS = {"auc": "AUC", "auprc": "AUPRC", "recall": f"Recall at {ALERT_BUDGET:.0%} alerts"}
_MAX_PLAUSIBLE_PREVALENCE = 0.01  # several times that of any full AMLworld file


def build_report(results: DpxfinResults, provenance: reporting.Provenance) -> reporting.Report:
    """Build the study's report.

    Args:
        results: The claims and the measurements.
        provenance: The command, settings and versions to record.

    Returns:
        The claims, the paper's Table 4 and Figures 2 to 4, the corrected protocol and the formulas.
    """
    measurements, verdict_counts = results.study, Counter(claim.verdict for claim in results.claims)
    counts_text = ", ".join(f"{verdict_counts[verdict]} {verdict}" for verdict in get_args(ClaimVerdict.__value__))
    conclusion = f"The paper's {len(results.claims)} claims, on these rows: {counts_text}."
    if len(measurements.seeds) == 1:
        conclusion += " One seed gives no interval: use --seeds 3 or more."
    findings: list[Cell] = [
        (build_verdict_badge(claim.verdict), f"{claim.statement}. {claim.evidence}") for claim in results.claims
    ]
    decision_rule = Text(
        "A claim is inconclusive unless the 95% intervals over seeds lie on one side of its threshold. Verdicts apply "
        "to these rows, and to this study's values for the hyperparameters that the paper does not state. The claim "
        "about TabLeak is tested by dpxfin reproduce tableak. Neither the paper nor this study measures the claim "
        "about malicious banks."
    )
    sections = [
        Section("Claims", [decision_rule, build_claims_table(results.claims)]),
        _build_protocol_section(measurements),
        _build_table_4_section(measurements),
        _build_figures_section(measurements),
        _build_corrected_section(measurements),
        Section("Formulas", [reporting.FormulaCard(f"REP-{number}") for number in range(4, 10)]),
    ]
    title, banner = "The DPxFin paper, reproduced", _format_banner(measurements)
    return reporting.Report(title, reporting.Conclusion(conclusion), findings, sections, provenance, banner)


def _format_banner(measurements: DpxfinMeasurements) -> str:
    data = measurements.data
    banner = f"Computed from {data.name}."
    if data.simulated:
        banner = f"Simulated data ({data.name}), not the paper's."
    elif data.negative_weight != 1:
        banner = f"A sample ({data.name}), not the paper's full table."
    if measurements.quick:
        banner += f" A quick run on {data.rows:,} rows, too short to evaluate the paper."
    return f"{banner} Seeded and computed from raw rows: this report has no privacy guarantee."


def _build_protocol_section(measurements: DpxfinMeasurements) -> Section:
    data, hyperparameters = measurements.data, measurements.choices
    prevalence = f"{data.prevalence:.3%}"
    if data.negative_weight != 1:
        prevalence += f", with a weight of {data.negative_weight:,.1f} on each negative"
    elif data.prevalence > _MAX_PLAUSIBLE_PREVALENCE:
        prevalence += ", as in the file. If its negatives were subsampled, pass --negative-weight."
    facts = {
        "Rows": f"{data.rows:,}, of which {data.positives:,} are laundering",
        "Real prevalence": prevalence,
        "SMOTE": f"adds {data.synthetic_rows:,} rows"
        if data.synthetic_rows
        else "adds no rows: the table already has a positive for every two negatives",
        "Features": ", ".join(FEATURES),
        "Not stated by the paper": "Standardized features; hidden layers of "
        f"{' and '.join(map(str, hyperparameters.hidden))} units; Adam with learning rate "
        f"{hyperparameters.learning_rate:.2g}; batch size {hyperparameters.batch_size:,}; clip norm "
        f"{hyperparameters.clip_norm:g}; {hyperparameters.rounds} rounds of one local epoch; "
        f"{LOCAL_TEST_FRACTION:.0%} of each bank's rows as local test rows",
        "Seeds": f"{len(measurements.seeds)}. Each resamples SMOTE, the split, the partition and the noise, on the "
        "same table.",
    }
    return Section("The protocol as printed", [reporting.Facts(facts)])


def _build_table_4_section(measurements: DpxfinMeasurements) -> Section:
    data = measurements.data
    smote_note = "SMOTE adds no rows here. On a full table, each real positive would also affect many synthetic rows."
    if data.synthetic_rows:
        smote_note = (
            f"The average real positive is a parent of {2 * data.synthetic_rows / data.positives:,.0f} synthetic "
            "rows across the banks and the held-out set, so the ε of a row of the oversampled table does not apply "
            "to a real row. Held-out positives are also interpolated from training positives."
        )
    privacy_note = Text(
        f"The ε column is for the DP-SGD steps alone: one training row, the maximum over banks, δ = "
        f"{measurements.delta:g}. DPxFin is charged at 0.2σ after its first round, because the server may request "
        "that noise from any bank. The true ε of a real row is unbounded in every cell: the scaler is fitted on "
        f"private rows, banks report exact accuracies and counts, and the best round is chosen from them. {smote_note}"
    )
    rows: list[list[Cell]] = [
        [
            *_format_row_header(cell),
            cell.dpsgd_epsilon or NO_GUARANTEE,
            *(_summarize_seeds(cell.collect_printed_metric(name)) for name in _PRINTED_METRICS),
            reporting.InlineCode(" ".join(f"{value:.2f}".removeprefix("0") for value in astuple(cell.in_paper))),
            _summarize_seeds(cell.collect_minority_f1(data.prevalence)),
        ]
        for cell in measurements.cells
    ]
    columns = ["Setting", "Method", "ε of DP-SGD alone", *_PRINTED_METRICS.values(), "Published", "Laundering F1"]
    caption = (
        f"The best round's model on held-out rows, with {NO_GUARANTEE}. The four metrics are averaged over both "
        "classes, and the published values are in the same order. The last column is the laundering class's F1 at "
        f"the real prevalence of {data.prevalence:.2%}."
    )
    formats = dict.fromkeys(columns, ".3f") | {"ε of DP-SGD alone": ".3g"}
    return Section("Table 4", [TableBlock(columns, rows, caption, formats=formats), privacy_note])


def _build_figures_section(measurements: DpxfinMeasurements) -> Section:
    note = Text(
        "The paper gives no values for its Figures 2 to 4, so the accuracy in its Table 4 is shown for comparison. "
        f"Bands are 95% intervals over seeds. Every curve has {NO_GUARANTEE}; ε is for DP-SGD alone."
    )
    groups = IID_SETTINGS, NON_IID_SETTINGS
    return Section(
        "Figures 2 to 4",
        [
            note,
            ChartRow([_build_figure_2(measurements.get_cell(setting, "fedavg")) for setting in NON_IID_SETTINGS]),
            *(_build_figure_3(measurements, settings) for settings in groups),
            *(ChartRow([_build_figure_4(measurements, setting) for setting in settings]) for settings in groups),
        ],
    )


def _build_figure_2(cell: GridCell) -> BarChart:
    """Plot each bank's class counts."""
    negative_counts, positive_counts = np.transpose(cell.printed[0].class_counts)
    return BarChart(
        f"Figure 2: {cell.setting}",
        [str(bank_index + 1) for bank_index in range(cell.setting.banks)],
        [Bars("Legitimate", negative_counts), Bars("Laundering", positive_counts)],
        value_label="Training rows, first seed",
        stacked=True,
    )


def _build_figure_3(measurements: DpxfinMeasurements, settings: Sequence[PaperSetting]) -> ChartRow:
    """Plot the measured and the published accuracy against the number of banks, on one scale."""
    bank_counts = [setting.banks for setting in settings]
    measured_lines, published_lines = [], []
    for method, label in METHOD_LABELS.items():
        cells = [measurements.get_cell(setting, method) for setting in settings]
        measured_lines.append(_build_line(cells, bank_counts, [cell.collect_best_local_accuracy() for cell in cells]))
        published_lines.append(Line(label, bank_counts, [cell.in_paper.accuracy for cell in cells]))
    accuracies = np.array([line.y for line in measured_lines + published_lines])
    build_chart = partial(LineChart, x_label="Banks", y_range=(accuracies.min() - 0.02, accuracies.max() + 0.02))
    distribution = settings[0].distribution
    return ChartRow(
        [
            build_chart(f"Figure 3: {distribution}", measured_lines, y_label="Best accuracy across banks"),
            build_chart(f"The paper's Table 4: {distribution}", published_lines, y_label="Held-out accuracy"),
        ]
    )


def _build_figure_4(measurements: DpxfinMeasurements, setting: PaperSetting) -> LineChart:
    """Plot the local test accuracy against the round."""
    cells = [measurements.get_cell(setting, method) for method in METHOD_LABELS]
    rounds = range(1, measurements.choices.rounds + 1)
    return LineChart(
        f"Figure 4: {setting}",
        [_build_line([cell], rounds, np.transpose([run.curve for run in cell.printed])) for cell in cells],
        x_label="Round",
        y_label="Accuracy across banks",
        references=[reporting.ReferenceLine("DPxFin in the paper", TABLE_4[setting, "dpxfin"].accuracy)],
    )


def _build_corrected_section(measurements: DpxfinMeasurements) -> Section:
    description = (
        "Rows are split first and never oversampled. Training is that of dpxfin train over "
        f"{measurements.corrected_rounds} rounds, and the last round's model is scored. Both private methods get "
        f"ε = {CORRECTED_EPSILON:g} at δ = {measurements.delta:g}, which covers every response of a bank and would "
        "hold with secret randomness. DP-FedAvg trains at the noise of DPxFin's top tier."
    )
    if measurements.data.negative_weight != 1:
        description += " Training rows are unweighted; held-out negatives are weighted to the real prevalence."
    rows: list[list[Cell]] = [
        [
            *_format_row_header(cell),
            cell.corrected[0].epsilon or NO_GUARANTEE,
            *(_summarize_seeds(cell.collect_corrected_metric(name)) for name in _CORRECTED_METRICS),
        ]
        for cell in measurements.cells
    ]
    columns = ["Setting", "Method", "True ε", *_CORRECTED_METRICS.values()]
    metrics_table = TableBlock(columns, rows, formats=dict.fromkeys(columns, ".3f"))
    return Section("The corrected protocol", [Text(description), _build_gains_table(measurements), metrics_table])


def _build_gains_table(measurements: DpxfinMeasurements) -> TableBlock:
    collectors = {"Accuracy as printed (unequal ε)": partial(GridCell.collect_printed_metric, name="accuracy")}
    for name in ("auc", "recall"):
        collectors[f"{_CORRECTED_METRICS[name]}, equal ε"] = partial(GridCell.collect_corrected_metric, name=name)
    gains_by_metric = [measurements.compute_gains(collect_metric) for collect_metric in collectors.values()]
    rows: list[list[Cell]] = [
        [str(setting), *(_summarize_seeds(gains[index], signed=True) for gains in gains_by_metric)]
        for index, setting in enumerate(SETTINGS)
    ]
    caption = "DPxFin minus DP-FedAvg, paired by seed."
    return TableBlock(["Setting", *collectors], rows, caption, formats=dict.fromkeys(collectors, "+.4f"))


def _format_row_header(cell: GridCell) -> list[str]:
    return [f"{cell.setting.distribution}\u00a0{cell.setting.banks}", METHOD_LABELS[cell.method]]


def _summarize_seeds(values: ArrayLike, *, signed: bool = False) -> Estimate | float:
    """Return the mean with its interval, or the value alone if there is one seed."""
    estimate = share_interval(values, signed=signed)
    return estimate if np.size(values) > 1 else estimate.value


def _build_line(cells: Sequence[GridCell], x: ArrayLike, samples: ArrayLike) -> Line:
    """Plot `samples`, shape [point_count, seed_count], labelled with the method and the largest ε of `cells`."""
    epsilon = max(cell.dpsgd_epsilon or 0.0 for cell in cells)
    privacy = f"ε up to {epsilon:.3g}" if epsilon else "no noise"
    points = np.asarray(samples)
    estimates = [share_interval(point) for point in points]
    return Line.from_estimates(f"{METHOD_LABELS[cells[0].method]} ({privacy})", x, estimates, band=points.shape[1] > 1)

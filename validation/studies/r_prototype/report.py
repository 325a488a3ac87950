"""The report of the R prototype study."""

from collections.abc import Mapping, Sequence
from typing import get_args

from dpxfin.validation.notices import NO_GUARANTEE
from dpxfin.validation.reporting import (
    Badge,
    BarChart,
    Bars,
    Cell,
    ChartRow,
    Conclusion,
    FormulaCard,
    InlineCode,
    Line,
    LineChart,
    Provenance,
    ReferenceLine,
    Report,
    Section,
    TableBlock,
    Text,
)
from dpxfin.validation.studies.r_prototype.results import RPrototypeResults, TrialSummary
from dpxfin.validation.studies.r_prototype.settings import (
    ACCOUNTANT_TRIALS,
    AGGREGATION_TRIALS,
    ALERT_BUDGET,
    BUDGET,
    BUDGET_TRIALS,
    DELTA,
    FAULT_FACTOR,
    FEATURES,
    NOISELESS_TRIAL,
    PREVALENCE,
    ROUND_EPSILON,
    TEST_ACCOUNT_COUNT,
    Accountant,
    AggregationRule,
    Fault,
    Mechanism,
    TrialSettings,
)
from dpxfin.validation.studies.r_snippets import R_VERSION, TOLERANCE, SnippetComparison

_FAULT_DESCRIPTIONS: dict[Fault, str] = {
    "dropped": "one bank dropped",
    "faulty": "one bank faulty",
    "dropped and faulty": "one dropped and one faulty",
}


def build_report(results: RPrototypeResults, provenance: Provenance) -> Report:
    """Build the study's report.

    Args:
        results: The snippet comparisons and the measured trials.
        provenance: The command, settings and library versions of the run.

    Returns:
        The report, whose verdict fails if a snippet differs from R.
    """
    summaries = {summary.trial: summary for summary in results.trials}
    mismatches = [snippet.name for snippet in results.snippets if not snippet.matches]
    verdict = Conclusion(f"All three snippets match R {R_VERSION} to {TOLERANCE:g}.", "pass")
    if mismatches:
        verdict = Conclusion(f"The snippets differ from R {R_VERSION} in: {'; '.join(mismatches)}.", "fail")

    def format_auc(trial: TrialSettings) -> str:
        epsilon = summaries[trial].epsilon
        return f"{summaries[trial].auc:.3f} ({NO_GUARANTEE if epsilon is None else f'true ε {epsilon:.2f}'})"

    clean_auc, noised_auc = results.snippets[-1].ours
    ten_round_epsilons = ", ".join(f"{name} {epsilon:.2f}" for name, epsilon in results.composition[10].items())
    findings: list[Cell] = [
        f"The third snippet's AUC falls from {clean_auc:.3f} to {noised_auc:.3f}, with {NO_GUARANTEE}. It uses one "
        f"seed for its scores and its noise. Independent noise gives {results.auc_with_fresh_noise:.3f}.",
        f"Ten of the article's rounds at ε = {ROUND_EPSILON} cost, by accountant: {ten_round_epsilons}.",
        f"Without noise, {TrialSettings().rounds} rounds reach an AUC of {format_auc(NOISELESS_TRIAL)}.",
        *(
            f"{mechanism.title()} noise for a budget of {BUDGET:g} gives "
            + "; ".join(f"{format_auc(TrialSettings(mechanism, name))} by {name}" for name in get_args(Accountant))
            + "."
            for mechanism in get_args(Mechanism)
        ),
        *(
            f"With {description}, the mean gives {format_auc(TrialSettings(fault=fault))} and the median "
            f"{format_auc(TrialSettings(fault=fault, rule='median'))}."
            for fault, description in _FAULT_DESCRIPTIONS.items()
        ),
    ]
    sections = [
        _build_snippet_section(results.snippets),
        _build_budget_section(results, summaries),
        _build_aggregation_section(summaries),
        Section("Formulas", [FormulaCard(name) for name in ("RPR-1", "RPR-3", "RPR-8", "REP-1", "REP-2", "REP-3")]),
    ]
    banner = (
        "Simulated accounts. R's stream is public, so these runs have no privacy guarantee: each ε is that of "
        f"the same procedure with secret, exact noise, at δ = {DELTA:g}, for replacing one account."
    )
    return Report("The R prototype, reproduced", verdict, findings, sections, provenance, banner)


def _build_snippet_section(comparisons: Sequence[SnippetComparison]) -> Section:
    noised_label = f"{ROUND_EPSILON} if rows are clipped in L1"
    rows: list[list[Cell]] = [
        [
            InlineCode(snippet.name),
            InlineCode(" ".join(f"{value:.6f}" for value in snippet.ours)),
            noised_label if snippet.name.startswith(("1", "2: global")) else NO_GUARANTEE,
            snippet.largest_difference,
            Badge.from_outcome(snippet.matches, "matches", "differs"),
        ]
        for snippet in comparisons
    ]
    columns = ["Snippet and value", "Computed", "True ε", "Largest difference", f"R {R_VERSION}"]
    note = Text("The snippets run on R's random stream, reimplemented on NumPy's Mersenne Twister.")
    return Section("The three snippets", [note, TableBlock(columns, rows, formats={"Largest difference": ".1e"})])


def _build_budget_section(results: RPrototypeResults, summaries: Mapping[TrialSettings, TrialSummary]) -> Section:
    description = Text(
        f"Three banks hold {', '.join(map(str, results.bank_sizes))} simulated accounts, {PREVALENCE:.0%} "
        f"of them suspicious, with the article's features: {', '.join(FEATURES)}. Each round a bank sends "
        f"one noised gradient of a logistic model. Metrics are for {TEST_ACCOUNT_COUNT:,} test accounts, with "
        f"95% intervals over {results.seeds} seeds. Recall is for alerts on the top {ALERT_BUDGET:.0%}."
    )
    rounds = list(results.composition)
    epsilon_chart = LineChart(
        f"Total ε of Laplace noise at ε = {ROUND_EPSILON} per round",
        [Line(name, rounds, [results.composition[count][name] for count in rounds]) for name in results.composition[1]],
        x_label="Rounds",
        y_label="ε",
        log_x=True,
        log_y=True,
    )
    curves = []
    for mechanism in get_args(Mechanism):
        points = [summaries[trial] for trial in BUDGET_TRIALS if trial.mechanism == mechanism]
        epsilons = [point.epsilon or 0.0 for point in points]
        curves.append(Line.from_estimates(mechanism.title(), epsilons, [point.auc for point in points]))
    utility_chart = LineChart(
        f"Privacy and utility over {TrialSettings().rounds} rounds",
        curves,
        x_label="True ε",
        y_label="AUC",
        log_x=True,
        references=[ReferenceLine(f"No noise ({NO_GUARANTEE})", summaries[NOISELESS_TRIAL].auc.value)],
    )
    rows = [
        [
            trial.rounds,
            trial.mechanism.title(),
            trial.accountant,
            summaries[trial].noise_multiplier,
            *_build_metric_cells(summaries[trial]),
        ]
        for trial in ACCOUNTANT_TRIALS
    ]
    rows.append([NOISELESS_TRIAL.rounds, "None", None, 0, *_build_metric_cells(summaries[NOISELESS_TRIAL])])
    caption = f"Each accountant sets the noise for a budget of {BUDGET:g}. The excess over the true ε is unused."
    table = _build_metric_table(["Rounds", "Noise", "Accountant", "Multiplier"], rows, caption)
    return Section("Budgets and noise", [description, ChartRow([epsilon_chart, utility_chart]), table])


def _build_aggregation_section(summaries: Mapping[TrialSettings, TrialSummary]) -> Section:
    description = Text(
        f"The dropped bank, the largest, never responds. The faulty bank, the smallest, sends "
        f"{FAULT_FACTOR:g} times its noised gradient. The noise is Gaussian, set by RDP. Aggregation is "
        "post-processing, so ε does not change. With three banks the trimmed mean equals the median. With two, both "
        "equal the unweighted mean, which is not robust."
    )
    faults = get_args(Fault)
    chart = BarChart(
        f"AUC by aggregator, at a true ε of {summaries[TrialSettings()].epsilon:.2f}",
        faults,
        [
            Bars.from_estimates(rule, [summaries[TrialSettings(rule=rule, fault=fault)].auc for fault in faults])
            for rule in get_args(AggregationRule)
        ],
        value_label="AUC",
        references=[ReferenceLine("Chance", 0.5)],
    )
    table = _build_metric_table(
        ["Fault", "Aggregator"],
        [[trial.fault, trial.rule, *_build_metric_cells(summaries[trial])] for trial in AGGREGATION_TRIALS],
    )
    return Section("Dropped and faulty banks", [description, chart, table])


def _build_metric_cells(summary: TrialSummary) -> list[Cell]:
    return [NO_GUARANTEE if summary.epsilon is None else summary.epsilon, summary.auc, summary.ks, summary.recall]


def _build_metric_table(key_columns: Sequence[str], rows: Sequence[Sequence[Cell]], caption: str = "") -> TableBlock:
    formats = {"Multiplier": ".1f", "True ε": ".2f", "AUC": ".3f", "KS": ".3f", "Recall": ".3f"}
    return TableBlock([*key_columns, "True ε", "AUC", "KS", "Recall"], rows, caption, formats=formats)

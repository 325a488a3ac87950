"""The report of the DP-FedSHAP study. Every metric is labelled with its true ε, or with "no guarantee"."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dpxfin import reference
from dpxfin.spec import load_formulas
from dpxfin.validation.attacks.membership import FALSE_POSITIVE_RATES
from dpxfin.validation.notices import NO_GUARANTEE
from dpxfin.validation.reporting import (
    Badge,
    BarChart,
    Bars,
    Block,
    Cell,
    ChartRow,
    Conclusion,
    Facts,
    FormulaCard,
    Line,
    LineChart,
    Link,
    Provenance,
    ReferenceLine,
    Report,
    Section,
    TableBlock,
    Text,
    Tone,
)
from dpxfin.validation.statistics import mean_interval
from dpxfin.validation.studies.claims import build_claims_table
from dpxfin.validation.studies.fedshap.comparison import ArchitectureComparison, ArchitectureResult
from dpxfin.validation.studies.fedshap.results import FedShapResults
from dpxfin.validation.studies.fedshap.sample import MIN_NATURAL_ROWS_PER_CLASS
from dpxfin.validation.studies.fedshap.settings import (
    CENTRAL,
    DELTA,
    EPSILON,
    FEATURE_COUNT,
    FEDERATED,
    FEDSHAP,
    FULL_SIZES,
    NATURAL,
    PAPER_FOLD_AUPRCS,
    PAPER_METRICS,
    PRINTED,
    PRIVATE_MODELS,
    TOP_FEATURE_COUNT,
)
from dpxfin.validation.studies.report_blocks import build_verdict_badge

_KEY_CLAIMS = ("nominal-epsilon", "attack-at-chance", "free-protection", "no-accounting", "fidelity", "only-post-hoc")
_MAX_LISTED_NAMES = 40
_METRIC_COLUMNS = ["True ε", "AUPRC", "Top 10", "Spearman", "Attack accuracy"]
_TPR_COLUMNS = [f"TPR at {100 * rate:g}%" for rate in FALSE_POSITIVE_RATES]
_FORMATS = {
    **dict.fromkeys(("AUPRC", "Spearman", "Spearman by row", "AUC", "RMIA AUC", "Loss attack AUC", "Cosine"), ".3f"),
    **dict.fromkeys(("Attack accuracy", "Leakage", "Paper's attack", "Informed attack", *_TPR_COLUMNS), ".1%"),
    "Top 10": ".0%",
}


def build_report(results: FedShapResults, provenance: Provenance) -> Report:
    """Build the study's report.

    Args:
        results: The measurements, claims and checks.
        provenance: The command, settings and library versions of the run.

    Returns:
        The report, whose verdict fails if a check failed.
    """
    sections = [
        _build_architecture_section(results),
        _build_claims_section(results),
        _build_noise_section(results),
        _build_attack_section(results),
        _build_query_section(results),
        _build_variant_section(results),
        _build_checks_section(results),
        _build_preprocessing_section(results),
        Section("Formulas", [FormulaCard(name) for name in load_formulas() if name.startswith("SHP-")]),
    ]
    banner = (
        f"Internal: computed from raw rows of {results.data}. The runs are seeded, so they have no privacy guarantee: "
        "each ε is that of the same procedure with secret noise, on the banks' sampled tables."
    )
    verdict, findings = _build_verdict(results), _list_findings(results)
    return Report("DP-FedSHAP, reproduced", verdict, findings, sections, provenance, banner)


def _build_verdict(results: FedShapResults) -> Conclusion:
    if failed_titles := [f"“{check.title}”" for check in results.checks if check.verdict == "fail"]:
        return Conclusion(f"A check of the study failed: {'; '.join(failed_titles)}.", "fail")
    counts = Counter(claim.verdict for claim in results.claims)
    caveat = " This run is smaller than the paper's." if results.sizes.bank_trees < FULL_SIZES.bank_trees else ""
    return Conclusion(
        f"Of DP-FedSHAP's {len(results.claims)} claims, {counts['held']} hold on this table, "
        f"{counts['did not hold']} do not and {counts['inconclusive']} are inconclusive. Its nominal ε of {EPSILON} is "
        f"a true ε of {results.vector_epsilon:.2f} per vector.{caveat}"
    )


def _list_findings(results: FedShapResults) -> list[Cell]:
    counts = Counter(check.verdict for check in results.checks)
    tone: Tone = "fail" if counts["fail"] else "neutral" if counts["inconclusive"] else "pass"
    summary = "of the attributions, of the attack, and of dpxfin's bounds."
    if counts["inconclusive"]:
        summary += (
            f" In {counts['inconclusive']} the attacks are too weak to tell: dpxfin's model stays within its bound, "
            "but so does its noiseless control. The evidence for the guarantee is its proof and dpxfin validate."
        )
    key_claims = [claim for claim in results.claims if claim.name in _KEY_CLAIMS]
    return [
        *((build_verdict_badge(claim.verdict), f"{claim.statement}. {claim.evidence}") for claim in key_claims),
        (Badge(f"{counts['pass']} of {len(results.checks)} pass", tone), Link("Checks", "checks"), summary),
    ]


def _build_architecture_section(results: FedShapResults) -> Section:
    comparison, feature_count = results.comparisons[PRINTED], len(results.selection.names)
    paper_epsilon = reference.compute_attribution_epsilon(nominal_epsilon=EPSILON, features=FEATURE_COUNT)
    rows: list[list[Cell]] = []
    for name in comparison.architectures:
        nominal_epsilon = None if name in (CENTRAL, FEDERATED) else EPSILON
        leakage = _build_leakage_cell(comparison.paper_attacks[name].accuracy.value)
        rows.append([name, nominal_epsilon, *_build_metric_cells(comparison, name), leakage])
        if (paper := PAPER_METRICS.get(name)) is not None:
            label = f"{paper_epsilon:.2f} per vector" if name == FEDSHAP else NO_GUARANTEE
            metrics = [paper.auprc, paper.overlap, paper.spearman, paper.attack_accuracy]
            rows.append([Badge("paper"), nominal_epsilon, label, *metrics, _build_leakage_cell(paper.attack_accuracy)])
    note = Text(
        "The rows marked as the paper's show its results on IEEE-CIS. Confidence intervals are 95%. The attacker "
        f"receives {comparison.attacked:,} vectors, half of them from members, and is tested on "
        f"{comparison.paper_attacks[FEDSHAP].tested:,}. Every vector depends on every training row, so DP-FedSHAP's "
        f"vectors compose to at most ε = {comparison.attacked * results.vector_epsilon:,.0f} for one training row. "
        f"dpxfin's ε is for one training row, at δ = {DELTA:g}, and covers all scores and explanations. With "
        f"{feature_count} features, two independent rankings have an expected top-{TOP_FEATURE_COUNT} overlap of "
        f"{min(1, TOP_FEATURE_COUNT / feature_count):.0%}."
    )
    top_indices = reference.select_top_indices(np.array(comparison.importance[CENTRAL]), TOP_FEATURE_COUNT)
    bars = []
    for name, importance in comparison.importance.items():
        fractions = np.array(importance)[top_indices] / (sum(importance) or 1.0)
        bars.append(Bars(f"{name} ({_format_epsilon(name, comparison.architectures[name])})", fractions))
    chart = BarChart(
        "Importance of the baseline's top features under each architecture",
        [results.selection.names[index] for index in top_indices],
        bars,
        value_label="Fraction of importance",
    )
    table = TableBlock(["Architecture", "Nominal ε", *_METRIC_COLUMNS, "Leakage"], rows, formats=_FORMATS)
    return Section("Comparison with the paper", [note, table, chart], "architectures")


def _build_claims_section(results: FedShapResults) -> Section:
    note = Text(
        "The claims are paraphrased. Each verdict is for this table and seed. "
        "On a table other than IEEE-CIS, it tests whether the claim generalises. "
        "An attack can refute a privacy claim but cannot prove one."
    )
    return Section("The paper's claims", [note, build_claims_table(results.claims)], "claims")


def _build_noise_section(results: FedShapResults) -> Section:
    draws, true_epsilon = results.draws, results.vector_epsilon
    rows: list[list[Cell]] = []
    for name, release in draws.releases.items():
        label = f"{release.epsilon:.2f} per {'vector' if release.row_spearman else 'explained row'}"
        rows.append([name, label, release.overlap, release.spearman, release.row_spearman])
    note = Text(
        f"Values are means over {results.sizes.draws} draws, relative to the federated model's exact attributions. The "
        "Gaussian mean releases one ranking for the attacked test rows. It protects those rows, not the training rows."
    )
    facts: dict[str, Cell] = {
        f"Attack accuracy on DP-FedSHAP (true ε {true_epsilon:.2f} per vector)": f"{draws.attack_accuracy:.1%}",
        f"With one noise matrix for members and non-members ({NO_GUARANTEE})": f"{draws.shared_noise_accuracy:.1%}",
        f"AUPRC with leaf noise ({NO_GUARANTEE})": f"{draws.leaf_noise_auprc}",
    }
    table = TableBlock(["Release", "True ε", "Top 10", "Spearman", "Spearman by row"], rows, formats=_FORMATS)
    return Section("Repeated noise draws", [note, table, Facts(facts)], "draws")


def _build_attack_section(results: FedShapResults) -> Section:
    comparison = results.comparisons[PRINTED]
    architectures = comparison.architectures
    rows: list[list[Cell]] = []
    for name, result in architectures.items():
        label = f"{result.epsilon:.2f} per vector" if name == FEDSHAP else _format_epsilon(name, result)
        powers = {"The paper's": comparison.paper_attacks[name].power, **result.attacks}
        rows += [[name, label, attack, power.auc, *power.tpr.values()] for attack, power in powers.items()]
        if result.ceilings:
            rows.append([name, label, Badge("bound"), None, *(bound.allowed for bound in result.ceilings)])
    note = Text(
        "Attributions sum to the margin, so attacks on a model's confidence apply to them. LiRA and RMIA train "
        f"{results.sizes.reference_models} reference models. TPR is the fraction of members identified at the stated "
        "false-positive rate. DP-FedSHAP is attacked through one noised vector per row; its scores are the federated "
        "model's."
    )
    labels = [
        f"{name} ({'none' if result.epsilon is None else f'ε {result.epsilon:.3g}'})"
        for name, result in architectures.items()
    ]
    max_tpr = max(architectures[name].ceilings[-1].allowed for name in PRIVATE_MODELS)
    chart = BarChart(
        "True-positive rate at a false-positive rate of 10%",
        labels,
        [
            Bars.from_estimates(attack, [result.attacks[attack].tpr[0.1] for result in architectures.values()])
            for attack in ("Loss", "LiRA", "RMIA")
        ],
        value_label="True-positive rate",
        references=[ReferenceLine("Chance", 0.1), ReferenceLine(f"Bound at ε = {EPSILON}", max_tpr)],
        caption=f'The true ε is in parentheses, where "none" means {NO_GUARANTEE}.',
    )
    table = TableBlock(["Architecture", "True ε", "Attack", "AUC", *_TPR_COLUMNS], rows, formats=_FORMATS)
    return Section("Stronger attacks", [note, chart, table], "attacks")


def _build_query_section(results: FedShapResults) -> Section:
    note = Text(
        "The attacker requests each explanation repeatedly, averages the responses, and retrains on the means. The "
        "informed attacker also knows each row's label and uses the sum of its vector. With the paper's fixed seed, "
        "one response suffices, because the noise can be subtracted."
    )
    rows: list[list[Cell]] = [
        [
            f"{result.queries:,}" if result.queries else "1, seed known",
            NO_GUARANTEE if result.epsilon is None else f"{result.epsilon:,.1f}",
            *(result.cosine, result.paper_attack, result.informed_attack, result.rmia.auc),
        ]
        for result in results.repeats
    ]
    averaged_results = [result for result in results.repeats if result.queries]
    epsilons = [result.epsilon or 0.0 for result in averaged_results]
    x_label = "True ε of a row's responses"
    cosine_line = Line("", epsilons, [result.cosine for result in averaged_results])
    rmia_line = Line.from_estimates("", epsilons, [result.rmia.auc for result in averaged_results])
    charts = [
        LineChart("Similarity to the exact vector", [cosine_line], x_label=x_label, y_label="Cosine", log_x=True),
        LineChart("RMIA on the mean response", [rmia_line], x_label=x_label, y_label="AUC", log_x=True),
    ]
    columns = ["Queries", "True ε", "Cosine", "Paper's attack", "Informed attack", "RMIA AUC"]
    return Section("Repeated queries", [note, ChartRow(charts), TableBlock(columns, rows, formats=_FORMATS)], "repeats")


def _build_variant_section(results: FedShapResults) -> Section:
    blocks: list[Block] = []
    for title, comparison in results.comparisons.items():
        if title == PRINTED:
            continue
        banks = zip(comparison.bank_rows, comparison.bank_prevalence, strict=True)
        bank_summary = ", ".join(f"{count:,} rows ({prevalence:.1%} positive)" for count, prevalence in banks)
        note = f"{title}. The banks have {bank_summary}. Random scores have an AUPRC of {comparison.prevalence:.3f}."
        rows = [
            [name, *_build_metric_cells(comparison, name), result.attacks["Loss"].auc]
            for name, result in comparison.architectures.items()
        ]
        blocks += [
            Text(note),
            TableBlock(["Architecture", *_METRIC_COLUMNS, "Loss attack AUC"], rows, formats=_FORMATS),
        ]
    if NATURAL not in results.comparisons:
        reason = f"a uniform sample has fewer than {MIN_NATURAL_ROWS_PER_CLASS} rows of one class"
        blocks.append(Text(f"{NATURAL} is omitted: {reason}."))
    return Section("Non-IID banks and real prevalence", blocks, "variants")


def _build_checks_section(results: FedShapResults) -> Section:
    note = Text(
        "A failed check sets the exit status to 1. A noiseless control is the same model and plan without training "
        "noise. With random labels, each attacked row's label and membership are independent Bernoulli samples, so "
        "only memorization can distinguish members. A bound is exceeded when an attack's lower confidence limit is "
        "above it."
    )
    rows: list[list[Cell]] = [
        [
            build_verdict_badge(check.verdict),
            check.title,
            (check.finding, *(Link(name, name) for name in check.formulas if name.startswith("SHP-"))),
        ]
        for check in results.checks
    ]
    return Section("Checks", [note, TableBlock(["Verdict", "Check", "Finding"], rows)], "checks")


def _build_preprocessing_section(results: FedShapResults) -> Section:
    selection, calibration = results.selection, results.calibration
    parameters = ", ".join(f"{name} {value:.3g}" for name, value in calibration.parameters.items())
    facts = {
        "Rows": f"{results.rows:,}, {results.positives / results.rows:.2%} positive; {results.sampled:,} sampled",
        "Dropped as over 70% missing": _format_names(selection.missing),
        "Dropped as constant": _format_names(selection.constant),
        "Dropped for Spearman over 0.9": _format_names(selection.collinear),
        "Dropped for low gain": _format_names(selection.low_gain),
        "Selected, by descending gain": _format_names(selection.names),
        f"Best of {results.sizes.trials} trials": parameters,
        "AUC of the best trial": f"{calibration.train_auc:.3f} in training and {calibration.test_auc:.3f} in testing "
        f"({NO_GUARANTEE}), for targets of 0.95 and 0.75",
        "Trees per bank": f"{results.sizes.bank_trees}, with a maximum depth of 20",
    }
    rows: list[list[Cell]] = [
        [name, NO_GUARANTEE, mean_interval(auprcs), PAPER_FOLD_AUPRCS[name]] for name, auprcs in results.folds.items()
    ]
    caption = "Five-fold cross-validation on the training rows."
    table = TableBlock(["Model", "True ε", "AUPRC", "Paper"], rows, caption, formats=_FORMATS)
    return Section("Preprocessing and calibration", [Facts(facts), table])


def _build_metric_cells(comparison: ArchitectureComparison, name: str) -> list[Cell]:
    """Return the cells under `_METRIC_COLUMNS` for the architecture `name`."""
    result, fidelity = comparison.architectures[name], comparison.fidelity[name]
    accuracy = comparison.paper_attacks[name].accuracy
    return [_format_epsilon(name, result), result.auprc, fidelity.overlap, fidelity.spearman, accuracy]


def _build_leakage_cell(accuracy: float) -> Cell:
    """Label an accuracy below 0.5 as such, since the paper's formula would report it as leakage."""
    return reference.compute_leakage(accuracy) if accuracy >= 0.5 else "below chance"


def _format_epsilon(name: str, result: ArchitectureResult) -> str:
    if result.epsilon is None:
        return NO_GUARANTEE
    return f"{result.epsilon:.2f} per vector; scores: {NO_GUARANTEE}" if name == FEDSHAP else f"{result.epsilon:.2f}"


def _format_names(names: Sequence[str]) -> str:
    suffix = " and others" if len(names) > _MAX_LISTED_NAMES else ""
    return f"{len(names)}: {', '.join(names[:_MAX_LISTED_NAMES])}{suffix}" if names else "none"

"""The cross-bank study's report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from dpxfin.validation import reporting as page
from dpxfin.validation.studies.claims import build_claims_table
from dpxfin.validation.studies.cross_bank.claims import CrossBankClaims
from dpxfin.validation.studies.cross_bank.experiment import CrossBankResults
from dpxfin.validation.studies.cross_bank.outcomes import AUPRC, F1, CrossBankArm, OutcomeMetric, build_recall_metric
from dpxfin.validation.studies.cross_bank.report_payloads import build_controlled_section, build_privacy_section
from dpxfin.validation.studies.cross_bank.settings import COMPARED_METHODS

# By silo count: cross edges, frontier registrations and coverage.
_PUBLISHED_FRAGMENTATION = {4: ("64.9%", "374,791", "0.366"), 32: (None, None, "0.245")}


def build_report(
    results: CrossBankResults, claims: CrossBankClaims, provenance: page.Provenance, *, quick: bool
) -> page.Report:
    """Build the study's report.

    Args:
        results: The measurements.
        claims: The claims, evaluated on `results`.
        provenance: The command, versions and input hashes.
        quick: Whether to warn that the run is too small to support a conclusion.

    Returns:
        The report, ready to render.
    """
    tally = Counter(claim.verdict for claim in (*claims.by_f1, *claims.typologies, *claims.controlled))
    text = (
        f"Of {tally.total()} claims of the paper, {tally['held']} held here, {tally['did not hold']} did not, and "
        f"{tally['inconclusive']} are inconclusive with {results.plan.seeds} seed{'s' * (results.plan.seeds > 1)}."
    )
    pooled, accounting = results.trees[1], results.accounting
    headlines: list[page.Cell] = [
        f"Observable's median F1 gain over edge dropping is {claims.by_f1[0].evidence}",
        (f"The tuned federated model ({results.tuned.name}) has a test AUPRC of", results.tuned.estimate_mean(AUPRC)),
        (
            "Trees on the pooled data with ten history counts have",
            pooled.estimate_mean(AUPRC),
            page.Link("(tree baseline)", "trees"),
        ),
        f"The paper's worst-case ε of 195 and 468 come out as {accounting[0].ours:.1f} and {accounting[1].ours:.1f}. "
        f"Its 74.7 is a zCDP bound, for which exact composition gives {accounting[3].ours:.1f}.",
        *results.notes,
    ]
    sections = [
        _build_claims_section(claims),
        _build_fragmentation_section(results),
        _build_trees_section(results),
        _build_tail_section(results),
        _build_typology_section(results),
        _build_communication_section(results),
        build_controlled_section(results),
        build_privacy_section(results),
        _build_method_section(results),
    ]
    banner = "No privacy guarantee: every metric comes from raw payments, and the models' weights are not private."
    banner += " This is a quick run, too small to support a conclusion." * quick
    return page.Report("Cross-bank context", page.Conclusion(text), headlines, sections, provenance, banner)


def _build_claims_section(claims: CrossBankClaims) -> page.Section:
    text = (
        "A claim held if the whole 95% interval meets its rule, did not hold if none of it does, and is inconclusive "
        "otherwise. The rules are this project's, and are not corrected for their number. The paper's values are for "
        "all of HI-Small, with larger models and 100 rounds."
    )
    groups = {
        "Fragmentation, by test F1 as in the paper": claims.by_f1,
        "Fragmentation, by test AUPRC. The paper's values are differences and levels of F1.": claims.by_auprc,
        "Typologies and the controlled study": [*claims.typologies, *claims.controlled],
    }
    tables = [replace(build_claims_table(group), caption=caption) for caption, group in groups.items()]
    return page.Section("Claims", [page.Text(text), *tables])


def _build_fragmentation_section(results: CrossBankResults) -> page.Section:
    silos, charts = results.plan.silos, []
    for model in results.plan.fragmented:
        arms = {
            method: [arm for count in silos if (arm := results.find_arm(model, method, count))]
            for method in COMPARED_METHODS
        }
        lines = [
            page.Line(method, [arm.silos for arm in series], [arm.estimate_mean(AUPRC).value for arm in series])
            for method, series in arms.items()
        ]
        centralized = results.find_arm(model, "centralized", 1)
        pooled = [page.ReferenceLine("centralized", centralized.estimate_mean(AUPRC).value)] if centralized else []
        charts.append(page.LineChart(model, lines, x_label="Silos", y_label="Mean test AUPRC", references=pooled))
    rows = [
        [*astuple(partition), *_PUBLISHED_FRAGMENTATION.get(partition.silos, [None] * 3)]
        for partition in results.fragmentation
    ]
    columns = [
        "Silos",
        "Cross edges",
        "Frontier registrations",
        "Coverage",
        "Paper: cross",
        "Paper: frontier",
        "Paper: coverage",
    ]
    blocks: list[page.Block] = [
        page.ChartRow(charts),
        page.TableBlock(columns, rows, formats={"Cross edges": ".1%", "Coverage": ".3f"}),
    ]
    methods = (*COMPARED_METHODS, "centralized")
    for title, metric in (("Test F1 at a score of 0.5", F1), ("Test AUPRC", AUPRC)):
        table: list[list[page.Cell]] = []
        for backbone, count in results.configurations:
            row_arms = [results.find_arm(backbone, method, count) for method in methods]
            table.append([backbone, count, *(_format_mean_and_std(arm, metric) if arm else None for arm in row_arms)])
        blocks.append(
            page.TableBlock(
                ["Backbone", "Silos", *(name.replace("observable+", "+") for name in methods)],
                table,
                f"{title}: mean ± standard deviation over the seeds",
            )
        )
    published = [arm for arm in results.arms if arm.model == arm.method]
    blocks.append(
        _build_metrics_table(
            published,
            "Published protocols, adapted to edge classification. "
            "The paper's FedGAT has F1 0.653 at 4 silos and 0.514 at 32.",
        )
    )
    return page.Section("Fragmentation", blocks)


def _format_mean_and_std(arm: CrossBankArm, metric: OutcomeMetric) -> str:
    values = arm.collect_values(metric)
    return f"{values.mean():.3f}" + (f"\u00a0±\u00a0{values.std(ddof=1):.3f}" if len(values) > 1 else "")


def _build_metrics_table(arms: Sequence[CrossBankArm], caption: str) -> page.TableBlock:
    rows: list[list[page.Cell]] = [[arm.name, arm.estimate_mean(AUPRC), arm.estimate_mean(F1)] for arm in arms]
    return page.TableBlock(["Model", "AUPRC", "F1"], rows, caption, formats={"AUPRC": ".3f", "F1": ".3f"})


def _build_trees_section(results: CrossBankResults) -> page.Section:
    text = (
        "Each silo fits boosted trees to a payment's inputs and ten counts of what it had seen before that payment. It "
        "scores with its own trees, or with the mean margin of all silos' trees. Noised counts are the receiver's, "
        "released each midnight. The graph models also see later payments of the test period; the trees never do."
    )
    table = _build_metrics_table([*results.trees, results.tuned], "The last row is the tuned graph model.")
    return page.Section("Tree baseline", [page.Text(text), table], "trees")


def _build_tail_section(results: CrossBankResults) -> page.Section:
    data, rows = results.data, []
    for arm in (
        results.tuned,
        *results.trees,
        *(arm for arm in results.arms if arm.model == results.plan.fragmented[0]),
    ):
        metrics = [(*outcome.before, *outcome.tail) for outcome in arm.outcomes if outcome.before and outcome.tail]
        if metrics and arm.silos <= results.plan.silos[0]:
            rows.append([arm.name, *np.mean(metrics, axis=0).tolist()])
    if not rows:
        return page.Section(
            "High-prevalence tail",
            [page.Text("This table has no tail after 10 September 2022 with fragmentation_rows classes.")],
        )
    text = (
        f"After 10 September, {data.tail_positives:,} of {data.tail:,} payments are laundering, against "
        f"{data.tested_positives - data.tail_positives:,} of {data.tested - data.tail:,} earlier in the test period. "
        "No model is given the date, but the tail still raises the pooled metrics."
    )
    columns = ["AUPRC before", "F1 before", "AUPRC in the tail", "F1 in the tail"]
    return page.Section(
        "High-prevalence tail",
        [page.Text(text), page.TableBlock(["Model", *columns], rows, formats=dict.fromkeys(columns, ".3f"))],
    )


def _build_typology_section(results: CrossBankResults) -> page.Section:
    if not (counts := results.data.typologies):
        return page.Section(
            "Recall by typology", [page.Text("Pass AMLworld's pattern file with --companion for this section.")]
        )
    plan, blocks = results.plan, list[page.Block]()
    for silos in plan.silo_extremes:
        arms = [
            [arm for model in plan.fragmented if (arm := results.find_arm(model, method, silos))]
            for method in COMPARED_METHODS
        ]
        rows: list[list[page.Cell]] = [
            [
                name,
                count,
                *(float(np.mean([arm.collect_values(build_recall_metric(name)) for arm in group])) for group in arms),
            ]
            for name, count in counts.items()
        ]
        caption = f"{silos} silos: mean recall of {' and '.join(plan.fragmented)} at a score of 0.5"
        blocks.append(
            page.TableBlock(
                ["Typology", "Test positives", *COMPARED_METHODS],
                rows,
                caption,
                formats=dict.fromkeys(COMPARED_METHODS, ".1%"),
            )
        )
    return page.Section("Recall by typology", blocks)


def _build_communication_section(results: CrossBankResults) -> page.Section:
    extremes, model = results.plan.silo_extremes, results.plan.fragmented[0]
    arms = [
        arm
        for arm in results.arms
        if arm.silos in extremes and arm.model in (model, arm.method) and arm.method != "local"
    ]
    rows: list[list[page.Cell]] = [
        [arm.name, arm.outcomes[0].payload_bytes, arm.outcomes[0].weight_bytes] for arm in arms
    ]
    caption = (
        f"Bytes from all silos in {results.plan.settings.rounds} rounds with validation and test, as 32-bit "
        "values and without account names. FedGAT's are computed from the size of its matrices."
    )
    return page.Section("Communication", [page.TableBlock(["Model", "Payload", "Weights"], rows, caption)])


def _build_method_section(results: CrossBankResults) -> page.Section:
    data, plan = results.data, results.plan
    descriptions = [
        ", ".join(f"{name} = {value}" for name, value in settings.model_dump(exclude_defaults=True).items())
        for settings in (plan.settings, plan.tuned)
    ]
    facts: dict[str, page.Cell] = {
        "Data": data.name,
        "Size": f"{data.payments:,} payments, {data.positives:,} of them positive",
        "Accounts": f"{data.accounts:,}, at {data.banks:,} banks",
        "Split": f"validation from {data.split_dates[0]}, test from {data.split_dates[1]}",
        "Test payments": f"{data.tested:,}, all scored; {data.tested_positives:,} positive",
        "Models of the study": page.InlineCode(descriptions[0]),
        "Tuned model": page.InlineCode(descriptions[1]),
        "Seeds": f"{plan.seeds}, on one partition and one test period. Intervals cover training randomness only.",
    }
    return page.Section("Method", [page.Facts(facts), page.FormulaCard("XBK-10"), page.FormulaCard("XBK-14")])

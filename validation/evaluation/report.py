"""The report blocks of an evaluation. Other reports can include its findings and sections."""

import math
from collections.abc import Callable, Sequence

from dpxfin.validation import reporting as page
from dpxfin.validation.evaluation.results import Breakdown, Evaluation, Performance
from dpxfin.validation.statistics import Estimate

_HEADLINE_BUDGET = 0.01
_MIN_QUOTED_POSITIVES = 10
_UNDEFINED = Estimate(math.nan, math.nan, math.nan)  # a chart draws it as a gap


def conclude_evaluation(evaluation: Evaluation) -> page.Conclusion:
    """State whether `evaluation` shows that the model ranks better than random scores."""
    detection = evaluation.by_row.detection
    if detection is None:
        missing_class = "negative" if evaluation.by_row.positives else "positive"
        return page.Conclusion(f"Detection was not measured, because no row is {missing_class}.")
    summary = f"AUPRC is {detection.auprc.value:.3g} at a prevalence of {_format_percent(detection.prevalence)}"
    if detection.auprc.low <= detection.prevalence:
        return page.Conclusion(
            f"{summary}: these rows do not show that the model is better than random scores.", "fail"
        )
    return page.Conclusion(f"{summary}, which is {detection.auprc.value / detection.prevalence:,.1f} times random.")


def list_evaluation_findings(evaluation: Evaluation) -> list[str]:
    """Describe the main results of `evaluation`, one sentence each."""
    rows = evaluation.by_row
    findings = [
        f"Scored {rows.count:,} rows of {evaluation.data}, {rows.positives:,} positive, with {evaluation.model}."
    ]
    for noun, performance in _list_levels(evaluation):
        if (detection := performance.detection) is not None:
            budget = detection.at(_HEADLINE_BUDGET)
            findings.append(
                f"By {noun}: AUPRC {detection.auprc}. Flagging {budget.budget:.0%} of {noun}s gives recall "
                f"{budget.recall} and precision {budget.precision}."
            )
    calibration = "within" if rows.prevalence.covers(rows.mean_score) else "outside"
    findings.append(
        f"The mean score is {rows.mean_score:.3g}, {calibration} the interval of the prevalence, {rows.prevalence:.3g}."
    )
    for breakdown in filter(None, (evaluation.by_period, evaluation.by_segment)):
        groups = {name: group for name, group in breakdown.groups.items() if group.positives >= _MIN_QUOTED_POSITIVES}
        auprcs = {name: group.detection.auprc for name, group in groups.items() if group.detection}
        if len(auprcs) > 1:
            lowest, *_, highest = sorted(auprcs, key=lambda name: auprcs[name].value)
            findings.append(
                f"By {breakdown.by}, AUPRC ranges from {auprcs[lowest]} ({lowest}) to {auprcs[highest]} ({highest}), "
                f"in groups with at least {_MIN_QUOTED_POSITIVES} positives."
            )
    if evaluation.by_customer is None:
        findings.append("No customer or account column is declared, so the intervals assume independent rows.")
    return findings


def build_evaluation_sections(evaluation: Evaluation) -> list[page.Section]:
    """Build the sections of `evaluation`: by row, by customer, over time, by segment, and the method."""
    sections = [
        page.Section(f"By {noun}", build_performance_blocks(performance, noun))
        for noun, performance in _list_levels(evaluation)
    ]
    if evaluation.by_period is not None:
        sections.append(page.Section("Over time", build_breakdown_blocks(evaluation.by_period, is_ordered=True)))
    if (segments := evaluation.by_segment) is not None:
        sections.append(page.Section(f"By {segments.by}", build_breakdown_blocks(segments), anchor="by-segment"))
    method: list[page.Block] = [
        page.Text(
            f"Point estimates are exact. Intervals are 95% and treat {evaluation.unit}s as independent. They cover the "
            "choice of rows, but not the noise of training or errors in the labels. With only a few dozen positives, "
            "those of AUPRC and of the alert budgets can be too narrow."
        ),
        page.Text("The metrics are too high if the model was trained or personalized on any of these rows."),
        page.Facts({"Model SHA-256": page.InlineCode(evaluation.model_sha256)}),
    ]
    return [*sections, page.Section("Method", method)]


def build_evaluation_report(evaluation: Evaluation, card: page.Section, provenance: page.Provenance) -> page.Report:
    """Build the report of `evaluation`, with the privacy `card` and the `provenance` of the command."""
    findings, sections = list_evaluation_findings(evaluation), [*build_evaluation_sections(evaluation), card]
    return page.Report(
        "Evaluation report", conclude_evaluation(evaluation), findings, sections, provenance, banner=evaluation.notice
    )


def build_performance_blocks(performance: Performance, noun: str) -> list[page.Block]:
    """Build the metrics, charts and tables of `performance`, whose elements `noun` names, such as "row"."""
    summary = f"{performance.count:,} {noun}s, {performance.positives:,} of them positive."
    if noun != "row":
        summary += (
            f" Each {noun} has the highest score of its rows, and is positive if any row is. That score ranks {noun}s, "
            "but the model does not calibrate it."
        )
    blocks: list[page.Block] = [page.Text(summary)]
    charts: list[page.Chart] = [_build_calibration_chart(performance)]
    if (detection := performance.detection) is not None:
        facts: dict[str, page.Cell] = {"AUPRC": detection.auprc, "Prevalence": performance.prevalence}
        budget_rows = [(f"{at.budget:.1%}", at.recall, at.precision) for at in detection.budgets]
        blocks += [
            page.Facts(facts | {"AUC": detection.auc, "KS": detection.ks}),
            page.TableBlock([f"{noun.capitalize()}s flagged", "Recall", "Precision"], budget_rows),
        ]
        curve_chart = page.LineChart(
            "Precision against recall",
            [page.Line("This model", detection.pr_curve.recall, detection.pr_curve.precision)],
            x_label="Recall",
            y_label="Precision",
            references=[page.ReferenceLine("Prevalence", detection.prevalence)],
            log_y=detection.prevalence < 0.02,
            x_range=(0, 1),
        )
        charts.insert(0, curve_chart)
    threshold_rows = [
        (
            at.threshold,
            at.alerts,
            at.alerts / performance.count,
            at.true_positives,
            at.precision,
            at.recall,
        )
        for at in performance.thresholds
    ]
    calibration_rows = [
        (at.min_score, at.count, at.positives, at.mean_score, at.positive_rate) for at in performance.calibration[::-1]
    ]
    return [
        *blocks,
        page.ChartRow(charts),
        page.Text(f"Thresholds: the result of flagging every {noun} with at least a given score."),
        page.TableBlock(
            ["Score at least", "Alerts", "Flagged", "True positives", "Precision", "Recall"],
            threshold_rows,
            formats={"Flagged": ".2%"},
        ),
        page.Text("Calibration: where the scores are calibrated, the mean score lies in the interval of the rate."),
        page.TableBlock(
            ["Scores from", f"{noun.capitalize()}s", "Positives", "Mean score", "Positive rate"], calibration_rows
        ),
    ]


def build_breakdown_blocks(breakdown: Breakdown, *, is_ordered: bool = False) -> list[page.Block]:
    """Build the charts and the table of `breakdown`. The groups lie along the horizontal axis if `is_ordered`."""
    names, groups = list(breakdown.groups), list(breakdown.groups.values())

    def build_chart(title: str, select: Callable[[Performance], Estimate | None]) -> page.BarChart:
        bars = page.Bars.from_estimates("", [select(group) or _UNDEFINED for group in groups])
        return page.BarChart(title, names, [bars], horizontal=not is_ordered)

    charts = [
        build_chart("AUPRC", lambda group: group.detection.auprc if group.detection else None),
        build_chart("Recall at the threshold", lambda group: group.thresholds[0].recall),
    ]
    rows: list[Sequence[page.Cell]] = [
        (
            name,
            group.count,
            group.positives,
            group.mean_score * group.count,
            group.detection.auprc if group.detection else None,
            group.thresholds[0].alerts,
            group.thresholds[0].precision,
            group.thresholds[0].recall,
        )
        for name, group in breakdown.groups.items()
    ]
    title = ("Week of" if breakdown.by == "week" else breakdown.by.capitalize()) if is_ordered else "Segment"
    return [
        page.Text(
            f"Every group is flagged at one threshold, a score of {breakdown.threshold:g}. Expected positives are the "
            "sum of the scores. AUPRC rises with a group's prevalence, and needs both classes."
        ),
        page.ChartRow(charts),
        page.TableBlock(
            [title, "Rows", "Positives", "Expected", "AUPRC", "Alerts", "Precision", "Recall"],
            rows,
            formats={"Expected": ",.1f"},
        ),
    ]


def _list_levels(evaluation: Evaluation) -> list[tuple[str, Performance]]:
    customers = evaluation.by_customer
    return [("row", evaluation.by_row), *([] if customers is None else [(evaluation.unit, customers)])]


def _build_calibration_chart(performance: Performance) -> page.LineChart:
    bins = [at for at in performance.calibration if at.positives and at.mean_score > 0]
    mean_scores = [at.mean_score for at in bins]
    is_logarithmic = bool(bins) and max(mean_scores) > 30 * min(mean_scores)
    return page.LineChart(
        "Calibration",
        [
            page.Line.from_estimates("Observed", mean_scores, [at.positive_rate for at in bins]),
            page.Line("Perfect calibration", mean_scores, mean_scores),
        ],
        x_label="Mean score",
        y_label="Positive rate",
        log_x=is_logarithmic,
        log_y=is_logarithmic,
        caption="Ranges without a positive are only in the table." * (len(bins) < len(performance.calibration)),
    )


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"

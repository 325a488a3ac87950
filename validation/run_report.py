"""The internal report of one training run."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dpxfin.federation.consortium import StoredConsortium
from dpxfin.federation.coordination import FederationResult
from dpxfin.releases.card import PrivacyCard
from dpxfin.validation import reporting
from dpxfin.validation.card_sections import build_card_section
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.statistics import Detection

_MAX_CHARTED_BANKS = 20


@dataclass(frozen=True)
class BankCounts:
    """A bank's name, with its exact counts of training rows and of positives among them."""

    name: str
    rows: int
    positives: int


@dataclass(frozen=True)
class RunMetrics:
    """The contents of internal/metrics.json.

    Attributes:
        notice: The warning that the file is internal.
        format: The version of the file format.
        guarantee: Whether the run has a privacy guarantee.
        data: The table's name.
        data_sha256: The table's digest.
        banks: Each bank's row counts.
        held_out_rows: The number of test rows.
        detection: The metrics on the test rows, or None if they lack a class.
        sample_rates: The sampling rates of negatives and positives.
        weights: Aggregation weights, indexed by [round][bank].
        noise_factors: Noise factors, indexed by [round][bank].
    """

    notice: str
    format: Literal[1]
    guarantee: bool
    data: str
    data_sha256: str
    banks: tuple[BankCounts, ...]
    held_out_rows: int
    detection: Detection | None
    sample_rates: tuple[float, float]
    weights: list[list[float]]
    noise_factors: list[list[float]]


def collect_run_metrics(
    consortium: StoredConsortium, outcome: FederationResult, detection: Detection | None, digest: str
) -> RunMetrics:
    """Collect a run's internal metrics.

    Args:
        consortium: The banks' tables and the test rows.
        outcome: The result of training.
        detection: The metrics on the test rows.
        digest: The table's SHA-256 digest.
    """
    return RunMetrics(
        INTERNAL,
        1,
        outcome.plan.settings.guarantee,
        next(iter(consortium.banks.values())).name,
        digest,
        tuple(BankCounts(name, len(rows), rows.positive_count) for name, rows in consortium.banks.items()),
        len(consortium.test),
        detection,
        outcome.hyperparameters.sample_rates,
        [record.weights.tolist() for record in outcome.rounds],
        [record.noise_factors.tolist() for record in outcome.rounds],
    )


def build_run_report(
    metrics: RunMetrics, outcome: FederationResult, card: PrivacyCard, provenance: reporting.Provenance
) -> reporting.Report:
    """Build the internal report of a training run.

    Args:
        metrics: The run's internal metrics.
        outcome: The result of training.
        card: The run's privacy card.
        provenance: The command, settings and versions.
    """
    settings, detection = outcome.plan.settings, metrics.detection
    row_count = sum(bank.rows for bank in metrics.banks)
    findings: list[reporting.Cell] = [
        f"{len(metrics.banks)} banks trained the {settings.model} model by {settings.method} on {row_count:,} rows of "
        f"{metrics.data}, and {metrics.held_out_rows:,} rows were held out.",
        card.scope,
    ]
    sections = [build_card_section(card), _build_training_section(metrics, outcome)]
    if detection is None:
        findings.append("Detection was not measured, because the held-out rows do not hold both classes.")
    else:
        largest_budget = detection.budgets[-1]
        findings[1:1] = [
            ("AUC:", detection.auc),
            ("AUPRC:", detection.auprc, f"at a prevalence of {100 * detection.prevalence:.3g}%"),
            (f"Recall when {largest_budget.budget:.0%} of rows are flagged:", largest_budget.recall),
        ]
        sections.insert(0, _build_detection_section(detection))
    if degenerate_count := sum(record.degenerate for record in outcome.rounds):
        findings.append(
            f"In {degenerate_count} rounds the aggregator could not rank the banks, and weighted them equally."
        )
    verdict = reporting.Conclusion(card.headline, "neutral" if card.guarantee else "fail")
    return reporting.Report("Training report", verdict, findings, sections, provenance, banner=INTERNAL)


def _build_detection_section(detection: Detection) -> reporting.Section:
    curve = detection.pr_curve
    facts: list[tuple[str, reporting.Cell]] = [
        ("AUC", detection.auc),
        ("AUPRC", detection.auprc),
        ("Prevalence (the AUPRC of random scores)", detection.prevalence),
        ("KS", detection.ks),
        ("Minority F1 at a score of 0.5", detection.f1),
    ]
    return reporting.Section(
        "Detection",
        [
            reporting.Text(
                f"On {detection.rows:,} held-out rows, {detection.positives:,} of them positive. Intervals are 95%, "
                f"by the {detection.auc.method}. They cover the choice of held-out rows, not the noise of training."
            ),
            reporting.Facts(facts),
            reporting.TableBlock(
                ["Rows flagged", "Recall", "Precision", "Minority F1"],
                [(f"{point.budget:.1%}", point.recall, point.precision, point.f1) for point in detection.budgets],
                "At each alert budget",
            ),
            reporting.LineChart(
                "Precision against recall",
                [reporting.Line("This model", curve.recall, curve.precision)],
                x_label="Recall",
                y_label="Precision",
                references=[reporting.ReferenceLine("Prevalence", detection.prevalence)],
                log_y=detection.prevalence < 0.02,
                x_range=(0, 1),
            ),
        ],
    )


def _build_training_section(metrics: RunMetrics, outcome: FederationResult) -> reporting.Section:
    plan, names = outcome.plan, [bank.name for bank in metrics.banks[:_MAX_CHARTED_BANKS]]
    weights, factors = np.array(metrics.weights).T, np.array(metrics.noise_factors).T
    rounds, charted = list(range(1, len(outcome.rounds) + 1)), slice(_MAX_CHARTED_BANKS)
    caption = f"The first {_MAX_CHARTED_BANKS} banks." if len(metrics.banks) > _MAX_CHARTED_BANKS else ""
    charts: list[reporting.Chart] = []
    is_uniform = np.ptp(weights) == 0 and np.ptp(factors) == 0  # a chart would show one color
    if not (is_uniform or np.isnan(weights).any()):
        title = "Reputation weight by round" if plan.min_noise_factor < 1 else "Weight by round"
        charts.append(reporting.HeatMap(title, names, rounds, weights[charted], x_label="Round", caption=caption))
    noise = "No noise was added."
    if plan.min_noise_multiplier:
        noise = f"Every round was charged at the minimum noise multiplier, σ = {plan.min_noise_multiplier:.4g}."
    if plan.min_noise_multiplier and not is_uniform:
        tiers = np.unique(factors[~np.isnan(factors)]).tolist()
        levels = {factor: f"σ = {plan.compute_noise_multiplier(factor):.3g}" for factor in tiers}
        charts.append(
            reporting.HeatMap("Noise tier by round", names, rounds, factors[charted], x_label="Round", levels=levels)
        )
    negative_rate, positive_rate = metrics.sample_rates
    summary = (
        f"The banks trained {outcome.detector.model.description} in {len(rounds):,} rounds. They sampled positives at "
        f"rate {positive_rate:.3g} and negatives at rate {negative_rate:.3g}, and scores correct for that. {noise}"
    )
    if plan.settings.method in ("fedavg", "dp-fedavg"):
        summary += " No bank was ranked by reputation."
    bank_rows = [
        (bank.name, bank.rows, bank.positives, int(np.count_nonzero(bank_weights)), float(bank_weights.mean()))
        for bank, bank_weights in zip(metrics.banks, weights, strict=True)
    ]
    table = reporting.TableBlock(["Bank", "Training rows", "Positives", "Rounds aggregated", "Mean weight"], bank_rows)
    return reporting.Section(
        "Training", [reporting.Text(summary), *([reporting.ChartRow(charts)] if charts else []), table]
    )

"""The evidence of a validation pack, and the findings that summarize it. Together they are its results.json."""

from dataclasses import dataclass
from typing import Literal

from dpxfin.releases.card import PrivacyCard, format_budget
from dpxfin.releases.provenance import describe_code_match
from dpxfin.releases.statement import PrivacyStatement
from dpxfin.releases.verification import Verification
from dpxfin.validation.evaluation.report import conclude_evaluation
from dpxfin.validation.evaluation.results import Evaluation
from dpxfin.validation.monitoring import list_monitoring_findings
from dpxfin.validation.pack.audits import Audits
from dpxfin.validation.pack.measurements import (
    ALERT_BUDGET,
    Attributions,
    ChallengerComparison,
    NotMeasured,
    Stability,
)
from dpxfin.validation.pack.scope import RunScope

FindingStatus = Literal["pass", "fail", "review", "not measured", "information"]
_MAX_FINDING_LENGTH = 400  # so that the summary fits on one printed page


@dataclass(frozen=True)
class DataDescription:
    """How the bank's table was read.

    Attributes:
        name: The table's name.
        sha256: The digest of its content.
        history_sha256: The same for the history table, or None without one.
        inspected_row_count: The number of leading rows that `columns` describes.
        columns: Each column's name, type, role, fraction of missing cells and warnings.
        mismatches: The differences from the release's schema.
        features: Each input of the model, with the columns that it is computed from.
        resembles_training_table: Whether it has the name and the size of the table that the run trained on.
    """

    name: str
    sha256: str
    history_sha256: str | None
    inspected_row_count: int
    columns: list[tuple[str, str, str, float, tuple[str, ...]]]
    mismatches: tuple[str, ...]
    features: list[tuple[str, tuple[str, ...]]]
    resembles_training_table: bool


@dataclass(frozen=True)
class PackEvidence:
    """Everything that a pack shows.

    Attributes:
        release_sha256: The hash of each file of the release, by name.
        statement: The release's privacy statement.
        scope: The run's properties.
        verification: The result of `verify`.
        card: The privacy card, or None if the release failed verification.
        data: The table as it was read.
        audits: The checks of the installed code.
        evaluation: The result of `evaluate_model`.
        challenger: The comparison with a model that is not private.
        stability: The comparison of the table's two halves.
        attributions: The explanations.
        formulas: The ids of the formulas that such a run uses.
    """

    release_sha256: dict[str, str]
    statement: PrivacyStatement
    scope: RunScope
    verification: Verification
    card: PrivacyCard | None
    data: DataDescription
    audits: Audits | NotMeasured
    evaluation: Evaluation
    challenger: ChallengerComparison | NotMeasured
    stability: Stability | NotMeasured
    attributions: Attributions
    formulas: list[str]


@dataclass(frozen=True)
class PackFinding:
    """One line of a pack's summary.

    Attributes:
        topic: What it is about. Its lower-case form is the anchor of the section with the evidence.
        status: "fail" is a failed check. "review" needs a validator's judgement.
        text: The finding.
    """

    topic: str
    status: FindingStatus
    text: str


def list_pack_findings(evidence: PackEvidence) -> tuple[PackFinding, ...]:
    """Summarize `evidence`, with one finding for each topic."""
    importance, features = evidence.attributions.importance, evidence.data.features
    top_inputs = "; ".join(features[index][0] for index in (-importance).argsort(kind="stable")[:3])
    assessments: dict[str, tuple[FindingStatus, str]] = {
        "Data": _assess_data(evidence),
        "Guarantee": _assess_guarantee(evidence),
        "Code": (
            "pass" if evidence.verification.code_differences == () else "review",
            describe_code_match(evidence.statement.provenance),
        ),
        "Audits": _assess_audits(evidence.audits),
        "Detection": _assess_detection(evidence.evaluation),
        "Challenger": _assess_challenger(evidence.challenger),
        "Explanations": ("information", f"The inputs that move the scores most are: {top_inputs}."),
        "Stability": _assess_stability(evidence.stability),
    }
    return tuple(
        PackFinding(topic, status, text if len(text) <= _MAX_FINDING_LENGTH else f"{text[:_MAX_FINDING_LENGTH]}…")
        for topic, (status, text) in assessments.items()
    )


def _assess_data(evidence: PackEvidence) -> tuple[FindingStatus, str]:
    data, rows = evidence.data, evidence.evaluation.by_row
    text = f"{rows.count:,} rows of {data.name} were read, {rows.positives:,} of them positive."
    concerns = []
    if data.resembles_training_table:
        concerns.append("The table has the name and size of the training table, so detection is probably overstated.")
    if warning_count := len(data.mismatches) + sum(len(column[-1]) for column in data.columns):
        concerns.append(f"Warnings about its columns: {warning_count}.")
    return "review" if concerns else "pass", " ".join([text, *concerns])


def _assess_guarantee(evidence: PackEvidence) -> tuple[FindingStatus, str]:
    verification, card, ledger = evidence.verification, evidence.card, evidence.statement.ledger
    if card is None:
        return "fail", f"The release fails verification: {verification.problems[0]}"
    if not card.guarantee:
        return "fail", card.headline
    if verification.predates_integer_noise:
        return "fail", "The release predates integer noise, so its ε does not hold against a hostile coordinator."
    text = f"Recomputed from the ledgers: {card.headline}"
    if ledger.runs > 1:
        text += f" All {ledger.runs} runs on them give: {format_budget(ledger.epsilon, ledger.delta)}."
    if (lineage := evidence.statement.lineage) is not None:
        text += f" With the runs that it started from: {format_budget(lineage.epsilon, lineage.delta)}."
        if any(run.predates_integer_noise for run in lineage.runs):
            return "review", f"{text} An earlier run predates integer noise: see the card."
    signing = verification.signing
    if signing is not None and (not signing.keys_checked or signing.unconfirmed or signing.absent):
        return "review", f"{text} Not every bank's signature was checked against a trusted key."
    return "review" if ledger.epsilon is None else "pass", text


def _assess_audits(audits: Audits | NotMeasured) -> tuple[FindingStatus, str]:
    if isinstance(audits, NotMeasured):
        return "not measured", audits.reason
    passed_count = sum(check.verdict == "pass" for check in audits.checks)
    return "pass" if audits.passed else "fail", (
        f"{passed_count} of {len(audits.checks)} checks of the installed code pass, and they detect "
        f"{sum(trial.caught for trial in audits.defects)} of {len(audits.defects)} planted defects."
    )


def _assess_detection(evaluation: Evaluation) -> tuple[FindingStatus, str]:
    conclusion, detection = conclude_evaluation(evaluation), evaluation.by_row.detection
    if detection is None:
        return "not measured", conclusion.text
    return "review" if conclusion.tone == "fail" else "information", (
        f"{conclusion.text} Its 95% interval is {detection.auprc.low:.3g} to {detection.auprc.high:.3g}. Flagging "
        f"{ALERT_BUDGET:.0%} of rows gives a recall of {detection.at(ALERT_BUDGET).recall}."
    )


def _assess_challenger(comparison: ChallengerComparison | NotMeasured) -> tuple[FindingStatus, str]:
    if isinstance(comparison, NotMeasured):
        return "not measured", comparison.reason
    difference = comparison.difference.auprc
    outcome = "is worse" if difference.high < 0 else "is better" if difference.low > 0 else "is not shown to differ"
    return "review" if difference.high < 0 else "information", (
        f"Trees fitted to these rows without privacy have an AUPRC of {comparison.challenger.auprc}. The release "
        f"{outcome}: its difference is {difference:+.3f}."
    )


def _assess_stability(stability: Stability | NotMeasured) -> tuple[FindingStatus, str]:
    if isinstance(stability, NotMeasured):
        return "not measured", stability.reason
    monitoring = stability.monitoring
    drift_finding, *_, recall_finding = list_monitoring_findings(monitoring)
    statuses = [shift.status for shift in monitoring.shifts if shift.judged]
    is_within = set(statuses) == {"within"} and (monitoring.recall is None or monitoring.recall.status == "within")
    return "pass" if is_within else "review", f"{drift_finding} {recall_finding}"

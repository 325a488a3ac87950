"""The pack's document: a one-page summary, the three parts of SR 11-7, and the formulas."""

import math
from dataclasses import replace

from dpxfin.models.detector import Detector
from dpxfin.releases.card import format_scope
from dpxfin.releases.provenance import describe_code_match, describe_running_code
from dpxfin.spec.traceability import trace
from dpxfin.validation import reporting as page
from dpxfin.validation.card_sections import build_card_section
from dpxfin.validation.evaluation.report import build_evaluation_sections
from dpxfin.validation.explanation_reports import build_reasons_sections
from dpxfin.validation.monitoring import build_monitoring_sections
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.pack.audits import Audits
from dpxfin.validation.pack.measurements import (
    ALERT_BUDGET,
    FOLD_COUNT,
    MAX_PSI,
    MAX_RECALL_DROP,
    ChallengerComparison,
    NotMeasured,
)
from dpxfin.validation.pack.results import DataDescription, FindingStatus, PackEvidence, PackFinding
from dpxfin.validation.statistics import DetectionMetrics, Estimate

_TONES: dict[FindingStatus, page.Tone] = {"pass": "pass", "fail": "fail", "review": "review"}
_SCOPE_STATEMENT = (
    "This pack supports validation. It is evidence for a validator's own judgement, and is not an approval. An audit "
    "can refute a privacy claim, but never prove it."
)
_LIMITS = (
    "The model ranks rows for review by an analyst. A score is no evidence of wrongdoing, and is not meant to decide "
    "on a customer by itself.",
    "It learned the labels that the banks had. It cannot be expected to find patterns that were never labelled, and "
    "every metric here inherits the errors of this table's labels.",
    "Privacy noise costs detection, most of all for rare patterns. Another run with the same settings gives another "
    "model, and the intervals here do not cover that variation.",
    "The metrics hold for this table. They are too high if any of its rows trained the model, which a release cannot "
    "show.",
    "This pack does not assess fairness, the bank's governance, or how alerts are handled.",
)


def conclude_pack(findings: tuple[PackFinding, ...]) -> page.Conclusion:
    """State which of `findings` failed, need review or were not measured."""
    statuses: dict[FindingStatus, str] = {"fail": "Failed", "review": "To review", "not measured": "Not measured"}
    topics = {
        status: [finding.topic.lower() for finding in findings if finding.status == status] for status in statuses
    }
    sentences = [f"{statuses[status]}: {', '.join(names)}." for status, names in topics.items() if names]
    if topics["fail"]:
        return page.Conclusion(" ".join(sentences), "fail")
    return page.Conclusion(" ".join(["No check failed.", *sentences]), "review" if sentences else "pass")


def build_pack_report(
    evidence: PackEvidence, findings: tuple[PackFinding, ...], detector: Detector, provenance: page.Provenance
) -> page.Report:
    """Build the pack's document.

    Args:
        evidence: The measurements.
        findings: Their summary.
        detector: The released model.
        provenance: The command and the versions.
    """
    statement = evidence.statement
    summary: list[page.Cell] = [
        f"Run {statement.run}: {evidence.evaluation.model}, trained by {len(statement.banks)} "
        f"bank{'s' * (len(statement.banks) > 1)} to rank rows by the label {detector.schema.label!r}.",
        *(
            (
                page.Badge(finding.status, _TONES.get(finding.status, "neutral")),
                page.Link(f"{finding.topic}:", finding.topic.lower()),
                finding.text,
            )
            for finding in findings
        ),
        _SCOPE_STATEMENT,
    ]
    soundness = [
        _build_purpose_section(evidence, detector),
        _build_data_section(evidence.data),
        _build_guarantee_section(evidence),
        *([build_card_section(evidence.card)] if evidence.card else []),
        _build_code_section(evidence),
        page.Section("Audits", _build_audit_blocks(evidence.audits), "audits"),
    ]
    by_row, *breakdowns, method = build_evaluation_sections(evidence.evaluation)
    outcomes = [
        replace(by_row, title="Detection by row", anchor="detection"),
        *breakdowns,
        replace(method, title="How detection was measured"),
        page.Section("Against a challenger", _build_challenger_blocks(evidence.challenger), "challenger"),
        _build_explanation_section(evidence, detector),
    ]
    parts = {
        "1. Conceptual soundness": soundness,
        "2. Outcomes analysis": outcomes,
        "3. Ongoing monitoring": _build_monitoring_sections(evidence),
        "Appendix: from formula to code and tests": _build_formula_sections(evidence),
    }
    sections = [section for part, (first, *rest) in parts.items() for section in (replace(first, part=part), *rest)]
    return page.Report("Validation pack", conclude_pack(findings), summary, sections, provenance, banner=INTERNAL)


def _build_purpose_section(evidence: PackEvidence, detector: Detector) -> page.Section:
    statement, scope, description = evidence.statement, evidence.scope, evidence.evaluation.model
    facts: dict[str, page.Cell] = {
        "Purpose": f"Estimate the probability that a row has the label {detector.schema.label!r}, to rank alerts.",
        "Model": f"{description[0].upper()}{description[1:]}, on {len(detector.inputs)} inputs",
        "Training": f"{statement.settings.get('rounds')} rounds, aggregated by {scope.method}",
        "Banks": ", ".join(bank.name for bank in statement.banks),
        "Setting": "Each bank kept its own rows" if scope.is_deployed else "The banks were simulated on one machine",
        "Privacy unit": f"One {statement.unit}. {statement.unit_columns}",
    }
    return page.Section("Purpose and limits", [page.Facts(facts), *map(page.Text, _LIMITS)])


def _build_data_section(data: DataDescription) -> page.Section:
    digests: dict[str, page.Cell] = {"Table": data.name, "Digest": page.InlineCode(data.sha256)}
    if data.history_sha256:
        digests["Digest of the history"] = page.InlineCode(data.history_sha256)
    return page.Section(
        "The data as read",
        [
            page.Facts(digests),
            page.TableBlock(
                ["Column", "Type", "Role", "Missing", "Warnings"],
                [(*column[:-1], " ".join(column[-1]) or None) for column in data.columns],
                f"From the first {data.inspected_row_count:,} rows.",
                formats={"Missing": ".1%"},
            ),
            *(page.Text((page.Badge("mismatch", "fail"), mismatch)) for mismatch in data.mismatches),
            page.TableBlock(
                ["Input of the model", "Computed from"],
                [(name, ", ".join(columns) or None) for name, columns in data.features],
            ),
        ],
        "data",
    )


def _build_guarantee_section(evidence: PackEvidence) -> page.Section:
    verification, statement = evidence.verification, evidence.statement
    rows: list[list[page.Cell]] = []
    for bank in verification.banks:
        is_bracketed = bank.bracket is not None and math.isfinite(bank.bracket[1])
        bracket = "{:.4f} to {:.4f}".format(*bank.bracket or ()) if is_bracketed else None
        rows.append([bank.name, bank.claimed, bank.recomputed, bracket, page.InlineCode(bank.head[:16])])
        if bank.collusion_claimed is not None:
            name = f"{bank.name}, if every other bank colludes"
            rows.append([name, bank.collusion_claimed, bank.collusion_recomputed, None, None])
    caption = f"At δ = {max(bank.delta for bank in statement.banks):g}."
    columns = ["Bank", "Claimed ε", "Recomputed ε", "Second accountant", "Ledger head"]
    blocks: list[page.Block] = [
        *(page.Text((page.Badge("problem", "fail"), problem)) for problem in verification.problems),
        page.TableBlock(columns, rows, caption, formats={"Claimed ε": ".4f", "Recomputed ε": ".4f"}),
        page.TableBlock(
            ["Event", "Noise multiplier", "Sample rate", "Count"],
            [
                (event.kind, *(getattr(event, name, None) for name in ("noise_multiplier", "sample_rate", "count")))
                for event in statement.banks[0].events
            ],
            f"The plan of {statement.banks[0].name}, from which its ε is recomputed.",
        ),
    ]
    if verification.guarantee:
        blocks.append(page.Text(format_scope(statement.ledger)))
    elif verification.passed:
        blocks.insert(
            0, page.Text((page.Badge("no guarantee", "fail"), "This run or an earlier one had a seed, or no noise."))
        )
    if (signing := verification.signing) is not None:
        facts = {
            "Endorsed by": ", ".join(signing.endorsed_by),
            "Not endorsed by": ", ".join((*signing.unconfirmed, *signing.absent)) or None,
            "Checked against trusted keys": signing.keys_checked,
        }
        blocks.append(page.Facts(facts))
    links = tuple(page.Link(name, name) for name in ("TRN-14", "ACC-12", "ACC-15") if name in evidence.formulas)
    return page.Section("The guarantee, recomputed", [*blocks, page.Text((verification.limits, *links))], "guarantee")


def _build_code_section(evidence: PackEvidence) -> page.Section:
    provenance = evidence.statement.provenance
    recorded, running = (
        {"dpxfin": code.version, "Source digest": code.source_sha256[:16], **code.libraries} if code else {}
        for code in (provenance.code if provenance else None, describe_running_code())
    )
    versions = [(name, recorded.get(name), running.get(name)) for name in recorded | running]
    hashes = [(name, page.InlineCode(digest)) for name, digest in evidence.release_sha256.items()]
    blocks: list[page.Block] = [
        page.Text(describe_code_match(provenance)),
        page.TableBlock(["Component", "In the release", "In this pack"], versions),
        page.TableBlock(["File of the release", "SHA-256"], hashes),
    ]
    return page.Section("Code and files", blocks, "code")


def _build_audit_blocks(audits: Audits | NotMeasured) -> list[page.Block]:
    if isinstance(audits, NotMeasured):
        return [page.Text(audits.reason)]
    from dpxfin.validation.studies.validate.report import build_audit_blocks, build_defect_blocks, build_evidence

    attacks = [check for check in audits.checks if check.name.startswith("audits.")]
    introduction = (
        "These checks attack and test the installed code on the CPU, with rows and budgets of their own. They do not "
        "examine the released weights or the banks' machines. Correct code fails them, or is inconclusive, with "
        f"probability at most {math.ceil(1e4 * audits.false_alarm_rate) / 100:g}%."
    )
    return [
        page.Text(introduction),
        *build_audit_blocks(attacks),
        *build_evidence([check for check in audits.checks if check not in attacks]),
        *build_defect_blocks(audits.defects),
    ]


def _build_challenger_blocks(comparison: ChallengerComparison | NotMeasured) -> list[page.Block]:
    if isinstance(comparison, NotMeasured):
        return [page.Text(comparison.reason)]

    def list_metrics(metrics: DetectionMetrics) -> list[Estimate]:
        return [metrics.auprc, metrics.auc, *(budget.recall for budget in metrics.budgets)]

    release, challenger = comparison.release, comparison.challenger
    names = ["AUPRC", "AUC", *(f"Recall with {budget.budget:.1%} flagged" for budget in release.budgets)]
    rows = list(zip(names, *map(list_metrics, (release, challenger, comparison.difference)), strict=True))
    curves = {"The release": release.pr_curve, "The challenger": challenger.pr_curve}
    return [
        page.Text(
            f"The challenger is XGBoost, fitted to the same inputs without privacy. In {FOLD_COUNT} folds, each row is "
            "scored by trees that saw no row of its customer or account, where the table names one. They do see the "
            "same period, which favours the challenger, and no other bank's rows, which favours the release. So the "
            f"difference is not the cost of privacy alone. Both are measured on {release.rows:,} rows with "
            f"{release.positives:,} positives, weighted to the whole table."
        ),
        page.TableBlock(["Metric", "The release", "The challenger", "Difference"], rows, "With 95% intervals."),
        page.LineChart(
            "Precision against recall",
            [page.Line(name, curve.recall, curve.precision) for name, curve in curves.items()],
            x_label="Recall",
            y_label="Precision",
            references=[page.ReferenceLine("Prevalence", release.prevalence)],
            log_y=release.prevalence < 0.02,
            x_range=(0, 1),
        ),
    ]


def _build_explanation_section(evidence: PackEvidence, detector: Detector) -> page.Section:
    attributions = evidence.attributions
    rows, importance = build_reasons_sections(
        detector.inputs, attributions.importance, attributions.top_rows, base=attributions.base
    )
    introduction = (
        f"Attributions are {'exact' if attributions.is_exact else 'estimated'} Shapley values of the log-odds. Their "
        f"mean is over {attributions.row_count:,} uniformly drawn rows, and the highest sampled scores follow it."
    )
    blocks = [page.Text((introduction, page.Link("EXP-1", "EXP-1"))), *importance.blocks, *rows.blocks]
    return page.Section("Explanations", blocks, "explanations")


def _build_monitoring_sections(evidence: PackEvidence) -> list[page.Section]:
    plan = page.Section(
        "Monitoring from here on",
        [
            page.Text("This pack's directory holds a baseline of the whole table. Compare each new period with it:"),
            page.Text(page.InlineCode("dpxfin monitor RELEASE NEW_DATA --baseline PACK --out DIRECTORY")),
            page.Text(
                f"By default that fails when a population stability index is above {MAX_PSI:g}, or when recall with "
                f"{ALERT_BUDGET:.0%} of rows flagged falls by more than {MAX_RECALL_DROP:g}. The bank decides how "
                "often to run it, and what follows a failure. Training again spends further budget."
            ),
        ],
    )
    if isinstance(stability := evidence.stability, NotMeasured):
        return [page.Section("Stability", [page.Text(stability.reason)], "stability"), plan]
    note = f"{stability.split} Those serve as the baseline here."
    if evidence.scope.has_history and evidence.data.history_sha256 is None:
        note += " No history was given, so history features start empty and drift as they fill."
    drift, *recall = build_monitoring_sections(stability.monitoring)
    return [replace(drift.with_note(note), title="Stability", anchor="stability"), *recall, plan]


def _build_formula_sections(evidence: PackEvidence) -> list[page.Section]:
    pack_formulas = ["EXP-1", "STA-1", "STA-2", "STA-4", "STA-8", "STA-12"]
    if isinstance(audits := evidence.audits, Audits):
        pack_formulas += ["VAL-12", *(name for check in audits.checks for name in check.formulas)]
    purposes = dict.fromkeys(evidence.formulas, "The run")
    purposes |= {name: "This pack" for name in pack_formulas if name not in purposes}
    rows = [
        (page.Link(name, name), trace(name).formula.title, purpose, len(trace(name).code), len(trace(name).tests))
        for name, purpose in purposes.items()
    ]
    introduction = (
        "The run's formulas follow from its recorded settings. The code and tests shown are those of the installed "
        "package. On screen, select a function or a test to read its source."
    )
    index = page.TableBlock(["Id", "Formula", "Used by", "Functions", "Tests"], rows)
    return [
        page.Section("Index of formulas", [page.Text(introduction), index]),
        page.Section("Formulas", list(map(page.FormulaCard, purposes))),
    ]

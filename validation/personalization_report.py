"""The comparison of a bank's own, shared and personalized models, and its internal report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from dpxfin.datasets.customers import count_sides
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.models.personalization.selection import (
    LOCAL,
    MIN_TRAINING_POSITIVES,
    MIN_VALIDATION_CLUSTERS,
    CandidateScore,
    Combination,
    Selection,
    TrainingRows,
)
from dpxfin.validation import reporting
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.statistics import Detection, DetectionMetrics, compare, evaluate

OWN, SHARED, PERSONALIZED = "own", "shared", "personalized"
_PAIRS = ((PERSONALIZED, OWN), (SHARED, OWN), (PERSONALIZED, SHARED))
_ALERT_BUDGET = 0.01
_RESAMPLE_COUNT = 1_000


@dataclass(frozen=True)
class ModelComparison:
    """Three models' results on the test rows, which neither their trees nor the selection read.

    Attributes:
        detections: The metrics of "own", "shared" and "personalized". "own" is absent if the rows before the test
            rows have too few labels to fit it.
        differences: Paired differences, by names such as "personalized - own".
    """

    detections: dict[str, Detection]
    differences: dict[str, DetectionMetrics]


@dataclass(frozen=True)
class PersonalizationSummary:
    """The content of a personalized model's results.json.

    Attributes:
        notice: States that the model and these results are internal.
        selected: The description of the selected candidate.
        conclusion: Whether joining improved detection, in one or two sentences.
        row_count: The number of labelled rows.
        positive_count: The number of positives among them.
        local_inputs: The names of the local features that the model reads.
        candidates: Each candidate's validation result. Empty if there were too few positives to validate.
        comparison: The results on the test rows, or None if those lack a class.
    """

    notice: str
    selected: str
    conclusion: str
    row_count: int
    positive_count: int
    local_inputs: tuple[str, ...]
    candidates: tuple[CandidateScore, ...]
    comparison: ModelComparison | None


def compare_models(data: TrainingRows, selection: Selection) -> ModelComparison | None:
    """Fit the own and personalized models to the rows before the test rows, and compare them with the shared one.

    Args:
        data: The bank's rows.
        selection: The selected candidate and the test rows.

    Returns:
        Metrics and paired differences with cluster bootstrap intervals, or None if the test rows lack a class.
    """
    rows = selection.test_rows
    labels, clusters, shared_margins = data.labels[rows], data.clusters[rows], data.shared_margins[rows]
    if labels.all() or not labels.any():
        return None
    training_rows, values = np.setdiff1d(np.arange(len(data.labels)), rows), data.values[rows]
    personalized = Combination.fit(selection.candidate, data, training_rows, selection.margin_shift)
    local = personalized.local or Combination.fit(LOCAL, data, training_rows).local
    scores = {} if local is None else {OWN: expit(local.compute_margins(values))}
    scores |= {SHARED: expit(shared_margins), PERSONALIZED: expit(personalized.compute_margins(values, shared_margins))}
    return ModelComparison(
        {name: evaluate(scores[name], labels, clusters=clusters, resamples=_RESAMPLE_COUNT, rng=0) for name in scores},
        {
            f"{first} - {second}": compare(
                scores[first], scores[second], labels, clusters=clusters, resamples=_RESAMPLE_COUNT, rng=0
            )
            for first, second in _PAIRS
            if second in scores
        },
    )


def conclude_comparison(comparison: ModelComparison | None) -> reporting.Conclusion:
    """Say whether joining improved AUPRC, by the interval of the personalized model minus the own model."""
    if comparison is None:
        return reporting.Conclusion("The gain from joining was not measured, because the test rows lack a class.")
    if OWN not in comparison.detections:
        return reporting.Conclusion(
            "Joining gave this bank a model that it could not fit alone: the rows before the test rows have fewer "
            f"than {MIN_TRAINING_POSITIVES} labels of one class."
        )
    gain = comparison.differences[f"{PERSONALIZED} - {OWN}"].auprc
    personalized, own = (comparison.detections[name].auprc.value for name in (PERSONALIZED, OWN))
    evidence = f"AUPRC is {personalized:.3f} personalized and {own:.3f} alone, a difference of {gain:+.3f}."
    if gain.low > 0:
        return reporting.Conclusion(f"Joining improved detection. {evidence}", "pass")
    if gain.high < 0:
        return reporting.Conclusion(f"Joining did not improve detection. {evidence}", "fail")
    return reporting.Conclusion(f"The test rows show no clear gain or loss from joining. {evidence}")


def build_personalization_report(
    summary: PersonalizationSummary,
    model: PersonalizedModel,
    selection: Selection,
    card: reporting.Section,
    provenance: reporting.Provenance,
) -> reporting.Report:
    """Build the internal report of a personalized model.

    Args:
        summary: The results.
        model: The personalized model.
        selection: The selection of its candidate.
        card: The privacy card of the release.
        provenance: The command, settings and versions.
    """
    findings: list[reporting.Cell] = [
        f"Selected {summary.selected}, from {summary.row_count:,} rows with {summary.positive_count:,} positives."
    ]
    sections = [_build_selection_section(model, selection), _build_feature_section(model)]
    if (comparison := summary.comparison) is not None:
        findings += [(f"AUPRC, {name} model:", result.auprc) for name, result in comparison.detections.items()]
        sections.insert(0, _build_comparison_section(comparison, model))
    findings.append("No privacy budget was spent. The model exposes this bank's rows, so it must not leave the bank.")
    sections.append(card.with_note("This card describes the shared model only, not the personalized model."))
    conclusion = conclude_comparison(comparison)
    return reporting.Report("Was joining worth it?", conclusion, findings, sections, provenance, banner=INTERNAL)


def _build_comparison_section(comparison: ModelComparison, model: PersonalizedModel) -> reporting.Section:
    detections, shared = comparison.detections, comparison.detections[SHARED]
    columns = ["AUPRC", "AUC", f"Recall with {_ALERT_BUDGET:.0%} of rows flagged"]

    def list_rows(results: dict[str, Detection] | dict[str, DetectionMetrics]) -> Sequence[Sequence[reporting.Cell]]:
        return [
            (name.capitalize().replace(" - ", " − "), result.auprc, result.auc, result.at(_ALERT_BUDGET).recall)
            for name, result in results.items()
        ]

    bars = reporting.Bars.from_estimates("", [result.auprc for result in detections.values()])
    lines = [
        reporting.Line(name.capitalize(), result.pr_curve.recall, result.pr_curve.precision)
        for name, result in detections.items()
    ]
    charts: list[reporting.Chart] = [
        reporting.BarChart("AUPRC", [name.capitalize() for name in detections], [bars], value_label="AUPRC"),
        reporting.LineChart("Precision against recall", lines, x_label="Recall", y_label="Precision", x_range=(0, 1)),
    ]
    sides = " Each side of a payment counts as a row." if count_sides(model.schema) > 1 else ""
    return reporting.Section(
        "Comparison",
        [
            reporting.Text(
                f"The test rows are {'the latest' if model.roles.time else 'a random'} fifth of the table: "
                f"{shared.rows:,} rows, {shared.positives:,} of them positive. The selection did not read them, and "
                "the trees compared here were fitted to the other rows. The own model is XGBoost on this bank's rows, "
                f"with every feature of the personalized candidates and without the shared model.{sides}"
            ),
            reporting.TableBlock(["Model", *columns], list_rows(detections)),
            reporting.TableBlock(["Difference", *columns], list_rows(comparison.differences), "Paired differences"),
            reporting.ChartRow(charts),
            reporting.Text(
                f"Intervals are 95%, from a bootstrap that resamples by {model.roles.cluster_name}. They cover the "
                "choice of test rows, not the noise of training. If the test rows also trained the release, the shared "
                "and personalized results can be optimistic. Laundering that this bank never labelled is not measured."
            ),
        ],
    )


def _build_selection_section(model: PersonalizedModel, selection: Selection) -> reporting.Section:
    order = "in time order" if model.roles.time else f"in a random order by {model.roles.cluster_name}"
    blocks: list[reporting.Block] = [
        reporting.Text(
            f"For this number of positives, the default is {selection.default.name}. Another candidate replaces it "
            "if its gain in validation exceeds one standard error. The stored trees are fitted to all rows, and so to "
            "twice the labels, so a candidate that gives trees less weight must also gain 15% of the default's AUPRC."
        )
    ]
    if not model.roles.time:
        blocks.append(reporting.Text("No time column is declared, so the results do not reflect drift over time."))
    if selection.scores:
        selected = reporting.Badge("selected", "pass")
        rows: list[Sequence[reporting.Cell]] = [
            (
                (score.name, selected) if score.name == selection.candidate.name else score.name,
                score.auprc,
                score.gain,
                score.standard_error,
            )
            for score in selection.scores
        ]
        caption = f"Validation on {len(selection.validation_rows):,} rows {order}, by trees fitted to earlier rows"
        formats = {"AUPRC": ".3f", "Gain over the default": "+.3f", "Standard error": ".3f"}
        blocks.append(reporting.TableBlock(["Candidate", *formats], rows, caption, formats=formats))
    else:
        blocks.append(
            reporting.Text(
                f"The default was kept, because validation needs positives of at least {MIN_VALIDATION_CLUSTERS} "
                f"{model.roles.cluster_name}s, and both classes in the rows before them."
            )
        )
    return reporting.Section("Selection", blocks)


def _build_feature_section(model: PersonalizedModel) -> reporting.Section:
    if not model.local_inputs:
        return reporting.Section("Local features", [reporting.Text("The model reads only the shared model's inputs.")])
    names = "; ".join(name.removeprefix("Local: ") for name in model.local_inputs)
    usage = f"The model stores its latest {len(model.context):,} rows for them. Supply later rows as history."
    if any("positive rate" in name for name in model.local_inputs):
        usage += (
            f" Include their labels, each of which counts as known {model.label_delay_days:g} days after its row. "
            "The labels of scored rows are never read."
        )
    paragraphs = (f"Besides the shared model's inputs, the trees read: {names}.", usage)
    return reporting.Section("Local features", [reporting.Text(paragraph) for paragraph in paragraphs])

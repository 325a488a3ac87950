"""The reports of `dpxfin explain`: reasons for single rows, and a cohort's noised importance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from dpxfin.datasets.features.extraction import MISSING
from dpxfin.datasets.schema import Column
from dpxfin.spec.arrays import Vector
from dpxfin.validation import reporting
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.reporting.charts import MAX_LABEL_LENGTH

_MAX_CHARTED_INPUTS = 20
_MAX_CHARTED_REASONS = 7
_LOG_USD_SUFFIX = " (ln USD)"  # ends the name of AMLworld's amount
_MAX_LOG_USD = 100  # keeps expm1 from overflowing


@dataclass(frozen=True)
class ExplainedRow:
    """One row to chart.

    Attributes:
        number: The row's number in the table, from 1.
        margin: Its log-odds.
        values: Its raw features.
        attributions: The Shapley value of each raw feature.
    """

    number: int
    margin: float
    values: Vector
    attributions: Vector


def build_reasons_report(
    inputs: Sequence[Column],
    importance: Vector,
    top_rows: Sequence[ExplainedRow],
    *,
    base: float,
    findings: Sequence[reporting.Cell],
    card: reporting.Section,
    provenance: reporting.Provenance,
) -> reporting.Report:
    """Build the internal report on the highest-scoring rows and the overall importance.

    Args:
        inputs: The model's input columns.
        importance: Each input's mean absolute attribution.
        top_rows: The rows to chart.
        base: The margin at the background.
        findings: The statements for the top of the page.
        card: The model's privacy card.
        provenance: The command and versions.
    """
    sections = [*build_reasons_sections(inputs, importance, top_rows, base=base), _annotate_card(card)]
    top_index = int(importance.argmax())
    verdict = reporting.Conclusion(f"The input that moves these scores most is {inputs[top_index].name}.")
    return reporting.Report("Reasons for the scores", verdict, findings, sections, provenance, banner=INTERNAL)


def build_reasons_sections(
    inputs: Sequence[Column], importance: Vector, top_rows: Sequence[ExplainedRow], *, base: float
) -> tuple[reporting.Section, reporting.Section]:
    """Build the sections on `top_rows` and on the `importance` of `inputs`. `base` is the background's margin."""
    order = np.argsort(-importance, kind="stable")[:_MAX_CHARTED_INPUTS]
    names = [inputs[index].name for index in order]
    importance_chart = reporting.BarChart(
        "Mean absolute attribution",
        names,
        [reporting.Bars("Exact", importance[order])],
        value_label="Log-odds",
        horizontal=True,
        caption="This is exact, so it stays inside the bank. --cohort gives a noised version that may leave it.",
    )
    note = reporting.Text(f"A row's bars and the base, {base:.3f}, sum to its margin: the log-odds of its score.")
    return (
        reporting.Section("Highest scores", [note, *(_build_row_chart(inputs, row) for row in top_rows)]),
        reporting.Section("All explained rows", [importance_chart]),
    )


def _build_row_chart(inputs: Sequence[Column], row: ExplainedRow) -> reporting.BarChart:
    order = np.argsort(-np.abs(row.attributions), kind="stable")
    top_indices, other_indices = order[:_MAX_CHARTED_REASONS], order[_MAX_CHARTED_REASONS:]
    names = [_format_label(*_describe_input(inputs[index], row.values[index])) for index in top_indices]
    attributions = row.attributions[top_indices]
    if len(other_indices):
        names, attributions = (
            [*names, "All other inputs"],
            np.append(attributions, row.attributions[other_indices].sum()),
        )
    return reporting.BarChart(
        f"Row {row.number:,}: score {expit(row.margin):.3g}",
        names,
        [
            reporting.Bars("Lowers the score", attributions.clip(max=0)),
            reporting.Bars("Raises the score", attributions.clip(min=0)),
        ],
        value_label="Log-odds",
        horizontal=True,
        stacked=True,
    )


def _describe_input(column: Column, value: float) -> tuple[str, str]:
    """Return an input's display name and value. Undeclared text is hashed, so its value is empty."""
    name = column.name.removesuffix(_LOG_USD_SUFFIX)
    if value < MISSING / 2:
        return name, "missing"
    if column.kind != "number":
        return name, (*column.categories, "other")[int(value)] if column.categories else ""
    if name != column.name and value < _MAX_LOG_USD:
        return name, f"{_format_value(float(np.expm1(value)))} USD"
    if column.knots == (0, 1) and value in (0, 1):
        return name, "yes" if value else "no"
    return column.name, _format_value(value)


def _format_value(value: float) -> str:
    if 0 < abs(value) < 0.01 or abs(value) >= 1e12:
        return f"{value:.3g}"
    return f"{value:,.{0 if abs(value) >= 1000 else 2}f}".removesuffix(".00")


def _format_label(name: str, value: str) -> str:
    """Truncate the name, since a chart would truncate the label's end, which holds the value."""
    suffix = f": {value}" if value else ""
    max_name_length = max(MAX_LABEL_LENGTH - len(suffix), MAX_LABEL_LENGTH // 2)
    return (name if len(name) <= max_name_length else f"{name[: max_name_length - 1]}…") + suffix


def _annotate_card(card: reporting.Section) -> reporting.Section:
    return card.with_note(
        "This is the model's own card. It covers the rows that trained it, and not the explained rows."
    )


def build_cohort_report(
    names: Sequence[str],
    sums: Vector,
    noise_std: float,
    findings: Sequence[reporting.Cell],
    card: reporting.Section,
    provenance: reporting.Provenance,
) -> reporting.Report:
    """Build the report on a cohort's noised importance.

    Args:
        names: The input names, in descending order of `sums`.
        sums: The noised sums of absolute attributions.
        noise_std: The noise standard deviation of each sum.
        findings: The statements for the top of the page.
        card: The model's privacy card.
        provenance: The command and versions.
    """
    top_sums, half_width = sums[:_MAX_CHARTED_INPUTS], 1.96 * noise_std
    chart = reporting.BarChart(
        "Noised sum of absolute attributions",
        names[:_MAX_CHARTED_INPUTS],
        [reporting.Bars("Noised sum", top_sums, top_sums - half_width, top_sums + half_width)],
        value_label="Log-odds, summed over the rows",
        horizontal=True,
        caption="The 95% intervals cover the noise alone. Inputs whose intervals overlap may be in the wrong order.",
    )
    is_significant = sums[0] > 4 * noise_std
    verdict = (
        f"The input that ranks first is {names[0]}."
        if is_significant
        else "The noise is too large to rank the inputs. Explain more rows."
    )
    sections = [
        reporting.Section("Importance", [chart]),
        _annotate_card(card),
        reporting.Section("The mechanism", [reporting.FormulaCard("EXP-4")]),
    ]
    return reporting.Report("Importance over a cohort", reporting.Conclusion(verdict), findings, sections, provenance)

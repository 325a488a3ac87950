"""Rendering a report as one HTML file that needs no network and runs no script."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from numbers import Integral, Real
from pathlib import Path

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined

from dpxfin.runtime.files import require_new_path, write_atomically
from dpxfin.spec.traceability import trace
from dpxfin.validation.reporting.blocks import (
    Badge,
    ChartRow,
    Facts,
    FormulaCard,
    InlineCode,
    Link,
    Report,
    Section,
    TableBlock,
    Text,
)
from dpxfin.validation.reporting.results import to_json
from dpxfin.validation.statistics import Estimate

# The names by which the templates tell values apart.
_TEMPLATE_KINDS: dict[str, type | tuple[type, ...]] = {
    "bool": (bool, np.bool_),
    "number": Real,
    "parts": (tuple, list),
    "estimate": Estimate,
    "badge": Badge,
    "link": Link,
    "code": InlineCode,
    "text": Text,
    "facts": Facts,
    "table": TableBlock,
    "formula_card": FormulaCard,
    "chart_row": ChartRow,
}


def render(report: Report) -> str:
    """Return `report` as an HTML document.

    Raises:
        ValueError: A chart's data is inconsistent, or a formula id is unknown.
    """
    page = (
        _create_environment()
        .get_template("report.html")
        .render(report=report, anchors=_assign_anchors(report.sections))
    )
    return page.encode(errors="backslashreplace").decode()  # a file name may hold bytes that are not UTF-8


def write_report(directory: str | Path, report: Report, results: object, *, overwrite: bool = False) -> Path:
    """Write results.json and report.html, each atomically.

    Args:
        directory: The output directory.
        report: The page to render.
        results: The value to serialize as JSON.
        overwrite: Whether existing files may be replaced.

    Returns:
        The path of report.html.

    Raises:
        ValueError: `directory` is a file, or an output exists without `overwrite`.
    """
    output_directory = Path(directory)
    if output_directory.exists() and not output_directory.is_dir():
        raise ValueError(f"{output_directory} is a file. Give a directory for the report.")
    results_path, page_path = output_directory / "results.json", output_directory / "report.html"
    for path in (results_path, page_path):
        require_new_path(path, overwrite=overwrite)
    data, page = to_json(results), render(report)  # both first, so that a failure writes neither
    write_atomically(results_path, data)
    write_atomically(page_path, page)
    return page_path


def format_number(value: float, format_spec: str = "") -> str:
    """Format `value` by `format_spec`, or by default with integers in full and four significant digits otherwise.

    >>> [format_number(value) for value in (1234567, 0.91524, 1e-8, float("inf"))]
    ['1,234,567', '0.9152', '1e-08', '∞']
    """
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if format_spec:
        return format(value, format_spec)
    return f"{value:,.0f}" if isinstance(value, Integral) or 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _choose_estimate_format(estimate: Estimate) -> str:
    """Return a format with three decimals, or more if the interval's ends need them to differ."""
    width = estimate.high - estimate.low
    if not 0 < width < math.inf:
        return ""
    decimals = 1 - math.floor(math.log10(width))
    return ".3g" if decimals > 6 and abs(estimate.value) < 1e-4 else f",.{min(8, max(decimals, 3 * (width < 1)))}f"


def _classify_value(value: object) -> str:
    return next((kind for kind, value_type in _TEMPLATE_KINDS.items() if isinstance(value, value_type)), "other")


def _find_numeric_columns(table: TableBlock) -> list[bool]:
    return [
        any(_classify_value(row[column]) in ("number", "estimate") for row in table.rows)
        for column in range(len(table.columns))
    ]


def _assign_anchors(sections: Sequence[Section]) -> list[str]:
    anchors: list[str] = []
    for section in sections:
        anchor = section.anchor or re.sub(r"\W+", "-", section.title.lower()).strip("-") or "section"
        while anchor in (*anchors, "provenance"):
            anchor += "-again"
        anchors.append(anchor)
    return anchors


@cache
def _create_environment() -> Environment:
    from dpxfin.validation.reporting import charts, svg  # matplotlib takes half a second to import

    environment = Environment(
        loader=FunctionLoader(lambda name: (files(__package__) / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        draw=charts.draw_chart,
        equations=svg.render_equations,
        estimate_format=_choose_estimate_format,
        kind=_classify_value,
        number=format_number,
        numeric_columns=_find_numeric_columns,
        pairs=lambda items: items.items() if isinstance(items, Mapping) else items,
        setting=lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        trace=trace,
    )
    return environment

"""The report layer: renders typed blocks as one offline HTML page, and results as JSON.

>>> table = TableBlock(["Bank", "ε", "Check"], [["North", 0.98, Badge("pass", "pass")]])
>>> report = Report(
...     "Privacy spent",
...     Conclusion("Every bank is within its budget.", "pass"),
...     findings=[("The largest ε is", 0.98, Link("(details)", "banks"))],
...     sections=[Section("Banks", [table, FormulaCard("STA-1")])],
...     provenance=Provenance.capture(["dpxfin", "verify", "run"]),
... )
>>> '<section id="banks">' in render(report)
True
"""

from dpxfin.validation.reporting.blocks import (
    Badge,
    BarChart,
    Bars,
    Block,
    Cell,
    Chart,
    ChartRow,
    Conclusion,
    Facts,
    FormulaCard,
    HeatMap,
    InlineCode,
    Line,
    LineChart,
    Link,
    ReferenceLine,
    Report,
    Section,
    TableBlock,
    Text,
    Tone,
)
from dpxfin.validation.reporting.page import format_number, render, write_report
from dpxfin.validation.reporting.provenance import Provenance
from dpxfin.validation.reporting.results import to_json

__all__ = [
    "Badge",
    "BarChart",
    "Bars",
    "Block",
    "Cell",
    "Chart",
    "ChartRow",
    "Conclusion",
    "Facts",
    "FormulaCard",
    "HeatMap",
    "InlineCode",
    "Line",
    "LineChart",
    "Link",
    "Provenance",
    "ReferenceLine",
    "Report",
    "Section",
    "TableBlock",
    "Text",
    "Tone",
    "format_number",
    "render",
    "to_json",
    "write_report",
]

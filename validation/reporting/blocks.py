"""The building blocks of a report. Every string is plain text, never HTML or LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from numpy.typing import ArrayLike

from dpxfin.validation.reporting.provenance import Provenance
from dpxfin.validation.statistics import Estimate

Tone = Literal["pass", "fail", "review", "neutral"]


@dataclass(frozen=True)
class Badge:
    """A short status `text`, shown with the color and symbol of its `tone`."""

    text: str
    tone: Tone = "neutral"

    @classmethod
    def from_outcome(cls, passed: bool, if_passed: str, if_failed: str) -> "Badge":
        """Return a passing badge with the text `if_passed`, or a failing one with `if_failed`."""
        return cls(if_passed, "pass") if passed else cls(if_failed, "fail")


@dataclass(frozen=True)
class Link:
    """A link within the page: to a section's anchor, or to a formula card by its id."""

    text: str
    anchor: str


@dataclass(frozen=True)
class InlineCode:
    """Text in a fixed-width face, such as a path or a command."""

    text: str


Value = str | int | float | Estimate | Badge | Link | InlineCode | None
Cell = Value | tuple[Value, ...]  # the parts of a tuple are joined with spaces


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: Cell


@dataclass(frozen=True)
class Facts:
    """Labels and their values, as a mapping or as pairs."""

    items: Mapping[str, Cell] | Sequence[tuple[str, Cell]]


@dataclass(frozen=True)
class TableBlock:
    """A table.

    Attributes:
        columns: The column titles.
        rows: One cell per column for each row.
        caption: The text above the table.
        formats: Format specifications by column title, such as {"Recall": ".1%"}.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    _: KW_ONLY
    formats: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        for row_number, row in enumerate(self.rows, start=1):
            if len(row) != len(self.columns):
                raise ValueError(f"Row {row_number} has {len(row)} cells, but the columns are {list(self.columns)}.")


@dataclass(frozen=True)
class Line:
    """One curve, with a band if `low` and `high` are given."""

    label: str
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    @classmethod
    def from_estimates(cls, label: str, x: ArrayLike, estimates: Sequence[Estimate], *, band: bool = True) -> "Line":
        """Build a line through `estimates` at `x`, with their intervals as a band if `band` is true."""
        y, low, high = (
            [estimate.value for estimate in estimates],
            [estimate.low for estimate in estimates],
            [estimate.high for estimate in estimates],
        )
        return cls(label, x, y, low, high) if band else cls(label, x, y)


@dataclass(frozen=True)
class ReferenceLine:
    """A dashed line at `value` on `axis`. On a bar chart it always uses the value axis."""

    label: str
    value: float
    axis: Literal["x", "y"] = "y"


@dataclass(frozen=True)
class LineChart:
    """A chart of curves.

    Attributes:
        title: The heading.
        lines: The curves.
        x_label: The x axis title.
        y_label: The y axis title.
        references: Dashed reference lines.
        log_x: Whether the x axis is logarithmic.
        log_y: Whether the y axis is logarithmic.
        x_range: The x limits, or None to fit the data.
        y_range: The y limits, or None to fit the data.
        caption: The text under the chart.
    """

    title: str
    lines: Sequence[Line]
    _: KW_ONLY
    x_label: str = ""
    y_label: str = ""
    references: Sequence[ReferenceLine] = ()
    log_x: bool = False
    log_y: bool = False
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    caption: str = ""


@dataclass(frozen=True)
class Bars:
    """One value for each category, with intervals if `low` and `high` are given."""

    label: str
    values: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    @classmethod
    def from_estimates(cls, label: str, estimates: Sequence[Estimate]) -> "Bars":
        """Build a series from one of `estimates` per category, with their intervals."""
        return cls(
            label,
            [estimate.value for estimate in estimates],
            [estimate.low for estimate in estimates],
            [estimate.high for estimate in estimates],
        )


@dataclass(frozen=True)
class BarChart:
    """A bar chart.

    Attributes:
        title: The heading.
        categories: The category labels.
        series: One or more series, each with one value per category.
        value_label: The value axis title.
        stacked: Whether the series are stacked instead of grouped.
        horizontal: Whether the bars are horizontal.
        references: Dashed reference lines.
        caption: The text under the chart.
    """

    title: str
    categories: Sequence[str]
    series: Sequence[Bars]
    _: KW_ONLY
    value_label: str = ""
    stacked: bool = False
    horizontal: bool = False
    references: Sequence[ReferenceLine] = ()
    caption: str = ""


@dataclass(frozen=True)
class HeatMap:
    """A grid of colored cells.

    Attributes:
        title: The heading.
        rows: The row labels.
        columns: The column labels.
        values: The cells, shape [rows, columns], with NaN for an empty cell.
        x_label: The x axis title.
        y_label: The y axis title.
        value_label: The color bar's title.
        levels: The name of each value of a discrete scale, or None for a continuous scale.
        caption: The text under the chart.
    """

    title: str
    rows: Sequence[str]
    columns: Sequence[str | int]
    values: ArrayLike
    _: KW_ONLY
    x_label: str = ""
    y_label: str = ""
    value_label: str = ""
    levels: Mapping[float, str] | None = None
    caption: str = ""


Chart = LineChart | BarChart | HeatMap


@dataclass(frozen=True)
class ChartRow:
    """Charts side by side."""

    charts: Sequence[Chart]


@dataclass(frozen=True)
class FormulaCard:
    """A formula of the specification, with its code and tests. Its anchor is its id."""

    id: str


Block = Text | Facts | TableBlock | Chart | ChartRow | FormulaCard


@dataclass(frozen=True)
class Section:
    """A titled part of a report.

    Attributes:
        title: The heading.
        blocks: The contents.
        anchor: The link target. By default it derives from the title: "Privacy card" gives "privacy-card".
        part: The heading of a larger part that begins with this section. In print, a part begins a new page.
    """

    title: str
    blocks: Sequence[Block]
    anchor: str = ""
    part: str = ""

    def __post_init__(self) -> None:
        for block in self.blocks:
            if not isinstance(block, Block):
                raise ValueError(f"{self.title}: a {type(block).__name__} is not a block. Wrap it in Text or a Table.")

    def with_note(self, note: str) -> "Section":
        """Return a copy that starts with the paragraph `note`."""
        return replace(self, blocks=[Text(note), *self.blocks])


@dataclass(frozen=True)
class Conclusion:
    """The report's conclusion in one sentence, colored by `tone`."""

    text: str
    tone: Tone = "neutral"


@dataclass(frozen=True)
class Report:
    """A whole page.

    Attributes:
        title: The heading.
        verdict: The conclusion.
        findings: The main results. About eight fit on the first screen.
        sections: The evidence.
        provenance: How to reproduce the report.
        banner: A notice above the title, such as that the report is internal.
    """

    title: str
    verdict: Conclusion
    findings: Sequence[Cell]
    sections: Sequence[Section]
    provenance: Provenance
    banner: str = ""

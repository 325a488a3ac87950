"""Drawing charts. Titles and legends are left to the page, where long names wrap."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from dpxfin.spec.arrays import Vector
from dpxfin.validation.reporting.blocks import BarChart, Chart, HeatMap, LineChart, ReferenceLine
from dpxfin.validation.reporting.svg import embed_svg, use_style

# Okabe and Ito's palette for colour-blind readers. Lines also differ in dashes, for printing in grey.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222")
_DASHES: tuple[tuple[float, ...], ...] = ((), (5, 1.5), (1.2, 1.2), (5, 1.2, 1.2, 1.2), (2.5, 1.5))
_REFERENCE_DASHES = ((4, 3), (1, 2), (8, 2, 1, 2))
_GRAY = "#59636e"
_PAGE_INCHES = 9.6
_SHORT_LABEL_LENGTH = 28
MAX_LABEL_LENGTH = 72  # for a horizontal bar chart of full page width
MAX_CELLS = 20_000
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa4af",
    "axes.labelcolor": "#1f2933",
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "xtick.color": _GRAY,
    "ytick.color": _GRAY,
}


@dataclass(frozen=True)
class LegendEntry:
    """One legend entry: a line with the pattern `dashes`, or a filled box if that is None."""

    label: str
    color: str
    dashes: tuple[float, ...] | None = None


@dataclass(frozen=True)
class RenderedChart:
    """A chart's inline `svg`, and the `legend` that the page prints under it."""

    svg: Markup
    legend: list[LegendEntry]


def draw_chart(chart: Chart, column_count: int = 1) -> RenderedChart:
    """Render `chart` for a row of `column_count` charts.

    Raises:
        ValueError: The chart's arrays have inconsistent shapes, or a heat map is too large or has an unnamed level.
    """
    width = _PAGE_INCHES / column_count
    with use_style(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser sets the text, in its own fonts
        chart_figure = Figure(figsize=(width, _compute_height(chart)), layout="tight")
        axes = chart_figure.add_subplot()
        match chart:
            case LineChart():
                legend = _draw_lines(axes, chart)
            case BarChart():
                legend = _draw_bars(axes, chart, width)
            case HeatMap():
                legend = _draw_heat_map(axes, chart, width)
        buffer = io.StringIO()
        chart_figure.savefig(buffer, format="svg")
    return RenderedChart(embed_svg(buffer.getvalue(), chart.title), [entry for entry in legend if entry.label])


def _compute_height(chart: Chart) -> float:
    if isinstance(chart, BarChart) and chart.horizontal:
        bars = 1 if chart.stacked else len(chart.series)
        return float(np.clip(0.9 + len(chart.categories) * (0.14 + 0.12 * bars), 1.8, 12))
    if isinstance(chart, HeatMap):
        return float(np.clip(0.9 + 0.22 * len(chart.rows), 3.1, 9))
    return 3.1


def _draw_lines(axes: Axes, chart: LineChart) -> list[LegendEntry]:
    legend, is_integer_x = [], True
    for index, line in enumerate(chart.lines):
        x = _to_finite_array(line.x, (np.size(line.x),), chart, line.label)
        color, dashes = _COLORS[index % len(_COLORS)], _DASHES[index % len(_DASHES)]
        y = _to_finite_array(line.y, x.shape, chart, line.label)
        axes.plot(x, y, color=color, linestyle=(0, dashes), lw=1.6, marker="o" if len(x) <= 12 else "", ms=3.5)
        if line.low is not None and line.high is not None:
            low, high = (_to_finite_array(end, x.shape, chart, line.label) for end in (line.low, line.high))
            axes.fill_between(x, low, high, color=color, alpha=0.16, lw=0)
        is_integer_x &= bool(np.all(x == np.round(x)))
        legend.append(LegendEntry(line.label, color, dashes))
    legend += _draw_references(axes, chart.references)
    for name, log, limits in (("x", chart.log_x, chart.x_range), ("y", chart.log_y, chart.y_range)):
        if log:
            axes.set(**{f"{name}scale": "log"})
        if limits:
            axes.set(**{f"{name}lim": limits})
    _format_numeric_axis(axes.xaxis, is_integer=is_integer_x)
    _format_numeric_axis(axes.yaxis)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid()
    return legend


def _draw_bars(axes: Axes, chart: BarChart, width: float) -> list[LegendEntry]:
    positions, legend = np.arange(len(chart.categories)), []
    thickness = 0.72 / (1 if chart.stacked else max(1, len(chart.series)))
    positive_totals, negative_totals = np.zeros(len(positions)), np.zeros(len(positions))
    bar: Any = axes.barh if chart.horizontal else axes.bar
    draw_interval = axes.hlines if chart.horizontal else axes.vlines
    for index, series in enumerate(chart.series):
        values = _to_finite_array(series.values, positions.shape, chart, series.label)
        centers = positions + (0 if chart.stacked else thickness * (index - (len(chart.series) - 1) / 2))
        base = np.where(values < 0, negative_totals, positive_totals)
        color = _COLORS[index % len(_COLORS)]
        bar(centers, values, thickness, base, color=color, edgecolor="white", linewidth=0.6)
        if series.low is not None and series.high is not None:
            low, high = (
                base + _to_finite_array(end, positions.shape, chart, series.label) for end in (series.low, series.high)
            )
            draw_interval(centers, low, high, color="#111111", lw=1.2)
        if chart.stacked:
            positive_totals, negative_totals = (
                positive_totals + np.fmax(values, 0),
                negative_totals + np.fmin(values, 0),
            )
        legend.append(LegendEntry(series.label, color))
    category_axis, value_axis = (axes.yaxis, axes.xaxis) if chart.horizontal else (axes.xaxis, axes.yaxis)
    legend += _draw_references(axes, chart.references, "x" if chart.horizontal else "y")
    length = MAX_LABEL_LENGTH if chart.horizontal and width == _PAGE_INCHES else _SHORT_LABEL_LENGTH
    _format_category_axis(category_axis, positions, chart.categories, None if chart.horizontal else width, length)
    category_axis.set_inverted(chart.horizontal)
    _format_numeric_axis(value_axis)
    value_axis.set_label_text(chart.value_label)
    value_axis.grid(True)
    return legend


def _draw_heat_map(axes: Axes, chart: HeatMap, width: float) -> list[LegendEntry]:
    values = _to_finite_array(chart.values, (len(chart.rows), len(chart.columns)), chart, "values")
    if not 0 < values.size <= MAX_CELLS:
        raise ValueError(f"{chart.title}: a heat map draws 1 to {MAX_CELLS:,} cells, not {values.size:,}.")
    scale, legend = mpl.colormaps["cividis"], []
    grid: dict[str, Any] = {"edgecolors": "white" if max(values.shape) <= 60 else "face", "linewidth": 0.5}
    if chart.levels:
        levels = sorted(chart.levels)
        matches = np.isclose(values[..., None], levels)
        unnamed = values[~matches.any(axis=-1) & ~np.isnan(values)]
        if unnamed.size:
            raise ValueError(f"{chart.title}: the value {unnamed[0]:g} is not among the levels {levels}.")
        colors = [to_hex(scale(fraction)) for fraction in np.linspace(0.05, 0.95, len(levels)).tolist()]
        steps = np.where(np.isnan(values), np.nan, matches.argmax(axis=-1))
        axes.pcolormesh(steps, cmap=ListedColormap(colors), vmin=-0.5, vmax=len(levels) - 0.5, **grid)
        legend = [LegendEntry(chart.levels[level], color) for level, color in zip(levels, colors, strict=True)]
    else:
        bar: Any = axes.figure.colorbar(axes.pcolormesh(values, cmap=scale.resampled(48), **grid), pad=0.02)
        bar.set_label(chart.value_label)
        bar.solids.set(rasterized=False, edgecolor="face")
        bar.outline.set_visible(False)
    _format_category_axis(axes.xaxis, np.arange(len(chart.columns)) + 0.5, chart.columns, width)
    _format_category_axis(axes.yaxis, np.arange(len(chart.rows)) + 0.5, chart.rows, None)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    return legend


def _draw_references(
    axes: Axes, references: Sequence[ReferenceLine], axis: Literal["x", "y"] | None = None
) -> list[LegendEntry]:
    legend = []
    for index, reference in enumerate(references):
        dashes = _REFERENCE_DASHES[index % len(_REFERENCE_DASHES)]
        draw_line = axes.axvline if (axis or reference.axis) == "x" else axes.axhline
        draw_line(reference.value, color=_GRAY, lw=1, linestyle=(0, dashes))
        legend.append(LegendEntry(reference.label, _GRAY, dashes))
    return legend


def _format_numeric_axis(axis: Axis, *, is_integer: bool = False) -> None:
    if axis.get_scale() == "log":
        low, high = sorted(axis.get_view_interval())
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,), numticks=8))
        axis.set_minor_locator(NullLocator())
    else:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_integer))
    # matplotlib's own labels for a log axis are mathtext, which is switched off so that names stay text.
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value + 0.0:,.8g}".replace("-", "−")))


def _format_category_axis(
    axis: Axis,
    positions: ArrayLike,
    names: Sequence[str | int],
    inches: float | None,
    length: int = _SHORT_LABEL_LENGTH,
) -> None:
    """Label categories, slanting names that would collide across `inches`, and thinning a long or numbered run."""
    labels = [" ".join(str(name).split()) for name in names]
    labels = [label if len(label) <= length else label[: length - 1] + "…" for label in labels]
    numbered = inches is not None and all(label.isdigit() for label in labels)
    max_labels = 60 if inches is None else int(inches * (2.5 if numbered else 5))
    step = max(1, -(-len(labels) // max_labels))
    visible_labels = labels[::step]
    axis.set_ticks(np.asarray(positions)[::step], visible_labels)
    axis.set_tick_params(length=0)
    if (
        inches is not None
        and len(visible_labels) * (max(map(len, visible_labels), default=0) + 1) * 0.07 > inches - 0.7
    ):
        for label in axis.get_ticklabels():
            label.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")


def _to_finite_array(values: ArrayLike, shape: tuple[int, ...], chart: Chart, label: str) -> Vector:
    """Check the shape of `values`, and replace infinities by NaN, which is drawn as a gap."""
    array = np.asarray(values, dtype=np.float64)
    if array.shape != shape:
        raise ValueError(f"{chart.title}: {label!r} has values of shape {array.shape}, but {shape} is needed.")
    return np.where(np.isfinite(array), array, np.nan)

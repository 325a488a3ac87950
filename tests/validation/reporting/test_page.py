import json
import shlex
from dataclasses import replace

import matplotlib as mpl
import numpy as np
import pytest

from dpxfin.spec.traceability import trace
from dpxfin.validation.reporting import (
    Badge,
    BarChart,
    Bars,
    ChartRow,
    Conclusion,
    Facts,
    FormulaCard,
    HeatMap,
    InlineCode,
    Line,
    LineChart,
    Link,
    Provenance,
    ReferenceLine,
    Report,
    Section,
    TableBlock,
    Text,
    render,
    write_report,
)
from dpxfin.validation.statistics import Estimate

SCRIPT = "<script>alert(1)</script>"
NAMES = [SCRIPT, "$x_$", '"><img src=x>', '_a id="b" url(#c)']


def build_report(*blocks, name="Title"):
    provenance = Provenance(name, {name: name}, {name: name})
    return Report(name, Conclusion(name, "fail"), [name], [Section(name, blocks)], provenance, banner=name)


@pytest.fixture(scope="module")
def markup_report():
    """Every kind of block, with markup wherever text can go."""
    lines = [Line(name, [1, 10], [1, 2], [0.5, 1], [2, np.inf]) for name in NAMES]
    bars = [Bars.from_estimates(name, [Estimate(1, 0, 2)] * 4) for name in NAMES]
    cells = [
        SCRIPT,
        Badge(SCRIPT, "pass"),
        Link(SCRIPT, "STA-1"),
        (InlineCode(SCRIPT), Estimate(1, 0, 2, method=NAMES[2])),
    ]
    return build_report(
        Text(SCRIPT),
        Facts(dict(zip(NAMES, cells, strict=True))),
        TableBlock(NAMES, [cells], SCRIPT),
        LineChart(NAMES[2], lines, x_label="$x_$", log_x=True, references=[ReferenceLine(SCRIPT, 1)], caption=SCRIPT),
        ChartRow([BarChart(SCRIPT, NAMES, bars), BarChart(SCRIPT, NAMES, bars, stacked=True, horizontal=True)]),
        HeatMap(SCRIPT, NAMES, NAMES, np.eye(4), value_label="$x_$"),
        FormulaCard("sta-1"),
        name=SCRIPT,
    )


def test_browser_shows_user_text_literally_and_loads_nothing(markup_report, tmp_path, open_in_browser):
    page = open_in_browser(write_report(tmp_path, markup_report, {}))
    assert page.tags.count("figure") == 4
    assert not {"script", "img", "link", "iframe", "image"} & set(page.tags)
    assert not page.external
    assert all(page.text.count(name) >= 9 for name in NAMES)  # 2 tables, 3 legends and 4 axes
    assert len(page.ids) == len(set(page.ids))
    assert {address[1:] for address in page.addresses} <= set(page.ids)


def test_browser_check_detects_unescaped_markup(tmp_path, open_in_browser):
    (tmp_path / "bad.html").write_text("<style>p{background:url(a.png)}</style><script></script><img src=b.png>")
    page = open_in_browser(tmp_path / "bad.html")
    assert "script" in page.tags
    assert page.external == ["a.png", "b.png"]


def test_page_starts_with_banner_verdict_and_findings(parse_page):
    report = replace(build_report(Text("evidence")), banner="Internal", verdict=Conclusion("Sound"), findings=["First"])
    text = parse_page(render(report).split("<body>")[1]).text
    assert text.split()[:4] == ["Internal", "Title", "Sound", "First"]


@pytest.mark.parametrize(
    ("cell", "expected_text"),
    [
        (np.int64(1234567), "1,234,567"),
        (np.float32(0.25), "0.25"),
        (1e-8, "1e-08"),
        (np.nan, "n/a"),
        (None, "–"),
        (np.True_, "yes"),
        (Estimate(0.9152, 0.9, 0.93), "0.915 [0.900, 0.930]"),
        (Estimate(0.00123, 0.00101, 0.00156), "0.00123 [0.00101, 0.00156]"),
        (Estimate(2e-9, 1e-9, 3e-9), "2e-09 [1e-09, 3e-09]"),
        (Estimate(0.9, -np.inf, np.inf), "0.9 [-∞, ∞]"),
        (("AUC", 0.5), "AUC 0.5"),
    ],
)
def test_cells_are_formatted_by_type(cell, expected_text, parse_page):
    assert (
        f"|{expected_text}|" in parse_page(render(build_report(TableBlock(["a", "b", "c"], [["|", cell, "|"]])))).text
    )


def test_table_column_uses_its_format(parse_page):
    table = TableBlock(["Recall"], [[Estimate(0.5, 0.4, 0.625)]], formats={"Recall": ".1%"})
    assert "50.0% [40.0%, 62.5%]" in parse_page(render(build_report(table))).text


def test_formula_card_shows_code_and_tests(parse_page):
    page, formula_trace = parse_page(render(build_report(FormulaCard("STA-11")))), trace("STA-11")
    assert "svg" in page.tags
    for expected_text in (
        formula_trace.formula.assumptions,
        str(formula_trace.code[0]),
        formula_trace.code[0].source,
        formula_trace.tests[0].name,
    ):
        assert expected_text in page.text


def test_render_is_isolated_from_user_matplotlib_settings():
    report = build_report(HeatMap("Tiers", ["a"], [1, 2], [[0.2, np.nan]], levels={0.2: "Low", 1: "Full"}))
    expected = render(report)
    with mpl.rc_context({"text.usetex": True, "axes.facecolor": "red"}):
        assert render(report) == expected
        assert mpl.rcParams["text.usetex"]


@pytest.mark.parametrize(
    "chart",
    [LineChart("Empty", []), LineChart("Empty", [Line("a", [1], [np.nan])], log_y=True), BarChart("Empty", [], [])],
)
def test_empty_chart_renders(chart, parse_page):
    assert "figure" in parse_page(render(build_report(chart))).tags


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda: TableBlock(["a", "b"], [[1]]), "Row 1 has 1 cells"),
        (lambda: LineChart("Loss", [Line("a", [1, 2], [1])]), "Loss: 'a'"),
        (lambda: HeatMap("Tiers", ["a"], [1], [[3]], levels={1: "one"}), "not among the levels"),
        (lambda: FormulaCard("STA-999"), "No formula"),
        (lambda: "a bare string", "not a block"),
    ],
)
def test_invalid_block_is_named_and_nothing_is_written(block, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_report(tmp_path, build_report(block()), {})
    assert not list(tmp_path.iterdir())


def test_write_report_replaces_files_only_with_overwrite(tmp_path):
    write_report(tmp_path, build_report(), {"run": 1})
    with pytest.raises(ValueError, match="already exists"):
        write_report(tmp_path, build_report(), {"run": 2})
    assert json.loads((tmp_path / "results.json").read_text()) == {"run": 1}
    write_report(tmp_path, build_report(), {"run": 2}, overwrite=True)
    assert json.loads((tmp_path / "results.json").read_text()) == {"run": 2}


def test_recorded_command_round_trips_through_shell():
    arguments = ["dpxfin", "train", "bank's $data; 1.csv"]
    provenance = Provenance.capture(arguments, {"epsilon": np.float64(1)})
    assert shlex.split(provenance.command) == arguments
    assert provenance.settings == {"epsilon": 1.0}
    assert provenance.versions["numpy"] == np.__version__

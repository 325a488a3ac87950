"""The robustness study's report."""

from collections.abc import Sequence

from dpxfin.federation.settings import Method
from dpxfin.validation import reporting as report
from dpxfin.validation.attacks.byzantine import Scenario
from dpxfin.validation.notices import SEEDED
from dpxfin.validation.studies.claims import build_claims_table
from dpxfin.validation.studies.robustness.claims import RobustnessResults
from dpxfin.validation.studies.robustness.settings import (
    ATTACKER_COUNT,
    BANK_COUNT,
    DEFAULT_JOB,
    MAX_HONEST_AUC_LOSS,
    METHODS,
)


def build_report(
    results: RobustnessResults, scenarios: Sequence[Scenario], provenance: report.Provenance
) -> report.Report:
    """Build the report of `results`, with a description of the `scenarios` and the study's `provenance`."""
    missed = [target for target in results.targets if not target.met]
    paper = [cell for cell in results.cells if cell.method == "dpxfin"]
    beaten = [cell for cell in results.cells if cell.behind.high < 0 and cell.behind.value < -MAX_HONEST_AUC_LOSS]
    verdict = (
        f"The server meets {len(results.targets) - len(missed)} of {len(results.targets)} targets, and dpxfin-robust "
        f"has a higher mean AUC than the paper's rule in "
        f"{sum(cell.behind.value > 0 for cell in paper)} of {len(paper)} cases."
    )
    findings: list[report.Cell] = [
        f"{results.data}; {results.rounds} rounds at ε = {results.epsilon:.2f}; 95% intervals over "
        f"{len(results.seeds)} seeds. Seeded runs carry no guarantee.",
        *(("Missed:", f"{target.claim}. Measured", f"{target.measured:+.3f}") for target in missed),
        f"Another aggregator is ahead by more than {MAX_HONEST_AUC_LOSS}, with an interval that excludes 0: "
        + ("; ".join(f"{cell.method} ({cell.layout}, {cell.scenario})" for cell in beaten) or "nowhere")
        + ".",
    ]
    sections = [
        *(_build_layout_section(layout, results) for layout in dict.fromkeys(cell.layout for cell in results.cells)),
        report.Section("Targets", [build_claims_table(target.build_claim() for target in results.targets)]),
        report.Section("Scenarios", [report.Facts({scenario.name: scenario.description for scenario in scenarios})]),
        report.Section("Formulas", [report.FormulaCard(f"ROB-{number}") for number in range(1, 13)]),
    ]
    title = f"Aggregation with {ATTACKER_COUNT} of {BANK_COUNT} banks attacking, and with false statistics"
    headline = report.Conclusion(verdict, "neutral" if missed else "pass")
    return report.Report(title, headline, findings, sections, provenance, SEEDED)


def _build_layout_section(layout: str, results: RobustnessResults) -> report.Section:
    cells = {(cell.scenario, cell.method): cell for cell in results.cells if cell.layout == layout}
    names = list(dict.fromkeys(scenario for scenario, _ in cells))
    if layout == DEFAULT_JOB:
        rows: list[list[report.Cell]] = [[cell.method, cell.auc, cell.behind] for cell in cells.values()]
        columns = ["Method", "AUC", "dpxfin-robust is ahead by"]
        caption = "Honest banks, partitioned as by `dpxfin train`: by sender where the table has one."
        return report.Section(
            "The default job", [report.TableBlock(columns, rows, caption, formats=dict.fromkeys(columns, ".4f"))]
        )
    if len(cells) == len(names):
        body: list[list[report.Cell]] = [[cell.scenario, cell.auc, cell.change] for cell in cells.values()]
        columns = ["Scenario", "AUC", "Change from clean"]
        return report.Section(
            f"False statistics: {layout}", [report.TableBlock(columns, body, formats=dict.fromkeys(columns, ".3f"))]
        )

    def build_table(field: str, methods: tuple[Method, ...], caption: str, spec: str) -> report.TableBlock:
        body = [[name, *(getattr(cells[name, method], field) for method in methods)] for name in names]
        return report.TableBlock(["Scenario", *methods], body, caption, formats=dict.fromkeys(methods, spec))

    bars = [report.Bars(method, [cells[name, method].auc.value for name in names]) for method in METHODS]
    chance = report.ReferenceLine("chance", 0.5)
    return report.Section(
        f"{layout} banks",
        [
            report.BarChart("Mean AUC", names, bars, value_label="AUC", horizontal=True, references=[chance]),
            build_table("auc", METHODS, "AUC on held-out rows.", ".3f"),
            build_table("behind", METHODS[1:], "How far dpxfin-robust is ahead in AUC, paired by seed.", "+.3f"),
            build_table("weight", METHODS[:3], "The three banks' fraction of the weight, over all rounds.", ".0%"),
        ],
    )

"""The report's sections on the controlled study and on protected payloads."""

import numpy as np

from dpxfin.graph.federation.payloads import NEIGHBOURING_RELATIONS
from dpxfin.validation import reporting as page
from dpxfin.validation.studies.cross_bank.controlled import ProtectedPayloadGain
from dpxfin.validation.studies.cross_bank.experiment import CrossBankResults
from dpxfin.validation.studies.cross_bank.outcomes import AUPRC
from dpxfin.validation.studies.cross_bank.settings import CURVE_CONTRIBUTION, LOW_COVERAGE, TASKS


def build_controlled_section(results: CrossBankResults) -> page.Section:
    """Build the section on the exact payloads' gains in `results`."""
    plan, grid = results.plan, results.controlled.grid
    blocks: list[page.Block] = [
        page.Text(
            f"Generated examples, {plan.examples:,} for each seed. Contribution is the target payment's own weight in "
            "the label, and coverage the fraction of remote events that the silo sees. Intervals are paired "
            "hierarchical bootstraps over data sets and noise draws. With so few data sets they are too narrow."
        )
    ]
    rows, columns = [f"{value:g}" for value in plan.coverages], [f"{value:g}" for value in plan.contributions]
    heat_maps = []
    for task in TASKS:
        gains = np.reshape([cell.eobi_gain.value for cell in grid if cell.task == task], (len(columns), len(rows))).T
        heat_maps.append(
            page.HeatMap(f"{task}: Eobi's gain", rows, columns, gains, x_label="Contribution", y_label="Coverage")
        )
    table: list[list[page.Cell]] = [
        [cell.task, cell.contribution, cell.observable, cell.degree_gain, cell.eobi_gain]
        for cell in grid
        if cell.coverage == LOW_COVERAGE
    ]
    names = ["Observable", "Gain from counts", "Gain from Eobi"]
    caption = f"Test AUPRC at coverage {LOW_COVERAGE}"
    blocks += [
        page.ChartRow(heat_maps),
        page.TableBlock(["Task", "Contribution", *names], table, caption, formats=dict.fromkeys(names, ".3f")),
    ]
    return page.Section("Controlled study", blocks)


def build_privacy_section(results: CrossBankResults) -> page.Section:
    """Build the section on the protected payloads' gains and ε values in `results`."""
    curves, charts = results.controlled.curves, []
    for payload in ("states", "counts"):
        tasks: dict[str, list[ProtectedPayloadGain]] = {}
        for point in curves:
            if point.payload == payload and np.isfinite(point.epsilon):
                tasks.setdefault(point.task, []).append(point)
        lines = [
            page.Line.from_estimates(task, [point.epsilon for point in series], [point.gain for point in series])
            for task, series in tasks.items()
        ]
        x_label, y_label, zero = (
            "Worst-case ε of one release",
            "AUPRC over Observable",
            [page.ReferenceLine("Observable", 0.0)],
        )
        charts.append(
            page.LineChart(f"Protected {payload}", lines, x_label=x_label, y_label=y_label, references=zero, log_x=True)
        )
    points: list[list[page.Cell]] = [
        [point.task, point.payload, point.noise, point.epsilon, point.gain, point.count_error] for point in curves
    ]
    caption = (
        f"Coverage {LOW_COVERAGE}, contribution {CURVE_CONTRIBUTION}. Noise 0 clips only. States: one event replaced, "
        "δ = 1e-5. Counts: one event added, δ = 0; the paper's count error at ε = 0.01 is 32.2."
    )
    comparisons: list[list[page.Cell]] = [
        [
            row.name,
            row.paper,
            row.ours,
            None if row.agrees is None else page.Badge.from_outcome(row.agrees, "agrees", "differs"),
            row.remark,
        ]
        for row in results.accounting
    ]
    protected: list[list[page.Cell]] = [
        [
            arm.name,
            arm.outcomes[0].epsilon,
            arm.estimate_mean(AUPRC),
            unprotected.estimate_mean(AUPRC) if unprotected else None,
        ]
        for arm in results.protected
        for unprotected in [results.find_arm(arm.model, arm.method, arm.silos)]
    ]
    blocks: list[page.Block] = [
        page.ChartRow(charts),
        page.TableBlock(
            ["Task", "Payload", "Noise", "ε", "Gain", "Count error"], points, caption, formats={"Gain": ".3f"}
        ),
        page.TableBlock(
            ["Mechanism", "Paper", "Recomputed", "Check", "Remark"],
            comparisons,
            "The paper's ε, at δ = 1e-5",
            formats={"Recomputed": ",.1f"},
        ),
        page.TableBlock(
            ["Model", "ε of the run's payload", "AUPRC", "Without noise"],
            protected,
            "Protected payloads on the payments. The study's noise is seeded, so it guarantees nothing.",
            formats={"AUPRC": ".3f", "Without noise": ".3f"},
        ),
        page.Facts({f"Neighbours for {payload}": relation for payload, relation in NEIGHBOURING_RELATIONS.items()}),
        page.FormulaCard("XBK-11"),
        page.FormulaCard("XBK-12"),
    ]
    return page.Section("Privacy and utility", blocks)

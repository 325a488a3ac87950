"""The cross-bank experiment, from a table to its results. The result types' fields are keys of results.json."""

from dataclasses import dataclass, replace

import numpy as np

from dpxfin.graph.data import (
    Fragmentation,
    Multigraph,
    assign_silos,
    infer_layout,
    measure_fragmentation,
    read_multigraph,
    read_typologies,
    split_by_time,
)
from dpxfin.graph.federation.baselines import PayloadTooLargeError
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.cross_bank.accounting import EpsilonComparison, recompute_published_epsilons
from dpxfin.validation.studies.cross_bank.arms import ArmRunner
from dpxfin.validation.studies.cross_bank.controlled import ControlledResults, run_controlled_study
from dpxfin.validation.studies.cross_bank.outcomes import CrossBankArm, EvaluationPeriod
from dpxfin.validation.studies.cross_bank.settings import Plan

SIMULATED_PREVALENCE = 0.05  # at the real prevalence, a table this small would hold a few dozen positives
_QUICK_CLASS_FRACTIONS = np.array([0.85, 0.15])  # the most negatives and positives, as fractions of --quick's rows


@dataclass(frozen=True)
class GraphSummary:
    """The size of the study's graph.

    Attributes:
        name: Name of the table.
        payments: Number of edges.
        positives: Number of positive edges.
        accounts: Number of nodes.
        banks: Number of banks.
        split_dates: When validation and testing begin.
        tested: Number of edges in the test period.
        tested_positives: Number of those that are positive.
        tail: Number of test edges in AMLworld's tail.
        tail_positives: Number of those that are positive.
        typologies: Number of positive test edges of each typology.
    """

    name: str
    payments: int
    positives: int
    accounts: int
    banks: int
    split_dates: tuple[str, str]
    tested: int
    tested_positives: int
    tail: int
    tail_positives: int
    typologies: dict[str, int]


@dataclass(frozen=True)
class CrossBankResults:
    """Everything that the study measured.

    Attributes:
        plan: The sizes that ran, after they were fitted to the table.
        data: The size of the graph.
        fragmentation: The partition's statistics at each number of silos.
        arms: The graph models of the fragmentation study.
        tuned: The tuned graph model.
        protected: The graph models with a protected payload.
        trees: The tree baselines.
        controlled: The results on generated examples.
        accounting: The paper's ε values, recomputed.
        notes: What was subsampled or omitted, and why.
    """

    plan: Plan
    data: GraphSummary
    fragmentation: list[Fragmentation]
    arms: list[CrossBankArm]
    tuned: CrossBankArm
    protected: list[CrossBankArm]
    trees: list[CrossBankArm]
    controlled: ControlledResults
    accounting: list[EpsilonComparison]
    notes: list[str]

    @property
    def configurations(self) -> list[tuple[str, int]]:
        """Each backbone and number of silos at which all of COMPARED_METHODS ran."""
        return [(arm.model, arm.silos) for arm in self.arms if arm.method == "observable"]

    def find_arm(self, model: str, method: str, silo_count: int) -> CrossBankArm | None:
        """Return the arm with this `model`, `method` and `silo_count`, or None. "centralized" matches any count."""
        key = (model, method, 1 if method == "centralized" else silo_count)
        return next((arm for arm in (*self.arms, *self.trees) if (arm.model, arm.method, arm.silos) == key), None)


def run_experiment(context: StudyContext, plan: Plan) -> CrossBankResults:
    """Run every arm, the controlled study and the accounting.

    Args:
        context: The table, the seeds and the checkpoints.
        plan: The study's sizes.

    Returns:
        The measurements.

    Raises:
        DataError: The table is invalid, has too few banks, or lacks a class in one period.
    """
    runner, notes = _prepare_runner(context, plan)
    plan, arms = runner.plan, []
    for settings in plan.list_arms():
        try:
            arms.append(runner.run_graph_arm(settings))
        except PayloadTooLargeError as error:
            notes.append(f"{settings.interface} at {settings.silos} silos was omitted: {error}")
    if zero_count := sum(outcome.f1 == 0 for arm in arms for outcome in arm.outcomes):
        run_count = len(arms) * plan.seeds
        notes.append(f"{zero_count} of {run_count} runs detect no positive at a score of 0.5, so their F1 is 0.")
    return CrossBankResults(
        plan=plan,
        data=_summarize_graph(runner),
        fragmentation=[measure_fragmentation(runner.graph, runner.build_silos(count)) for count in plan.silos],
        arms=arms,
        tuned=runner.run_graph_arm(plan.tuned.model_copy(update={"silos": plan.silos[0]}), tuned=True),
        protected=[runner.run_graph_arm(settings) for settings in plan.list_protected_arms()],
        trees=runner.run_tree_arms(),
        controlled=run_controlled_study(context, plan),
        accounting=recompute_published_epsilons(),
        notes=notes,
    )


def _prepare_runner(context: StudyContext, plan: Plan) -> tuple[ArmRunner, list[str]]:
    """Read the table and fit the plan to it. The notes say what that changed."""
    source, notes = context.get_source(plan.rows, prevalence=SIMULATED_PREVALENCE), []
    graph = read_multigraph(source, infer_layout(source, context.data_settings, pair_history=False))
    if context.quick and context.data is not None and len(graph) > plan.rows:
        notes.append(
            f"--quick sampled about {plan.rows:,} of {len(graph):,} payments, favouring positives, which leaks labels."
        )
        graph = _subsample_edges(graph, plan.rows, np.random.default_rng(context.seed))
    assign_silos(graph, plan.silos[0])  # rejects a table with too few banks for the smallest partition
    if plan.silos[-1] > (bank_count := len(graph.bank_names)):
        notes.append(f"The table has {bank_count} banks, so larger numbers of silos were omitted.")
        plan = replace(plan, silos=tuple(count for count in plan.silos if count <= bank_count))
    snapshots = split_by_time(graph, plan.settings.split_dates)
    typologies = None if context.companion is None else read_typologies(context.companion, graph)
    test_period = EvaluationPeriod.from_graph(graph, snapshots, typologies)
    return ArmRunner(context, plan, graph, snapshots, test_period), notes


def _subsample_edges(graph: Multigraph, edge_count: int, rng: np.random.Generator) -> Multigraph:
    sample_rates = edge_count * _QUICK_CLASS_FRACTIONS / np.bincount(graph.labels, minlength=2).clip(min=1)
    return graph.select_edges(rng.random(len(graph)) < sample_rates[graph.labels.astype(int)])


def _summarize_graph(runner: ArmRunner) -> GraphSummary:
    graph, period = runner.graph, runner.test_period
    names, counts = np.unique(() if period.typologies is None else period.typologies, return_counts=True)
    return GraphSummary(
        name=graph.name,
        payments=len(graph),
        positives=int(graph.labels.sum()),
        accounts=graph.account_count,
        banks=len(graph.bank_names),
        split_dates=runner.snapshots.format_dates(),
        tested=len(period.labels),
        tested_positives=int(period.labels.sum()),
        tail=int(period.in_tail.sum()),
        tail_positives=int(period.labels[period.in_tail].sum()),
        typologies=dict(zip(names.tolist(), counts.tolist(), strict=True)),
    )

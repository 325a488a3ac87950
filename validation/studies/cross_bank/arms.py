"""Training and evaluation of the study's arms on one graph, once for each seed."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dpxfin.graph.data import Multigraph, Silo, Snapshots, assign_silos, split_into_silos
from dpxfin.graph.data.reading import append_pair_history
from dpxfin.graph.federation import GraphSettings, train_model
from dpxfin.graph.federation.settings import BASELINE_BACKBONES
from dpxfin.graph.federation.training import SelectionMetric
from dpxfin.validation.statistics import auprc, minority_f1
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.cross_bank import trees
from dpxfin.validation.studies.cross_bank.outcomes import ArmOutcome, CrossBankArm, EvaluationPeriod
from dpxfin.validation.studies.cross_bank.settings import Plan

_ROW_INPUTS, _HISTORY = "row inputs", "history"


@dataclass(frozen=True, eq=False)
class ArmRunner:
    """Runs arms, with a checkpoint for each seed.

    Attributes:
        context: Gives the first seed, the device and the checkpoints.
        plan: The study's sizes.
        graph: The payments, without pair history.
        snapshots: The period boundaries.
        test_period: The labels on which every arm is evaluated.
    """

    context: StudyContext
    plan: Plan
    graph: Multigraph
    snapshots: Snapshots
    test_period: EvaluationPeriod

    def build_silos(self, silo_count: int) -> tuple[Silo, ...]:
        """Partition the graph into `silo_count` silos."""
        return split_into_silos(self.graph, assign_silos(self.graph, silo_count))

    def run_graph_arm(self, settings: GraphSettings, *, tuned: bool = False) -> CrossBankArm:
        """Train and evaluate one graph model.

        Args:
            settings: The model. Its seed and device are replaced by the context's.
            tuned: Whether to select the round by validation AUPRC, instead of by F1 as the paper does.

        Returns:
            One outcome for each seed.
        """
        method = settings.interface
        model = method if method in BASELINE_BACKBONES else settings.backbone
        silo_count = 1 if method == "centralized" else settings.silos
        self.context.progress(f"{model}, {method}, {silo_count} silos")
        suffix, metric = ("", auprc) if tuned else (" by F1", minority_f1)
        outcomes = []
        for seed in self.context.list_seeds(self.plan.seeds):
            seeded = settings.model_copy(update={"seed": seed, "device": self.context.device})
            compute = partial(self._evaluate_graph_model, seeded, metric)
            outcomes.append(self.context.load_or_compute(seeded.model_dump_json() + suffix, ArmOutcome, compute))
        return CrossBankArm(model, method, silo_count, outcomes)

    def run_tree_arms(self) -> list[CrossBankArm]:
        """Run pooled trees without and with history, then each silo's trees without and with noised counts."""
        variants: list[tuple[int, str | float]] = [(1, _ROW_INPUTS), (1, _HISTORY)]
        for silo_count in self.plan.silo_extremes:
            variants += [(silo_count, _HISTORY), *((silo_count, epsilon) for epsilon in self.plan.count_epsilons)]
        arms = []
        for silo_count, inputs in variants:
            method = inputs if isinstance(inputs, str) else f"history and counts at ε = {inputs:g}"
            self.context.progress(f"trees, {method}, {silo_count} silos")
            key, compute = (
                f"trees {silo_count} {inputs} {self.plan.trees}",
                partial(self._evaluate_trees, silo_count, inputs),
            )
            pairs = [
                self.context.load_or_compute(f"{key} {seed}", list[ArmOutcome], partial(compute, seed))
                for seed in self.context.list_seeds(self.plan.seeds)
            ]
            for index, model in enumerate(("own trees", "mean margin") if silo_count > 1 else ("pooled trees",)):
                arms.append(CrossBankArm(model, method, silo_count, [pair[index] for pair in pairs]))
        return arms

    @cached_property
    def _graph_with_history(self) -> Multigraph:
        return append_pair_history(self.graph)

    def _evaluate_graph_model(self, settings: GraphSettings, metric: SelectionMetric) -> ArmOutcome:
        graph = self._graph_with_history if settings.pair_history else self.graph
        result = train_model(graph, self.snapshots, settings, metric)
        return replace(
            self.test_period.evaluate_scores(result.test_scores),
            payload_bytes=result.traffic.payload,
            weight_bytes=result.traffic.weights,
            epsilon=result.protection.epsilon if result.protection else None,
        )

    def _evaluate_trees(self, silo_count: int, inputs: str | float, seed: int) -> list[ArmOutcome]:
        """Evaluate local trees and the mean margin. `inputs` names a feature set, or is the ε of the noised counts."""
        silos, byte_count = self.build_silos(silo_count), 0
        features = [silo.features if inputs == _ROW_INPUTS else trees.build_history_features(silo) for silo in silos]
        if not isinstance(inputs, str):
            release_times = trees.schedule_releases(self.graph)
            counts, byte_count = trees.exchange_receiver_counts(silos, release_times, inputs, seed)
            features = [np.hstack(columns) for columns in zip(features, counts, strict=True)]
        score_sets = trees.score_with_trees(silos, features, self.snapshots, tree_count=self.plan.trees, seed=seed)
        return [replace(self.test_period.evaluate_scores(scores), payload_bytes=byte_count) for scores in score_sets]

"""The server-side decisions that differ between networks and boosted trees, behind one interface."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.histograms import Edges, Histogram, choose_encoding, choose_stage_edges
from dpxfin.datasets.schema import Column, Schema
from dpxfin.federation.aggregation.aggregators import Aggregator, create_aggregator
from dpxfin.federation.aggregation.boosting import Booster
from dpxfin.federation.hyperparameters import (
    Hyperparameters,
    choose_network_hyperparameters,
    choose_tree_hyperparameters,
    should_align_hidden_units,
)
from dpxfin.federation.plan import Plan
from dpxfin.federation.round_mechanisms import ModelFactory
from dpxfin.models.detector import Detector, ModuleFactory
from dpxfin.models.sgd.network import Network
from dpxfin.models.trees import bins, sums
from dpxfin.models.trees.forest import TREE_SIZE, get_fitted_trees
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

type Histograms = Mapping[int, Histogram]  # by input index


class ModelFamily(Protocol):
    """What the server needs to know about a kind of model. Every method is post-processing."""

    def choose_edges(self, inputs: Sequence[Column], stages: Sequence[Histograms], row_count: float) -> Edges:
        """Choose the next histogram query's bin edges, given the histograms after each of the earlier `stages`."""

    def choose_encoding(self, inputs: Sequence[Column], histograms: Histograms, row_count: float) -> Encoding:
        """Choose the features of `inputs` from their final `histograms`, which hold `row_count` units each."""

    def choose_hyperparameters(self, class_counts: Matrix) -> Hyperparameters:
        """Choose the hyperparameters from the banks' noised `class_counts`, shape [bank_count, 2]."""

    def initialize_model(
        self,
        inputs: Sequence[Column],
        encoding: Encoding,
        hyperparameters: Hyperparameters,
        model_factory: ModelFactory,
        rng: np.random.Generator,
        initial: Detector | None = None,
    ) -> tuple[Vector, Aggregator]:
        """Return the initial parameters, from `rng` or from `initial`, and the aggregator that updates them."""

    def get_response_size(self, parameter_count: int) -> int:
        """Return the length of a bank's response to a training request with `parameter_count` parameters."""

    def build_detector(
        self, schema: Schema, encoding: Encoding, parameters: Vector, margin_shift: float, module: ModuleFactory | None
    ) -> Detector:
        """Build the detector from the `parameters` after the last round. `module` is the user's custom network."""


class _NetworkFamily:
    """The MLP, the logistic model and custom modules."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def choose_edges(self, inputs: Sequence[Column], stages: Sequence[Histograms], row_count: float) -> Edges:
        return choose_stage_edges(inputs, stages[-1] if stages else {}, len(stages), row_count, self._plan.version)

    def choose_encoding(self, inputs: Sequence[Column], histograms: Histograms, row_count: float) -> Encoding:
        return choose_encoding(inputs, histograms, row_count, self._plan.version)

    def choose_hyperparameters(self, class_counts: Matrix) -> Hyperparameters:
        return choose_network_hyperparameters(self._plan, class_counts)

    def initialize_model(
        self,
        inputs: Sequence[Column],
        encoding: Encoding,
        hyperparameters: Hyperparameters,
        model_factory: ModelFactory,
        rng: np.random.Generator,
        initial: Detector | None = None,
    ) -> tuple[Vector, Aggregator]:
        model = model_factory(encoding.width)
        if initial is not None:
            parameters = _shift_parameters(initial, hyperparameters)
        elif isinstance(model, Network) and self._plan.version > 1:
            align_units = should_align_hidden_units(self._plan, hyperparameters)
            parameters = model.initialize_for_prevalence(rng, hyperparameters.prevalence, align_units=align_units)
        else:
            parameters = model.initialize_parameters(rng)
        return parameters, create_aggregator(self._plan, hyperparameters, len(parameters))

    def get_response_size(self, parameter_count: int) -> int:
        return parameter_count

    def build_detector(
        self, schema: Schema, encoding: Encoding, parameters: Vector, margin_shift: float, module: ModuleFactory | None
    ) -> Detector:
        hidden = self._plan.settings.layers if module is None else None
        return Detector(schema, encoding, hidden, parameters, margin_shift, module, False)


class _TreeFamily:
    """Boosted trees."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._trees_per_round = plan, plan.settings.trees_per_round

    def choose_edges(self, inputs: Sequence[Column], stages: Sequence[Histograms], row_count: float) -> Edges:
        if len(stages) < 2:
            return choose_stage_edges(inputs, stages[-1] if stages else {}, len(stages), row_count)
        coarse, fine = stages
        refined_indices = choose_stage_edges(inputs, fine, len(stages), row_count)
        return {index: bins.choose_candidate_edges(coarse[index], fine[index], row_count) for index in refined_indices}

    def choose_encoding(self, inputs: Sequence[Column], histograms: Histograms, row_count: float) -> Encoding:
        return bins.choose_bins(inputs, histograms, row_count)

    def choose_hyperparameters(self, class_counts: Matrix) -> Hyperparameters:
        return choose_tree_hyperparameters(self._plan, class_counts)

    def initialize_model(
        self,
        inputs: Sequence[Column],
        encoding: Encoding,
        hyperparameters: Hyperparameters,
        model_factory: ModelFactory,
        rng: np.random.Generator,
        initial: Detector | None = None,
    ) -> tuple[Vector, Aggregator]:
        booster = Booster(self._plan, inputs, encoding, hyperparameters, rng)
        fitted_trees = None if initial is None else _shift_parameters(initial, hyperparameters)
        return booster.create_initial_forest(fitted_trees), booster

    def get_response_size(self, parameter_count: int) -> int:
        return sums.compute_response_size(self._trees_per_round)

    def build_detector(
        self, schema: Schema, encoding: Encoding, parameters: Vector, margin_shift: float, module: ModuleFactory | None
    ) -> Detector:
        forest = get_fitted_trees(parameters, self._trees_per_round)
        return Detector(schema, encoding, self._plan.settings.layers, forest, margin_shift, None, True)


@implements("WRM-1")
def _shift_parameters(initial: Detector, hyperparameters: Hyperparameters) -> Vector:
    """Return parameters that give the scores of `initial` under the new run's margin shift."""
    parameters, shift = initial.parameters.astype(np.float64), initial.margin_shift - hyperparameters.margin_shift
    if initial.trees:
        parameters[TREE_SIZE - bins.MAX_BINS : TREE_SIZE] += shift  # the first tree's leaves
    elif initial.hidden is not None:
        parameters[-1] += shift
    return parameters


def select_model_family(plan: Plan) -> ModelFamily:
    """Return the family of `plan.settings.model`."""
    return _TreeFamily(plan) if plan.settings.model == "trees" else _NetworkFamily(plan)

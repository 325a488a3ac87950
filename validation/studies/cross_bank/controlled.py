"""The controlled study: each payload's gain on generated examples, exact and under noise.

The result types' fields are keys of results.json.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dpxfin.graph.federation.payloads import perturb_counts, perturb_states
from dpxfin.mechanisms import clip_l2, keyed_generator, new_key
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix
from dpxfin.validation.statistics import Estimate, paired_bootstrap
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.cross_bank.accounting import compute_state_epsilon
from dpxfin.validation.studies.cross_bank.examples import (
    MAX_EVENTS,
    ControlledExamples,
    StateArray,
    standardize_event_counts,
)
from dpxfin.validation.studies.cross_bank.second_hop import evaluate_second_hop, split_examples
from dpxfin.validation.studies.cross_bank.settings import CLIP_NORM, CURVE_CONTRIBUTION, LOW_COVERAGE, TASKS, Plan


@dataclass(frozen=True)
class ExactPayloadGains:
    """The exact payloads' gains in one cell of the grid.

    Attributes:
        task: One of TASKS.
        coverage: The probability that a remote event is observed.
        contribution: The target payment's own weight in the label.
        observable: Observable's mean test AUPRC over the data sets.
        degree_gain: The paired gain from exact counts.
        eobi_gain: The paired gain from exact states.
    """

    task: str
    coverage: float
    contribution: float
    observable: float
    degree_gain: Estimate
    eobi_gain: Estimate


@dataclass(frozen=True)
class ProtectedPayloadGain:
    """A protected payload's gain over Observable, at LOW_COVERAGE and CURVE_CONTRIBUTION.

    Attributes:
        task: One of TASKS.
        payload: "states" or "counts".
        noise: The states' noise in units of the clip norm, or None for counts.
        epsilon: ε of one release, which is infinite without noise.
        gain: The paired gain in test AUPRC.
        count_error: The noised counts' mean absolute error, or None for states.
    """

    task: str
    payload: str
    noise: float | None
    epsilon: float
    gain: Estimate
    count_error: float | None = None


@dataclass(frozen=True)
class ControlledResults:
    """The results of the controlled study.

    Attributes:
        grid: One entry for each task, contribution and coverage, in that order.
        curves: One entry for each task and noise level.
    """

    grid: list[ExactPayloadGains]
    curves: list[ProtectedPayloadGain]


@implements("XBK-14")
def estimate_gain(treatment: Sequence[Sequence[float]], control: Sequence[Sequence[float]]) -> Estimate:
    """Estimate a mean paired difference by a hierarchical bootstrap: data sets first, then the draws within each.

    Args:
        treatment: AUPRCs, shape [data_set_count, draw_count].
        control: Observable's AUPRCs, broadcastable to that shape.

    Returns:
        The mean of `treatment` minus `control`. The interval is unbounded if there is one data set.
    """
    first, second = np.broadcast_arrays(np.array(treatment), np.array(control))
    if len(first) < 2:
        return Estimate(float(first.mean() - second.mean()), -np.inf, np.inf, method="one run")
    return paired_bootstrap(
        np.mean,
        first.ravel(),
        second.ravel(),
        clusters=np.arange(len(first)).repeat(first.shape[1]),
        hierarchical=True,
        method="percentile",
        resamples=1000,
        rng=0,
    )


class _ControlledDataSet:
    """One seed's examples, and the test AUPRCs of each interface on them."""

    def __init__(self, plan: Plan, seed: int) -> None:
        self.plan, self.seed = plan, seed
        self.examples = ControlledExamples.draw_examples(plan.examples, np.random.default_rng(seed))
        self._get_states, self._test_rows = cache(self.examples.compute_states), split_examples(plan.examples)[2]

    def evaluate_exact(self, task: str, contribution: float, coverage: float, with_counts: bool) -> list[float]:
        states = _append_counts(self._get_states(coverage), self.examples.event_counts if with_counts else None)
        return self._evaluate_states(task, contribution, states, [states[self._test_rows]])

    def evaluate_protected(self, task: str, payload: str, level: float) -> list[float]:
        """Train on one release, and test on fresh ones. `level` is ε for counts, and the noise for states."""
        rng = keyed_generator(new_key(self.seed), task, payload, str(level))
        states = self._release_payload(payload, level, rng, slice(None))
        test_states = [self._release_payload(payload, level, rng, self._test_rows) for _ in range(self.plan.draws)]
        return self._evaluate_states(task, CURVE_CONTRIBUTION, states, test_states)

    def measure_count_error(self, epsilon: float) -> float:
        counts = self.examples.event_counts
        return float(
            np.abs(_perturb_event_counts(counts, epsilon, keyed_generator(new_key(self.seed))) - counts).mean()
        )

    def _release_payload(self, payload: str, level: float, rng: np.random.Generator, rows: slice) -> StateArray:
        if payload == "counts":
            counts = _perturb_event_counts(self.examples.event_counts[rows], level, rng)
            return _append_counts(self._get_states(LOW_COVERAGE)[rows], counts)
        states = self._get_states(1.0)[rows]
        if not level:
            return _append_counts(clip_l2(states, clip_norm=CLIP_NORM), None)
        return _append_counts(perturb_states(states, noise=level, clip_norm=CLIP_NORM, rng=rng), None)

    def _evaluate_states(
        self, task: str, contribution: float, states: StateArray, test_states: list[StateArray]
    ) -> list[float]:
        inputs, labels = self.examples.build_target_inputs(), self.examples.compute_labels(task, contribution)
        return evaluate_second_hop(task, inputs, states, labels, test_states, self.plan.steps, self.seed)


def _perturb_event_counts(counts: Indices, epsilon: float, rng: np.random.Generator) -> Matrix:
    """An event belongs to one account, so the sensitivity is 1."""
    return perturb_counts(counts, epsilon=epsilon, sensitivity=1, rng=rng).clip(0, MAX_EVENTS)


def _append_counts(states: StateArray, counts: Indices | Matrix | None) -> StateArray:
    return np.dstack([states, np.zeros(states.shape[:2]) if counts is None else standardize_event_counts(counts)])


def run_controlled_study(context: StudyContext, plan: Plan) -> ControlledResults:
    """Measure the grid of exact payloads and the curves of protected payloads, on one data set for each seed.

    Args:
        context: Gives the seeds and the checkpoints.
        plan: The study's sizes.

    Returns:
        The paired gains over Observable.
    """
    data_sets = [_ControlledDataSet(plan, seed) for seed in context.list_seeds(plan.seeds)]

    @cache
    def evaluate_data_sets(method: Callable[..., list[float]], *arguments: str | float) -> list[list[float]]:
        context.progress(f"controlled study: {', '.join(map(str, arguments))}")
        key = f"controlled {method.__name__} {arguments} {plan.examples} {plan.steps} {plan.draws}"
        return [
            context.load_or_compute(f"{key} {data_set.seed}", list[float], partial(method, data_set, *arguments))
            for data_set in data_sets
        ]

    grid, curves = [], []
    for task in TASKS:
        evaluate_exact = partial(evaluate_data_sets, _ControlledDataSet.evaluate_exact, task)
        evaluate_protected = partial(evaluate_data_sets, _ControlledDataSet.evaluate_protected, task)
        for contribution in plan.contributions:
            eobi = evaluate_exact(contribution, 1.0, False)
            for coverage in plan.coverages:
                observable = evaluate_exact(contribution, coverage, False)
                degree = evaluate_exact(contribution, coverage, True)
                gains = estimate_gain(degree, observable), estimate_gain(eobi, observable)
                grid.append(ExactPayloadGains(task, coverage, contribution, float(np.mean(observable)), *gains))
        observable = evaluate_exact(CURVE_CONTRIBUTION, LOW_COVERAGE, False)
        if task == "cardinal":
            for epsilon in plan.total_epsilons:
                gain = estimate_gain(evaluate_protected("counts", epsilon), observable)
                count_error = data_sets[0].measure_count_error(epsilon)
                curves.append(ProtectedPayloadGain(task, "counts", None, epsilon, gain, count_error))
        else:
            for noise in plan.state_noises:
                gain = estimate_gain(evaluate_protected("states", noise), observable)
                epsilon = compute_state_epsilon(noise) if noise else np.inf
                curves.append(ProtectedPayloadGain(task, "states", noise, epsilon, gain))
    return ControlledResults(grid, curves)

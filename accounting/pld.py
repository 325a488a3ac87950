"""Privacy loss distributions through dp-accounting, on a grid chosen for the plan and within a fixed size.

Its `PLDAccountant` takes one grid for every problem and allocates whatever that needs, so this module drives the
layer below: the same curves, discretisation and convolution, with the sizes checked first.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dpxfin.accounting.composition import get_step_strength
from dpxfin.accounting.events import (
    Approximate,
    DiscreteGaussian,
    Event,
    Gaussian,
    Laplace,
    PoissonGaussian,
    simplify_events,
)
from dpxfin.accounting.gaussian import compose_gaussian_mu
from dpxfin.accounting.rdp import Vector, rdp_epsilon
from dpxfin.mechanisms.arguments import require_delta
from dpxfin.spec import implements

# dp-accounting's default. Our grid is a multiple of it, so a recomputation at the default is no higher than ours.
BASE_GRID = 1e-4
MAX_EVENTS = 64
MAX_STEP_POINTS = 60_000  # over all the single steps of a plan
MAX_POINTS = 1_500_000  # of the composed distribution
MAX_DISCRETE_SCALE = 100_000  # in grid steps
_TRUNCATED_MASS = 1e-15


@dataclass(frozen=True)
class _StepCurve:
    """One step's δ(ε) in one direction, the range of its privacy loss, and how often it runs."""

    compute_delta: Callable[[Vector], Vector]
    min_loss: float
    max_loss: float
    count: int


class _GridTooLargeError(ArithmeticError):
    """The plan needs `factor` times the points that it may have."""

    def __init__(self, factor: float = math.inf) -> None:
        self.factor = factor


def pld_epsilon(events: Iterable[Event], *, delta: float) -> float:
    """Bound ε with privacy loss distributions.

    Args:
        events: The plan, fixed before any row is read.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The bound, or infinity beyond the size limits.
    """
    plan = simplify_events(events)
    return refine_epsilon_with_pld(plan, require_delta(delta), rdp_epsilon(plan, delta=delta))


def refine_epsilon_with_pld(plan: Sequence[Event], delta: float, epsilon_estimate: float) -> float:
    """Return `pld_epsilon` of the simplified `plan` at `delta`, given an upper bound `epsilon_estimate`."""
    if epsilon_estimate == 0:
        return 0.0
    if estimate_rounding_error(plan) > delta / 2 or (curve := build_pld_curve(plan, delta, epsilon_estimate)) is None:
        return math.inf
    from scipy.optimize import brentq

    # The library's own inverse overflows near ε = 710; its δ(ε) does not.
    high = 2 * epsilon_estimate + 1
    if curve(0.0) <= delta:
        return 0.0
    if not curve(high) <= delta:
        return math.inf
    root = brentq(lambda epsilon: math.log(curve(epsilon) / delta), 0.0, high, xtol=1e-10, rtol=1e-10)
    return float(root + 2e-10 * (1 + root))


def estimate_rounding_error(plan: Iterable[Event]) -> float:
    """Return the allowance in δ for float64 rounding in a transform raised to the step count of `plan`."""
    return 1e-14 + 2e-16 * sum(event.count for event in plan)


@implements("ACC-10")
def build_pld_curve(plan: Sequence[Event], delta: float, epsilon_estimate: float) -> Callable[[float], float] | None:
    """Build an upper bound on a plan's δ as a function of ε.

    Args:
        plan: A simplified plan.
        delta: The δ near which the bound should be tight.
        epsilon_estimate: An estimate of ε at `delta`, which sets the grid.

    Returns:
        The function, or None beyond the size limits.
    """
    slack = estimate_rounding_error(plan)
    if not 0 < len(plan) <= MAX_EVENTS or epsilon_estimate > 1e7 or slack > 1e-3:
        return None
    try:
        with np.errstate(all="ignore"):
            steps = _build_step_curves(plan, delta)
            multiple = _choose_grid_multiple(steps, delta, epsilon_estimate)
            try:
                composed = _compose_steps(steps, multiple * BASE_GRID)
            except _GridTooLargeError as error:
                composed = _compose_steps(steps, math.ceil(2 * error.factor * multiple) * BASE_GRID)
    except (ArithmeticError, ValueError):  # raised here, or by the library on a loss too large for e^loss
        return None

    def compute_delta(epsilon: float) -> float:
        max_delta = float(np.max([pmf.get_delta_for_epsilon(float(epsilon)) for pmf in composed]))
        return min(1.0, max(max_delta, 0.0) + slack) if math.isfinite(max_delta) else 1.0

    return compute_delta


def _choose_grid_multiple(steps: list[list[_StepCurve]], delta: float, epsilon_estimate: float) -> int:
    """A grid h adds about h²/6 to each step's variance: keep the total near 0.02% of the plan's own."""
    tail = math.sqrt(-2 * math.log(delta))
    deviation = math.sqrt(tail * tail + 2 * epsilon_estimate) - tail
    max_accurate_grid = min(
        0.035 * deviation / math.sqrt(sum(step[0].count for step in steps)), 1e-3 * epsilon_estimate
    )
    min_grid = sum(step[0].max_loss - step[0].min_loss for step in steps) / MAX_STEP_POINTS
    return max(1, math.floor(max_accurate_grid / BASE_GRID), math.ceil(min_grid / BASE_GRID))


def _compose_steps(steps: list[list[_StepCurve]], grid: float) -> list[Any]:
    """The composed distribution for removing a unit and, if that differs, for adding one."""
    step_pmfs = [[_discretize_step(step, grid) for step in directions] for directions in steps]
    counts = [directions[0].count for directions in steps]
    sizes = [count * max(pmf.size for pmf in pmfs) for pmfs, count in zip(step_pmfs, counts, strict=True)]
    if sum(sizes) > MAX_POINTS:  # the library truncates the tails, so it may allocate far fewer points
        size = sum(max(_predict_composed_size(step, grid) for step in directions) for directions in steps)
        if size > MAX_POINTS:
            raise _GridTooLargeError(size / MAX_POINTS)
    composed_pmfs = [
        [pmf.self_compose(count, _TRUNCATED_MASS) if count > 1 else pmf for pmf in pmfs]
        for pmfs, count in zip(step_pmfs, counts, strict=True)
    ]
    # Side 1 takes each event's last direction, which for a symmetric event is its only one.
    return [_convolve_pmfs([pmfs[-side] for pmfs in composed_pmfs]) for side in range(max(map(len, composed_pmfs)))]


def _convolve_pmfs(pmfs: list[Any]) -> Any:
    """Convolve in a balanced tree, so that only the last convolutions are large."""
    half = len(pmfs) // 2
    return _convolve_pmfs(pmfs[:half]).compose(_convolve_pmfs(pmfs[half:])) if half else pmfs[0]


def _predict_composed_size(step: _StepCurve, grid: float) -> int:
    """Return the number of points that `self_compose` allocates for `step`."""
    from dp_accounting.pld import common

    # The library has no accessor for a distribution's masses. They are second differences of δ (Connect the Dots).
    deltas = np.minimum.accumulate(_evaluate_on_grid(step, grid)[2])
    slopes = np.diff(deltas) / math.expm1(grid)
    masses = np.append(slopes, 0) - np.append(deltas[0] - 1, slopes * math.exp(grid))
    low, high = common.compute_self_convolve_bounds(np.maximum(masses, 0), step.count, _TRUNCATED_MASS)
    return int(abs(high - low))


@lru_cache(maxsize=8)
def _evaluate_on_grid(step: _StepCurve, grid: float) -> tuple[int, int, Vector]:
    """Return the first and last grid index of the step's loss, and δ at each grid point."""
    low, high = math.floor(step.min_loss / grid), math.ceil(step.max_loss / grid)
    deltas = np.clip(step.compute_delta(np.arange(low, high + 1, dtype=np.float64) * grid), 0, 1)
    if not np.isfinite(deltas).all():
        raise _GridTooLargeError
    return low, high, deltas


def _discretize_step(step: _StepCurve, grid: float) -> Any:
    from dp_accounting.pld import pld_pmf

    # Dense, because the sparse form computes size**count as an exact integer.
    return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, *_evaluate_on_grid(step, grid)).to_dense_pmf()


def _build_step_curves(plan: Sequence[Event], delta: float) -> list[list[_StepCurve]]:
    """For each event, its step in each direction that differs."""
    from dp_accounting.pld import privacy_loss_mechanism as loss_mechanisms

    def build_step(loss: Any, count: int) -> _StepCurve:
        bounds = loss.connect_dots_bounds()
        return _StepCurve(loss.get_delta_for_epsilon, bounds.epsilon_lower, bounds.epsilon_upper, count)

    steps = []
    if mu := compose_gaussian_mu(event for event in plan if isinstance(event, Gaussian)):
        steps.append([build_step(loss_mechanisms.GaussianPrivacyLoss(1 / mu), 1)])
    for event in plan:
        if isinstance(event, PoissonGaussian):
            # The tails that are cut count in full towards δ, and add up to a hundred-thousandth of it.
            log_tail_mass = max(math.log(1e-5 * delta / event.count), -50)
            loss = partial(
                loss_mechanisms.GaussianPrivacyLoss,
                sampling_prob=event.sample_rate,
                log_mass_truncation_bound=log_tail_mass,
            )
            directions = loss_mechanisms.AdjacencyType.REMOVE, loss_mechanisms.AdjacencyType.ADD
            losses = (loss(event.noise_multiplier, adjacency_type=direction) for direction in directions)
            steps.append([build_step(directed_loss, event.count) for directed_loss in losses])
        elif isinstance(event, Laplace):
            steps.append([build_step(loss_mechanisms.LaplacePrivacyLoss(event.noise_multiplier), event.count)])
        elif isinstance(event, DiscreteGaussian):
            steps.append([_build_discrete_gaussian_curve(event)])
        elif isinstance(event, Approximate):
            steps.append([_build_worst_case_curve(event.epsilon, event.delta, event.count)])
        elif not isinstance(event, Gaussian):
            steps.append([_build_worst_case_curve(event.epsilon, 0.0, event.count)])
    return steps


@implements("ACC-11")
def _build_discrete_gaussian_curve(event: DiscreteGaussian) -> _StepCurve:
    """The discrete Gaussian's own curve. The library's version loops in Python over the whole support."""
    shift, scale = event.shift, event.noise_multiplier * event.shift
    if max(scale, shift) > MAX_DISCRETE_SCALE:
        raise _GridTooLargeError
    support_radius = math.ceil(12 * scale) + shift + 1

    def compute_delta(epsilons: Vector) -> Vector:
        weights = np.exp(-0.5 * (np.arange(support_radius + 1) / scale) ** 2)
        survival = np.append(np.cumsum(weights[::-1])[::-1], 0.0) / (2 * weights.sum() - 1)  # P[Y ≥ 0], P[Y ≥ 1], …

        def compute_tail(thresholds: Vector) -> Vector:
            indices = np.clip(np.floor(thresholds) + 1, -support_radius, support_radius + 1).astype(np.intp)
            tails: Vector = np.where(indices > 0, survival[np.abs(indices)], 1 - survival[np.abs(1 - indices)])
            return tails

        centre = epsilons * scale * scale / shift
        deltas: Vector = compute_tail(centre - shift / 2) - np.exp(epsilons + np.log(compute_tail(centre + shift / 2)))
        return deltas

    strength = get_step_strength(event)
    return _StepCurve(compute_delta, strength * (strength / 2 - 10), strength * (strength / 2 + 10), event.count)


@implements("ACC-10")
def _build_worst_case_curve(epsilon: float, delta: float, count: int) -> _StepCurve:
    """Randomised response that reveals the unit with probability δ: no (ε, δ)-DP mechanism is worse."""
    truthful = 1 / (1 + math.exp(-epsilon))

    def compute_delta(epsilons: Vector) -> Vector:
        up, down = -np.expm1(np.minimum(epsilons - epsilon, 0)), -np.expm1(np.minimum(epsilons + epsilon, 0))
        return delta + (1 - delta) * (truthful * up + (1 - truthful) * down)

    return _StepCurve(compute_delta, -epsilon, epsilon, count)

"""The classical composition theorems. Each gives infinity for a plan that it does not cover."""

import math
from collections.abc import Iterable, Sequence

from dpxfin.accounting.events import Approximate, Event, Laplace, Pure, simplify_events
from dpxfin.mechanisms.arguments import require_delta
from dpxfin.spec import implements


@implements("ACC-1")
def basic_epsilon(events: Iterable[Event], *, delta: float) -> float:
    """Bound ε by basic composition, which adds the steps' ε.

    Args:
        events: The plan, fixed before any row is read.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The bound, or infinity if a step has no ε of its own.
    """
    plan = simplify_events(events)
    if compute_remaining_delta(plan, delta) < 0:
        return math.inf
    return sum((event.count * _get_step_epsilon(event) for event in plan), 0.0)


@implements("ACC-2")
def advanced_epsilon(events: Iterable[Event], *, delta: float) -> float:
    """Bound ε by the advanced composition theorem, for steps whose ε may differ.

    Args:
        events: The plan, fixed before any row is read.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The bound, or infinity if a step has no ε of its own.
    """
    plan = simplify_events(events)
    remaining_delta, steps = (
        compute_remaining_delta(plan, delta),
        [(event.count, _get_step_epsilon(event)) for event in plan],
    )
    if remaining_delta <= 0 or any(epsilon > 700 for _, epsilon in steps):  # e^ε would overflow
        return math.inf
    deviation = math.hypot(*(math.sqrt(count) * epsilon for count, epsilon in steps))
    mean = sum(count * epsilon * math.expm1(epsilon) for count, epsilon in steps)
    return deviation * math.sqrt(-2 * math.log(remaining_delta)) + mean


@implements("ACC-3")
def zcdp_epsilon(events: Iterable[Event], *, delta: float) -> float:
    """Bound ε by adding each step's zCDP parameter ρ, without amplification by sampling.

    Args:
        events: The plan, fixed before any row is read.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The bound, or infinity if the steps' δ use up `delta`.
    """
    plan = simplify_events(events)
    remaining_delta = compute_remaining_delta(plan, delta)
    if remaining_delta <= 0:
        return math.inf
    sqrt_rho = math.hypot(*(math.sqrt(event.count / 2) * get_step_strength(event) for event in plan))
    return sqrt_rho * sqrt_rho + 2 * sqrt_rho * math.sqrt(-math.log(remaining_delta))


def sum_pure_epsilons(plan: Sequence[Event]) -> float | None:
    """Return the ε of `plan` at δ = 0, or None unless every event is `Pure`."""
    costs = [event.count * event.epsilon for event in plan if isinstance(event, Pure)]
    return sum(costs, 0.0) if len(costs) == len(plan) else None


def sum_event_deltas(plan: Iterable[Event]) -> float:
    """Return the total δ of the `Approximate` events in `plan`."""
    return math.fsum(event.count * event.delta for event in plan if isinstance(event, Approximate))


def compute_remaining_delta(plan: Iterable[Event], delta: float) -> float:
    """Return `delta` minus the total δ of the `Approximate` events in `plan`."""
    return require_delta(delta) - sum_event_deltas(plan)


@implements("ACC-3", "ACC-5")
def get_step_strength(event: Event) -> float:
    """Return the ε of one step of `event`, or its sensitivity divided by its noise scale."""
    return event.epsilon if isinstance(event, Pure | Approximate) else 1 / event.noise_multiplier


def _get_step_epsilon(event: Event) -> float:
    return get_step_strength(event) if isinstance(event, Pure | Approximate | Laplace) else math.inf

"""Rényi differential privacy: each mechanism's curve over the orders, and its conversion to (ε, δ)."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.accounting.composition import compute_remaining_delta, get_step_strength
from dpxfin.accounting.events import DiscreteGaussian, Event, Gaussian, Laplace, PoissonGaussian, simplify_events
from dpxfin.spec import implements

Vector = NDArray[np.float64]

# Orders near 1 serve little noise, and orders in the thousands serve ε near 0.01.
ORDERS: Vector = np.concatenate([1 + np.geomspace(0.01, 10, 50), np.arange(12, 32), np.geomspace(32, 2**17, 61)])
ORDERS.setflags(write=False)

_TAIL_DEVIATIONS = 12.0  # the quadrature covers this many deviations past the integrand's outermost peaks
_MAX_NODES = 2_000  # for one order


def rdp_epsilon(events: Iterable[Event], *, delta: float, orders: ArrayLike = ORDERS) -> float:
    """Bound ε by Rényi differential privacy, at the best order.

    Args:
        events: The plan, fixed before any row is read.
        delta: The δ at which ε is stated, in (0, 1).
        orders: The Rényi orders, each in [1.001, 1e9].

    Returns:
        The bound, or infinity if the steps' δ use up `delta`.
    """
    plan, alphas = simplify_events(events), _validate_orders(orders)
    remaining_delta, curve = compute_remaining_delta(plan, delta), rdp_curve(plan, orders=alphas)
    if remaining_delta <= 0:
        return math.inf
    return max(0.0, float(np.min(curve + compute_conversion_cost(alphas, math.log(remaining_delta))))) if plan else 0.0


@implements("ACC-7")
def rdp_curve(events: Iterable[Event], *, orders: ArrayLike = ORDERS) -> Vector:
    """Compute a plan's Rényi divergences. They exclude the δ of `Approximate` events.

    Args:
        events: The plan.
        orders: The Rényi orders, each in [1.001, 1e9].

    Returns:
        The divergence at each order, shape [order_count].
    """
    alphas = _validate_orders(orders)
    with np.errstate(all="ignore"):
        total = sum(
            (event.count * _compute_step_curve(event, alphas) for event in simplify_events(events)),
            np.zeros_like(alphas),
        )
    return np.where(np.isnan(total), np.inf, total)  # an overflow must never be reported as a low divergence


@implements("ACC-7")
def compute_conversion_cost(orders: Vector, log_delta: float) -> Vector:
    """Return what must be added to the Rényi divergence at each of `orders` to obtain ε at δ = exp(`log_delta`)."""
    return np.log1p(-1 / orders) - (log_delta + np.log(orders)) / (orders - 1)


@implements("ACC-4", "ACC-5")
def _compute_step_curve(event: Event, orders: Vector) -> Vector:
    strength = get_step_strength(event)
    gaussian = orders * (strength * strength / 2)
    if isinstance(event, Gaussian | DiscreteGaussian):
        return gaussian
    if isinstance(event, PoissonGaussian):
        return _compute_subsampled_gaussian_curve(event.sample_rate, event.noise_multiplier, orders)
    if strength < 1e-4:  # rounding would swamp the exact forms, and ε-DP implies ε²/2-zCDP
        return np.minimum(gaussian, strength)
    if isinstance(event, Laplace):
        log_moment = np.log1p((orders - 1) / (2 * orders - 1) * np.expm1((1 - 2 * orders) * strength))
    else:  # randomised response, the worst ε-DP mechanism
        log_moment = np.log1p(np.expm1(2 * (1 - orders) * strength) / (1 + np.exp(strength)))
    return strength + log_moment / (orders - 1)


@implements("ACC-6")
def _compute_subsampled_gaussian_curve(rate: float, noise: float, orders: Vector) -> Vector:
    """Integrate the moment by the trapezoid rule, for all orders at once, whole or fractional."""
    exponent = orders * (orders - 1) / 2 / noise / noise
    log_excess = math.log(rate) + exponent + np.log(-np.expm1(-exponent))  # by convexity; kept where nodes run out
    step = min(noise, 1.0) / 2
    node_counts = np.ceil((np.maximum(orders, 2) / noise + 2 * _TAIL_DEVIATIONS) / step)
    feasible = node_counts <= _MAX_NODES
    if feasible.any():
        sizes = node_counts[feasible].astype(np.intp)
        z = step * np.arange(sizes.max()) - _TAIL_DEVIATIONS
        shift = (z - 0.5 / noise) / noise
        loss = np.where(shift < 700, np.log1p(rate * np.expm1(shift)), np.logaddexp(0, math.log(rate) + shift))
        # Each order takes its own prefix of the nodes; the prefixes are concatenated.
        starts = np.cumsum(sizes) - sizes
        node_indices = np.arange(sizes.sum()) - np.repeat(starts, sizes)
        terms = _compute_log_excess(np.repeat(orders[feasible], sizes), loss[node_indices]) - (z * z / 2)[node_indices]
        peaks = np.maximum(np.maximum.reduceat(terms, starts), -1e300)
        sums = np.add.reduceat(np.exp(terms - np.repeat(peaks, sizes)), starts)
        log_excess[feasible] = peaks + np.log(sums * step / math.sqrt(2 * math.pi))
    curve: Vector = np.logaddexp(0, log_excess) / (orders - 1)
    return curve


def _compute_log_excess(order: Vector, loss: Vector) -> Vector:
    """log(r^α - 1 - α(r - 1)) for r = e^loss. It is never negative, so a moment near 1 keeps its digits."""
    power = order * loss
    series = power * (power - loss) / 2 * (1 + (power + loss) / 3)
    excess = np.where(np.abs(power) < 1e-4, series, np.expm1(power) - order * np.expm1(loss))
    return np.where(power < 700, np.log(excess), power)


def _validate_orders(orders: ArrayLike) -> Vector:
    alphas = np.atleast_1d(np.asarray(orders, dtype=np.float64))
    if alphas.ndim != 1 or not 0 < alphas.size <= 256 or not np.all((alphas >= 1.001) & (alphas <= 1e9)):
        raise ValueError(f"orders must be 1 to 256 numbers in [1.001, 1e9], got {str(orders)[:80]}")
    return alphas

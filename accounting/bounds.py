"""What a plan guarantees: the least of the valid bounds on ε, and the most that a membership attack can achieve."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dpxfin.accounting.composition import advanced_epsilon, basic_epsilon, sum_event_deltas, zcdp_epsilon
from dpxfin.accounting.events import Event, PoissonGaussian, simplify_events
from dpxfin.accounting.gaussian import compute_exact_mu, gaussian_delta, gaussian_epsilon
from dpxfin.accounting.pld import build_pld_curve, refine_epsilon_with_pld
from dpxfin.accounting.rdp import ORDERS, compute_conversion_cost, rdp_curve, rdp_epsilon
from dpxfin.mechanisms.arguments import require_count, require_delta, require_non_negative, require_rate
from dpxfin.spec import implements


@dataclass(frozen=True)
class Bound:
    """An (ε, δ) guarantee.

    Attributes:
        epsilon: The bound on ε.
        delta: The δ at which it holds.
        method: The accountant that proves it: analytic, pld, rdp, zcdp, advanced or basic.
    """

    epsilon: float
    delta: float
    method: str


@implements("ACC-12")
def epsilon_of(events: Iterable[Event], *, delta: float) -> Bound:
    """Compute the least valid bound on a plan's ε.

    Args:
        events: The plan, fixed before any row is read.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The bound and its method.

    >>> bound = epsilon_of([PoissonGaussian(sample_rate=0.01, noise_multiplier=1.0, count=1000)], delta=1e-5)
    >>> round(bound.epsilon, 2), bound.method
    (1.83, 'pld')
    """
    return _compute_min_bound(simplify_events(events), require_delta(delta))


@lru_cache(maxsize=256)  # banks share a plan, and calibration has just computed it
def _compute_min_bound(plan: tuple[Event, ...], delta: float) -> Bound:
    if (mu := compute_exact_mu(plan)) is not None:
        return Bound(gaussian_epsilon(mu=mu, delta=delta), delta, "analytic")
    bounds = {
        "rdp": rdp_epsilon(plan, delta=delta),
        "basic": basic_epsilon(plan, delta=delta),
        "advanced": advanced_epsilon(plan, delta=delta),
        "zcdp": zcdp_epsilon(plan, delta=delta),
    }
    bounds["pld"] = refine_epsilon_with_pld(plan, delta, min(bounds.values()))
    method = min(bounds, key=bounds.__getitem__)
    return Bound(bounds[method], delta, method)


def dpsgd_epsilon(*, sample_rate: float, schedule: Iterable[tuple[float, int]], delta: float) -> float:
    """Compute the ε of DP-SGD on Poisson-sampled batches.

    Args:
        sample_rate: The probability that a unit joins a batch.
        schedule: Pairs of (noise multiplier, steps), fixed in advance.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The bound of `epsilon_of`, or infinity if a step has no noise.
    """
    sample_rate, delta = require_rate("sample_rate", sample_rate), require_delta(delta)
    try:
        stages = [
            (require_non_negative("noise_multiplier", noise), require_count("steps", steps, 0))
            for noise, steps in schedule
        ]
    except TypeError:
        raise ValueError("schedule must be a list of (noise_multiplier, steps), such as [(1.0, 1000)]") from None
    if any(noise == 0 and steps for noise, steps in stages):
        return math.inf
    events = (
        PoissonGaussian(sample_rate=sample_rate, noise_multiplier=noise, count=steps)
        for noise, steps in stages
        if steps
    )
    return epsilon_of(events, delta=delta).epsilon


@implements("ACC-14")
def best_attack_tpr(events: Iterable[Event], *, false_positive_rate: float) -> float:
    """Bound the true-positive rate of any membership test for one unit.

    Args:
        events: The plan, fixed before any row is read.
        false_positive_rate: The test's false-positive rate, in [0, 1].

    Returns:
        An upper bound in [0, 1].
    """
    from scipy.optimize import minimize_scalar

    rate = require_rate("false_positive_rate", false_positive_rate)
    compute_delta = build_privacy_curve(simplify_events(events))
    tpr_bounds: list[Callable[[float], float]] = [
        lambda epsilon: compute_delta(epsilon) + math.exp(epsilon) * rate,
        lambda epsilon: 1 - math.exp(-epsilon) * (1 - compute_delta(epsilon) - rate),
    ]
    # Every ε gives a valid bound, so an imperfect search only loosens the result.
    max_epsilon = min(40.0, 1 - math.log(max(rate, 1e-300)))
    minima = [minimize_scalar(tpr_bound, bounds=(0, max_epsilon), method="bounded").fun for tpr_bound in tpr_bounds]
    return float(min(1.0, tpr_bounds[0](0.0), *minima))


def build_privacy_curve(plan: tuple[Event, ...], min_delta: float = 1e-3) -> Callable[[float], float]:
    """Return a function that bounds the δ of the simplified `plan` at each ε, tightly down to `min_delta`."""
    if (mu := compute_exact_mu(plan)) is not None:
        return lambda epsilon: gaussian_delta(mu=mu, epsilon=epsilon)
    # ACC-7 with δ = 1. Its ε at any other δ is this less ln δ / (α - 1), which `compute_delta` solves for δ.
    epsilons_at_delta_one = rdp_curve(plan) + compute_conversion_cost(ORDERS, 0.0)
    epsilon_estimate = float(np.min(epsilons_at_delta_one - math.log(min_delta) / (ORDERS - 1)))
    pld_curve = build_pld_curve(plan, min_delta, max(epsilon_estimate, 0.0))

    def compute_delta(epsilon: float) -> float:
        exponent = float(np.min((ORDERS - 1) * np.minimum(epsilons_at_delta_one - epsilon, 0)))
        return min(sum_event_deltas(plan) + math.exp(exponent), pld_curve(epsilon) if pld_curve else 1.0)

    return compute_delta

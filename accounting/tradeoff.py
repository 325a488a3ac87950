"""A plan's guarantee as μ-GDP: a bound on its whole trade-off curve, never a central-limit approximation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.accounting.bounds import build_privacy_curve, epsilon_of
from dpxfin.accounting.events import Event, simplify_events
from dpxfin.accounting.gaussian import compute_exact_mu
from dpxfin.mechanisms.arguments import require_delta, require_real_array
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

MAX_MU = 100.0
_INTERVAL_COUNT = 64
_MAX_EPSILON = 700.0  # math.exp overflows above 709
_BISECTION_STEPS = 30


@dataclass(frozen=True)
class GdpBound:
    """A guarantee of Gaussian differential privacy, up to a slack.

    Attributes:
        mu: Detecting one unit is at least as hard as telling N(0, 1) from N(μ, 1) by one sample.
        delta_slack: At every ε, the plan's δ exceeds that of μ-GDP by at most this.
    """

    mu: float
    delta_slack: float

    @implements("ACC-30")
    def bound_tprs(self, false_positive_rates: ArrayLike) -> Vector:
        """Return the bound on a membership attack's true-positive rate at each of `false_positive_rates`."""
        from scipy.special import ndtr, ndtri

        rates = np.minimum(_require_rates(false_positive_rates) + self.delta_slack, 1)
        tprs: Vector = np.minimum(ndtr(ndtri(rates) + self.mu) + self.delta_slack, 1)
        return tprs


@implements("ACC-30")
def compute_gdp_bound(events: Iterable[Event], *, delta_slack: float) -> GdpBound | None:
    """Find a μ whose Gaussian curve lies above the plan's privacy curve at every ε.

    Args:
        events: The plan, fixed before any row is read.
        delta_slack: The δ by which the plan may exceed that curve, in (0, 1). Sampled steps need it for their tails.

    Returns:
        The bound, or None if no μ up to 100 is proved. Unsampled Gaussian steps get their exact μ and no slack.

    >>> from dpxfin.accounting import PoissonGaussian
    >>> steps = PoissonGaussian(sample_rate=0.2, noise_multiplier=15.0, count=200)
    >>> round(compute_gdp_bound([steps], delta_slack=1e-8).mu, 2)
    0.19
    """
    return _search_mu(simplify_events(events), require_delta(delta_slack))


@implements("ACC-14")
def compute_tradeoff_curve(events: Iterable[Event], false_positive_rates: ArrayLike, *, delta: float) -> Vector:
    """Bound the true-positive rate of any membership test at several false-positive rates.

    Args:
        events: The plan, fixed before any row is read.
        false_positive_rates: Numbers in [0, 1].
        delta: The δ down to which the plan's privacy curve is resolved.

    Returns:
        One upper bound for each rate.
    """
    rates = _require_rates(false_positive_rates)[..., None]
    epsilons, deltas = _tabulate_curve(simplify_events(events), require_delta(delta))
    bounds = np.minimum(deltas + np.exp(epsilons) * rates, 1 - np.exp(-epsilons) * (1 - deltas - rates))
    tprs: Vector = np.minimum(bounds.min(axis=-1), 1)
    return tprs


def _require_rates(false_positive_rates: ArrayLike) -> Vector:
    rates = require_real_array("false_positive_rates", false_positive_rates)
    if not ((rates >= 0) & (rates <= 1)).all():
        raise ValueError("false_positive_rates must be numbers from 0 to 1")
    return rates


@lru_cache(maxsize=16)
def _tabulate_curve(plan: tuple[Event, ...], delta: float) -> tuple[Vector, Vector]:
    """Return a grid of ε from 0 to the plan's ε at `delta`, and an upper bound on δ at each."""
    epsilons = np.linspace(0, min(epsilon_of(plan, delta=delta).epsilon, _MAX_EPSILON), _INTERVAL_COUNT + 1)
    return epsilons, np.array(list(map(build_privacy_curve(plan, delta), epsilons.tolist())))


@lru_cache(maxsize=256)  # banks share a plan
@implements("ACC-30")
def _search_mu(plan: tuple[Event, ...], delta_slack: float) -> GdpBound | None:
    from scipy.special import ndtr

    if (exact_mu := compute_exact_mu(plan)) is not None:
        return GdpBound(exact_mu, 0.0) if exact_mu <= MAX_MU else None
    if not epsilon_of(plan, delta=delta_slack).epsilon <= _MAX_EPSILON:
        return None
    epsilons, deltas = _tabulate_curve(plan, delta_slack)
    ends, excesses = (np.stack([values[:-1], values[1:]]) for values in (epsilons, deltas - delta_slack))
    contact_points = np.stack([ends.mean(axis=0), ends[1]])[:, None]

    def is_dominating(mu: float) -> bool:
        # On each interval, one of two tangents to the Gaussian curve must lie above both ends of the plan's chord.
        tangents = ndtr(mu / 2 - contact_points / mu) - np.exp(ends) * ndtr(-mu / 2 - contact_points / mu)
        return bool((tangents >= excesses).all(axis=1).any(axis=0).all())

    low, high = 1e-9, MAX_MU
    if not is_dominating(high):
        return None
    for _ in range(_BISECTION_STEPS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_dominating(middle) else (middle, high)
    return GdpBound(high, delta_slack)

"""The exact privacy curve of the Gaussian mechanism, and its two inverses."""

import math
from collections.abc import Callable, Iterable, Sequence

from dpxfin.accounting.events import Event, Gaussian
from dpxfin.mechanisms.arguments import require_delta, require_non_negative, require_positive
from dpxfin.spec import implements


@implements("ACC-8")
def gaussian_delta(*, mu: float, epsilon: float) -> float:
    """Compute the exact δ of the Gaussian mechanism.

    Args:
        mu: The L2 sensitivity divided by the noise's standard deviation.
        epsilon: The ε at which δ is stated.

    Returns:
        The minimum δ, rounded up.
    """
    from scipy.special import erfcx

    mu, epsilon = require_non_negative("mu", mu), require_non_negative("epsilon", epsilon)
    if mu == 0:
        return 0.0
    lower_argument, upper_argument = (epsilon / mu - mu / 2) / math.sqrt(2), (epsilon / mu + mu / 2) / math.sqrt(2)
    # Both terms share the factor exp(-near²), so e^ε is never formed.
    common_factor = math.exp(-lower_argument * lower_argument) / 2
    first_term = common_factor * float(erfcx(lower_argument)) if lower_argument > 0 else math.erfc(lower_argument) / 2
    # The last term keeps the result a bound when the difference is lost to rounding.
    return min(1.0, first_term - common_factor * float(erfcx(upper_argument)) + 4e-15 * first_term)


@implements("ACC-8")
def gaussian_epsilon(*, mu: float, delta: float) -> float:
    """Compute the exact ε of the Gaussian mechanism.

    Args:
        mu: The L2 sensitivity divided by the noise's standard deviation.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The minimum ε, rounded up.

    >>> round(gaussian_epsilon(mu=1.0, delta=1e-5), 3)
    4.377
    """
    delta = require_delta(delta)
    if gaussian_delta(mu=mu, epsilon=0.0) <= delta:
        return 0.0
    return _bisect_minimum(lambda epsilon: gaussian_delta(mu=mu, epsilon=epsilon) <= delta)


@implements("ACC-8")
def gaussian_noise_std(*, epsilon: float, delta: float, sensitivity: float) -> float:
    """Calibrate the Gaussian mechanism exactly, for any ε.

    Args:
        epsilon: The budget's ε.
        delta: The budget's δ.
        sensitivity: The query's L2 sensitivity.

    Returns:
        The minimum standard deviation of the noise.

    >>> round(gaussian_noise_std(epsilon=1.0, delta=1e-5, sensitivity=1.0), 4)
    3.7306
    """
    epsilon, delta = require_positive("epsilon", epsilon), require_delta(delta)
    sensitivity = require_positive("sensitivity", sensitivity)
    noise_std = sensitivity * _bisect_minimum(lambda noise: gaussian_delta(mu=1 / noise, epsilon=epsilon) <= delta)
    return require_positive("the noise for this epsilon, delta and sensitivity", noise_std)


@implements("ACC-9", "ACC-17")
def compose_gaussian_mu(events: Iterable[Gaussian]) -> float:
    """Return μ of the single Gaussian mechanism that is equivalent to `events`."""
    return math.hypot(*(math.sqrt(event.count) / event.noise_multiplier for event in events))


def compute_exact_mu(plan: Sequence[Event]) -> float | None:
    """Return μ if the simplified `plan` has only `Gaussian` events, or else None."""
    gaussians = [event for event in plan if isinstance(event, Gaussian)]
    return min(compose_gaussian_mu(gaussians), 1e300) if len(gaussians) == len(plan) else None


def _bisect_minimum(predicate: Callable[[float], bool]) -> float:
    """Bisect on a logarithmic scale, and return a value that satisfies `predicate`."""
    low, high = 1e-300, 1e300
    if not predicate(high):
        return math.inf
    for _ in range(64):
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high

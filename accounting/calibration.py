"""Calibration: the minimum noise multiplier that meets a budget."""

import math
from collections.abc import Callable, Sequence

from dpxfin.accounting.bounds import epsilon_of
from dpxfin.accounting.events import Event
from dpxfin.accounting.rdp import rdp_epsilon
from dpxfin.mechanisms.arguments import require_delta, require_positive
from dpxfin.spec import implements

MIN_NOISE_MULTIPLIER, MAX_NOISE_MULTIPLIER = 1e-3, 1e9
_RDP_TO_PLD_RATIO = 1.07  # typical; it only sets where the exact search starts


@implements("ACC-13")
def calibrate_noise(events_at: Callable[[float], Sequence[Event]], *, epsilon: float, delta: float) -> float:
    """Find the minimum noise multiplier, to about 0.1%, whose plan meets a budget.

    Args:
        events_at: A function from a noise multiplier to the plan.
        epsilon: The budget's ε.
        delta: The budget's δ.

    Returns:
        A noise multiplier of at least `MIN_NOISE_MULTIPLIER` for which `epsilon_of` has confirmed the budget.

    Raises:
        ValueError: If `MAX_NOISE_MULTIPLIER` does not meet the budget.
    """
    epsilon, delta = require_positive("epsilon", epsilon), require_delta(delta)
    # RDP costs a tenth of PLD and has nearly its slope, which leaves about three exact evaluations.
    start, slope = _search_noise(
        lambda noise: rdp_epsilon(events_at(noise), delta=delta), epsilon * _RDP_TO_PLD_RATIO, 10, -1
    )
    noise, _ = _search_noise(
        lambda noise: epsilon_of(events_at(noise), delta=delta).epsilon, epsilon, start or 10, slope
    )
    if noise is None:
        raise ValueError(
            f"no noise multiplier up to {MAX_NOISE_MULTIPLIER:g} fits epsilon {epsilon:g} at delta {delta:g}: "
            "raise epsilon or delta, or reduce the cost of the events that do not depend on the noise"
        )
    return noise


def _search_noise(
    compute_epsilon: Callable[[float], float], target: float, noise: float, slope: float, tolerance: float = 1e-3
) -> tuple[float | None, float]:
    """Run a bracketed secant search on log ε against log noise. Return a sufficient noise and the last slope."""
    lower, upper = 0.0, math.inf
    previous: tuple[float, float] | None = None
    for iteration in range(60):
        epsilon = compute_epsilon(noise)
        log_ratio = math.log(min(max(epsilon / target, 1e-30), 1e30))
        lower, upper = (lower, noise) if epsilon <= target else (noise, upper)
        if previous is not None:
            slope = min((log_ratio - previous[1]) / math.log(noise / previous[0]), -1e-3)
        converged = epsilon <= target and log_ratio >= tolerance * max(slope, -3)
        if converged or upper <= max(lower * (1 + tolerance), MIN_NOISE_MULTIPLIER) or lower >= MAX_NOISE_MULTIPLIER:
            break
        previous = noise, log_ratio
        # Aim at the middle of the tolerance, on the side that fits.
        noise *= math.exp(min(max(tolerance / 2 - log_ratio / slope, -5), 5))
        bracketed = lower > 0 and upper < math.inf
        if bracketed and (not lower < noise < upper or (iteration > 5 and iteration % 2)):
            noise = math.sqrt(lower * upper)
        noise = min(max(noise, MIN_NOISE_MULTIPLIER), MAX_NOISE_MULTIPLIER)
    return (upper if upper < math.inf else None), max(min(slope, -0.3), -4)

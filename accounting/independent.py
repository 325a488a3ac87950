"""An independent accountant, which brackets the true ε from both sides.

Another upper bound could never show that a claim is too low. This one shares no formula with those that give the
claim: it takes each privacy loss from the two output densities, rounds it without bias, and convolves with NumPy.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dpxfin.accounting.events import (
    Approximate,
    DiscreteGaussian,
    Event,
    Laplace,
    PoissonGaussian,
    Pure,
    simplify_events,
)
from dpxfin.accounting.pld import MAX_EVENTS, estimate_rounding_error
from dpxfin.accounting.rdp import Vector
from dpxfin.mechanisms.arguments import require_delta
from dpxfin.spec import implements

_NODE_COUNT = 8_001
_TAIL_DEVIATIONS = 11.0  # deviations; the mass beyond is under 1e-27
_PRECISION = 2e-3  # the half-width to aim for, relative to ε
_MAX_GRID_POINTS = 2**22  # grid points times distinct events


@dataclass(frozen=True)
class CrossCheck:
    """A bracket on a plan's true ε. Beyond this accountant's size limits it runs from 0 to infinity.

    Attributes:
        lower: The lower bound on ε.
        upper: The upper bound on ε.
        delta: The δ at which ε is stated.
    """

    lower: float
    upper: float
    delta: float

    @property
    def conclusive(self) -> bool:
        """Whether the bracket is narrow enough to catch a claim that is 5% too low."""
        return self.upper <= 1.05 * self.lower + 1e-6

    def refutes(self, epsilon: float) -> bool:
        """Return whether the claimed `epsilon` is below the true ε."""
        return not epsilon >= self.lower


@implements("ACC-15")
def cross_check(events: Iterable[Event], *, delta: float) -> CrossCheck:
    """Bracket ε without dp-accounting, the Rényi accountant or the analytic Gaussian.

    It detects an ε that is too low for these events, whether edited or miscalculated. It cannot detect events that
    differ from what was run, or an understatement smaller than the bracket's width.

    Args:
        events: The plan, fixed before any row is read.
        delta: The δ at which ε is stated, in (0, 1).

    Returns:
        The bracket.
    """
    plan, delta = simplify_events(events), require_delta(delta)
    if not plan:
        return CrossCheck(0.0, 0.0, delta)
    inconclusive = CrossCheck(0.0, math.inf, delta)
    if len(plan) > MAX_EVENTS or estimate_rounding_error(plan) > delta / 4:
        return inconclusive
    try:
        with np.errstate(all="ignore"):
            sides = (False, True) if any(isinstance(event, PoissonGaussian) for event in plan) else (False,)
            lower, upper = np.max([_bracket_epsilon(plan, delta, adding) for adding in sides], axis=0)
    except ArithmeticError:
        return inconclusive
    return CrossCheck(float(lower), float(upper), delta) if lower <= upper else inconclusive


def _bracket_epsilon(plan: Sequence[Event], delta: float, adding: bool) -> tuple[float, float]:
    steps = [(*_tabulate_losses(event, adding), event.count) for event in plan]
    tail_probability = (
        delta / 1000
    )  # allowed for each of: the rounding's tail, and the mass beyond either end of the window
    spread = math.sqrt(-math.log(tail_probability) * sum(event.count for event in plan) / 2)  # Hoeffding, in grid steps
    min_loss, max_loss = (
        -_compute_chernoff_bound([(-loss, mass, count) for loss, mass, count in steps], tail_probability),
        _compute_chernoff_bound(steps, tail_probability),
    )
    width = max(max_loss - min_loss, 1e-9)
    if not width < 1e12:
        raise OverflowError
    target_size = max(width * spread / (_PRECISION * max(max_loss, width / 4)), 4 * spread, 2**12)
    size = 2 ** min(math.ceil(math.log2(target_size)), math.floor(math.log2(_MAX_GRID_POINTS / max(len(plan), 2))))
    if size < 4 * spread:
        raise OverflowError
    grid = width / (size - 2 * spread - 2)
    error, first_index = spread * grid, math.floor(min_loss / grid - spread)

    spectrum = np.ones(size // 2 + 1, dtype=np.complex128)
    for loss, mass, count in steps:
        below, fraction = np.divmod(loss / grid, 1)
        cell = (below % size).astype(np.intp)
        cells = np.bincount(cell, mass * (1 - fraction), size) + np.bincount((cell + 1) % size, mass * fraction, size)
        spectrum *= np.fft.rfft(cells) ** count
    masses = np.roll(np.fft.irfft(spectrum, size), -first_index % size)
    losses = (first_index + np.arange(size, dtype=np.float64)) * grid

    finite_mass = math.exp(
        sum(event.count * math.log1p(-event.delta) for event in plan if isinstance(event, Approximate))
    )
    target, slack = (delta - (1 - finite_mass)) / finite_mass, 3 * tail_probability + estimate_rounding_error(plan)
    return max(0.0, _solve_epsilon(losses, masses, target + slack) - error), _solve_epsilon(
        losses, masses, target - slack
    ) + error


def _tabulate_losses(event: Event, adding: bool) -> tuple[Vector, Vector]:
    """One step's privacy loss log(P/Q) at a set of outputs, and the probability of each under P."""
    if isinstance(event, Pure | Approximate):
        loss = np.array([event.epsilon, -event.epsilon])
        return loss, 1 / (1 + np.exp(-loss))
    scale = event.noise_multiplier
    if isinstance(event, Laplace):  # centred on 0 and on 1; the loss is constant outside them
        edges = np.linspace(0, 1, _NODE_COUNT)
        outputs = np.concatenate([[0], (edges[1:] + edges[:-1]) / 2, [1]])
        return (1 - 2 * outputs) / scale, np.diff(np.concatenate([[0], 1 - np.exp(-edges / scale) / 2, [1]]))
    noise = np.linspace(-_TAIL_DEVIATIONS, _TAIL_DEVIATIONS, _NODE_COUNT)
    if (
        isinstance(event, DiscreteGaussian)
        and (points := math.ceil(_TAIL_DEVIATIONS * scale / event.grid)) < _NODE_COUNT
    ):
        noise = np.arange(-points, points + 1) * event.grid / scale  # a finer lattice is thinned to the nodes above
    mass = np.exp(-noise * noise / 2)
    mass /= mass.sum()
    absent, present = (noise - 0.5 / scale) / scale, (noise + 0.5 / scale) / scale
    if not isinstance(event, PoissonGaussian):
        return present, mass
    rate = event.sample_rate
    absent, present = (np.logaddexp(math.log1p(-rate), math.log(rate) + loss) for loss in (absent, present))
    if adding:
        return -absent, mass
    return np.concatenate([absent, present]), np.concatenate([(1 - rate) * mass, rate * mass])


def _compute_chernoff_bound(steps: Sequence[tuple[Vector, Vector, int]], tail_probability: float) -> float:
    """A value that the total loss exceeds with probability at most `tail_probability`."""
    deviation = math.sqrt(sum(count * float(mass @ (loss - mass @ loss) ** 2) for loss, mass, count in steps))
    tilts = np.geomspace(0.01, 30, 14) / max(deviation, 1e-12)
    log_moments = np.zeros_like(tilts)
    for loss, mass, count in steps:
        terms = np.outer(tilts, loss) + np.log(mass)
        peaks = terms.max(axis=1)
        log_moments += count * (peaks + np.log(np.exp(terms - peaks[:, None]).sum(axis=1)))
    return float(np.min((log_moments - math.log(tail_probability)) / tilts))


def _solve_epsilon(losses: Vector, masses: Vector, delta: float) -> float:
    """The least ε ≥ 0 at which E[max(0, 1 - e^(ε - loss))] is at most δ."""
    if delta <= 0:
        return math.inf
    low, high = 0.0, max(float(losses[-1]), 0.0)
    for _ in range(32):
        middle = (low + high) / 2
        above = int(np.searchsorted(losses, middle))
        fits = -np.expm1(middle - losses[above:]) @ masses[above:] <= delta
        low, high = (low, middle) if fits else (middle, high)
    return low

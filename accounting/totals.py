"""The total privacy cost of several runs, each of which may be chosen after seeing the earlier ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dpxfin.accounting.composition import sum_event_deltas
from dpxfin.accounting.events import Event
from dpxfin.accounting.rdp import ORDERS, Vector, compute_conversion_cost, rdp_curve
from dpxfin.accounting.reservations import Reservation
from dpxfin.spec import implements

# From order 4 upwards, the filter of a higher limit admits all that the filter of a lower limit admits.
FILTER_ORDERS = ORDERS[ORDERS >= 4]
TAIL_FRACTION = 0.1
_BISECTION_STEPS = 60


class PrivacyTotal(NamedTuple):
    """The cost of several runs together.

    Attributes:
        run_count: Number of runs.
        epsilon: Total ε, or None if a run has no guarantee.
        delta: Sum of the runs' δ.
    """

    run_count: int
    epsilon: float | None
    delta: float


@dataclass(frozen=True)
class _RunCost:
    """One run's worst case over its banks. `divergences` has one value for each of `FILTER_ORDERS`."""

    epsilon: float
    delta: float
    divergences: Vector


@implements("ACC-20")
def compose_runs(
    ledgers: Iterable[Mapping[str, Reservation]], *, separate: bool = False, plain_sum: bool = False
) -> PrivacyTotal:
    """Compose the runs on these ledgers. The result never exceeds the sums of their ε and of their δ.

    Args:
        ledgers: Each ledger's reservations, by run. A run counts once, at its highest cost on any ledger, because
            another run may assign the same row to another bank.
        separate: Whether rows stay at one bank, as in a deployment. The total is then the largest of any ledger.
        plain_sum: Add the runs' ε, as a format 1 release does.

    Returns:
        The number of runs and their total (ε, δ).

    >>> from dpxfin.accounting import Gaussian
    >>> events = (Gaussian(noise_multiplier=5.11),)
    >>> runs = {name: Reservation(name, "transaction", True, 1.0, 1e-8, events) for name in "abcdefghijkl"}
    >>> round(compose_runs([runs]).epsilon, 1)
    4.4
    """
    if separate and (totals := [compose_runs([ledger], plain_sum=plain_sum) for ledger in ledgers]):
        run_counts, epsilons, deltas = zip(*totals, strict=True)
        return PrivacyTotal(max(run_counts), None if None in epsilons else max(epsilons), max(deltas))
    reservations_by_run = defaultdict(list)
    for ledger in ledgers:
        for name, reservation in ledger.items():
            reservations_by_run[name].append(reservation)
    runs = list(reservations_by_run.values())
    delta = math.fsum(max(reservation.delta for reservation in run) for run in runs)
    if not all(reservation.guarantee for run in runs for reservation in run):
        return PrivacyTotal(len(runs), None, delta)
    epsilon = sum(sorted(map(_get_max_epsilon, runs)), 0.0)
    if len(runs) > 1 and not plain_sum:
        epsilon = _search_filter_limit([_compute_run_cost(run) for run in runs], epsilon)
    return PrivacyTotal(len(runs), epsilon, delta)


@implements("DDP-6")
def compose_collusion_epsilon(ledgers: Iterable[Mapping[str, Reservation]], *, separate: bool = False) -> float | None:
    """Return the ε of `compose_runs` if every other bank colludes, or None if no run assumes honest banks."""
    ledgers = list(ledgers)
    if all(run.min_honest_banks == 1 for ledger in ledgers for run in ledger.values()):
        return None
    worst_cases = [{name: run.remove_assumption() for name, run in ledger.items()} for ledger in ledgers]
    return compose_runs(worst_cases, separate=separate).epsilon


def _get_max_epsilon(run: Sequence[Reservation]) -> float:
    return max(reservation.epsilon or 0.0 for reservation in run)


def _compute_run_cost(run: Sequence[Reservation]) -> _RunCost:
    divergences = np.stack([_compute_divergences(reservation.events) for reservation in run]).max(axis=0)
    return _RunCost(_get_max_epsilon(run), max(reservation.delta for reservation in run), divergences)


@lru_cache(maxsize=1024)  # runs and banks usually share a plan
def _compute_divergences(events: tuple[Event, ...]) -> Vector:
    with suppress(ValueError):  # counts beyond the accountants' limits leave only the plain sum
        if sum_event_deltas(events) == 0:  # an event with its own δ has no finite Rényi divergence
            return rdp_curve(events, orders=FILTER_ORDERS)
    return np.full_like(FILTER_ORDERS, np.inf)


@implements("ACC-20")
def _search_filter_limit(runs: Sequence[_RunCost], epsilon_sum: float) -> float:
    """Return the least limit whose Rényi filter admits `runs`, or `epsilon_sum` if that is lower."""
    if any(run.delta == 0 for run in runs):
        return epsilon_sum
    epsilons, log_deltas = np.array([run.epsilon for run in runs]), np.log([run.delta for run in runs])
    rho = np.maximum.accumulate(np.sum([run.divergences for run in runs], axis=0) / FILTER_ORDERS)

    def is_admitted(limit: float) -> bool:
        log_slack = math.log1p(-TAIL_FRACTION) + float(np.min(log_deltas - np.logaddexp(0, limit - epsilons)))
        capacities = (limit - compute_conversion_cost(FILTER_ORDERS, log_slack)) / FILTER_ORDERS
        # The order follows from the limit. Choosing the order that suits `rho` would make it depend on outputs.
        order_index = np.argmax(capacities)
        return bool(rho[order_index] <= capacities[order_index])

    low, high = max(map(_compute_min_limit, runs)), epsilon_sum
    if low >= high or not is_admitted(high):
        return epsilon_sum
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_admitted(middle) else (middle, high)
    return high


def _compute_min_limit(run: _RunCost) -> float:
    """Return the least limit E ≥ ε for which the run's δ at 2E - ε is at most `TAIL_FRACTION` of its reserved δ."""
    log_tail = math.log(TAIL_FRACTION) + math.log(run.delta)
    tail_epsilon = float(np.min(run.divergences + compute_conversion_cost(FILTER_ORDERS, log_tail)))
    return max(run.epsilon, (run.epsilon + tail_epsilon) / 2)

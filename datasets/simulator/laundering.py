"""Laundering payments: attempts of AMLworld's eight typologies, and isolated payments outside any pattern."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dpxfin.datasets.simulator.accounts import AccountPopulation
from dpxfin.datasets.simulator.payments import PAYMENT_DTYPE, PaymentRecords, create_payments
from dpxfin.datasets.simulator.profile import (
    ACH,
    BITCOIN,
    CHEQUE,
    CURRENCY_FRACTIONS,
    CURRENCY_POSITIVE_COUNTS,
    DURATION_MINUTES,
    PATTERN_POSITIVE_COUNT,
    POSITIVE_COUNT,
    IntegerArray,
    sample_categorical,
)
from dpxfin.spec.arrays import Vector

# (payer, payee, flow) in chronological order. Payments with the same flow index forward the same funds.
type EdgeList = list[tuple[int, int, int]]


@dataclass(frozen=True)
class Typology:
    """A graph pattern of laundering payments.

    Attributes:
        name: The typology's name in IBM's pattern files.
        header_suffix: The text after the name in an attempt's header, with a placeholder for the size.
        attempt_count: The number of attempts in HI-Small.
        row_count: The number of rows in those attempts.
        sizes: The valid values of the size parameter: a degree or a number of hops.
        window_hours: The length of the time window that contains an attempt's payments.
        build_edges: Builds the pattern of a given size.
        starts_window: Whether the first payment is at the start of the window instead of a random time within it.
    """

    name: str
    header_suffix: str
    attempt_count: int
    row_count: int
    sizes: range
    window_hours: int
    build_edges: Callable[[int], EdgeList]
    starts_window: bool = False

    def fit_size_distribution(self) -> Vector:
        """Return the truncated geometric distribution over `sizes` that matches HI-Small's mean rows per attempt."""
        edge_counts = np.array([len(self.build_edges(size)) for size in self.sizes])
        candidates = np.exp(np.linspace(-0.5, 0.5, 1001)[:, None] * edge_counts)
        candidates /= candidates.sum(axis=1, keepdims=True)
        errors = np.abs(candidates @ edge_counts - self.row_count / self.attempt_count)
        probabilities: Vector = candidates[errors.argmin()]
        return probabilities


def _build_bipartite(size: int) -> EdgeList:
    return [(i, size + i, i) for i in range(size)]


def _build_cycle(size: int) -> EdgeList:
    return [(i, (i + 1) % size, 0) for i in range(size)]


def _build_fan_in(size: int) -> EdgeList:
    return [(1 + i, 0, i) for i in range(size)]


def _build_fan_out(size: int) -> EdgeList:
    return [(0, 1 + i, i) for i in range(size)]


def _build_gather_scatter(size: int) -> EdgeList:
    return _build_fan_in(size) + [(0, 1 + size + i, size + i) for i in range(size)]


def _build_random_walk(size: int) -> EdgeList:
    return [(i, i + 1, 0) for i in range(size)]


def _build_scatter_gather(size: int) -> EdgeList:
    return _build_fan_out(size) + [(1 + i, 1 + size, i) for i in range(size)]


def _build_stack(size: int) -> EdgeList:
    return _build_bipartite(size) + [(size + i, 2 * size + i, i) for i in range(size)]


TYPOLOGIES = (
    Typology("BIPARTITE", "", 49, 263, range(1, 16), 48, _build_bipartite),
    Typology("CYCLE", ":  Max {} hops", 54, 287, range(2, 13), 96, _build_cycle, starts_window=True),
    Typology("FAN-IN", ":  Max {}-degree Fan-In", 40, 318, range(1, 17), 96, _build_fan_in, starts_window=True),
    Typology("FAN-OUT", ":  Max {}-degree Fan-Out", 48, 342, range(1, 17), 96, _build_fan_out, starts_window=True),
    Typology("GATHER-SCATTER", ":  Max {}-degree Fan-In", 51, 716, range(1, 15), 192, _build_gather_scatter),
    Typology("RANDOM", ":  Max {} hops", 41, 191, range(1, 12), 96, _build_random_walk),
    Typology("SCATTER-GATHER", "", 44, 626, range(1, 17), 96, _build_scatter_gather, starts_window=True),
    Typology("STACK", "", 43, 466, range(1, 16), 96, _build_stack),
)

# Each currency's positives, minus the expected number outside patterns. No attempt uses Bitcoin.
_CURRENCY_WEIGHTS = CURRENCY_POSITIVE_COUNTS - (POSITIVE_COUNT - PATTERN_POSITIVE_COUNT) * CURRENCY_FRACTIONS
_CURRENCY_WEIGHTS[BITCOIN] = 0


@dataclass(frozen=True)
class AttemptGroup:
    """All laundering attempts of one typology and size.

    Attributes:
        typology: The attempts' typology.
        size: The argument of `typology.build_edges`.
        payments: Each attempt's payments in chronological order, shape [attempt_count, edge_count].
    """

    typology: Typology
    size: int
    payments: PaymentRecords


def generate_attempts(
    rng: np.random.Generator, accounts: AccountPopulation, max_row_count: int
) -> tuple[AttemptGroup, ...]:
    """Generate complete laundering attempts until the next one would exceed `max_row_count`.

    Args:
        rng: The random generator.
        accounts: The simulated accounts.
        max_row_count: The limit on the total number of payments.

    Returns:
        One group for each typology and size that was sampled.
    """
    variants = [(typology, size) for typology in TYPOLOGIES for size in typology.sizes]
    weights = np.concatenate([typology.attempt_count * typology.fit_size_distribution() for typology in TYPOLOGIES])
    samples = sample_categorical(rng, weights, max_row_count)
    edge_counts = np.array([len(typology.build_edges(size)) for typology, size in variants])
    attempt_counts = np.bincount(samples[edge_counts[samples].cumsum() <= max_row_count], minlength=len(variants))
    return tuple(
        _generate_attempt_group(rng, accounts, typology, size, int(attempt_count))
        for (typology, size), attempt_count in zip(variants, attempt_counts, strict=True)
        if attempt_count
    )


def flatten_attempts(groups: tuple[AttemptGroup, ...]) -> PaymentRecords:
    """Concatenate the payments of all attempts in `groups`, which may be empty."""
    return np.concatenate([np.zeros(0, PAYMENT_DTYPE), *(group.payments.ravel() for group in groups)])


def generate_isolated_laundering(
    rng: np.random.Generator, accounts: AccountPopulation, row_count: int
) -> PaymentRecords:
    """Generate laundering payments that belong to no pattern.

    Args:
        rng: The random generator.
        accounts: The simulated accounts. Payers are sampled uniformly, so most have low activity.
        row_count: The number of payments.

    Returns:
        Payments in their payers' currencies, with smaller amounts than those of attempts.
    """
    payers = accounts.sample_uniformly(rng, row_count)
    minutes = rng.integers(DURATION_MINUTES, size=row_count)
    payees = np.where(rng.random(row_count) < 0.008, payers, accounts.sample_payees(rng, payers))
    is_small = rng.random(row_count) < 0.86
    usd = np.where(is_small, rng.uniform(50, 5200, row_count), 5200 * np.exp(rng.gamma(1, 2, row_count).clip(0, 14)))
    formats = np.where(rng.random(row_count) < 0.018, CHEQUE, ACH)
    return create_payments(
        accounts, minutes=minutes, payers=payers, payees=payees, usd=usd, formats=formats, is_laundering=True
    )


def _generate_attempt_group(
    rng: np.random.Generator, accounts: AccountPopulation, typology: Typology, size: int, attempt_count: int
) -> AttemptGroup:
    payers, payees, flows = np.array(typology.build_edges(size)).T
    members = _sample_members(rng, accounts, attempt_count, 1 + max(payers.max(), payees.max()))
    shape = (attempt_count, len(flows))
    delays = np.sort(rng.integers(60 * typology.window_hours, size=shape))
    if typology.starts_window:
        delays[:, 0] = 0
    minutes = rng.integers(DURATION_MINUTES, size=(attempt_count, 1)) + delays - delays[:, :1]
    flow_usd = np.where(rng.random(shape) < 0.96, rng.uniform(20, 20_500, shape), np.exp(rng.uniform(10, 20, shape)))
    payments = create_payments(
        accounts,
        minutes=minutes.ravel(),
        payers=members[:, payers].ravel(),
        payees=members[:, payees].ravel(),
        usd=(flow_usd[:, flows] * rng.uniform(0.9, 1.0, shape)).ravel(),
        formats=ACH,
        is_laundering=True,
    )
    return AttemptGroup(typology, size, payments.reshape(shape))


def _sample_members(
    rng: np.random.Generator, accounts: AccountPopulation, attempt_count: int, member_count: int
) -> IntegerArray:
    """Sample distinct customers for each attempt. Sampling by activity gives them legitimate payments too."""

    def sample_currencies(count: int) -> IntegerArray:
        return sample_categorical(rng, _CURRENCY_WEIGHTS, count)

    currencies = np.repeat(sample_currencies(attempt_count), member_count)
    currencies = np.where(rng.random(len(currencies)) < 0.35, currencies, sample_currencies(len(currencies)))
    members = accounts.sample_by_activity(rng, currencies).reshape(attempt_count, member_count)
    is_same_bank = rng.random(members.shape) < 0.025
    members = np.where(is_same_bank, accounts.get_next_customers(np.roll(members, 1, axis=1)), members)
    while True:  # resample duplicates within an attempt
        order = members.argsort(axis=1)
        attempts, ranks = np.nonzero(np.diff(np.take_along_axis(members, order, axis=1)) == 0)
        if not len(attempts):
            return members
        members[attempts, order[attempts, ranks]] = accounts.sample_by_activity(rng, sample_currencies(len(attempts)))

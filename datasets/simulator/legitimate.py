"""Legitimate payments: standing orders, reinvestments, and transfers to new counterparties.

Row counts in constants are for a table of HI-Small's size. `scale` is the ratio of a table's size to that size.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dpxfin.datasets.simulator.accounts import AccountPopulation
from dpxfin.datasets.simulator.payments import PaymentRecords, create_conversions, create_payments, shuffle_payments
from dpxfin.datasets.simulator.profile import (
    ACH,
    BITCOIN,
    BITCOIN_FORMAT,
    CURRENCY_FRACTIONS,
    DURATION_MINUTES,
    HUB_ROW_FRACTION,
    LOG_USD_MOMENTS,
    MINUTES_PER_DAY,
    REINVESTMENT,
    ROW_COUNT,
    IntegerArray,
    sample_categorical,
)


@dataclass(frozen=True)
class _OrderSchedule:
    """The due days and the volume of one class of standing orders."""

    days: tuple[int, ...]  # days of September 2022, which began on a Thursday
    rows_per_day: int
    orders_per_pair: float
    midnight_fraction: float = 0.02


_SCHEDULES = (
    _OrderSchedule((1, 2, 3, 4, 5, 6, 7, 8, 9, 10), 192_000, 2.05),
    _OrderSchedule((1, 2, 5, 6, 7, 8, 9), 273_000, 2.05),
    _OrderSchedule((2, 9), 169_000, 1.25),
    _OrderSchedule((2,), 99_000, 1.25),
    _OrderSchedule((1,), 137_000, 1.25, midnight_fraction=0.95),
)
_SCHEDULED_ROW_COUNT = sum(len(schedule.days) * schedule.rows_per_day for schedule in _SCHEDULES)
_HUB_ORDER_FRACTION = HUB_ROW_FRACTION * ROW_COUNT / _SCHEDULED_ROW_COUNT
_REINVESTMENT_ROW_COUNT = 495_000
# Transfers to new counterparties resemble laundering, so these two counts determine how predictive history is.
_SINGLE_TRANSFER_ROW_COUNT = 70_000
_BURST_ROW_COUNT = 30_000
_LAUNDERER_TRANSFERS_PER_POSITIVE = 0.27

# Indexed like PAYMENT_FORMATS. The Bitcoin format is determined by the currency.
_CUSTOMER_FORMAT_WEIGHTS = (1653, 1173, 425, 413, 0, 172, 0)
_HUB_FORMAT_WEIGHTS = (211, 150, 0, 78, 0, 0, 0)


def generate_background_payments(
    rng: np.random.Generator, accounts: AccountPopulation, *, negative_count: int, hub_positive_count: int
) -> PaymentRecords:
    """Generate legitimate payments, and the hub bank's standing orders that are labelled as laundering.

    As in HI-Small, no feature distinguishes the hub's positives from other payments of the same standing order.

    Args:
        rng: The random generator.
        accounts: The simulated accounts.
        negative_count: The exact number of legitimate payments.
        hub_positive_count: The exact number of additional hub payments that are labelled as laundering.

    Returns:
        The hub's payments, followed by the customers'.
    """
    hub_negative_count = round(HUB_ROW_FRACTION * negative_count)
    hub_payments = _generate_exact_count(
        rng, accounts, _generate_hub_payments, hub_negative_count + hub_positive_count, HUB_ROW_FRACTION
    )
    hub_payments["laundering"][:hub_positive_count] = True
    customer_payments = _generate_exact_count(
        rng, accounts, _generate_customer_payments, negative_count - hub_negative_count, 1 - HUB_ROW_FRACTION
    )
    return np.concatenate([hub_payments, customer_payments])


def generate_launderer_transfers(
    rng: np.random.Generator, accounts: AccountPopulation, laundering: PaymentRecords
) -> PaymentRecords:
    """Generate legitimate transfers between accounts that also launder.

    Without them every transfer between two known launderers would be a positive, which is not true of HI-Small.

    Args:
        rng: The random generator.
        accounts: The simulated accounts.
        laundering: The laundering payments. Those in Bitcoin are ignored.

    Returns:
        ACH transfers, about half of which have the payer and payee of one laundering payment.
    """
    candidates = laundering[laundering["currency"] != BITCOIN]
    count = round(_LAUNDERER_TRANSFERS_PER_POSITIVE * len(candidates))
    first, second = rng.choice(candidates, count), rng.choice(candidates, count)
    minutes = rng.integers(DURATION_MINUTES, size=count)
    payees = np.where(rng.random(count) < 0.5, first["payee"], second["payee"])
    return _generate_payments(rng, accounts, minutes=minutes, payers=first["payer"], payees=payees, formats=ACH)


def _generate_exact_count(
    rng: np.random.Generator,
    accounts: AccountPopulation,
    generate: Callable[[np.random.Generator, AccountPopulation, float], PaymentRecords],
    row_count: int,
    row_fraction: float,
) -> PaymentRecords:
    """Oversample a class of payments that is `row_fraction` of HI-Small, and keep `row_count` of them at random."""
    full_scale_count = row_fraction * ROW_COUNT
    payments = generate(rng, accounts, 1.01 * row_count / full_scale_count)
    while (shortfall := row_count - len(payments)) > 0:
        payments = np.concatenate([payments, generate(rng, accounts, (shortfall + 20) / full_scale_count)])
    return shuffle_payments(rng, payments)[:row_count]


def _generate_hub_payments(rng: np.random.Generator, accounts: AccountPopulation, scale: float) -> PaymentRecords:
    def sample_pairs(count: int) -> tuple[IntegerArray, IntegerArray]:
        currencies = sample_categorical(rng, CURRENCY_FRACTIONS, count)
        return accounts.customer_count + currencies, accounts.sample_by_activity(rng, currencies)

    return _generate_standing_orders(rng, accounts, scale * _HUB_ORDER_FRACTION, sample_pairs, _HUB_FORMAT_WEIGHTS)


def _generate_customer_payments(rng: np.random.Generator, accounts: AccountPopulation, scale: float) -> PaymentRecords:
    def sample_pairs(count: int) -> tuple[IntegerArray, IntegerArray]:
        payers = _sample_active_payers(rng, accounts, count)
        is_self_payment = rng.random(count) < 0.006
        return payers, np.where(is_self_payment, payers, accounts.sample_payees(rng, payers, foreign_fraction=0.014))

    order_scale = scale * (1 - _HUB_ORDER_FRACTION)
    parts = [
        _generate_standing_orders(rng, accounts, order_scale, sample_pairs, _CUSTOMER_FORMAT_WEIGHTS),
        _generate_reinvestments(rng, accounts, scale),
        _generate_new_counterparty_transfers(rng, accounts, scale),
    ]
    return np.concatenate([*parts, *(create_conversions(accounts, part) for part in parts)])


def _generate_standing_orders(
    rng: np.random.Generator,
    accounts: AccountPopulation,
    scale: float,
    sample_pairs: Callable[[int], tuple[IntegerArray, IntegerArray]],
    format_weights: tuple[int, ...],
) -> PaymentRecords:
    """Give each pair one to four orders of fixed format and amount, paid in one half hour of each due day."""
    parts = []
    for schedule in _SCHEDULES:
        pair_count = rng.poisson(schedule.rows_per_day * scale / schedule.orders_per_pair)
        payers, payees = sample_pairs(pair_count)
        order_counts = 1 + rng.binomial(3, (schedule.orders_per_pair - 1) / 3, pair_count)
        payers, payees = payers.repeat(order_counts), payees.repeat(order_counts)
        formats = sample_categorical(rng, format_weights, len(payers))
        formats[accounts.currencies[payers] == BITCOIN] = BITCOIN_FORMAT
        orders = _generate_payments(rng, accounts, minutes=0, payers=payers, payees=payees, formats=formats)
        for day in schedule.days:
            half_hours = _sample_half_hours(rng, pair_count, schedule.midnight_fraction).repeat(order_counts)
            orders["minute"] = (day - 1) * MINUTES_PER_DAY + half_hours + rng.integers(30, size=len(orders))
            parts.append(orders.copy())
    return np.concatenate(parts)


def _generate_reinvestments(rng: np.random.Generator, accounts: AccountPopulation, scale: float) -> PaymentRecords:
    count = rng.poisson(_REINVESTMENT_ROW_COUNT * scale)
    owners = accounts.sample_uniformly(rng, count)
    minutes = _sample_half_hours(rng, count, midnight_fraction=0.46) + rng.integers(30, size=count)
    return _generate_payments(rng, accounts, minutes=minutes, payers=owners, payees=owners, formats=REINVESTMENT)


def _generate_new_counterparty_transfers(
    rng: np.random.Generator, accounts: AccountPopulation, scale: float
) -> PaymentRecords:
    """Generate single transfers and four-day fan-out bursts, from payers that are sampled as launderers are."""
    single_count = rng.poisson(_SINGLE_TRANSFER_ROW_COUNT / 2 * scale)  # for each of the two payer distributions
    burst_count = rng.poisson(_BURST_ROW_COUNT * scale / 9)  # the mean burst has 9 transfers
    single_sizes = np.ones(single_count, np.int64)
    active_sizes = np.r_[single_sizes, rng.integers(2, 17, burst_count)]
    uniform_payers = accounts.sample_uniformly(rng, single_count)
    active_payers = _sample_active_payers(rng, accounts, len(active_sizes)).repeat(active_sizes)
    payers, sizes = np.r_[uniform_payers, active_payers], np.r_[single_sizes, active_sizes]
    payees = np.r_[
        accounts.sample_payees(rng, uniform_payers), accounts.sample_payees(rng, active_payers, foreign_fraction=0.6)
    ]
    start_minutes = rng.integers(DURATION_MINUTES, size=len(sizes)).repeat(sizes)
    minutes = (start_minutes + rng.integers(4 * MINUTES_PER_DAY, size=len(payers))) % DURATION_MINUTES
    return _generate_payments(rng, accounts, minutes=minutes, payers=payers, payees=payees, formats=ACH)


def _generate_payments(
    rng: np.random.Generator,
    accounts: AccountPopulation,
    *,
    minutes: IntegerArray | int,
    payers: IntegerArray,
    payees: IntegerArray,
    formats: IntegerArray | int,
) -> PaymentRecords:
    """Create payments with amounts sampled by format."""
    # HI-Small's log amounts have a sharper peak and heavier tails than a normal distribution, so these are logistic.
    means, stds = LOG_USD_MOMENTS[formats].T
    log_usd = np.clip(rng.logistic(means, stds * np.sqrt(3) / np.pi, len(payers)), np.log(0.01), 23.0)
    return create_payments(
        accounts, minutes=minutes, payers=payers, payees=payees, usd=np.exp(log_usd), formats=formats
    )


def _sample_active_payers(rng: np.random.Generator, accounts: AccountPopulation, count: int) -> IntegerArray:
    return accounts.sample_by_activity(rng, sample_categorical(rng, CURRENCY_FRACTIONS, count))


def _sample_half_hours(rng: np.random.Generator, count: int, midnight_fraction: float) -> IntegerArray:
    """Sample the first minute of a half hour: 0 with probability `midnight_fraction`, and otherwise uniform."""
    return 30 * rng.integers(48, size=count) * (rng.random(count) >= midnight_fraction)

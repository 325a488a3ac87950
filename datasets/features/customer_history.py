"""Features that are computed from a customer's strictly earlier rows, incoming and outgoing, in bounded windows.

A window is [t - length, t), so rows with equal timestamps are not in each other's history. Sums are integers, so a
feature is bit-identical whatever the row order and whatever other customers' rows are.

A *first payment* is not a self-payment, and its account has no row with the same counterparty and direction in the
last 30 days. A row's *history age* is the time since its customer's earliest row in the last 30 days. A first payment
is *established* if its history age is above one day: at the start of a file, every payment is a first payment.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.customers import find_channel_input
from dpxfin.datasets.schema import Column, Schema
from dpxfin.runtime.threads import map_ahead
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

type _Int64Array = NDArray[np.int64]
type _Role = Literal["direction", "counterparty", "amount", "channel", "account"]

_HOUR, _DAY = 3_600, 86_400
_TIME_BITS = 39  # enough for every second of the years 1 to 9999, plus the longest window
MAX_CUSTOMER_COUNT = 1 << (63 - _TIME_BITS)
_CHUNK_SIZE = 1 << 15
_LOG_AMOUNT_SCALE = 2**20  # fixed point
_MAX_CENTS, _LIMB_BITS = 2.0**61, 31  # cents are summed in two limbs, so that 2^31 rows cannot overflow
_NO_MATCH_DISTANCE = 10.0
_MAX_DWELL_HOURS = 168


class _Feature(NamedTuple):
    """A feature's name in reports, the columns that it requires, its public knots and the prior on its weight."""

    name: str
    roles: tuple[_Role, ...]
    knots: tuple[float, ...]
    scale: float = 1.0


_PARTY: tuple[_Role, ...] = ("counterparty",)
_FEATURES = {
    "novelty": _Feature("Counterparty novelty", _PARTY, (0, 1, 2, 4)),
    "pair_count": _Feature("Payments with this counterparty, same direction, 30 days", _PARTY, (0, 1, 4)),
    "opposite_pair_count": _Feature(
        "Payments with this counterparty, opposite direction, 30 days", (*_PARTY, "direction"), (0, 1)
    ),
    "is_self_payment": _Feature("Self-payment", (*_PARTY, "account"), (0, 1)),
    "fan": _Feature("Account's new counterparties, same direction, 4 days", _PARTY, (0, 1, 3, 10), 1.5),
    "opposite_fan": _Feature(
        "Account's new counterparties, opposite direction, 4 days", (*_PARTY, "direction"), (0, 1, 3, 10), 1.5
    ),
    "fan_amount": _Feature("Mean ln amount with new counterparties, 4 days", (*_PARTY, "amount"), (3, 7, 9, 12), 1.5),
    "fan_distance": _Feature(
        "Distance from the mean ln amount with new counterparties", (*_PARTY, "amount"), (0, 0.5, 1, 2.5), 1.5
    ),
    "forwarding_distance": _Feature(
        "Distance from the ln amount of the last opposite first payment",
        (*_PARTY, "amount", "direction"),
        (0, 0.12, 0.3, 1, 3),
        1.5,
    ),
    "day_count": _Feature("Account's payments, same direction, 1 day", (), (0, 20)),
    "week_count": _Feature("Account's payments, same direction, 7 days", (), (0, 100)),
    "opposite_week_count": _Feature("Account's payments, opposite direction, 7 days", ("direction",), (0, 100)),
    "customer_fan": _Feature("Customer's new counterparties, same direction, 4 days", _PARTY, (0, 20)),
    "opposite_customer_fan": _Feature(
        "Customer's new counterparties, opposite direction, 4 days", (*_PARTY, "direction"), (0, 20)
    ),
    "dwell_hours": _Feature("Dwell time (hours)", ("direction",), (0, 3)),
    "pass_through": _Feature("Pass-through ratio (ln), 4 days", ("amount", "direction"), (-1, 1), 0.5),
    "customer_sum": _Feature("Customer's total (ln), same direction, 4 days", ("amount",), (9, 16)),
    "amount_deviation": _Feature("Amount (ln) above the customer's mean, 30 days", ("amount",), (0, 6)),
    "channel_count": _Feature("Account's payments in this channel, same direction, 7 days", ("channel",), (0, 50), 0.5),
    "opposite_channel_fan": _Feature(
        "Account's new counterparties in this channel, opposite direction, 4 days",
        (*_PARTY, "channel", "direction"),
        (0, 10),
    ),
    "channel_sum": _Feature(
        "Customer's total (ln) in this channel, same direction, 4 days", ("amount", "channel"), (9, 16), 0.5
    ),
}


@dataclass(frozen=True)
class CustomerColumns:
    """The columns from which the features are computed, each of shape [row_count]. Codes are in [0, 2^31).

    Attributes:
        customers: The customer's code.
        times: Timestamps in seconds.
        accounts: The account's code. None gives each customer one account.
        counterparties: The counterparty's code. It equals the account's code in a self-payment.
        is_outgoing: The direction. None makes every row outgoing.
        amounts: Non-negative amounts in one currency, with NaN where missing.
        channels: The channel's code.
    """

    customers: NDArray[np.integer]
    times: Vector
    accounts: NDArray[np.integer] | None = None
    counterparties: NDArray[np.integer] | None = None
    is_outgoing: NDArray[np.bool_] | None = None
    amounts: NDArray[np.floating] | None = None
    channels: NDArray[np.integer] | None = None


def select_customer_features(schema: Schema) -> list[str]:
    """Return the keys of the features that the columns of `schema` allow, in the order of the model's inputs."""
    settings = schema.settings
    # An AMLworld row has the input "Same account" already, so it omits the one feature that requires "account".
    roles = {"direction", "counterparty", "amount", "channel"}
    if schema.layout == "table":
        roles = {role for role in ("direction", "counterparty", "amount", "account") if getattr(settings, role)}
        roles |= {"channel"} if find_channel_input(schema) else set()
    return [key for key, feature in _FEATURES.items() if schema.history and roles.issuperset(feature.roles)]


def list_customer_history_inputs(schema: Schema) -> list[Column]:
    """List the history features of `schema` as numeric columns with public knots."""
    features = (_FEATURES[key] for key in select_customer_features(schema))
    return [
        Column(name=f"History: {name}", kind="number", knots=knots, scale=scale) for name, _, knots, scale in features
    ]


def list_customer_history_roles(schema: Schema) -> list[tuple[str, ...]]:
    """List the roles of the columns that each of `list_customer_history_inputs(schema)` requires."""
    return [_FEATURES[key].roles for key in select_customer_features(schema)]


@implements("UNI-7")
def compute_customer_history(columns: CustomerColumns, features: Collection[str], out: NDArray[np.float32]) -> None:
    """Compute each row's features from the strictly earlier rows of its customer.

    Args:
        columns: At least one row, in any order.
        features: The result of `select_customer_features`.
        out: Receives the finite features of the leading rows, shape [row_count, feature_count]. Any further rows of
            `columns` serve only as history.

    Raises:
        ValueError: There are more than 2^24 customers, or the times span more than about 17,000 years.
    """
    if (customer_count := int(columns.customers.max()) + 1) > MAX_CUSTOMER_COUNT:
        raise ValueError(
            f"history features are limited to {MAX_CUSTOMER_COUNT:,} customers, got {customer_count:,}. "
            "Split the table by customer, or disable history."
        )
    if not (time_span := np.ptp(columns.times)) < 2**_TIME_BITS - 31 * _DAY:
        raise ValueError(
            f"history features are limited to times in the years 1 to 9999, got a span of {time_span:.3g} seconds. "
            "Check the time column."
        )
    keys = np.floor(columns.times).astype(np.int64)
    keys += (columns.customers.astype(np.int64) << _TIME_BITS) - keys.min()
    order = np.argsort(keys)
    keys.sort()
    # Customers are independent, so the sorted rows are split at customer boundaries into chunks that fit in the cache.
    boundaries = np.unique(keys.searchsorted(keys[::_CHUNK_SIZE] >> _TIME_BITS << _TIME_BITS))[1:]

    def compute_chunk(chunk: tuple[_Int64Array, _Int64Array]) -> None:
        row_indices, chunk_keys = chunk
        computed = dict(_compute_features(columns, row_indices, chunk_keys))
        values = np.stack([computed[key] for key in features], dtype=np.float32).T
        is_output = row_indices < len(out)
        out[row_indices[is_output]] = values if is_output.all() else values[is_output]

    list(map_ahead(compute_chunk, zip(np.split(order, boundaries), np.split(keys, boundaries), strict=True)))


def _compute_features(
    columns: CustomerColumns, row_indices: _Int64Array, keys: _Int64Array
) -> Iterator[tuple[str, NDArray[np.generic]]]:
    """Yield every feature, by key, for the rows of whole customers in order of `keys`. An absent column is constant."""
    from dpxfin.datasets.features.windows import find_latest_opposite, sum_windows  # Numba is slow to import

    ones = np.ones(len(keys), np.int64)
    account_codes, counterparty_codes, directions, channel_codes = (
        ones if column is None else column[row_indices].astype(np.int64)
        for column in (columns.accounts, columns.counterparties, columns.is_outgoing, columns.channels)
    )

    def split_groups(groups: _Int64Array, codes: _Int64Array) -> _Int64Array:
        indices = pa.array(groups >> 1 << 31 | codes).dictionary_encode().indices
        return np.asarray(2 * np.asarray(indices, np.int64) + directions)

    def sum_days(groups: _Int64Array, values: NDArray[np.generic], day_count: int) -> _Int64Array:
        return np.asarray(sum_windows(keys, groups, values.astype(np.int64, copy=False), day_count * _DAY))

    # Every group is a subset of one customer's rows, even if two customers share an account.
    customers = 2 * np.cumsum(np.diff(keys >> _TIME_BITS, prepend=keys[0] >> _TIME_BITS) > 0) + directions
    accounts = split_groups(customers, account_codes)
    account_channels = split_groups(accounts, channel_codes)

    pair_counts = sum_days(split_groups(accounts, counterparty_codes), ones, 30)
    is_self_payment = (account_codes == counterparty_codes) & (columns.accounts is not None)
    is_first = (pair_counts[0] == 0) & ~is_self_payment
    window_starts = keys.searchsorted(np.maximum(keys - 30 * _DAY, keys >> _TIME_BITS << _TIME_BITS))
    history_days = (keys - keys[window_starts]) / _DAY
    is_established = is_first & (history_days > 1)
    yield "novelty", is_first * (1 + np.minimum(history_days, 3))
    yield "is_self_payment", is_self_payment
    yield from zip(("pair_count", "opposite_pair_count"), pair_counts, strict=True)
    yield from zip(("fan", "opposite_fan"), is_first * sum_days(accounts, is_established, 4), strict=True)
    yield from zip(("customer_fan", "opposite_customer_fan"), sum_days(customers, is_established, 4), strict=True)
    yield "opposite_channel_fan", sum_days(account_channels, is_established, 4)[1]

    yield "day_count", sum_days(accounts, ones, 1)[0]
    yield from zip(("week_count", "opposite_week_count"), sum_days(accounts, ones, 7), strict=True)
    yield "channel_count", sum_days(account_channels, ones, 7)[0]
    latest = find_latest_opposite(keys, accounts, ones, 7 * _DAY)
    yield "dwell_hours", np.where(latest >= 0, (keys - keys[latest]) / _HOUR, _MAX_DWELL_HOURS)
    if columns.amounts is None:
        return

    amounts = columns.amounts[row_indices].astype(np.float64)
    has_amount = ~np.isnan(amounts)
    amounts[~has_amount] = 0
    scaled_logs = np.rint(np.log1p(amounts) * _LOG_AMOUNT_SCALE).astype(np.int64)
    logs = scaled_logs / _LOG_AMOUNT_SCALE
    counts, totals = (sum_days(accounts, is_established * terms, 4)[0] for terms in (has_amount, scaled_logs))
    means = is_first * totals / np.maximum(counts, 1) / _LOG_AMOUNT_SCALE
    is_comparable = is_first & has_amount
    yield "fan_amount", means
    yield "fan_distance", np.where(is_comparable & (counts > 0), np.abs(logs - means), _NO_MATCH_DISTANCE)
    latest = find_latest_opposite(keys, accounts, np.where(is_comparable, scaled_logs, -1), 7 * _DAY)
    distances = np.abs(logs - logs[latest])
    yield "forwarding_distance", np.where(is_comparable & (latest >= 0), distances, _NO_MATCH_DISTANCE)
    counts, totals = (sum_days(customers, terms, 30).sum(axis=0) for terms in (has_amount, scaled_logs))
    deviations = logs - totals / np.maximum(counts, 1) / _LOG_AMOUNT_SCALE
    yield "amount_deviation", np.where(has_amount & (counts > 0), deviations, 0)

    cents = np.rint(np.minimum(100 * amounts, _MAX_CENTS)).astype(np.int64)
    high_limbs, low_limbs = cents >> _LIMB_BITS, cents & (1 << _LIMB_BITS) - 1

    def sum_amounts(groups: _Int64Array) -> Vector:
        return (sum_days(groups, high_limbs, 4) * 2.0**_LIMB_BITS + sum_days(groups, low_limbs, 4)) / 100

    same_sums, opposite_sums = sum_amounts(accounts)
    yield "pass_through", np.log((same_sums + amounts + 1) / (opposite_sums + 1))
    yield "customer_sum", np.log1p(sum_amounts(customers)[0])
    yield "channel_sum", np.log1p(sum_amounts(split_groups(customers, channel_codes))[0])

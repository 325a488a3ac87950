"""Features that are computed from an account's strictly earlier payments.

Payments with equal timestamps are not in each other's history, so the features do not depend on row order. Cumulative
sums are integers, so no rounding error propagates from one account to the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.schema import Column, Schema
from dpxfin.runtime.threads import map_ahead
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

type _Int64Array = NDArray[np.int64]
type _KnotsByName = dict[str, tuple[float, ...]]

_HOUR, _DAY, _WEEK = 3_600, 86_400, 604_800
_TIME_BITS = 39  # enough for every second of the years 1 to 9999, plus one week
_MAX_ACCOUNT_COUNT = 1 << (63 - _TIME_BITS)
_AMOUNT_FIXED_POINT_SCALE = 1024
_CHUNK_SIZE = 1 << 16

_COUNT_KNOTS, _HOUR_KNOTS, _FRACTION_KNOTS = (0, 1, 3, 10, 100), (0, 1, 12, 48, 168), (0, 0.5, 1)
_TIME_FEATURES: _KnotsByName = {
    "Payments in the last hour": (0, 1, 4),
    "Payments in the last day": _COUNT_KNOTS,
    "Payments in the last week": _COUNT_KNOTS,
    "Hours since the last payment": _HOUR_KNOTS,
    "Night share": _FRACTION_KNOTS,
}
_COUNTERPARTY_FEATURES: _KnotsByName = {
    "Earlier payments to this counterparty": (0, 0.5, 1, 2, 4, 10),
    "Hours since the last payment to this counterparty": _HOUR_KNOTS,
    "Hours of history before a new counterparty": (0, 1, 24, 48, 96),
    "New counterparties in the last day": (0, 1, 3, 10),
    "Counterparties so far": _COUNT_KNOTS,
    "Counterparty concentration": _FRACTION_KNOTS,
}
_AMOUNT_FEATURES: _KnotsByName = {"Amount against the account's habit": (-3, -1, 0, 1, 3)}
_BANK_FEATURES: _KnotsByName = {"Cross-bank share": _FRACTION_KNOTS}


@dataclass(frozen=True)
class PaymentColumns:
    """The columns from which history features are computed, each of shape [row_count].

    Attributes:
        accounts: The sending account's code, from 0.
        times: Timestamps in seconds.
        counterparties: The receiving account's code, from 0. None omits the counterparty features.
        amounts: Amounts on a logarithmic scale, with NaN where missing. None omits the amount feature.
        is_cross_bank: Whether the two accounts are at different banks. None omits the cross-bank feature.
    """

    accounts: _Int64Array
    times: Vector
    counterparties: _Int64Array | None = None
    amounts: NDArray[np.float32] | None = None
    is_cross_bank: NDArray[np.bool_] | None = None


def list_history_inputs(schema: Schema) -> list[Column]:
    """List the history features that a table's columns support.

    Args:
        schema: The table's schema.

    Returns:
        Numeric columns with fixed knots, in the order in which they are computed. Empty if `schema.history` is off.
    """
    return [Column(name=f"History: {name}", kind="number", knots=knots) for name, knots, _ in _select_features(schema)]


def list_history_roles(schema: Schema) -> list[tuple[str, ...]]:
    """List what each of `list_history_inputs(schema)` reads besides the account and the time."""
    return [roles for _, _, roles in _select_features(schema)]


def _select_features(schema: Schema) -> list[tuple[str, tuple[float, ...], tuple[str, ...]]]:
    is_amlworld = schema.layout == "amlworld"
    groups = [
        (_TIME_FEATURES, (), True),
        (_COUNTERPARTY_FEATURES, ("counterparty",), is_amlworld or schema.settings.counterparty),
        (_AMOUNT_FEATURES, ("amount",), is_amlworld or schema.settings.amount),
        (_BANK_FEATURES, ("bank",), is_amlworld),
    ]
    return [
        (name, knots, roles)
        for features, roles, is_supported in groups
        if schema.history and is_supported
        for name, knots in features.items()
    ]


@implements("UNI-2")
def compute_history_features(payments: PaymentColumns) -> NDArray[np.float32]:
    """Compute each row's features from the strictly earlier payments of its account.

    Args:
        payments: At least one payment, in any order.

    Returns:
        Features in the order of the rows, shape [row_count, feature_count]. A mean or an elapsed time is NaN where
        no earlier payment defines it.

    Raises:
        ValueError: There are more than 2^24 accounts, or the times span more than about 17,000 years.
    """
    seconds = (payments.times - payments.times.min()).astype(np.int64) + _WEEK
    if (account_count := int(payments.accounts.max()) + 1) > _MAX_ACCOUNT_COUNT:
        raise ValueError(
            f"history features are limited to {_MAX_ACCOUNT_COUNT:,} accounts, got {account_count:,}. "
            "Split the table by account, or disable history."
        )
    if seconds.max() >> _TIME_BITS:
        raise ValueError(
            f"history features are limited to times in the years 1 to 9999, got a span of "
            f"{np.ptp(payments.times):.3g} seconds. Check the time column."
        )
    sort_keys = payments.accounts << _TIME_BITS | seconds
    order = np.argsort(sort_keys)
    # Accounts are independent, so the sorted rows are split at account boundaries into chunks that fit in the cache.
    accounts = payments.accounts[order]
    chunks = np.split(order, np.unique(accounts.searchsorted(accounts[::_CHUNK_SIZE]))[1:])

    def compute_chunk(row_indices: _Int64Array) -> NDArray[np.float32]:
        with np.errstate(invalid="ignore", divide="ignore"):
            columns = list(_compute_feature_columns(payments, row_indices, sort_keys[row_indices]))
            return np.stack(columns, axis=1, dtype=np.float32)

    inverse_order = np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    return np.concatenate(list(map_ahead(compute_chunk, chunks))).take(inverse_order, axis=0)


def _compute_feature_columns(
    payments: PaymentColumns, row_indices: _Int64Array, sort_keys: _Int64Array
) -> Iterator[NDArray[np.generic]]:
    """Yield each feature for rows sorted by account and time. Row i's history is the slice starts[i]:stops[i]."""
    starts, stops = _find_run_starts(sort_keys >> _TIME_BITS), _find_run_starts(sort_keys)
    hour_starts, day_starts, week_starts = (sort_keys.searchsorted(sort_keys - span) for span in (_HOUR, _DAY, _WEEK))

    def sum_history(values: NDArray[np.generic], window_starts: _Int64Array = starts) -> _Int64Array:
        cumulative = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
        return np.asarray(cumulative[stops] - cumulative[window_starts])

    history_lengths = stops - starts
    yield from (stops - hour_starts, stops - day_starts, stops - week_starts)
    yield np.where(history_lengths > 0, (sort_keys - sort_keys[stops - 1]) / _HOUR, np.nan)
    yield sum_history(payments.times[row_indices].astype(np.int64) % _DAY < 6 * _HOUR) / history_lengths
    if payments.counterparties is not None:
        pair_counts, elapsed_hours, pair_ranks = _compute_pair_history(sort_keys, payments.counterparties[row_indices])
        yield from (pair_counts, elapsed_hours, (pair_counts == 0) * (sort_keys - sort_keys[starts]) / _HOUR)
        yield from (sum_history(pair_ranks == 0, day_starts), sum_history(pair_ranks == 0))
        # The Herfindahl index: a pair's first n odd numbers sum to n².
        yield sum_history(2 * pair_ranks + 1) / history_lengths**2
    if payments.amounts is not None:
        amounts = payments.amounts[row_indices]
        is_present = ~np.isnan(amounts)
        fixed_point_amounts = np.where(is_present, amounts * _AMOUNT_FIXED_POINT_SCALE, 0).astype(np.int64)
        yield amounts - sum_history(fixed_point_amounts) / sum_history(is_present) / _AMOUNT_FIXED_POINT_SCALE
    if payments.is_cross_bank is not None:
        yield sum_history(payments.is_cross_bank[row_indices]) / history_lengths


def _compute_pair_history(
    sort_keys: _Int64Array, counterparties: _Int64Array
) -> tuple[_Int64Array, Vector, _Int64Array]:
    """Return, per row, its pair's number of earlier payments, the hours since the last, and its rank in the pair."""
    pairs = (sort_keys >> _TIME_BITS) * (counterparties.max() + 1) + counterparties
    order = np.argsort(pairs, kind="stable")
    times, starts = sort_keys[order], _find_run_starts(pairs[order])
    stops = np.maximum(_find_run_starts(times), starts)
    counts, elapsed_hours, ranks = np.empty_like(starts), np.empty(len(starts)), np.empty_like(starts)
    counts[order], ranks[order] = stops - starts, np.arange(len(starts)) - starts
    elapsed_hours[order] = np.where(stops > starts, (times - times[stops - 1]) / _HOUR, np.nan)
    return counts, elapsed_hours, ranks


def _find_run_starts(values: _Int64Array) -> _Int64Array:
    """Return, for each element, the first index of its run of equal values."""
    return np.maximum.accumulate(np.where(np.diff(values, prepend=values[0]) != 0, np.arange(len(values)), 0))

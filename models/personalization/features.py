"""Local features: they combine several customers' rows, and known labels, so no release may have them.

An activity feature reads strictly earlier rows. A label feature reads the labels of rows that are more than the label
delay older than the row, so it never reads the row's own label. Sums are integers, so row order has no effect.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes, mix_bits
from dpxfin.datasets.features.extraction import MISSING
from dpxfin.models.personalization.context import (
    CONTEXT_DTYPES,
    DAY,
    UNKNOWN_LABEL,
    UNKNOWN_PARTY,
    ColumnRoles,
    ContextRows,
)
from dpxfin.spec.arrays import Indices, Vector

type NamedColumns = Iterator[tuple[str, NDArray[np.generic]]]

MAX_WINDOW_DAYS = 30
_RECENT_DAYS = 4
_LABEL_WINDOW_DAYS = (1, 7, MAX_WINDOW_DAYS)
_AMOUNT_FIXED_POINT_SCALE = 1024


class _WindowIndex:
    """Finds, for each query, the rows that have its key and lie in a time window before its time."""

    def __init__(self, keys: Hashes, times: Vector, query_keys: Hashes, query_times: Vector) -> None:
        distinct_keys, codes = np.unique(np.concatenate([keys, query_keys]), return_inverse=True)
        seconds = np.floor(np.concatenate([times, query_times])).astype(np.int64)
        seconds -= seconds.min() - MAX_WINDOW_DAYS * DAY  # no window reaches the previous key's rows
        if len(distinct_keys) * (stride := int(seconds.max()) + 1) >= 2**63:
            raise ValueError(f"the times span {stride / DAY:,.0f} days, too many for local features. Check the times.")
        sort_keys, query_sort_keys = np.split(codes * stride + seconds, [len(keys)])
        known_rows = np.flatnonzero(keys != UNKNOWN_PARTY)
        self._order = known_rows[np.argsort(sort_keys[known_rows])]
        self._sort_keys = sort_keys[self._order]
        self._query_sort_keys, self._query_indices = np.unique(query_sort_keys, return_inverse=True)
        self._starts: dict[int, Indices] = {}

    def count_rows(self, days: int) -> Indices:
        """Count the rows in the `days` before each query."""
        return self._find_starts(0) - self._find_starts(days)

    def sum_values(self, values: NDArray[np.generic], days: int) -> NDArray[np.int64]:
        """Sum the rows' integer `values` over the `days` before each query."""
        cumulative = np.concatenate([[0], np.cumsum(values[self._order], dtype=np.int64)])
        return np.asarray(cumulative[self._find_starts(0)] - cumulative[self._find_starts(days)])

    def compute_mean(self, amounts: NDArray[np.float32], days: int) -> Vector:
        """Average the rows' `amounts` that are not NaN over the `days` before each query."""
        fixed_point_amounts = (np.nan_to_num(amounts) * _AMOUNT_FIXED_POINT_SCALE).astype(np.int64)
        counts = self.sum_values(~np.isnan(amounts), days)
        return self.sum_values(fixed_point_amounts, days) / np.where(counts, counts * _AMOUNT_FIXED_POINT_SCALE, np.nan)

    def compute_ages(self, days: int, *, earliest: bool = False) -> Vector:
        """Return the age in days of the latest or `earliest` row in the `days` before each query, or NaN."""
        indices = self._find_starts(days) if earliest else self._find_starts(0) - 1
        ages = self._query_sort_keys[self._query_indices] - np.append(self._sort_keys, 0)[indices]
        return np.where(self.count_rows(days) > 0, ages / DAY, np.nan)

    def _find_starts(self, days: int) -> Indices:
        if days not in self._starts:
            self._starts[days] = self._sort_keys.searchsorted(self._query_sort_keys - days * DAY)[self._query_indices]
        return self._starts[days]


def compute_activity_features(rows: ContextRows, earlier: ContextRows, roles: ColumnRoles) -> NamedColumns:
    """Compute features of the earlier payments of each row's payer and payee, across all of the bank's accounts.

    Args:
        rows: The rows whose features are computed. They are also each other's history.
        earlier: Further rows that the features read. Those that `rows` also has are counted once.
        roles: The declared columns, which determine the features. Without a time column there are none.

    Yields:
        Each feature's name and values, shape [len(rows)], with NaN where a feature is undefined.
    """
    has_account = bool(roles.account or roles.customer)
    if not roles.time or not (has_account or roles.counterparty):
        return
    context, row_count = rows.merge(earlier), len(rows)
    payers = np.where(context.is_incoming, context.counterparties, context.accounts)
    payees = np.where(context.is_incoming, context.accounts, context.counterparties)
    groups = {"payer's outgoing": (payers, payers), "payee's incoming": (payees, payees)}
    is_first = None
    if has_account and roles.counterparty:
        groups |= {"payer's incoming": (payers, payees), "payee's outgoing": (payees, payers)}
        pairs = mix_bits(payers) ^ payees
        pair_counts = _WindowIndex(pairs, context.times, pairs, context.times).count_rows(MAX_WINDOW_DAYS)
        yield "Local: payments from this payer to this payee in 30 days", np.minimum(pair_counts[:row_count], 3)
        # On the first day of the data every pair is new, so counting those rows would make the features drift.
        is_first = (pair_counts == 0) & (payers != payees) & (context.times > context.times.min() + DAY)
    for name, (query_keys, keys) in groups.items():
        index = _WindowIndex(keys, context.times, query_keys[:row_count], rows.times)
        yield f"Local: {name} payments in 1 day", index.count_rows(1)
        if roles.amount:
            differences = rows.amounts - index.compute_mean(context.amounts, MAX_WINDOW_DAYS)
            yield f"Local: amount against the {name} payments", differences
        if is_first is not None:
            yield f"Local: {name} first payments in 4 days", index.sum_values(is_first, _RECENT_DAYS)
        if is_first is not None and roles.amount:
            first_amounts = np.where(is_first, context.amounts, np.float32(np.nan))
            differences = rows.amounts - index.compute_mean(first_amounts, _RECENT_DAYS)
            yield f"Local: amount against the {name} first payments", np.abs(differences)


def compute_label_features(
    rows: ContextRows, context: ContextRows, roles: ColumnRoles, delay_days: float, lag_days: Vector | float = 0.0
) -> NamedColumns:
    """Compute features of the known labels of each row's customer, or else account, and of its counterparty.

    The windows end `delay_days` before the row. A feature is NaN if its window starts after the latest known label.

    Args:
        rows: The rows whose features are computed. Their labels are not read.
        context: The rows whose labels are read. Unknown labels are skipped.
        roles: The declared columns, which determine the features. Without a time column there are none.
        delay_days: The time from a row until its label is known.
        lag_days: For each row, the days at the end of the windows whose labels are withheld. Training uses it to
            simulate scoring with labels that are out of date.

    Yields:
        Each feature's name and values, shape [len(rows)], with NaN where a feature is undefined.
    """
    parties = {roles.cluster_name: "customers" if roles.customer else "accounts"} if roles.cluster_name != "row" else {}
    parties |= {"counterparty": "counterparties"} if roles.counterparty else {}
    context = context.select(context.labels != UNKNOWN_LABEL)
    window_ends = rows.times - delay_days * DAY
    horizons = np.minimum(window_ends - lag_days * DAY, context.times.max(initial=rows.times.min() - 1e9) + 1)
    # The windows move back by the gap to the horizon while they still overlap it, so that they stay comparable.
    gap_days, is_positive = (window_ends - horizons) / DAY, context.labels == 1
    has_labels = horizons > context.times.min(initial=np.inf)
    for name, field in parties.items() if roles.time else ():
        keys, query_keys = getattr(context, field), getattr(rows, field)
        index = _WindowIndex(keys, context.times, query_keys, horizons)
        for days in _LABEL_WINDOW_DAYS:
            rates = index.sum_values(is_positive, days) / np.maximum(index.count_rows(days), 1)
            title = f"Local: {name}'s positive rate in {days} day{'s' * (days > 1)}"
            yield title, np.where(has_labels & (gap_days < days), rates, np.nan)
        is_current = has_labels & (gap_days < MAX_WINDOW_DAYS)
        positives = _WindowIndex(keys[is_positive], context.times[is_positive], query_keys, horizons)
        latest_ages = positives.compute_ages(MAX_WINDOW_DAYS)
        columns = {
            "positives in 30 days": positives.count_rows(MAX_WINDOW_DAYS),
            "latest known row is positive": latest_ages == index.compute_ages(MAX_WINDOW_DAYS),
            "days since the latest positive": latest_ages + gap_days,
            "days since the earliest positive": positives.compute_ages(MAX_WINDOW_DAYS, earliest=True) + gap_days,
        }
        for title, values in columns.items():
            yield f"Local: {name}'s {title}", np.where(is_current, values, np.nan)


def stack_features(columns: Sequence[NDArray[np.generic]], row_count: int) -> NDArray[np.float32]:
    """Stack `columns` into raw features of shape [row_count, len(columns)], with `MISSING` in place of NaN."""
    values = np.empty((row_count, len(columns)), dtype=np.float32)
    for index, column in enumerate(columns):
        values[:, index] = column
    return np.fmax(values, np.float32(MISSING), out=values)


def list_local_inputs(roles: ColumnRoles) -> list[str]:
    """List the names of the activity and label features that the declared `roles` support."""
    row = ContextRows(**{name: np.zeros(1, dtype) for name, dtype in CONTEXT_DTYPES.items()})
    columns = (*compute_activity_features(row, row, roles), *compute_label_features(row, row, roles, 1.0))
    return [name for name, _ in columns]

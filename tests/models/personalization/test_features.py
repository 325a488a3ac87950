"""Local features against their definitions, and what they may not read."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.models.personalization.context import DAY, UNKNOWN_LABEL, UNKNOWN_PARTY, ColumnRoles, ContextRows
from dpxfin.models.personalization.features import compute_activity_features, compute_label_features, list_local_inputs

ROLES = ColumnRoles(time="time", account=("account",), counterparty=("party",), direction="side", amount="amount")
DELAY_DAYS = 3


@pytest.fixture(scope="module")
def rows():
    """Times are multiples of 6 hours, so that many rows are tied or exactly on a window's boundary."""
    rng, row_count = np.random.default_rng(0), 500
    return ContextRows(
        times=rng.integers(0, 240, row_count) * DAY / 4,
        customers=np.zeros(row_count, np.uint64),
        accounts=rng.integers(1, 12, row_count).astype(np.uint64),
        counterparties=rng.integers(0, 20, row_count).astype(np.uint64),
        is_incoming=rng.random(row_count) < 0.4,
        amounts=rng.uniform(1, 9, row_count).astype(np.float32),
        labels=(rng.random(row_count) < 0.3).astype(np.int8),
    )


def compute_all_features(rows, context):
    label_features = compute_label_features(rows, context, ROLES, DELAY_DAYS)
    return dict([*compute_activity_features(rows, context, ROLES), *label_features])


def test_label_rates_match_definition(rows):
    actual = compute_all_features(rows, rows)["Local: counterparty's positive rate in 7 days"]
    expected = []
    for time, party in zip(rows.times - DELAY_DAYS * DAY, rows.counterparties, strict=True):
        in_window = (rows.times >= time - 7 * DAY) & (rows.times < time)
        labels = rows.labels[in_window & (rows.counterparties == party) & (party != UNKNOWN_PARTY)]
        expected.append(labels.sum() / max(len(labels), 1) if time > rows.times.min() else np.nan)
    assert_allclose(actual, expected)
    assert np.nanmax(actual) > 0


def test_activity_features_match_definition(rows):
    features = compute_all_features(rows, rows)
    payers = np.where(rows.is_incoming, rows.counterparties, rows.accounts)
    payees = np.where(rows.is_incoming, rows.accounts, rows.counterparties)
    for index, time in enumerate(rows.times):
        is_match = (payees == payers[index]) & (payees != UNKNOWN_PARTY) & (rows.times < time)
        count = (is_match & (rows.times >= time - DAY)).sum()
        assert features["Local: payer's incoming payments in 1 day"][index] == count
        amounts = rows.amounts[is_match & (rows.times >= time - 30 * DAY)]
        expected = rows.amounts[index] - amounts.mean() if len(amounts) else np.nan
        assert_allclose(features["Local: amount against the payer's incoming payments"][index], expected, atol=2e-3)


@pytest.mark.parametrize(("days", "is_equal"), [(DELAY_DAYS, True), (DELAY_DAYS + 1, False)])
def test_features_read_only_labels_older_than_delay(rows, days, is_equal):
    time = 40 * DAY
    changed = replace(rows, labels=np.where(rows.times >= time - days * DAY, 1 - rows.labels, rows.labels))
    before, after = compute_all_features(rows, rows), compute_all_features(changed, changed)
    mask = rows.times <= time
    assert all(np.array_equal(before[name][mask], after[name][mask], equal_nan=True) for name in before) == is_equal


def test_features_ignore_later_rows_and_row_order(rows):
    indices = np.random.default_rng(1).permutation(np.flatnonzero(rows.times <= 40 * DAY))
    expected, actual = compute_all_features(rows, rows), compute_all_features(*[rows.select(indices)] * 2)
    for name in expected:
        assert_array_equal(actual[name], expected[name][indices], name)


def test_label_features_are_missing_once_window_passes_latest_label(rows):
    context = replace(rows, labels=np.where(rows.times < 20 * DAY, rows.labels, np.int8(UNKNOWN_LABEL)))
    rates = compute_all_features(rows, context)["Local: account's positive rate in 7 days"]
    assert np.isnan(rates[rows.times > (20 + DELAY_DAYS + 7) * DAY]).all()
    assert not np.isnan(rates[(rows.times > 10 * DAY) & (rows.times < (19 + DELAY_DAYS + 7) * DAY)]).any()


@pytest.mark.parametrize("roles", [ColumnRoles(), ColumnRoles(time="time"), ColumnRoles(account=("account",))])
def test_local_features_require_time_and_party(roles):
    assert list_local_inputs(roles) == []

from collections import namedtuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.features.history import PaymentColumns, compute_history_features
from dpxfin.datasets.readers.joining import extract_batches
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies

Row = namedtuple("Row", ["account", "hour", "counterparty", "amount", "is_cross_bank"])
HOURS = st.sampled_from([0, 0.5, 1, 5, 6, 24, 25, 168, 200])
ROWS = st.lists(
    st.builds(Row, st.integers(0, 2), HOURS, st.integers(0, 2), st.integers(0, 9), st.booleans()), min_size=1
)


def compute_mean(values):
    return np.mean(values) if values else np.nan


def compute_expected_features(row, rows):
    """Evaluate each feature's definition directly."""
    history = [other for other in rows if other.account == row.account and other.hour < row.hour]
    hours = [other.hour for other in history]
    pair_hours = [other.hour for other in history if other.counterparty == row.counterparty]
    first_hours = [
        min(other.hour for other in history if other.counterparty == counterparty)
        for counterparty in {other.counterparty for other in history}
    ]
    return [
        *(sum(hour >= row.hour - window for hour in hours) for window in (1, 24, 168)),
        row.hour - max(hours, default=np.nan),
        compute_mean([hour % 24 < 6 for hour in hours]),
        len(pair_hours),
        row.hour - max(pair_hours, default=np.nan),
        0 if pair_hours else row.hour - min(hours, default=row.hour),
        sum(hour >= row.hour - 24 for hour in first_hours),
        len(first_hours),
        compute_mean([first.counterparty == second.counterparty for first in history for second in history]),
        row.amount - compute_mean([other.amount for other in history]),
        compute_mean([other.is_cross_bank for other in history]),
    ]


@verifies("UNI-2")
@given(ROWS)
def test_features_depend_only_on_strictly_earlier_rows_of_account(rows):
    accounts, hours, counterparties, amounts, is_cross_bank = map(np.array, zip(*rows, strict=True))
    with patch("dpxfin.datasets.features.history._CHUNK_SIZE", 3):  # forces several chunks
        features = compute_history_features(
            PaymentColumns(accounts, 3600.0 * hours, counterparties, amounts.astype(np.float32), is_cross_bank)
        )
    assert_allclose(features, [compute_expected_features(row, rows) for row in rows], atol=1e-5)


@pytest.fixture(scope="module")
def table(payments):
    return read_table(payments, unit="account")


def test_history_is_invariant_to_row_order(payments, table):
    shuffled = read_table(payments.sample(frac=1, random_state=0), unit="account")
    assert_array_equal(shuffled.sort_by_account().values, table.sort_by_account().values)
    assert table.values.shape[1] == len(list_inputs(table.schema))


def test_extract_batches_uses_earlier_payments_and_deduplicates_overlap(payments, table):
    is_later = (payments["Timestamp"] >= "2022-09-06").to_numpy()
    without_context, *with_context = (
        np.concatenate(list(extract_batches(payments[is_later], table.schema, earlier)))
        for earlier in (False, payments[~is_later], payments)
    )
    assert not np.array_equal(without_context, table.values[is_later])
    for values in with_context:
        assert_array_equal(values, table.values[is_later])


def test_read_table_requires_declared_account_and_time_columns():
    frame = pd.DataFrame(
        {"account_id": [*"aab"], "booked": ["2024-01-01", "2024-01-02", "2024-01-02"], "sum": 5, "y": [0, 1, 0]}
    )
    for settings, message in (
        ({}, "no declared account or time column"),
        ({"account": "account_id"}, "no declared time"),
    ):
        with pytest.raises(DataError, match=message):
            read_table(frame, DataSettings(label="y", **settings), unit="account")
    settings = DataSettings(label="y", account="account_id", time="booked", amount="sum")
    table = read_table(frame, settings, unit="account")
    values = dict(zip([column.name for column in list_inputs(table.schema)], table.values.T.tolist(), strict=True))
    assert values["History: Payments in the last week"] == [0, 1, 0]
    assert "account_id" not in values
    with pytest.raises(DataError, match="need the account unit"):
        read_table(frame, settings, history=True)


def test_read_table_combines_date_and_clock_columns():
    frame = pd.DataFrame(
        {"account_id": [*"aab"], "Date": "2022-10-07", "Time": ["10:35", "11:00", "03:00"], "y": [0, 1, 0]}
    )
    table = read_table(frame, DataSettings(label="y", account="account_id", time="Date", clock="Time"), unit="account")
    assert np.diff(table.times).tolist() == [25 * 60, -8 * 3600]


def test_read_table_rejects_type_inferred_from_one_account():
    frame = pd.DataFrame({"account_id": [*"aaab"], "memo": ["rent", "gift", "rent", "7"], "y": [0, 1, 0, 1]})
    with pytest.raises(DataError, match="column 'memo': only one account"):
        read_table(frame, DataSettings(label="y", account="account_id"), unit="account", history=False)


@pytest.mark.parametrize(
    ("accounts", "times", "message"),
    [([0, 2**24], [0.0, 1.0], "16,777,216 accounts, got 16,777,217"), ([0, 0], [0.0, 2.0**39], "years 1 to 9999")],
)
def test_history_rejects_sort_key_overflow(accounts, times, message):
    with pytest.raises(ValueError, match=message):
        compute_history_features(PaymentColumns(np.array(accounts), np.array(times)))

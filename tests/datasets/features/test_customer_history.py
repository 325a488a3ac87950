import math
from collections import namedtuple
from time import process_time
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.datasets.features import customer_history
from dpxfin.datasets.features.customer_history import CustomerColumns, compute_customer_history
from dpxfin.datasets.features.history import PaymentColumns, compute_history_features
from dpxfin.spec import verifies

DAY = 86_400
FEATURES = list(customer_history._FEATURES)
Row = namedtuple("Row", ["customer", "time", "account", "counterparty", "is_outgoing", "amount", "channel"])
# Times coincide, and lie on and one second beyond the edge of every window.
TIMES = [day * DAY + second for day in (0, 1, 2, 4, 5, 6, 7, 9, 30, 32, 34, 37) for second in (0, 1)]
AMOUNTS = [0.0, 0.07, 950.0, 1000.0, 3e7, 4e15, math.nan]
ROWS = st.lists(
    st.builds(
        Row,
        st.integers(0, 1),
        st.sampled_from(TIMES),
        st.integers(0, 1),
        st.integers(0, 5),
        st.booleans(),
        st.sampled_from(AMOUNTS),
        st.integers(0, 1),
    ),
    min_size=1,
    max_size=40,
)


def compute_features(rows, output_count=None):
    frame = pd.DataFrame(rows, columns=Row._fields).astype({"time": float})
    out = np.empty((output_count or len(frame), len(FEATURES)), np.float32)
    compute_customer_history(CustomerColumns(*(frame[name].to_numpy() for name in Row._fields)), FEATURES, out)
    return out


def generate_rows(rng, row_count, *, customer_count, times, counterparty_count=12):
    def sample_codes(count):
        return rng.integers(count, size=row_count)

    columns = [sample_codes(customer_count), rng.choice(times, row_count), sample_codes(2)]
    columns += [sample_codes(counterparty_count), sample_codes(2) > 0, rng.lognormal(6, 3, row_count), sample_codes(2)]
    return pd.DataFrame(dict(zip(Row._fields, columns, strict=True)))


def compute_expected_features(row, rows):
    """Evaluate each definition directly, in quadratic time."""

    def select(row, days, *fields, opposite=False, any_direction=False):
        return [
            other
            for other in rows
            if row.time - days * DAY <= other.time < row.time
            and all(getattr(other, field) == getattr(row, field) for field in ("customer", *fields))
            and (any_direction or (other.is_outgoing != row.is_outgoing) == opposite)
        ]

    def is_first(row):
        return row.account != row.counterparty and not select(row, 30, "account", "counterparty")

    def compute_age(row):
        return max((row.time - other.time for other in select(row, 30, any_direction=True)), default=0) / DAY

    def select_established(*fields, opposite=False):
        candidates = select(row, 4, *fields, opposite=opposite)
        return [other for other in candidates if is_first(other) and compute_age(other) > 1]

    def list_logs(others):
        return [math.log1p(other.amount) for other in others if not math.isnan(other.amount)]

    def sum_amounts(others):
        return np.nansum([round(other.amount, 2) for other in others])

    log, first = math.log1p(row.amount), is_first(row)
    has_amount = not math.isnan(log)
    fan_logs = list_logs(select_established("account")) if first else []
    month_logs = list_logs(select(row, 30, any_direction=True))
    opposite = select(row, 7, "account", opposite=True)
    sources = [(other.time, other.amount) for other in opposite if is_first(other) and not math.isnan(other.amount)]
    same_sum = sum_amounts(select(row, 4, "account")) + np.nan_to_num(row.amount)
    return {
        "novelty": 1 + min(compute_age(row), 3) if first else 0,
        "pair_count": len(select(row, 30, "account", "counterparty")),
        "opposite_pair_count": len(select(row, 30, "account", "counterparty", opposite=True)),
        "is_self_payment": row.account == row.counterparty,
        "fan": first * len(select_established("account")),
        "opposite_fan": first * len(select_established("account", opposite=True)),
        "fan_amount": np.mean(fan_logs) if fan_logs else 0,
        "fan_distance": abs(log - np.mean(fan_logs)) if fan_logs and has_amount else 10,
        "forwarding_distance": abs(log - math.log1p(max(sources)[1])) if first and sources and has_amount else 10,
        "day_count": len(select(row, 1, "account")),
        "week_count": len(select(row, 7, "account")),
        "opposite_week_count": len(opposite),
        "customer_fan": len(select_established()),
        "opposite_customer_fan": len(select_established(opposite=True)),
        "dwell_hours": min(((row.time - other.time) / 3600 for other in opposite), default=168),
        "pass_through": math.log((same_sum + 1) / (sum_amounts(select(row, 4, "account", opposite=True)) + 1)),
        "customer_sum": math.log1p(sum_amounts(select(row, 4))),
        "amount_deviation": log - np.mean(month_logs) if month_logs and has_amount else 0,
        "channel_count": len(select(row, 7, "account", "channel")),
        "opposite_channel_fan": len(select_established("account", "channel", opposite=True)),
        "channel_sum": math.log1p(sum_amounts(select(row, 4, "channel"))),
    }


def assert_matches_definitions(rows):
    expected = pd.DataFrame([compute_expected_features(row, rows) for row in rows]).astype(float)
    actual = compute_features(rows)
    for index, key in enumerate(FEATURES):
        assert_allclose(actual[:, index], expected[key], atol=1e-5, err_msg=key)
    return expected


@verifies("UNI-7")
@settings(max_examples=60)
@given(ROWS)
def test_features_match_definitions_on_edge_cases(rows):
    assert_matches_definitions(rows)


@verifies("UNI-7")
def test_features_match_definitions_on_dense_table():
    rng = np.random.default_rng(0)
    frame = generate_rows(rng, 250, customer_count=2, times=TIMES)
    frame.loc[::9, "amount"] = np.nan
    with patch.object(customer_history, "_CHUNK_SIZE", 16):
        expected = assert_matches_definitions(list(frame.itertuples(index=False)))
    assert (expected.nunique() > 1).all()


@verifies("UNI-7")
def test_features_are_bit_identical_for_any_other_customers_and_row_order():
    rng = np.random.default_rng(1)
    frame = generate_rows(rng, 3000, customer_count=8, times=np.arange(0, 40 * DAY, DAY // 2), counterparty_count=60)
    expected = compute_features(frame)
    # The added customers share account and counterparty codes with the others, start earlier, and pay far more.
    added = generate_rows(rng, 2000, customer_count=2, times=np.arange(-999, 40 * DAY, 7001))
    added = added.assign(customer=added["customer"] * 17, amount=added["amount"] * 1e14)
    renumbered = frame.assign(customer=9 - frame["customer"])
    combined = pd.concat([renumbered, added], ignore_index=True).sample(frac=1, random_state=0)
    with patch.object(customer_history, "_CHUNK_SIZE", 100):
        actual = compute_features(combined)[np.argsort(combined.index)][: len(frame)]
    assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


@verifies("UNI-7")
def test_features_depend_only_on_previous_37_days():
    rng = np.random.default_rng(2)
    frame = generate_rows(rng, 6000, customer_count=3, times=np.arange(0, 100 * DAY, 3600), counterparty_count=200)
    features, days = compute_features(frame), frame["time"].to_numpy() / DAY
    is_scored = (days >= 60) & (days < 62)

    def compute_from_range(first_day):
        is_retained = (days >= first_day) & (days < 62)
        return compute_features(frame[is_retained])[is_scored[is_retained]]

    assert_array_equal(compute_from_range(60 - 37), features[is_scored])
    assert not np.array_equal(compute_from_range(60 - 29), features[is_scored])


@verifies("UNI-7")
def test_features_do_not_drift_on_stationary_table():
    """The seed is fixed. Between the two periods, a mean's standard error is below 0.04 standard deviations."""
    rng = np.random.default_rng(3)
    times = np.arange(0, 360 * DAY, 60)
    frame = generate_rows(rng, 120_000, customer_count=150, times=times, counterparty_count=60)
    days = frame["time"].to_numpy() / DAY

    def measure_drift(features):
        early, late = features[(days >= 37) & (days < 137)], features[days >= 260]
        return np.abs(np.nanmean(late, axis=0) - np.nanmean(early, axis=0)) / np.nanstd(early, axis=0)

    assert measure_drift(compute_features(frame)).max() < 0.15
    # The account unit's features count since the start of the table, so the same measure must reject them.
    control = PaymentColumns(frame["customer"].to_numpy(), days * DAY, frame["counterparty"].to_numpy())
    assert measure_drift(compute_history_features(control)).max() > 1


def test_trailing_rows_serve_only_as_history():
    frame = generate_rows(np.random.default_rng(4), 500, customer_count=3, times=TIMES)
    assert_array_equal(compute_features(frame, 100), compute_features(frame)[:100])


def test_hub_costs_about_as_much_as_small_customers():
    def measure_seconds(customer_count):
        rng, times = np.random.default_rng(5), np.arange(3 * DAY)
        frame = generate_rows(rng, 200_000, customer_count=customer_count, times=times, counterparty_count=100_000)
        start = process_time()
        compute_features(frame)
        return process_time() - start

    small_customer_seconds = measure_seconds(20_000)
    assert measure_seconds(1) < 10 * small_customer_seconds  # a quadratic pass would take over 100 times as long


@pytest.mark.parametrize(
    ("changes", "message"), [({"customer": 2**24}, "16,777,216 customers"), ({"time": 1e12}, "years 1 to 9999")]
)
def test_tables_beyond_limits_are_rejected(changes, message):
    row = Row(0, 0, 0, 1, True, 1.0, 0)
    with pytest.raises(ValueError, match=message):
        compute_features([row, row._replace(**changes)])

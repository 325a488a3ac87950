import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dpxfin
from dpxfin.api.alert_queue import AlertQueue, CandidateRows, hash_unit_days


def read_alerts(case, path, frame=None, **options):
    dpxfin.generate_alerts(
        case.path, case.frame if frame is None else frame, out=path / "alerts.parquet", **options, **case.options
    )
    return pd.read_parquet(path / "alerts.parquet")


def rank_by_brute_force(frame, unit_columns, per_day):
    """Return each alert's day and rows. The index of `frame` numbers the rows."""
    ordered = frame.sort_values("score", ascending=False, kind="stable").assign(row=lambda rows: rows.index)
    groups = ordered.groupby(["day", *(unit_columns or ["row"])], sort=False)
    alerts = pd.DataFrame([(key[0], list(rows.index)) for key, rows in groups], columns=["day", "rows"])
    return alerts.sort_values("day", kind="stable").groupby("day").head(per_day)


@given(
    st.lists(st.tuples(*[st.integers(0, limit) for limit in (2, 7, 4)]), min_size=1, max_size=60),
    st.integers(1, 4),
    st.integers(1, 9),
)
def test_queue_equals_brute_force_with_ties_in_any_batches(rows, per_day, batch_size):
    frame = pd.DataFrame(rows, columns=["day", "unit", "score"])
    days, scores = frame["day"].to_numpy(np.int32), frame["score"].to_numpy(float)
    keys = hash_unit_days(frame["unit"].to_numpy(np.uint64), days)
    with AlertQueue(per_day) as queue:
        for start in range(0, len(frame), batch_size):
            indices = start + queue.filter_rows(*(array[start : start + batch_size] for array in (days, keys, scores)))
            values = np.empty((len(indices), 0), np.float32)
            queue.add_candidates(CandidateRows(indices, days[indices], keys[indices], scores[indices], values, []))
        alerts = queue.rank_alerts()
        counts, members = queue.find_member_rows(alerts.keys, max_count=2)
    expected = rank_by_brute_force(frame, ["unit"], per_day)["rows"]
    assert alerts.indices.tolist() == [rows[0] for rows in expected]
    assert [rows.tolist() for rows in members] == [rows[:2] for rows in expected]
    assert counts.tolist() == [len(rows) for rows in expected]


@pytest.mark.parametrize("name", ["release", "account", "exports", "table", "personalized", "module"])
def test_alerts_are_each_days_highest_units(get_case, small_batches, tmp_path, name):
    case = get_case(name)
    frame = case.frame.drop(columns=case.label).assign(reference=lambda rows: "R" + rows.index.astype(str))
    alerts = read_alerts(case, tmp_path, frame, per_day=3, id_column="reference")
    frame = frame.assign(score=case.compute_scores(), day=pd.to_datetime(frame[case.time]).dt.date)
    expected = rank_by_brute_force(frame, case.unit_columns, 3)
    first_rows = frame.loc[[rows[0] for rows in expected["rows"]]]
    assert alerts["day"].tolist() == expected["day"].tolist()
    assert alerts["rank"].tolist() == (expected.groupby("day").cumcount() + 1).tolist()
    assert alerts["rows"].tolist() == [" ".join(str(row + 1) for row in rows[:100]) for rows in expected["rows"]]
    assert alerts["row_ids"].tolist() == [" ".join(f"R{row}" for row in rows[:100]) for rows in expected["rows"]]
    assert (
        alerts[case.unit_columns].to_numpy().tolist() == first_rows[case.unit_columns].astype(str).to_numpy().tolist()
    )
    assert_allclose(alerts["score"], first_rows["score"])


def test_two_sided_alerts_name_senders_and_receivers(get_case, small_batches, tmp_path):
    case = get_case("two-sided")
    alerts, frame = read_alerts(case, tmp_path, per_day=10_000), case.frame.astype(str)
    expected = {}
    for row, (time, *ids) in enumerate(frame.iloc[:, :5].itertuples(index=False), start=1):
        for account in (ids[:2], ids[2:]):
            expected.setdefault((pd.Timestamp(time).date(), *account), set()).add(row)
    keys = alerts[["day", "Bank", "Account"]].itertuples(index=False, name=None)
    assert dict(zip(keys, alerts["row_count"], strict=True)) == {key: len(rows) for key, rows in expected.items()}
    assert alerts["score"].max() == case.compute_scores().max()


def test_reasons_use_file_names_and_sum_inputs_of_one_column(get_case, tmp_path):
    case = get_case("table")
    frame, config = (
        case.frame.rename(columns={"merchant": "Händler", "amount": "AMOUNT"}),
        {"data": {"rename": {"Händler": "merchant"}}},
    )
    alerts = read_alerts(case, tmp_path, frame, per_day=50, config=config)
    rows = frame.iloc[alerts["rows"].astype(int) - 1]
    explanation = dpxfin.explain(case.path, rows, config=config)
    totals = (
        pd.DataFrame(explanation.attributions.T)
        .groupby(["booked", "booked", "AMOUNT", "Händler", "country", "online"])
        .sum()
        .T
    )
    for rank in (1, 2, 3):
        expected = [
            row.nlargest(rank).index[-1] if row.nlargest(rank).iloc[-1] > 1e-6 else "" for _, row in totals.iterrows()
        ]
        assert alerts[f"reason_{rank}"].tolist() == expected
    is_merchant = (alerts["reason_1"] == "Händler").to_numpy()
    assert is_merchant.any()
    assert alerts["value_1"][is_merchant].tolist() == rows["Händler"][is_merchant].tolist()


def test_csv_holds_no_formula(cli, get_case, tmp_path):
    case = get_case("table")
    formulas = np.resize(["=1+1", "@SUM(A1)", "+1;=2", "-1+1"], len(case.frame))
    case.frame.assign(**{"=client": formulas, "id": formulas}).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "roles.toml").write_text('[data]\ncustomer = "=client"')
    options = ("--config", tmp_path / "roles.toml", "--id-column", "id", "--out", tmp_path / "alerts.csv")
    assert (
        "An alert is one customer" in cli("alerts", case.path, tmp_path / "rows.csv", "--per-day", 9, *options).stdout
    )
    header, *rows = csv.reader((tmp_path / "alerts.csv").read_text(encoding="utf-8").splitlines())
    assert (header[2], {row[2] for row in rows}) == ("'=client", {"'=1+1", "'@SUM(A1)", "'+1;'=2", "'-1+1"})
    assert not [cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))]


def test_rows_without_time_form_one_day(get_case, tmp_path):
    case = get_case("table")
    alerts = read_alerts(
        case, tmp_path, case.frame.assign(booked=case.frame["booked"].where(case.frame.index >= 10)), per_day=2
    )
    assert alerts["day"].isna().tolist() == [False] * 8 + [True] * 2


@pytest.mark.parametrize("per_day", [0, 1.5, True, 10**7])
def test_invalid_per_day_is_rejected(tmp_path, per_day):
    with pytest.raises(ValueError, match="per_day must be an integer from 1 to 1,000,000"):
        dpxfin.generate_alerts("run", "rows.csv", per_day=per_day, out=tmp_path / "alerts.csv")


def test_several_time_inputs_need_declared_time(get_case, tmp_path):
    frame = get_case("table").frame.assign(opened=pd.Timestamp("2020-01-01"))
    run = dpxfin.train(frame, label="fraud", out=tmp_path / "run", banks=1, noise_multiplier=1, config={"rounds": 1})
    options = {"per_day": 1, "out": tmp_path / "alerts.csv"}
    with pytest.raises(ValueError, match=r"time columns \['booked', 'opened'\]"):
        dpxfin.generate_alerts(run.path, frame, **options)
    assert dpxfin.generate_alerts(run.path, frame, config={"data": {"time": "booked"}}, **options).days == 4

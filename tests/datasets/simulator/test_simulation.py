"""The simulator against HI-Small's published totals. Seeds are fixed, and tolerances also hold for other seeds."""

import gzip
import hashlib
import re
from collections import Counter, defaultdict
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

from dpxfin.datasets.amlworld import HEADER, PAYMENT_FORMATS, USD_PER_UNIT
from dpxfin.datasets.simulator import MAX_ROWS, Simulation, simulate

ROW_COUNT, HI_SMALL_ROW_COUNT = 500_000, 5_078_345
COLUMNS = ["time", "bank", "payer", "to_bank", "payee", "received", "to_currency", "paid", "currency", "format", "y"]
AMOUNT_PATTERN = r"(\d+\.\d\d,(?!Bitcoin)[A-Za-z ]+|\d+\.\d{6},Bitcoin)"
LINE_PATTERN = re.compile(
    rf"2022/09/\d\d \d\d:\d\d,(0\d+,[0-9A-F]{{9}},){{2}}({AMOUNT_PATTERN},){{2}}[A-Za-z ]+,[01]\n"
)


def build_frame(simulation):
    frame = simulation.to_frame().set_axis(COLUMNS, axis=1)
    return frame.assign(day=frame.time.dt.day, usd=frame.paid * frame.currency.map(USD_PER_UNIT))


def compute_scaled_counts(column, order, total):
    return list(column.value_counts(normalize=True).reindex(order, fill_value=0) * total)


@pytest.fixture(scope="module")
def table():
    return build_frame(simulate(ROW_COUNT, seed=0))


@pytest.fixture(scope="module")
def dense_simulation():
    return simulate(200_000, seed=0, prevalence=0.25)


@pytest.fixture(scope="module")
def attempts(dense_simulation, tmp_path_factory):
    path = tmp_path_factory.mktemp("patterns") / "patterns.txt"
    dense_simulation.write_patterns(path)
    attempt_pattern = re.compile(
        r"BEGIN LAUNDERING ATTEMPT - ([A-Z-]+)(?::  Max .+)?\n((?:2022.+\n)+)END LAUNDERING ATTEMPT - \1\n\n"
    )
    assert not attempt_pattern.sub("", path.read_text())
    attempts_by_typology = defaultdict(list)
    for name, lines in attempt_pattern.findall(path.read_text()):
        attempts_by_typology[name].append([line.split(",") for line in lines.splitlines()])
    return attempts_by_typology


def test_days_and_hours_match_hi_small(table):
    expected = [1115, 754, 207, 207, 483, 482, 483, 483, 654, 208]
    assert compute_scaled_counts(table.day, range(1, 11), HI_SMALL_ROW_COUNT / 1000) == approx(expected, rel=0.04)
    hours = np.bincount(table.time.dt.hour)
    assert hours[0] / hours[1:].mean() == approx(3.3, abs=0.15)
    assert set(table.day[table.format == "Reinvestment"]) == {1}
    assert table.y[table.day > 10].mean() == approx(0.59, abs=0.1)
    assert not table.time.is_monotonic_increasing


def test_formats_currencies_and_amounts_match_hi_small(table):
    expected = [1864, 1323, 601, 491, 481, 172, 146]
    assert compute_scaled_counts(table.format, PAYMENT_FORMATS, HI_SMALL_ROW_COUNT / 1000) == approx(expected, rel=0.1)
    expected = [1895, 1168, 235, 214, 192, 190, 181, 155, 155, 146, 140, 137, 110, 89, 71]
    assert compute_scaled_counts(table.currency, USD_PER_UNIT, HI_SMALL_ROW_COUNT / 1000) == approx(
        expected, rel=0.05, abs=15
    )
    by_format = np.log(table.usd[table.y == 0]).groupby(table.format)
    assert list(by_format.mean()[list(PAYMENT_FORMATS)]) == approx([7.2, 6.4, 7.0, 7.2, 6.8, 6.1, 6.8], abs=0.25)
    assert list(by_format.std()[list(PAYMENT_FORMATS)]) == approx([2.6, 2.1, 3.2, 3.3, 4.0, 3.7, 3.1], abs=0.25)
    assert ((table.format == "Bitcoin") == (table.currency == "Bitcoin")).all()


def test_accounts_banks_and_pairs_match_hi_small(table):
    scale = HI_SMALL_ROW_COUNT / ROW_COUNT
    degrees = pd.concat([table.bank + "," + table.payer, table.to_bank + "," + table.payee]).value_counts()
    assert len(degrees) * scale == approx(515_088, rel=0.05)
    assert list(degrees.quantile([0.5, 0.75, 0.9, 0.99])) == approx([6, 27, 51, 119], rel=0.08, abs=1)
    assert degrees.max() * scale == approx(169_756, rel=0.12)
    assert len(table[["payer", "payee"]].drop_duplicates()) * scale == approx(1.02e6, rel=0.05)
    banks, ids = zip(*(key.split(",") for key in degrees.index), strict=True)
    assert max(Counter(banks).values()) / len(banks) == approx(0.0061, rel=0.2)
    assert len({int(bank) for bank in banks}) == len(set(banks))
    assert np.mean([bool(re.fullmatch(r"\d+(E\d+)?", text)) for text in ids]) == approx(0.116, abs=0.03)
    assert (table.payer == table.payee).mean() == approx(0.116, abs=0.005)
    assert (table.bank != table.to_bank).mean() == approx(0.864, abs=0.01)
    assert (table.bank == "070").mean() == approx(0.089, abs=0.001)
    assert table.payer[table.bank == "070"].nunique() == 15


def test_cross_currency_rows_are_legitimate_and_preserve_usd_value(table):
    conversions = table[table.currency != table.to_currency]
    assert len(conversions) / ROW_COUNT == approx(0.014, abs=0.002) and not conversions.y.any()
    assert np.allclose(conversions.received * conversions.to_currency.map(USD_PER_UNIT), conversions.usd, atol=0.02)


def test_positives_match_hi_small(dense_simulation):
    positives = build_frame(dense_simulation).query("y == 1")
    assert compute_scaled_counts(positives.format, PAYMENT_FORMATS, 5177) == approx(
        [324, 206, 4483, 108, 0, 0, 56], abs=25
    )
    expected = [1912, 1372, 193, 184, 95, 167, 132, 155, 133, 56, 128, 127, 92, 374, 57]
    assert compute_scaled_counts(positives.currency, USD_PER_UNIT, 5177) == approx(expected, rel=0.1, abs=25)
    expected = [322, 408, 391, 407, 471, 531, 497, 539, 514, 442, 655]
    assert compute_scaled_counts(positives.day.clip(upper=11), range(1, 12), 5177) == approx(expected, rel=0.2)
    assert positives.day.max() == 18
    assert (positives.bank == "070").mean() == approx(633 / 5177, abs=0.001)
    assert (positives.bank != positives.to_bank).mean() == approx(0.98, abs=0.012)
    assert (positives.payer == positives.payee).mean() == approx(11 / 5177, abs=0.001)


def test_launderers_have_legitimate_payments_and_most_bursts_are_legitimate(table):
    customers = table[(table.bank != "070") & (table.payer != table.payee)]
    launderers = set(customers.payer[customers.y == 1])
    assert len(launderers & set(customers.payer[customers.y == 0])) > 0.7 * len(launderers)
    single_transfers = customers.query("format == 'ACH' and day > 2").drop_duplicates(["payer", "payee"], keep=False)
    bursts = single_transfers.groupby("payer").y.agg(["size", "max"]).query("size >= 5")["max"]
    assert (bursts == 0).sum() > 10 * (bursts == 1).sum() > 0


def count_degrees(edges):
    """Count the accounts with each (in-degree, out-degree)."""
    sent, received = (Counter(side) for side in zip(*edges, strict=True))
    return Counter((received[account], sent[account]) for account in sent | received)


@pytest.mark.parametrize(
    ("name", "attempt_count", "row_count", "median_hours", "list_degrees"),
    [
        ("BIPARTITE", 49, 263, 24.3, lambda n: [(0, 1), (1, 0)] * n),
        ("CYCLE", 54, 287, 71.9, lambda n: [(1, 1)] * n),
        ("FAN-IN", 40, 318, 84.9, lambda n: [(n, 0)] + [(0, 1)] * n),
        ("FAN-OUT", 48, 342, 76.7, lambda n: [(0, n)] + [(1, 0)] * n),
        ("GATHER-SCATTER", 51, 716, 150.8, lambda n: [(n // 2, n // 2)] + [(0, 1), (1, 0)] * (n // 2)),
        ("RANDOM", 41, 191, 46, lambda n: [(0, 1), (1, 0)] + [(1, 1)] * (n - 1)),
        ("SCATTER-GATHER", 44, 626, 88.8, lambda n: [(0, n // 2), (n // 2, 0)] + [(1, 1)] * (n // 2)),
        ("STACK", 43, 466, 73.3, lambda n: [(0, 1), (1, 1), (1, 0)] * (n // 2)),
    ],
)
def test_typology_matches_degrees_size_and_duration(
    attempts, name, attempt_count, row_count, median_hours, list_degrees
):
    durations = []
    for attempt in attempts[name]:
        assert count_degrees([(row[2], row[4]) for row in attempt]) == Counter(list_degrees(len(attempt)))
        times = [datetime.fromisoformat(row[0].replace("/", "-")) for row in attempt]
        assert times == sorted(times)
        durations.append((times[-1] - times[0]).total_seconds() / 3600)
    assert len(durations) / sum(map(len, attempts.values())) == approx(attempt_count / 370, rel=0.2)
    assert np.mean([len(attempt) for attempt in attempts[name]]) == approx(row_count / attempt_count, rel=0.12)
    assert np.median(durations) == approx(median_hours, rel=0.2, abs=16)


def test_pattern_rows_are_positive_rows_of_table(dense_simulation, attempts, tmp_path):
    dense_simulation.write(tmp_path / "rows.csv")
    rows = [row for group in attempts.values() for attempt in group for row in attempt]
    assert {",".join(row) for row in rows} <= set((tmp_path / "rows.csv").read_text().splitlines())
    assert {(row[9], row[10]) for row in rows} == {("ACH", "1")}
    assert len(rows) / dense_simulation.positives == approx(0.62, abs=0.005)
    usd = np.array([float(row[7]) * USD_PER_UNIT[row[8]] for row in rows])
    assert (np.log(usd).mean(), np.log(usd).std()) == approx((9.1, 1.6), abs=0.15)
    assert (usd <= 20_500).mean() == approx(0.96, abs=0.01)


@pytest.mark.parametrize(
    ("rows", "prevalence", "positives"),
    [(100, 0.001, 1), (100, 0, 0), (101, 0.5, 50), (997, 0.1, 100), (250_001, 0.001, 250)],
)
def test_simulate_returns_exact_row_and_positive_counts(rows, prevalence, positives):
    for seed in range(8 if rows < 1000 else 1):
        table = pa.Table.from_batches(simulate(rows, seed=seed, prevalence=prevalence).batches())
        assert (len(table), table["Is Laundering"].to_numpy().sum()) == (rows, positives)


def test_simulate_rejects_too_many_positives():
    with pytest.raises(ValueError, match="positives"):
        simulate(MAX_ROWS, prevalence=0.5)


def test_simulate_is_deterministic_given_seed():
    assert simulate(500, seed=1).to_frame().equals(simulate(500, seed=1).to_frame())
    unseeded = simulate(500)
    assert unseeded.to_frame().equals(unseeded.to_frame())
    assert not unseeded.to_frame().equals(simulate(500).to_frame())


def test_write_stores_same_rows_in_every_format(tmp_path):
    simulation = simulate(5000, seed=2)
    for name in "a.csv", "a.csv.gz", "a.parquet":
        simulation.write(tmp_path / name)
    text, frame = (tmp_path / "a.csv").read_bytes(), simulation.to_frame()
    header, *lines = text.decode().splitlines(keepends=True)
    assert header == ",".join(HEADER) + "\n" and all(map(LINE_PATTERN.fullmatch, lines))
    assert gzip.decompress((tmp_path / "a.csv.gz").read_bytes()) == text
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a.parquet"), frame)
    options = {"dtype": dict.fromkeys(frame.columns[1:5], str), "parse_dates": [0]}
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "a.csv", **options), frame, check_dtype=False, rtol=1e-14, atol=0
    )


def test_expected_format_matches_original_file(public_data):
    header, *lines = public_data("amlworld/LI-Small_head99_raw.csv").read_bytes().decode().splitlines(keepends=True)
    assert header == ",".join(HEADER) + "\n" and all(map(LINE_PATTERN.fullmatch, lines))


@pytest.mark.parametrize("write", [Simulation.write, Simulation.write_patterns])
def test_write_replaces_file_only_with_overwrite(write, tmp_path):
    path, simulation = tmp_path / "a.csv", simulate(100, seed=0)
    path.write_text("existing")
    with pytest.raises(ValueError, match="already exists"):
        write(simulation, path)
    assert path.read_text() == "existing"
    write(simulation, path, overwrite=True)
    assert path.read_text() != "existing"


def test_write_leaves_no_file_on_failure(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"\.parquet"):
        simulate(100).write(tmp_path / "a.xlsx")
    monkeypatch.setattr(Simulation, "batches", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        simulate(100).write(tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "values"),
    [("rows", [99, -1, MAX_ROWS + 1, 500.5, "500"]), ("seed", [-1, 0.5]), ("prevalence", [-0.1, 0.6, np.nan, None])],
)
def test_simulate_names_invalid_argument(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            simulate(**{"rows": 100, name: value})


def test_simulate_reproduces_released_output_for_seed(tmp_path):
    """The digest is that of the file which release 4c44f01 writes for the same arguments."""
    simulate(6000, seed=0, prevalence=0.2).write(tmp_path / "rows.csv")
    digest = hashlib.sha256((tmp_path / "rows.csv").read_bytes()).hexdigest()
    assert digest == "5547a5006dca98366d84b59792d5456ed598210f9902c8ffc309ecf5a8e58c13"

import tomllib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpxfin
from dpxfin.datasets.currencies import USD_RATES
from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.partitions import assign_banks, select_held_out_rows
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.simulator.exports import EXPORT_ROLES
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies


@pytest.fixture(scope="module")
def exports():
    """The conversion of the `payments` fixture."""
    return simulate(6000, seed=0, prevalence=0.2).to_exports(3)


def read_customers(frame, **changes):
    roles = {role: name for role, name in EXPORT_ROLES.items() if name in frame}
    return read_table(frame, DataSettings(**roles | changes), unit="customer")


def get_features(table):
    return pd.DataFrame(table.values, columns=[column.name for column in list_inputs(table.schema)])


@verifies("UNI-6", "UNI-7")
def test_removing_customer_changes_no_other_row_bank_or_split(exports):
    is_retained = (exports["customer_id"] != exports["customer_id"].mode()[0]).to_numpy()
    order = np.random.default_rng(0).permutation(np.flatnonzero(is_retained))
    table, reduced = read_customers(exports), read_customers(exports.iloc[order])
    assert len(set(table.accounts) - set(reduced.accounts)) == 1
    assert reduced.digest() == table.select(order).digest()
    for assign in (
        lambda rows: select_held_out_rows(rows, np.random.default_rng(0)),
        lambda rows: assign_banks(rows, np.random.default_rng(0), partition="dirichlet").bank_indices,
    ):
        assert_array_equal(assign(reduced), assign(table)[order])
        assert (pd.Series(assign(table)).groupby(table.accounts).nunique() == 1).all()


def test_sorting_selected_rows_equals_selecting_then_sorting(exports):
    table, rows = read_customers(exports), np.arange(0, len(exports), 3)
    assert table.sort_by_account(rows).digest() == table.select(rows).sort_by_account().digest()


@verifies("UNI-6")
def test_same_customer_id_at_two_banks_is_two_units(exports):
    assert len(set(read_customers(exports.assign(customer_id="c"), channel="channel").accounts)) == 3


@verifies("UNI-6")
def test_amlworld_payment_gives_the_two_rows_of_its_export(payments, exports):
    sides = read_table(payments, unit="customer")
    table = read_customers(exports.drop(columns="customer_id"))
    actual, expected = get_features(sides), get_features(table)
    names = [name for name in actual if name.startswith("History")]
    assert len(names) == 20
    assert_array_equal(actual[names], expected[names])
    assert_array_equal(
        actual[["Amount (ln USD)", "Outgoing", "Same account"]],
        expected[["amount (ln USD)", "direction (outgoing)", "History: Self-payment"]],
    )
    assert_array_equal(pd.factorize(actual["Currency"])[0], pd.factorize(exports["currency"])[0])
    assert_array_equal(pd.factorize(sides.accounts)[0], pd.factorize(table.accounts)[0])
    assert_array_equal(sides.labels, table.labels)
    assert_array_equal(sides.times, table.times)
    assert_array_equal(sides.senders[::2], read_table(payments).senders)
    assert (pd.Series(sides.senders).groupby(sides.accounts).nunique() == 1).all()


def test_amlworld_rejects_roles_that_it_would_ignore_and_unlisted_receiving_banks(payments):
    with pytest.raises(DataError, match="customer = 'owner' does not apply"):
        read_table(payments.assign(owner="a"), DataSettings(customer="owner"), unit="customer")
    frame = payments[:5].assign(**{"From Bank": "1", "To Bank": ["1", "1", "1", "2", "1"]})
    with pytest.raises(DataError, match="row 4, column 'To Bank': '2' is not among bank_names"):
        read_table(frame, DataSettings(bank_names=["1"]), unit="customer")


@pytest.mark.parametrize(
    ("absent", "history_count"),
    [
        ([], 21),
        (["direction"], 13),
        (["counterparty_id"], 9),
        (["currency"], 21),
        (["amount", "currency"], 14),
        (["account_id"], 20),
        (["customer_id"], 21),
        (["channel"], 18),
        (["direction", "counterparty_id", "amount", "currency", "account_id", "channel"], 2),
    ],
)
def test_table_gets_the_features_that_its_columns_allow(exports, absent, history_count):
    features = get_features(read_customers(exports.drop(columns=absent)))
    history = features.filter(like="History")
    assert history.shape[1] == history_count
    assert (history.abs() < 1e6).all(axis=None)
    assert not {"customer_id", "account_id", "counterparty_id", "institution"} & set(features)
    assert ("amount" in features) == (absent == ["currency"])


def test_channel_key_selects_the_channel_column(exports):
    renamed = read_customers(exports.rename(columns={"channel": "rail"}), channel="rail")
    assert_array_equal(renamed.values, read_customers(exports).values)


@pytest.mark.parametrize(("incoming", "outgoing"), [("in", "Out"), ("CREDIT", "debit"), (" C", "D"), ("CRDT", "DBIT")])
def test_direction_formats_are_equivalent(exports, incoming, outgoing):
    frame = exports[:200]
    changed = frame.assign(direction=frame["direction"].map({"IN": incoming, "OUT": outgoing}))
    assert_array_equal(read_customers(changed).values, read_customers(frame).values)


def test_amounts_are_converted_by_currency_code(exports):
    frame = exports[:6].assign(
        amount=["$100", "€100", "-100", "100", "100", "100"], currency=["USD", "eur", "SEK", "Yen", "XXX", "points"]
    )
    amounts = get_features(read_customers(frame, values={"currency": {"points": "USD"}}))["amount (ln USD)"]
    expected = np.log1p([100, 117.2, 100 / 8.9, 0.9488, np.nan, 100])
    assert_allclose(amounts, np.nan_to_num(expected, nan=MISSING), rtol=1e-6)
    assert len(USD_RATES) > 160
    assert all(0 < rate < 1e5 for rate in USD_RATES.values())


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("direction", "sideways", "is not a direction"),
        ("direction", "", "is not a direction"),
        ("currency", "ZZZ", "is not a known ISO 4217"),
        ("customer_id", "", "is where an id is needed"),
    ],
)
def test_invalid_role_cell_is_located(exports, column, value, message):
    frame = exports[:50].copy()
    frame.loc[7, column] = value
    with pytest.raises(DataError, match=f"row 8, column '{column}': .* {message}"):
        read_customers(frame)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"customer": None, "account": None}, "no declared customer column"),
        ({"time": None}, "history = false"),
        ({"amount": None}, "also set `amount`"),
        ({"channel": "channel", "ignore": ["channel"]}, "must be a text input"),
    ],
)
def test_incomplete_roles_are_rejected(exports, changes, message):
    with pytest.raises(DataError, match=message):
        read_customers(exports, **changes)


def test_inspect_table_suggests_roles_that_read_the_table(exports):
    result = dpxfin.inspect_table(exports, label="sar_filed")
    assert result.suggested_roles == {
        role: name for role, name in EXPORT_ROLES.items() if role not in ("label", "bank")
    }
    settings = DataSettings(**tomllib.loads(result.data_section)["data"])
    assert len(get_features(read_table(exports, settings, unit="customer")).filter(like="History").columns) == 21
    declared = dpxfin.inspect_table(exports.assign(direction="up"), config={"data": EXPORT_ROLES})
    assert declared.suggested_roles == {}
    (direction,) = (column for column in declared.columns if column.role == "direction")
    assert "is not a direction" in direction.warnings[0]


def test_inspect_table_does_not_take_card_type_for_direction():
    frame = pd.DataFrame({"card": ["credit", "debit"] * 9, "customer_age": range(18), "amount": 1.5, "y": 0})
    assert dpxfin.inspect_table(frame, label="y").suggested_roles == {}
    roles = dpxfin.inspect_table(frame.assign(CUSTOMER_ID=7), label="y").suggested_roles
    assert roles == {"customer": "CUSTOMER_ID", "amount": "amount"}


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet"])
def test_simulate_writes_exports(cli, exports, tmp_path, suffix):
    path = tmp_path / f"exports{suffix}"
    result = cli("simulate", "--rows", 6000, "--seed", 0, "--prevalence", 0.2, "--exports", "--banks", 3, "--out", path)
    assert "12,000" in result.output
    assert read_customers(exports).digest() == read_table(path, DataSettings(**EXPORT_ROLES), unit="customer").digest()


def test_exports_group_accounts_into_customers_of_one_bank(exports):
    assert sorted(set(exports["institution"])) == ["bank-0", "bank-1", "bank-2"]
    assert (exports.groupby("account_id")["customer_id"].nunique() == 1).all()
    assert (exports.groupby("customer_id")["institution"].nunique() == 1).all()
    assert 1.2 < exports.groupby("customer_id")["account_id"].nunique().mean() < 2.2


@pytest.mark.parametrize("options", [("--banks", 3), ("--exports", "--banks", 0)])
def test_simulate_rejects_invalid_bank_count(cli, tmp_path, options):
    result = cli("simulate", "--rows", 100, "--out", tmp_path / "rows.csv", *options)
    assert (result.exit_code, "banks" in result.output, list(tmp_path.iterdir())) == (2, True, [])

"""Made-up rows under the column names of PaySim and SAML-D, with the settings in docs/guides/data.md."""

import numpy as np
import pandas as pd

import dpxfin
from dpxfin.datasets.features.extraction import list_inputs

ROWS = 12_000
FAST = {"rounds": 10, "seed": 0}


def train_on_frame(frame, tmp_path, data, **options):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    run = dpxfin.train(tmp_path / "rows.csv", out=tmp_path / "run", config={**FAST, "data": data}, **options)
    return run, {column.name: column.kind for column in list_inputs(dpxfin.load(run.path).schema)}


def test_paysim_needs_a_label_and_two_ignored_columns(tmp_path):
    rng = np.random.default_rng(0)
    kind = rng.choice(["PAYMENT", "TRANSFER", "CASH_OUT", "DEBIT", "CASH_IN"], ROWS)
    amount, balance, receiver_balance = rng.lognormal(10, 2, (3, ROWS)).round(2)
    fraud = np.isin(kind, ["TRANSFER", "CASH_OUT"]) & (amount > 60_000)
    frame = pd.DataFrame(
        {
            "step": np.arange(ROWS) // 20 + 1,
            "type": kind,
            "amount": amount,
            "nameOrig": [f"C{number}" for number in rng.integers(10**9, size=ROWS)],
            "oldbalanceOrg": balance,
            "newbalanceOrig": np.maximum(balance - amount, 0),
            "nameDest": [f"M{number}" for number in rng.integers(10**9, size=ROWS)],
            "oldbalanceDest": receiver_balance,
            "newbalanceDest": [
                f"{total:.7E}" for total in receiver_balance + amount
            ],  # large balances have an exponent
            "isFraud": fraud.astype(int),
            "isFlaggedFraud": (fraud & (amount > 200_000)).astype(int),
        }
    )
    run, kinds = train_on_frame(frame, tmp_path, {"ignore": ["step", "isFlaggedFraud"]}, label="isFraud")
    assert list(kinds) == list(frame.columns[1:-2])
    assert [name for name, kind in kinds.items() if kind == "text"] == ["type", "nameOrig", "nameDest"]
    assert run.detection.auc.low > 0.9


def test_saml_d_splits_by_its_date_and_never_sees_the_laundering_type(tmp_path):
    rng = np.random.default_rng(0)
    when = pd.Timestamp("2022-10-07") + pd.to_timedelta(np.sort(rng.integers(30 * 86_400, size=ROWS)), "s")
    kind, countries = rng.choice(["Cheque", "ACH", "Cash Deposit", "Cross-border"], ROWS), ["UK", "UAE", "Spain"]
    laundering = (kind == "Cash Deposit") & (rng.random(ROWS) < 0.6)
    frame = pd.DataFrame(
        {
            "Time": when.strftime("%H:%M:%S"),
            "Date": when.strftime("%Y-%m-%d"),
            "Sender_account": rng.integers(10**10, size=ROWS),
            "Receiver_account": rng.integers(10**10, size=ROWS),
            "Amount": rng.lognormal(8, 1, ROWS).round(2),
            "Payment_currency": "UK pounds",
            "Received_currency": rng.choice(["UK pounds", "Dirham", "Euro"], ROWS),
            "Sender_bank_location": rng.choice(countries, ROWS),
            "Receiver_bank_location": rng.choice(countries, ROWS),
            "Payment_type": kind,
            "Is_laundering": laundering.astype(int),
            "Laundering_type": np.where(laundering, "Smurfing", "Normal_Fan_Out"),
        }
    )
    run, kinds = train_on_frame(frame, tmp_path, {"time": "Date"}, label="Is_laundering", split_date="2022-10-28")
    assert "Laundering_type" not in kinds
    assert run.detection.rows == (when >= "2022-10-28").sum()
    assert 0.85 < run.detection.auc.value < 0.99  # the payment type tells much, but only the label tells all

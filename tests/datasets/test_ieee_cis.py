import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.readers import ieee_cis
from dpxfin.datasets.readers.sources import DataError, open_source
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies
from dpxfin.validation.studies.context import StudyContext


@pytest.fixture(scope="module")
def ieee_frames():
    """Random transactions and identities under the public files' column names, with their kinds of gaps."""
    rng, rows = np.random.default_rng(0), 400

    def number_names(prefix, last, digits=1):
        return [f"{prefix}{number:0{digits}}" for number in range(1, last + 1)]

    def frame(keys, names):
        def column(name):
            values = rng.choice(["T", "F"], len(keys)) if name in ieee_cis.TEXT_COLUMNS else rng.random(len(keys))
            return pd.Series(values).mask(rng.random(len(keys)) < (0.99 if name in ("id_07", "id_23") else 0.1))

        return pd.DataFrame({"TransactionID": keys} | {name: column(name) for name in names})

    names = [
        "isFraud",
        "TransactionDT",
        "TransactionAmt",
        "ProductCD",
        *number_names("card", 6),
        *number_names("addr", 2),
    ]
    names += [
        *number_names("dist", 2),
        "P_emaildomain",
        "R_emaildomain",
        *number_names("C", 14),
        *number_names("D", 15),
    ]
    keys, fraud = 2_987_000 + np.arange(rows), rng.random(rows) < 0.45
    transactions = frame(keys, [*names, *number_names("M", 9), *number_names("V", 339)]).assign(
        isFraud=fraud.astype(int),
        TransactionDT=86_400 + np.arange(rows),
        TransactionAmt=rng.lognormal(4 + 2 * fraud).round(2),
        C2=lambda table: 2 * table["C1"],
        V107=1.0,
    )
    identified = rng.permutation(keys)[: rows // 2]
    return transactions, frame(identified, [*number_names("id_", 38, digits=2), "DeviceType", "DeviceInfo"])


def read(*files):
    source = ieee_cis.open_ieee_cis(*files)
    table = read_table(source, ieee_cis.build_data_settings(source))
    return pd.DataFrame(table.values, columns=[column.name for column in list_inputs(table.schema)]), table


@pytest.fixture
def files(tmp_path, ieee_frames):
    def write(stem="train", suffix=".csv", change=lambda transactions, identities: (transactions, identities)):
        paths = [tmp_path / f"{stem}_{kind}{suffix}" for kind in ("transaction", "identity")]
        for frame, path in zip(change(*(frame[:40] for frame in ieee_frames)), paths, strict=True):
            frame.to_csv(path, index=False)
        return paths

    return write


def test_identities_beside_the_transactions_are_left_joined(files, ieee_frames):
    assert [frame.shape[1] for frame in ieee_frames] == [394, 41]
    frame, table = read(files(suffix=".csv.gz")[0])
    expected = ieee_frames[0][:40].merge(ieee_frames[1][:40], how="left")
    assert frame.shape == (40, 431)  # the paper's count
    assert 0 < expected["id_01"].notna().sum() < 40
    assert_array_equal(table.labels, expected["isFraud"])
    for name in ("TransactionAmt", "id_01", "V339"):
        assert_array_equal(frame[name], expected[name].fillna(MISSING).astype(np.float32))
    assert_array_equal(pd.factorize(frame["DeviceType"])[0], pd.factorize(expected["DeviceType"].fillna(""))[0])


def test_reader_accepts_hyphenated_id_columns(files):
    def use_dashed_names(transactions, identities):
        return transactions, identities.rename(columns=lambda name: name.replace("id_", "id-"))

    transactions, identities = files("test", change=use_dashed_names)
    assert "id-01" in identities.read_text()
    moved = identities.rename(identities.with_name("elsewhere.csv"))
    pd.testing.assert_frame_equal(read(transactions, moved)[0], read(files()[0])[0])


def test_transactions_alone_or_joined_already_are_read_as_they_are(ieee_frames):
    transactions, identities = ieee_frames[0][:40], ieee_frames[1]
    assert len(ieee_cis.open_ieee_cis(transactions).columns) == 394
    joined = transactions.merge(identities, how="left")
    assert len(ieee_cis.open_ieee_cis(joined).columns) == 434
    with pytest.raises(DataError, match="identity columns already"):
        ieee_cis.open_ieee_cis(joined, identities)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, i: (t, i.iloc[[0, 1, 2, 1]]), "train_identity.csv, row 5, column 'TransactionID'.* repeats row 3"),
        (lambda t, i: (t, i.assign(TransactionID=i.TransactionID + 10**6)), "no TransactionID of .* occurs in"),
        (lambda t, i: (t.drop(columns="isFraud"), i), "no column 'isFraud'.* use the train files"),
        (lambda t, i: (i, t), "not an IEEE-CIS transaction file"),
        (lambda t, i: (t, t), "not an IEEE-CIS identity file"),
        (lambda t, i: (t.assign(C1=["1"] * 39 + ["oops"]), i), "row 41, column 'C1': 'oops'"),
    ],
)
def test_files_that_do_not_fit_are_refused_by_name(files, change, message):
    with pytest.raises(DataError, match=message):
        read(files(change=change)[0])


@verifies("SHP-2")
def test_fedshap_study_joins_samples_and_selects_forty_features(ieee_frames, tmp_path):
    pytest.importorskip("xgboost")
    pytest.importorskip("optuna")
    from dpxfin.validation.studies.fedshap import sample

    paths = tmp_path / "train_transaction.parquet", tmp_path / "devices.parquet"
    for part, path in zip(ieee_frames, paths, strict=True):
        part.to_parquet(path)
    opened = sample.open_data(StudyContext(data=open_source(paths[0]), path=paths[0], companion=paths[1]), 45)
    samples = sample.draw_samples(*opened, 45, np.random.default_rng(0))
    assert (samples.rows, len(samples.balanced), samples.balanced.labels.sum(), samples.natural) == (400, 90, 45, None)
    selection = sample.select_features(samples.balanced)
    assert {"id_07", "id_23"} <= set(selection.missing)
    assert (selection.constant, selection.collinear) == (["V107"], ["C2"])
    assert len(selection.names) == 40
    assert "TransactionAmt" in selection.names

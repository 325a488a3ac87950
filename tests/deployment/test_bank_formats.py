import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dpxfin
from dpxfin.api.deployment import init

FORMAT_SECTION = """
[data]
encoding = "utf-16"
decimal = ","
rename = { Betrag = "Amount Paid" }
values = { "Payment Format" = { Scheck = "Cheque" } }
"""


def append_policy(consortium, text):
    path = consortium.get_directory("south").policy_file
    path.write_text(path.read_text() + text)


def test_bank_format_keys_give_same_model(create_consortium, tmp_path):
    reference, consortium = create_consortium(seed=3), create_consortium(seed=3)
    frame = pd.read_parquet(consortium.files["south"]).astype({"Payment Format": str})
    assert "Cheque" in set(frame["Payment Format"])
    consortium.files["south"] = tmp_path / "south.csv"
    frame = frame.replace({"Cheque": "Scheck"}).rename(columns={"Amount Paid": "Betrag"})
    frame.to_csv(consortium.files["south"], sep=";", decimal=",", encoding="utf-16", index=False)
    append_policy(consortium, FORMAT_SECTION)
    expected, actual = reference.train_model(), consortium.train_model()
    assert actual.incidents == ()
    assert_array_equal(dpxfin.load(actual.path).parameters, dpxfin.load(expected.path).parameters)


def test_policy_rejects_shared_data_key(create_consortium):
    consortium = create_consortium()
    append_policy(consortium, '[data]\nignore = ["Timestamp"]\n')
    with pytest.raises(ValueError, match=r"ignore is fixed by consortium\.json"):
        consortium.get_service("south")


def test_init_reads_sample_with_encoding(tmp_path):
    (tmp_path / "a.csv").write_text("Gebühr,y\n1.5,0\n2.5,1\n", encoding="cp1252")
    config = {"rounds": 3, "data": {"label": "y", "encoding": "cp1252"}}
    result = init(tmp_path / "c", ["north"], sample=tmp_path / "a.csv", config=config)
    assert [column.name for column in result.agreement.table.columns] == ["Gebühr"]

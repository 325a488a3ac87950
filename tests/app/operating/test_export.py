import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dpxfin
from dpxfin.datasets.readers.cells import (
    DATABASE_NULL_MARKERS,
    MISSING_MARKERS,
    hash_text,
    normalize_category,
    normalize_code,
)

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

STORED = Path(__file__).resolve().parents[2] / "stored" / "format-1"
CONVERTERS = {
    "text": lambda column: column.astype("string").fillna("").to_numpy(object),
    "number": lambda column: column.replace({"yes": "1", "no": "0"}).to_numpy(float),
    "time": lambda column: (pd.to_datetime(column) - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
}
SPELLINGS = [
    *(
        "742",
        "00742",
        "+742.0",
        "742,00",
        "742.",
        "742.000",
        "-742",
        "5411",
        "5,411.00",
        "'0742",
        " MÜNCHEN.",
        "münchen ",
        "東京",
        "none.",
    ),
    *("de", "US.", "N/A", "n/a.", "FR", "Y", "true", "01", "No", "0", "..", *MISSING_MARKERS, *DATABASE_NULL_MARKERS),
]


def run_export(export, frame, model=None, history=None):
    inputs = {name: CONVERTERS[kind](frame[name])[:, None] for name, kind in export.columns.items()}
    features = model.compute_features(frame, history) if export.features else {}
    inputs |= {name: features[name] for name in export.features}
    return onnxruntime.InferenceSession(export.path).run(["score"], inputs)[0]


@pytest.mark.parametrize("numeric_inputs", [False, True])
def test_onnx_scores_equal_score(case, tmp_path, numeric_inputs):
    module, frame = case.options.get("module"), case.frame[:600]
    export = dpxfin.export_model(case.path, out=tmp_path / "model.onnx", numeric_inputs=numeric_inputs, module=module)
    model, expected = dpxfin.load_model(case.path, module=module), case.compute_scores(frame)
    assert np.ptp(expected) > 0.01
    assert_allclose(run_export(export, frame, model, case.options.get("history")), expected, atol=1e-5, rtol=0)
    graph = onnx.load(export.path)
    onnx.checker.check_model(graph, full_check=numeric_inputs)
    assert ("com.microsoft" in {opset.domain for opset in graph.opset_import}) != numeric_inputs
    assert graph.doc_string.startswith("Internal") == (Path(case.path).name == "personalized")
    assert numeric_inputs or all(name.startswith(("History: ", "Local: ")) for name in export.features)
    assert __file__.rpartition("/")[0].encode() not in export.path.read_bytes()


@pytest.mark.parametrize("name", ["mlp", "trees", "accounts", "table"])
def test_stored_models_export(tmp_path, name):
    frame, model = pd.read_csv(STORED / "rows.csv"), dpxfin.load_model(STORED / name)
    actual = run_export(dpxfin.export_model(STORED / name, out=tmp_path / "model.onnx"), frame, model, False)
    assert_allclose(actual, model.predict_proba(frame, False)[:, 1], atol=1e-5, rtol=0)


def test_text_is_normalized_as_in_score(get_case, tmp_path):
    case = get_case("table")
    export, base = dpxfin.export_model(case.path, out=tmp_path / "model.onnx"), case.frame[: len(SPELLINGS)]
    frame = pd.concat(base.assign(**{column: SPELLINGS}) for column in ("merchant", "country"))
    frame["booked"] = frame["booked"].where(np.arange(len(frame)) % 9 > 0)
    assert_allclose(run_export(export, frame), case.compute_scores(frame), atol=1e-9, rtol=0)


def test_amlworld_ids_and_currencies_are_normalized_as_in_score(get_case, tmp_path):
    case = get_case("release")
    columns = {
        "From Bank": ["012", "12", "0", "7"],
        "To Bank": ["12", " 12 ", "000", "70"],
        "Account": ["80AB", "80ab", "1", "1"],
        "Account.1": ["080ab", "80ac", "1", "1"],
        "Payment Currency": ["usd", "Euro", "Doubloon", "Ducat"],
        "Receiving Currency": ["US Dollar", "", "doubloon", "EUR"],
    }
    frame, export = case.frame[:4].assign(**columns), dpxfin.export_model(case.path, out=tmp_path / "model.onnx")
    assert_allclose(run_export(export, frame), case.compute_scores(frame), atol=1e-9, rtol=0)
    assert np.isnan(run_export(export, frame.assign(Account="8.1e+07"))).all()


@pytest.fixture(scope="module")
def hash_session():
    from dpxfin.models.exporting.builder import GraphBuilder, build_model, describe_tensor
    from dpxfin.models.exporting.text import add_text_digests, add_text_hash

    builder = GraphBuilder("node")
    digest = add_text_digests(builder, [builder.add_input("text", object, ["rows", 1])], [])["text"]
    hashes = add_text_hash(builder, builder.add_node("Concat", digest.key, digest.code, axis=1))
    graph = builder.build_graph("hashes", describe_tensor("hashes", np.int64, ["rows", 2]), hashes)
    return onnxruntime.InferenceSession(build_model(graph).SerializeToString())


@given(
    st.lists(
        st.text("0017+-., '", max_size=7)
        | st.from_regex(r"[01]{1,3}([,.’ ]0[01]{2}){1,2}([.,]0{1,3})?\.?", fullmatch=True)
        | st.text("aZ.ÄжЖ東 \t", max_size=12),
        min_size=1,
        max_size=40,
    )
)
def test_graph_hashes_equal_reader_hashes(hash_session, texts):
    keys = [normalize_category(text) for text in texts]
    expected = [[hash_text(key), hash_text(key if key == "." else normalize_code(key))] for key in keys]
    assert hash_session.run(None, {"text": np.array(texts, object)[:, None]})[0].tolist() == expected


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("channel", "ＡＣＨ"),
        ("channel", "e\u0301"),
        ("channel", "💶"),
        ("channel", '="1"'),
        ("direction", "up"),
        ("currency", "ZZZ"),
        ("amount", np.inf),
    ],
)
def test_unreadable_row_scores_nan_and_leaves_others(get_case, tmp_path, column, value):
    case = get_case("exports")
    export, frame = (
        dpxfin.export_model(case.path, out=tmp_path / "model.onnx"),
        case.frame[:2].astype({"amount": float}),
    )
    features = dpxfin.load_model(case.path).compute_features(frame, history=False)
    expected = case.compute_scores(frame)
    inputs = {name: CONVERTERS[kind](frame[name])[:, None].copy() for name, kind in export.columns.items()}
    inputs[column][0] = value
    (actual,) = onnxruntime.InferenceSession(export.path).run(
        None, inputs | {name: features[name] for name in export.features}
    )
    assert_allclose(actual, [np.nan, expected[1]], atol=1e-9)


def test_elapsed_time_and_column_named_score_export(get_case, tmp_path):
    frame = get_case("table").frame.rename(columns={"amount": "score"})
    frame["opened"] = frame["booked"] - pd.to_timedelta(30 - 25 * frame["fraud"], unit="D")
    options = {"label": "fraud", "banks": 1, "noise_multiplier": 0.3}
    run = dpxfin.train(frame, out=tmp_path / "run", config={"rounds": 2}, **options)
    actual = run_export(
        dpxfin.export_model(run.path, out=tmp_path / "model.onnx"), frame.rename(columns={"score": "score (input)"})
    )
    assert_allclose(actual, dpxfin.score(run.path, frame), atol=1e-5, rtol=0)
    config = {"rounds": 1, "data": {"values": {"score": {"999": ""}}}}
    with pytest.raises(ValueError, match="--numeric-inputs"):
        dpxfin.export_model(
            dpxfin.train(frame, out=tmp_path / "mapped", config=config, **options).path, out=tmp_path / "x"
        )


def test_command_lists_inputs_and_names_missing_extra(cli, get_case, tmp_path, monkeypatch):
    arguments = ("export", get_case("account").path, "--out", tmp_path / "model.onnx")
    assert "feature  'History: Night share'" in cli(*arguments).stdout
    assert "already exists" in cli(*arguments).output
    monkeypatch.setitem(sys.modules, "onnx", None)
    result = cli(*arguments, "--overwrite")
    assert (result.exit_code, result.output.count("\n"), "'.[onnx]'" in result.output) == (2, 1, True)

import cProfile
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpxfin

SERVICE = """
import sys, dpxfin
for path in sys.argv[2:]:
    model = dpxfin.load_model(path)
    assert model.predict_proba(sys.argv[1], history=False).shape == (3, 2)
print(sorted({"torch", "matplotlib", "sklearn"} & set(sys.modules)))
"""


def load_case(case):
    return dpxfin.load_model(case.path, module=case.options.get("module")), case.options.get("history")


def test_probabilities_equal_score(case):
    model, history = load_case(case)
    probabilities = model.predict_proba(case.frame.drop(columns=case.label), history)
    assert_array_equal(probabilities[:, 1], case.compute_scores())
    assert_allclose(probabilities.sum(axis=1), 1)
    assert model.classes_.tolist() == [0, 1]


def test_single_rows_on_threads_equal_whole_table(case):
    (model, history), frame = load_case(case), case.frame[:300]
    expected, history = case.compute_scores(frame), None if history is None else frame
    with ThreadPoolExecutor(6) as pool:
        actual = list(pool.map(lambda row: model.predict_proba(frame[row : row + 1], history)[0, 1], range(0, 300, 10)))
    assert_allclose(actual, expected[::10], rtol=1e-10)


def test_forest_scores_one_row_exactly_as_many(get_case):
    case = get_case("two-sided")
    detector, features = dpxfin.load(case.path), dpxfin.load_model(case.path).compute_features(case.frame[:60], False)
    values = np.nan_to_num(np.stack([column.ravel() for column in features.values()], axis=1), nan=-1e30)
    values[::3] *= 1e6  # beyond the outer bins
    assert_array_equal([detector.compute_margins(row[None])[0] for row in values], detector.compute_margins(values))


@pytest.mark.parametrize("shift_days", [0, 5, 40])
def test_party_index_gives_features_of_all_stored_rows(get_case, monkeypatch, shift_days):
    case = get_case("personalized")
    frame = case.frame[::97].assign(booked_at=lambda rows: rows["booked_at"] + pd.Timedelta(days=shift_days))
    model = dpxfin.load_model(case.path)
    actual = model.compute_features(frame, history=False)
    monkeypatch.setattr("dpxfin.models.personalization.model._MAX_INDEXED_ROWS", 0)
    assert any("positive rate" in name for name in actual)
    np.testing.assert_equal(actual, model.compute_features(frame, history=False))


@pytest.mark.parametrize("dtype", [object, "category", "string[python]", "string[pyarrow]"])
def test_scores_do_not_depend_on_column_storage(get_case, dtype):
    case = get_case("table")
    frame = case.frame[:50].replace({"merchant": {"": None}})
    converted = frame.astype({"merchant": dtype, "amount": "Float64" if dtype == "category" else dtype})
    converted["booked"] = frame["booked"].dt.tz_localize("UTC")
    assert_array_equal(load_case(case)[0].predict_proba(converted)[:, 1], case.compute_scores(case.frame[:50]))


def test_history_is_required_and_model_survives_pickling(get_case):
    case = get_case("account")
    model = pickle.loads(pickle.dumps(dpxfin.load_model(case.path)))
    assert_array_equal(model.predict_proba(case.frame, history=False)[:, 1], case.compute_scores())
    with pytest.raises(ValueError, match="history=False"):
        model.predict_proba(case.frame)


def test_custom_network_needs_module_at_load_time(get_case):
    with pytest.raises(ValueError, match="your own module"):
        dpxfin.load_model(get_case("module").path)


def test_built_in_models_import_no_torch(get_case, tmp_path):
    get_case("release").frame[:3].to_csv(tmp_path / "rows.csv", index=False)
    paths = [get_case(name).path for name in ("release", "account", "two-sided")]
    process = subprocess.run(
        [sys.executable, "-c", SERVICE, tmp_path / "rows.csv", *paths], capture_output=True, text=True
    )
    assert process.stdout == "[]\n", process.stderr


@pytest.mark.parametrize("name", ["release", "table"])
def test_one_row_takes_few_calls_and_no_thread(get_case, monkeypatch, name):
    """Counting calls guards the latency without a clock. benchmarks/operations.py measures it."""
    case = get_case(name)
    model, row = dpxfin.load_model(case.path), case.frame[:1]
    model.predict_proba(row)
    monkeypatch.delattr("dpxfin.runtime.threads.ThreadPoolExecutor")
    with cProfile.Profile() as profile:
        model.predict_proba(row)
    assert sum(entry.callcount for entry in profile.getstats()) < 1500

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter
from sklearn.metrics import average_precision_score

import dpxfin
from dpxfin.api.evaluation import measure_model
from dpxfin.validation.evaluation.results import Evaluation


def measure_case(case, frame=None, **options):
    model = dpxfin.load(case.path, module=case.options.get("module"), config=options.get("config"))
    return measure_model(
        model, "", case.frame if frame is None else frame, history=case.options.get("history"), **options
    )[0]


@pytest.fixture(scope="module")
def evaluation(get_case, tmp_path_factory):
    case = get_case("release")
    frame = case.frame.assign(branch=np.resize(["<script>alert(1)</script>", "north"], len(case.frame)))
    return dpxfin.evaluate_model(case.path, frame, out=tmp_path_factory.mktemp("evaluation") / "out", segment="branch")


def test_auprc_equals_scikit_learn_by_row_and_day(case, small_batches):
    result, frame = measure_case(case), case.frame.assign(score=case.compute_scores())
    assert result.by_row.detection.auprc.value == pytest.approx(
        average_precision_score(frame[case.label], frame["score"])
    )
    days = frame.groupby(pd.to_datetime(frame[case.time]).dt.strftime("%Y-%m-%d"))
    assert list(result.by_period.groups) == list(days.groups)
    for day, rows in days:
        group = result.by_period.groups[day]
        assert (group.count, group.positives) == (len(rows), rows[case.label].sum())
        if group.detection is not None:
            assert group.detection.auprc.value == pytest.approx(
                average_precision_score(rows[case.label], rows["score"])
            )


@pytest.mark.parametrize(("name", "unit"), [("release", "account"), ("exports", "customer")])
def test_customer_has_highest_score_and_any_label_of_its_rows(get_case, small_batches, name, unit):
    case = get_case(name)
    frame = case.frame.assign(score=case.compute_scores())
    customers, result = frame.groupby(case.unit_columns)[[case.label, "score"]].max(), measure_case(case)
    assert (result.unit, result.by_customer.count) == (unit, len(customers))
    expected = average_precision_score(customers[case.label], customers["score"])
    assert result.by_customer.detection.auprc.value == pytest.approx(expected)


def test_two_sided_payment_counts_for_both_accounts(get_case):
    case = get_case("two-sided")
    sides = [
        case.frame.iloc[:, [*columns, -1]].set_axis(["bank", "id", "label"], axis=1) for columns in ([1, 2], [3, 4])
    ]
    labels, customers = pd.concat(sides).groupby(["bank", "id"])["label"].max(), measure_case(case).by_customer
    assert (customers.count, customers.positives) == (len(labels), labels.sum())


def test_config_declares_customer_and_renames_segment(get_case):
    case = get_case("table")
    assert measure_case(case).by_customer is None
    frame = case.frame.assign(client=np.arange(len(case.frame)) % 70).rename(columns={"country": "Land"})
    config = {"data": {"customer": "client", "rename": {"Land": "country"}}}
    for segment in ("Land", "country"):
        result = measure_case(case, frame, config=config, segment=segment)
        assert (result.unit, result.by_customer.count) == ("customer", 70)
        counts = {name: group.count for name, group in result.by_segment.groups.items()}
        assert list(counts.items()) == list(frame["Land"].value_counts().items())


def test_outputs_are_internal_and_keep_text_as_text(evaluation):
    files = {path.name: path.read_text(encoding="utf-8") for path in evaluation.path.iterdir()}
    assert set(files) == {"report.html", "results.json", "baseline.json"}
    assert all(evaluation.notice in text for text in files.values())
    assert "<script>" not in files["report.html"]
    assert "&lt;script&gt;" in files["report.html"]
    assert TypeAdapter(Evaluation).validate_json(files["results.json"]).by_segment == evaluation.by_segment


def test_table_without_positives_gives_report_and_drift_baseline(get_case, tmp_path):
    case = get_case("table")
    result = dpxfin.evaluate_model(case.path, case.frame.assign(fraud=0), out=tmp_path / "out")
    assert result.by_row.detection is None
    assert "no row is positive" in result.report.read_text(encoding="utf-8")
    monitoring = dpxfin.monitor(case.path, case.frame, baseline=result.path, out=tmp_path / "drift")
    assert (monitoring.passed, monitoring.recall) == (True, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment": "region"}, "has no column 'region'"),
        ({"segment": ["a", "b"]}, "segment must be one column name"),
        ({"config": {"data": {"customer": "client"}}}, "has no column 'client'"),
        ({"data": lambda frame: frame.drop(columns="fraud")}, "has no column 'fraud'"),
        ({"data": lambda frame: frame.assign(fraud="maybe")}, "row 1, column 'fraud'"),
        ({"history": lambda frame: frame}, "no history features"),
    ],
)
def test_invalid_input_leaves_no_output(get_case, tmp_path, options, message):
    case = get_case("table")
    options = {"data": case.frame} | {
        key: value(case.frame) if callable(value) else value for key, value in options.items()
    }
    with pytest.raises(ValueError, match=message):
        dpxfin.evaluate_model(case.path, out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["two-sided", "personalized", "module"])
def test_monitor_reproduces_evaluation_on_same_rows(get_case, tmp_path, name):
    case = get_case(name)
    evaluation = dpxfin.evaluate_model(case.path, case.frame, out=tmp_path / "baseline", **case.options)
    result = dpxfin.monitor(case.path, case.frame, baseline=evaluation.path, out=tmp_path / "drift", **case.options)
    assert result.rows == len(case.frame)
    assert result.recall.now == result.recall.before == evaluation.by_row.detection.at(0.01).recall
    assert max(shift.psi.value for shift in result.shifts) == 0


def test_monitor_command_finds_drift_from_release_alone(cli, get_case, evaluation, tmp_path):
    case = get_case("release")
    case.frame.assign(**{"Amount Paid": case.frame["Amount Paid"] * 100}).to_csv(tmp_path / "new.csv")
    arguments = ("monitor", case.path, tmp_path / "new.csv", "--out", tmp_path / "out")
    result = cli(*arguments)
    assert (result.exit_code, "--baseline" in result.output) == (2, True)
    result = cli(*arguments, "--baseline", evaluation.path)
    assert (result.exit_code, "Amount Paid (ln USD) has drifted" in result.stdout) == (1, True)


def test_monitor_rejects_foreign_or_damaged_baseline(get_case, evaluation, tmp_path):
    case, options = get_case("module"), {"out": tmp_path / "out"}
    with pytest.raises(ValueError, match="is not an evaluation of the model"):
        dpxfin.monitor(case.path, case.frame, baseline=evaluation.path, **options, **case.options)
    path = shutil.copytree(evaluation.path, tmp_path / "copy") / "baseline.json"
    content = json.loads(path.read_text())
    for damaged in ("{", json.dumps(content | {"profiles": content["profiles"][:-1]})):
        path.write_text(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            dpxfin.monitor(get_case("release").path, case.frame, baseline=path.parent, **options)


def test_evaluate_command_prints_json_and_keeps_existing_output(cli, get_case, tmp_path):
    case = get_case("account")
    case.frame.to_csv(tmp_path / "rows.csv", index=False)
    arguments = ("evaluate", case.path, tmp_path / "rows.csv", "--out", tmp_path / "out")
    assert "--no-history" in cli(*arguments).output
    assert json.loads(cli(*arguments, "--no-history", "--json").stdout)["by_row"]["count"] == len(case.frame)
    assert cli(*arguments, "--no-history").exit_code == 2

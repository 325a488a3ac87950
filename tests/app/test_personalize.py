"""`dpxfin personalize`, and its output in the commands that take a model."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import dpxfin
from dpxfin.datasets.simulator.exports import EXPORT_ROLES
from dpxfin.validation.statistics import auprc

pytest.importorskip("xgboost")

ROLES = {"label": "fraud", "time": "time", "account": "card", "counterparty": "terminal", "amount": "amount"}
START = pd.Timestamp("2024-01-01")


def select_days(frame, first, stop):
    return frame[(frame["time"] - START).dt.days.between(first, stop - 1)]


def train_release(frame, directory, data_settings, **settings):
    config = {"rounds": 3, "data": data_settings, **settings}
    return dpxfin.train(frame, out=directory / "run", epsilon=8, banks=2, config=config).release


@pytest.fixture(scope="module")
def cards():
    """Terminals are compromised for 30 days at a time, which only their earlier labels reveal."""
    rng, row_count = np.random.default_rng(0), 7000
    days, terminals = np.sort(rng.uniform(0, 100, row_count)), rng.integers(0, 80, row_count)
    elapsed_days = days - rng.uniform(-30, 200, 80)[terminals]
    return pd.DataFrame(
        {
            "time": START + pd.to_timedelta((days * 86_400).astype(int), unit="s"),
            "card": rng.integers(1000, 1400, row_count),
            "terminal": [f"T{terminal}" for terminal in terminals],
            "amount": rng.lognormal(3, 1, row_count).round(2),
            "fraud": ((elapsed_days > 0) & (elapsed_days < 30)).astype(int),
        }
    )


@pytest.fixture(scope="module")
def release(cards, tmp_path_factory):
    return train_release(select_days(cards, 0, 70), tmp_path_factory.mktemp("release"), ROLES)


@pytest.fixture(scope="module")
def personalized(cards, release, tmp_path_factory):
    return dpxfin.personalize_model(release, select_days(cards, 0, 70), out=tmp_path_factory.mktemp("bank") / "model")


def test_delayed_labels_improve_on_shared_model(cards, release, personalized):
    later = select_days(cards, 70, 77)
    unlabelled = later.drop(columns="fraud")
    shared, local = (auprc(dpxfin.score(path, unlabelled), later["fraud"]) for path in (release, personalized.path))
    assert local > shared + 0.2
    assert personalized.comparison.differences["personalized - shared"].auprc.low > 0


def test_scoring_never_reads_labels_of_scored_rows(cards, personalized):
    later = select_days(cards, 70, 100)
    expected = dpxfin.score(personalized.path, later.drop(columns="fraud"))
    assert_array_equal(dpxfin.score(personalized.path, later.assign(fraud="pending")), expected)
    assert_array_equal(dpxfin.score(personalized.path, later.assign(fraud=1)), expected)


def test_history_supplies_later_labels_and_overlap_counts_once(cards, personalized):
    later = select_days(cards, 93, 100)
    expected = dpxfin.score(personalized.path, later, history=select_days(cards, 70, 93))
    assert_array_equal(dpxfin.score(personalized.path, later, history=cards), expected)
    pending = cards.assign(fraud=cards["fraud"].mask(cards.index.isin(later.index)))
    assert_array_equal(dpxfin.score(personalized.path, later, history=pending), expected)
    unlabelled = dpxfin.score(personalized.path, later, history=cards.drop(columns="fraud"))
    assert auprc(expected, later["fraud"]) > auprc(unlabelled, later["fraud"]) + 0.1


def test_scores_stay_near_prevalence_when_labels_are_out_of_date(cards, personalized):
    scores = dpxfin.score(personalized.path, cards.assign(time=cards["time"] + pd.Timedelta(days=364)))
    assert 0.5 < scores.mean() / cards["fraud"].mean() < 2


def test_output_is_marked_internal_and_has_no_pickle(personalized):
    metadata = json.loads((personalized.path / "personalized.json").read_text(encoding="utf-8"))
    assert next(iter(metadata.values())).startswith("Internal")
    assert metadata["format"] == 1
    suffixes = {path.suffix for path in personalized.path.rglob("*") if path.is_file()}
    assert suffixes == {".json", ".safetensors", ".txt", ".html"}
    page = personalized.report.read_text(encoding="utf-8")
    assert page.index("Internal:") < page.index("<h1")
    assert "resamples by account" in page
    assert list(personalized.comparison.detections) == ["own", "shared", "personalized"]


def test_explanations_sum_to_scores_and_claim_no_guarantee(cards, personalized, tmp_path):
    later = select_days(cards, 70, 72)
    result = dpxfin.explain(personalized.path, later, out=tmp_path / "reasons.csv")
    reasons = pd.read_csv(result.path)
    assert_allclose(reasons["score"], dpxfin.score(personalized.path, later), atol=1e-4)
    assert result.inputs[result.importance.argmax()].startswith("Local: counterparty's")
    assert set(reasons["protects"]) == {"nobody"}
    assert "keeps its guarantee" not in result.protects


def test_monitor_compares_local_inputs_and_recall(cards, personalized, tmp_path):
    result = dpxfin.monitor(personalized.path, select_days(cards, 70, 77), out=tmp_path / "drift")
    assert [shift.name for shift in result.shifts[1:]] == [
        column.name for column in dpxfin.load(personalized.path).inputs
    ]
    assert "shared model only" in (tmp_path / "drift" / "report.html").read_text(encoding="utf-8")


def test_release_commands_reject_personalized_model(cli, cards, personalized, tmp_path):
    result = cli("verify", personalized.path)
    assert result.exit_code == 2
    assert "is a personalized model, not a release" in result.output
    for function in (dpxfin.explain_cohort, dpxfin.personalize_model):
        with pytest.raises(ValueError, match="is a personalized model, not a release"):
            function(personalized.path, cards, out=tmp_path / "output.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["personalized.json", "context.safetensors", "*-trees.json", "shared/model.*"])
def test_load_rejects_truncated_file(personalized, tmp_path, name):
    path = next(shutil.copytree(personalized.path, tmp_path / "copy").glob(name))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        dpxfin.load(tmp_path / "copy")


@pytest.mark.parametrize("update", [{"format": 2}, {"tree_inputs": [999]}, {"intercepts": {}}, {"roles": {}}])
def test_load_rejects_inconsistent_metadata(personalized, tmp_path, update):
    path = shutil.copytree(personalized.path, tmp_path / "copy") / "personalized.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | update), encoding="utf-8")
    with pytest.raises(ValueError, match="not a personalized model of format 1"):
        dpxfin.load(path.parent)


@pytest.mark.parametrize("row_count", [1, 2000])
def test_table_without_positives_gives_shared_model(cards, release, tmp_path, row_count):
    result = dpxfin.personalize_model(release, cards[:row_count].assign(fraud=0), out=tmp_path / "model")
    assert result.selected == "the shared model alone"
    assert result.comparison is None
    assert_array_equal(dpxfin.score(result.path, cards, history=cards), dpxfin.score(release, cards))


@pytest.mark.parametrize(
    ("dropped", "options", "message"),
    [
        ("fraud", {}, "has no column 'fraud'"),
        ("terminal", {}, "has no column 'terminal'"),
        ([], {"label_delay_days": 0}, "label_delay_days must be from"),
        ([], {"label_delay_days": float("nan")}, "label_delay_days must be from"),
    ],
)
def test_bad_input_writes_nothing(cards, release, tmp_path, dropped, options, message):
    with pytest.raises(ValueError, match=message):
        dpxfin.personalize_model(release, cards.drop(columns=dropped), out=tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


def test_existing_output_and_release_are_not_modified(cards, release, personalized):
    for out, message in ((personalized.path, "already exists"), (release / "model", "inside the release")):
        with pytest.raises(ValueError, match=message):
            dpxfin.personalize_model(release, cards, out=out)


def test_failed_write_leaves_no_output(cards, release, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("disk full")

    monkeypatch.setattr("dpxfin.api.personalization.write_report", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        dpxfin.personalize_model(release, cards[:20].assign(fraud=0), out=tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_missing_xgboost_names_extra(cards, release, personalized, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[trees\]'"):
        dpxfin.personalize_model(release, cards, out=tmp_path / "model")
    with pytest.raises(ValueError, match=r"pip install '\.\[trees\]'"):
        dpxfin.load(personalized.path)


def test_command_applies_format_settings_and_accepts_empty_counterparties(cli, cards, release, tmp_path):
    frame = cards[:1500].assign(terminal=cards["terminal"].mask(cards.index % 7 == 0)).rename(columns={"amount": "sum"})
    data, config, model = tmp_path / "rows.csv", tmp_path / "bank.toml", tmp_path / "model"
    frame.to_csv(data, index=False)
    config.write_text('[data]\nrename = { sum = "amount" }\n', encoding="utf-8")
    result = cli("personalize", release, data, "--out", model, "--config", config, "--label-delay-days", 1)
    assert result.exit_code == 0, result.output
    assert "AUPRC, own" in result.output
    assert dpxfin.load(model).label_delay_days == 1
    assert cli("score", model, data, "--config", config, "--out", tmp_path / "scores.csv").exit_code == 0
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 1500


def test_table_without_time_column_is_split_at_random(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["x", "y"])
    frame = frame.assign(label=frame["x"] * frame["y"] > 1).sort_values("label")
    release = train_release(frame, tmp_path, {"label": "label"}, model="logistic")
    result = dpxfin.personalize_model(release, frame, out=tmp_path / "model")
    assert result.local_inputs == ()
    assert result.comparison.detections["personalized"].auprc.value > 0.8
    assert "No time column is declared" in result.report.read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="history is unused"):
        dpxfin.personalize_model(release, frame, history=frame, out=tmp_path / "other")


@pytest.mark.parametrize(
    ("layout", "unit", "model"),
    [("amlworld", "account", "mlp"), ("amlworld", "customer", "mlp"), ("export", "customer", "trees")],
)
def test_history_models_score_and_explain_consistently(tmp_path, layout, unit, model):
    simulation = dpxfin.simulate(2000, seed=0, prevalence=0.1)
    frame, roles = (simulation.to_frame(), {}) if layout == "amlworld" else (simulation.to_exports(4), EXPORT_ROLES)
    release = train_release(frame, tmp_path, roles, unit=unit, model=model, partition="iid")
    result = dpxfin.personalize_model(release, frame, out=tmp_path / "model")
    assert result.row_count == len(frame)
    personalized = dpxfin.load(result.path)
    assert personalized.local_inputs
    assert not any(personalized.inputs[index].name.endswith("(weekday)") for index in personalized.tree_inputs)
    with pytest.raises(ValueError, match="--no-history"):
        dpxfin.score(result.path, frame[:40])
    scores = dpxfin.score(result.path, frame[:40], history=frame)
    assert_allclose(scores, dpxfin.score(result.path, frame, history=False)[:40], rtol=1e-9)
    explanation = dpxfin.explain(result.path, frame[:40], history=frame)
    assert_allclose(expit(explanation.base + explanation.attributions.sum(axis=1)), scores, atol=1e-4)

"""`dpxfin explain`, through its public interface."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import dpxfin
from dpxfin.accounting import Ledger, LedgerError, Reservation, compose_runs, gaussian_epsilon, parse_ledger
from dpxfin.api import explaining
from dpxfin.api.table_files import escape_formula
from dpxfin.datasets.readers.sources import create_batch_source
from dpxfin.spec import verifies
from dpxfin.validation import explanation_reports

FORMULA = '=HYPERLINK("x")<script>'
NAMES = [FORMULA, "score", "Betrag €, netto", "channel"]
SHORT_RUN = {"label": "flag", "banks": 1, "epsilon": 8, "config": {"rounds": 5}}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(3000, 3)), columns=NAMES[:3]).assign(channel=rng.choice(["web", "atm"], 3000))
    return rows.assign(flag=rows[FORMULA] + 0.4 * rows["score"] + rng.normal(0, 0.3, 3000) > 1)


@pytest.fixture(scope="module")
def runs(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("explained")
    frame.to_csv(directory / "rows.csv", index=False)
    for model in ("logistic", "mlp", "trees"):
        dpxfin.train(frame, out=directory / model, model=model, seed=0 if model == "logistic" else None, **SHORT_RUN)
    return directory


@pytest.fixture
def no_page(monkeypatch):
    for module in (explaining.reasons, explaining.cohort):
        monkeypatch.setattr(module, "render", lambda report: repr(report.findings))


@pytest.mark.parametrize("model", ["logistic", "mlp", "trees"])
def test_attributions_sum_to_margin_with_missing_unseen_and_reordered_inputs(runs, frame, model):
    rows = frame[:50].drop(columns="flag").assign(extra=1)
    rows.loc[0, FORMULA], rows.loc[1, "channel"], rows.loc[2, "channel"] = np.nan, "pigeon", None
    result = dpxfin.explain(runs / model, rows[rows.columns[::-1]])
    assert result.inputs == tuple(NAMES) and result.importance.argmax() == 0
    assert_allclose(result.base + result.attributions.sum(axis=1), logit(dpxfin.score(runs / model, rows)), atol=1e-8)
    assert ("no guarantee" in result.protects) == (model == "logistic")
    with pytest.raises(ValueError, match="no column 'channel'"):
        dpxfin.explain(runs / model, rows.drop(columns="channel"))


def test_csv_streams_in_input_order_and_escapes_formulas(runs, frame, tmp_path):
    table = pa.Table.from_pandas(frame[:100])
    source = create_batch_source("batches", table.column_names, lambda: table.to_batches(max_chunksize=7))
    result, in_memory = (
        dpxfin.explain(runs / "trees", source, out=tmp_path / "why.csv"),
        dpxfin.explain(runs / "trees", source),
    )
    written = pd.read_csv(result.path, keep_default_na=False)
    assert list(written.columns[8:]) == [f"'{FORMULA}", "score (input)", *NAMES[2:]]
    assert written["row"].tolist() == list(range(1, 101)) and set(written["protects"]) == {"training rows only"}
    assert_allclose(written.iloc[:, 8:], in_memory.attributions)
    assert_allclose(written["score"], dpxfin.score(runs / "trees", source))
    assert_allclose(written["base"] + written.iloc[:, 8:].sum(axis=1), written["margin"])
    labels = np.array([f"'{FORMULA}", *NAMES[1:]])[in_memory.attributions.argmax(axis=1)]
    assert written["reason_1"].tolist() == np.where(in_memory.attributions.max(axis=1) > 1e-6, labels, "").tolist()
    page = result.report.read_text()
    assert "<script>" not in page and "Internal" in page and f"Row {written['score'].idxmax() + 1}:" in page


@verifies("EXP-4")
def test_cohort_is_charged_its_epsilon_and_omits_row_count(runs, frame, tmp_path, cli):
    arguments = "explain", runs / "mlp", runs / "rows.csv", "--cohort", "--epsilon", 1.2, "--json"
    result = json.loads(cli(*arguments, "--out", tmp_path / "cohort.csv").stdout)
    (reserved,) = parse_ledger((tmp_path / "ledger/cohort.jsonl").read_text(), source="").reservations.values()
    assert reserved.epsilon == pytest.approx(1.2) and reserved.events[0].noise_multiplier * 2 == result["noise_std"]
    assert gaussian_epsilon(mu=2 / result["noise_std"], delta=1e-8) == pytest.approx(1.2)
    lines = list(csv.DictReader((tmp_path / "cohort.csv").read_text().splitlines()))
    assert lines[0]["input"] == f"'{FORMULA}" and lines[0]["protects"].startswith("each explained row, at ε = 1.2")
    page = (tmp_path / "cohort.html").read_text()
    assert "leaves out training" in result["ledger_scope"] and result["ledger_scope"] in page and "Privacy card" in page
    assert "rows" not in result and f"{len(frame):,} rows" not in page and str(runs) not in page


def test_cohorts_and_training_compose_on_one_ledger(runs, frame, tmp_path, no_page):
    ledger = tmp_path / "shared"

    def compose_stored_runs():
        states = [parse_ledger(path.read_text(), source="") for path in ledger.glob("*.jsonl")]
        return compose_runs([state.reservations for state in states])

    first, second = (
        dpxfin.explain_cohort(runs / "mlp", frame, out=tmp_path / name, epsilon=0.5, ledger=ledger) for name in "ab"
    )
    assert (first.importance != second.importance).all()
    assert second.ledger_total == pytest.approx((compose_stored_runs().epsilon, 2e-8))
    run = dpxfin.train(frame, out=tmp_path / "run", **SHORT_RUN, ledger=ledger)
    assert run.privacy.ledger.runs == 3 and dpxfin.verify(run.path).passed
    assert run.privacy.ledger.epsilon == pytest.approx(compose_stored_runs().epsilon)
    last = dpxfin.explain_cohort(run.path, frame, out=tmp_path / "c", ledger=ledger)
    assert last.ledger_total[0] == pytest.approx(compose_stored_runs().epsilon)
    assert 0.5 < second.ledger_total[0] <= 1 and 7.9 < run.privacy.ledger.epsilon <= 9
    assert run.privacy.ledger.epsilon < last.ledger_total[0] <= 10


def test_cohort_writes_nothing_if_charge_fails(runs, frame, tmp_path):
    with Ledger(tmp_path / "ledger/cohort.jsonl", "cohort"), pytest.raises(LedgerError, match="in use"):
        dpxfin.explain_cohort(runs / "trees", frame, out=tmp_path / "cohort.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["ledger"]


def test_cohort_summary_states_ledger_scope(runs, tmp_path, cli, no_page):
    output = cli("explain", runs / "trees", runs / "rows.csv", "--cohort", "--out", tmp_path / "cohort.csv").stdout
    assert "leaves out training" in output and "bears both budgets" in output


@pytest.mark.parametrize("out", ["file/cohort.csv", "c" * 248 + ".csv"])
def test_unwritable_output_costs_no_budget(runs, frame, tmp_path, out):
    (tmp_path / "file").touch()
    with pytest.raises((OSError, ValueError)):
        dpxfin.explain_cohort(runs / "trees", frame, out=tmp_path / out, ledger=tmp_path / "ledger")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_cohort_rejects_ledger_inside_release(runs, frame, tmp_path):
    other = shutil.copytree(runs / "mlp/release", tmp_path / "other")
    with pytest.raises(ValueError, match="inside the release"):
        dpxfin.explain_cohort(runs / "trees", frame, out=tmp_path / "cohort.csv", ledger=other / "ledger")
    assert dpxfin.verify(other).passed and [path.name for path in tmp_path.iterdir()] == ["other"]


@pytest.mark.parametrize(("name", "old", "new"), [("privacy.json", "false", "true"), ("privacy-card.txt", "No ", "A ")])
def test_explain_rejects_edited_privacy_files(runs, frame, tmp_path, name, old, new):
    path = shutil.copytree(runs / "logistic/release", tmp_path / "release") / name
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))
    with pytest.raises(ValueError, match=f"{name} does not match SHA256SUMS"):
        dpxfin.explain(path.parent, frame[:1])


def test_rounding_error_is_not_reported_as_reason():
    batch = explaining.reasons._build_record_batch(
        0, ["real", "residue", "against"], 0.0, np.zeros(1), np.array([[0.01, 1e-18, -1]]), True
    )
    assert [batch.column(index)[0].as_py() for index in (4, 5, 6)] == ["real", "", ""]


def test_report_formats_input_values_for_display(payments_file, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(explanation_reports, "_MAX_CHARTED_REASONS", 20)
    run = dpxfin.train(payments_file, out=tmp_path / "run", model="logistic", banks=1, seed=0, config={"rounds": 2})
    changes = {"Timestamp": "2022/09/07 10:00", "Amount Paid": "1234", "Payment Currency": "US Dollar"}
    row = pd.read_csv(payments_file, dtype=str)[:1].assign(**changes, **{"From Bank": "1", "To Bank": "2"})
    row.to_csv(tmp_path / "one.csv", index=False)
    assert "Explained 1 row into" in cli("explain", run.path, tmp_path / "one.csv", "--out", tmp_path / "a.csv").stdout
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    expected_texts = (
        "Amount Paid: 1,234 USD",
        "Same bank: no",
        "(weekday): Wednesday",
        "Explained 1 row.",
        "Privacy card",
    )
    assert [text for text in expected_texts if text not in page] == []
    assert explanation_reports._format_label("n" * 200, "Wednesday").endswith("…: Wednesday")


def test_cohort_rejects_ledger_of_another_unit(runs, frame, tmp_path):
    with Ledger(tmp_path / "ledger/bank.jsonl", "bank") as ledger:
        ledger.reserve(Reservation("earlier", "account", False, None, 0.0, ()))
    with pytest.raises(ValueError, match="a ledger for each unit"):
        dpxfin.explain_cohort(runs / "trees", frame, out=tmp_path / "cohort.csv")


def test_history_features_are_explained_but_rejected_for_cohorts(payments_file, tmp_path):
    run = dpxfin.train(payments_file, out=tmp_path / "run", unit="account", banks=1, seed=0, config={"rounds": 2})
    rows = pd.read_csv(payments_file, dtype=str)[:60]
    result = dpxfin.explain(run.path, rows, history=payments_file)
    margins = logit(dpxfin.score(run.path, rows, history=payments_file))
    assert_allclose(result.base + result.attributions.sum(axis=1), margins, atol=1e-8)
    assert len(result.inputs) > 10 and result.error > 0
    with pytest.raises(ValueError, match="without history features"):
        dpxfin.explain_cohort(run.path, rows, out=tmp_path / "cohort.csv")


def test_outputs_state_when_model_has_no_guarantee(runs, frame, tmp_path, no_page):
    assert "unless it also trained" in dpxfin.explain_cohort(runs / "logistic", frame, out=tmp_path / "a.csv").protects
    assert "nobody" in dpxfin.explain(runs / "logistic", frame[:3], out=tmp_path / "b.csv").path.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "new.csv", "--epsilon", "1"], "--epsilon needs --cohort"),
        (["--out", "new.csv", "--cohort", "--epsilon", "nan"], "epsilon"),
        (["--out", "new.csv", "--cohort", "--delta", "0"], "delta"),
        (["--out", "new.csv", "--cohort", "--clip-norm", "1e300"], "clip_norm"),
        (["--out", "new.csv", "--cohort", "--ledger", "RUN/release/ledger"], "inside the release"),
        (["--out", "new.csv", "--cohort", "--ledger", "taken.html"], "must be a directory"),
        (["--out", "ledger", "--cohort"], "apart from the outputs"),
        (["--out", "RUN/release/why.csv"], "inside the release"),
        (["--out", "new.html"], "ends in .csv"),
        (["--out", "taken.csv"], "taken.html already exists"),
    ],
)
def test_bad_input_is_named_and_costs_no_budget(runs, tmp_path, monkeypatch, cli, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.html").write_text("mine")
    result = cli(
        "explain",
        runs / "mlp",
        runs / "rows.csv",
        *(argument.replace("RUN", str(runs / "mlp")) for argument in arguments),
    )
    assert result.exit_code == 2 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["taken.html"]


def test_escape_formula_covers_every_cell_start():
    names = ["=1", " @a", "\tb", "x;=2+2", "x; -1", "a-b; c"]
    assert list(map(escape_formula, names)) == ["'=1", "' @a", "'\tb", "x;'=2+2", "x;' -1", "a-b; c"]

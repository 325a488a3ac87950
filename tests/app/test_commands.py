import json
import shutil
import signal

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dpxfin
from dpxfin.spec import load_formulas


def test_score_keeps_input_order_and_needs_no_label(cli, finished_run, payments, tmp_path):
    unlabelled = payments.drop(columns="Is Laundering")
    unlabelled.iloc[::-1, ::-1].to_csv(tmp_path / "new.csv", sep=";")
    assert cli("score", finished_run.release, tmp_path / "new.csv", "--out", tmp_path / "scores.csv").exit_code == 0
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores["row"].tolist() == list(range(1, len(payments) + 1))
    assert_allclose(scores["score"][::-1], dpxfin.score(finished_run.path, payments))
    assert scores["score"].nunique() > 1000


def test_score_never_overwrites_inputs_or_releases(cli, finished_run, payments, payments_file, tmp_path):
    out = tmp_path / "scores.csv"
    out.write_text("mine")
    payments.drop(columns="Amount Paid").to_csv(tmp_path / "bad.csv")
    for data, target, arguments, message in [
        (payments_file, out, [], "already exists"),
        (tmp_path / "bad.csv", out, ["--overwrite"], "no column 'Amount Paid'"),
        (payments_file, payments_file, ["--overwrite"], "is the input file"),
        (payments_file, finished_run.release / "scores.csv", [], "inside the release"),
    ]:
        result = cli("score", finished_run.path, data, "--out", target, *arguments)
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert out.read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("arguments", [["train"], ["validate", "--quick"], ["simulate", "--rows", "100"]], ids=str)
def test_commands_reject_output_inside_release(cli, finished_run, arguments):
    before = sorted(finished_run.release.rglob("*"))
    for out in (finished_run.release, finished_run.release / "ledger" / "new" / "out.csv"):
        result = cli(*arguments, "--out", out)
        assert (result.exit_code, "inside the release" in result.stderr) == (2, True)
    assert sorted(finished_run.release.rglob("*")) == before


def test_overwrite_never_replaces_ledger(finished_run, payments, tmp_path):
    ledger = shutil.copy(finished_run.release / "ledger" / "bank-1.jsonl", tmp_path / "bank-1.jsonl")
    with pytest.raises(ValueError, match="already exists"):
        dpxfin.score_to_file(finished_run.path, payments, out=ledger, overwrite=True)


def test_sigterm_leaves_no_temporary_file(cli, finished_run, payments_file, tmp_path, monkeypatch):
    monkeypatch.setattr("pyarrow.csv.write_csv", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("score", finished_run.path, payments_file, "--out", tmp_path / "scores.csv").exit_code == 143
    assert not list(tmp_path.iterdir())


def test_train_rejects_boolean_round_count(tmp_path):
    with pytest.raises(ValueError, match="rounds cannot be true or false"):
        dpxfin.train(out=tmp_path / "run", config={"rounds": True})


def test_score_rejects_damaged_model(finished_run, payments, tmp_path):
    release = shutil.copytree(finished_run.release, tmp_path / "copy")
    (release / "model.safetensors").write_bytes((release / "model.safetensors").read_bytes()[:-4])
    for message in "does not match", "is damaged":
        with pytest.raises(ValueError, match=message):
            dpxfin.score(release, payments)
        (release / "SHA256SUMS").unlink(missing_ok=True)


def test_monitor_passes_same_population_and_names_drifted_input(cli, finished_run, payments, tmp_path):
    same = dpxfin.monitor(finished_run.path, payments.drop(columns="Is Laundering"), out=tmp_path / "same")
    assert (same.passed, same.recall) == (True, None)
    payments.assign(**{"Amount Paid": payments["Amount Paid"] * 100}).to_csv(tmp_path / "new.csv")
    result = cli("monitor", finished_run.path, tmp_path / "new.csv", "--out", tmp_path / "new")
    assert result.exit_code == 1
    assert "Amount Paid (ln USD) has drifted" in result.stdout
    assert "Payment Format" not in result.stdout
    assert "Privacy card" in (tmp_path / "new/report.html").read_text()


def test_monitor_fails_on_recall_drop_alone(finished_run, payments, tmp_path):
    shuffled = payments.assign(**{"Is Laundering": payments["Is Laundering"].sample(frac=1, random_state=0).to_numpy()})
    result = dpxfin.monitor(finished_run.path, shuffled, out=tmp_path / "out", alert_budget=0.05)
    assert (result.passed, result.recall.status) == (False, "past")
    assert {shift.status for shift in result.shifts} == {"within"}


def test_budget_converts_between_epsilon_and_noise(cli):
    plan = ["--sample-rate", 0.01, "--steps", 1000, "--delta", 1e-5, "--json"]
    assert json.loads(cli("budget", "--noise-multiplier", 1, *plan).stdout)["epsilon"] == pytest.approx(1.829, 2e-3)
    assert json.loads(cli("budget", "--epsilon", 1.829, *plan).stdout)["noise_multiplier"] == pytest.approx(1, 2e-3)
    assert "poisson_gaussian" in cli("budget").stdout
    assert {
        cli("budget", *arguments).exit_code for arguments in (["--epsilon", 0], ["--steps", 5], ["--delta", "nan"])
    } == {2}


def test_trace_lists_all_formulas_and_shows_one(cli):
    assert [line.split()[0] for line in cli("trace").stdout.splitlines()] == list(load_formulas())
    output = cli("trace", "dpx-6").stdout
    assert all(part in output for part in ("Equation", "Assumptions", "reference/equations.py:", "tests/reference/"))
    assert cli("trace", "DPX-600").exit_code == 2


def test_simulate_does_not_overwrite_output(cli, tmp_path):
    arguments = ["simulate", "--rows", 500, "--out", tmp_path / "a.csv"]
    assert [cli(*arguments).exit_code for _ in range(2)] == [0, 2]
    assert len(pd.read_csv(tmp_path / "a.csv")) == 500

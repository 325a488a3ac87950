"""Runs as a release stored them, trained on simulated rows. Never regenerate them: add a directory for a format."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dpxfin

STORED = Path(__file__).parent / "stored"
RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.glob("*/*/release"))


@pytest.mark.parametrize("name", RUNS)
def test_stored_run_verifies_scores_and_serves_as_baseline(name, tmp_path):
    run, rows = STORED / name, (STORED / name).parent / "rows.csv"
    assert dpxfin.verify(run).guarantee
    assert_allclose(dpxfin.score(run, rows, history=False), pd.read_csv(run / "scores.csv")["score"], rtol=1e-6)
    assert dpxfin.monitor(run, rows, history=False, out=tmp_path / "check").rows == 40


def test_stored_ledger_accepts_another_run(tmp_path, payments):
    ledger = shutil.copytree(STORED / "format-1/mlp/release/ledger", tmp_path / "ledger")
    run = dpxfin.train(payments, out=tmp_path / "run", ledger=ledger, banks=2, config={"rounds": 1})
    assert (run.privacy.ledger.runs, dpxfin.verify(run.path).passed) == (2, True)


@pytest.mark.parametrize(("name", "expected"), [("mlp", True), ("trees", False)])
def test_verify_reports_floating_point_noise_of_format_1(cli, name, expected):
    result = cli("verify", STORED / "format-1" / name)
    assert (result.exit_code, "predates integer noise" in " ".join(result.stdout.split())) == (0, expected)
    assert dpxfin.verify(STORED / "format-1" / name).predates_integer_noise is expected


def test_format_1_total_verifies_as_plain_sum_and_is_recomposed_by_next_run(tmp_path, payments):
    stored = dpxfin.verify(STORED / "format-1-shared/release")
    assert stored.guarantee
    assert stored.claims.ledger.epsilon == pytest.approx(3 * stored.banks[0].claimed, rel=1e-12)
    ledger = shutil.copytree(STORED / "format-1-shared/ledger", tmp_path / "ledger")
    run = dpxfin.train(payments[:1000], out=tmp_path / "run", ledger=ledger, banks=1, config={"rounds": 1})
    assert (run.privacy.ledger.runs, dpxfin.verify(run.path).passed) == (4, True)
    assert run.privacy.ledger.epsilon < 4 * stored.banks[0].claimed
    for path in (STORED / "format-1-shared/ledger").iterdir():
        assert (ledger / path.name).read_bytes().startswith(path.read_bytes())


def test_run_begun_in_format_1_resumes_as_format_1(tmp_path):
    out = shutil.copytree(STORED / "format-1-unfinished", tmp_path / "run")
    config = {"banks": 1, "epsilon": 8, "rounds": 2, "hidden": [4]}
    run = dpxfin.train(STORED / "format-1/rows.csv", out=out, config=config, resume=True)
    result = dpxfin.verify(out)
    assert (result.guarantee, result.predates_integer_noise, run.privacy.ledger.runs) == (True, True, 1)
    assert "predates integer noise" in (run.release / "privacy-card.txt").read_text()

"""A cohort release counts in the default running total of the table that trained the model."""

import numpy as np
import pandas as pd
import pytest

import dpxfin
from dpxfin.accounting import read_running_total


def test_cohort_release_is_added_to_running_total_of_training(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    amounts = np.random.default_rng(0).normal(size=3000)
    frame = pd.DataFrame({"amount": amounts, "flag": amounts > 0.5})
    options = {"label": "flag", "model": "logistic", "banks": 1, "epsilon": 8, "config": {"rounds": 2}}
    run = dpxfin.train(frame, out=tmp_path / "run", **options)
    directory = run.running_total.path
    before = read_running_total(directory)

    cohort = dpxfin.explain_cohort(run.path, frame.drop(columns="flag"), out=tmp_path / "cohort.csv", epsilon=2)

    after = read_running_total(directory)
    assert (before.run_count, after.run_count) == (1, 2)
    assert before.epsilon < after.epsilon <= before.epsilon + cohort.epsilon + 1e-9
    assert after.delta == pytest.approx(before.delta + cohort.delta)

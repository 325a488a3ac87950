import json

import numpy as np
import pytest

from dpxfin.accounting import Ledger
from dpxfin.api import graph
from dpxfin.datasets.simulator import simulate
from dpxfin.validation.statistics import auprc

SMALL = {"backbone": "gin", "width": 8, "rounds": 2, "seed": 0}


@pytest.fixture(scope="module")
def frame():
    return simulate(1_500, seed=0, prevalence=0.15).to_frame()


@pytest.fixture(scope="module")
def stored_run(frame, tmp_path_factory):
    out = tmp_path_factory.mktemp("graph") / "run"
    return graph.train(frame, out=out, interface="observable+degree", count_epsilon=1.0, **SMALL)


def test_summary_states_no_guarantee_and_payload_protection(stored_run):
    summary = json.loads((stored_run.path / "summary.json").read_text())
    assert summary["guarantee"] is False
    assert summary["protection"]["epsilon"] == 1.0
    assert "one payment added" in summary["protection"]["neighbouring_relation"]
    assert {path.name for path in stored_run.path.iterdir()} == {"model.safetensors", "summary.json", "ledger"}


@pytest.mark.parametrize("interface", ["eobi", "local", "fedsage+"])
def test_stored_model_reproduces_test_scores_in_input_order(frame, interface, tmp_path):
    run = graph.train(frame, out=tmp_path / "run", interface=interface, **SMALL)
    result = graph.score(run.path, frame.drop(columns="Is Laundering"))
    in_test_period = (frame["Timestamp"] >= run.split_dates[1]).to_numpy()
    assert (result.guarantee, result.protection, len(result.scores)) == (False, None, len(frame))
    tolerance = 0.05 if interface == "fedsage+" else 1e-4  # its generated edges are random
    assert auprc(result.scores[in_test_period], frame["Is Laundering"][in_test_period]) == pytest.approx(
        run.test.auprc.value, abs=tolerance
    )


def test_score_accepts_single_row_from_unknown_bank(stored_run, frame):
    result = graph.load(stored_run.path).score(frame[:1].assign(**{"From Bank": "new"}))
    assert np.isfinite(result.scores).tolist() == [True]
    assert result.protection.payload == "counts"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"silos": 128}, "banks, too few for 128 silos"),
        ({"backbone": "gcn"}, "backbone should be 'gin'"),
        ({"round": 3}, "Did you mean rounds"),
        ({"state_noise": 1.0}, "state_noise requires interface 'eobi', got 'observable'"),
        ({"ledger": "unused"}, "this run has none"),
        ({"split_dates": ("2030-01-01", "2030-01-02")}, "choose other split_dates"),
    ],
)
def test_train_rejects_bad_input_and_writes_nothing(frame, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        graph.train(
            frame.assign(**{"From Bank": "1", "To Bank": np.arange(len(frame)) % 9}), out=tmp_path / "run", **options
        )
    assert not list(tmp_path.iterdir())


def test_bank_ledger_directory_is_rejected_and_unchanged(stored_run, frame, tmp_path):
    ledger = tmp_path / "ledger"
    Ledger(ledger / "bank-1.jsonl", "bank-1").close()
    with pytest.raises(ValueError, match="use a separate directory"):
        graph.score(stored_run.path, frame, ledger=ledger)
    with pytest.raises(ValueError, match="use a separate directory"):
        graph.train(frame, out=tmp_path / "run", ledger=ledger, interface="eobi", state_noise=1.0, **SMALL)
    assert [path.name for path in ledger.glob("*.jsonl")] == ["bank-1.jsonl"]


def test_existing_run_and_damaged_model_are_rejected(stored_run, frame, tmp_path):
    with pytest.raises(ValueError, match="already exists"):
        graph.train(frame, out=stored_run.path)
    content = (stored_run.path / "model.safetensors").read_bytes()
    for damaged in (content[:-9], content.replace(rb"\"format\":1", rb"\"format\":2")):
        (tmp_path / "model.safetensors").write_bytes(damaged)
        with pytest.raises(ValueError, match="not a dpxfin graph model of format 1"):
            graph.load(tmp_path)


def test_graph_options_match_settings_fields():
    assert graph.GraphOptions.__annotations__.keys() == graph.GraphSettings.model_fields.keys()

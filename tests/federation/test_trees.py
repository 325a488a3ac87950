"""Trees under the same bank, plan and ledger as the networks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import chi2

import dpxfin
from dpxfin.accounting import Gaussian, Ledger
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.schema import Column, Schema
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import Table, read_table
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import RequestRejectedError, TrainRequest
from dpxfin.federation.plan import make_plan
from dpxfin.federation.responses import ResponseLostError, ResponseStore
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import train_federation
from dpxfin.models.sgd.network import Network
from dpxfin.models.trees.forest import TREE_SIZE
from dpxfin.spec import verifies
from dpxfin.validation.statistics import auc

SETTINGS = TrainingSettings(model="trees", noise_multiplier=3, rounds=4, trees_per_round=16, seed=0)
ENCODING = Encoding(np.zeros(2, dtype=np.int64), np.float32([[0, 1], [1, 1], [1, 2], [0.5, 0.5], [1, 1]]))
REQUEST = TrainRequest(0, np.zeros(16 * TREE_SIZE), ENCODING, 1.0, (1.0, 1.0), 1.0, 0.1)
FLAGS = Schema(layout="table", label="y", columns=tuple(Column(name=n, kind="number", knots=(0, 1)) for n in "ab"))


def create_bank(settings=SETTINGS, rows=0):
    plan = make_plan(settings, (1,))
    return Bank(
        BankRows(np.zeros((rows, 1), np.float32), np.ones(rows, bool)), plan, ResponseStore(Ledger(None, "bank"), "run")
    )


def override_parameter(index, value):
    parameters = REQUEST.parameters.copy()
    parameters[index] = value
    return {"parameters": parameters}


@verifies("TRE-4")
def test_empty_bank_responds_with_fresh_noise_of_charged_scale():
    """The band holds a true deviation with probability 1 - 1e-6, and rejects one that is 10% off."""
    bank = create_bank()
    responses = np.concatenate([bank.respond(replace(REQUEST, round=index)) for index in range(4)])
    low, high = chi2.ppf([5e-7, 1 - 5e-7], len(responses))
    assert bank.plan.list_events()[0] == Gaussian(noise_multiplier=3, count=64)
    assert [low < np.sum((responses / std) ** 2) < high for std in (2.7, 3, 3.3)] == [False, True, False]
    assert len(set(responses)) == len(responses)
    with pytest.raises(ResponseLostError):
        bank.respond(REQUEST)


@verifies("TRE-4")
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize(
    "change",
    [
        {"round": 4},
        {"noise_factor": 0.999},
        {"noise_factor": np.nan},
        {"parameters": REQUEST.parameters[TREE_SIZE:]},
        {"parameters": np.append(REQUEST.parameters, 0)},
        {"encoding": Encoding(ENCODING.sources, ENCODING.shapes[:, ::-1])},
        {"encoding": Encoding(np.zeros(65, dtype=np.int64), np.zeros((5, 65), np.float32))},
        *(override_parameter(0, value) for value in (1, -1, 0.5)),
        override_parameter(2, 65),
        override_parameter([2, 67], 40),
        *(override_parameter(-1, value) for value in (np.nan, np.inf, 1e300)),
    ],
)
def test_bank_rejects_invalid_request_without_charge(change, rows):
    bank = create_bank(rows=rows)
    with pytest.raises(RequestRejectedError):
        bank.respond(replace(REQUEST, **change))
    assert bank.response_store.ledger.get_charged_digest("run", "round-1") is None


def test_bank_rejects_request_for_other_model_family():
    with pytest.raises(RequestRejectedError):
        create_bank().respond(replace(REQUEST, parameters=np.zeros(Network(2, ()).size)))
    with pytest.raises(RequestRejectedError):
        create_bank(TrainingSettings(noise_multiplier=3)).respond(REQUEST)


def test_settings_record_dp_fedavg_for_trees():
    assert (
        TrainingSettings(model="trees").method == TrainingSettings(model="trees", method="dpxfin").method == "dp-fedavg"
    )
    assert not TrainingSettings(model="trees", method="fedavg").guarantee
    for bad in ({"method": "median"}, {"noise_on": "update"}, {"rounds": 5000}):
        with pytest.raises(ValueError, match="trees"):
            TrainingSettings(model="trees", **bad)


@verifies("TRE-7")
def test_scores_match_prevalence_when_negatives_are_subsampled():
    rng = np.random.default_rng(0)
    values = (rng.random((900_000, 2)) < 0.2).astype(np.float32)
    labels = rng.random(len(values)) < expit(-8 + values @ [2.5, 1])
    settings = TrainingSettings(model="trees", rounds=20, trees_per_round=2, seed=0)
    outcome = train_federation({"bank": Table("rare", FLAGS, values, labels)}, settings)
    assert labels.mean() < 0.002 and outcome.hyperparameters.sample_rates[0] < 0.2
    assert outcome.detector.compute_scores(values[:50_000]).mean() == pytest.approx(labels.mean(), rel=0.2)
    assert outcome.detector.compute_scores(np.ones((1, 2), np.float32)) == pytest.approx(expit(-4.5), rel=0.3)


@verifies("TRE-5", "TRE-6")
def test_trees_learn_xor_interaction():
    values = (np.random.default_rng(0).random((8000, 2)) < 0.5).astype(np.float32)
    table = Table("either", FLAGS, values, values[:, 0] != values[:, 1])
    banks = {name: table.select(np.arange(start, 8000, 2)) for start, name in enumerate("ab")}
    detector = train_federation(banks, TrainingSettings(model="trees", rounds=10, seed=0)).detector
    assert auc(detector.compute_margins(values), table.labels) > 0.99


@pytest.mark.parametrize("rows", [2, 40])
def test_tiny_table_gives_finite_scores(rows):
    frame = pd.DataFrame({"x": np.arange(rows) * 1.5, "t": [f"id{i}" for i in range(rows)], "y": np.arange(rows) % 2})
    table = read_table(frame.assign(empty=np.nan), DataSettings(label="y"))
    for method in ("dp-fedavg", "fedavg"):
        settings = TrainingSettings(model="trees", method=method, rounds=3, seed=rows)
        assert np.isfinite(train_federation({"bank": table}, settings).detector.compute_margins(table.values)).all()


def test_tree_run_resumes_verifies_scores_and_monitors(tmp_path, payments_file):
    def interrupt(message):
        if message.startswith("Round 3"):
            raise KeyboardInterrupt

    options = {"out": tmp_path / "run", "model": "trees", "epsilon": 4, "banks": 2, "config": {"rounds": 6}}
    with pytest.raises(KeyboardInterrupt):
        dpxfin.train(payments_file, progress=interrupt, **options)
    run = dpxfin.train(payments_file, resume=True, **options)
    labels = read_table(payments_file).labels
    assert dpxfin.verify(run.path).guarantee and run.privacy.settings["method"] == "dp-fedavg"
    assert len(dpxfin.load(run.path).model.forest) == 1 + 6 * 8
    assert auc(dpxfin.score(run.path, payments_file), labels) > 0.75  # about 0.9, and it varies by 0.01
    assert "No bank was ranked" in run.report.read_text()
    dpxfin.monitor(run.path, payments_file, out=tmp_path / "monitor")
    assert (tmp_path / "monitor/report.html").exists()


def test_trees_reach_target_auc_on_adult(public_data):
    frame = pd.read_csv(public_data("uci/adult.data"), header=None).add_prefix("c")
    table = read_table(frame, DataSettings(label="c14", positive=">50K"))
    train, test = table.select(np.arange(26_000)), table.select(np.arange(26_000, len(table)))
    detector = train_federation({"bank": train}, TrainingSettings(model="trees", seed=0)).detector
    assert auc(detector.compute_margins(test.values), test.labels) >= 0.90

import numpy as np
import pandas as pd
import pytest

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key
from dpxfin.models.families import NetworkModel
from dpxfin.models.sgd.network import Network
from dpxfin.spec import verifies
from dpxfin.validation.statistics import auc


def train_and_score(table, **options):
    settings = TrainingSettings(**{"seed": 0, "rounds": 10} | options)
    consortium = create_consortium(table, settings, new_key(0))
    outcome = train_federation(consortium.banks, settings)
    return outcome, outcome.detector.compute_scores(consortium.test.values), consortium.test.labels


@pytest.fixture(scope="module")
def table(payments):
    return read_table(payments)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dpxfin", "banks": 1},
        {"method": "dpxfin", "banks": 2},
        {"method": "dpxfin", "participation": 0.6},
        {"method": "dp-fedavg", "model": "logistic", "partition": "dirichlet"},
        {"method": "median", "optimizer": "adam"},
        {"method": "trimmed-mean", "hidden": (8, 4)},
    ],
    ids=str,
)
def test_training_configuration_learns(table, options):
    _, scores, labels = train_and_score(table, epsilon=8, **options)
    assert auc(scores, labels) > 0.8


@verifies("DPX-A1")
def test_paper_tiers_follow_weights_and_absent_banks_get_none(table):
    first, second, *_ = train_and_score(table, method="dpxfin")[0].rounds
    assert first.noise_factors.tolist() == [1] * 5
    assert second.noise_factors[np.argsort(first.weights)].tolist() == [1, 1, 0.5, 0.2, 0.2]
    for record in train_and_score(table, participation=0.6)[0].rounds:
        assert np.isnan(record.noise_factors).sum() == 2
        assert not record.weights[np.isnan(record.noise_factors)].any()


def test_bank_without_positives_participates(table):
    banks = {"a": table, "b": table.select(np.flatnonzero(~table.labels))}
    outcome = train_federation(banks, TrainingSettings(seed=0, rounds=10, epsilon=8))
    assert auc(outcome.detector.compute_scores(table.values), table.labels) > 0.8


def test_non_finite_or_misshapen_response_is_dropped(table):
    class FaultyTransport:
        def __init__(self, banks):
            self.names, self.request_histograms, self._train = (
                banks.names,
                banks.request_histograms,
                banks.request_round,
            )

        def request_round(self, requests):
            responses = self._train(requests)
            return {**responses, "a": responses["a"] * np.nan, "b": responses["b"][1:]}

    outcome = train_federation(
        dict.fromkeys("abc", table), TrainingSettings(seed=0, rounds=2), intercept=FaultyTransport
    )
    assert outcome.rounds[-1].weights.tolist() == [0, 0, 1]


@verifies("TRN-12")
def test_mean_score_matches_real_prevalence():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100_000)
    frame = pd.DataFrame({"x": x, "y": rng.random(len(x)) < 1 / (1 + np.exp(5 - x))})
    outcome, scores, labels = train_and_score(read_table(frame, DataSettings(label="y")), model="logistic", epsilon=4)
    assert outcome.detector.margin_shift < -2
    assert scores.mean() == pytest.approx(labels.mean(), rel=0.25)


@pytest.mark.parametrize(
    ("name", "label", "min_auc"),
    [("amlworld/HI-Small_sample.csv", None, 0.93), ("uci/UCI_Credit_Card.csv", "default.payment.next.month", 0.745)],
)
def test_defaults_reach_minimum_auc_on_public_tables(public_data, name, label, min_auc):
    _, scores, labels = train_and_score(
        read_table(public_data(name), DataSettings(label=label)), rounds=50, partition="iid"
    )
    assert auc(scores, labels) > min_auc


@verifies("TRN-17")
@pytest.mark.parametrize("hidden", [(), (1,), (16,), (8, 4)])
@pytest.mark.parametrize("prevalence", [0.01, 0.4, 0.95])
def test_initial_network_scores_prevalence(hidden, prevalence):
    encoding = Encoding(np.arange(3), np.zeros((5, 3), np.float32))  # every feature is at its center
    parameters = Network(3, hidden).initialize_for_prevalence(np.random.default_rng(0), prevalence, align_units=True)
    (margin,) = NetworkModel.from_flat(encoding, parameters, hidden).compute_margins(np.zeros((1, 3), np.float32))
    assert 1 / (1 + np.exp(-margin)) == pytest.approx(prevalence)

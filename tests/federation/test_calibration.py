import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from dpxfin.accounting import Gaussian, Ledger
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.calibration import estimate_bias_correction, pool_sums
from dpxfin.federation.messages import CalibrationRequest, RequestRejectedError
from dpxfin.federation.plan import make_plan
from dpxfin.federation.responses import ResponseStore
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import train_federation
from dpxfin.models.families import NetworkModel
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.score_sums import SCORE_STEPS, compute_score_steps
from dpxfin.spec import verifies

ENCODING = Encoding(np.arange(3), np.tile(np.float32([[-2], [0.25], [9], [0.5], [4]]), 3))
REQUEST = CalibrationRequest(np.array([0.0, 0, 0, 50]), ENCODING)  # every score is 1


def create_bank(labels, accounts=None, version=2, **settings):
    unit = "transaction" if accounts is None else "account"
    plan = make_plan(TrainingSettings(**{"model": "logistic", "unit": unit} | settings), [1], version)
    rows = BankRows(np.zeros((len(labels), 3), np.float32), np.array(labels, bool), accounts)
    return Bank(rows, plan, ResponseStore(Ledger(None, "north"), "run"))


@verifies("TRN-16")
@pytest.mark.parametrize("hidden", [(), (5,), (4, 3)])
def test_scores_match_model_and_do_not_depend_on_other_rows(hidden):
    rng, network = np.random.default_rng(0), Network(3, hidden)
    parameters, values = rng.normal(size=network.size), rng.normal(size=(1000, 3)).astype(np.float32)
    steps = compute_score_steps(network, parameters, ENCODING, values)
    expected = expit(NetworkModel.from_flat(ENCODING, parameters, hidden).compute_margins(values))
    assert_allclose(steps / SCORE_STEPS, expected, atol=1e-5)
    for rows in rng.permutation(1000)[:333], [7]:
        assert_array_equal(compute_score_steps(network, parameters, ENCODING, values[rows]), steps[rows])
    overflowed = compute_score_steps(network, 1e300 * parameters, ENCODING, values)
    assert np.all((overflowed >= 0) & (overflowed <= SCORE_STEPS))


@verifies("TRN-16")
@pytest.mark.parametrize(
    ("labels", "accounts", "expected"),
    [([0, 1, 1], None, [2, 3]), ([0, 1, 1] + [1] * 99, np.uint64([1] * 3 + [2] * 99), [1.5, 2])],
)
def test_unit_adds_at_most_one_to_each_sum(labels, accounts, expected):
    assert create_bank(labels, accounts, noise_multiplier=0).respond(REQUEST).tolist() == expected


@verifies("TRN-16")
def test_response_has_noise_of_charged_event():
    banks = [create_bank([0, 1], noise_multiplier=5, seed=seed) for seed in range(200)]
    event = banks[0].get_event(REQUEST)
    assert isinstance(event, Gaussian)
    assert event in banks[0].plan.list_events()
    noise = np.array([bank.respond(REQUEST) for bank in banks]) - [1, 2]
    assert noise.std() == pytest.approx(event.noise_multiplier * math.sqrt(2), rel=0.14)  # four standard errors


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"version": 1}, {}, "no calibration"),
        ({"model": "trees"}, {}, "no calibration"),
        ({}, {"parameters": np.zeros(5)}, "4 finite numbers"),
        ({}, {"parameters": np.full(4, np.nan)}, "4 finite numbers"),
        ({}, {"encoding": replace(ENCODING, sources=np.arange(1, 4))}, "encoding source"),
    ],
)
def test_request_outside_plan_is_rejected(options, changes, message):
    with pytest.raises(RequestRejectedError, match=message):
        create_bank([0, 1], noise_multiplier=5, **options).respond(replace(REQUEST, **changes))


@verifies("TRN-16")
@pytest.mark.parametrize("false_sums", [[1e12, 0], [0, 1e12], [-1e12, -1e12]])
def test_false_bank_has_bounded_effect_on_totals(false_sums):
    sums = np.array([*[[1000.0, 500.0]] * 4, false_sums])
    totals, _ = pool_sums(sums, np.full(5, 100.0), noise_std=10)
    assert np.abs(totals / [5000, 2500] - 1).max() < 0.45


@verifies("TRN-16")
def test_correction_shrinks_with_noise():
    corrections = [estimate_bias_correction(np.array([200.0, 100.0]), noise_std, 1) for noise_std in (0, 30, 60)]
    assert corrections[0] == pytest.approx(math.log(2))
    assert corrections[0] > corrections[1] > corrections[2] == 0


@verifies("TRN-16")
def test_mean_score_matches_prevalence_when_accounts_have_several_positives():
    rng = np.random.default_rng(0)
    risks = rng.normal(size=40_000)
    labels = rng.random(len(risks)) < expit(risks - 3.5)
    frame = pd.DataFrame({"account": np.arange(len(risks)), "x": risks, "y": labels})
    table = read_table(
        pd.concat([frame] * 3), DataSettings(label="y", account="account"), unit="account", history=False
    ).sort_by_account()
    outcome = train_federation({"north": table}, TrainingSettings(unit="account", epsilon=4, rounds=10, seed=0))
    assert outcome.detector.margin_shift - outcome.hyperparameters.margin_shift > 0.4
    assert outcome.detector.compute_scores(table.values).mean() == pytest.approx(labels.mean(), rel=0.15)

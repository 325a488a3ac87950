import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import dpxfin
from dpxfin import reference
from dpxfin.datasets.accounts import AccountIndex
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import train_federation
from dpxfin.mechanisms import NoiseSource, new_key
from dpxfin.models.sgd.account_batches import ROWS_PER_ACCOUNT, plan_account_sampling
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.custom import CustomModel
from dpxfin.models.sgd.model import Execution
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import SgdSettings, train_locally
from dpxfin.spec import verifies

SHAPES = [(1, 0), (3, 0), (40, 0), (0, 1), (9, 2), (1, 3), (170_000, 5)]  # negatives and positives; the last is a hub


def generate_rows(shapes, dtype=np.float64):
    labels = np.concatenate([np.arange(sum(shape)) >= shape[0] for shape in shapes])
    accounts = np.repeat(np.arange(len(shapes), dtype=np.uint64), np.sum(shapes, axis=1))
    values = np.random.default_rng(0).normal(0, 3, (len(labels), 3)).astype(dtype)
    return TrainingRows(values, labels, accounts=AccountIndex.from_sorted_rows(accounts, labels))


def open_stream():
    return NoiseSource(new_key(0)).open_stream()


def compute_clipped_sum(model, rows, start, rates=(1.0, 1.0)):
    settings, execution = SgdSettings(1, rates, 1.0, 1.0, clip_norm=0.7), Execution(precision=rows.values.dtype.name)
    return start - train_locally(model, rows, start, settings, open_stream(), execution)


@verifies("UNI-3")
def test_rows_count_at_class_rate_and_no_account_exceeds_larger_rate():
    rows, rates, step_count = generate_rows(SHAPES[:-1]), (0.05, 0.5), 20_000
    batches = list(rows.sample_batches(rates, step_count, open_stream()))
    sampled_rows = np.concatenate([batch.rows for batch in batches])
    mean_weights = np.bincount(sampled_rows, np.concatenate([batch.row_weights for batch in batches])) / step_count
    assert_allclose(mean_weights, np.where(rows.labels, 0.5, 0.05), rtol=0.17)  # over five standard errors
    assert max(rate for _, rate in plan_account_sampling(rows.accounts, rates).strata) == 0.5
    accounts = np.searchsorted(rows.accounts.starts, sampled_rows, side="right").reshape(-1, ROWS_PER_ACCOUNT)
    assert not np.ptp(accounts, axis=1).any()


@verifies("UNI-4")
def test_sum_clips_each_account_like_explicit_gradients():
    rows, model, rates = generate_rows(SHAPES[:-1] * 41), Network(3, (5, 4)), (0.2, 1.0)
    start = np.random.default_rng(2).normal(0, 0.5, model.size)
    (batch,) = rows.sample_batches(rates, 1, open_stream())
    gradients = reference.compute_row_gradients(start, rows.values[batch.rows], rows.labels[batch.rows], hidden=(5, 4))
    summed = (gradients * batch.row_weights[:, None]).reshape(-1, ROWS_PER_ACCOUNT, model.size).sum(axis=1)
    assert_allclose(
        compute_clipped_sum(model, rows, start, rates), reference.clip_update(summed, clip_norm=0.7).sum(0), atol=1e-9
    )


def test_custom_module_is_clipped_by_account():
    rows, start = generate_rows(SHAPES), np.array([0.3, -0.2, 0.1, 0.5])
    assert_allclose(
        compute_clipped_sum(CustomModel(nn.Linear(3, 1), 3), rows, start),
        compute_clipped_sum(Network(3, ()), rows, start),
    )


@verifies("UNI-1", "UNI-4")
@pytest.mark.parametrize("cell", [3.0, 1e20, np.nan])
def test_hub_account_moves_sum_by_at_most_clip_norm(cell):
    model, rows = Network(3, (5,)), [generate_rows(shapes, np.float32) for shapes in (SHAPES, SHAPES[:-1])]
    rows[0].values[len(rows[1].labels) :, 0] = cell
    start = np.random.default_rng(2).normal(0, 0.5, model.size)
    distance = np.linalg.norm(compute_clipped_sum(model, rows[0], start) - compute_clipped_sum(model, rows[1], start))
    assert 0.69 * (cell == 3) <= distance <= 0.7 + 1e-5


@verifies("UNI-4")
def test_cancelling_rows_cannot_hide_their_norm():
    rows = generate_rows([(2, 2)], np.float32)
    rows.values[:] = np.array([[1e6, 0, 0]] * 2 + [[1e6, 50, 0]] * 2)
    assert np.linalg.norm(compute_clipped_sum(Network(3, ()), rows, np.zeros(4))) <= 0.7


@verifies("UNI-5")
def test_account_adds_one_count_and_one_histogram_row():
    with_hub, without = generate_rows(SHAPES).accounts, generate_rows(SHAPES[:-1]).accounts
    assert np.abs(with_hub.count_accounts_by_bin() - without.count_accounts_by_bin()).sum() == 1
    assert_array_equal(with_hub.select_representative_rows()[:-1], without.select_representative_rows())


@verifies("UNI-3", "TRN-12")
def test_scores_are_calibrated_although_positive_accounts_are_mostly_negative():
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(20_000), rng.geometric(0.1, 20_000))
    x = rng.normal(size=len(who))
    probabilities = 1 / (1 + np.exp(5.5 - x))
    frame = pd.DataFrame({"who": who, "x": x, "y": rng.random(len(who)) < probabilities})
    table = read_table(frame, DataSettings(label="y", account="who"), unit="account", history=False)
    settings = TrainingSettings(unit="account", model="logistic", epsilon=3, rounds=15, seed=0)
    scores = train_federation({"a": table.sort_by_account()}, settings).detector.compute_scores(table.values)
    for part in x < 1, x >= 1:
        assert scores[part].mean() == pytest.approx(probabilities[part].mean(), rel=0.3)


def test_account_run_verifies_scores_with_history_and_needs_separate_ledger(tmp_path, payments):
    options = {"ledger": tmp_path / "ledger", "config": {"rounds": 3}}
    run = dpxfin.train(payments, out=tmp_path / "run", unit="account", **options)
    assert (run.privacy.unit, dpxfin.verify(run.path).passed) == ("account", True)
    later = (payments["Timestamp"] >= "2022-09-06").to_numpy()
    scores = dpxfin.score(run.path, payments[later], history=payments[~later])
    assert_allclose(scores, dpxfin.score(run.path, payments, history=False)[later])
    with pytest.raises(ValueError, match="does not add to ε for one transaction"):
        dpxfin.train(payments, out=tmp_path / "rows", **options)

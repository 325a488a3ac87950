import math
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn.metrics import average_precision_score

import dpxfin
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.simulator.exports import EXPORT_ROLES
from dpxfin.datasets.table import read_table
from dpxfin.releases.card import card_matches_statement, compute_group_budget
from dpxfin.spec import verifies

SPLIT_DATE = "2022-09-08"


@pytest.fixture(scope="module")
def exports():
    return simulate(6000, seed=0, prevalence=0.2).to_exports(3)


@pytest.fixture(scope="module")
def export_run(tmp_path_factory, exports):
    config = {"rounds": 6, "data": EXPORT_ROLES | {"bank_names": ["bank-0", "bank-1", "bank-2"]}}
    return dpxfin.train(exports, out=tmp_path_factory.mktemp("runs") / "run", unit="customer", config=config)


@pytest.fixture(scope="module", params=["mlp", "logistic", "trees"])
def amlworld_run(request, tmp_path_factory, payments):
    options = {"model": request.param, "banks": 2, "seed": 0, "noise_multiplier": 0.3, "config": {"rounds": 12}}
    out = tmp_path_factory.mktemp("runs") / "run"
    return dpxfin.train(payments, out=out, unit="customer", split_date=SPLIT_DATE, **options)


@verifies("UNI-9")
def test_amlworld_score_is_that_of_the_higher_side(amlworld_run, payments):
    detector = dpxfin.load(amlworld_run.path)
    margins = detector.compute_margins(read_table(payments, schema=detector.schema).values)
    scores = dpxfin.score(amlworld_run.path, payments, history=False)
    assert_allclose(scores, expit(margins.reshape(len(payments), 2).max(axis=1)))
    assert (margins[::2] > margins[1::2]).any()
    assert (margins[::2] < margins[1::2]).any()


def test_reported_detection_is_that_of_payment_scores(amlworld_run, payments):
    is_later = (payments["Timestamp"] >= SPLIT_DATE).to_numpy()
    scores = dpxfin.score(amlworld_run.path, payments[is_later], history=payments[~is_later])
    detection = amlworld_run.detection
    assert detection.rows == is_later.sum()
    assert detection.auprc.value == pytest.approx(average_precision_score(payments["Is Laundering"][is_later], scores))
    assert detection.auc.value > 0.85


@verifies("UNI-9")
def test_attributions_add_up_to_payment_margin(amlworld_run, payments, tmp_path):
    rows = payments[:40]
    result = dpxfin.explain(amlworld_run.path, rows, history=payments)
    margins = logit(dpxfin.score(amlworld_run.path, rows, history=payments))
    assert_allclose(result.base + result.attributions.sum(axis=1), margins, atol=1e-4)
    written = dpxfin.explain(amlworld_run.path, rows, history=False, out=tmp_path / "reasons.csv")
    assert pd.read_csv(written.path)["row"].tolist() == list(range(1, 41))
    assert "--no-history" in written.report.read_text()


def test_monitor_finds_no_drift_in_held_out_payments(amlworld_run, payments, tmp_path):
    is_later = payments["Timestamp"] >= SPLIT_DATE
    options = {"history": payments[~is_later], "max_psi": 1e-6, "max_recall_drop": 1e-6}
    assert dpxfin.monitor(amlworld_run.path, payments[is_later], out=tmp_path / "report", **options).passed


def test_history_gives_scores_of_whole_table_even_if_it_overlaps(export_run, exports):
    is_later = (exports["booked_at"] >= SPLIT_DATE).to_numpy()
    rows, expected = exports[is_later].drop(columns="sar_filed"), dpxfin.score(export_run.path, exports, history=False)
    for history in exports[~is_later], exports:
        assert_array_equal(dpxfin.score(export_run.path, rows, history=history), expected[is_later])
    assert not np.allclose(dpxfin.score(export_run.path, rows, history=False), expected[is_later])


@pytest.mark.parametrize("command", ["score", "explain", "monitor"])
def test_commands_require_history_or_no_history(cli, export_run, exports, tmp_path, command):
    data, out = tmp_path / "rows.parquet", tmp_path / "output.csv"
    exports[:60].to_parquet(data)
    for options, message in [([], "--no-history"), (["--no-history", "--history", data], "not both")]:
        result = cli(command, export_run.path, data, "--out", out, *options)
        assert (result.exit_code, message in result.output, list(tmp_path.iterdir())) == (2, True, [data])
    assert cli(command, export_run.path, data, "--out", out, "--no-history").exit_code in (0, command == "monitor")
    assert out.exists()


def test_model_without_history_features_accepts_no_history(finished_run, payments):
    expected = dpxfin.score(finished_run.path, payments)
    assert_array_equal(dpxfin.score(finished_run.path, payments, history=False), expected)


def test_inspect_table_reports_absent_role_column(export_run, exports):
    assert dpxfin.inspect_table(exports, release=export_run.path).mismatches == ()
    (mismatch,) = dpxfin.inspect_table(exports.drop(columns="customer_id"), release=export_run.path).mismatches
    assert "no column 'customer_id'" in mismatch


@verifies("UNI-6")
def test_card_names_unit_columns_and_payment_guarantee(export_run, tmp_path):
    card = " ".join((export_run.release / "privacy-card.txt").read_text().split())
    assert "all rows with the same 'institution' and 'customer_id'" in card
    assert "traces in other customers' rows" in card
    epsilon = export_run.privacy.banks[0].epsilon
    payment_budget = f"ε = {math.ceil(4000 * epsilon) / 1000:g}, δ = {compute_group_budget(epsilon, 1e-8, 4)[1]:g}"
    assert payment_budget in card
    assert dpxfin.verify(shutil.copytree(export_run.release, tmp_path / "release")).passed
    assert card_matches_statement(card, export_run.privacy)
    for original, altered in [(payment_budget, "ε = 1, δ = 1e-08"), ("'customer_id'", "'account_id'")]:
        assert not card_matches_statement(card.replace(original, altered), export_run.privacy)


@verifies("UNI-6")
@pytest.mark.parametrize("epsilon", [0.01, 1.0, 3.0])
@pytest.mark.parametrize("group_size", [2, 4])
def test_group_budget_is_closed_form_rounded_up(epsilon, group_size):
    expected_delta = 1e-8 * math.expm1(group_size * epsilon) / math.expm1(epsilon)
    group_epsilon, group_delta = compute_group_budget(epsilon, 1e-8, group_size)
    assert group_epsilon == group_size * epsilon
    assert expected_delta <= group_delta <= 1.01 * expected_delta


@pytest.mark.parametrize("epsilon", [8.0, 1e4])
def test_vacuous_group_budget_is_no_guarantee(epsilon):
    assert compute_group_budget(epsilon, 1e-8, 4) == (None, 1.0)

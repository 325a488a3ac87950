import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dpxfin import accounting, reference
from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.spec import verifies
from dpxfin.validation.reporting import render, to_json
from dpxfin.validation.studies import r_prototype, r_snippets
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.r_prototype import experiment
from dpxfin.validation.studies.r_prototype.experiment import build_events, calibrate_noise_multiplier
from dpxfin.validation.studies.r_prototype.settings import DELTA, TrialSettings


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory):
    context = StudyContext(seeds=2, checkpoint_directory=tmp_path_factory.mktemp("scratch"))
    return context, r_prototype.run(context)


def test_embedded_outputs_equal_r_test_vectors():
    vectors = json.loads((Path(__file__).parents[2] / "vectors" / "r-prototype.json").read_text(encoding="utf-8"))
    second, third = vectors["snippet2"], vectors["snippet3"]
    assert r_snippets.R_VERSION in vectors["r_version"]
    assert [list(values) for values in r_snippets.R_OUTPUTS.values()] == [
        vectors["snippet1"]["noisy_grad"],
        second["global_grad"],
        second["raw_global"],
        *([third[name][index - 1] for index in (1, 100, 101, 1000)] for name in ("scores", "noisy_scores")),
        [third["auc_original"], third["auc_noisy"]],
    ]


def test_run_passes_and_labels_data_and_epsilon(completed_study, parse_page):
    _, result = completed_study
    text = parse_page(render(result.report)).text
    assert result.passed and "Simulated accounts" in text and "no guarantee" in text
    trials = json.loads(to_json(result.results))["trials"]
    assert all((summary["epsilon"] is None) == (summary["trial"]["budget"] is None) for summary in trials)
    assert all(summary["epsilon"] <= summary["trial"]["budget"] + 1e-9 for summary in trials if summary["epsilon"])


def test_resume_reuses_trials_and_rejects_snippet_error_of_1e_11(completed_study, monkeypatch, forbid_recomputation):
    context, first = completed_study
    perturbed = reference.snippet_1() + 1e-11
    monkeypatch.setattr(reference, "snippet_1", lambda: perturbed)
    forbid_recomputation()
    resumed = r_prototype.run(context)
    assert resumed.results.trials == first.results.trials
    assert not resumed.passed and resumed.report.verdict.tone == "fail" and "noisy_grad" in resumed.report.verdict.text


def test_step_id_keeps_stored_format():
    expected = "Trial(mechanism='gaussian', accountant='RDP', budget=3.0, rounds=30, rule='mean', fault='none')"
    assert TrialSettings().step_id == expected


@verifies("REP-1")
def test_simulate_accounts_matches_specified_means():
    """Each tolerance is over six standard errors."""
    features, labels = experiment.simulate_accounts(200_000, np.random.default_rng(0))
    expected_differences = [
        -0.6 / 0.8,
        0.6 / 0.8,
        (2 / 8 - 1 / 7) / 0.12,
        (2.5 / 10.5 - 1.5 / 9.5) / 0.12,
        (3 / 7 - 2 / 6) / 0.18,
    ]
    assert labels.mean() == pytest.approx(0.1, abs=0.005)
    assert_allclose(
        features[labels == 1].mean(axis=0) - features[labels == 0].mean(axis=0), expected_differences, atol=0.06
    )


@verifies("REP-2")
@pytest.mark.parametrize("mechanism", ["laplace", "gaussian"])
def test_calibrate_noise_multiplier_returns_smallest_accepted_value(mechanism):
    for name, bound in ("RDP", accounting.rdp_epsilon), ("zCDP", accounting.zcdp_epsilon):
        noise = calibrate_noise_multiplier(mechanism, name, 3.0, 30)
        epsilon, epsilon_with_less_noise = (
            bound(build_events(mechanism, factor * noise, 30), delta=DELTA) for factor in (1, 0.999)
        )
        assert epsilon <= 3.0 < epsilon_with_less_noise
    one_round = build_events(mechanism, calibrate_noise_multiplier(mechanism, "basic", 3.0, 30), 1)
    assert accounting.epsilon_of(one_round, delta=DELTA / 30).epsilon == pytest.approx(0.1, rel=1e-3)


@verifies("REP-3")
def test_aggregator_drops_second_bank_and_corrupts_first():
    gradients, sizes = np.array([[1.0], [2.0], [4.0]]), np.array([1.0, 2.0, 1.0])
    expected = {"none": [2.25, 2, 2], "dropped": [2.5] * 3, "faulty": [-0.5, 2, 2], "dropped and faulty": [-3] * 3}
    for fault, values in expected.items():
        rules = ("mean", "median", "trimmed mean")
        assert_allclose([experiment.create_aggregator(rule, fault)(gradients, sizes)[0] for rule in rules], values)


def test_faulty_bank_inverts_mean_but_not_median(completed_study):
    auc = {summary.trial: summary.auc.value for summary in completed_study[1].results.trials}
    assert auc[TrialSettings(fault="faulty")] < 0.5 < auc[TrialSettings(fault="faulty", rule="median")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": create_simulated_source(100)}, "Omit DATA"),
        ({"rows": 10**6}, r"\[30, 100,000\], got 1,000,000"),
        ({"seeds": 0}, "seeds"),
    ],
)
def test_run_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        r_prototype.run(StudyContext(**options))


def test_metric_intervals_stay_between_0_and_1(completed_study):
    metrics = [
        metric for summary in completed_study[1].results.trials for metric in (summary.auc, summary.ks, summary.recall)
    ]
    assert min(metric.low for metric in metrics) == 0 and max(metric.high for metric in metrics) <= 1

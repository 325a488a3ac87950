"""Each check passes on the shipped code and fails on its planted defect. Seeds are fixed, so nothing flakes."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import pytest

from dpxfin.mechanisms import NoiseStream, keyed_generator
from dpxfin.spec import verifies
from dpxfin.validation.checks import faults, suite
from dpxfin.validation.checks.defects import DEFECTS, Defect
from dpxfin.validation.checks.independent_runs import ALPHA, METRICS, RUNS, bound_inconclusive_probability
from dpxfin.validation.checks.recording import wrap_attribute
from dpxfin.validation.checks.reference_runs import MODELS, list_cases
from dpxfin.validation.checks.result import Check

PROBES = suite.probes("cpu", quick=True)
DEFECTS_BY_NAME = {defect.name: defect for defect in DEFECTS}


@cache
def run_probe_of_check(check):
    name = "audits.mechanisms" if check.endswith("_mechanism") else check
    probe = max((probe for probe in PROBES if name.startswith(probe.name)), key=lambda probe: len(probe.name))
    return probe, run_probe(probe)


@cache
def run_probe(probe):
    return probe.run(0)


@verifies("VAL-1", "VAL-2", "VAL-3", "VAL-4", "VAL-6", "VAL-7", "VAL-8", "VAL-9", "VAL-10", "VAL-11", "VAL-12")
@verifies("VAL-15", "VAL-16", "VAL-17", "VAL-18", "VAL-19", "VAL-20", "VAL-21")
@pytest.mark.parametrize("name", DEFECTS_BY_NAME)
def test_check_fails_only_with_its_defect(name):
    defect = DEFECTS_BY_NAME[name]
    probe, checks = run_probe_of_check(defect.check)
    assert [check for check in checks if check.verdict != "pass"] == []
    trial = suite.run_defect_trial(defect, [(probe, checks)], 0)
    assert (trial.honest, trial.planted, trial.caught) == ("pass", "fail", True), trial.finding


@verifies("VAL-12")
def test_trial_is_not_caught_by_crash_or_prior_failure():
    probe, checks = run_probe_of_check("server.reputation")
    harmless = Defect("none", "Nothing", "server.reputation", nullcontext)
    crash = replace(harmless, plant=lambda: wrap_attribute(NoiseStream, "sample_batches", lambda *_: 1 / 0))
    already_failing = [replace(checks[0], verdict="fail")]
    trials = [
        suite.run_defect_trial(harmless, [(probe, checks)], 0),
        suite.run_defect_trial(crash, [(probe, checks)], 0),
        suite.run_defect_trial(DEFECTS_BY_NAME["swapped-tiers"], [(probe, already_failing)], 0),
        suite.run_defect_trial(harmless, [], 0),
    ]
    assert [trial.planted for trial in trials] == ["pass", "missing", "fail", "missing"]
    assert not any(trial.caught for trial in trials)
    assert "ZeroDivisionError" in trials[1].finding
    assert probe.run(0) == checks  # every patch is gone


@verifies("VAL-13")
def test_false_alarm_rates_are_summed():
    checks = [Check(name, "", "pass", "", "", false_alarm_rate=1e-3) for name in ("samplers.a", "audits.b")]
    assert suite.sum_false_alarm_rates(checks) == pytest.approx(2e-3 + 1e-4)


@verifies("VAL-13")
def test_full_run_false_alarm_rate_is_at_most_one_percent():
    """Only the equivalence tests have another rate in a full run, and the replays and locksteps have none."""
    random_probes = [probe for probe in PROBES if not probe.name.startswith(("equivalence.", "lockstep.", "replay."))]
    rate = suite.sum_false_alarm_rates([check for probe in random_probes for check in run_probe(probe)])
    case_count = sum(len(list_cases(model)) for model in MODELS)
    level = ALPHA / (case_count * len(METRICS))
    rate += case_count * sum(bound_inconclusive_probability(metric, RUNS, level) for metric in METRICS.values())
    assert 0.004 < rate <= 0.01


@verifies("VAL-16")
@pytest.mark.parametrize("name", [probe.name for probe in PROBES if probe.name.startswith(("releases.", "replay."))])
def test_release_path_passes(name):
    (check,) = run_probe_of_check(name)[1]
    assert check.verdict == "pass", check.finding


@verifies("VAL-15")
@pytest.mark.parametrize(
    ("name", "mechanism_name", "factor"),
    [
        ("releases.cohort", "gaussian_mechanism", 0.95),
        ("releases.graph.states", "gaussian_mechanism", 0.95),
        ("releases.mlp.transaction.update", "gaussian_mechanism", 0.5),
        ("releases.trees.transaction", "noisy_counts", 0.8),
    ],
)
def test_invariant_detects_undeclared_noise_reduction(name, mechanism_name, factor):
    with faults.scale_noise(mechanism_name, factor):
        (check,) = next(probe for probe in PROBES if probe.name == name).run(0)
    assert check.verdict == "fail"
    assert "root mean square" in check.finding


@verifies("VAL-11")
def test_invariant_detects_shared_generator_inside_distinct_streams():
    def add_count_noise(original, stream, *args, **kwargs):
        stream._noise_rng = keyed_generator(bytes(32), *stream.labels[:2])
        return original(stream, *args, **kwargs)

    with wrap_attribute(NoiseStream, "add_count_noise", add_count_noise):
        (check,) = next(probe for probe in PROBES if probe.name == "releases.histograms").run(0)
    assert check.verdict == "fail"
    assert "cosine of 1.00" in check.finding


@verifies("VAL-8")
@pytest.mark.parametrize(
    ("defect_name", "check_name"),
    [
        ("rows-apart", "replay.customers.amlworld"),
        ("unclipped-leaves", "replay.customers.trees"),
        ("unclipped-leaves", "replay.accounts.trees"),
    ],
)
def test_replay_detects_defect_of_another_check(defect_name, check_name):
    defect = replace(DEFECTS_BY_NAME[defect_name], check=check_name)
    trial = suite.run_defect_trial(defect, [run_probe_of_check(check_name)], 0)
    assert trial.caught, trial.finding
    assert "moves by" in trial.finding


@verifies("VAL-9")
def test_invariant_detects_understated_laplace_sensitivity(monkeypatch):
    monkeypatch.setattr("dpxfin.graph.federation.payloads.COUNT_SENSITIVITY", 1)
    (check,) = next(probe for probe in PROBES if probe.name == "releases.graph.counts").run(0)
    assert check.verdict == "fail"
    assert "cost more than the charged" in check.finding

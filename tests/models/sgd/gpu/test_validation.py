"""`validate --device cuda` must test the device's own randomness, and still detect its planted defects."""

from dpxfin.validation.checks import suite
from dpxfin.validation.checks.defects import DEFECTS


def get_probe(name):
    return next(probe for probe in suite.probes("cuda", quick=True) if probe.name == name)


def test_defect_in_host_code_is_planted_and_caught_on_device(runtime):
    defect = next(defect for defect in DEFECTS if defect.name == "clipped-mean")
    probe = get_probe(defect.check)
    trial = suite.run_defect_trial(defect, [(probe, probe.run(0))], 0)
    assert trial.caught, trial.finding


def test_sampler_checks_fail_if_device_noise_is_too_small(install_emulator, monkeypatch):
    install_emulator(lambda source: source.replace("(point + (1LL", "(point / 20 * 19 + (1LL"))
    monkeypatch.setattr("dpxfin.models.sgd.gpu.self_test.require_working_device", lambda: None)
    for name in ("samplers.dpsgd", "samplers.device"):
        assert get_probe(name).run(0)[0].verdict == "fail"


def test_known_answer_check_runs_only_on_cuda(runtime):
    (check,) = get_probe("samplers.device").run(0)
    assert (check.verdict, check.figures) == ("pass", {"tests": 5, "failures": 0})
    assert "samplers.device" not in {probe.name for probe in suite.probes("cpu")}

import pytest

from dpxfin import mechanisms
from dpxfin.spec import load_formulas, verifies
from dpxfin.validation.checks.mechanism_audits import audit_mechanisms


def run_audits():
    return audit_mechanisms(mechanisms.keyed_generator(mechanisms.new_key(seed=0)), false_alarm_rate=0.001)


def scale_noise(monkeypatch, name, factor):
    original = getattr(mechanisms, name)
    monkeypatch.setattr(mechanisms, name, lambda values, **kwargs: values + factor * original(0 * values, **kwargs))


@verifies("AUD-7", "MEC-8", "MEC-9")
def test_lower_bounds_approach_claimed_epsilon():
    gaussian, laplace = checks = run_audits()
    assert gaussian.verdict == laplace.verdict == "pass"
    assert 3.7 <= gaussian.figures["epsilon_lower_bound"] <= gaussian.figures["epsilon_claimed"] == 4
    assert 0.9 <= laplace.figures["epsilon_lower_bound"] <= laplace.figures["epsilon_claimed"] == 1
    assert sum(check.false_alarm_rate for check in checks) == pytest.approx(0.001)
    assert {*gaussian.formulas, *laplace.formulas} <= load_formulas().keys()


@verifies("AUD-7")
def test_audit_detects_l2_clipping_with_laplace_noise(monkeypatch):
    monkeypatch.setattr(mechanisms, "clip_l1", mechanisms.clip_l2)
    gaussian, laplace = run_audits()
    assert (gaussian.verdict, laplace.verdict) == ("pass", "fail")
    assert laplace.figures["epsilon_lower_bound"] > 1.7


@verifies("AUD-7")
@pytest.mark.parametrize(
    ("gaussian", "laplace", "verdict"), [(0.95, 0.9, "fail"), (0.0, 0.0, "fail"), (3.0, 3.0, "inconclusive")]
)
def test_audits_fail_on_reduced_noise_and_are_inconclusive_on_excess_noise(gaussian, laplace, verdict, monkeypatch):
    scale_noise(monkeypatch, "gaussian_mechanism", gaussian)
    scale_noise(monkeypatch, "laplace_mechanism", laplace)
    assert [check.verdict for check in run_audits()] == [verdict, verdict]

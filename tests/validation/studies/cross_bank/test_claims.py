"""Every claim against constructed results of three seeds, in which the paper's effects are present or reversed."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dpxfin.validation.statistics import Estimate
from dpxfin.validation.studies.cross_bank.claims import _evaluate_claim, evaluate_claims
from dpxfin.validation.studies.cross_bank.controlled import ControlledResults, ExactPayloadGains, ProtectedPayloadGain
from dpxfin.validation.studies.cross_bank.experiment import CrossBankResults
from dpxfin.validation.studies.cross_bank.outcomes import ArmOutcome, CrossBankArm
from dpxfin.validation.studies.cross_bank.settings import Plan

SUPPORTED, REFUTED, INCONCLUSIVE = "held", "did not hold", "inconclusive"
PLAN = Plan(silos=(4, 32))
SCORES = {  # by method: the scores at 4 and 32 silos with the published effects, then with the reversed effects
    "local": ((0.3, 0.02), (0.5, 0.5)),
    "edge-dropping": ((0.3, 0.02), (0.7, 0.7)),
    "observable": ((0.6, 0.6), (0.5, 0.3)),
    "observable+degree": ((0.7, 0.7), (0.4, 0.2)),
    "eobi": ((0.65, 0.65), (0.6, 0.4)),
    "centralized": ((0.65, 0.65), (0.8, 0.8)),
    "fedgcn": ((0.5, 0.5), (0.5, 0.3)),
    "fedgat": ((0.6, 0.5), (0.5, 0.6)),
    "fedsage+": ((0.4, 0.1), (0.1, 0.4)),
}
RECALL_GAINS = {  # by typology: the one method that differs from Observable, and its published and reversed gain
    "FAN-IN": ("observable+degree", 0.1, -0.1),
    "GATHER-SCATTER": ("observable+degree", 0.1, -0.1),
    "CYCLE": ("eobi", 0.1, -0.1),
    "SCATTER-GATHER": ("eobi", 0.1, -0.1),
    "FAN-OUT": ("eobi", 0.0, 0.1),
}


def build_arm(settings, is_reversed, noise_std, rng):
    """F1 and recall follow `is_reversed`, and AUPRC has the opposite effects."""
    method = settings.interface
    f1, auprc = (SCORES[method][index][settings.silos == 32] for index in (is_reversed, not is_reversed))
    recall = {name: 0.5 + gains[is_reversed] * (method == helper) for name, (helper, *gains) in RECALL_GAINS.items()}
    outcomes = [
        ArmOutcome(auprc + noise, f1 + noise, recall={name: value + noise for name, value in recall.items()})
        for noise in rng.normal(0, noise_std, PLAN.seeds)
    ]
    model = method if method.startswith("fed") else settings.backbone
    return CrossBankArm(model, method, 1 if method == "centralized" else settings.silos, outcomes)


def build_results(is_reversed, noise_std=1e-3):
    rng = np.random.default_rng(0)
    gain, loss = (
        Estimate(value, value - 0.01, value + 0.01) for value in ((-0.1, 0.1) if is_reversed else (0.1, -0.1))
    )
    grid = [
        ExactPayloadGains("distributional", 0.1, 0.5, 0.5, loss, gain),
        ExactPayloadGains("cardinal", 0.1, 0.5, 0.5, gain, loss),
        ExactPayloadGains("selective", 0.1, 0.5, 0.5, loss, gain),
        ExactPayloadGains("selective", 0.3, 0.5, 0.5, gain, loss),  # no claim concerns this coverage
    ]
    curves = [
        ProtectedPayloadGain("selective", "states", 0.075, 468.4, gain),
        ProtectedPayloadGain("selective", "states", 0.125, 195.4, loss),
        ProtectedPayloadGain("selective", "states", 1.2, 8.0, loss),
        *(ProtectedPayloadGain("cardinal", "counts", None, epsilon, gain) for epsilon in (0.01, 0.1)),
    ]
    arms = [build_arm(settings, is_reversed, noise_std, rng) for settings in PLAN.list_arms()]
    data = SimpleNamespace(typologies=RECALL_GAINS)
    return CrossBankResults(PLAN, data, [], arms, None, [], [], ControlledResults(grid, curves), [], [])


def list_verdicts(claims):
    return [claim.verdict for claim in claims]


@pytest.mark.parametrize(
    ("is_reversed", "expected", "opposite"), [(False, SUPPORTED, REFUTED), (True, REFUTED, SUPPORTED)]
)
def test_every_verdict_follows_direction_of_effect(is_reversed, expected, opposite):
    claims = evaluate_claims(build_results(is_reversed))
    assert list_verdicts(claims.by_f1) == [expected] * 12
    assert list_verdicts(claims.by_auprc) == [opposite] * 12
    assert list_verdicts(claims.typologies) == [expected] * 5
    assert list_verdicts(claims.controlled) == [expected] * 8
    assert len({claim.name for group in vars(claims).values() for claim in group}) == 12 + 12 + 5 + 8


@pytest.mark.parametrize("noise_std", [0.0, 100.0], ids=["identical seeds", "noise above effect"])
def test_verdicts_are_inconclusive_without_informative_interval(noise_std):
    claims = evaluate_claims(build_results(False, noise_std))
    assert list_verdicts([claims.by_f1[0], *claims.by_f1[-3:]]) == [INCONCLUSIVE] * 4


def test_claim_is_omitted_when_its_arm_did_not_run():
    results = build_results(False)
    arms = [arm for arm in results.arms if (arm.method, arm.silos) != ("fedgat", 32)]
    assert list_verdicts(evaluate_claims(replace(results, arms=arms)).by_f1) == [SUPPORTED] * 11


@pytest.mark.parametrize(
    ("low", "high", "above", "expected"),
    [
        (0.1, 0.2, True, SUPPORTED),
        (0.1, 0.2, False, REFUTED),
        (-0.2, -0.1, False, SUPPORTED),
        (-0.1, 0.2, True, INCONCLUSIVE),
        (0.1, 0.1, True, INCONCLUSIVE),
    ],
)
def test_verdict_requires_whole_interval_on_one_side(low, high, above, expected):
    claim = _evaluate_claim("", "", "", Estimate((low + high) / 2, low, high), above=above)
    assert list_verdicts([claim]) == [expected]

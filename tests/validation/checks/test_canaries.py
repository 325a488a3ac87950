from dataclasses import replace

import numpy as np
import pytest

from dpxfin.spec import verifies
from dpxfin.validation.checks import canaries


@verifies("VAL-6", "VAL-7")
@pytest.mark.parametrize(("deviation", "verdict"), [(1.082, "pass"), (0.2, "fail"), (50.0, "inconclusive")])
def test_audit_verdict_follows_noise_scale(deviation, verdict):
    game = canaries.Game("g", "", "", (), 4.0, 1e-5, 20_000, lambda present, rng: rng.normal(present, deviation))
    game_without_slack, rng = replace(game, delta=1e-9), np.random.default_rng(0)
    assert canaries.repeated_trials_audit(game, rng, trials=50_000, false_alarm_rate=1e-4).verdict == verdict
    assert canaries.one_run_audit(game_without_slack, rng, false_alarm_rate=1e-4).verdict == verdict

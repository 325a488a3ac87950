from dataclasses import replace

import pytest

from dpxfin.accounting import dpsgd_epsilon, epsilon_of
from dpxfin.federation.plan import make_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.spec import verifies


@verifies("TRN-9")
@pytest.mark.parametrize("epsilon", [0.1, 1, 8])
def test_min_noise_multiplier_is_least_noise_within_budget(epsilon):
    plan = make_plan(TrainingSettings(epsilon=epsilon, local_steps=1), [1])
    assert (
        plan.compute_epsilon()
        <= epsilon
        < replace(plan, min_noise_multiplier=0.995 * plan.min_noise_multiplier).compute_epsilon()
    )


@verifies("TRN-9")
def test_paper_sigma_is_accounted_at_top_tier():
    options = {"rounds": 10, "local_steps": 100, "sample_rate": 0.01, "delta": 1e-5}
    plan = make_plan(TrainingSettings(method="dpxfin", noise_multiplier=5.0, **options), [1])
    assert dpsgd_epsilon(sample_rate=0.01, schedule=[(1.0, 1000)], delta=1e-5) < plan.compute_epsilon() < 1.01 * 1.85
    assert plan.compute_epsilon() == epsilon_of(plan.list_events(), delta=1e-5).epsilon

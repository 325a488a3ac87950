import numpy as np
import pytest

import dpxfin
from dpxfin.deployment.protocol import ErrorCode, encode_request
from dpxfin.federation.messages import CountRequest, HistogramRequest
from dpxfin.spec import verifies


@verifies("WRM-1")
@pytest.mark.parametrize("plan", [{}, {"model": "trees", "min_honest_banks": 2}], ids=str)
def test_warm_start_keeps_the_noise_and_omits_the_histograms(create_consortium, plan):
    consortium = create_consortium(plan=plan, runs=2)
    for name in consortium.names:
        consortium.set_policy(name, min_honest_banks=2)
    first = consortium.train_model("first")
    second = consortium.train_model("second", warm_start=first.release)
    (cold, *_), (warm, *_) = first.privacy.banks, second.privacy.banks
    assert warm.events == cold.events[:2] + cold.events[3:] and warm.epsilon < cold.epsilon
    assert second.privacy.lineage.epsilon == pytest.approx(second.privacy.ledger.epsilon)
    assert dpxfin.verify(second.path, keys=consortium.keys).guarantee


def test_run_cannot_change_its_plan_and_needs_the_agreed_model(create_consortium, finished_run):
    consortium = create_consortium(runs=2)
    envelope = consortium.create_envelope().model_copy(update={"warm_start": True})
    assert isinstance(consortium.deliver_request("north", encode_request(envelope, CountRequest())), bytes)
    edges = dict.fromkeys(range(consortium.get_service("north").plan.histogram_counts[0]), np.zeros(1))
    assert consortium.send_request("north", HistogramRequest(0, edges)) is ErrorCode.OUTSIDE_PLAN
    consortium.stop_bank("north")
    assert isinstance(consortium.send_request("north", HistogramRequest(0, edges)), ErrorCode)
    with pytest.raises(ValueError, match=r"has hidden = \(16,\), but this run has \(4,\)"):
        consortium.train_model(warm_start=finished_run.release)

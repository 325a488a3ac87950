"""Secure sums between real bank services, with and without shared noise."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpxfin
from dpxfin.deployment import secure_sums
from dpxfin.deployment.coordinator import RunFailedError
from dpxfin.deployment.protocol import ErrorCode, SumRequest, SumStage, decode_response
from dpxfin.federation.messages import CountRequest, HistogramRequest
from dpxfin.federation.responses import ResponseLostError
from dpxfin.spec import verifies

MASKED_PLAN = {"method": "dp-fedavg", "model": "logistic"}
SHARED_PLAN = {"min_honest_banks": 2, "rounds": 2, "local_steps": 3}


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr(secure_sums, "_RETRY_INTERVAL", 0)


@pytest.fixture
def create_shared(create_consortium):
    def create_with_options(plan=None, **options):
        consortium = create_consortium(plan=SHARED_PLAN | (plan or {}), **options)
        for name in consortium.names:
            consortium.set_policy(name, min_honest_banks=2)
        return consortium

    return create_with_options


def is_stage(request, step, stage):
    return isinstance(request, SumRequest) and (request.step, request.stage) == (step, stage)


@verifies("DDP-7", "DEP-7")
@pytest.mark.parametrize("plan", [{}, {"model": "trees"}, {"unit": "account", "optimizer": "adam"}])
def test_shared_noise_gives_the_simulated_model_and_sends_nothing_unmasked(create_shared, plan):
    consortium = create_shared(plan, seed=7)
    run = consortium.train_model()
    assert_array_equal(dpxfin.load(run.path).parameters, consortium.simulate_run(7).parameters)
    assert dpxfin.verify(run.path, keys=consortium.keys).passed
    assert consortium.sent == []
    charges = consortium.read_ledger("north").charges[run.privacy.run]
    assert {step for step, charge in charges.items() if charge.digest != "masked"} == {"size"}
    assert [path.name for path in consortium.get_directory("north").responses.glob("*/*")] == ["size"]


@verifies("DEP-7")
def test_secure_aggregation_tolerates_a_dropout_and_keeps_the_events(create_consortium):
    masked, plain = (create_consortium(seed=7, plan=MASKED_PLAN, secure_aggregation=flag) for flag in (True, False))
    masked.intercept = lambda name, request, deliver: (
        None if name == "west" and is_stage(request, "round-2", SumStage.MASK) else deliver()
    )
    plain.intercept = lambda name, request, deliver: None if (name, request.step) == ("west", "round-2") else deliver()
    actual, expected = masked.train_model(), plain.train_model()
    assert actual.incidents == expected.incidents != ()
    assert actual.privacy.banks == expected.privacy.banks
    assert_allclose(dpxfin.load(actual.path).parameters, dpxfin.load(expected.path).parameters, atol=1e-6)


def test_secure_aggregation_pins_the_first_keys_of_a_directory_without_any(create_consortium):
    consortium = create_consortium(plan=MASKED_PLAN, secure_aggregation=True)
    north = consortium.get_directory("north")
    shutil.rmtree(north.keys)
    assert consortium.train_model().incidents == ()
    assert json.loads((north.path / "pinned-keys.json").read_text()) == consortium.coordinator.read_signing_keys()


@verifies("DEP-7")
def test_bank_rejects_unmasked_requests(create_consortium, create_shared, round_request):
    masked, shared = create_consortium(plan=MASKED_PLAN, secure_aggregation=True), create_shared()
    assert masked.send_request("north", round_request) is ErrorCode.OUTSIDE_PLAN
    assert np.isfinite(decode_response(masked.send_request("north", CountRequest())).payload).all()
    for request in (round_request, CountRequest(), HistogramRequest(0, {0: np.zeros(1)})):
        assert shared.send_request("north", request) is ErrorCode.OUTSIDE_PLAN
    assert not shared.read_ledger("north").reservations


def test_bank_needs_a_policy_that_allows_the_assumption_and_its_own_copy_of_the_keys(create_consortium):
    consortium = create_consortium(plan=SHARED_PLAN)
    with pytest.raises(ValueError, match=r"assumes 2 honest banks, but policy.toml allows 1.*ε = 1\.[4-9]"):
        consortium.get_service("north")
    consortium.set_policy("north", min_honest_banks=2)
    (consortium.get_directory("north").keys / "west.json").unlink()
    with pytest.raises(ValueError, match="lacks the public keys of west"):
        consortium.get_service("north")


@verifies("DDP-4")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_honest_banks": 6}, "at most the number of banks, 5"),
        ({"min_honest_banks": 4, "quorum": 3}, "quorum must be at least 4"),
        ({"min_honest_banks": 2, "quorum": 3}, "quorum must be at least 4"),
        ({"min_honest_banks": 3, "method": "median"}, "needs each bank's own update"),
    ],
)
def test_init_rejects_an_unsafe_combination(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        dpxfin.deploy.init(tmp_path / "consortium", list("abcde"), **options)


def test_default_quorum_with_shared_noise_is_every_bank(tmp_path):
    assert dpxfin.deploy.init(tmp_path / "consortium", list("abcde"), min_honest_banks=3).agreement.quorum == 5


@verifies("DDP-7", "DEP-7")
def test_replayed_sum_is_rejected_also_after_a_restart(create_shared, round_request):
    consortium = create_shared()
    requests = dict.fromkeys(consortium.names, round_request)
    assert all(len(shares) == 3 for shares in consortium.run_stages(requests).values())
    assert set(consortium.run_stages(requests, SumStage.ADVERTISE).values()) == {ErrorCode.RESPONSE_LOST}
    later_requests = dict.fromkeys(consortium.names, replace(round_request, local_step=1))
    consortium.stop_bank("north")
    results = consortium.run_stages(later_requests, SumStage.ADVERTISE)
    assert results["north"] is ErrorCode.RESPONSE_LOST and "south" in results["south"]


@verifies("DEP-7")
def test_unconfirmed_attempt_is_repeated_with_the_same_charge_and_fresh_masks(create_shared):
    consortium = create_shared()
    requests = dict.fromkeys(consortium.names, CountRequest())
    first = consortium.run_stages(requests, SumStage.MASK)["north"]["input"]
    head = consortium.read_ledger("north").head
    assert consortium.run_stages(requests, SumStage.MASK)["north"]["input"] != first
    assert consortium.read_ledger("north").head == head
    consortium.run_stages(requests, SumStage.CONFIRM)
    assert consortium.run_stages(requests, SumStage.ADVERTISE)["north"] is ErrorCode.RESPONSE_LOST


@verifies("DDP-7")
def test_banks_that_received_different_requests_do_not_sum(create_shared, round_request):
    consortium = create_shared(quorum=2)
    requests = dict.fromkeys(consortium.names, round_request) | {"north": replace(round_request, noise_factor=2.0)}
    assert set(consortium.run_stages(requests, SumStage.SHARE).values()) == {ErrorCode.BAD_SUM}
    assert not consortium.read_ledger("north").reservations


@verifies("DDP-7")
@pytest.mark.parametrize("stage", list(SumStage))
def test_run_continues_without_a_bank_that_restarts_at_any_stage(create_shared, stage):
    consortium, restarts = create_shared(quorum=2), []

    def restart_once(name, request, deliver):
        if name == "west" and is_stage(request, "round-1", stage) and not restarts:
            restarts.append(consortium.stop_bank(name))
            return None
        return deliver()

    consortium.intercept = restart_once
    run = consortium.train_model()
    assert run.guarantee and dpxfin.verify(run.path, keys=consortium.keys).passed
    assert {(incident.step, incident.bank) for incident in run.incidents} == {("round-1", "west")}


@verifies("DDP-7")
def test_too_few_banks_fail_closed_and_the_run_resumes_without_the_lost_sums(create_shared):
    consortium = create_shared()

    def stop_west(name, request, deliver):
        if name == "west" and is_stage(request, "round-1", SumStage.REVEAL):
            consortium.intercept = lambda name, request, deliver: None if name == "west" else deliver()
            return consortium.stop_bank(name)
        return deliver()

    consortium.intercept = stop_west
    with pytest.raises(RunFailedError, match=r"round-1 reveals nothing, because .* quorum is 3: .*west timed out"):
        consortium.train_model()
    consortium.intercept = lambda name, request, deliver: deliver()
    run = consortium.train_model(resume=True)
    assert dpxfin.verify(run.path, keys=consortium.keys).passed
    rounds = json.loads((run.path / "internal" / "coordination.json").read_text())["rounds"]
    assert [record["degenerate"] for record in rounds] == [True, False]


def test_lost_counts_end_the_run_with_the_cause(create_shared):
    consortium = create_shared()
    consortium.intercept = lambda name, request, deliver: (
        None if is_stage(request, "counts", SumStage.REVEAL) else deliver()
    )
    with pytest.raises((ResponseLostError, RunFailedError)):
        consortium.train_model()
    consortium.intercept = lambda name, request, deliver: deliver()
    with pytest.raises(ResponseLostError, match="a share is never used twice"):
        consortium.train_model(resume=True)

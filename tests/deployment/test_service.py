import errno
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpxfin.accounting import BudgetExceeded, Ledger, LedgerError, Pure, Reservation, recover_ledger
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.deployment.policy import BankPolicy, PolicyLedger
from dpxfin.deployment.protocol import (
    CloseRequest,
    Envelope,
    ErrorCode,
    OfferRequest,
    ProtocolError,
    decode_request,
    decode_response,
    encode_request,
)
from dpxfin.federation.messages import CountRequest, HistogramRequest
from dpxfin.spec import verifies

RUN_ID, OTHER_RUN_ID = "0123456789abcdef", "fedcba9876543210"


class SimulatedKill(BaseException):
    """No handler sees it, as with SIGKILL."""


def list_charged_steps(consortium, name="north"):
    return list(consortium.read_ledger(name).charges.get(RUN_ID, {}))


@verifies("DEP-2")
def test_request_outside_plan_is_rejected_without_charge(create_consortium, round_request):
    consortium = create_consortium()
    wide = Encoding(np.zeros(5000, dtype=np.int64), np.ones((5, 5000), dtype=np.float32))
    changes = [
        *({"noise_factor": factor} for factor in (0.0, math.nan, -1.0, 0.19, math.inf)),
        *({"round": index} for index in (3, -1)),
        {"sample_rates": (0.1, 0.21)},
        {"sample_rates": (math.nan, 0.1)},
        {"expected_batch_size": 0.0},
        {"learning_rate": math.nan},
        {"parameters": np.full(13, math.nan)},
        {"parameters": np.zeros(14)},
        {"encoding": wide, "parameters": np.zeros(4 * 5001 + 5)},
    ]
    for change in changes:
        assert consortium.send_request("north", replace(round_request, **change)) is ErrorCode.OUTSIDE_PLAN, change
    assert consortium.send_request("north", HistogramRequest(1, {0: np.zeros(1)})) is ErrorCode.OUTSIDE_PLAN
    assert list_charged_steps(consortium) == ["counts"]  # the bank charges them to compute its deadlines
    assert isinstance(consortium.send_request("north", replace(round_request, noise_factor=0.2)), bytes)


@verifies("DEP-2")
def test_bank_rejects_seed_noiseless_method_and_other_config(create_consortium):
    consortium = create_consortium()
    cases = [
        ({"seed": 0}, ErrorCode.SEED),
        ({"method": "fedavg"}, ErrorCode.NO_NOISE),
        ({"noise_multiplier": 0.0}, ErrorCode.NO_NOISE),
        ({"epsilon": 50.0}, ErrorCode.CONFIG_MISMATCH),
        ({"rounds": 4}, ErrorCode.CONFIG_MISMATCH),
    ]
    for settings, code in cases:
        assert consortium.send_request("north", CountRequest(), **settings) is code
    other_columns = Envelope(
        run=RUN_ID, agreement="0" * 64, settings=consortium.config.settings.model_dump(mode="json")
    )
    assert (
        consortium.deliver_request("north", encode_request(other_columns, CountRequest())) is ErrorCode.CONFIG_MISMATCH
    )
    assert not consortium.read_ledger("north").reservations


def test_run_id_cannot_contain_path(create_consortium):
    consortium = create_consortium()
    encoded_request = encode_request(Envelope(run=RUN_ID), CountRequest()).replace(RUN_ID.encode(), b"../../0123456789")
    assert consortium.deliver_request("north", encoded_request) is ErrorCode.MALFORMED


@given(st.integers(0, 400), st.binary(min_size=1, max_size=8))
def test_corrupt_request_decodes_or_is_malformed(position, garbage):
    encoded_request = encode_request(Envelope(run=RUN_ID), HistogramRequest(0, {3: np.arange(3.0), 1: np.zeros(0)}))
    for damaged in (
        encoded_request[:position],
        encoded_request[:position] + garbage + encoded_request[position + len(garbage) :],
    ):
        try:
            assert isinstance(decode_request(damaged)[0], Envelope)
        except ProtocolError as error:
            assert error.code is ErrorCode.MALFORMED


@verifies("DEP-6")
def test_repeated_request_gets_stored_response_after_restart(create_consortium, round_request):
    consortium = create_consortium()
    first = consortium.send_request("north", round_request)
    consortium.stop_bank("north")
    assert consortium.send_request("north", round_request) == first
    assert consortium.send_request("north", replace(round_request, noise_factor=0.2, learning_rate=1.0)) == first
    assert list_charged_steps(consortium) == ["counts", "round-1"]
    assert consortium.send_request("north", replace(round_request, round=1)) != first


@verifies("DEP-2")
@pytest.mark.parametrize("written", [False, True])
def test_crash_at_ledger_write_releases_at_most_one_response(create_consortium, round_request, monkeypatch, written):
    consortium, charge = create_consortium(), Ledger.charge

    consortium.send_request("north", CountRequest())

    def charge_and_crash(*arguments):
        if written:
            charge(*arguments)
        raise SimulatedKill

    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):
        patched.setattr(Ledger, "charge", charge_and_crash)
        consortium.send_request("north", round_request)
    consortium.stop_bank("north")
    computed = (consortium.get_directory("north").responses / RUN_ID / "round-1").read_bytes()
    assert list_charged_steps(consortium) == ["counts"] + ["round-1"] * written

    payload = decode_response(consortium.send_request("north", round_request)).payload
    assert (payload.tobytes() == computed) == written  # what was never charged is never served
    assert list_charged_steps(consortium) == ["counts", "round-1"]


def test_lost_response_is_not_recomputed(create_consortium, round_request):
    consortium = create_consortium()
    consortium.send_request("north", round_request)
    consortium.send_request("north", CountRequest())
    for path in (consortium.get_directory("north").responses / RUN_ID).iterdir():
        path.unlink()
    assert consortium.send_request("north", round_request) is ErrorCode.RESPONSE_LOST
    assert consortium.send_request("north", CountRequest()) is ErrorCode.RESPONSE_LOST


@verifies("DEP-2")
@pytest.mark.parametrize("step", ["counts", "round-1"])
@pytest.mark.parametrize("successful_sync_count", [0, 1, 2])
def test_full_disk_releases_nothing_and_bank_recovers(
    create_consortium, round_request, monkeypatch, step, successful_sync_count
):
    """A response syncs its file, the ledger and the checkpoint. A run's first one syncs the reservation first."""
    consortium, fsync, calls = create_consortium(), os.fsync, []
    consortium.get_service("north")
    if step == "round-1":
        consortium.send_request("north", CountRequest())

    def sync_until_disk_is_full(descriptor):
        calls.append(descriptor)
        if len(calls) > successful_sync_count:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", sync_until_disk_is_full)
        assert consortium.send_request("north", round_request) is ErrorCode.STORAGE
    assert step not in list_charged_steps(consortium)
    assert isinstance(consortium.send_request("north", round_request), bytes)
    assert list_charged_steps(consortium) == ["counts", "round-1"]


def test_second_process_cannot_open_ledger(create_consortium):
    consortium = create_consortium()
    script = "import sys; from dpxfin.accounting import Ledger; ledger = Ledger(sys.argv[1], 'north'); print(); input()"
    command = [sys.executable, "-u", "-c", script, consortium.get_directory("north").ledger]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(LedgerError, match="in use"):
            consortium.get_service("north")
        holder.kill()
    assert isinstance(consortium.send_request("north", CountRequest()), bytes)  # a killed holder leaves no stale lock


@verifies("DEP-1")
def test_new_runs_stop_at_lifetime_budget(create_consortium):
    consortium = create_consortium(runs=2)
    for number in range(4):
        consortium.stop_bank("north")
        offer, counts = (
            consortium.send_request("north", request, run=f"{number:016x}")
            for request in (OfferRequest(), CountRequest())
        )
        assert [code is ErrorCode.LIFETIME_BUDGET for code in (offer, counts)] == [number >= 2] * 2
    assert 1 < consortium.read_ledger("north").compute_total()[0] <= 2


def test_offer_reserves_nothing(create_consortium):
    consortium = create_consortium()
    assert all(
        isinstance(consortium.send_request("north", OfferRequest(), run=run), bytes) for run in (RUN_ID, OTHER_RUN_ID)
    )
    assert not consortium.read_ledger("north").reservations


@verifies("DEP-1")
@pytest.mark.parametrize(("policy", "message"), [({"floor": 100.0}, "floor = 100"), ({"unit": "account"}, "account")])
def test_bank_rejects_plan_that_violates_policy(create_consortium, policy, message):
    consortium = create_consortium()
    consortium.set_policy("north", **policy)
    with pytest.raises(ValueError, match=message):
        consortium.get_service("north")


def test_bank_rejects_policy_that_voids_ledger_total(create_consortium):
    consortium = create_consortium()
    consortium.send_request("north", CountRequest())
    consortium.set_policy("north", seed=1)
    with pytest.raises(ValueError, match="seed would void"):
        consortium.get_service("north")
    consortium.set_policy("north", unit="account")
    consortium.get_directory("north").policy_file.write_text(
        consortium.get_directory("north").policy_file.read_text().replace("seed", "#")
    )
    with pytest.raises(ValueError, match="does not compose"):
        consortium.get_service("north")


@verifies("DEP-1")
@pytest.mark.parametrize("rollback", ["restore", "empty", "delete"])
def test_bank_rejects_rolled_back_ledger_until_it_is_recovered(create_consortium, rollback):
    consortium = create_consortium()
    directory = consortium.get_directory("north")
    header = directory.ledger.read_bytes()
    consortium.send_request("north", CountRequest())
    consortium.stop_bank("north")
    shutil.rmtree(directory.responses)
    directory.ledger.write_bytes(header if rollback == "restore" else b"")
    if rollback == "delete":
        directory.ledger.unlink()
    with pytest.raises(ValueError, match="dpxfin recover-ledger"):
        consortium.get_service("north")
    recover_ledger(directory.ledger)
    assert consortium.send_request("north", CountRequest(), run=OTHER_RUN_ID) is ErrorCode.LIFETIME_BUDGET


def test_bank_does_not_create_a_missing_ledger(create_consortium):
    consortium = create_consortium()
    for path in consortium.get_directory("north").path.glob("ledger.jsonl*"):
        path.unlink()
    with pytest.raises(ValueError, match="missing or empty"):
        consortium.get_service("north")


@verifies("DEP-3")
def test_bank_endorses_one_release_per_joined_run(create_consortium):
    consortium = create_consortium()
    assert consortium.send_request("north", CloseRequest("a" * 64)) is ErrorCode.OUTSIDE_PLAN
    consortium.send_request("north", CountRequest())
    first = consortium.send_request("north", CloseRequest("a" * 64))
    consortium.stop_bank("north")
    assert consortium.send_request("north", CloseRequest("b" * 64)) is ErrorCode.OUTSIDE_PLAN
    assert isinstance(first, bytes) and consortium.send_request("north", CloseRequest("a" * 64)) == first


@verifies("DEP-1")
@pytest.mark.parametrize(("lifetime", "limit"), [(1.0, None), (1.0, (9.0, 0.5)), (9.0, (1.0, 0.5))])
def test_reservation_must_fit_policy_and_caller_limit(lifetime, limit):
    policy = BankPolicy(name="north", lifetime_epsilon=lifetime, lifetime_delta=1e-8, floor=0, unit="transaction")
    run = Reservation(RUN_ID, "transaction", True, 2.0, 0.0, (Pure(epsilon=2.0),))
    with pytest.raises(BudgetExceeded):
        PolicyLedger(None, policy).reserve(run, limit=limit)

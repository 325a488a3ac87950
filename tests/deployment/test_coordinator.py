import json
import shutil
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import dpxfin
from dpxfin.cli import app
from dpxfin.deployment.coordinator import Incident, RemoteBanks, RunFailedError
from dpxfin.deployment.credentials import generate_bank_keys
from dpxfin.deployment.protocol import (
    CloseRequest,
    ErrorCode,
    OfferRequest,
    decode_response,
    encode_response,
)
from dpxfin.federation.messages import CountRequest
from dpxfin.releases.manifest import CHECKSUMS, format_checksums
from dpxfin.spec import verifies


class SimulatedKill(BaseException):
    pass


def load_parameters(run):
    return dpxfin.load(run.path).parameters


def read_weights(run):
    return np.array(
        [record["weights"] for record in json.loads((run.path / "internal/coordination.json").read_text())["rounds"]]
    )


@pytest.mark.parametrize(
    "plan",
    [
        {"method": "dpxfin"},
        {"method": "dpxfin-robust", "participation": 0.6},
        {"model": "trees"},
        {"unit": "account"},
        {"unit": "customer"},
        {"unit": "customer", "model": "trees"},
    ],
    ids=str,
)
def test_seeded_deployment_matches_simulation(create_consortium, plan):
    consortium = create_consortium(seed=7, plan=plan)
    run = consortium.train_model()
    assert_allclose(load_parameters(run), consortium.simulate_run(7).parameters, atol=1e-5)
    verification = dpxfin.verify(run.path, keys=consortium.keys)
    assert (verification.passed, verification.guarantee, run.incidents) == (True, False, ())


def test_coordinator_seed_does_not_determine_noise(create_consortium):
    consortium = create_consortium(runs=2)
    first, second = consortium.train_model("first"), consortium.train_model("second")
    counts = [payload for name, _, payload in consortium.sent if name == "north" and payload.shape == (2,)]
    assert first.guarantee and len(counts) == 4  # the class counts and the calibration sums of each run
    assert not np.array_equal(load_parameters(first), load_parameters(second))


def _change_payload(change):
    return lambda response: replace(response, payload=change(response.payload))


def _change_receipt(**fields):
    return lambda response: replace(response, receipt=response.receipt.model_copy(update=fields))


FAULTS = {
    "nan": (_change_payload(lambda payload: payload * np.nan), ErrorCode.BAD_UPDATE),
    "huge values": (_change_payload(lambda payload: payload + 1e300), ErrorCode.BAD_UPDATE),
    "oversized": (_change_payload(lambda payload: np.resize(payload, 1_000_000)), ErrorCode.BAD_UPDATE),
    "matrix": (_change_payload(lambda payload: payload[None]), ErrorCode.BAD_UPDATE),
    "none": (_change_payload(lambda payload: None), ErrorCode.BAD_UPDATE),
    "not the charged one": (_change_payload(lambda payload: payload + 1e-9), ErrorCode.BAD_LEDGER),
    "no ledger line": (_change_receipt(ledger=""), ErrorCode.BAD_LEDGER),
    "unsigned update": (_change_receipt(signature="00" * 64), ErrorCode.BAD_SIGNATURE),
    "unsigned head": (_change_receipt(head_signature="no"), ErrorCode.BAD_SIGNATURE),
}


@verifies("DEP-4")
def test_invalid_update_is_excluded_and_bank_rejoins(create_consortium):
    faults = list(FAULTS.values())
    consortium = create_consortium(plan={"rounds": len(faults) + 1, "method": "dp-fedavg"})

    def corrupt_response(name, request, deliver):
        if name == "west" and getattr(request, "round", len(faults)) < len(faults):
            return encode_response(faults[request.round][0](decode_response(deliver())))
        return deliver()

    consortium.intercept = corrupt_response
    run = consortium.train_model()
    assert [incident.code for incident in run.incidents] == [code for _, code in faults]
    assert (read_weights(run)[:, 2] > 0).tolist() == [False] * len(faults) + [True]
    assert np.isfinite(load_parameters(run)).all() and dpxfin.verify(run.path, keys=consortium.keys).guarantee


@verifies("DEP-4", "DEP-5")
@pytest.mark.parametrize(
    "missed", [("offer", "counts", "survey-0", "round-1"), ("round-3", "close")], ids=["joins late", "leaves early"]
)
def test_run_continues_with_quorum(create_consortium, missed):
    consortium = create_consortium(plan={"method": "dp-fedavg"})
    consortium.intercept = lambda name, request, deliver: (
        None if name == "west" and request.step in missed else deliver()
    )
    run = consortium.train_model()
    assert run.incidents == tuple(Incident(step, "west", ErrorCode.ABSENT) for step in missed)
    assert read_weights(run)[1, 2] > 0
    verification = dpxfin.verify(run.path, keys=consortium.keys)
    assert verification.guarantee and [bank.name for bank in verification.banks] == ["north", "south", "west"]
    assert ("west" in verification.signing.endorsed_by) == ("close" not in missed)


@verifies("DEP-5")
def test_absent_bank_is_omitted_from_count_responses(create_consortium):
    consortium = create_consortium()
    consortium.intercept = lambda name, request, deliver: None if name == "west" else deliver()
    counts = RemoteBanks(
        consortium.config, consortium.coordinator.read_signing_keys(), consortium, timeout=0.1
    ).request_histograms(CountRequest())
    assert list(counts) == ["north", "south"]


@verifies("DEP-6")
@pytest.mark.parametrize("last_step", ["survey-0", "round-3", "calibration", "close"])
def test_resumed_run_gives_same_model_without_second_charge(create_consortium, last_step):
    """The robust aggregator remembers earlier rounds, and west is late for one, so the replay must be exact."""
    uninterrupted, interrupted = (create_consortium(seed=7, plan={"method": "dpxfin-robust"}) for _ in range(2))

    def drop_late_response(name, request, deliver):
        response = deliver()
        return None if (name, request.step) == ("west", "round-1") else response

    def kill_coordinator(name, request, deliver):
        response = drop_late_response(name, request, deliver)
        if (name, request.step) == ("south", last_step):
            raise SimulatedKill
        return response

    uninterrupted.intercept, interrupted.intercept = drop_late_response, kill_coordinator
    with pytest.raises(SimulatedKill):
        interrupted.train_model()
    with pytest.raises(ValueError, match="--resume"):
        interrupted.train_model()
    interrupted.intercept = drop_late_response if last_step == "survey-0" else lambda name, request, deliver: deliver()
    expected, resumed = uninterrupted.train_model(), interrupted.train_model(resume=True, seed=None)
    assert_array_equal(load_parameters(resumed), load_parameters(expected))
    assert resumed.incidents == expected.incidents
    assert [len(charges) for charges in interrupted.read_ledger("south").charges.values()] == [6]


@verifies("DEP-4")
def test_run_without_quorum_fails_and_resumes(create_consortium):
    consortium = create_consortium()
    consortium.intercept = lambda name, request, deliver: (
        None if name != "north" and request.step == "round-2" else deliver()
    )
    with pytest.raises(RunFailedError, match=r"round-2 has 1 valid responses, but quorum is 2: south timed out"):
        consortium.train_model()
    assert not (consortium.path / "run" / "release").exists()
    consortium.intercept = lambda name, request, deliver: deliver()
    assert consortium.train_model(resume=True).guarantee


@verifies("DEP-1")
def test_run_above_lifetime_budget_fails_before_any_reservation(create_consortium):
    consortium = create_consortium()
    consortium.set_policy("north", lifetime_epsilon=5.0, lifetime_delta=1e-6)
    consortium.train_model("first")
    with pytest.raises(RunFailedError, match="south would exceed the lifetime budget"):
        consortium.train_model("second")
    assert len(consortium.read_ledger("north").reservations) == 1 and not (consortium.path / "second").exists()


def test_release_total_is_maximum_over_ledgers(create_consortium):
    consortium = create_consortium(runs=3)
    for name, run in [("north", "a" * 16), ("south", "b" * 16)]:
        consortium.send_request(name, CountRequest(), run=run)
    consortium.intercept = lambda name, request, deliver: (
        None if name == "west" and not isinstance(request, OfferRequest) else deliver()
    )
    verification = dpxfin.verify(consortium.train_model().path, keys=consortium.keys)
    assert verification.guarantee and [bank.name for bank in verification.banks] == ["north", "south"]
    assert verification.claims.ledger.epsilon == pytest.approx(consortium.read_ledger("north").compute_total()[0])
    assert verification.claims.ledger.runs == 2


def test_one_seeded_bank_voids_guarantee(create_consortium):
    consortium = create_consortium()
    consortium.set_policy("west", seed=1)
    run = consortium.train_model()
    verification = dpxfin.verify(run.path, keys=consortium.keys)
    assert (verification.passed, verification.guarantee, run.guarantee) == (True, False, False)
    assert "No guarantee" in (run.release / "privacy-card.txt").read_text()


def _rewrite_json(files, name, change):
    """Return a copy of `files` in which `change` has modified one JSON file."""
    content = json.loads(files[name])
    change(content)
    return files | {name: json.dumps(content).encode()}


@verifies("DEP-3")
def test_verify_rejects_forged_release(create_consortium, tmp_path):
    consortium, other_consortium = create_consortium(), create_consortium()
    run = consortium.train_model()
    files = {
        str(path.relative_to(run.release)): path.read_bytes() for path in run.release.rglob("*.*") if path.is_file()
    }
    other_model = replace(detector := dpxfin.load(run.path), parameters=-detector.parameters).to_bytes()
    swapped = _rewrite_json(
        files, "privacy.json", lambda document: document.update(model_sha256=sha256(other_model).hexdigest())
    )
    swapped["model.safetensors"] = other_model
    unsigned = _rewrite_json(swapped, "privacy.json", lambda document: document["ledger"].update(separate=False))
    signatures = json.loads(files["signatures.json"])["banks"]["north"]

    def forge_signatures(**fields):
        return _rewrite_json(files, "signatures.json", lambda document: document["banks"]["north"].update(fields))

    forgeries = {
        "did not endorse": swapped,
        "only 1 of 3 banks": _rewrite_json(
            files, "endorsements.json", lambda document: [document.popitem(), document.popitem()]
        ),
        "no bank endorses": _rewrite_json(swapped, "endorsements.json", dict.clear),
        "no bank has signed": {name: content for name, content in unsigned.items() if not name.endswith("ments.json")},
        "did not sign the head": forge_signatures(head=signatures["updates"]["counts"]),
        "did not sign the update 'round-1'": forge_signatures(updates={"round-1": signatures["updates"]["round-2"]}),
        "another key": forge_signatures(key=generate_bank_keys("north").public_keys.signing_key),
        "does not list exactly": _rewrite_json(
            files, "signatures.json", lambda document: document["banks"].pop("west")
        ),
        "": files,
    }
    for number, (problem, forged) in enumerate(forgeries.items()):
        for name, content in {**forged, CHECKSUMS: format_checksums(forged)}.items():
            (path := tmp_path / f"forged-{number}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        verification = dpxfin.verify(tmp_path / f"forged-{number}", keys=consortium.keys)
        assert verification.passed == (not problem) and problem in " ".join(verification.problems)

    def run_verify(*options):
        return CliRunner().invoke(app, ["verify", str(run.path), *map(str, options)])

    assert run_verify("--keys", consortium.keys).exit_code == 0
    assert run_verify("--keys", other_consortium.keys).exit_code == 1
    assert run_verify("--keys", tmp_path / "nowhere").exit_code == 2
    assert "Add --keys" in run_verify().output


@verifies("DEP-3")
@pytest.mark.parametrize("honest", [True, False])
def test_release_includes_concurrent_spending(create_consortium, monkeypatch, honest):
    consortium = create_consortium(runs=2)
    update = RemoteBanks.update_ledgers

    def update_after_another_run(banks):
        for name in banks.names:
            consortium.send_request(name, CountRequest(), run="f" * 16)
        if honest:
            update(banks)

    monkeypatch.setattr(RemoteBanks, "update_ledgers", update_after_another_run)
    if honest:
        assert dpxfin.verify(consortium.train_model().path, keys=consortium.keys).claims.ledger.runs == 2
    else:
        with pytest.raises(RunFailedError, match="close has 0"):
            consortium.train_model()


@verifies("DEP-3")
def test_endorsement_survives_removal_of_stored_responses(create_consortium, tmp_path):
    consortium = create_consortium()
    run = consortium.train_model().privacy.run
    (responses_directory,) = (path for path in tmp_path.rglob(run) if "north" in path.parts)
    shutil.rmtree(responses_directory)
    assert consortium.send_request("north", CloseRequest("0" * 64), run=run) is ErrorCode.OUTSIDE_PLAN

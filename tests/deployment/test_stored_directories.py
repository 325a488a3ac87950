"""Deployment directories that version 0.1.0 wrote, after one finished run. Their keys protect nothing.

Never regenerate these files. Their TLS certificates expire, so the tests use no network connection.
"""

import json
from pathlib import Path

import pytest

import dpxfin
from dpxfin.deployment.coordinator import RunFailedError
from dpxfin.deployment.protocol import CloseRequest, ErrorCode, decode_response
from dpxfin.federation.messages import CountRequest

STORED = Path(__file__).parent / "stored" / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def consortium(create_consortium):
    return create_consortium(template=STORED / "consortium")


def test_stored_directories_keep_digest_and_spent_budget(consortium):
    assert consortium.config.digest == EXPECTED["digest"]
    for name, expected in EXPECTED["banks"].items():
        service = consortium.get_service(name)
        assert service.config.digest == EXPECTED["digest"]
        assert (service.ledger.head, list(service.ledger.compute_total())) == (expected["head"], expected["spent"])


def test_stored_release_verifies_against_stored_keys(consortium):
    verification = dpxfin.verify(STORED / "run", keys=consortium.keys)
    assert verification.passed and verification.guarantee and verification.signing.keys_checked


def test_stored_responses_and_endorsement_remain_binding(consortium):
    directory, run_id = consortium.get_directory("north"), EXPECTED["run"]
    stored_ledger = directory.ledger.read_bytes()
    response = decode_response(consortium.send_request("north", CountRequest(), run=run_id))
    assert response.payload.tobytes() == (directory.responses / run_id / "counts").read_bytes()
    assert consortium.send_request("north", CloseRequest("0" * 64), run=run_id) is ErrorCode.OUTSIDE_PLAN
    assert directory.ledger.read_bytes() == stored_ledger


def test_stored_directories_serve_exactly_one_more_run(consortium):
    """The stored policies allow two runs."""
    verification = dpxfin.verify(consortium.train_model().path, keys=consortium.keys)
    assert verification.passed and verification.guarantee
    for name, expected in EXPECTED["banks"].items():
        stored_text = (STORED / "consortium" / "banks" / name / "ledger.jsonl").read_text()
        assert consortium.get_directory(name).ledger.read_text().startswith(stored_text)
        assert expected["spent"][0] < consortium.read_ledger(name).compute_total()[0] <= 2
    with pytest.raises(RunFailedError, match="lifetime budget"):
        consortium.train_model("third")

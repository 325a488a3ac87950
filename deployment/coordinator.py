"""The coordinator's transport to remote banks. It validates responses, enforces the quorum and journals each step."""

import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from dpxfin.datasets.accounts import ACCOUNT_BIN_SIZES
from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.journal import ResponseJournal
from dpxfin.deployment.ledger_replica import LedgerReplica
from dpxfin.deployment.protocol import (
    ChargedRequest,
    CloseRequest,
    EncodedResponses,
    Envelope,
    ErrorCode,
    OfferRequest,
    ProtocolError,
    ProtocolRequest,
    SignedResponse,
    decode_response,
    encode_request,
)
from dpxfin.federation.messages import (
    CalibrationRequest,
    CountRequest,
    HistogramRequest,
    StatisticsRequest,
    TrainRequest,
)
from dpxfin.federation.model_families import select_model_family
from dpxfin.federation.plan import Plan, create_plan
from dpxfin.federation.responses import hash_response
from dpxfin.releases.signing import Signatures
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

logger = logging.getLogger("dpxfin.coordinator")
_RETRY_INTERVAL = 0.1
_MAX_PAYLOAD_MAGNITUDE = 1e30  # finite in float32, so that one bank's response cannot overflow the others' training

type RequestsByBank = Mapping[str, ProtocolRequest]


class RunFailedError(RuntimeError):
    """The run cannot continue. Its completed steps are stored, so it can be resumed."""


class RequestChannel(Protocol):
    """Delivers encoded requests to banks."""

    def send_requests(self, requests: Mapping[str, bytes], timeout: float) -> EncodedResponses:
        """Return a response for each bank in `requests`: `ABSENT` if none arrives within `timeout` seconds."""


@dataclass(frozen=True)
class Incident:
    """A step that continued without a bank.

    Attributes:
        step: The step id.
        bank: The bank's name.
        code: Why the bank's response was not used.
    """

    step: str
    bank: str
    code: ErrorCode


class RemoteBanks:
    """The `Transport` of a deployment.

    Args:
        config: The consortium's configuration.
        signing_keys: Each bank's public signing key, by bank name.
        channel: Delivers the requests.
        timeout: The seconds that one step waits for responses.
        run_id: The id of the run. By default a new one is generated.
        journal_directory: Where accepted responses are stored, so that the run can resume.
        is_warm_start: Whether the run omits the histogram queries.

    Attributes:
        plan: The plan that `config` determines.
        incidents: Each step that continued without a bank, in order.
    """

    def __init__(
        self,
        config: ConsortiumConfig,
        signing_keys: Mapping[str, str],
        channel: RequestChannel,
        *,
        timeout: float,
        run_id: str | None = None,
        journal_directory: Path | None = None,
        is_warm_start: bool = False,
    ) -> None:
        self.config, self.names, self.run_id = config, config.banks, run_id or secrets.token_hex(8)
        plan = create_plan(config.table, config.settings)
        self.plan = plan.omit_histograms() if is_warm_start else plan
        self.signing_keys = signing_keys
        self.incidents: list[Incident] = []
        self._channel, self._timeout, self._journal = channel, timeout, ResponseJournal(journal_directory)
        settings = config.settings.model_dump(mode="json")
        self._envelope = Envelope(run=self.run_id, agreement=config.digest, settings=settings, warm_start=is_warm_start)
        self._replicas = {name: LedgerReplica(name, signing_keys[name], self.run_id) for name in self.names}

    @property
    def ledgers(self) -> dict[str, str]:
        """The ledger text of each bank that has sent one."""
        return {name: replica.text for name, replica in self._replicas.items() if replica.text}

    @property
    def signatures(self) -> Signatures:
        """The signatures of the banks in `ledgers`."""
        return Signatures(banks={name: self._replicas[name].signatures for name in self.ledgers})

    def offer_run(self) -> None:
        """Wait for all banks, and raise `RunFailedError` unless a quorum would join. It consumes no budget."""
        requests = dict.fromkeys(self.names, OfferRequest())
        self.accept_responses(requests, self._collect_responses(requests, wait_for_all=True))

    @implements("DEP-5")
    def request_histograms(self, request: StatisticsRequest) -> Mapping[str, Vector]:
        """Return the valid responses to a count, histogram or calibration query, by bank name."""
        return self._run_step(dict.fromkeys(self.names, request))

    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Return the valid responses to one round's `requests`, by bank name."""
        return self._run_step(requests)

    def update_ledgers(self) -> None:
        """Fetch each bank's remaining ledger lines. A bank endorses only a release that holds its current head."""
        requests = dict.fromkeys(self.ledgers, CloseRequest(""))
        responses = self._journal.read_step("ledgers") or self._collect_responses(requests)
        self.accept_responses(requests, responses)
        self._journal.write_step("ledgers", responses)

    def collect_endorsements(self, digest: str) -> dict[str, str]:
        """Return the banks' signatures on the release with the hash `digest`, by bank name."""
        requests = dict.fromkeys(self.ledgers, CloseRequest(digest))
        accepted = self.accept_responses(requests, self._collect_responses(requests))
        return {name: response.receipt.signature for name, response in accepted.items()}

    def encode_requests(self, requests: RequestsByBank) -> dict[str, bytes]:
        """Serialize each bank's request with its envelope."""
        return {
            name: encode_request(self._envelope.model_copy(update={"known": len(self._replicas[name].text)}), request)
            for name, request in requests.items()
        }

    @implements("DEP-4")
    def accept_responses(self, requests: RequestsByBank, responses: EncodedResponses) -> dict[str, SignedResponse]:
        """Validate one step's responses, and record an incident for each invalid one.

        Args:
            requests: The step's requests, by bank name.
            responses: The encoded responses or error codes, by bank name.

        Returns:
            The valid responses, by bank name.

        Raises:
            RunFailedError: The valid responses are fewer than the quorum.
        """
        step, accepted, error_codes = next(iter(requests.values())).step, {}, {}
        for name, request in requests.items():
            try:
                if isinstance(content := responses.get(name, ErrorCode.ABSENT), ErrorCode):
                    raise ProtocolError(content)
                response = decode_response(content)
                self._verify_response(self._replicas[name], request, response)
                accepted[name] = response
            except ProtocolError as error:
                error_codes[name] = error.code
        if len(accepted) < (quorum := self._get_quorum(requests)):
            reasons = format_error_codes(error_codes)
            raise RunFailedError(f"step {step} has {len(accepted)} valid responses, but quorum is {quorum}: {reasons}")
        self.record_incidents(step, error_codes)
        return accepted

    def record_incidents(self, step: str, error_codes: Mapping[str, ErrorCode]) -> None:
        """Record that `step` continues without the banks in `error_codes`."""
        if error_codes:
            logger.warning("Step %s continues without some banks: %s", step, format_error_codes(error_codes))
        incidents = (Incident(step, name, code) for name, code in error_codes.items())
        self.incidents += [incident for incident in incidents if incident not in self.incidents]

    def _get_quorum(self, requests: RequestsByBank) -> int:
        return min(self.config.quorum, len(requests))

    @implements("DEP-6")
    def _run_step(self, requests: RequestsByBank) -> dict[str, Vector]:
        step = next(iter(requests.values())).step
        responses = self._journal.read_step(step) or self._collect_responses(requests)
        accepted = self.accept_responses(requests, responses)
        error_codes = {incident.bank: incident.code for incident in self.incidents if incident.step == step}
        self._journal.write_step(step, {**responses, **error_codes})
        return extract_payloads(accepted)

    def _collect_responses(self, requests: RequestsByBank, *, wait_for_all: bool = False) -> EncodedResponses:
        """Retry absent banks until a quorum has responded or the timeout expires. A retry consumes no budget."""
        required_count = len(requests) if wait_for_all else self._get_quorum(requests)
        deadline, responses = time.monotonic() + self._timeout, dict[str, bytes | ErrorCode]()
        while True:
            responses |= self._channel.send_requests(self.encode_requests(requests), deadline - time.monotonic())
            requests = {name: request for name, request in requests.items() if responses[name] is ErrorCode.ABSENT}
            response_count = sum(isinstance(response, bytes) for response in responses.values())
            if response_count >= required_count or not requests or time.monotonic() + 2 * _RETRY_INTERVAL > deadline:
                return responses
            time.sleep(_RETRY_INTERVAL)

    def _verify_response(self, replica: LedgerReplica, request: ProtocolRequest, response: SignedResponse) -> None:
        receipt = response.receipt
        if isinstance(request, ChargedRequest):
            expected_size = compute_payload_size(request, self.plan)
            digest = None if self.config.is_masked(request) else _hash_valid_payload(response.payload, expected_size)
            replica.apply_receipt(receipt, request.step, digest)
        elif not isinstance(request, CloseRequest):
            replica.verify_signature(receipt.signature, "offer", self.run_id)
        elif request.digest:
            replica.verify_signature(receipt.signature, "release", self.run_id, request.digest, replica.head)
        else:
            replica.apply_receipt(receipt)


def extract_payloads(responses: Mapping[str, SignedResponse]) -> dict[str, Vector]:
    """Return the payload of each response that has one, by bank name."""
    return {name: response.payload for name, response in responses.items() if response.payload is not None}


def format_error_codes(error_codes: Mapping[str, ErrorCode]) -> str:
    """Describe the `error_codes` of banks, which are keyed by bank name."""
    return "; ".join(f"{name} {code.description} (code {code:d})" for name, code in error_codes.items())


def compute_payload_size(request: ChargedRequest, plan: Plan) -> int:
    """Return the number of values in a response to `request` under `plan`."""
    if isinstance(request, HistogramRequest):
        return sum(len(edges) + 1 for edges in request.edges.values())
    if isinstance(request, CalibrationRequest):
        return request.size
    if isinstance(request, CountRequest):
        return len(ACCOUNT_BIN_SIZES) + 1 if plan.settings.unit != "transaction" else 2
    return select_model_family(plan).get_response_size(len(request.parameters))


def _hash_valid_payload(payload: Vector | None, expected_size: int) -> str:
    if payload is None or payload.dtype != np.float64 or payload.shape != (expected_size,):
        raise ProtocolError(ErrorCode.BAD_UPDATE)
    if not (np.abs(payload) < _MAX_PAYLOAD_MAGNITUDE).all():  # NaN fails this comparison too
        raise ProtocolError(ErrorCode.BAD_UPDATE)
    return hash_response(payload)

"""The coordinator's side of a secure sum. It relays the banks' messages, and learns only their total."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.coordinator import RemoteBanks, RunFailedError, compute_payload_size, format_error_codes
from dpxfin.deployment.protocol import (
    ChargedRequest,
    EncodedResponses,
    ErrorCode,
    ProtocolError,
    SignedResponse,
    SumRequest,
    SumStage,
    decode_response,
    encode_response,
)
from dpxfin.deployment.sum_context import create_sum_context
from dpxfin.deployment.sum_participant import MASKED_INPUT, SIGNATURE
from dpxfin.federation.hyperparameters import compute_batch_size_limit
from dpxfin.federation.messages import Request, TrainRequest, format_sum_id
from dpxfin.federation.shared_totals import Total
from dpxfin.mechanisms.masking import MaskingError, Messages, SumContext, unmask_total
from dpxfin.mechanisms.secret_sharing import SHARE_BYTES
from dpxfin.mechanisms.shared_noise import from_fixed_point
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

logger = logging.getLogger("dpxfin.coordinator")
_RESULT_KEY = "=mean"  # the journal key of a sum's result; it is not a valid bank name
_RETRY_INTERVAL = 0.5
_MAX_WEIGHT = 1024.0  # of one update, so that rounding to fixed point is negligible


class _StageFailedError(Exception):
    """Fewer banks than the threshold completed a stage."""


class SumAttempt:
    """One attempt at a sum. A bank that fails a stage takes no part in the later ones.

    Args:
        context: What the banks must agree on.
        step: The step id of the request.
        send_requests: Delivers one stage's requests, and returns the responses by bank name.

    Attributes:
        error_codes: Why each bank left the attempt.
    """

    def __init__(
        self, context: SumContext, step: str, send_requests: Callable[[Mapping[str, SumRequest]], EncodedResponses]
    ) -> None:
        self._context, self._step, self._send_requests = context, step, send_requests
        self.error_codes: dict[str, ErrorCode] = {}

    def compute_total(
        self, requests: Mapping[str, ChargedRequest], weights: Mapping[str, float], value_count: int
    ) -> tuple[Vector, dict[str, SignedResponse]]:
        """Run all stages. Return the total, and the response with the receipt of each bank in it."""
        context, step = self._context, self._step
        offered_keys = {name: key.public_bytes_raw() for name, key in context.identity_keys.items()}
        advertised = self._run_stage(
            {name: SumRequest(step, SumStage.ADVERTISE, offered_keys, request) for name, request in requests.items()},
            lambda name, messages: context.is_valid_advertisement(name, messages.get(name, b"")),
        )
        advertisements = {name: response.messages[name] for name, response in advertised.items()}
        shared = self._run_stage(
            dict.fromkeys(advertised, SumRequest(step, SumStage.SHARE, advertisements)),
            lambda name, messages: messages.keys() == advertised.keys() - {name},
        )
        masked = self._run_stage(
            {
                name: SumRequest(
                    step,
                    SumStage.MASK,
                    {sender: response.messages[name] for sender, response in shared.items() if sender != name},
                    weight=weights[name],
                )
                for name in shared
            },
            lambda _, messages: len(messages.get(MASKED_INPUT, b"")) == 8 * (value_count + 1) and SIGNATURE in messages,
        )
        confirmed = self._run_stage(
            dict.fromkeys(masked, SumRequest(step, SumStage.CONFIRM, _extract_signatures(masked))),
            lambda _, messages: SIGNATURE in messages,
        )
        revealed = self._run_stage(
            dict.fromkeys(confirmed, SumRequest(step, SumStage.REVEAL, _extract_signatures(confirmed))),
            lambda _, messages: all(len(messages.get(name, b"")) == SHARE_BYTES for name in shared),
        )
        total = unmask_total(
            context,
            {name: advertisements[name] for name in shared},
            {name: np.frombuffer(response.messages[MASKED_INPUT], "<u8") for name, response in masked.items()},
            {name: response.messages for name, response in revealed.items()},
        )
        return from_fixed_point(total), masked

    def _run_stage(
        self, requests: Mapping[str, SumRequest], is_valid: Callable[[str, Messages], bool]
    ) -> dict[str, SignedResponse]:
        responses = {}
        for name, content in self._send_requests(requests).items():
            try:
                if isinstance(content, ErrorCode):
                    raise ProtocolError(content)
                if not is_valid(name, (response := decode_response(content)).messages):
                    raise ProtocolError(ErrorCode.BAD_UPDATE)
                responses[name] = response
            except ProtocolError as error:
                self.error_codes[name] = error.code
        if len(responses) < self._context.threshold:
            stage = next(iter(requests.values())).stage.name.lower()
            raise _StageFailedError(f"{len(responses)} banks completed its {stage} stage")
        return responses


class SecureSumBanks(RemoteBanks):
    """A `RemoteBanks` that is also a `SumTransport`, and whose rounds reveal only the weighted mean update."""

    def request_total(self, request: Request) -> Total | None:
        """Return the sum of the banks' shares for `request`, or None if it is lost."""
        return self._run_sum(dict.fromkeys(self.names, request), dict.fromkeys(self.names, 1.0))

    @implements("DEP-7")
    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Return the weighted mean model as the response of every bank in the sum. DP-FedAvg leaves it unchanged."""
        sizes = np.array([request.expected_batch_size for request in requests.values()])
        sizes = np.minimum(sizes, compute_batch_size_limit(self.plan, sizes))
        mean = self._run_sum(requests, dict(zip(requests, (_MAX_WEIGHT * sizes / sizes.max()).tolist(), strict=True)))
        parameters = next(iter(requests.values())).parameters
        return {} if mean is None else dict.fromkeys(mean.bank_names, parameters + mean.values)

    def _run_sum(self, requests: Mapping[str, ChargedRequest], weights: Mapping[str, float]) -> Total | None:
        sum_id = format_sum_id(next(iter(requests.values())))
        responses = self._journal.read_step(sum_id) or self._repeat_attempts(requests, weights)
        if _RESULT_KEY not in responses:
            self.record_incidents(next(iter(requests.values())).step, cast(Mapping[str, ErrorCode], responses))
            self._journal.write_step(sum_id, responses)
            return None
        accepted = self.accept_responses(requests, responses)
        if len(accepted) < sum(isinstance(responses.get(name), bytes) for name in requests):
            raise RunFailedError(f"the secure sum of {sum_id} includes a bank with an invalid receipt. See the log.")
        self._journal.write_step(sum_id, responses)
        return Total(np.frombuffer(cast(bytes, responses[_RESULT_KEY]), "<f8"), tuple(accepted))

    def _repeat_attempts(
        self, requests: Mapping[str, ChargedRequest], weights: Mapping[str, float]
    ) -> EncodedResponses:
        """Return the banks' receipts or error codes, and the result unless the shares were spent without one."""
        request, quorum = next(iter(requests.values())), self.config.threshold
        context = create_sum_context(self.config, self.plan, self.signing_keys, self.run_id, request)
        deadline = time.monotonic() + 2 * self._timeout
        while True:
            attempt = SumAttempt(context, request.step, self._send_stage)
            try:
                total, responses = attempt.compute_total(requests, weights, compute_payload_size(request, self.plan))
                break
            except MaskingError as error:
                raise RunFailedError(f"the secure sum of {format_sum_id(request)} failed: {error}") from None
            except _StageFailedError as error:
                codes = list(attempt.error_codes.values())
                if (
                    ErrorCode.RESPONSE_LOST in codes
                    and len(requests) - len(codes) + codes.count(ErrorCode.RESPONSE_LOST) >= quorum
                ):
                    return attempt.error_codes
                if time.monotonic() + _RETRY_INTERVAL > deadline or not {ErrorCode.ABSENT, ErrorCode.BAD_SUM} & set(
                    codes
                ):
                    raise RunFailedError(
                        f"the secure sum of {format_sum_id(request)} reveals nothing, because {error} and quorum is "
                        f"{quorum}: {format_error_codes(attempt.error_codes)}"
                    ) from None
                logger.warning("The secure sum of %s is repeated: only %s", format_sum_id(request), error)
            time.sleep(_RETRY_INTERVAL)
        divisor = 1.0 if self.plan.settings.shares_noise else sum(weights[name] for name in responses)
        receipts = {name: encode_response(SignedResponse(response.receipt)) for name, response in responses.items()}
        return {**attempt.error_codes, **receipts, _RESULT_KEY: (total / divisor).astype("<f8").tobytes()}

    def _send_stage(self, requests: Mapping[str, SumRequest]) -> EncodedResponses:
        return self._channel.send_requests(self.encode_requests(requests), self._timeout)


def select_transport_type(config: ConsortiumConfig) -> type[RemoteBanks]:
    """Return the transport that `config` calls for."""
    return SecureSumBanks if config.uses_secure_sums else RemoteBanks


def _extract_signatures(responses: Mapping[str, SignedResponse]) -> Messages:
    return {name: response.messages[SIGNATURE] for name, response in responses.items()}

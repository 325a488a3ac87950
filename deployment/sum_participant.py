"""A bank's side of a secure sum: it masks each share for one confirmed set of banks, and then forgets it."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import NDArray

from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.peer_keys import PeerKeys
from dpxfin.deployment.protocol import (
    ChargedRequest,
    Envelope,
    ErrorCode,
    ProtocolError,
    SumRequest,
    SumStage,
    encode_request,
)
from dpxfin.deployment.sum_context import create_sum_context
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.plan import Plan
from dpxfin.mechanisms.masking import MaskingParticipant, Messages
from dpxfin.mechanisms.shared_noise import to_fixed_point
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

MASKED_INPUT, SIGNATURE = "input", "signature"  # the names of a bank's messages to the coordinator itself


@dataclass(frozen=True)
class _Attempt:
    run_id: str
    request: ChargedRequest
    request_digest: str
    participant: MaskingParticipant


class SumParticipant:
    """Runs the stages of secure sums for one bank. Its secrets and its share exist only in memory.

    Args:
        name: The bank's name.
        signing_key: The bank's private signing key.
        config: The bank's copy of the consortium's configuration.
        plan: The bank's plan.
        peer_keys: The other banks' public keys.
        validate_request: Raises unless the bank could compute a share for a run id and a request. It reads no row.
        compute_share: Computes and charges the share for a run id and a request.
    """

    def __init__(
        self,
        name: str,
        signing_key: Ed25519PrivateKey,
        config: ConsortiumConfig,
        plan: Plan,
        peer_keys: PeerKeys,
        *,
        validate_request: Callable[[str, ChargedRequest], None],
        compute_share: Callable[[str, ChargedRequest], Vector],
    ) -> None:
        self._name, self._signing_key, self._config, self._plan = name, signing_key, config, plan
        self._peer_keys, self._validate_request, self._compute_share = peer_keys, validate_request, compute_share
        self._attempt: _Attempt | None = None
        self._unconfirmed_shares: dict[str, Vector] = {}  # at most one, by the digest of its request
        self._value_count = 0

    @implements("DEP-7")
    def run_stage(self, run_id: str, message: SumRequest) -> Messages:
        """Run one stage of the run `run_id`, and return the bank's messages.

        Raises:
            MaskingError: If the coordinator's `message` violates the protocol.
            ProtocolError: If the stage belongs to no attempt, for example after a restart.
        """
        if message.stage is SumStage.ADVERTISE:
            return {self._name: self._begin_attempt(run_id, message)}
        if (attempt := self._attempt) is None or (attempt.run_id, attempt.request.step) != (run_id, message.step):
            raise ProtocolError(ErrorCode.BAD_SUM)
        participant = attempt.participant
        if message.stage is SumStage.SHARE:
            return participant.share_secrets(message.messages)
        if message.stage is SumStage.MASK:
            participant.accept_shares(message.messages)
            masked_input, signature = participant.mask_input(self._get_input(attempt, message.weight))
            return {MASKED_INPUT: masked_input.tobytes(), SIGNATURE: signature}
        if message.stage is SumStage.CONFIRM:
            self._unconfirmed_shares.clear()  # once a set is signed, the share may be revealed in its sum
            return {SIGNATURE: participant.confirm_survivors(message.messages, self._value_count)}
        self._attempt = None
        return participant.reveal_shares(message.messages)

    def _begin_attempt(self, run_id: str, message: SumRequest) -> bytes:
        self._attempt = None
        if (request := message.request) is None or not self._config.is_masked(request):
            raise ProtocolError(ErrorCode.OUTSIDE_PLAN)
        digest = sha256(encode_request(Envelope(run=run_id), request)).hexdigest()
        if digest not in self._unconfirmed_shares:
            self._validate_request(run_id, request)
        signing_keys = self._peer_keys.load_keys(message.messages)
        context = create_sum_context(self._config, self._plan, signing_keys, run_id, request)
        self._attempt = _Attempt(run_id, request, digest, MaskingParticipant(self._name, self._signing_key, context))
        return self._attempt.participant.advertise_keys()

    def _get_input(self, attempt: _Attempt, weight: float) -> NDArray[np.int64]:
        """Return the share. An attempt that failed before its confirmation revealed nothing, so its share is reused."""
        request, digest = attempt.request, attempt.request_digest
        if digest not in self._unconfirmed_shares:
            self._unconfirmed_shares = {digest: self._compute_share(attempt.run_id, request)}
        values = self._unconfirmed_shares[digest]
        self._value_count = len(values)
        if isinstance(request, TrainRequest) and not self._plan.settings.shares_noise:
            with np.errstate(over="ignore", invalid="ignore"):
                return to_fixed_point(weight * (values - request.parameters))
        return to_fixed_point(values)

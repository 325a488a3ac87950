"""Secure summation against a coordinator that deviates from the protocol (Bonawitz et al. 2017).

Each participant hides its vector under a mask of its own, and under pairwise masks that cancel in the sum. The secrets
behind the masks are shared among the participants. For each participant the coordinator learns one of its two secrets,
and only after enough participants have signed the same set of survivors. This module does no I/O.
"""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from dpxfin.mechanisms.randomness import expand_key
from dpxfin.mechanisms.secret_sharing import SECRET_BYTES, SHARE_BYTES, recover_secret, split_secret
from dpxfin.spec import implements

MAX_TOTAL = 2**58  # the modulus is 2**64, so a larger total means a wrap-around or a wrong mask
_KEY_BYTES = 32
_NONCE = bytes(12)  # each encryption key encrypts one message

type Messages = Mapping[str, bytes]  # by the name of a participant
type Words = NDArray[np.uint64]


class MaskingError(ValueError):
    """A message violates the protocol, so the participant or the coordinator stops."""


@dataclass(frozen=True)
class SumContext:
    """What all participants of one sum must agree on. Every signature and key covers it.

    Attributes:
        label: Identifies the sum and everything that determines its inputs.
        identity_keys: The public signing key of everyone who may take part, from a source other than the coordinator.
        threshold: The number of participants without which the sum is not revealed.
    """

    label: str
    identity_keys: Mapping[str, Ed25519PublicKey]
    threshold: int

    @cached_property
    def share_indices(self) -> dict[str, int]:
        """The index of each participant's secret shares."""
        return {name: index for index, name in enumerate(sorted(self.identity_keys))}

    def encode_fields(self, *fields: str) -> bytes:
        """Encode `fields` under this context, so that no two messages have the same bytes."""
        return json.dumps(["dpxfin-secure-sum-1", self._digest, *fields]).encode()

    def is_signed(self, name: str, signature: bytes, *fields: str) -> bool:
        """Return whether `signature` is by the participant `name`, on its name and `fields`."""
        try:
            self.identity_keys[name].verify(signature, self.encode_fields(name, *fields))
        except (InvalidSignature, KeyError):
            return False
        return True

    def is_valid_advertisement(self, name: str, advertisement: bytes) -> bool:
        """Return whether `advertisement` holds two public keys, signed by the participant `name`."""
        public_keys, signature = advertisement[: 2 * _KEY_BYTES], advertisement[2 * _KEY_BYTES :]
        return self.is_signed(name, signature, "keys", public_keys.hex())

    def require_threshold(self, names: Iterable[str], description: str) -> None:
        """Raise `MaskingError` if there are fewer `names` than the threshold. `description` says what they did."""
        if (count := len(set(names))) < self.threshold:
            raise MaskingError(f"{count} banks {description}, but the threshold of the secure sum is {self.threshold}")

    @cached_property
    def _digest(self) -> str:
        keys = {name: key.public_bytes_raw().hex() for name, key in self.identity_keys.items()}
        return sha256(json.dumps([self.label, self.threshold, keys], sort_keys=True).encode()).hexdigest()


@implements("DDP-4")
class MaskingParticipant:
    """One participant in one attempt at a sum. Its methods must be called in order, each once.

    A method that rejects its message raises `MaskingError`, and so does every later one.

    Args:
        name: The participant's name in `context`.
        signing_key: Its private identity key.
        context: What all participants must agree on.
    """

    def __init__(self, name: str, signing_key: Ed25519PrivateKey, context: SumContext) -> None:
        self._name, self._signing_key, self._context = name, signing_key, context
        self._encryption_key, self._mask_key = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._seed = secrets.token_bytes(SECRET_BYTES)
        self._advertisements: Messages = {}
        self._advertisements_digest = ""
        self._cipher_secrets: dict[str, bytes] = {}
        self._held_shares: dict[str, bytes] = {}  # of each participant's mask key and seed, concatenated
        self._survivors: list[str] = []
        self._next_stage: int | None = 0

    def advertise_keys(self) -> bytes:
        """Return the participant's two fresh public keys, signed."""
        self._begin_stage(0)
        public_keys = b"".join(key.public_key().public_bytes_raw() for key in (self._encryption_key, self._mask_key))
        self._advertisements = {self._name: public_keys + self._sign_fields("keys", public_keys.hex())}
        self._next_stage = 1
        return self._advertisements[self._name]

    def share_secrets(self, advertisements: Messages) -> dict[str, bytes]:
        """Check everyone's `advertisements`, and return each other participant's encrypted shares of both secrets."""
        self._begin_stage(1)
        context = self._context
        context.require_threshold(advertisements, "advertised keys")
        if advertisements.get(self._name) != self._advertisements[self._name]:
            raise MaskingError(f"the advertised keys of {self._name!r} are missing or were replaced")
        for name, advertisement in advertisements.items():
            if not context.is_valid_advertisement(name, advertisement):
                raise MaskingError(f"the advertised keys of {name!a} are not signed for this sum")
        self._advertisements, self._advertisements_digest = dict(advertisements), _hash_messages(advertisements)

        key_shares, seed_shares = (
            split_secret(secret, share_count=len(context.identity_keys), threshold=context.threshold)
            for secret in (self._mask_key.private_bytes_raw(), self._seed)
        )
        ciphertexts = {}
        for name, advertisement in advertisements.items():
            shares = key_shares[context.share_indices[name]] + seed_shares[context.share_indices[name]]
            if name == self._name:
                self._held_shares[name] = shares
            else:
                self._cipher_secrets[name] = _exchange_keys(self._encryption_key, advertisement[:_KEY_BYTES])
                ciphertexts[name] = self._create_cipher(name, sender=self._name).encrypt(_NONCE, shares, None)
        self._next_stage = 2
        return ciphertexts

    def accept_shares(self, ciphertexts: Messages) -> None:
        """Decrypt the other participants' `ciphertexts`. One fails if its sender was shown other advertisements."""
        self._begin_stage(2)
        for name, ciphertext in ciphertexts.items():
            try:
                self._held_shares[name] = self._create_cipher(name, sender=name).decrypt(_NONCE, ciphertext, None)
            except (InvalidTag, KeyError):
                raise MaskingError(f"the shares from {name!a} are forged, or belong to other participants") from None
        self._context.require_threshold(self._held_shares, "shared their secrets")
        self._next_stage = 3

    def mask_input(self, values: NDArray[np.int64]) -> tuple[Words, bytes]:
        """Return `values` and a check word of 1, masked, and a signature on the set of mask partners."""
        self._begin_stage(3)
        masked = np.append(values, 1).view(np.uint64) + expand_key(self._seed, len(values) + 1)
        for name in self._held_shares.keys() - {self._name}:
            masked += _compute_pairwise_mask(
                self._context, self._name, self._mask_key, name, self._advertisements, masked
            )
        self._next_stage = 4
        return masked, self._sign_fields("input", *self._describe_participants(), str(len(values)))

    def confirm_survivors(self, input_signatures: Messages, value_count: int) -> bytes:
        """Check that every survivor masked `value_count` values for the same participants, and sign their set."""
        self._begin_stage(4)
        self._context.require_threshold(input_signatures, "sent a masked input")
        if self._name not in input_signatures:
            raise MaskingError(f"{self._name!r} sent a masked input, but is listed as dropped")
        self._require_signatures(input_signatures, "input", *self._describe_participants(), str(value_count))
        self._survivors, self._next_stage = sorted(input_signatures), 5
        return self._sign_fields("survivors", *self._describe_participants(), json.dumps(self._survivors))

    def reveal_shares(self, confirmations: Messages) -> dict[str, bytes]:
        """Check the `confirmations`, and return a share of each survivor's seed and each dropout's mask key."""
        self._begin_stage(5)
        self._context.require_threshold(confirmations.keys() & self._survivors, "confirmed the survivors")
        self._require_signatures(
            confirmations, "survivors", *self._describe_participants(), json.dumps(self._survivors)
        )
        return {
            name: shares[SHARE_BYTES:] if name in self._survivors else shares[:SHARE_BYTES]
            for name, shares in self._held_shares.items()
        }

    def _begin_stage(self, stage: int) -> None:
        expected_stage, self._next_stage = self._next_stage, None
        if stage != expected_stage:
            raise MaskingError(f"stage {stage} of the secure sum is repeated, out of order, or follows an error")

    def _describe_participants(self) -> tuple[str, str]:
        return self._advertisements_digest, json.dumps(sorted(self._held_shares))

    def _sign_fields(self, *fields: str) -> bytes:
        return self._signing_key.sign(self._context.encode_fields(self._name, *fields))

    def _require_signatures(self, signatures: Messages, subject: str, *fields: str) -> None:
        for name, signature in signatures.items():
            if not self._context.is_signed(name, signature, subject, *fields):
                raise MaskingError(f"the {subject} signature of {name!a} is forged, or is for other participants")

    def _create_cipher(self, peer: str, *, sender: str) -> ChaCha20Poly1305:
        purpose = self._context.encode_fields("shares", self._advertisements_digest, sender)
        return ChaCha20Poly1305(_derive_key(self._cipher_secrets[peer], purpose))


@implements("DDP-4", "DDP-5")
def unmask_total(
    context: SumContext,
    advertisements: Messages,
    masked_inputs: Mapping[str, Words],
    revealed_shares: Mapping[str, Messages],
) -> NDArray[np.int64]:
    """Add the survivors' masked inputs, and remove the masks that do not cancel.

    Args:
        context: What all participants agreed on.
        advertisements: The advertised keys of the participants that shared their secrets.
        masked_inputs: The survivors' masked inputs.
        revealed_shares: The results of `reveal_shares`, by their holder.

    Returns:
        The exact sum of the survivors' values.

    Raises:
        MaskingError: If too few holders revealed their shares, a mask does not cancel, or the total is out of range.
    """
    context.require_threshold(revealed_shares, "revealed their shares")
    holders = sorted(revealed_shares)[: context.threshold]
    total: Words = np.sum(list(masked_inputs.values()), axis=0, dtype=np.uint64)
    for name in advertisements:
        secret = recover_secret({context.share_indices[holder]: revealed_shares[holder][name] for holder in holders})
        if name in masked_inputs:
            total -= expand_key(secret, len(total))
            continue
        mask_key = X25519PrivateKey.from_private_bytes(secret)
        for survivor in masked_inputs:
            total += _compute_pairwise_mask(context, name, mask_key, survivor, advertisements, total)
    values = total[:-1].view(np.int64)
    if total[-1] != len(masked_inputs):
        raise MaskingError("the masks do not cancel: a bank sent a wrong share or a wrongly masked input")
    if ((values < -MAX_TOTAL) | (values > MAX_TOTAL)).any():
        raise MaskingError("the total is beyond 2**58, so it may have wrapped around: a bank sent an oversized input")
    return values


def _compute_pairwise_mask(
    context: SumContext, name: str, mask_key: X25519PrivateKey, peer: str, advertisements: Messages, template: Words
) -> Words:
    """Return the mask that `name` adds for `peer`. The one that `peer` adds for `name` is its negative."""
    shared_secret = _exchange_keys(mask_key, advertisements[peer][_KEY_BYTES : 2 * _KEY_BYTES])
    mask = expand_key(_derive_key(shared_secret, context.encode_fields("mask", *sorted((name, peer)))), len(template))
    return mask if name < peer else np.negative(mask, out=mask)


def _exchange_keys(private_key: X25519PrivateKey, public_key: bytes) -> bytes:
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        raise MaskingError("an advertised key is not a valid X25519 public key") from None


def _derive_key(shared_secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), _KEY_BYTES, salt=None, info=purpose).derive(shared_secret)


def _hash_messages(messages: Messages) -> str:
    return sha256(
        json.dumps({name: message.hex() for name, message in messages.items()}, sort_keys=True).encode()
    ).hexdigest()

"""What a bank signs with its Ed25519 key, and the public keys against which anyone can check it."""

import json
from pathlib import Path
from typing import Annotated, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dpxfin.spec import implements

Subject = Literal["node", "offer", "update", "head", "release"]
PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_MAX_KEY_FILE_BYTES = 4096


class StrictModel(BaseModel):
    """A model for data from another party: no field is converted, and none is ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class PublicKeys(StrictModel):
    """NAME.json, which a bank gives to the coordinator and to auditors.

    Attributes:
        name: The bank's name.
        signing_key: The Ed25519 public key, in hexadecimal.
        node_key: The key that authenticates the bank's SuperNode.
    """

    name: str
    signing_key: PublicKey
    node_key: str


class BankSignatures(StrictModel):
    """One bank's signatures in a release.

    Attributes:
        key: The bank's public signing key.
        head: The signature of the hash of its ledger's last line.
        updates: The signature of each response's digest, by step.
    """

    key: PublicKey
    head: str
    updates: dict[str, str]


class Signatures(StrictModel):
    """signatures.json: the signatures of all `banks`, by name."""

    format: Literal[1] = 1
    banks: dict[str, BankSignatures]


@implements("DEP-3")
def encode_signed_message(subject: Subject, bank: str, *fields: str) -> bytes:
    """Encode `subject`, `bank` and `fields` as a JSON list, so that no two messages have the same bytes.

    >>> encode_signed_message("head", "north", "9f86")
    b'["dpxfin-1","head","north","9f86"]'
    """
    return json.dumps(["dpxfin-1", subject, bank, *fields], separators=(",", ":")).encode()


def sign_message(key: Ed25519PrivateKey, subject: Subject, bank: str, *fields: str) -> str:
    """Return the hexadecimal signature by `key` of the message with this `subject`, `bank` and `fields`."""
    return key.sign(encode_signed_message(subject, bank, *fields)).hex()


@implements("DEP-3")
def is_signed(public_key: str, signature: str, subject: Subject, bank: str, *fields: str) -> bool:
    """Return whether `signature` is valid under `public_key` for this `subject`, `bank` and `fields`."""
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        key.verify(bytes.fromhex(signature), encode_signed_message(subject, bank, *fields))
    except (InvalidSignature, ValueError):
        return False
    return True


def encode_public_key(key: Ed25519PrivateKey) -> str:
    """Return the hexadecimal public key of the private `key`."""
    return key.public_key().public_bytes_raw().hex()


def read_public_keys(directory: Path) -> dict[str, PublicKeys]:
    """Read the banks' public keys.

    Args:
        directory: A directory with one NAME.json for each bank.

    Returns:
        The keys, by bank.

    Raises:
        ValueError: If a file is invalid or misnamed, or two banks share a key.
    """
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory. It should hold each bank's public keys, as NAME.json.")
    keys = {}
    for path in sorted(directory.glob("*.json")):
        try:
            with path.open("rb") as file:
                keys[path.stem] = PublicKeys.model_validate_json(file.read(_MAX_KEY_FILE_BYTES))
        except ValidationError:
            raise ValueError(f"{path} does not hold a bank's public keys. `dpxfin deploy keys` writes them.") from None
        if keys[path.stem].name != path.stem:
            raise ValueError(f"{path} holds the keys of {keys[path.stem].name!a}. Give the file that name.")
    if len({bank_keys.signing_key for bank_keys in keys.values()}) < len(keys):
        raise ValueError(f"two banks in {directory} share a key. Each bank must make its own.")
    return keys

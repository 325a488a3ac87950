"""The directories that `deploy init` writes: one for the coordinator, and one for each bank."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from dpxfin.accounting.checkpoints import get_checkpoint_path
from dpxfin.api.config import MAX_CONFIG_BYTES, read_config, validate_settings
from dpxfin.datasets.prepared import read_training_chunks
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.schema import apply_format_settings
from dpxfin.datasets.stored_table import StoredTable
from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.peer_keys import KEYS_DIRECTORY, PeerKeys
from dpxfin.deployment.policy import BankPolicy, PolicyLedger
from dpxfin.releases.signing import PublicKeys, read_public_keys
from dpxfin.runtime.batch_spool import BatchSpool

if TYPE_CHECKING:
    from dpxfin.deployment.flower.runtime import RuntimeEndpoint
    from dpxfin.deployment.service import BankService
    from dpxfin.deployment.timer import Clock


class _PartyDirectory:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.config_file, self.ca_certificate = self.path / "consortium.json", self.path / "ca.crt"
        self.secret, self.keys = self.path / "runtime.secret", self.path / KEYS_DIRECTORY

    @cached_property
    def config(self) -> ConsortiumConfig:
        """The validated content of consortium.json."""
        path = self.config_file
        if not path.is_file():
            raise ValueError(f"{self.path} has no {path.name}. Pass one of the directories that `deploy init` wrote.")
        try:
            with path.open("rb") as file:
                values = dict(json.loads(file.read(MAX_CONFIG_BYTES)))
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{path} is not a JSON object of at most 1 MiB") from None
        return validate_settings(ConsortiumConfig, values, f"{path}: ", {})


class CoordinatorDirectory(_PartyDirectory):
    """The coordinator's files in the directory `path`."""

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__(path)
        self.certificate, self.key = self.path / "server.crt", self.path / "server.key"

    def read_bank_keys(self) -> dict[str, PublicKeys]:
        """Return the public keys of every bank, by name. Raises `ValueError` if any are missing."""
        names = self.config.banks
        if not self.certificate.is_file():
            raise ValueError(f"{self.path} is not the coordinator's directory: it has no {self.certificate.name}")
        public_keys = read_public_keys(self.keys)
        if missing_names := [name for name in names if name not in public_keys]:
            raise ValueError(
                f"{self.keys} lacks the public keys of {', '.join(missing_names[:10])}. Each bank creates its "
                "NAME.json with `dpxfin deploy keys`: copy those files there."
            )
        return {name: public_keys[name] for name in names}

    def read_signing_keys(self) -> dict[str, str]:
        """Return the public signing key of every bank, by name."""
        return {name: keys.signing_key for name, keys in self.read_bank_keys().items()}

    def read_endpoint(self) -> "RuntimeEndpoint":
        """Return the address and credentials of the SuperLink. This imports Flower."""
        from dpxfin.deployment.flower.runtime import RuntimeEndpoint

        return RuntimeEndpoint(self.config.address, self.secret.read_bytes(), self.ca_certificate.read_bytes())


class BankDirectory(_PartyDirectory):
    """A bank's files in the directory `path`."""

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__(path)
        self.policy_file, self.ledger = self.path / "policy.toml", self.path / "ledger.jsonl"
        self.signing_key, self.node_key = self.path / "signing.key", self.path / "node.key"
        self.responses = self.path / "answers"

    @cached_property
    def policy(self) -> BankPolicy:
        """The validated content of policy.toml."""
        if not self.policy_file.is_file():
            raise ValueError(f"{self.path} is not a bank's directory: it has no {self.policy_file.name}")
        policy = validate_settings(BankPolicy, *read_config(self.policy_file), {})
        if policy.name not in self.config.banks:
            raise ValueError(f"{self.policy_file} names {policy.name!r}, which is not a bank in {self.config_file}")
        return policy

    @property
    def public_keys(self) -> Path:
        """The file that holds the bank's public keys."""
        return self.path / f"{self.policy.name}.json"

    @contextmanager
    def open_service(
        self, data: Data, *, preload: bool = True, clock: "Clock | None" = None
    ) -> Iterator["BankService"]:
        """Open the bank, and lock its ledger until the block ends.

        Args:
            data: The bank's rows, which are read with the consortium's schema and the policy's `[data]` keys.
            preload: Read the rows now. Otherwise the first request for rows reads them, within its deadline.
            clock: The source of time for deadlines. The default is the system's monotonic clock.

        Yields:
            The bank's service.

        Raises:
            ValueError: A file is missing or invalid, the ledger is in use or rolled back, or the bank is halted.
        """
        policy = self.policy
        if not self.signing_key.is_file():
            raise ValueError(f"bank {policy.name!r} has no keys yet. Run `dpxfin deploy keys {self.path}`.")
        has_ledger = self.ledger.is_file() and self.ledger.stat().st_size > 0
        if not (has_ledger or get_checkpoint_path(self.ledger).exists()):  # `Ledger` would start a new one
            raise ValueError(f"{self.ledger} is missing or empty, and has no checkpoint. Restore both from a backup.")
        signing_key = load_pem_private_key(self.signing_key.read_bytes(), None)
        if not isinstance(signing_key, Ed25519PrivateKey):
            raise ValueError(f"{self.signing_key} is not an Ed25519 key")
        schema = apply_format_settings(self.config.table, policy.data)
        with PolicyLedger(self.ledger, policy) as ledger, BatchSpool(self.path) as spool:
            # These imports take seconds, so a locked ledger is reported before them.
            from dpxfin.deployment.service import BankService
            from dpxfin.deployment.timer import ResponseTimer

            timer = ResponseTimer(self.path, policy.deadline_scale, clock)
            service = BankService(
                self.config,
                policy,
                lambda: StoredTable.from_chunks(read_training_chunks(data, schema, directory=self.path), spool),
                ledger=ledger,
                signing_key=signing_key,
                responses_directory=self.responses,
                timer=timer,
                peer_keys=PeerKeys(self.path, self.config),
            )
            if preload:
                timer.require_not_halted()
                service.preload_table()
            yield service

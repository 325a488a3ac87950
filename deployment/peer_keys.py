"""The other banks' public signing keys, against which a bank checks every message of a secure sum."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.releases.signing import PublicKey, read_public_keys
from dpxfin.runtime.files import write_atomically

KEYS_DIRECTORY, PINNED_KEYS_FILE = "keys", "pinned-keys.json"
_SIGNING_KEYS: TypeAdapter[dict[str, str]] = TypeAdapter(dict[str, PublicKey])


class PeerKeys:
    """The signing keys in a bank's `keys` directory.

    Without that directory, a bank that adds all of its own noise pins the first keys that the coordinator offers.

    Args:
        directory: The bank's directory.
        config: The bank's copy of the consortium's configuration.

    Raises:
        ValueError: If the consortium sums securely and `keys` is incomplete, or is missing although noise is shared.
    """

    def __init__(self, directory: Path, config: ConsortiumConfig) -> None:
        self._pinned_path, self._bank_names = directory / PINNED_KEYS_FILE, config.banks
        self._keys: dict[str, str] = {}
        keys_directory = directory / KEYS_DIRECTORY
        if config.settings.shares_noise or (config.secure_aggregation and keys_directory.exists()):
            public_keys = read_public_keys(keys_directory) if keys_directory.exists() else {}
            if missing_names := [name for name in config.banks if name not in public_keys]:
                raise ValueError(
                    f"{keys_directory} lacks the public keys of {', '.join(missing_names[:10])}. Copy each bank's "
                    "NAME.json there. Get it from that bank itself: a coordinator could substitute its own keys."
                )
            self._keys = {name: public_keys[name].signing_key for name in config.banks}

    def load_keys(self, offered_keys: Mapping[str, bytes]) -> dict[str, str]:
        """Return each bank's key in hexadecimal. The coordinator's raw `offered_keys` count only if there is none."""
        if not self._keys:
            if not self._pinned_path.exists():
                keys = _SIGNING_KEYS.validate_python({name: offered_keys[name].hex() for name in self._bank_names})
                write_atomically(self._pinned_path, _SIGNING_KEYS.dump_json(keys, indent=2))
            self._keys = _SIGNING_KEYS.validate_json(self._pinned_path.read_bytes())
        return self._keys

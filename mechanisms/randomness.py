"""Secret randomness: AES in counter mode, keyed by the operating system.

There is no module-level generator, so forked processes never share a stream by default.
"""

import hashlib
import hmac
import secrets
from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from randomgen import AESCounter

from dpxfin.mechanisms.arguments import require_count
from dpxfin.spec import implements

KEY_BYTES = 32
_AES_BLOCK_BYTES = 16
_ZERO_BYTES = memoryview(bytes(1 << 17))


@implements("MEC-1")
def new_key(seed: int | None = None) -> bytes:
    """Create a secret key.

    Args:
        seed: A non-negative integer that makes the key repeatable. Noise from such a key guarantees nothing.

    Returns:
        32 bytes, from the operating system unless there is a seed.

    >>> len(new_key())
    32
    """
    if seed is None:
        return secrets.token_bytes(KEY_BYTES)
    return hashlib.sha256(f"dpxfin seed {require_count('seed', seed, minimum=0)}".encode()).digest()


@implements("MEC-1")
def keyed_generator(key: bytes, *labels: str | int) -> np.random.Generator:
    """Derive the random stream that `labels` name under `key`.

    Args:
        key: A key from `new_key`.
        *labels: Strings and integers. Different labels give independent streams. The same key and labels give the
            same stream again, so never use them for two releases.

    Returns:
        A NumPy generator on AES-128 in counter mode.

    Raises:
        ValueError: If `key` is not 32 bytes, or a label has another type.

    >>> key = new_key(seed=1)
    >>> keyed_generator(key, "noise", 3).random() == keyed_generator(key, "noise", 3).random()
    True
    """
    if not isinstance(key, bytes) or len(key) != KEY_BYTES:
        raise ValueError(f"key must be {KEY_BYTES} bytes; create one with new_key()")
    digest = hmac.digest(key, b"".join(map(_encode_label, labels)), "sha256")
    return np.random.Generator(AESCounter(key=int.from_bytes(digest[:16], "little")))


@implements("MEC-1")
def secure_generator() -> np.random.Generator:
    """Create a NumPy generator under a fresh secret key."""
    return keyed_generator(new_key())


@implements("MEC-1")
def generate_random_words(size: int, rng: np.random.Generator) -> NDArray[np.uint64]:
    """Generate uniform 64-bit words in bulk, which is more than twice as fast as drawing them from `rng`.

    Args:
        size: The number of words.
        rng: The source of a fresh key for AES-256 in counter mode.

    Returns:
        A writable array of little-endian words, shape [size].
    """
    return expand_key(rng.bytes(KEY_BYTES), size)


@implements("MEC-1")
def expand_key(key: bytes, size: int) -> NDArray[np.uint64]:
    """Return the first `size` 64-bit words of the AES-256 counter-mode stream of a 32-byte `key`."""
    return open_word_stream(key)(size)


@implements("MEC-1")
def open_word_stream(key: bytes) -> Callable[[int], NDArray[np.uint64]]:
    """Return the function from a size to that many further words of AES-256 in counter mode under `key`."""
    encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(_AES_BLOCK_BYTES))).encryptor()

    def generate_words(size: int) -> NDArray[np.uint64]:
        words = np.empty(size + 2, dtype="<u8")  # `update_into` requires one spare block
        output = words.view(np.uint8).data
        for start in range(0, 8 * size, len(_ZERO_BYTES)):
            encryptor.update_into(_ZERO_BYTES[: 8 * size - start], output[start:])
        return words[:size]

    return generate_words


def _encode_label(label: str | int) -> bytes:
    """Encode type, length and content, so that ("ab", "c") differs from ("a", "bc") and 1 from "1"."""
    if isinstance(label, str):
        kind, content = b"s", label.encode("utf-8", "surrogatepass")
    elif isinstance(label, int | np.integer):
        kind, content = b"i", b"%d" % label
    else:
        raise ValueError(f"a label must be a string or an integer, got {label!r}")
    return kind + len(content).to_bytes(8, "little") + content

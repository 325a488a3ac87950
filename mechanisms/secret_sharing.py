"""Shamir's secret sharing of 32-byte secrets."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

from dpxfin.spec import implements

SECRET_BYTES = 32
SHARE_BYTES = 33
FIELD_PRIME = 2**256 + 297  # the smallest prime above every secret


@implements("DDP-3")
def split_secret(secret: bytes, *, share_count: int, threshold: int) -> list[bytes]:
    """Split a secret so that any `threshold` shares recover it, and fewer reveal nothing.

    Args:
        secret: 32 bytes.
        share_count: The number of shares.
        threshold: The number of shares that recover the secret, from 1 to `share_count`.

    Returns:
        The shares. The one at index i is the value of a random polynomial at i + 1.

    Raises:
        ValueError: If `secret` has another length, or `threshold` is out of range.

    >>> shares = split_secret(bytes(32), share_count=5, threshold=2)
    >>> recover_secret({1: shares[1], 4: shares[4]}) == bytes(32)
    True
    """
    if len(secret) != SECRET_BYTES:
        raise ValueError(f"secret must have {SECRET_BYTES} bytes, got {len(secret)}")
    if not 1 <= threshold <= share_count:
        raise ValueError(f"threshold must be in [1, {share_count}], got {threshold}")
    coefficients = [*(secrets.randbelow(FIELD_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for point in range(1, share_count + 1):
        value = 0
        for coefficient in coefficients:
            value = value * point + coefficient
        shares.append((value % FIELD_PRIME).to_bytes(SHARE_BYTES))
    return shares


@implements("DDP-3")
def recover_secret(shares: Mapping[int, bytes]) -> bytes:
    """Recover a secret from at least the threshold's number of `shares`, keyed by their index.

    Too few shares, or a wrong one, give a wrong secret without an error.
    """
    weights = _compute_lagrange_weights(tuple(shares))
    value = sum(weight * int.from_bytes(share) for weight, share in zip(weights, shares.values(), strict=True))
    return (value % FIELD_PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(maxsize=4)  # all secrets of a sum are recovered from the same holders
def _compute_lagrange_weights(indices: tuple[int, ...]) -> tuple[int, ...]:
    weights = []
    for index in indices:
        other_indices = [other for other in indices if other != index]
        denominator = math.prod(other - index for other in other_indices)
        weights.append(
            math.prod(other + 1 for other in other_indices) * pow(denominator, -1, FIELD_PRIME) % FIELD_PRIME
        )
    return tuple(weights)

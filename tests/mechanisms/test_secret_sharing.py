from itertools import combinations

import pytest
import sympy

from dpxfin.mechanisms.secret_sharing import FIELD_PRIME, recover_secret, split_secret
from dpxfin.spec import verifies

SECRETS = [bytes(32), b"\xff" * 32, bytes(range(32))]


def test_field_is_the_smallest_prime_above_every_secret():
    assert sympy.nextprime(2**256) == FIELD_PRIME


@verifies("DDP-3")
@pytest.mark.parametrize("secret", SECRETS)
def test_exactly_the_threshold_recovers_the_secret(secret):
    shares = dict(enumerate(split_secret(secret, share_count=6, threshold=4)))
    for size in range(1, 7):
        for indices in combinations(shares, size):
            assert (recover_secret({index: shares[index] for index in indices}) == secret) == (size >= 4)


@verifies("DDP-3")
def test_shares_are_fresh_each_time():
    first, second = (split_secret(bytes(32), share_count=3, threshold=2) for _ in range(2))
    assert len({*first, *second}) == 6


@pytest.mark.parametrize(("secret", "threshold"), [(bytes(31), 2), (bytes(32), 0), (bytes(32), 4)])
def test_invalid_arguments_are_rejected(secret, threshold):
    with pytest.raises(ValueError, match=r"secret must have|threshold must be"):
        split_secret(secret, share_count=3, threshold=threshold)

import hmac
import os
import subprocess
import sys

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dpxfin.mechanisms import keyed_generator, new_key, secure_generator
from dpxfin.mechanisms.randomness import expand_key, generate_random_words, open_word_stream
from dpxfin.spec import verifies


@verifies("MEC-1")
def test_stream_is_aes_counter_mode_under_derived_key():
    key = new_key(seed=1)
    derived = hmac.digest(key, b"s" + (5).to_bytes(8, "little") + b"noise", "sha256")[:16]
    counters = b"".join(i.to_bytes(16, "little") for i in range(100))
    expected = Cipher(algorithms.AES(derived), modes.ECB()).encryptor().update(counters)
    assert keyed_generator(key, "noise").bit_generator.random_raw(200).astype("<u8").tobytes() == expected


@verifies("MEC-1")
def test_similar_labels_name_different_streams():
    lists = [(), ("",), ("", ""), ("ab", "c"), ("a", "bc"), ("abc",), (1,), ("1",), (-1,), (1, 2), (12,), (2, 1)]
    assert len({keyed_generator(new_key(0), *labels).bytes(16) for labels in lists}) == len(lists)


@verifies("MEC-1")
@pytest.mark.parametrize("size", [0, 1, 2**14, 40_001])
def test_random_words_are_aes_counter_mode_under_fresh_key(size):
    key = np.random.default_rng(0).bytes(32)
    counters = b"".join(index.to_bytes(16, "big") for index in range(size // 2 + 1))
    expected = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)[: 8 * size]
    assert generate_random_words(size, np.random.default_rng(0)).tobytes() == expected


def test_only_seeded_keys_repeat():
    assert new_key(0) == new_key(0) != new_key(1)
    assert len(new_key(0)) == len(new_key()) == 32
    assert new_key() != new_key()
    assert secure_generator().bytes(16) != secure_generator().bytes(16)


@pytest.mark.parametrize(
    "call", [lambda: new_key(-1), lambda: keyed_generator(b"short"), lambda: keyed_generator(new_key(), 0.5)]
)
def test_invalid_seeds_keys_and_labels_are_rejected(call):
    with pytest.raises(ValueError):
        call()


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_process_draws_independent_noise():
    draws = run_python(
        "import os\n"
        "from dpxfin.mechanisms import gaussian_mechanism\n"
        "gaussian_mechanism(0.0, noise_std=1.0)\n"
        "if os.fork(): os.wait()\n"
        "print(gaussian_mechanism(0.0, noise_std=1.0))"
    )
    assert len(set(draws)) == 2


def test_import_loads_neither_torch_nor_pandas():
    assert not {"torch", "pandas"} & set(run_python("import sys, dpxfin.mechanisms; print(*sys.modules)"))


@verifies("MEC-1")
def test_labels_are_encoded_as_type_length_and_content():
    encoded = b"i\x03\0\0\0\0\0\0\0-12" + b"s\x03\0\0\0\0\0\0\0\xed\xa0\x80"
    derived = hmac.digest(new_key(1), encoded, "sha256")[:16]
    expected = Cipher(algorithms.AES(derived), modes.ECB()).encryptor().update(bytes(16))
    assert keyed_generator(new_key(1), -12, "\ud800").bit_generator.random_raw(2).astype("<u8").tobytes() == expected


@verifies("MEC-1")
def test_word_stream_continues_across_calls():
    generate_words = open_word_stream(bytes(32))
    words = np.concatenate([generate_words(size) for size in (3, 0, 20_001, 4)])
    assert words.tolist() == expand_key(bytes(32), 20_008).tolist()

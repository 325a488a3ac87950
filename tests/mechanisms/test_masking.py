"""The secure sum, with an honest coordinator and with coordinators that deviate from the protocol."""

from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.testing import assert_array_equal
from scipy import stats

from dpxfin.mechanisms.masking import MAX_TOTAL, MaskingError, MaskingParticipant, SumContext, unmask_total
from dpxfin.mechanisms.secret_sharing import recover_secret
from dpxfin.spec import verifies

NAMES = "abcdef"
KEYS = {name: Ed25519PrivateKey.generate() for name in NAMES}
CONTEXT = SumContext("run/step", {name: key.public_key() for name, key in KEYS.items()}, threshold=4)
VALUES = {name: np.array([index, -(2**50) - index, 0]) for index, name in enumerate(NAMES)}


class Attempt:
    """An honest coordinator. Each stage takes the names of the banks that respond to it."""

    def __init__(self, context=CONTEXT, names=NAMES):
        self.banks = {name: MaskingParticipant(name, KEYS[name], context) for name in names}
        self.advertisements = {name: bank.advertise_keys() for name, bank in self.banks.items()}

    def share_secrets(self, names=NAMES):
        self.ciphertexts = {name: self.banks[name].share_secrets(self.advertisements) for name in names}
        return self

    def get_ciphertexts(self, recipient):
        return {sender: sent[recipient] for sender, sent in self.ciphertexts.items() if sender != recipient}

    def mask_inputs(self, names=NAMES, values=VALUES):
        self.inputs, self.signatures = {}, {}
        for name in names:
            self.banks[name].accept_shares(self.get_ciphertexts(name))
            self.inputs[name], self.signatures[name] = self.banks[name].mask_input(values[name])
        return self

    def confirm_survivors(self, names=NAMES):
        self.confirmations = {name: self.banks[name].confirm_survivors(self.signatures, 3) for name in names}
        return self

    def reveal_shares(self, names=NAMES):
        self.revealed = {name: self.banks[name].reveal_shares(self.confirmations) for name in names}
        return self

    def unmask_total(self):
        advertisements = {name: self.advertisements[name] for name in self.ciphertexts}
        return unmask_total(CONTEXT, advertisements, self.inputs, self.revealed)


def select_items(messages, names):
    return {name: messages[name] for name in names}


@verifies("DDP-4")
@pytest.mark.parametrize(
    "stages",
    [
        (NAMES, NAMES, NAMES, NAMES),
        ("abcde", "abcde", "abcde", "abcde"),
        (NAMES, "acdf", "acdf", "acdf"),
        ("bcdef", "bcde", "bcde", "bcde"),
        (NAMES, NAMES, "abcde", "bcde"),
    ],
)
def test_total_is_exact_whenever_banks_drop_out(stages):
    sharing, sending, confirming, revealing = stages
    attempt = Attempt().share_secrets(sharing).mask_inputs(sending).confirm_survivors(confirming)
    assert_array_equal(attempt.reveal_shares(revealing).unmask_total(), sum(VALUES[name] for name in sending))


@verifies("DDP-4")
def test_masked_input_is_uniform():
    """Fails wrongly with probability 1e-9."""
    attempt = Attempt().share_secrets().mask_inputs("a", {"a": np.zeros(20_000, dtype=np.int64)})
    assert stats.chisquare(np.bincount(attempt.inputs["a"].view(np.uint8))).pvalue > 1e-9


@verifies("DDP-4")
def test_coordinator_learns_only_the_seed_of_a_survivor_and_only_the_mask_key_of_a_dropout():
    attempt = Attempt().share_secrets().mask_inputs("abcde").confirm_survivors("abcde").reveal_shares("abcde")
    for name, bank in attempt.banks.items():
        secret = recover_secret({NAMES.index(holder): shares[name] for holder, shares in attempt.revealed.items()})
        assert secret == (bank._mask_key.private_bytes_raw() if name == "f" else bank._seed)


@verifies("DDP-4")
def test_every_stage_fails_closed_below_the_threshold():
    with pytest.raises(MaskingError, match="3 banks advertised keys, but the threshold of the secure sum is 4"):
        Attempt(names="abc").share_secrets("a")
    with pytest.raises(MaskingError, match="3 banks shared their secrets"):
        Attempt().share_secrets("abc").mask_inputs("a")
    with pytest.raises(MaskingError, match="3 banks sent a masked input"):
        Attempt().share_secrets().mask_inputs("abc").confirm_survivors("a")
    with pytest.raises(MaskingError, match="3 banks confirmed the survivors"):
        Attempt().share_secrets().mask_inputs().confirm_survivors("abc").reveal_shares("a")
    with pytest.raises(MaskingError, match="3 banks revealed their shares"):
        Attempt().share_secrets().mask_inputs().confirm_survivors().reveal_shares("abc").unmask_total()


@verifies("DDP-4")
def test_lying_about_a_dropout_to_some_banks_confirms_neither_set():
    attempt = Attempt().share_secrets().mask_inputs()
    views = dict.fromkeys("abc", "abcde") | dict.fromkeys("def", NAMES)
    confirmations = {
        name: attempt.banks[name].confirm_survivors(select_items(attempt.signatures, view), 3)
        for name, view in views.items()
    }
    for bank in attempt.banks.values():
        with pytest.raises(MaskingError, match="survivors signature"):
            bank.reveal_shares(confirmations)


@verifies("DDP-4")
def test_bank_confirms_only_one_set_and_then_reveals_nothing():
    attempt = Attempt().share_secrets().mask_inputs().confirm_survivors()
    with pytest.raises(MaskingError, match="repeated"):
        attempt.banks["a"].confirm_survivors(select_items(attempt.signatures, "abcd"), 3)
    with pytest.raises(MaskingError, match="follows an error"):
        attempt.reveal_shares("a")


@verifies("DDP-4")
def test_bank_that_is_listed_as_dropped_does_not_confirm():
    attempt = Attempt().share_secrets().mask_inputs()
    with pytest.raises(MaskingError, match="listed as dropped"):
        attempt.banks["f"].confirm_survivors(select_items(attempt.signatures, "abcde"), 3)


@verifies("DDP-4")
def test_bank_that_sent_no_input_cannot_be_counted_as_a_survivor():
    attempt = Attempt().share_secrets().mask_inputs("abc")
    with pytest.raises(MaskingError, match="input signature of 'd'"):
        attempt.banks["a"].confirm_survivors(attempt.signatures | {"d": attempt.signatures["c"]}, 3)


@verifies("DDP-4")
def test_different_advertisements_are_detected():
    attempt = Attempt().share_secrets("bcde")
    attempt.ciphertexts["a"] = attempt.banks["a"].share_secrets(select_items(attempt.advertisements, "abcde"))
    for name in "ab":
        with pytest.raises(MaskingError, match="belong to other participants"):
            attempt.mask_inputs(name)


@verifies("DDP-4")
def test_different_sets_of_mask_partners_are_detected():
    attempt = Attempt().share_secrets().mask_inputs("bcdef")
    attempt.banks["a"].accept_shares(select_items(attempt.get_ciphertexts("a"), "bcd"))
    _, attempt.signatures["a"] = attempt.banks["a"].mask_input(VALUES["a"])
    for name in "ab":
        with pytest.raises(MaskingError, match="input signature"):
            attempt.confirm_survivors(name)


@verifies("DDP-4")
@pytest.mark.parametrize("name", ["b", "unknown"])
def test_substituted_keys_are_rejected(name):
    attempt = Attempt()
    attempt.advertisements[name] = MaskingParticipant(name, Ed25519PrivateKey.generate(), CONTEXT).advertise_keys()
    with pytest.raises(MaskingError, match="not signed for this sum"):
        attempt.share_secrets("a")


@verifies("DDP-4")
@pytest.mark.parametrize("context", [replace(CONTEXT, label="run/other"), replace(CONTEXT, threshold=5)])
def test_keys_from_another_request_or_threshold_are_rejected(context):
    attempt = Attempt()
    attempt.advertisements["b"] = Attempt(context).advertisements["b"]
    with pytest.raises(MaskingError, match="not signed for this sum"):
        attempt.share_secrets("a")


@verifies("DDP-4")
def test_messages_of_an_earlier_attempt_are_rejected():
    earlier = Attempt().share_secrets().mask_inputs().confirm_survivors()
    with pytest.raises(MaskingError, match="missing or were replaced"):
        Attempt().banks["a"].share_secrets(earlier.advertisements)
    with pytest.raises(MaskingError, match="forged"):
        Attempt().share_secrets().banks["a"].accept_shares(earlier.get_ciphertexts("a"))
    with pytest.raises(MaskingError, match="input signature"):
        Attempt().share_secrets().mask_inputs().banks["a"].confirm_survivors(earlier.signatures, 3)
    with pytest.raises(MaskingError, match="survivors signature"):
        Attempt().share_secrets().mask_inputs().confirm_survivors().banks["a"].reveal_shares(earlier.confirmations)


@verifies("DDP-5")
def test_wrong_share_is_detected():
    attempt = Attempt().share_secrets().mask_inputs().confirm_survivors().reveal_shares()
    attempt.revealed["a"]["b"] = bytes(33)
    with pytest.raises(MaskingError, match="masks do not cancel"):
        attempt.unmask_total()


@verifies("DDP-5")
@pytest.mark.parametrize("sign", [1, -1])
def test_total_beyond_the_range_is_detected(sign):
    def compute_total(value):
        values = dict.fromkeys(NAMES, np.zeros(3, dtype=np.int64)) | {"a": np.array([0, sign * value, 0])}
        return Attempt().share_secrets().mask_inputs(values=values).confirm_survivors().reveal_shares().unmask_total()

    assert compute_total(MAX_TOTAL)[1] == sign * MAX_TOTAL
    with pytest.raises(MaskingError, match="wrapped around"):
        compute_total(MAX_TOTAL + 1)

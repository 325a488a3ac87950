"""Each rejection names the parameter or the line, the cause and, where there is one, the remedy."""

import json
from functools import partial

import pytest

from dpxfin import accounting
from dpxfin.accounting import Approximate, Gaussian, Ledger, LedgerError, Pure, Reservation, parse_ledger

EVENT = Gaussian(noise_multiplier=1.0)
RUN = Reservation("run", "transaction", True, 1.0, 1e-8, (EVENT,))
HEADER = Ledger(None, "bank").text()
FILTER = accounting.RdpFilter(epsilon=3.0, delta=0.125, order=2)
VALID_CALLS = {
    "dpsgd": lambda sample_rate=1, noise_multiplier=1, steps=1: accounting.dpsgd_epsilon(
        sample_rate=sample_rate, schedule=[(noise_multiplier, steps)], delta=0.1
    ),
    "attack": partial(accounting.best_attack_tpr, [], false_positive_rate=0.1),
    "calibrate": partial(
        accounting.calibrate_noise, lambda noise: [Gaussian(noise_multiplier=noise)], epsilon=1, delta=0.1
    ),
    "delta": partial(accounting.gaussian_delta, mu=1, epsilon=1),
    "noise": partial(accounting.gaussian_noise_std, epsilon=1, delta=0.1, sensitivity=1),
    "filter": partial(accounting.RdpFilter, epsilon=3, delta=0.125, spent=0, order=2),
    "plan": lambda count=1: accounting.epsilon_of([EVENT.model_copy(update={"count": count})], delta=0.1),
}


def charge_once(run, step, event):
    ledger = Ledger(None, "bank")
    ledger.reserve(RUN)
    ledger.charge(run, step, event, "")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (call, name)
        for call, names in {
            "dpsgd": "sample_rate noise_multiplier steps",
            "attack": "false_positive_rate",
            "calibrate": "epsilon delta",
            "delta": "mu epsilon",
            "noise": "epsilon delta sensitivity",
            "filter": "epsilon delta spent order",
            "plan": "count",
        }.items()
        for name in names.split()
    ],
)
def test_invalid_argument_is_rejected_by_name(call, name):
    VALID_CALLS[call]()
    with pytest.raises(ValueError, match=f"^{name} must "):
        VALID_CALLS[call](**{name: -1})


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: accounting.dpsgd_epsilon(sample_rate=1, schedule=1, delta=0.1), "^schedule must be a list of"),
        (lambda: accounting.epsilon_of(["text"], delta=0.1), "^expected an event .* got a str$"),
        (lambda: VALID_CALLS["noise"](delta=1e-9, sensitivity=1e308), "^the noise for this epsilon, delta and"),
        (
            lambda: accounting.calibrate_noise(lambda noise: [EVENT], epsilon=0.1, delta=1e-5),
            r"^no noise multiplier up to 1e\+09 fits epsilon 0.1 at delta 1e-05: raise epsilon or delta",
        ),
        (lambda: FILTER.spend(EVENT.with_count(9)), "count=9.* would exceed epsilon 3: add noise"),
        (lambda: FILTER.spend(Approximate(epsilon=1, delta=0)), "^an RDP filter cannot take an Approximate event"),
        (lambda: accounting.rdp_curve([], orders="1" * 90), f"got {'1' * 80}$"),
        (lambda: Reservation("run", "unit", True, None, 0, ()), r"error, a run with a guarantee must reserve"),
        (lambda: Ledger(None, "bank").reserve(RUN, limit=(-1, 0)), r"^limit\[0\] must"),
        (lambda: Ledger(None, "bank").reserve(RUN, limit=(0, 2)), r"^limit\[1\] must"),
        (lambda: charge_once("run", "first", Pure(epsilon=1)), "^step 'first' of run 'run' at bank 'bank' exceeds"),
    ],
)
def test_rejection_states_cause(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call()


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("", "^file, line 1: the ledger is truncated"),
        (HEADER + "{", "^file, line 2: the ledger is truncated"),
        ("\n" * (2**24 + 1), "^file: a ledger may hold at most 16 MiB"),
        (" " * 2**16 + "\n", "^file, line 1: a line may hold at most 64 KiB"),
        (" " * (2**16 - 1) + "\n", "^file, line 1: not a JSON object with a hash"),
        (HEADER * 2, "^file, line 2: it does not follow the line before"),
        (HEADER.replace(':"bank"', ':"edited"'), "^file, line 1: it does not match its hash"),
        (HEADER.replace('"format":1', '"format":2'), r"not a valid entry \(header.format: Input should be 1\)$"),
        (json.dumps(json.loads(HEADER) | {"x" * 300: 1}) + "\n", r"not a valid entry \(header.x{193}\)$"),
    ],
    ids=range(9),
)
def test_invalid_ledger_is_rejected_with_line_and_cause(text, pattern):
    with pytest.raises(LedgerError, match=pattern):
        parse_ledger(text, source="file")

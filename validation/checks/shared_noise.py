"""Checks of shared noise: audits of the total, the invariant of the shares, and coordinators that cheat."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import NDArray

from dpxfin import accounting
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import Request, RequestRejectedError, TrainRequest
from dpxfin.federation.plan import make_plan
from dpxfin.federation.responses import ResponseLostError
from dpxfin.federation.settings import ModelName, TrainingSettings
from dpxfin.federation.shared_totals import TOTAL_NAME, SummedBanks, Total
from dpxfin.federation.simulation import LocalBanks, train_federation
from dpxfin.mechanisms.masking import MaskingError, MaskingParticipant, SumContext
from dpxfin.mechanisms.shared_noise import to_fixed_point
from dpxfin.models.sgd.network import Network
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.checks.canaries import Game, create_one_hot_encoding
from dpxfin.validation.checks.recording import RecordingNoiseSource, create_bank, create_noise_source, draw_seed
from dpxfin.validation.checks.result import Check, judge_check
from dpxfin.validation.checks.toy_tables import generate_banks

type Coalition = Literal["none", "all_but_h", "all_others"]

MIN_HONEST_BANKS = 4
# For each coalition: the number of banks, how many of them do not collude, and its name in a title.
COALITIONS: dict[Coalition, tuple[int, int, str]] = {
    "none": (MIN_HONEST_BANKS, MIN_HONEST_BANKS, "no bank"),
    "all_but_h": (2 * MIN_HONEST_BANKS, MIN_HONEST_BANKS, "all but H banks"),
    "all_others": (MIN_HONEST_BANKS, 1, "every other bank"),
}
_SLOT_COUNT = 1000


@dataclass(frozen=True)
class _ColludingBanks(LocalBanks):
    """Banks of which all but the first `honest_count` disclose their shares, which the coordinator subtracts."""

    honest_count: int = 1

    def request_total(self, request: Request) -> Total:
        shares = np.array([bank.compute_share(request) for bank in self.banks])
        return Total(shares.sum(axis=0) - shares[self.honest_count :].sum(axis=0), self.names)


@implements("VAL-20")
def create_shared_noise_game(coalition: Coalition, device: str) -> Game:
    """Create the game of one gradient sum on `device`, in which `coalition` colludes with the coordinator."""
    (bank_count, honest_count, description), delta = COALITIONS[coalition], 1e-5
    settings = TrainingSettings.model_validate(
        {"model": "logistic", "rounds": 1, "local_steps": 1, "sample_rate": 1, "device": device}
        | {"min_honest_banks": MIN_HONEST_BANKS, "noise_multiplier": 2.0 if honest_count == 1 else 1.0}
    )
    plan = make_plan(settings, (1,))
    reservation = plan.create_reservation("audit")
    round_event = (reservation.remove_assumption() if honest_count == 1 else reservation).events[0]
    request = TrainRequest(0, np.zeros(_SLOT_COUNT + 1), create_one_hot_encoding(_SLOT_COUNT), 1, (1, 1), 1, 1)

    def play(present: NDArray[np.bool_], rng: np.random.Generator) -> Vector:
        canaries = np.flatnonzero(present).astype(np.float32)[:, None]
        tables = [canaries, *[canaries[:0]] * (bank_count - 1)]
        banks = [
            create_bank(BankRows(rows, np.ones(len(rows), bool), None), plan, create_noise_source(rng))
            for rows in tables
        ]
        summed = SummedBanks(
            _ColludingBanks(banks, honest_count=honest_count), plan, lambda width: Network(width, ()), "float32"
        )
        return summed.request_round({TOTAL_NAME: request})[TOTAL_NAME][:-1] / settings.clip_norm

    return Game(
        f"audits.shared_noise.{coalition}",
        f"Canaries through a total with shared noise, when {description} colludes",
        f"{bank_count} banks share the noise with H = {MIN_HONEST_BANKS}, and the first holds the canaries. The "
        "attacker sees the total less the shares of the colluding banks, and guesses from each canary's weight. The "
        "claim is the ledger's event for that case. The bound assumes Gaussian-shaped noise.",
        ("VAL-20", "DDP-1", "DDP-6"),
        accounting.epsilon_of([round_event], delta=delta).epsilon,
        delta,
        _SLOT_COUNT,
        play,
    )


@implements("VAL-21")
def check_shares(rng: np.random.Generator, *, model: ModelName, device: str) -> Check:
    """Observe every share of a whole run of `model` on `device`, with rows and noise drawn from `rng`."""
    settings = TrainingSettings.model_validate(
        {"model": model, "rounds": 2, "local_steps": 3, "min_honest_banks": MIN_HONEST_BANKS, "device": device}
    )
    source, problems, share_counts = RecordingNoiseSource(draw_seed(rng)), set[str](), Counter[tuple[str, str]]()

    class ObservedBanks(LocalBanks):
        def request_total(self, request: Request) -> Total:
            shares = [self._observe_share(bank, request) for bank in self.banks]
            return Total(np.sum(shares, axis=0), self.names)

        def _observe_share(self, bank: Bank, request: Request) -> Vector:
            with suppress(RequestRejectedError):
                share = bank.respond(request)
                problems.add(f"{request.step} can leave outside a sum")
                return share
            share, key = bank.compute_share(request), (bank.name, request.step)
            share_counts[key] += 1
            problems.update(_find_share_problems(bank, request, share, share_counts[key], source))
            with suppress(ResponseLostError):
                bank.compute_share(request)
                problems.add(f"a share of {request.step} is served twice")
            return share

    tables = generate_banks(rng, row_count=300, column_count=3)
    train_federation(tables, settings, noise_source=source, intercept=lambda local: ObservedBanks(local.banks))
    return Check(
        f"conduct.shares.{model}",
        f"Every share of a run with shared noise: {model}",
        judge_check(failed=bool(problems), conclusive=bool(share_counts)),
        f"{'; '.join(sorted(problems)[:3])}." if problems else f"All {share_counts.total()} shares meet the invariant.",
        "Each share must be the output of one noise call, whose H copies reach the noise that the ledger charged. The "
        "bank must refuse to send it outside a sum, and to send it again.",
        ("VAL-21", "DDP-1", "DDP-7"),
    )


def _find_share_problems(
    bank: Bank, request: Request, share: Vector, share_count: int, source: RecordingNoiseSource
) -> Iterator[str]:
    calls = source.get_calls(("bank", bank.name, request.step))
    if len(calls) != share_count or not np.array_equal(calls[-1].outputs, to_fixed_point(share)):
        yield f"a share of {request.step} is not the output of exactly one noise call"
    event, ledger = bank.get_event(request), bank.response_store.ledger
    if not isinstance(event, accounting.Gaussian | accounting.PoissonGaussian):
        yield f"{request.step} is not charged as shared noise"
    elif ledger.get_charged_digest(bank.response_store.run, request.step) != "masked":
        yield f"{request.step} is not charged, or its ledger entry holds a hash of the share"
    elif (
        sum((call.sensitivity / call.noise_std) ** 2 for call in calls)
        > MIN_HONEST_BANKS * event.count / event.noise_multiplier**2
    ):
        yield f"the shares of {request.step} have less noise than was charged"


@implements("VAL-21")
def check_cheating_coordinators() -> Check:
    """Run the secure sum against coordinators that deviate from it. Each must be stopped before shares are revealed."""
    attacks: dict[str, Callable[[], object]] = {
        "substitutes a key": lambda: _run_sum(is_key_substituted=True),
        "sums fewer banks than the threshold": lambda: _run_sum(survivors={"a": "ab", "b": "ab"}),
        "tells some banks that another dropped out": lambda: _run_sum(
            survivors={"a": "abc", "b": "abc", "c": "abcd", "d": "abcd"}
        ),
    }
    successes = []
    for description, run_attack in attacks.items():
        with suppress(MaskingError):
            run_attack()
            successes.append(description)
    return Check(
        "conduct.secure_sum",
        "The secure sum against a coordinator that cheats",
        judge_check(failed=bool(successes), conclusive=len(_run_sum()) == 4),
        f"Banks reveal secret shares to a coordinator that {', or '.join(successes)}."
        if successes
        else f"All {len(attacks)} attacks are stopped, and an honest coordinator completes the sum.",
        "Four banks with a threshold of three run the shipped protocol. The coordinator " + ", or ".join(attacks) + ".",
        ("VAL-21", "DDP-4"),
    )


def _run_sum(*, is_key_substituted: bool = False, survivors: dict[str, str] | None = None) -> list[dict[str, bytes]]:
    """Return the revealed shares. `survivors` maps each bank that is asked to the set that it is shown."""
    keys = {name: Ed25519PrivateKey.generate() for name in "abcd"}
    context = SumContext("validation", {name: key.public_key() for name, key in keys.items()}, threshold=3)
    if is_key_substituted:
        keys["d"] = Ed25519PrivateKey.generate()
    banks = {name: MaskingParticipant(name, key, context) for name, key in keys.items()}
    advertisements = {name: bank.advertise_keys() for name, bank in banks.items()}
    ciphertexts = {name: bank.share_secrets(advertisements) for name, bank in banks.items()}
    signatures = {}
    for name, bank in banks.items():
        bank.accept_shares({sender: sent[name] for sender, sent in ciphertexts.items() if sender != name})
        _, signatures[name] = bank.mask_input(np.zeros(1, np.int64))
    confirmations = {
        name: banks[name].confirm_survivors({survivor: signatures[survivor] for survivor in view}, 1)
        for name, view in (survivors or dict.fromkeys(banks, "abcd")).items()
    }
    return [banks[name].reveal_shares(confirmations) for name in confirmations]

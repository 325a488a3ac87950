"""Canary audits of the shipped training code. A canary is a unit whose whole influence falls on one coordinate.

A `Game` says how canaries are planted and scored, so another unit or model needs only a new game.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin import accounting
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.attacks.bounds import bound_epsilon_from_one_run, bound_mu_from_trials
from dpxfin.validation.checks.audit_result import PrivacyClaim
from dpxfin.validation.checks.result import Check

_MIN_ONE_RUN_FRACTION = 0.1  # a one-run bound is loose; below this fraction of the claim the attack has failed


@dataclass(frozen=True)
class Game(PrivacyClaim):
    """A membership game against code that claims (`epsilon`, `delta`).

    Attributes:
        slots: The number of positions that can hold a canary.
        play: Maps the mask of present canaries and a generator to a score for each slot. For repeated trials the
            scores are in units of the sensitivity: 1 with a canary and 0 without, plus noise.
    """

    slots: int
    play: Callable[[NDArray[np.bool_], np.random.Generator], Vector]


@implements("VAL-6")
def repeated_trials_audit(game: Game, rng: np.random.Generator, *, trials: int, false_alarm_rate: float) -> Check:
    """Audit a Gaussian step without sampling. Half of the slots hold a canary, and each slot is a trial.

    Args:
        game: The game.
        rng: The generator that `game.play` gets.
        trials: The minimum number of trials with a canary, and of trials without one.
        false_alarm_rate: The largest probability with which a true claim may fail.

    Returns:
        A check that fails if the lower bound on ε exceeds the claim.
    """
    present = np.arange(game.slots) < game.slots // 2
    repetition_count = -(-trials // int(present.sum()))
    guesses = np.array([game.play(present, rng) > 0.5 for _ in range(repetition_count)])
    with_canary = guesses[:, present]
    without_canary = guesses[:, ~present].ravel()[: with_canary.size]
    mu = bound_mu_from_trials(
        false_positives=int(without_canary.sum()),
        false_negatives=int((~with_canary).sum()),
        trials=with_canary.size,
        error_rate=false_alarm_rate,
    )
    bound = accounting.gaussian_epsilon(mu=mu, delta=game.delta)
    return game.evaluate_bound(bound, f"Over {with_canary.size:,} trials a side", false_alarm_rate, formulas=("AUD-2",))


@implements("VAL-7")
def one_run_audit(game: Game, rng: np.random.Generator, *, false_alarm_rate: float) -> Check:
    """Audit any mechanism in one run, by guessing on the highest and the lowest twentieth of the scores.

    Args:
        game: The game.
        rng: Chooses the canaries, and is passed to `game.play`.
        false_alarm_rate: The largest probability with which a true claim may fail.

    Returns:
        A check that fails if the lower bound on ε exceeds the claim.
    """
    present, guess_count = rng.random(game.slots) < 0.5, game.slots // 20
    ranked = present[np.argsort(game.play(present, rng))]
    correct_count = int(ranked[-guess_count:].sum() + (~ranked[:guess_count]).sum())
    bound = bound_epsilon_from_one_run(
        canaries=game.slots,
        guesses=2 * guess_count,
        correct=correct_count,
        delta=game.delta,
        error_rate=false_alarm_rate,
    )
    evidence = f"With {correct_count:,} of {2 * guess_count:,} guesses correct among {game.slots:,} canaries"
    return game.evaluate_bound(
        bound, evidence, false_alarm_rate, formulas=("AUD-3",), min_fraction=_MIN_ONE_RUN_FRACTION
    )


def create_one_hot_encoding(slot_count: int) -> Encoding:
    """Create the encoding that gives each canary its own model input.

    Args:
        slot_count: Number of model inputs.

    Returns:
        An encoding that maps a first raw feature of i to a large value of input i, and to 0 in all others.
    """
    slots = np.arange(slot_count)
    shapes = np.stack(np.broadcast_arrays(slots - 1, 1, slots + 1, 0, 100)).astype(np.float32)
    return Encoding(np.zeros(slot_count, dtype=np.int64), shapes)

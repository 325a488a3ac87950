"""Lower bounds on ε from the score of a guessing game. An audit can refute a claim, never prove it.

Each bound exceeds the true value with probability at most `error_rate`. The bounds on μ assume a Gaussian-shaped
trade-off curve; `dpxfin.accounting.gaussian_epsilon` turns them into ε.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special, stats

from dpxfin.mechanisms import require_count, require_rate
from dpxfin.spec import implements

_SEARCH_LIMIT = 64.0  # beyond what any feasible number of guesses can show, for ε or μ
_SEARCH_TOLERANCE = 1e-6


@implements("AUD-1")
def bound_epsilon_from_trials(
    *, false_positives: int, false_negatives: int, trials: int, delta: float, error_rate: float = 0.05
) -> float:
    """Compute a lower bound on any mechanism's ε from repeated runs with and without one record.

    Args:
        false_positives: The number of wrong guesses among the runs without the record.
        false_negatives: The number of wrong guesses among the runs with it.
        trials: The number of independent runs on each side.
        delta: The δ at which to bound ε.
        error_rate: The probability that the bound exceeds the true value.

    Raises:
        ValueError: A count exceeds its total, or a rate is out of range.

    >>> round(bound_epsilon_from_trials(false_positives=0, false_negatives=0, trials=1000, delta=0.0), 1)
    5.6
    """
    delta = require_rate("delta", delta)
    false_positive_rate, false_negative_rate = _bound_error_rates(false_positives, false_negatives, trials, error_rate)
    return math.log(
        max(
            1.0,
            (1.0 - delta - false_positive_rate) / false_negative_rate,
            (1.0 - delta - false_negative_rate) / false_positive_rate,
        )
    )


@implements("AUD-2")
def bound_mu_from_trials(*, false_positives: int, false_negatives: int, trials: int, error_rate: float = 0.05) -> float:
    """Compute a lower bound on μ, the sensitivity over the noise standard deviation, from repeated runs.

    Args:
        false_positives: The number of wrong guesses among the runs without the record.
        false_negatives: The number of wrong guesses among the runs with it.
        trials: The number of independent runs on each side.
        error_rate: The probability that the bound exceeds the true value.

    Raises:
        ValueError: A count exceeds its total, or a rate is out of range.
    """
    false_positive_rate, false_negative_rate = _bound_error_rates(false_positives, false_negatives, trials, error_rate)
    return max(0.0, float(-special.ndtri(false_positive_rate) - special.ndtri(false_negative_rate)))


@implements("AUD-3")
def bound_epsilon_from_one_run(
    *, canaries: int, guesses: int, correct: int, delta: float, error_rate: float = 0.05
) -> float:
    """Compute a lower bound on any mechanism's ε from one run with many canaries.

    Args:
        canaries: The number of canaries, each included independently with probability 1/2.
        guesses: The number of guesses. Fix it beforehand, or divide `error_rate` by the number of values tried.
        correct: The number of correct guesses.
        delta: The δ at which to bound ε.
        error_rate: The probability that the bound exceeds the true value.

    Raises:
        ValueError: A count exceeds its total, or a rate is out of range.

    >>> round(bound_epsilon_from_one_run(canaries=100, guesses=100, correct=75, delta=0.0), 3)
    0.702
    """
    _require_game(canaries, guesses, correct, error_rate)
    delta = require_rate("delta", delta)
    shortfalls = np.arange(1, correct + 1)

    def is_rejected(epsilon: float) -> bool:
        accuracy = special.expit(epsilon)
        gained = stats.binom.pmf(correct - shortfalls, guesses, accuracy).cumsum()  # S(v - i) - S(v)
        slack = 2.0 * canaries * delta * np.max(gained / shortfalls, initial=0.0)
        return bool(stats.binom.sf(correct - 1, guesses, accuracy) + slack <= error_rate)

    return _find_largest_rejected(is_rejected)


@implements("AUD-4")
def bound_mu_from_one_run(*, canaries: int, guesses: int, correct: int, error_rate: float = 0.05) -> float:
    """Compute a lower bound on μ from one run. It can overstate ε for Laplace, geometric or subsampled mechanisms.

    Args:
        canaries: The number of canaries, each included independently with probability 1/2.
        guesses: The number of guesses. Fix it beforehand, or divide `error_rate` by the number of values tried.
        correct: The number of correct guesses.
        error_rate: The probability that the bound exceeds the true value.

    Raises:
        ValueError: A count exceeds its total, or a rate is out of range.
    """
    _require_game(canaries, guesses, correct, error_rate)

    def is_rejected(mu: float) -> bool:
        correct_mass, wrong_mass = error_rate * correct / canaries, error_rate * (guesses - correct) / canaries
        for i in range(correct - 1, -1, -1):
            min_wrong_mass = float(special.ndtr(special.ndtri(correct_mass) - mu))
            if min_wrong_mass <= wrong_mass:
                break
            correct_mass, wrong_mass = (
                min(1.0, correct_mass + (min_wrong_mass - wrong_mass) * i / (guesses - i)),
                min_wrong_mass,
            )
        return correct_mass + wrong_mass > guesses / canaries

    return _find_largest_rejected(is_rejected)


@implements("AUD-1")
def _bound_error_rates(false_positives: int, false_negatives: int, trials: int, error_rate: float) -> list[float]:
    """Clopper-Pearson upper limits on both error rates, which hold together with probability 1 - `error_rate`."""
    require_error_rate("error_rate", error_rate)
    require_count("trials", trials)
    _require_at_most("false_positives", false_positives, "trials", trials)
    _require_at_most("false_negatives", false_negatives, "trials", trials)
    return [compute_clopper_pearson(errors, trials, error_rate / 2)[1] for errors in (false_positives, false_negatives)]


def compute_clopper_pearson(successes: int, trials: int, tail_probability: float) -> tuple[float, float]:
    """Return exact limits on the rate of `successes` in `trials`, each with error rate `tail_probability`."""
    low = float(stats.beta.ppf(tail_probability, successes, trials - successes + 1)) if successes else 0.0
    high = float(stats.beta.isf(tail_probability, successes + 1, trials - successes)) if successes < trials else 1.0
    return low, high


def _find_largest_rejected(is_rejected: Callable[[float], bool]) -> float:
    """Bisect for the largest rejected value. The result was itself rejected, or is 0."""
    low, high = 0.0, _SEARCH_LIMIT
    while high - low > _SEARCH_TOLERANCE:
        middle = (low + high) / 2
        low, high = (middle, high) if is_rejected(middle) else (low, middle)
    return low


def _require_game(canaries: int, guesses: int, correct: int, error_rate: float) -> None:
    require_error_rate("error_rate", error_rate)
    _require_at_most("guesses", guesses, "canaries", require_count("canaries", canaries))
    _require_at_most("correct", correct, "guesses", guesses)


def _require_at_most(name: str, value: int, limit_name: str, limit: int) -> None:
    if require_count(name, value, minimum=0) > limit:
        raise ValueError(f"{name} must be at most {limit_name} ({limit}), got {value}")


def require_error_rate(name: str, value: float) -> float:
    """Return `value` as a float, or raise a ValueError that names `name` unless it is in (0, 1)."""
    if (rate := require_rate(name, value)) in (0.0, 1.0):
        raise ValueError(f"{name} must lie strictly between 0 and 1, such as 0.05, got {value!r}")
    return rate

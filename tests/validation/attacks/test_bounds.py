import math

import numpy as np
import pytest
from scipy import stats

from dpxfin.accounting import gaussian_epsilon
from dpxfin.spec import verifies
from dpxfin.validation.attacks.bounds import (
    bound_epsilon_from_one_run,
    bound_epsilon_from_trials,
    bound_mu_from_one_run,
    bound_mu_from_trials,
)


@verifies("AUD-3", "AUD-4")
@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "epsilon", "mu", "gaussian_shaped"),
    [
        (100, 100, 75, 0.0, 0.702, 0.404, None),
        (100, 100, 75, 1e-4, 0.699, 0.404, 1.332),
        (1000, 100, 75, 1e-4, 0.673, 0.269, 0.842),
        (1000, 100, 95, 1e-5, 2.165, 0.787, 3.323),
        (100_000, 1510, 1439, 1e-5, 2.676, 0.784, 3.309),
    ],
)
def test_one_run_bounds_match_known_answers(canaries, guesses, correct, delta, epsilon, mu, gaussian_shaped):
    game = {"canaries": canaries, "guesses": guesses, "correct": correct}
    assert bound_epsilon_from_one_run(**game, delta=delta) == pytest.approx(epsilon, abs=6e-4)
    assert bound_mu_from_one_run(**game) == pytest.approx(mu, abs=6e-4)
    if delta:
        assert gaussian_epsilon(mu=bound_mu_from_one_run(**game), delta=delta) == pytest.approx(
            gaussian_shaped, abs=6e-4
        )


@verifies("AUD-2")
@pytest.mark.parametrize(("trials", "reached"), [(1000, 3.20), (10_000, 3.75), (100_000, 3.92)])
def test_ideal_attack_reaches_known_bound_at_epsilon_four(trials, reached):
    mu = 1 / 1.081161849520239  # ε = 4 at δ = 1e-5
    errors = round(trials * stats.norm.cdf(-mu / 2))
    bound = bound_mu_from_trials(false_positives=errors, false_negatives=errors, trials=trials)
    assert gaussian_epsilon(mu=bound, delta=1e-5) == pytest.approx(reached, abs=0.02)


@verifies("AUD-1")
def test_perfect_attack_matches_closed_form():
    limit = 1 - 0.025 ** (1 / 1000)
    bound = bound_epsilon_from_trials(false_positives=0, false_negatives=0, trials=1000, delta=0.01)
    assert bound == pytest.approx(math.log((0.99 - limit) / limit))


@verifies("AUD-1")
def test_epsilon_bound_is_symmetric_in_error_types():
    one, other = (
        bound_epsilon_from_trials(false_positives=a, false_negatives=b, trials=1000, delta=0.0)
        for a, b in [(1, 700), (700, 1)]
    )
    assert one == other > 3


@verifies("AUD-1", "AUD-3")
def test_bounds_are_valid_and_powerful_for_randomized_response():
    """Exact chances, summed over the outcomes of the game."""
    epsilon, size = math.log(3), 40
    errors = np.arange(26)  # more have probability below 1e-7
    probabilities = stats.binom.pmf(errors, size, 0.25)
    one_run = [bound_epsilon_from_one_run(canaries=size, guesses=size, correct=size - k, delta=0.0) for k in errors]
    repeated = [
        [bound_epsilon_from_trials(false_positives=a, false_negatives=b, trials=size, delta=0.0) for a in errors]
        for b in errors
    ]
    for bounds, weights in [(one_run, probabilities), (repeated, np.outer(probabilities, probabilities))]:
        assert weights[np.array(bounds) > epsilon].sum() <= 0.05 < weights[np.array(bounds) > epsilon / 2].sum()


@pytest.mark.parametrize(("guesses", "correct"), [(0, 0), (100, 0), (100, 50)])
def test_bounds_are_zero_at_chance_accuracy(guesses, correct):
    game = {"canaries": 100, "guesses": guesses, "correct": correct}
    trials = {"false_positives": 100 - correct, "false_negatives": 100 - correct, "trials": 100}
    assert bound_epsilon_from_one_run(**game, delta=1e-5) == bound_mu_from_one_run(**game) == 0
    assert bound_epsilon_from_trials(**trials, delta=1e-5) == bound_mu_from_trials(**trials) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bound_mu_from_one_run(canaries=10, guesses=11, correct=1), "guesses"),
        (lambda: bound_mu_from_one_run(canaries=10, guesses=5, correct=6), "correct"),
        (lambda: bound_epsilon_from_one_run(canaries=10, guesses=5, correct=5, delta=math.nan), "delta"),
        (lambda: bound_mu_from_trials(false_positives=11, false_negatives=0, trials=10), "false_positives"),
        (lambda: bound_mu_from_trials(false_positives=1, false_negatives=0, trials=10, error_rate=0), "error_rate"),
    ],
)
def test_impossible_counts_are_rejected(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()

import copy

import numpy as np
import pytest

from dpxfin.accounting import Approximate, BudgetExceeded, PoissonGaussian, epsilon_of
from dpxfin.accounting.queries.runs import GaussianRun, PoissonSumRun
from dpxfin.mechanisms.sums import IntegerRows
from dpxfin.spec import verifies

STEPS = PoissonGaussian(sample_rate=0.1, noise_multiplier=2.0, count=2)


@pytest.fixture
def run(budget):
    return PoissonSumRun(STEPS, dimension=3, clip_norm=1.0, delta=1e-6, budget=budget)


@verifies("QRY-6")
def test_poisson_run_is_charged_first_and_stops_after_its_steps(run, budget):
    assert budget.read_total() == (1, epsilon_of([STEPS], delta=1e-6).epsilon, 1e-6)
    releases = []
    with pytest.raises(BudgetExceeded, match="2 charged steps"):
        for batch in run.sample_batches(100_000, 3):
            assert abs(len(batch) - 10_000) < 700  # over 7 standard deviations
            run.accumulate_vectors(np.tile([5.0, 0, 0], (len(batch), 1)))
            releases.append(run.release())
            assert np.abs(releases[-1] - [len(batch), 0, 0]).max() < 16  # 8 standard deviations
    assert len(releases) == 2


@verifies("QRY-6")
def test_poisson_run_rejects_a_repeated_or_unsampled_batch(run):
    with pytest.raises(ValueError, match="next batch"):
        run.release()
    batch = next(run.sample_batches(100, 2))
    run.accumulate_vectors(np.ones((len(batch), 3)))
    run.release()
    run.accumulate_vectors(np.ones((len(batch), 3)))
    with pytest.raises(ValueError, match="next batch"):
        run.release()


def test_charged_run_cannot_be_copied(run):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(run)


@verifies("QRY-7")
def test_gaussian_releases_compose_to_the_recorded_event(budget):
    """The noise check has a tolerance of 8 standard errors."""
    run, rows = (
        GaussianRun([1, 2, 5], epsilon=1, delta=1e-6, budget=budget),
        IntegerRows.quantize_rows(np.zeros((1, 40_000)), 1),
    )
    releases = [run.release_outer_products(np.ones((1, 1)), rows, 3.0) for _ in range(3)]
    assert [sums.std() / noise_std for sums, noise_std in releases] == pytest.approx([1, 1, 1], abs=0.03)
    (event,) = run.reservation.events
    assert 0.9999 < sum((3.0 / noise_std) ** 2 for _, noise_std in releases) * event.noise_multiplier**2 <= 1
    assert 0.9999 < run.reservation.epsilon <= 1
    with pytest.raises(BudgetExceeded):
        run.release_outer_products(np.ones((1, 1)), rows, 3.0)


@verifies("QRY-8")
def test_single_key_is_selected_at_most_at_the_recorded_delta(budget):
    """The expected rate is 0.043. Each limit is over 7 standard deviations from it."""
    run = GaussianRun([1, 1000], epsilon=1, delta=0.18, budget=budget, selects_keys=True)
    assert Approximate(epsilon=0, delta=0.045) in run.reservation.events
    assert run.reservation.epsilon <= 1
    selected = run.select_keys([*range(100_000), *["common"] * 1000])
    assert "common" in selected
    assert 0.035 < len(selected) / 100_000 < 0.05
    with pytest.raises(BudgetExceeded, match="only once"):
        run.select_keys(["common"])

"""The federation that the R prototype describes but does not run: three banks train a logistic model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy.optimize import brentq

from dpxfin import accounting, reference
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation import statistics
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.r_prototype import settings
from dpxfin.validation.studies.r_prototype.results import TrialSummary
from dpxfin.validation.studies.r_prototype.settings import (
    DELTA,
    Accountant,
    AggregationRule,
    Fault,
    Mechanism,
    TrialSettings,
)


@dataclass(frozen=True)
class _AccountSplit:
    """One seed's features and labels, for each bank and for testing."""

    banks: list[tuple[Matrix, Vector]]
    test: tuple[Matrix, Vector]


def run_trials(context: StudyContext, bank_sizes: Sequence[int], seeds: Sequence[int]) -> list[TrialSummary]:
    """Run every trial once per seed.

    Args:
        context: Reports progress and caches completed trials.
        bank_sizes: Each bank's number of accounts.
        seeds: The seed of each repetition's accounts and noise.

    Returns:
        One summary per distinct trial.
    """
    splits = {seed: _simulate_split(bank_sizes, seed) for seed in seeds}
    trials = dict.fromkeys(
        [settings.NOISELESS_TRIAL, *settings.ACCOUNTANT_TRIALS, *settings.BUDGET_TRIALS, *settings.AGGREGATION_TRIALS]
    )
    summaries = []
    for number, trial in enumerate(trials, start=1):
        context.progress(f"Federation {number} of {len(trials)}")
        summaries.append(context.load_or_compute(trial.step_id, TrialSummary, partial(_run_trial, trial, splits)))
    return summaries


def measure_fresh_noise_auc(draw_count: int) -> statistics.Estimate:
    """Return the third snippet's mean AUC over `draw_count` noise draws that are independent of its scores."""
    # The scores use seed 7, so the noise seeds start at 8.
    aucs = [reference.snippet_3(noise_seed=8 + offset).noisy_auc for offset in range(draw_count)]
    return statistics.mean_interval(aucs)


def compose_round_epsilons(rounds: int) -> dict[str, float]:
    """Return the total ε of `rounds` rounds of the snippets' Laplace noise, by accountant."""
    events = build_events("laplace", 1 / settings.ROUND_EPSILON, rounds)
    return {
        "basic": accounting.basic_epsilon(events, delta=DELTA),
        "RDP": accounting.rdp_epsilon(events, delta=DELTA),
        "zCDP": accounting.zcdp_epsilon(events, delta=DELTA),
        "least valid bound": accounting.epsilon_of(events, delta=DELTA).epsilon,
    }


@implements("REP-1")
def simulate_accounts(count: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
    """Simulate labelled accounts. Features are standardized by constants, so nothing is fitted to the data.

    Args:
        count: Number of accounts.
        rng: Source of randomness.

    Returns:
        The features, in the order of `FEATURES`, and the labels.
    """
    labels = (rng.random(count) < settings.PREVALENCE).astype(np.float64)
    log_age, log_payments = rng.normal(1.4 - 0.6 * labels, 0.8), rng.normal(0.5 + 0.6 * labels, 0.8)
    fractions = [rng.beta(1 + labels, 6), rng.beta(1.5 + labels, 8), rng.beta(2 + labels, 4)]
    offsets, scales = np.array([1.4, 0.5, 0.15, 0.15, 0.35]), np.array([0.8, 0.8, 0.12, 0.12, 0.18])
    return (np.column_stack([log_age, log_payments, *fractions]) - offsets) / scales, labels


def build_events(mechanism: Mechanism, noise_multiplier: float, rounds: int) -> list[accounting.Event]:
    """Return the privacy events of `rounds` releases by `mechanism` at `noise_multiplier`."""
    event_type = accounting.Laplace if mechanism == "laplace" else accounting.Gaussian
    return [event_type(noise_multiplier=noise_multiplier, count=rounds)]


@cache
@implements("REP-2")
def calibrate_noise_multiplier(mechanism: Mechanism, accountant: Accountant, budget: float, rounds: int) -> float:
    """Find the smallest noise multiplier that an accountant accepts.

    Args:
        mechanism: The noise distribution.
        accountant: The composition bound.
        budget: The total ε, at `DELTA`.
        rounds: Number of releases.

    Returns:
        The noise multiplier at which the bound equals `budget`.
    """
    if accountant == "basic":
        if mechanism == "laplace":
            return rounds / budget
        return accounting.gaussian_noise_std(epsilon=budget / rounds, delta=DELTA / rounds, sensitivity=1.0)
    compute_epsilon = accounting.rdp_epsilon if accountant == "RDP" else accounting.zcdp_epsilon

    def compute_excess(noise_multiplier: float) -> float:
        return compute_epsilon(build_events(mechanism, noise_multiplier, rounds), delta=DELTA) - budget

    return float(brentq(compute_excess, 0.05, 1e4, xtol=1e-7)) + 1e-6  # rounded up, so that ε is within the budget


@implements("REP-3")
def create_aggregator(rule: AggregationRule, fault: Fault) -> Callable[[Matrix, Vector], Vector]:
    """Create the server's aggregation function.

    Args:
        rule: The aggregator.
        fault: Whether the first bank's gradient is scaled by `FAULT_FACTOR`, and whether the second bank is absent.

    Returns:
        A function from the three banks' gradients and sizes to the aggregate gradient.
    """
    factors = np.array([[settings.FAULT_FACTOR if "faulty" in fault else 1.0], [1.0], [1.0]])
    present_banks = [0, 2] if "dropped" in fault else [0, 1, 2]

    def aggregate_gradients(gradients: Matrix, bank_sizes: Vector) -> Vector:
        received = (gradients * factors)[present_banks]
        if rule == "mean":
            return reference.compute_weighted_mean(received, bank_sizes[present_banks])
        if rule == "median":
            return reference.compute_coordinate_median(received)
        return reference.compute_trimmed_mean(received, trim=settings.TRIM_FRACTION)

    return aggregate_gradients


def _simulate_split(bank_sizes: Sequence[int], seed: int) -> _AccountSplit:
    rng = np.random.default_rng(seed)
    banks = [simulate_accounts(size, rng) for size in bank_sizes]
    return _AccountSplit(banks, simulate_accounts(settings.TEST_ACCOUNT_COUNT, rng))


def _run_trial(trial: TrialSettings, splits: Mapping[int, _AccountSplit]) -> TrialSummary:
    """Train once per seed, on that seed's accounts and with R's random stream for that seed."""
    noise_multiplier, epsilon = 0.0, None
    if trial.budget is not None:
        noise_multiplier = calibrate_noise_multiplier(trial.mechanism, trial.accountant, trial.budget, trial.rounds)
        events = build_events(trial.mechanism, noise_multiplier, trial.rounds)
        epsilon = accounting.epsilon_of(events, delta=DELTA).epsilon
    metrics = []
    for seed, split in splits.items():
        models = reference.train_logistic_fedavg(
            split.banks,
            reference.RStream(seed % (2**31 - 1)),
            mechanism=trial.mechanism,
            noise_multiplier=noise_multiplier,
            clip_norm=settings.CLIP_NORM,
            rounds=trial.rounds,
            learning_rate=settings.TOTAL_STEP_SIZE / trial.rounds,
            aggregate=create_aggregator(trial.rule, trial.fault),
        )
        features, labels = split.test
        scores = reference.compute_margins(models[-1], features, hidden=())
        recall = statistics.recall_at(scores, labels, budget=settings.ALERT_BUDGET)
        metrics.append((statistics.auc(scores, labels), statistics.ks(scores, labels), recall))
    return TrialSummary(trial, noise_multiplier, epsilon, *map(statistics.share_interval, np.transpose(metrics)))

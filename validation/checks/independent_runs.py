"""Equivalence of training and the reference on independent randomness, which detects faults in the randomness."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
from scipy import stats

from dpxfin import reference
from dpxfin.datasets.table import Table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.checks.recording import draw_seed, record_federation
from dpxfin.validation.checks.reference_runs import MODELS, ReferenceRun, TrainingCase
from dpxfin.validation.checks.result import Check, judge_check
from dpxfin.validation.checks.toy_tables import generate_banks, generate_table
from dpxfin.validation.statistics import Equivalence, Samples, auc, equivalences

RUNS = 16
ALPHA = 0.05


@dataclass(frozen=True)
class EquivalenceMetric:
    """A metric in which two implementations must be equivalent.

    Attributes:
        title: Its name in a report.
        margin: The largest mean difference that counts as equivalent.
        deviation: An upper bound on the standard deviation of one pair's difference.
    """

    title: str
    margin: float
    deviation: float


METRICS = {
    "auc": EquivalenceMetric("Test AUC", 0.03, 0.0135),
    "spread": EquivalenceMetric("Log spread of the banks", 0.12, 0.054),
}


@implements("VAL-2")
def check_equivalence(
    cases: Sequence[TrainingCase], rng: np.random.Generator, *, device: str, alpha: float = ALPHA, runs: int = RUNS
) -> list[Check]:
    """Test training against the reference on independent randomness.

    Args:
        cases: The cases.
        rng: The source of all runs.
        device: The device that trains.
        alpha: Bounds the probability of any false equivalence in `cases`.
        runs: The number of pairs for each case.

    Returns:
        One check for each case.
    """
    samples = {}
    for case in cases:
        actual, expected = run_pairs(case, rng, device=device, runs=runs)
        for column, (name, metric) in enumerate(METRICS.items()):
            samples[f"{case} {name}"] = Samples(actual[:, column], expected[:, column], metric.margin, paired=True)
    results = equivalences(samples, alpha=alpha, rng=rng)
    false_alarm_rate = sum(
        bound_inconclusive_probability(metric, runs, alpha / len(samples)) for metric in METRICS.values()
    )
    return [
        _build_check(case, {name: results[f"{case} {name}"] for name in METRICS}, runs, false_alarm_rate)
        for case in cases
    ]


@implements("VAL-2")
def bound_inconclusive_probability(metric: EquivalenceMetric, runs: int, level: float) -> float:
    """Bound the probability that two equal implementations are not shown equivalent.

    Args:
        metric: Gives the margin and the standard deviation.
        runs: Number of pairs of runs.
        level: The significance level of each one-sided test.

    Returns:
        The bound, for normal differences.
    """
    shift = metric.margin * np.sqrt(runs) / metric.deviation
    return min(1.0, 2 * float(stats.nct.cdf(stats.t.isf(level, runs - 1), runs - 1, shift)))


def run_pairs(case: TrainingCase, rng: np.random.Generator, *, device: str, runs: int) -> tuple[Vector, Vector]:
    """Run training and the reference on the same rows, with independent batches and noise.

    Args:
        case: The model, method, noise target and optimizer.
        rng: The source of all runs.
        device: The device that trains.
        runs: Number of pairs.

    Returns:
        The values of `METRICS` for training and for the reference, each of shape [runs, metric_count].
    """
    table_rng = np.random.default_rng(0)  # the deviations in METRICS were measured on these rows
    banks, test = generate_banks(table_rng, row_count=400, column_count=24), generate_table(table_rng, 600, 24)
    noise_multiplier, clip_norm = (1.0, 1.0) if case.noise_on == "gradients" else (0.03, 0.3)
    learning_rate = (1.0 if case.optimizer == "sgd" else 0.02) * (2 if case.model == "mlp" else 1)
    options = {"hidden": (4,), "rounds": 4, "local_steps": 2, "sample_rate": 0.2, "device": device}
    settings = case.create_settings(
        noise_multiplier=noise_multiplier, clip_norm=clip_norm, learning_rate=learning_rate, **options
    )
    pairs = [_run_pair(banks, test, settings.model_copy(update={"seed": draw_seed(rng)}), rng) for _ in range(runs)]
    actual, expected = np.array(pairs).swapaxes(0, 1)
    return actual, expected


def _run_pair(
    banks: Mapping[str, Table], test: Table, settings: TrainingSettings, rng: np.random.Generator
) -> list[list[float]]:
    record = record_federation(banks, settings)
    reference_run = ReferenceRun(banks, record)
    sample_rates = [
        np.take(reference_run.hyperparameters.sample_rates, rows.labels.astype(int)) for rows in banks.values()
    ]
    shape = settings.local_steps if settings.noise_on == "gradients" else 1, len(reference_run.start)

    keys = list(product(range(settings.rounds), range(len(banks))))
    batches = {
        key: [np.flatnonzero(rng.random(len(rates)) < rates) for _ in range(settings.local_steps)]
        for key, rates in zip(keys, cycle(sample_rates))
    }
    history, local_models = reference_run.train_rounds(batches, {key: rng.standard_normal(shape) for key in keys})
    reference_models = list(local_models.values())
    features = record.outcome.detector.encoding.compute_features(test.values).astype(float)
    return [
        [
            auc(reference.compute_margins(models[-1], features, hidden=settings.layers), test.labels),
            # The spread of the banks' models is mostly noise, so this metric follows the noise scale.
            float(np.log(np.reshape(local, (settings.rounds, len(banks), -1)).var(axis=1).sum(axis=1)).mean() / 2),
        ]
        for models, local in ((record.models, record.local_models), (history.models, reference_models))
    ]


def _build_check(case: TrainingCase, results: Mapping[str, Equivalence], runs: int, false_alarm_rate: float) -> Check:
    outcomes = {result.verdict for result in results.values()}
    verdict = judge_check(failed="different" in outcomes, conclusive="inconclusive" not in outcomes)
    metrics: dict[str, float] = {"runs": runs}
    for name, result in results.items():
        difference = result.difference
        metrics |= {name: difference.value, f"{name}_low": difference.low, f"{name}_high": difference.high}
        metrics |= {f"{name}_margin": result.margin, f"{name}_p": result.p_equivalent}
    return Check(
        ".".join(("equivalence", *case.parts)),
        f"{MODELS[case.model]} over independent runs: {', '.join(case.parts[1:])}",
        verdict,
        " ".join(
            f"{METRICS[name].title} differs by {result.difference:.4f}: {result.verdict} at ±{result.margin:g}."
            for name, result in results.items()
        ),
        f"{runs} pairs of runs in float32, with BCa intervals and two one-sided t-tests, corrected for multiplicity.",
        ("VAL-2", "STA-10", "STA-11"),
        metrics,
        false_alarm_rate,
    )

"""Speed and coverage of the ranking bootstrap, on simulated scores.

OMP_NUM_THREADS=1 python benchmarks/bootstrap.py [speed|coverage] [--trials 2000]
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit, ndtr
from sklearn.metrics import average_precision_score, roc_auc_score

from dpxfin.validation.statistics import ALERT_BUDGETS, compare, evaluate

THRESHOLD = 2.5  # the latent value that scores 0.5
COLUMNS = ["AUC", "AUPRC", "KS", "F1", *(f"Recall {budget:.1%}" for budget in ALERT_BUDGETS)]


@dataclass(frozen=True)
class Scenario:
    """Latent scores are N(0, 1) for negatives and N(shift, 1) for positives, so every true metric is known."""

    name: str
    positives: int
    negatives: int
    shift: float = 2.0
    negative_weight: float = 1.0
    hidden: float = 0.0  # the chance that a positive scores like a negative
    rows_per_account: int = 1  # an account explains half of its rows' variance
    baseline_shift: float | None = None
    resample_accounts: bool = True

    def sample_estimates(self, rng):
        labels = np.arange(self.positives + self.negatives) < self.positives
        visible = labels & (rng.random(len(labels)) >= self.hidden)
        accounts = np.arange(len(labels)) // self.rows_per_account
        shared = rng.normal(size=accounts[-1] + 1)[accounts]

        def draw_scores(shift):
            return expit((shared + rng.normal(size=len(labels))) / 2**0.5 + shift * visible - THRESHOLD)

        options = {
            "weights": np.where(labels, 1.0, self.negative_weight),
            "clusters": accounts if self.rows_per_account > 1 and self.resample_accounts else None,
            "resamples": 400,
            "rng": rng,
        }
        if self.baseline_shift is None:
            result = evaluate(draw_scores(self.shift), labels, **options)
        else:
            result = compare(draw_scores(self.shift), draw_scores(self.baseline_shift), labels, **options)
        return [result.auc, result.auprc, result.ks, result.f1, *(at.recall for at in result.budgets)]

    def compute_truth(self):
        prevalence = self.positives / (self.positives + self.negatives * self.negative_weight)
        baseline = (
            0 if self.baseline_shift is None else compute_true_metrics(self.baseline_shift, prevalence, self.hidden)
        )
        return compute_true_metrics(self.shift, prevalence, self.hidden) - baseline


def compute_true_metrics(shift, prevalence, hidden):
    def compute_recall(threshold):
        return (1 - hidden) * ndtr(shift - threshold) + hidden * ndtr(-threshold)

    def compute_alert_rate(threshold):
        return prevalence * compute_recall(threshold) + (1 - prevalence) * ndtr(-threshold)

    grid = np.linspace(12, -8, 200_001)
    auc = np.trapezoid(compute_recall(grid), ndtr(-grid))
    auprc = np.trapezoid(prevalence * compute_recall(grid) / compute_alert_rate(grid), compute_recall(grid))
    f1 = 2 * prevalence * compute_recall(THRESHOLD) / (compute_alert_rate(THRESHOLD) + prevalence)
    thresholds = [
        brentq(lambda threshold, budget=budget: compute_alert_rate(threshold) - budget, -10, 20)
        for budget in ALERT_BUDGETS
    ]
    return np.array([auc, auprc, np.max(compute_recall(grid) - ndtr(-grid)), f1, *compute_recall(np.array(thresholds))])


SCENARIOS = [
    Scenario("50 positives in 5,000, AUC 0.92", 50, 4950),
    Scenario("50 positives in 5,000, AUC 0.76", 50, 4950, shift=1.0),
    Scenario("50 positives in 5,000, AUC 0.98", 50, 4950, shift=3.0),
    Scenario("50 positives in 5,000, a fifth look normal", 50, 4950, shift=2.5, hidden=0.2),
    Scenario("50 positives in 50,000", 50, 49_950),
    Scenario("50 positives, negatives weighted 5", 50, 9990, negative_weight=5.0),
    Scenario("300 positives in 30,000", 300, 29_700),
    Scenario("Paired, 50 positives in 5,000", 50, 4950, baseline_shift=1.5),
    Scenario("50 positive accounts of 4 rows", 200, 19_800, rows_per_account=4),
    Scenario("Control: the same, accounts ignored", 200, 19_800, rows_per_account=4, resample_accounts=False),
]


def measure_coverage(scenario, trials):
    rng, truth = np.random.default_rng(2), scenario.compute_truth()
    covered = [
        [result.covers(true) for result, true in zip(scenario.sample_estimates(rng), truth, strict=True)]
        for _ in range(trials)
    ]
    return np.mean(covered, axis=0)


def time_call(function, *arguments, **keywords):
    start = time.process_time()
    function(*arguments, **keywords)
    return time.process_time() - start


def measure_speed():
    print("| Rows | Prevalence | Stratified | By account | Paired | Both | SciPy, projected | Ratio |")
    print("|---" * 8 + "|")
    rng = np.random.default_rng(1)
    for rows, prevalence in ((1_000_000, 0.001), (1_500_000, 0.5)):
        labels, accounts = rng.random(rows) < prevalence, rng.integers(rows // 5, size=rows)
        scores, baseline = (expit(rng.normal(size=rows) + shift * labels - THRESHOLD) for shift in (2.0, 1.5))
        dpxfin_seconds = [
            time_call(evaluate, scores, labels),
            time_call(evaluate, scores, labels, clusters=accounts),
            time_call(compare, scores, baseline, labels),
            time_call(compare, scores, baseline, labels, clusters=accounts),
        ]
        # The peer computes AUC and AUPRC alone, on 5 resamples, and is scaled to 2,000.
        peer = (2000 / 5) * time_call(
            stats.bootstrap,
            (labels, scores),
            lambda *pair: [roc_auc_score(*pair), average_precision_score(*pair)],
            paired=True,
            vectorized=False,
            n_resamples=5,
            method="percentile",
        )
        times = " | ".join(f"{duration:.2f} s" for duration in dpxfin_seconds)
        print(
            f"| {rows:,} | {prevalence:.1%} | {times} | {peer:,.0f} s | {peer / dpxfin_seconds[0]:,.0f} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "coverage"])
    parser.add_argument("--trials", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.part != "coverage":
        measure_speed()
    if arguments.part != "speed":
        print("| Test set | " + " | ".join(COLUMNS) + " |\n" + "|---" * (1 + len(COLUMNS)) + "|")
        for scenario in SCENARIOS:
            rates = " | ".join(f"{100 * rate:.1f}" for rate in measure_coverage(scenario, arguments.trials))
            print(f"| {scenario.name} | {rates} |", flush=True)


if __name__ == "__main__":
    main()

"""Reasons beside the shap package, and cohort importance: python benchmarks/explanations.py DATA_FOLDER [speed|cohort]

The directory holds uci/UCI_Credit_Card.csv. Needs `pip install shap`. Our time is measured on 100,000 rows; shap's is
projected from a subsample, after a warm-up. Exits 1 if we are under twice as fast as shap at equal or less error, or if
a cohort's mean Spearman is under 0.95 or its mean top-10 overlap under 90%.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shap
from scipy.stats import spearmanr

from dpxfin.accounting import Ledger
from dpxfin.api.explaining import DEFAULT_CLIP_NORM
from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import Table, read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import NoiseSource, new_key
from dpxfin.models.detector import Detector
from dpxfin.models.explanations.cohort import release_importance, sum_clipped_attributions
from dpxfin.models.explanations.shapley import create_explainer

ROWS, PEER_ROWS, TRUTH_ORDERS, COHORT = 100_000, 100, 1_000, 2_000


def train_detector(table: Table, model: str, seed: int = 0) -> tuple[Detector, np.ndarray]:
    settings = TrainingSettings(model=model, seed=seed)
    consortium = create_consortium(table, settings, new_key(seed))
    return train_federation(consortium.banks, settings).detector, consortium.test.values


def build_game(detector: Detector, values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Our game, made as cheap for shap as we can. A cell holds its row's number from 1, or 0 for the background."""
    features, sources = detector.encoding.compute_features(values), detector.encoding.sources
    width, units = len(sources), detector.hidden[0]
    first, last = detector.parameters[: (width + 1) * units].reshape(-1, units), detector.parameters[-units - 1 :]
    parts = np.stack(
        [features[:, sources == index] @ first[:-1][sources == index] for index in range(values.shape[1])], 1
    )

    def compute_margins(cells: np.ndarray) -> np.ndarray:
        row = int(cells.max())  # shap asks about one row at a time
        return np.maximum((cells > 0) @ parts[row - 1] + first[-1], 0) @ last[:-1] + last[-1]

    return compute_margins


def estimate_shapley_values(game: Callable[[np.ndarray], np.ndarray], rows: int, inputs: int) -> np.ndarray:
    """Shapley's own definition, averaged over many orders and their reverses."""
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(inputs), (TRUTH_ORDERS, 1)), axis=1)
    ranks = np.vstack([ranks, inputs - 1 - ranks])
    arrived = (ranks[:, None, :] < np.arange(inputs + 1)[:, None]).reshape(-1, inputs).astype(np.float64)
    gains = (np.diff(game(arrived * (row + 1)).reshape(len(ranks), -1)) for row in range(rows))
    return np.array([np.take_along_axis(row_gains, ranks, axis=1).mean(axis=0) for row_gains in gains])


def compare_speed(name: str, table: Table) -> bool:
    detector, values = train_detector(table, "mlp")
    values, inputs = np.resize(values, (ROWS, values.shape[1])), values.shape[1]
    start = time.process_time()
    explainer = create_explainer(detector)
    actual = explainer.compute_attributions(values)[:PEER_ROWS]
    dpxfin_seconds, game, background = (
        time.process_time() - start,
        build_game(detector, values[:PEER_ROWS]),
        np.zeros((1, inputs)),
    )
    cells = np.arange(1.0, PEER_ROWS + 1)[:, None] * np.ones(inputs)
    if explainer.exact:
        exact = shap.ExactExplainer(game, background)
        peers, truth = {"exact": lambda rows: exact(rows, silent=True).values}, exact(cells, silent=True).values
    else:
        truth, kernel = estimate_shapley_values(game, PEER_ROWS, inputs), shap.KernelExplainer(game, background)
        orders = shap.PermutationExplainer(game, background, seed=0)
        peers = {
            f"permutation, {count} orders": lambda rows, count=count: (
                orders(rows, max_evals=count * (2 * inputs + 1), silent=True).values
            )
            for count in (4, 8, 12, 16, 32)
        } | {
            f"kernel, {count} coalitions": lambda rows, count=count: kernel.shap_values(
                rows, nsamples=count, l1_reg=False, silent=True
            )
            for count in (500, 1000)
        }

    def compute_error(results: np.ndarray) -> float:
        return float(np.sqrt(np.mean((results - truth) ** 2)))

    print(f"{name}, {inputs} inputs, {ROWS:,} rows. Root mean square attribution {np.sqrt(np.mean(truth**2)):.3f}")
    print(f"  {'dpxfin':32}{dpxfin_seconds:8.1f} s  error {compute_error(actual):.1e}")
    matching = []
    for setting, peer in peers.items():
        peer(cells[:2])
        start = time.process_time()
        results = peer(cells)
        seconds = (time.process_time() - start) * ROWS / PEER_ROWS
        print(f"  shap {setting:27}{seconds:8.1f} s  error {compute_error(results):.1e}  (projected time)")
        if compute_error(results) <= 1.2 * compute_error(actual) + 1e-9:  # a near miss counts in shap's favour
            matching.append(seconds)
    ratio = min(matching, default=np.nan) / dpxfin_seconds
    print(f"  {ratio:.1f} times as fast as shap's fastest setting within 20% of our error", flush=True)
    return bool(ratio >= 2)


def measure_cohort_accuracy(table: Table) -> bool:
    passed = True
    print(
        f"Importance over {COHORT:,} held-out credit rows at ε = 1.2, δ = 1e-8, against exact and unclipped importance"
    )
    print("  5 models of each kind, 100 releases of each: mean (5th percentile)")
    for model in ("logistic", "mlp", "trees"):
        results = []
        for seed in range(100, 105):
            detector, values = train_detector(table, model, seed)
            parts = create_explainer(detector).compute_attributions(values[:COHORT])
            exact = np.abs(parts).mean(axis=0)
            for _ in range(100):
                clipped_sum, ledger = sum_clipped_attributions([parts], DEFAULT_CLIP_NORM), Ledger(None, "cohort")
                noised = release_importance(clipped_sum, ledger, NoiseSource(), epsilon=1.2, delta=1e-8).importance
                shared = np.intersect1d(np.argsort(-exact)[:10], np.argsort(-noised)[:10])
                results.append((spearmanr(exact, noised).statistic, len(shared) / 10))
        (spearman, overlap), low = np.mean(results, axis=0), np.percentile(results, 5, axis=0)
        print(f"  {model:9} Spearman {spearman:.3f} ({low[0]:.3f})  top-10 overlap {overlap:.1%} ({low[1]:.0%})")
        passed &= bool(spearman >= 0.95 and overlap >= 0.9)
    return passed


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= {"speed", "cohort"}:
        sys.exit(__doc__)
    label, parts = DataSettings(label="default.payment.next.month"), sys.argv[2:] or ["speed", "cohort"]
    credit, results = read_table(Path(sys.argv[1]) / "uci/UCI_Credit_Card.csv", label), []
    if "speed" in parts:
        results += [
            compare_speed("Simulated payments", read_table(create_simulated_source(400_000))),
            compare_speed("Credit", credit),
        ]
    if "cohort" in parts:
        results.append(measure_cohort_accuracy(credit))
    sys.exit(not all(results))

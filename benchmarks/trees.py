"""Private trees beside the private MLP: python benchmarks/trees.py DATA_FOLDER [adult|credit|amlworld|speed ...]

DATA_FOLDER holds uci/adult.data, uci/adult.test, uci/UCI_Credit_Card.csv and amlworld/HI-Small_sample.csv. Private runs
have ε = 1 and δ = 1e-8 at each bank. Exits 1 if trees at one bank have a mean AUC below 0.90 on Adult.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import Table, read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key
from dpxfin.validation.statistics import auc, auprc, mean_interval, recall_at

TARGET = 0.90
SEEDS = range(100, 110)  # none of them was used in choosing the defaults
NEGATIVE_WEIGHT = 490  # in HI-Small_sample.csv, which gives back the full file's 0.1% of positives


def format_mean(values: list[float]) -> str:
    estimate = mean_interval(values)
    return f"{estimate.value:.3f} ± {estimate.high - estimate.value:.3f}"


def read_adult(data_directory: Path) -> tuple[Table, Table]:
    """The standard split, with no bounds or categories declared."""
    frames = [pd.read_csv(data_directory / f"uci/adult.{part}", header=None, comment="|") for part in ("data", "test")]
    train, test = (frame.drop(columns=14).add_prefix("c").assign(rich=frame[14].str.contains(">")) for frame in frames)
    table = read_table(train, DataSettings(label="rich"))
    return table, read_table(test, schema=table.schema)


def measure_adult(data_directory: Path) -> bool:
    table, test = read_adult(data_directory)
    print(f"Adult, {len(table):,} training rows. Test AUC: mean of {len(SEEDS)} runs, with its 95% interval")
    means = {}
    for model, banks, method in [
        *((model, banks, "dp-fedavg") for model in ("trees", "mlp") for banks in (1, 3, 10)),
        ("trees", 1, "fedavg"),
    ]:
        results = []
        for seed in SEEDS:
            settings = TrainingSettings(model=model, banks=banks, method=method, seed=seed)
            detector = train_federation(
                create_consortium(table, settings, new_key(seed), test).banks, settings
            ).detector
            results.append(auc(detector.compute_margins(test.values), test.labels))
        means[model, banks, method] = np.mean(results)
        print(f"  {model:6}{banks:3} banks  {method:10} {format_mean(results)}  lowest {min(results):.3f}", flush=True)
    return bool(means["trees", 1, "dp-fedavg"] >= TARGET)


def measure_credit(data_directory: Path) -> bool:
    table = read_table(data_directory / "uci/UCI_Credit_Card.csv", DataSettings(label="default.payment.next.month"))
    print("Credit, 30% held out, 5 banks, 5 runs. AUC")
    for model in ("trees", "mlp"):
        results = []
        for seed in SEEDS[:5]:
            settings = TrainingSettings(model=model, seed=seed)
            rows = create_consortium(table, settings, new_key(seed))
            results.append(
                auc(train_federation(rows.banks, settings).detector.compute_margins(rows.test.values), rows.test.labels)
            )
        print(f"  {model:6} {format_mean(results)}", flush=True)
    return True


def measure_amlworld(data_directory: Path) -> bool:
    """Split first; then repeat the training negatives, and weigh the held-out ones."""
    table, seeds = read_table(data_directory / "amlworld/HI-Small_sample.csv"), SEEDS[:5]
    results: dict[str, list[tuple[float, ...]]] = {"trees": [], "mlp": []}
    for seed in seeds:
        consortium = create_consortium(table, TrainingSettings(), new_key(seed))
        banks = {
            name: rows.select(np.repeat(np.arange(len(rows)), np.where(rows.labels, 1, NEGATIVE_WEIGHT)))
            for name, rows in consortium.banks.items()
        }
        labels = consortium.test.labels
        weights = np.where(labels, 1, NEGATIVE_WEIGHT)
        for model, model_results in results.items():
            scores = train_federation(banks, TrainingSettings(model=model, seed=seed)).detector.compute_scores(
                consortium.test.values
            )
            model_results.append(
                (
                    auc(scores, labels),
                    auprc(scores, labels, weights=weights),
                    recall_at(scores, labels, budget=0.05, weights=weights),
                    scores @ weights / labels.sum(),
                )
            )
    print(f"AMLworld's sample at 0.1% positives, 5 banks, {len(seeds)} runs")
    print("  model  AUC, AUPRC, recall with 5% flagged, mean score over prevalence")
    for model, model_results in results.items():
        print(
            f"  {model:6}",
            ",  ".join(format_mean(list(metric)) for metric in zip(*model_results, strict=True)),
            flush=True,
        )
    return True


def measure_speed(_: Path) -> bool:
    table = read_table(create_simulated_source(5_000_000))
    consortium = create_consortium(table, TrainingSettings(), new_key(SEEDS[0]))
    test = consortium.test
    print(f"{len(table):,} simulated rows, 30% held out, 5 banks, one run. Seconds of CPU, without reading")
    for model in ("trees", "mlp"):
        start = time.process_time()
        detector = train_federation(consortium.banks, TrainingSettings(model=model, seed=SEEDS[0])).detector
        trained = time.process_time()
        scores = detector.compute_scores(test.values)
        times = f"train {trained - start:.1f}  score {time.process_time() - trained:.1f}"
        print(f"  {model:6} {times}  AUC {auc(scores, test.labels):.3f}  AUPRC {auprc(scores, test.labels):.3f}")
    return True


if __name__ == "__main__":
    parts = {"adult": measure_adult, "credit": measure_credit, "amlworld": measure_amlworld, "speed": measure_speed}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    passed = [parts[name](Path(sys.argv[1])) for name in sys.argv[2:] or parts]
    sys.exit(not all(passed))

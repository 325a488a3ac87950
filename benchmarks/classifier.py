"""PrivateLogisticRegression beside diffprivlib's LogisticRegression: python benchmarks/classifier.py FOLDER

FOLDER holds adult.data, adult.test, german.data and UCI_Credit_Card.csv from the UCI repository. diffprivlib 0.6.6
needs scikit-learn below 1.8 and SciPy below 1.18, so --peer-python names the interpreter of a separate environment.
Both get the same features, with their ranges and categories treated as public.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

EPSILONS = (0.3, 1.0, 3.0)
PEER_REGULARIZATIONS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # its parameter C, whose default is 1


def read_tables(directory: Path):
    """Yield each table's name, features in [0, 1], labels, test mask and largest possible row norm."""
    import pandas as pd

    parts = [
        pd.read_csv(directory / f"adult.{part}", header=None, comment="|", skipinitialspace=True)
        for part in ("data", "test")
    ]
    adult, credit = pd.concat(parts), pd.read_csv(directory / "UCI_Credit_Card.csv").drop(columns="ID")
    german = pd.read_csv(directory / "german.data", header=None, sep=" ")
    for name, frame, labels in (
        ("Adult", adult, adult[14].str.startswith(">")),
        ("Credit", credit, credit.iloc[:, -1] == 1),
        ("German", german, german[20] == 2),
    ):
        features = pd.get_dummies(frame.iloc[:, :-1]).to_numpy(dtype=float)
        features = np.ascontiguousarray((features - features.min(axis=0)) / np.ptp(features, axis=0))
        is_test = np.random.default_rng(0).random(len(frame)) < 0.25
        if name == "Adult":
            is_test = np.arange(len(frame)) >= len(parts[0])
        yield name, features, labels.to_numpy(dtype=int), is_test, (frame.shape[1] - 1) ** 0.5


def measure_model(create_model, features, labels, is_test, repeats: int) -> np.ndarray:
    """Return each fit's test accuracy, test AUC and CPU seconds, after one fit that is not timed."""
    training_set, measurements = (features[~is_test], labels[~is_test]), []
    for _ in range(repeats + 1):
        start = time.process_time()
        model = create_model().fit(*training_set)
        seconds = time.process_time() - start
        logits = model.decision_function(features[is_test])
        measurements.append((np.mean((logits > 0) == labels[is_test]), roc_auc_score(labels[is_test], logits), seconds))
    return np.array(measurements[1:])


def serve_peer() -> None:
    """Measure diffprivlib at each regularization, on the job that standard input holds."""
    from diffprivlib.models import LogisticRegression as PeerRegression

    epsilon, data_norm, *arguments = pickle.load(sys.stdin.buffer)
    create_peer = partial(PeerRegression, epsilon=epsilon, data_norm=data_norm)
    results = {value: measure_model(partial(create_peer, C=value), *arguments) for value in PEER_REGULARIZATIONS}
    pickle.dump(results, sys.stdout.buffer)


def print_row(table: str, epsilon: str, method: str, measurements: np.ndarray) -> None:
    (accuracy, auc, _), errors = measurements.mean(axis=0), measurements.std(axis=0) / len(measurements) ** 0.5
    cells = f"{accuracy:.3f} ± {errors[0]:.3f} | {auc:.3f} ± {errors[1]:.3f} | {np.median(measurements[:, 2]):.3f}"
    print(f"| {table} | {epsilon} | {method} | {cells} |", flush=True)


def main() -> None:
    from dpxfin.accounting.queries import PrivacyBudget
    from dpxfin.adapters.sklearn import PrivateLogisticRegression

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--peer-python", type=Path)
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    print("| Table | ε | Method | Accuracy | AUC | CPU seconds |\n|---|---|---|---|---|---|")
    for name, features, labels, is_test, data_norm in read_tables(options.directory):
        arguments = features, labels, is_test, options.repeats
        print_row(
            name, "none", "scikit-learn", measure_model(partial(LogisticRegression, max_iter=1000), *arguments[:3], 1)
        )
        for epsilon in EPSILONS:
            for method, fit_epsilon in (("dpxfin", epsilon), ("dpxfin at ε/2", epsilon / 2)):
                with tempfile.TemporaryDirectory() as directory:
                    budget = PrivacyBudget(Path(directory, "table.jsonl"), epsilon=1e6, delta=0.1)
                    settings = {"bounds": (0, 1), "classes": [0, 1], "epsilon": fit_epsilon, "budget": budget}
                    measurements = measure_model(partial(PrivateLogisticRegression, **settings), *arguments)
                print_row(name, f"{epsilon:g}", method, measurements)
            if options.peer_python:
                job = pickle.dumps((epsilon, data_norm, *arguments))
                command = [options.peer_python, "-W", "ignore", __file__, "--serve-peer"]
                results = pickle.loads(subprocess.run(command, input=job, stdout=subprocess.PIPE, check=True).stdout)
                best = max(results, key=lambda value: results[value][:, :2].mean())
                print_row(name, f"{epsilon:g}", "diffprivlib", results[1.0])
                print_row(name, f"{epsilon:g}", f"diffprivlib, best C = {best:g}", results[best])


if __name__ == "__main__":
    serve_peer() if sys.argv[1:] == ["--serve-peer"] else main()

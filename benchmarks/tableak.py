"""TabLeak against its published accuracy, and beside a plain autograd loop: python benchmarks/tableak.py FOLDER

FOLDER holds adult.data, adult.test and german.data from the UCI repository. Exits 1 if an accuracy is more than
3 points from the published one, or if the attack is under 5 times as fast as the loop. Use OMP_NUM_THREADS=1.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from dpxfin.validation.attacks import tableak
from dpxfin.validation.statistics import mean_interval

MAX_ACCURACY_GAP, MIN_SPEEDUP = 3.0, 5.0


@dataclass(frozen=True)
class PublishedCase:
    table: str
    batch: int
    restarts: int  # as in the run that gave the published figure
    published: float


CASES = {
    "adult-8": PublishedCase("adult", 8, 30, 95.2),
    "adult-32": PublishedCase("adult", 32, 15, 79.1),
    "german-16": PublishedCase("german", 16, 15, 94.2),
}


@cache
def load_table(data_directory: Path, table: str) -> tuple[np.ndarray, np.ndarray, tableak.Layout]:
    if table == "adult":
        options = {"header": None, "skipinitialspace": True, "na_values": "?", "comment": "|"}
        frame = pd.concat(
            [pd.read_csv(data_directory / name, **options) for name in ("adult.data", "adult.test")]
        ).dropna()
        labels = frame.pop(14).str.startswith(">")
    else:
        frame = pd.read_csv(data_directory / "german.data", sep=" ", header=None)
        labels = frame.pop(20) == 2
    text = [not pd.api.types.is_numeric_dtype(kind) for kind in frame.dtypes]
    columns = [pd.factorize(frame[name])[0] if coded else frame[name] for name, coded in zip(frame, text, strict=True)]
    rows = np.stack(columns, axis=1).astype(np.float64)
    return rows, labels.to_numpy(bool), tableak.Layout.of(rows, text)


def check_accuracy(data_directory: Path, case: PublishedCase, batches: int) -> bool:
    table, labels, layout = load_table(data_directory, case.table)
    scores = []
    for seed in range(batches):
        rng = np.random.default_rng(seed)
        chosen, victim = rng.integers(len(table), size=case.batch), tableak.Victim.untrained(layout.inputs, rng)
        update = victim.update(layout.encode(table[chosen]), labels[chosen])
        result = tableak.reconstruct(victim, update, labels[chosen], layout, rng, restarts=case.restarts)
        guesses = (
            result.rows,
            tableak.guess_random_rows(table, case.batch, rng),
            tableak.guess_constant_rows(layout, table, case.batch),
        )
        scores.append([100 * tableak.score(layout, table[chosen], guess).mean() for guess in guesses])
    actual, random, constant = map(mean_interval, np.transpose(scores))
    print(
        f"  accuracy {actual:.1f}, published {case.published}; random {random.value:.1f}, constant {constant.value:.1f}"
    )
    return abs(actual.value - case.published) <= MAX_ACCURACY_GAP


def run_autograd_restart(
    victim: tableak.Victim, update: np.ndarray, labels: np.ndarray, layout: tableak.Layout, steps: int
) -> None:
    """The peer: one restart in PyTorch, differentiating through the gradient."""
    weights = [torch.tensor(layer, requires_grad=True) for layer in victim.weights]
    observed, classes = torch.tensor(update, dtype=torch.float32), torch.tensor(labels, dtype=torch.int64)
    means, deviations = (torch.tensor(part, dtype=torch.float32) for part in layout.moments)
    categorical, sizes = (
        torch.tensor(layout.categorical[layout.column_indices]),
        np.bincount(layout.column_indices).tolist(),
    )
    gain, offset = torch.where(categorical, deviations, 1), categorical * means
    free = (2 * torch.rand(len(labels), layout.inputs) - 1).requires_grad_()
    optimizer = torch.optim.Adam([free], lr=0.06)
    for _ in range(steps):
        blocks = zip((free * gain + offset).split(sizes, dim=1), layout.categorical, strict=True)
        hidden = (
            torch.cat([block.softmax(1) if soft else block.sigmoid() for block, soft in blocks], 1) - means
        ) / deviations
        for depth, layer in enumerate(weights):
            hidden = torch.addmm(layer[-1], hidden.relu() if depth else hidden, layer[:-1])
        gradient = torch.autograd.grad(torch.nn.functional.cross_entropy(hidden, classes), weights, create_graph=True)
        loss = 1 - torch.cosine_similarity(torch.cat([part.ravel() for part in gradient]), observed, dim=0)
        free.grad = torch.autograd.grad(loss, free)[0].sign()
        optimizer.step()


def check_speed(data_directory: Path, case: PublishedCase, steps: int = 150) -> bool:
    """CPU time for a step of one restart, the best of three. Ours includes the pooling."""
    table, labels, layout = load_table(data_directory, case.table)
    rng, labels = np.random.default_rng(0), labels[: case.batch]
    victim = tableak.Victim.untrained(layout.inputs, rng)
    update = victim.update(layout.encode(table[: case.batch]), labels)
    timings = []
    for _ in range(3):
        start = time.process_time()
        tableak.reconstruct(victim, update, labels, layout, rng, restarts=case.restarts, steps=steps)
        middle = time.process_time()
        run_autograd_restart(victim, update, labels, layout, steps)
        timings.append([(middle - start) / case.restarts, time.process_time() - middle])
    actual, peer = np.min(timings, axis=0) / steps * 1e6
    print(f"  {actual:.0f} µs a step, against {peer:.0f} µs by autograd: {peer / actual:.1f} times as fast")
    return bool(peer / actual >= MIN_SPEEDUP)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--batches", type=int, default=20, help="0 measures the speed alone")
    parser.add_argument("--case", choices=CASES, action="append")
    arguments = parser.parse_args()
    for name in ("adult.data", "adult.test", "german.data"):
        if not (arguments.data_directory / name).is_file():
            parser.error(f"{arguments.data_directory} has no {name}")
    met = []
    for name in arguments.case or CASES:
        print(name)
        met.append(check_speed(arguments.data_directory, CASES[name]))
        if arguments.batches:
            met.append(check_accuracy(arguments.data_directory, CASES[name], arguments.batches))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())

"""The AUPRC of a warm start and of a cold start on a new month, at several budgets.

    python benchmarks/warm_start.py [--rows 1000000] [--seeds 3] [--models mlp trees] [--unit transaction]

Three simulated tables with different seeds are last month, this month and the test month. Last month's model has ε = 1.
Each cell is the mean AUPRC over the seeds, with its standard deviation. "Unchanged" is last month's model.
"""

import argparse

import numpy as np
from sklearn.metrics import average_precision_score

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.table import read_table
from dpxfin.federation.consortium import create_consortium
from dpxfin.federation.plan import make_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import train_federation
from dpxfin.mechanisms import new_key

EPSILONS = (0.25, 0.5, 1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--prevalence", type=float, default=None)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=["mlp", "trees"])
    parser.add_argument("--unit", default="transaction")
    options = parser.parse_args()
    *months, test = (
        read_table(create_simulated_source(options.rows, seed=seed, prevalence=options.prevalence), unit=options.unit)
        for seed in (11, 12, 13)
    )
    split = TrainingSettings(unit=options.unit)
    last_month, this_month = (create_consortium(table, split, new_key(0), test).banks for table in months)

    def train_model(banks, model, epsilon, seed, initial=None):
        settings = TrainingSettings(model=model, unit=options.unit, epsilon=epsilon, seed=seed)
        plan = None if initial is None else make_plan(settings, ())
        return train_federation(banks, settings, plan=plan, initial=initial).detector

    def format_cell(detectors):
        values = [average_precision_score(test.labels, detector.compute_margins(test.values)) for detector in detectors]
        return f"{np.mean(values):.3f} ± {np.std(values, ddof=min(1, len(values) - 1)):.3f}"

    print(f"| Model | Start | Unchanged | {' | '.join(f'ε = {epsilon:g}' for epsilon in EPSILONS)} |")
    print("|---" * (3 + len(EPSILONS)) + "|")
    for model in options.models:
        earlier = [train_model(last_month, model, 1.0, 100 + seed) for seed in range(options.seeds)]
        for start, initials in (("warm", earlier), ("cold", [None] * options.seeds)):
            cells = [format_cell(earlier) if start == "warm" else ""]
            for epsilon in EPSILONS:
                cells.append(format_cell(train_model(this_month, model, epsilon, *run) for run in enumerate(initials)))
            print(f"| {model} | {start} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

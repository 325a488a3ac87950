"""The account unit beside the row unit, and what incoming activity would add if it were bought from the budget.

    python benchmarks/accounts.py [--subgraph HI-Small_laundering_subgraph.csv] [--rows 5000000]

Models train on days 1-6 and are tested on days 9-10. On the subgraph, negatives are weighted up to 0.1% prevalence.
"""

import argparse
from dataclasses import replace

import numpy as np
import pyarrow as pa
from xgboost import XGBClassifier

from dpxfin.accounting import gaussian_noise_std
from dpxfin.datasets.accounts import hash_names
from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.features.history import list_history_inputs
from dpxfin.datasets.readers import joining
from dpxfin.datasets.readers.sources import open_source
from dpxfin.datasets.readers.times import parse_split_date
from dpxfin.datasets.table import read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key, noisy_counts
from dpxfin.validation.statistics import auprc, compare

RECEIVERS_COUNTED = 4  # for each sender, which bounds its part in the released counts


def select_days(table, first, last):
    start, end = (parse_split_date(f"2022-09-{day:02}") for day in (first, last + 1))
    return np.flatnonzero((table.times >= start) & (table.times < end))


def remove_history(table):
    row_input_count = table.values.shape[1] - len(list_history_inputs(table.schema))
    schema = table.schema.model_copy(update={"unit": "transaction", "history": False})
    return replace(table, values=np.ascontiguousarray(table.values[:, :row_input_count]), accounts=None, schema=schema)


def compute_private_scores(table, train, test, seeds, **options):
    settings = TrainingSettings(unit=table.schema.unit, **options)
    consortium = create_consortium(table.select(train), settings, new_key(0), table.select(test))
    runs = (train_federation(consortium.banks, settings.model_copy(update={"seed": seed})) for seed in seeds)
    return [run.detector.compute_scores(consortium.test.values) for run in runs]


def compute_xgboost_scores(values, labels, train, test):
    """Pooled XGBoost without privacy, on the positives and at most 100,000 negatives."""
    negatives = np.random.default_rng(0).permutation(train[~labels[train]])[:100_000]
    rows = np.concatenate([train[labels[train]], negatives])
    model = XGBClassifier(n_estimators=200, max_depth=4, learning_rate=0.05).fit(values[rows], labels[rows])
    return model.predict_proba(values[test])[:, 1]


def count_incoming_senders(source, table, epsilon):
    """For each row, the senders that paid its sender and its receiver in earlier two-day periods.

    A sender counts for its first four new receivers only, so each count is an increment of sensitivity 2 in all.
    """
    parts = list(joining.extract_parts(source, table.schema))
    receivers = hash_names(pa.concat_arrays([part.counterparties for part in parts]))
    codes = np.unique(np.concatenate([table.accounts, receivers]), return_inverse=True)[1]
    senders, receivers = np.split(codes, 2)
    period = np.minimum((table.times - table.times.min()) // 172_800, 5).astype(int)
    order = np.lexsort((table.times, senders))
    first = order[np.sort(np.unique((senders * len(codes) + receivers)[order], return_index=True)[1])]
    counted_rows = first[np.arange(len(first)) - np.searchsorted(senders[first], senders[first]) < RECEIVERS_COUNTED]
    for budget in (None, epsilon):
        counts = np.zeros((7, codes.max() + 1), dtype=np.int64)
        rows = first if budget is None else counted_rows
        np.add.at(counts, (period[rows] + 1, receivers[rows]), 1)
        if budget is not None:  # once, for all banks together: the most favourable case
            noise = gaussian_noise_std(epsilon=budget, delta=1e-8, sensitivity=RECEIVERS_COUNTED**0.5)
            counts[1:] = noisy_counts(counts[1:], noise_std=noise, rng=np.random.default_rng(0))
        totals = counts.cumsum(axis=0)
        yield np.column_stack([totals[period, senders], totals[period, receivers]]).astype(np.float32)


def compare_units(name, source, seeds):
    accounts = read_table(source, unit="account")
    rows = remove_history(accounts)
    train, test = select_days(accounts, 1, 6), select_days(accounts, 9, 10)
    labels = accounts.labels[test]
    weights = np.where(labels, 1.0, 999 * labels.sum() / (~labels).sum())

    def format_mean_auprc(runs):
        return f"{np.mean([auprc(scores, labels, weights=weights) for scores in runs]):.3f}"

    print(f"\n{name}: AUPRC at 0.1%, mean of {len(seeds)} runs\n\n| Training | Account | Row |\n|---|---|---|")
    for title, options in [*((f"ε = {e}", {"epsilon": e}) for e in (1, 3, 8)), ("No privacy", {"method": "fedavg"})]:
        account_runs, row_runs = (
            compute_private_scores(table, train, test, seeds, **options) for table in (accounts, rows)
        )
        print(f"| {title} | {format_mean_auprc(account_runs)} | {format_mean_auprc(row_runs)} |", flush=True)
        if options.get("epsilon") == 3:
            clusters = accounts.accounts[test]
            pairs = list(zip(account_runs, row_runs, strict=True))
            differences = {
                title: [compare(a, b, labels, weights=row_weights, clusters=clusters, rng=0).auprc for a, b in pairs]
                for title, row_weights in (("at 0.1%", weights), ("unweighted", None))
            }
            calibration_ratios = [
                np.mean([scores.mean() for scores in runs]) / labels.mean() for runs in (account_runs, row_runs)
            ]
    tables = [accounts.values, rows.values]
    tables += [np.hstack([accounts.values, extra]) for extra in count_incoming_senders(source, accounts, epsilon=1.5)]
    trees = [format_mean_auprc([compute_xgboost_scores(values, accounts.labels, train, test)]) for values in tables]
    print(f"| XGBoost, no privacy | {trees[0]} | {trees[1]} |")
    for title, values in differences.items():
        text = ", ".join(f"{difference:.3f}" for difference in values)
        print(f"Account minus row at ε = 3, {title}, clustered by account: {text}")
    print(f"Mean score over prevalence at ε = 3: account {calibration_ratios[0]:.2f}, row {calibration_ratios[1]:.2f}")
    print(f"XGBoost with incoming counts: {trees[2]} exact, {trees[3]} released at ε = 1.5")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subgraph")
    parser.add_argument("--rows", type=int, default=5_000_000, help="simulated rows; 0 for none")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    seeds = range(100, 100 + options.seeds)
    if options.subgraph:
        compare_units("The laundering subgraph", open_source(options.subgraph), seeds)
    if options.rows:
        compare_units(f"{options.rows:,} simulated rows", create_simulated_source(options.rows, seed=7), seeds)


if __name__ == "__main__":
    main()

"""Does a bank detect more with dpxfin than without it? AUPRC at ε = 1 and δ = 1e-8, with default settings.

    python benchmarks/joining.py [CASE ...] [--ieee FILE] [--handbook FILE]

The cases:
  exports    Ten banks' exports, split at 2022-09-08. Each bank's models are tested on its own later rows.
  small      One of the ten keeps a twentieth of its customers. Its models are tested on all twenty twentieths of the
             later rows, each scored as a table of its own, because one twentieth has too few positives.
  typology   One of the ten has no training rows of a typology, which its test rows do have.
  simulator  An AMLworld file at 5 banks, trained on days 1-6 and tested on days 9-10.
  ieee       IEEE-CIS at 5 banks, tested on the last 20% by time. FILE has its columns, with the label isFraud.
  handbook   The Fraud Detection Handbook's protocol: a week of training from 2018-07-25, a week of label delay, and a
             week of tests without the cards known to be compromised. FILE has the raw simulated transactions.

"Own" is non-private XGBoost on the shared model's features, with the better of two settings as judged on the test
rows. "Own, local features" also has the personalized model's local features. The personalized model is compared with
the better of those. Shared and personalized results are means over runs of the private training, with their ranges.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from xgboost import XGBClassifier

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.customers import select_sides
from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.readers.times import parse_split_date
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.simulator.exports import EXPORT_ROLES
from dpxfin.datasets.table import read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key
from dpxfin.models.personalization.boosting import BoostedTrees
from dpxfin.models.personalization.context import ColumnRoles
from dpxfin.models.personalization.model import DEFAULT_LABEL_DELAY_DAYS, prepare_training
from dpxfin.models.personalization.selection import Combination, select_candidate
from dpxfin.validation.statistics import auprc

CASES = ("exports", "small", "typology", "simulator", "ieee", "handbook")
BANK_NAMES = tuple(f"bank-{number}" for number in range(10))
EXPORT_SETTINGS = DataSettings(**EXPORT_ROLES, bank_names=BANK_NAMES)
HANDBOOK_SETTINGS = DataSettings(
    label="TX_FRAUD", time="TX_DATETIME", customer="CUSTOMER_ID", counterparty="TERMINAL_ID", amount="TX_AMOUNT"
)
SPLIT_DATE = "2022-09-08"
SHARD_COUNT = 20
DEFAULT_OWN, OWN, LOCAL_OWN, SHARED, PERSONALIZED = "default own", "own", "local own", "shared", "personalized"


def train_shared_models(banks, options):
    """Return one detector for each run of the private training on `banks`."""
    unit = next(iter(banks.values())).schema.unit
    seeds = range(options.seed, options.seed + options.runs)
    return [train_federation(banks, TrainingSettings(unit=unit, seed=seed)).detector for seed in seeds]


def partition_table(table, options, bank_count=None):
    """Return each bank's rows of `table`, all of which are training rows."""
    settings = TrainingSettings(unit=table.schema.unit, banks=bank_count)
    return create_consortium(table, settings, new_key(options.seed), table.select(np.arange(1))).banks


def compute_default_xgboost_margins(values, labels, test_values):
    """Fit XGBoost's defaults to all rows, with the step limit without which they diverge on rare positives."""
    model = XGBClassifier(max_delta_step=1, base_score=labels.mean(), missing=MISSING)
    return model.fit(values, labels).predict(test_values, output_margin=True)


def compute_bank_margins(detectors, training_frame, test_frame, history=None, test_history=None):
    """Return the margins on `test_frame` by model: one array for each baseline, and one per run for the others."""
    schema = detectors[0].schema
    roles = ColumnRoles.from_schema(schema, DataSettings())
    model, rows, values = prepare_training(detectors[0], training_frame, history, roles, DEFAULT_LABEL_DELAY_DAYS)
    test_history = training_frame if test_history is None else test_history
    unlabelled_frame = test_frame.drop(columns=schema.label)
    test_values = np.concatenate(list(model.read_raw_features(unlabelled_frame, test_history)))
    shared_values, (test_shared_values, test_tree_values) = (
        model.split_values(values)[0],
        model.split_values(test_values),
    )

    all_rows, margins = np.arange(len(values)), defaultdict(list)
    width = sum(index < len(list_inputs(schema)) for index in model.tree_inputs)
    own_values, test_own_values = rows.values[:, :width].copy(), test_tree_values[:, :width].copy()
    if rows.labels.any():
        margins[DEFAULT_OWN] = [compute_default_xgboost_margins(own_values, rows.labels, test_own_values)]
        margins[OWN] = [BoostedTrees.fit(own_values, rows.labels, all_rows).compute_margins(test_own_values)]
        local_trees = BoostedTrees.fit(rows.training_values, rows.labels, all_rows)
        margins[LOCAL_OWN] = [local_trees.compute_margins(test_tree_values)]
    else:
        margins.update({name: [np.zeros(len(test_values))] for name in (DEFAULT_OWN, OWN, LOCAL_OWN)})
    for detector in detectors:
        run_rows = replace(rows, shared_margins=detector.compute_margins(shared_values))
        selection = select_candidate(run_rows)
        combination = Combination.fit(selection.candidate, run_rows, all_rows)
        margins[SHARED].append(detector.compute_margins(test_shared_values))
        margins[PERSONALIZED].append(combination.compute_margins(test_tree_values, margins[SHARED][-1]))
    return margins


def measure_margins(margins, labels, is_included=slice(None)):
    """Return each model's AUPRC in each run on the rows `is_included`, or None if those lack a positive."""
    labels = np.asarray(labels, dtype=bool)[is_included]
    if not labels.any():
        return None
    return {name: [auprc(run[is_included], labels) for run in runs] for name, runs in margins.items()}


def print_row(title, bank_results, target):
    """Print the means over `bank_results`, each of which maps a model to its AUPRC in each run."""
    bank_results = [result for result in bank_results if result is not None]
    if not bank_results:
        print(f"{title}: the test rows have no positives, so use more rows", flush=True)
        return
    runs = {name: np.mean([result[name] for result in bank_results], axis=0) for name in bank_results[0]}
    own = max((runs[name][0] for name in (DEFAULT_OWN, OWN) if name in runs), default=None)
    local_own = runs[LOCAL_OWN][0] if LOCAL_OWN in runs else None
    cells = ["" if value is None else f"{value:.3f}" for value in (own, local_own)]
    for name in (SHARED, PERSONALIZED):
        values = runs.get(name)
        cells.append("" if values is None else f"{values.mean():.3f} ({values.min():.3f}-{values.max():.3f})")
    cells.append("" if own is None else f"{runs[SHARED].mean() / own:.2f}")
    cells.append("" if local_own is None else f"{runs[PERSONALIZED].mean() / max(own, local_own):.2f}")
    print(f"| {title} | {' | '.join(cells)} | {target} |", flush=True)


def find_typology_rows(simulation, frame, typologies):
    """Return a mask of the rows of the export `frame` that belong to an attempt of one of `typologies`."""
    with tempfile.TemporaryDirectory() as directory:
        simulation.write_patterns(path := Path(directory) / "patterns.txt")
        lines = path.read_text(encoding="ascii").splitlines()
    keys, is_selected = set(), False
    for line in lines:
        if line.startswith("BEGIN"):
            is_selected = line.partition(" - ")[2].partition(":")[0] in typologies
        elif is_selected and line[:1].isdigit():
            time, _, payer, _, payee = line.split(",")[:5]
            keys |= {(pd.Timestamp(time), payer, payee), (pd.Timestamp(time), payee, payer)}
    positives = frame[frame["sar_filed"] == 1]
    accounts, counterparties = (positives[name].str.rpartition("-")[2] for name in ("account_id", "counterparty_id"))
    is_match = [key in keys for key in zip(positives["booked_at"], accounts, counterparties, strict=True)]
    return frame.index.isin(positives.index[is_match])


def split_export(frame):
    """Return the training rows and the test rows of the export `frame`."""
    is_training = frame["booked_at"] < SPLIT_DATE
    return frame[is_training], frame[~is_training]


def measure_exports(cases, options):
    """Run those of the cases "exports", "small" and "typology" that are in `cases`. They share one table."""
    simulation = simulate(options.payments, seed=options.seed, prevalence=0.002)
    frame = simulation.to_exports(len(BANK_NAMES))
    frame = frame[frame["booked_at"] < "2022-09-11"]  # later rows are almost all laundering, as in AMLworld
    exports = dict(list(frame.groupby("institution", observed=True)))
    table = read_table(split_export(frame)[0], EXPORT_SETTINGS, unit="customer")
    banks, schema = partition_table(table, options), table.schema
    del table

    def compute_replacement_margins(name, training_frame, test_frame, test_history):
        replacement = read_table(training_frame, schema=schema).sort_by_account()
        detectors = train_shared_models(banks | {name: replacement}, options)
        return compute_bank_margins(detectors, training_frame, test_frame, test_history=test_history)

    if "exports" in cases:
        detectors = train_shared_models(banks, options)
        splits = (split_export(exports[name]) for name in BANK_NAMES[: options.banks])
        results = [measure_margins(compute_bank_margins(detectors, *split), split[1]["sar_filed"]) for split in splits]
        print_row(f"Bank exports, {len(results)} of 10 banks", results, "ratios of 0.8 and 1")
    if "small" in cases:
        results = []
        for name in BANK_NAMES[: options.differing_banks]:
            export = exports[name]
            codes, customers = pd.factorize(export["customer_id"])
            shards = np.random.default_rng(options.seed).permutation(len(customers))[codes] % SHARD_COUNT
            # With a prefix on its ids, no feature of one shard reads another shard's rows.
            prefixes = "s" + pd.Series(shards, export.index).astype(str) + "-"
            export = export.assign(
                **{key: prefixes + export[key].astype(str) for key in ("account_id", "counterparty_id")}
            )
            earlier_frame, test_frame = split_export(export)
            margins = compute_replacement_margins(name, split_export(export[shards == 0])[0], test_frame, earlier_frame)
            results.append(measure_margins(margins, test_frame["sar_filed"]))
        print_row(f"A twentieth of the customers, {len(results)} banks in turn", results, "personalized ratio of 1.5")
    if "typology" in cases:
        results, typology_results = [], []
        typology_indices = frame.index[find_typology_rows(simulation, frame, options.typologies)]
        for name in BANK_NAMES[: options.differing_banks]:
            training_frame, test_frame = split_export(exports[name])
            training_frame = training_frame[~training_frame.index.isin(typology_indices)]
            margins = compute_replacement_margins(name, training_frame, test_frame, training_frame)
            labels = test_frame["sar_filed"].to_numpy(bool)
            results.append(measure_margins(margins, labels))
            typology_results.append(measure_margins(margins, labels, ~labels | test_frame.index.isin(typology_indices)))
        print_row(f"Never saw {' or '.join(options.typologies)}, {len(results)} banks in turn", results, "")
        print_row("The same, on only those positives", typology_results, "")


def measure_simulator(options):
    """Run the case "simulator". A payment's margin is that of its higher side, as in `dpxfin score`."""
    table = read_table(create_simulated_source(options.rows, seed=options.seed), unit="customer")
    training_end, test_start, test_end = (parse_split_date(f"2022-09-{day:02}") for day in (7, 9, 11))
    test = table.select(np.flatnonzero((table.times >= test_start) & (table.times < test_end)))
    table = table.select(np.flatnonzero(table.times < training_end))
    detectors = train_shared_models(partition_table(table, options, 5), options)
    side_margins = (detector.compute_margins(test.values) for detector in detectors)
    margins = {SHARED: [run[select_sides(test.schema, run)] for run in side_margins]}
    print_row(f"Simulator, {options.rows:,} rows", [measure_margins(margins, test.labels[::2])], "shared 0.15")


def read_frame(path):
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)


def measure_ieee(options):
    """Run the case "ieee". Its own model is pooled over the five banks."""
    frame = read_frame(options.ieee).sort_values("TransactionDT", kind="stable")
    table = read_table(frame, DataSettings(label="isFraud", ignore=("TransactionID", "TransactionDT")))
    training, test = (table.select(rows) for rows in np.split(np.arange(len(table)), [int(0.8 * len(table))]))
    own_trees = BoostedTrees.fit(training.values, training.labels, np.arange(len(training)))
    detectors = train_shared_models(partition_table(training, options, 5), options)
    margins = {
        DEFAULT_OWN: [compute_default_xgboost_margins(training.values, training.labels, test.values)],
        OWN: [own_trees.compute_margins(test.values)],
        SHARED: [detector.compute_margins(test.values) for detector in detectors],
    }
    print_row("IEEE-CIS, own model pooled", [measure_margins(margins, test.labels)], "shared 0.41")


def measure_handbook(options):
    """Run the case "handbook". Five banks train the release, and it is personalized on the whole training week."""
    frame = read_frame(options.handbook)[["TX_DATETIME", "CUSTOMER_ID", "TERMINAL_ID", "TX_AMOUNT", "TX_FRAUD"]]
    days = (pd.to_datetime(frame["TX_DATETIME"]) - pd.Timestamp("2018-07-25")).dt.days

    def select_days(first, last):
        return frame[days.between(first, last)]

    history, training_frame, test_frame = select_days(-60, -1), select_days(0, 6), select_days(14, 20)
    table = read_table(training_frame, HANDBOOK_SETTINGS, unit="customer", earlier=history)
    detectors = train_shared_models(partition_table(table, options, 5), options)
    margins = compute_bank_margins(detectors, training_frame, test_frame, history, select_days(-46, 13))
    # A card is excluded from a test day if it had a fraud between the start of training and 8 days before that day.
    frauds = select_days(0, 20).query("TX_FRAUD == 1")
    first_fraud_days = test_frame["CUSTOMER_ID"].map(days[frauds.index].groupby(frauds["CUSTOMER_ID"]).min())
    is_included = ~(first_fraud_days <= days[test_frame.index] - 8).to_numpy()
    result = measure_margins(margins, test_frame["TX_FRAUD"], is_included)
    print_row(f"Fraud Detection Handbook, {is_included.sum():,} test rows", [result], "personalized above 0.658")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help="default: all that have their data")
    parser.add_argument("--ieee", type=Path, metavar="FILE", help="a Parquet or CSV file")
    parser.add_argument("--handbook", type=Path, metavar="FILE", help="a Parquet or CSV file")
    parser.add_argument("--payments", type=int, default=1_500_000, help="payments in the ten exports")
    parser.add_argument("--rows", type=int, default=5_000_000, help="rows of the case simulator")
    parser.add_argument("--banks", type=int, default=10, choices=range(1, 11), help="banks that exports tests")
    parser.add_argument("--differing-banks", type=int, default=4, choices=range(1, 11), help="for small and typology")
    parser.add_argument("--typologies", nargs="+", default=["GATHER-SCATTER", "SCATTER-GATHER"], metavar="NAME")
    parser.add_argument("--runs", type=int, default=3, help="runs of the private training")
    parser.add_argument("--seed", type=int, default=1, help="of the simulator, and of the first run")
    options = parser.parse_args()
    missing_cases = [case for case in ("ieee", "handbook") if getattr(options, case) is None]
    for case in set(options.cases) & set(missing_cases):
        parser.error(f"the case {case} requires --{case} FILE")
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, got {options.runs}")
    cases = options.cases or [case for case in CASES if case not in missing_cases]

    print(f"AUPRC at ε = 1 and δ = 1e-8, mean of {options.runs} runs, seed {options.seed}\n")
    print("| Data | Own | Own, local features | Shared | Personalized | Shared / own | Personalized / own | Target |")
    print("|---" * 8 + "|", flush=True)
    if {"exports", "small", "typology"} & set(cases):
        measure_exports(cases, options)
    for case, measure in {"simulator": measure_simulator, "ieee": measure_ieee, "handbook": measure_handbook}.items():
        if case in cases:
            measure(options)


if __name__ == "__main__":
    main()

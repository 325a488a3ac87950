"""The default private training beside pooled XGBoost without privacy: ε = 1, 5 IID banks, five random 70/30 splits.

    python benchmarks/utility.py HI-Small_sample.csv UCI_Credit_Card.csv

Runs use secret noise, so figures vary a little. XGBoost gets the same raw features as the private model.
"""

import argparse

import numpy as np
from xgboost import XGBClassifier

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key
from dpxfin.validation.statistics import auc


def evaluate_split(table, repeats):
    """Our AUC by default and by the paper's rule, XGBoost's with and without the sending bank, and our calibration."""
    consortium = create_consortium(table, TrainingSettings(partition="iid"), new_key())
    test, banks = consortium.test, consortium.banks
    repeated = {
        name: rows.select(np.repeat(np.arange(len(rows)), np.where(rows.labels, 1, repeats)))
        for name, rows in banks.items()
    }
    scores = [
        train_federation(repeated, TrainingSettings(**options)).detector.compute_scores(test.values)
        for options in ({}, {"method": "dpxfin"})
    ]
    values, labels = (np.concatenate([getattr(rows, part) for rows in banks.values()]) for part in ("values", "labels"))
    is_not_bank = [column.name != "From Bank" for column in list_inputs(table.schema)]
    for columns in (slice(None), is_not_bank):
        model = XGBClassifier(n_estimators=200, max_depth=4, learning_rate=0.05)
        model.fit(values[:, columns], labels, sample_weight=np.where(labels, 1, repeats))  # as repeating the rows
        scores.append(model.predict_proba(test.values[:, columns])[:, 1])
    calibration_ratio = scores[0] @ np.where(test.labels, 1, repeats) / test.labels.sum()
    return [*(auc(model_scores, test.labels) for model_scores in scores), calibration_ratio]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("amlworld")
    parser.add_argument("credit_card")
    options = parser.parse_args()
    sample = read_table(options.amlworld)
    negative_repeats = round(999 * sample.labels.sum() / (~sample.labels).sum())
    cases = {
        "HI-Small sample": (sample, 1),
        "The same, negatives repeated to 0.1%": (sample, negative_repeats),
        "UCI Credit Card": (read_table(options.credit_card, DataSettings(label="default.payment.next.month")), 1),
    }
    print("| Table | Default | Paper's rule | XGBoost | XGBoost without the bank | Mean score / prevalence |")
    print("|---" * 6 + "|")
    for name, case in cases.items():
        medians = np.median([evaluate_split(*case) for _ in range(5)], axis=0)
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in medians)} |", flush=True)


if __name__ == "__main__":
    main()

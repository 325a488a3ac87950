"""Laundering must not be easier to detect in simulated rows than in HI-Small.

With `-s` these tests print their metrics. SIMULATED_ROWS=5078345 runs them at HI-Small's own size and prevalence.
"""

# ruff: noqa: T201
import os

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from dpxfin.datasets.amlworld import PAYMENT_FORMATS, USD_PER_UNIT
from dpxfin.datasets.simulator import PREVALENCE, simulate

xgboost = pytest.importorskip("xgboost")

ROW_COUNT = int(os.environ.get("SIMULATED_ROWS", 400_000))
POSITIVE_COUNT = 5177
COLUMNS = ["time", "bank", "payer", "to_bank", "payee", "received", "to_currency", "paid", "currency", "format", "y"]


def prepare_frame(frame):
    frame = frame.set_axis(COLUMNS, axis=1).assign(row_position=np.arange(len(frame)) / len(frame))
    frame["time"] = pd.to_datetime(frame.time)
    frame["minute"] = (frame.time - pd.Timestamp("2022-09-01")) // pd.Timedelta(minutes=1)
    frame["log_usd"] = np.log(frame.paid * frame.currency.map(USD_PER_UNIT))
    return frame


def read_frame(path):
    return prepare_frame(pd.read_csv(path, dtype=dict.fromkeys([1, 2, 3, 4], str)))


@pytest.fixture(scope="module")
def simulated():
    return prepare_frame(
        simulate(
            ROW_COUNT, seed=int(os.environ.get("SIMULATED_SEED", 0)), prevalence=POSITIVE_COUNT / ROW_COUNT
        ).to_frame()
    )


@pytest.fixture(scope="module")
def sample(simulated):
    """Every positive and two negatives per positive, as in the HI-Small sample."""
    return pd.concat(
        [simulated[simulated.y == 1], simulated[simulated.y == 0].sample(2 * POSITIVE_COUNT, random_state=0)]
    )


def compute_row_features(frame):
    columns = [
        frame.log_usd,
        frame.time.dt.hour,
        frame.time.dt.day_of_week >= 5,
        frame.payer == frame.payee,
        frame.bank == frame.to_bank,
        frame.currency != frame.to_currency,
        *(frame.format == name for name in PAYMENT_FORMATS),
        *(frame.currency == name for name in USD_PER_UNIT),
    ]
    return np.column_stack(columns).astype(np.float32)


def parse_ids(frame):
    banks = [frame[name].astype(int) for name in ("bank", "to_bank")]
    accounts = [frame[name].map(lambda text: int(text, 16)) for name in ("payer", "payee")]
    return np.column_stack([*banks, *accounts])


def compute_sender_history(frame):
    """Compute features of the sender's payments in strictly earlier minutes."""
    payer, payee = (pd.factorize(frame[name])[0] for name in ("payer", "payee"))
    minute = frame.minute.to_numpy()
    pair = pd.factorize(payer * len(frame) + payee)[0]
    is_new_pair = pd.Series(minute).groupby(pair).transform("min").to_numpy() == minute
    order = np.argsort(payer * 10**6 + minute)
    sort_keys = (payer * 10**6 + minute)[order]
    stops = np.searchsorted(sort_keys, sort_keys)
    cumulative_sums = [np.r_[0, np.cumsum(column[order])] for column in (is_new_pair, frame.log_usd.to_numpy())]
    columns = [is_new_pair[order], np.minimum(np.where(stops > 0, sort_keys - sort_keys[stops - 1], 10**5), 10**5)]
    for window in 60, 1440, 4 * 1440, 10**5:
        starts = np.searchsorted(sort_keys, sort_keys - window)
        columns += [stops - starts, cumulative_sums[0][stops] - cumulative_sums[0][starts]]
    mean_log_usd = (cumulative_sums[1][stops] - cumulative_sums[1][starts]) / np.where(
        stops > starts, stops - starts, np.nan
    )
    features = np.empty((len(frame), len(columns) + 1), np.float32)
    for index, column in enumerate([*columns, frame.log_usd.to_numpy()[order] - mean_log_usd]):
        features[order, index] = column
    return features


def predict_with_xgboost(features, labels, train, test):
    model = xgboost.XGBClassifier(n_estimators=200, max_depth=4, learning_rate=0.05, n_jobs=1)
    return model.fit(features[train], labels[train]).predict_proba(features[test])[:, 1]


def compute_prevalence_weights(labels):
    return np.where(labels == 1, PREVALENCE / labels.mean(), (1 - PREVALENCE) / (1 - labels.mean()))


def evaluate_xgboost(features, labels, train, test):
    """Return XGBoost's test AUC, its unweighted AUPRC, and its AUPRC reweighted to HI-Small's prevalence."""
    scores, test_labels = predict_with_xgboost(features, labels, train, test), labels[test]
    weights = compute_prevalence_weights(test_labels)
    precisions = [average_precision_score(test_labels, scores, sample_weight=weight) for weight in (None, weights)]
    return np.array([roc_auc_score(test_labels, scores), *precisions])


def cross_validate(name, features, frame, fold_count=3):
    fold = np.random.default_rng(0).integers(fold_count, size=len(frame))
    metrics = np.mean(
        [evaluate_xgboost(features, frame.y.to_numpy(), fold != k, fold == k) for k in range(fold_count)], axis=0
    )
    print(f"\n{name}: AUC, AUPRC at 1 in 3, AUPRC at 0.1%: {metrics.round(3)}")
    return metrics


def measure_history_gain(name, frame, resample_count=0):
    """Return the ratio of AUPRC at 0.1% with and without sender history. Train on days 1-6 and test on days 9-10.

    With a `resample_count`, return the ratio plus two bootstrap standard errors: a one-sided 97.7% bound.
    """
    day, labels = frame.minute.to_numpy() // 1440 + 1, frame.y.to_numpy()
    sampling_keys = np.where(labels == 1, 0, np.random.default_rng(0).random(len(frame)) * len(frame))
    train, test = (
        (day <= 6) & (sampling_keys < ROW_COUNT / 10),
        (day >= 9) & (day <= 10) & (sampling_keys < ROW_COUNT / 2),
    )
    is_used = train | test
    row_features = compute_row_features(frame[is_used])
    feature_sets = [row_features, np.c_[row_features, compute_sender_history(frame)[is_used]]]
    scores = [
        predict_with_xgboost(features, labels[is_used], train[is_used], test[is_used]) for features in feature_sets
    ]
    weights = compute_prevalence_weights(labels[test])

    def compute_auprcs(counts):
        return [average_precision_score(labels[test], values, sample_weight=weights * counts) for values in scores]

    without_history, with_history = compute_auprcs(1)
    gain = with_history / without_history
    resamples = np.random.default_rng(0).poisson(size=(resample_count, len(weights)))
    error = np.std([np.divide(*compute_auprcs(counts)[::-1]) for counts in resamples]) if resample_count else 0
    print(
        f"\n{name}: AUPRC {without_history:.3f} without history and {with_history:.3f} with: {gain:.2f} ± {error:.2f}"
    )
    return gain + 2 * error


def select_laundering_subgraph(frame):
    """Select the rows between accounts that have a laundering payment, as in the HI-Small subgraph."""
    launderers = pd.concat([frame.payer[frame.y == 1], frame.payee[frame.y == 1]]).unique()
    return frame[frame.payer.isin(launderers) & frame.payee.isin(launderers)]


def test_row_features_are_no_more_predictive_than_in_hi_small(sample, public_data):
    real = read_frame(public_data("amlworld/HI-Small_sample.csv"))
    real_result, simulated_result = (
        cross_validate("real", compute_row_features(real), real),
        cross_validate("simulated", compute_row_features(sample), sample),
    )
    assert (simulated_result <= real_result).all() and simulated_result[0] > real_result[0] - 0.03
    rounded = sample.assign(log_usd=sample.log_usd.where(sample.y == 0, sample.log_usd.round()))
    assert (
        cross_validate("control with round amounts", compute_row_features(rounded), rounded, fold_count=2)[0]
        > real_result[0]
    )


def test_ids_are_no_more_predictive_than_in_hi_small(sample, public_data):
    real = read_frame(public_data("amlworld/HI-Small_sample.csv"))
    real_result = cross_validate("real ids", parse_ids(real), real)
    assert (cross_validate("simulated ids", parse_ids(sample), sample)[:2] <= real_result[:2]).all()


def test_row_index_does_not_predict_label(sample):
    """The null AUC has a standard deviation of 0.005, so the limit 0.52 has a false-alarm rate of 1 in 30,000."""
    assert cross_validate("row_position", sample[["row_position"]].to_numpy(), sample, fold_count=2)[0] < 0.52
    appended = sample[["row_position"]].to_numpy() + 0.1 * sample[["y"]].to_numpy()
    assert cross_validate("control with later positives", appended, sample, fold_count=2)[0] > 0.52


def test_history_gain_does_not_exceed_hi_small_subgraph(simulated, public_data):
    real_result = measure_history_gain(
        "real subgraph", read_frame(public_data("amlworld/HI-Small_laundering_subgraph.csv")), resample_count=50
    )
    assert 1.5 < measure_history_gain("all simulated rows", simulated) <= real_result
    if POSITIVE_COUNT / ROW_COUNT <= PREVALENCE:  # in a smaller table this selection keeps far more of the accounts
        assert 1 < measure_history_gain("simulated subgraph", select_laundering_subgraph(simulated)) <= real_result
    control = simulated.assign(payer=simulated.payer.where(simulated.y == 0, simulated.row_position.astype(str)))
    assert measure_history_gain("control with launderers that have no history", control) > real_result

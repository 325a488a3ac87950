import tracemalloc

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

from dpxfin.datasets.accounts import mix_bits
from dpxfin.datasets.row_keys import MISSING_DAY
from dpxfin.spec import verifies
from dpxfin.validation.evaluation.accumulator import ScoreAccumulator, UnitAccumulator
from dpxfin.validation.evaluation.sampling import FeatureSample
from dpxfin.validation.statistics import evaluate, recall_at


def generate_rows(row_count, *, rows_per_unit=1, decimals=17, seed=0):
    """Rows of one unit are copies of each other."""
    rng, unit_count = np.random.default_rng(seed), row_count // rows_per_unit
    scores = expit(rng.normal(-3, 2, unit_count)).round(decimals)
    columns = (scores, rng.random(unit_count) < scores, mix_bits(np.arange(1, unit_count + 1, dtype=np.uint64)))
    return [column.repeat(rows_per_unit) for column in columns]


def measure_rows(*columns, batch_count=1):
    with ScoreAccumulator() as accumulator:
        for batch in zip(*(np.array_split(column, batch_count) for column in columns), strict=True):
            accumulator.add_batch(*batch)
        return accumulator.measure_rows()


@verifies("EVA-1")
@pytest.mark.parametrize(("row_count", "decimals"), [(40, 17), (5000, 17), (5000, 1)])
def test_point_estimates_are_exact_with_and_without_ties(row_count, decimals):
    scores, labels, units = generate_rows(row_count, decimals=decimals)
    result = measure_rows(scores, labels, units, batch_count=7)
    assert result.detection.auprc.value == pytest.approx(average_precision_score(labels, scores), abs=1e-12)
    assert result.detection.auc.value == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert result.detection.at(0.05).recall.value == pytest.approx(recall_at(scores, labels, budget=0.05), abs=1e-12)
    for row in result.thresholds:
        is_flagged = scores >= row.threshold
        assert (row.alerts, row.true_positives) == (is_flagged.sum(), labels[is_flagged].sum())
        assert (row.precision.value, row.recall.value) == (labels[is_flagged].mean(), is_flagged[labels].mean())
    stops = [*(row.min_score for row in result.calibration[1:]), np.inf]
    for row, stop in zip(result.calibration, stops, strict=True):
        rows = (scores >= row.min_score) & (scores < stop)
        assert (row.count, row.positive_rate.value) == (rows.sum(), labels[rows].mean())
        assert row.mean_score == pytest.approx(scores[rows].mean())


@verifies("EVA-1")
def test_intervals_match_cluster_bootstrap_and_not_row_bootstrap():
    scores, labels, units = generate_rows(40_000, rows_per_unit=8)
    actual, expected = measure_rows(scores, labels, units).detection, evaluate(scores, labels, clusters=units, rng=0)
    control = measure_rows(scores, labels, mix_bits(np.arange(len(units), dtype=np.uint64))).detection

    def compute_width_ratio(detection):
        return (detection.auprc.high - detection.auprc.low) / (expected.auprc.high - expected.auprc.low)

    assert 0.85 < compute_width_ratio(actual) < 1.25  # it is wider, because the prevalence is resampled too
    assert compute_width_ratio(control) < 0.5


@pytest.mark.parametrize("label", [False, True])
def test_single_class_has_calibration_but_no_detection(label):
    result = measure_rows(np.array([0.0]), np.array([label]), np.ones(1, np.uint64))
    assert (result.detection, result.prevalence.value, result.calibration[0].count) == (None, label, 1)


@pytest.mark.parametrize(
    ("day_count", "period", "first_name"),
    [(39, "day", "1970-01-01"), (40, "week", "1969-12-29"), (400, "month", "1970-01"), (4000, "year", "1970")],
)
def test_period_is_shortest_with_at_most_40_groups(day_count, period, first_name):
    days = np.append(np.arange(day_count), MISSING_DAY).astype(np.int32)
    with ScoreAccumulator() as accumulator:
        accumulator.add_batch(np.zeros(len(days)), np.zeros(len(days), bool), days.astype(np.uint64), days=days)
        result = accumulator.measure_periods()
    assert (result.by, next(iter(result.groups)), list(result.groups)[-1]) == (period, first_name, "(missing)")
    assert sum(group.count for group in result.groups.values()) == len(days)


def test_small_segments_are_merged_and_share_one_threshold():
    segments = np.arange(50, dtype=np.uint16).repeat(np.arange(1, 51))
    scores, _, units = generate_rows(len(segments))
    with ScoreAccumulator() as accumulator:
        accumulator.add_batch(scores, segments == 49, units, segments=segments)
        result = accumulator.measure_segments("code", [f"S{code}" for code in range(50)])
    assert list(result.groups) == [*(f"S{code}" for code in range(49, 10, -1)), "(all others)"]
    assert result.groups["(all others)"].count == 66
    assert (
        sum(group.thresholds[0].alerts for group in result.groups.values()) == (scores >= result.threshold).sum() == 13
    )


def test_units_merge_across_batches(monkeypatch):
    monkeypatch.setattr("dpxfin.validation.evaluation.accumulator._MIN_MERGE_SIZE", 10)
    (scores, labels, units), accumulator = generate_rows(3000), UnitAccumulator()
    for start in range(0, 3000, 300):
        accumulator.add_batch(scores[start : start + 300], labels[start : start + 300], units[:300])
    expected = average_precision_score(labels.reshape(10, 300).any(axis=0), scores.reshape(10, 300).max(axis=0))
    assert accumulator.measure_units().detection.auprc.value == pytest.approx(expected)


def test_memory_does_not_grow_with_negatives(monkeypatch):
    monkeypatch.setattr("dpxfin.runtime.spooling._MAX_MEMORY_BYTES", 1)
    monkeypatch.setattr("dpxfin.runtime.spooling._RECORD_CHUNK_SIZE", 50_000)
    monkeypatch.setattr("dpxfin.validation.evaluation.accumulator._THRESHOLD_SAMPLE_SIZE", 10_000)
    scores, _, units = generate_rows(50_000)

    def measure_peak_bytes(batch_count):
        tracemalloc.start()
        with ScoreAccumulator() as accumulator:
            for _ in range(batch_count):
                accumulator.add_batch(scores, np.zeros(len(scores), bool), units)
            assert accumulator.measure_rows().count == batch_count * len(scores)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(20) - measure_peak_bytes(2) < 900_000  # one byte for each further row


def test_feature_sample_is_bounded_uniform_and_aligned(monkeypatch):
    monkeypatch.setattr("dpxfin.validation.evaluation.sampling.MAX_SAMPLE_SIZE", 1000)
    sample = FeatureSample()
    for rows in np.split(np.arange(50_000.0), 50):
        sample.add_rows(rows[:, None].astype(np.float32), rows)
    values, scores = sample.get_rows()
    assert values[:, 0].tolist() == scores.tolist()
    assert len(scores) == 1000
    assert np.abs(np.histogram(scores, 5, (0, 50_000))[0] - 200).max() < 50  # four standard deviations, and seeded

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import dpxfin
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies
from dpxfin.validation import held_out
from dpxfin.validation.statistics import evaluate


@verifies("SCL-3")
def test_weighted_sample_matches_the_exact_metrics(monkeypatch):
    monkeypatch.setattr(held_out, "MAX_EXACT_ROWS", 20_000)
    rng = np.random.default_rng(0)
    labels = rng.random(100_000) < 0.01
    scores = 1 / (1 + np.exp(-rng.normal(2 * labels)))
    batches = pa.table({"scores": scores, "labels": labels}).to_batches(30_000)
    actual = held_out.measure_batches(batches, len(labels), int(labels.sum()), np.quantile(scores, 0.95))
    expected = evaluate(scores, labels, resamples=200)
    assert (actual.rows, actual.positives) == (expected.rows, expected.positives)
    assert actual.auprc.value == pytest.approx(expected.auprc.value, rel=0.03)  # the 95% interval is ±10%
    assert actual.auc.value == pytest.approx(expected.auc.value, abs=0.005)
    assert actual.prevalence == pytest.approx(expected.prevalence, rel=0.05)


def test_compiled_scores_of_a_large_table_match_the_model(finished_run, payments):
    detector = dpxfin.load(finished_run.path)
    values = read_table(payments, schema=detector.schema).values
    assert_allclose(held_out._estimate_scores(detector, values), detector.compute_scores(values), rtol=1e-4)


def test_chunks_change_no_metric_of_whole_payments(payments, use_small_chunks, tmp_path):
    options = {"unit": "customer", "split_date": "2022-09-07", "seed": 0, "noise_multiplier": 1}
    expected = dpxfin.train(payments, out=tmp_path / "memory", config={"rounds": 2}, **options)
    use_small_chunks()
    actual = dpxfin.train(payments, out=tmp_path / "chunks", config={"rounds": 2}, **options)
    assert actual.detection.rows == (payments["Timestamp"] >= "2022-09-07").sum()
    assert actual.privacy == expected.privacy
    assert actual.detection.auprc.value == pytest.approx(expected.detection.auprc.value, rel=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chunks", "memory"]

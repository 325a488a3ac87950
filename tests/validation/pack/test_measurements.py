from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import dpxfin
from dpxfin.spec import load_formulas
from dpxfin.validation.checks import suite
from dpxfin.validation.evaluation import sampling
from dpxfin.validation.pack.measurements import compare_with_challenger, measure_stability
from dpxfin.validation.pack.sampling import SampleCollector
from dpxfin.validation.pack.scope import RunScope


def collect_sample(values, labels, units, days=None):
    collector = SampleCollector()
    for rows in np.array_split(np.arange(len(labels)), 3):
        scores = np.random.default_rng(rows[0]).random(len(rows))
        columns = labels[rows], units[rows].astype(np.uint64), None if days is None else days[rows]
        collector.add_batch(values[rows].astype(np.float32), scores, *columns)
    return collector.build_sample()


def test_sample_keeps_rare_positives_and_weights_restore_the_table(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_SIZE", 1000)
    rows = np.arange(20_000)
    sample = collect_sample(rows[:, None], rows % 100 == 0, rows)
    assert (len(sample.labels), sample.labels.sum()) == (1200, 200)
    assert np.average(sample.labels, weights=sample.weights) == pytest.approx(0.01)
    assert np.array_equal(sample.values.ravel() + 1, sample.row_numbers)
    assert sample.draw_uniform().labels.mean() < 0.03


def test_challenger_learns_a_signal_but_cannot_memorize_units():
    pytest.importorskip("xgboost")
    rng, units = np.random.default_rng(0), np.arange(3000) // 20
    values, labels = rng.random((150, 3))[units], (rng.random(150) < 0.4)[units]
    assert compare_with_challenger(collect_sample(values, labels, units)).challenger.auc.covers(0.5)
    leaking = compare_with_challenger(collect_sample(values, labels, np.arange(3000)))
    assert leaking.challenger.auc.low > 0.9
    assert leaking.difference.auc.high < -0.3


def test_stability_splits_by_date_and_finds_a_planted_shift(finished_run):
    detector, rng, rows = dpxfin.load(finished_run.path), np.random.default_rng(0), np.arange(2000)
    values, days = rng.integers(2, size=(2000, len(detector.inputs))).astype(float), rng.integers(10, size=2000)
    assert measure_stability(detector, collect_sample(values, rows % 5 == 0, rows, days)).monitoring.passed
    values[days >= 5, 2] += 5
    stability = measure_stability(detector, collect_sample(values, rows % 5 == 0, rows, days))
    assert "1970-01-06" in stability.split
    assert [shift.name for shift in stability.monitoring.shifts[1:] if shift.status == "past"] == [
        detector.inputs[2].name
    ]
    assert measure_stability(detector, collect_sample(values, rows % 5 == 0, rows)).monitoring.passed


def test_every_scope_names_only_probes_that_exist():
    probe_names = {probe.name for probe in suite.probes("cpu", quick=True)}
    default = RunScope("mlp", "transaction", "table", "dpxfin", "gradients", "sgd", *[True] * 5)
    for model, unit, layout, noise_on in product(
        ("mlp", "logistic", "trees", "module"),
        ("transaction", "account", "customer"),
        ("table", "amlworld"),
        ("gradients", "update"),
    ):
        scope = replace(default, model=model, unit=unit, layout=layout, noise_on=noise_on)
        assert scope.list_probes() <= probe_names, scope
        assert {"DDP-1", "DEP-1", "WRM-1"} <= set(scope.list_formulas()) <= set(load_formulas())

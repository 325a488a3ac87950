import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.features.histograms import (
    Histogram,
    choose_encoding,
    choose_stage_edges,
    compute_histograms,
    count_stage_histograms,
)
from dpxfin.datasets.schema import Column
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies


def fit_noisy_encoding(table, noise_std):
    rng, inputs, input_histograms = np.random.default_rng(0), list_inputs(table.schema), {}
    for stage in range(len(count_stage_histograms(inputs))):
        for index, edges in choose_stage_edges(inputs, input_histograms, stage, len(table)).items():
            counts = compute_histograms(table.values, {index: edges})
            input_histograms[index] = Histogram(edges, counts + rng.normal(0, noise_std, len(counts)), noise_std)
    return choose_encoding(inputs, input_histograms, len(table))


def build_table(**columns):
    frame = pd.DataFrame(columns)
    return read_table(frame.assign(y=np.arange(len(frame)) % 2), DataSettings(label="y"))


@verifies("TRN-2")
@given(
    arrays(np.float32, (12, 2), elements=st.floats(-(2.0**99), 2.0**99, width=32)),
    arrays(np.float64, 5, elements=st.floats(-1e30, 1e30) | st.just(np.nan)),
)
def test_histograms_have_sensitivity_one_for_any_edges(values, edges):
    difference = compute_histograms(values, {0: edges, 1: edges}) - compute_histograms(values[1:], {0: edges, 1: edges})
    assert_array_equal(np.abs(difference).reshape(2, -1).sum(axis=1), [1, 1])


@verifies("TRN-2")
@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 1e-5), (-3e7, 1e7), (2020, 3)])
def test_histogram_queries_estimate_column_scale(mean, std):
    normal = np.random.default_rng(1).normal(size=40_000)
    table = build_table(x=mean + std * normal)
    features = fit_noisy_encoding(table, noise_std=100).compute_features(table.values)
    assert np.abs(features.mean(axis=0)).max() < 0.3
    assert np.corrcoef(features.sum(axis=1), normal)[0, 1] > 0.95


def test_choose_encoding_keeps_frequent_categories_and_drops_ids():
    rng = np.random.default_rng(2)
    table = build_table(kind=rng.choice(["a", "b", "c"], 50_000), name=[f"n{i}" for i in range(50_000)])
    assert fit_noisy_encoding(table, noise_std=5).sources.tolist() == [0, 0, 0]


def test_encoding_distinguishes_rows_under_high_noise():
    table = build_table(x=np.geomspace(0.1, 1e5, 50), kind=["a", "b"] * 25)
    features = fit_noisy_encoding(table, noise_std=500).compute_features(table.values)
    assert len(np.unique(features, axis=0)) == 50
    assert np.abs(features).max() <= 3


@verifies("TRN-2")
@pytest.mark.parametrize("noise_std", [0, 50])
def test_frequent_value_yields_no_repeated_features(noise_std):
    rng = np.random.default_rng(3)
    table = build_table(x=np.where(rng.random(100_000) < 0.8, 0, rng.lognormal(3, 1, 100_000)))
    features = fit_noisy_encoding(table, noise_std).compute_features(table.values)
    correlations = np.corrcoef(features[:, features.std(axis=0) > 0.01].T)
    assert len(correlations) >= 4
    assert np.triu(correlations, 1).max() < 0.98


@verifies("TRN-2")
def test_encoding_resolves_heavy_tail():
    values = np.random.default_rng(4).lognormal(0, 2, 200_000)
    encoding = fit_noisy_encoding(build_table(x=values), noise_std=50)
    features = encoding.compute_features(np.quantile(values, [0.96, 0.985, 0.995, 0.999]).astype(np.float32)[:, None])
    assert np.linalg.norm(np.diff(features, axis=0), axis=1).min() > 0.3


def test_column_scale_weights_features_at_constant_total_variance():
    inputs = [Column(name=str(scale), kind="number", knots=(0, 1), scale=scale) for scale in (4, 3)]
    histogram = Histogram(np.array([-5e29, 0.5]), np.array([0.0, 50, 50]), 0.0)
    features = choose_encoding(inputs, {0: histogram, 1: histogram}, 100).compute_features(np.ones((1, 2), np.float32))
    assert features[0] == pytest.approx([2.4, 1.8])


def test_version_1_encoding_matches_release():
    """Release 0.1.0 computed the expected values. Its interrupted runs have stored responses for this encoding."""
    values = np.append(np.zeros(600), np.geomspace(1, 1e4, 400)).astype(np.float32)[:, None]
    inputs, histograms = [Column(name="x", kind="number")], {}
    for stage in range(3):
        edges = choose_stage_edges(inputs, histograms, stage, 1000, version=1)
        histograms = {0: Histogram(edges[0], compute_histograms(values, edges).astype(float), 2.0)}
    encoding = choose_encoding(inputs, histograms, 1000, version=1)
    assert encoding.width == 14
    assert encoding.shapes[0, -3:] == pytest.approx([2985.8457, 4777.353, 8957.537])
    assert encoding.compute_features(np.float32([[30]])).sum() == pytest.approx(2.8907356)

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import trim_mean

from dpxfin import reference
from dpxfin.reference import compute_coordinate_median, compute_trimmed_mean, compute_weighted_mean, reputation_step
from dpxfin.spec import verifies

CASES = json.loads((Path(__file__).parents[1] / "vectors" / "known-answers.json").read_text())["server_step"]
LARGEST = np.finfo(float).max


@verifies("DPX-5", "DPX-6", "DPX-7", "DPX-8", "DPX-9", "DPX-10", "DPX-15")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reputation_step_matches_known_answers(case):
    step, expected = reputation_step(case["models"]), case.get("recommended_fallback", case)
    assert step.degenerate is case["degenerate"]
    assert_allclose(step.distances, case["distances"], rtol=0, atol=1e-12)
    assert_allclose(step.weights, expected["normalised"], rtol=0, atol=1e-12)
    assert_allclose(step.aggregate, expected["aggregate"], rtol=0, atol=1e-12)
    assert_array_equal(step.noise_factors, expected["lambdas"])
    if not case["degenerate"]:
        scores = reference.compute_raw_reputations(reference.compute_consistency_scores(step.distances))
        assert_allclose(scores, case["scores"], rtol=0, atol=1e-12)


@verifies("DPX-5", "DPX-15")
@pytest.mark.parametrize(("scale", "origin"), [(1e-300, 0), (1e300, 0), (1, 1e6), (1e-7, 1)])
def test_weights_ignore_scale_and_origin(scale, origin):
    models = np.random.default_rng(0).normal(size=(7, 20))
    plain, moved = reputation_step(models), reputation_step(origin + scale * models)
    assert_allclose(moved.weights, plain.weights, atol=1e-7)
    assert_array_equal(moved.noise_factors, plain.noise_factors)


@verifies("DPX-15")
def test_two_banks_are_always_degenerate():
    rng = np.random.default_rng(1)
    for spread in 10.0 ** np.arange(-12, 12):
        step = reputation_step(1e3 + spread * rng.normal(size=(2, 50)))
        assert step.degenerate and list(step.weights) == [0.5, 0.5] and list(step.noise_factors) == [1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("huge", [1e160, LARGEST, -LARGEST])
@pytest.mark.parametrize("bank_index", [0, 4])
def test_huge_update_gets_zero_weight_without_overflow(huge, bank_index):
    honest = np.random.default_rng(2).normal(size=(4, 30))
    step = reputation_step(np.insert(honest, bank_index, huge, axis=0))
    assert step.weights[bank_index] == 0
    assert_allclose(step.aggregate, honest.mean(axis=0))


@pytest.mark.filterwarnings("error")
def test_aggregators_stay_finite_at_largest_float():
    for banks in range(1, 30):
        models = np.full((banks, 3), LARGEST)
        means = (
            compute_weighted_mean(models, models[:, 0]),
            compute_coordinate_median(models),
            compute_trimmed_mean(models, trim=0.1),
        )
        assert_allclose(np.array([*means, reputation_step(models).aggregate]) / LARGEST, 1)


@pytest.mark.parametrize("models", [[], [[]], [1.0, 2.0], [[1], [np.nan]], [[np.inf]], [[1], [1, 2]], [["a"]], None])
@pytest.mark.parametrize("aggregator", [reputation_step, compute_coordinate_median])
def test_aggregators_reject_invalid_models(aggregator, models):
    with pytest.raises(ValueError, match="model"):
        aggregator(models)


@verifies("RPR-4", "RPR-5", "RPR-6")
@pytest.mark.parametrize("banks", [1, 2, 3, 6, 10])
def test_aggregators_match_numpy_and_scipy(banks):
    rng = np.random.default_rng(banks)
    models, weights = rng.normal(size=(banks, 9)), rng.integers(1, 500, banks)
    assert_allclose(compute_weighted_mean(models, weights), np.average(models, axis=0, weights=weights))
    assert_allclose(compute_coordinate_median(models), np.median(models, axis=0))
    for trim in 0, 0.2, 1 / 3, 0.49:
        assert_allclose(compute_trimmed_mean(models, trim=trim), trim_mean(models, trim))


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, np.nan]])
def test_weighted_mean_rejects_invalid_weights(weights):
    with pytest.raises(ValueError, match="weights"):
        compute_weighted_mean([[1], [2]], weights)


@pytest.mark.parametrize("trim", [-0.1, 0.5, 1, np.nan])
def test_trimmed_mean_rejects_invalid_trim(trim):
    with pytest.raises(ValueError, match="trim"):
        compute_trimmed_mean([[1], [2]], trim=trim)

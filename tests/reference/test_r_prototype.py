import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LogisticRegression

from dpxfin import reference
from dpxfin.reference import RStream, sample_laplace_noise, train_logistic_fedavg
from dpxfin.spec import verifies

FROM_R = json.loads((Path(__file__).parents[1] / "vectors" / "r-prototype.json").read_text(encoding="utf-8"))


def assert_matches(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-12)


def make_banks():
    rng = np.random.default_rng(0)
    tables = [rng.normal(size=(rows, 4)) for rows in (200, 350, 280)]
    return [(x, (x[:, 0] - x[:, 1] + rng.logistic(size=len(x)) > 1).astype(float)) for x in tables]


def fit(banks, **changes):
    settings = {"mechanism": "laplace", "noise_multiplier": 0.0, "clip_norm": 1.0, "rounds": 1, "learning_rate": 1.0}
    return train_logistic_fedavg(banks, RStream(1), **settings | changes)


@verifies("RPR-1")
@pytest.mark.parametrize("case", FROM_R["extra_seeds"], ids=lambda case: str(case["seed"]))
def test_stream_matches_r(case):
    assert_matches(RStream(case["seed"]).runif(3), case["runif"])
    assert_matches(RStream(case["seed"]).rnorm(3), case["rnorm"])


@verifies("RPR-2", "RPR-3", "RPR-4", "RPR-7")
def test_snippets_match_r_output():
    assert_matches(reference.snippet_1(), FROM_R["snippet1"]["noisy_grad"])
    actual, expected = reference.snippet_2(), FROM_R["snippet2"]
    assert_matches(actual.noisy_gradients, [expected[f"noisy_grad{k}"] for k in (1, 2, 3)])
    assert_matches([actual.noisy_mean, actual.raw_mean], [expected["global_grad"], expected["raw_global"]])
    actual, expected = reference.snippet_3(), FROM_R["snippet3"]
    assert_matches([actual.scores, actual.noisy_scores], [expected["scores"], expected["noisy_scores"]])
    assert_matches([actual.auc, actual.noisy_auc], [expected["auc_original"], expected["auc_noisy"]])


@verifies("RPR-2")
def test_laplace_sampler_has_stated_scale():
    """Kolmogorov-Smirnov at a false-alarm rate of 1e-4."""
    noise = sample_laplace_noise(RStream(5), scale=2.0, n=200_000)
    assert stats.kstest(noise / 2.0, "laplace").pvalue > 1e-4 > stats.kstest(noise / 2.1, "laplace").pvalue


@verifies("RPR-8")
def test_noiseless_fedavg_finds_pooled_fit():
    banks = make_banks()
    pooled = LogisticRegression(C=1e12, tol=1e-10).fit(*map(np.concatenate, zip(*banks, strict=True)))
    actual = fit(banks, clip_norm=1e6, rounds=200, learning_rate=3.0)[-1]
    assert_allclose(actual, [*pooled.coef_[0], *pooled.intercept_], atol=1e-6)


@verifies("RPR-3", "RPR-8")
@pytest.mark.parametrize(("mechanism", "order"), [("laplace", 1), ("gaussian", 2)])
def test_replaced_row_attains_sensitivity(mechanism, order):
    features, labels = make_banks()[0]
    features[0] = 1e6
    one, other = ([(features, np.r_[label, labels[1:]])] for label in (0, 1))
    noiseless = fit(one, mechanism=mechanism)[0]
    assert np.linalg.norm(noiseless - fit(other, mechanism=mechanism)[0], order) == pytest.approx(2 / 200)
    unit = sample_laplace_noise(RStream(1), scale=1.0, n=5) if order == 1 else RStream(1).rnorm(5)
    assert_matches(noiseless - fit(one, mechanism=mechanism, noise_multiplier=1.25)[0], 1.25 * 2 / 200 * unit)


@verifies("RPR-5")
def test_median_tolerates_bank_that_reverses_mean():
    def fit_with_faulty_bank(aggregator):
        return fit(make_banks(), rounds=20, aggregate=lambda sent, sizes: aggregator(sent * [[1], [1], [-10]], sizes))[
            -1, 0
        ]

    assert (
        fit_with_faulty_bank(reference.compute_weighted_mean)
        < 0
        < fit_with_faulty_bank(lambda sent, _: reference.compute_coordinate_median(sent))
    )

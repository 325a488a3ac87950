import numpy as np

from dpxfin.spec import verifies
from dpxfin.validation.checks.training_noise import RoundedNormal


@verifies("VAL-5")
def test_rounded_normal_matches_rounded_samples():
    samples, values = np.rint(np.random.default_rng(0).normal(0, 2, 200_000)), np.arange(-5, 6)
    probabilities = RoundedNormal(2).cdf(values)
    np.testing.assert_allclose(probabilities, (samples[:, None] <= values).mean(axis=0), atol=0.007)  # 6 errors
    np.testing.assert_array_equal(RoundedNormal(2).ppf(probabilities - 1e-9), values)

import numpy as np
import pytest
from scipy import stats

from dpxfin.spec import verifies
from dpxfin.validation.checks.recording import RecordingNoiseSource


@verifies("VAL-15")
def test_standardized_laplace_noise_is_standard_normal():
    """The test's level is 1e-6. The noise that is only divided by its standard deviation is the control."""
    stream = RecordingNoiseSource(0).open_stream("counts")
    stream.add_laplace_noise(np.arange(20_000.0), epsilon=0.5, sensitivity=2.0)
    (call,) = stream.calls
    assert call.noise.std() == pytest.approx(call.noise_std, rel=0.05)
    assert stats.kstest(call.standardized_noise, stats.norm.cdf).pvalue > 1e-6
    assert stats.kstest(call.noise / call.noise_std, stats.norm.cdf).pvalue < 1e-6

"""The noise search, on curves whose minimum noise is known exactly."""

import math

import pytest

from dpxfin.accounting.calibration import _search_noise
from dpxfin.spec import verifies

CURVES = {  # ε as a function of the noise divided by the minimum noise; each crosses 1 at 1
    "inverse": (lambda ratio: 1 / ratio, 7),
    "steep": (lambda ratio: ratio**-6, 9),
    "shallow": (lambda ratio: ratio**-0.05, 9),
    "step": (lambda ratio: 2.0 if ratio < 1 else 0.5, 40),
    "step to zero": (lambda ratio: math.inf if ratio < 1 else 0.0, 40),
    "uneven step": (lambda ratio: 1e9 if ratio < 1 else 0.9, 40),
}


@verifies("ACC-13")
@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("min_noise", [0.002, 0.5, 11.0, 7e8])
def test_search_finds_minimum_noise_in_few_evaluations(curve, min_noise):
    (compute_epsilon, max_evaluation_count), noises = CURVES[curve], []

    def record_evaluation(noise):
        noises.append(noise)
        return compute_epsilon(noise / min_noise)

    noise, slope = _search_noise(record_evaluation, 1.0, 10, -1)
    assert min_noise <= noise <= 1.0011 * min_noise
    assert len(set(noises)) == len(noises) <= max_evaluation_count
    assert -4 <= slope <= -0.3


def test_search_accepts_noise_that_meets_target_exactly():
    noises = []
    assert _search_noise(lambda noise: noises.append(noise) or 10 / noise, 1.0, 10, -1) == (10, -1)
    assert noises == [10]

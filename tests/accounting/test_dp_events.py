import math

import numpy as np
import pytest
from dp_accounting import dp_event as dp
from dp_accounting.pld import PLDAccountant

from dpxfin.accounting import (
    Approximate,
    DiscreteGaussian,
    Gaussian,
    Laplace,
    PoissonGaussian,
    Pure,
    epsilon_of,
    gaussian_delta,
)
from dpxfin.accounting.dp_events import from_dp_event, to_dp_event
from dpxfin.spec import verifies

EXACT_EVENTS = (
    PoissonGaussian(sample_rate=0.05, noise_multiplier=3.3, count=40),
    Gaussian(noise_multiplier=9.0, count=2),
    Laplace(noise_multiplier=8.0, count=3),
    Pure(epsilon=0.1, count=20),
)


def compute_peer_epsilon(dp_event):
    return PLDAccountant(value_discretization_interval=1e-3).compose(dp_event).get_epsilon(1e-6)


@verifies("QRY-9")
def test_round_trip_is_exact():
    assert from_dp_event(to_dp_event(EXACT_EVENTS)) == EXACT_EVENTS
    assert from_dp_event(to_dp_event([Pure(epsilon=0), Approximate(epsilon=0.5, delta=0)])) == (Pure(epsilon=0.5),)


@verifies("QRY-9")
@pytest.mark.parametrize("event", [*EXACT_EVENTS, DiscreteGaussian(noise_multiplier=30.0, count=10)])
def test_peer_accountant_gives_our_epsilon(event):
    expected = epsilon_of([event], delta=1e-6).epsilon
    assert compute_peer_epsilon(to_dp_event([event])) == pytest.approx(expected, rel=0.015)


@verifies("QRY-9")
@pytest.mark.parametrize("scale", [4.0, 4.5, 10.0])
def test_converted_discrete_gaussian_dominates_its_own_curve(scale):
    (converted,) = from_dp_event(to_dp_event([DiscreteGaussian(noise_multiplier=scale)]))
    masses = np.exp(-0.5 * (np.arange(-200, 201) / scale) ** 2)
    masses /= masses.sum()
    for epsilon in np.linspace(0, 5 / scale, 101).tolist():
        exact_delta = np.maximum(masses[1:] - math.exp(epsilon) * masses[:-1], 0).sum()
        assert exact_delta <= gaussian_delta(mu=1 / converted.noise_multiplier, epsilon=epsilon)


def test_narrow_discrete_gaussian_becomes_zcdp():
    assert to_dp_event([DiscreteGaussian(noise_multiplier=2.0)]).events[0].event == dp.ZCDpEvent(0.125)


@verifies("QRY-9")
def test_nested_events_are_flattened():
    gaussians = dp.ComposedDpEvent([dp.GaussianDpEvent(3.0), dp.GaussianDpEvent(4.0)])
    step = dp.ComposedDpEvent(
        [
            dp.NoOpDpEvent(),
            dp.SelfComposedDpEvent(dp.GaussianDpEvent(1.0), 0),
            dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(0.5, gaussians), 2),
            dp.PoissonSampledDpEvent(0.5, dp.LaplaceDpEvent(1.0)),
            dp.DiscreteLaplaceDpEvent(0.25, 3),
        ]
    )
    sampled, amplified, pure = from_dp_event(dp.SelfComposedDpEvent(step, 5))
    assert (sampled.sample_rate, sampled.noise_multiplier, sampled.count) == (0.5, pytest.approx(2.4), 10)
    assert (amplified.epsilon, amplified.count) == (pytest.approx(math.log((1 + math.e) / 2)), 5)
    assert pure == Pure(epsilon=0.75, count=5)


@pytest.mark.parametrize(
    "dp_event",
    [
        dp.NonPrivateDpEvent(),
        dp.ZCDpEvent(0.1),
        dp.GaussianDpEvent(0.0),
        dp.DiscreteLaplaceDpEvent(0.0, 1),
        dp.SampledWithoutReplacementDpEvent(100, 10, dp.GaussianDpEvent(1.0)),
        dp.PoissonSampledDpEvent(0.1, dp.ComposedDpEvent([dp.GaussianDpEvent(1.0), dp.LaplaceDpEvent(1.0)])),
        "gaussian",
    ],
)
def test_event_without_equivalent_is_rejected(dp_event):
    with pytest.raises(ValueError, match=r"no event for|noise_multiplier|must hold only"):
        from_dp_event(dp_event)


def test_approximate_event_is_rejected():
    with pytest.raises(ValueError, match="delta = 1e-06"):
        to_dp_event([Approximate(epsilon=1, delta=1e-6)])

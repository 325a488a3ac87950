"""Conversion between dpxfin's events and dp-accounting's `DpEvent`. Neither direction lowers the privacy cost."""

import math
from collections.abc import Iterable, Iterator

from dp_accounting import dp_event as dp

from dpxfin.accounting.composition import get_step_strength
from dpxfin.accounting.events import (
    Approximate,
    DiscreteGaussian,
    Event,
    Gaussian,
    Laplace,
    PoissonGaussian,
    Pure,
    count_events,
    simplify_events,
)
from dpxfin.accounting.gaussian import compute_exact_mu
from dpxfin.mechanisms.arguments import require_count, require_non_negative, require_rate
from dpxfin.spec import implements

__all__ = ["from_dp_event", "to_dp_event"]

_SMOOTHING_SCALE = 2  # in grid steps


@implements("QRY-9")
def to_dp_event(events: Iterable[Event]) -> dp.DpEvent:
    """Describe a plan for dp-accounting's accountants, whose neighbouring relation must be `ADD_OR_REMOVE_ONE`.

    `PoissonGaussian`, `Gaussian`, `Laplace` and `Pure` convert exactly. A `DiscreteGaussian` becomes a slightly
    narrower continuous Gaussian, or a `ZCDpEvent` if its scale is below 4 grid steps.

    Args:
        events: The plan.

    Returns:
        A `ComposedDpEvent` with one `SelfComposedDpEvent` for each distinct event.

    Raises:
        ValueError: If an `Approximate` event has a δ above 0, which no `DpEvent` describes.

    >>> to_dp_event([Gaussian(noise_multiplier=2.0, count=3)]).events
    [SelfComposedDpEvent(event=GaussianDpEvent(noise_multiplier=2.0), count=3)]
    """
    counts = count_events(events).items()
    return dp.ComposedDpEvent([dp.SelfComposedDpEvent(_convert_step(step), count) for step, count in counts])


@implements("QRY-9")
def from_dp_event(dp_event: dp.DpEvent) -> tuple[Event, ...]:
    """Convert a `DpEvent`, which is read as a guarantee for adding or removing one unit.

    Args:
        dp_event: Gaussian, Laplace, discrete Laplace and no-op events, in any nesting of `ComposedDpEvent` and
            `SelfComposedDpEvent`. A `PoissonSampledDpEvent` may hold Gaussian events only, or Laplace events only.

    Returns:
        The plan, with equal steps merged.

    Raises:
        ValueError: If it holds another event, or one without noise.

    >>> from_dp_event(dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(0.01, dp.GaussianDpEvent(1.1)), 500))
    (PoissonGaussian(kind='poisson_gaussian', sample_rate=0.01, noise_multiplier=1.1, count=500),)
    """
    return simplify_events(_flatten_dp_event(dp_event, 1))


def _convert_step(step: Event) -> dp.DpEvent:
    match step:
        case PoissonGaussian():
            return dp.PoissonSampledDpEvent(step.sample_rate, dp.GaussianDpEvent(step.noise_multiplier))
        case Gaussian():
            return dp.GaussianDpEvent(step.noise_multiplier)
        case Laplace():
            return dp.LaplaceDpEvent(step.noise_multiplier)
        case DiscreteGaussian():
            if (scale := step.noise_multiplier * step.shift) < 2 * _SMOOTHING_SCALE:
                return dp.ZCDpEvent(0.5 / step.noise_multiplier / step.noise_multiplier)
            return dp.GaussianDpEvent(step.noise_multiplier * math.sqrt(1 - (_SMOOTHING_SCALE / scale) ** 2))
        case Approximate() if step.delta > 0:
            raise ValueError(
                f"dp-accounting has no DpEvent for an Approximate event with delta = {step.delta:g}: compose it with "
                "privacy_loss_distribution.from_privacy_parameters instead"
            )
        case _:
            return dp.DiscreteLaplaceDpEvent(step.epsilon, 1) if step.epsilon else dp.NoOpDpEvent()


def _flatten_dp_event(dp_event: dp.DpEvent, count: int) -> Iterator[Event]:
    match dp_event:
        case dp.NoOpDpEvent():
            pass
        case dp.ComposedDpEvent():
            for child in dp_event.events:
                yield from _flatten_dp_event(child, count)
        case dp.SelfComposedDpEvent():
            if repeat_count := require_count("count", dp_event.count, minimum=0):
                yield from _flatten_dp_event(dp_event.event, count * repeat_count)
        case dp.GaussianDpEvent():
            yield Gaussian(noise_multiplier=dp_event.noise_multiplier, count=count)
        case dp.LaplaceDpEvent():
            yield Laplace(noise_multiplier=dp_event.noise_multiplier, count=count)
        case dp.DiscreteLaplaceDpEvent() if dp_event.noise_parameter != 0:  # the library reads 0 as no privacy
            epsilon = require_non_negative("noise_parameter", dp_event.noise_parameter) * dp_event.sensitivity
            yield Pure(epsilon=epsilon, count=count)
        case dp.PoissonSampledDpEvent():
            rate = require_rate("sampling_probability", dp_event.sampling_probability)
            if (steps := from_dp_event(dp_event.event)) and rate:
                yield _amplify_steps(steps, rate).with_count(count)
        case _:
            raise ValueError(
                f"dpxfin has no event for {dp_event!r:.200}. If it is (ε, δ)-DP for adding or removing one unit, "
                "record it as Approximate(epsilon=ε, delta=δ)."
            )


def _amplify_steps(steps: tuple[Event, ...], rate: float) -> Event:
    """Return the event of running all `steps` on one Poisson sample."""
    if len(steps) == 1 and isinstance(step := steps[0], Gaussian):
        return PoissonGaussian(sample_rate=rate, noise_multiplier=step.noise_multiplier / math.sqrt(step.count))
    if (mu := compute_exact_mu(steps)) is not None:
        return PoissonGaussian(sample_rate=rate, noise_multiplier=1 / mu)
    if not all(isinstance(step, Pure | Laplace) for step in steps):
        raise ValueError("a PoissonSampledDpEvent must hold only unsampled Gaussian events, or only Laplace events")
    epsilon = sum(step.count * get_step_strength(step) for step in steps)
    return Pure(epsilon=math.log1p(rate * math.expm1(epsilon)) if epsilon < 700 else epsilon)

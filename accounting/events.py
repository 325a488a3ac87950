"""What a bank released, as plain data. Accountants interpret events; `privacy.json` and the ledger store them."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dpxfin.mechanisms.arguments import require_count, require_non_negative, require_positive, require_rate

MAX_COUNT = 10**15  # still exact as a float
MAX_DISTINCT_EVENTS = 256

Noise = Annotated[float, BeforeValidator(lambda value: require_positive("noise_multiplier", value))]
Epsilon = Annotated[float, BeforeValidator(lambda value: require_non_negative("epsilon", value))]
Delta = Annotated[float, Field(lt=1), BeforeValidator(lambda value: require_non_negative("delta", value))]
Count = Annotated[int, Field(le=MAX_COUNT), BeforeValidator(lambda value: require_count("count", value))]


class _BaseEvent(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def with_count(self, count: int) -> Self:
        """Return the same mechanism with another `count`. Unlike `model_copy`, this validates every field."""
        return type(self)(**{**self.__dict__, "count": count})


class PoissonGaussian(_BaseEvent):
    """`count` DP-SGD steps on Poisson-sampled batches.

    Attributes:
        sample_rate: The probability that a unit joins a batch.
        noise_multiplier: The noise's standard deviation divided by the L2 sensitivity.
    """

    kind: Literal["poisson_gaussian"] = "poisson_gaussian"
    sample_rate: Annotated[float, BeforeValidator(lambda value: require_rate("sample_rate", value))]
    noise_multiplier: Noise
    count: Count = 1


class Gaussian(_BaseEvent):
    """`count` releases with Gaussian noise of standard deviation `noise_multiplier` times the L2 sensitivity."""

    kind: Literal["gaussian"] = "gaussian"
    noise_multiplier: Noise
    count: Count = 1


class DiscreteGaussian(_BaseEvent):
    """One coordinate of sensitivity 1, with discrete Gaussian noise of scale `noise_multiplier` on multiples of `grid`.

    A unit that moves one cell in each of m histograms costs `count=m`.
    """

    kind: Literal["discrete_gaussian"] = "discrete_gaussian"
    noise_multiplier: Noise
    count: Count = 1
    grid: Annotated[float, BeforeValidator(lambda value: require_positive("grid", value))] = 1.0

    @property
    def shift(self) -> int:
        """The sensitivity in grid steps."""
        return round(1 / self.grid)

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        if self.grid < 2.0**-62 or abs(self.shift * self.grid - 1) > 1e-12:
            raise ValueError(f"grid must be 1/n for an integer n of at most 2^62, such as 1 or 0.25, got {self.grid!r}")
        return self


class Laplace(_BaseEvent):
    """Continuous Laplace noise on one coordinate, of scale `noise_multiplier` times the sensitivity.

    Record the discrete Laplace mechanism as `Pure`: its curve lies above this one.
    """

    kind: Literal["laplace"] = "laplace"
    noise_multiplier: Noise
    count: Count = 1


class Pure(_BaseEvent):
    """`count` runs of any mechanism that is `epsilon`-DP."""

    kind: Literal["pure"] = "pure"
    epsilon: Epsilon
    count: Count = 1


class Approximate(_BaseEvent):
    """`count` runs of any mechanism that is (`epsilon`, `delta`)-DP."""

    kind: Literal["approximate"] = "approximate"
    epsilon: Epsilon
    delta: Delta
    count: Count = 1


Event = Annotated[
    PoissonGaussian | Gaussian | DiscreteGaussian | Laplace | Pure | Approximate, Field(discriminator="kind")
]


def count_events(events: Iterable[Event]) -> Counter[Event]:
    """Count the runs of each distinct mechanism.

    Args:
        events: The plan.

    Returns:
        The counts, keyed by events whose `count` is 1.

    Raises:
        ValueError: If an element is no event, or more than `MAX_DISTINCT_EVENTS` are distinct.
    """
    counts: Counter[Event] = Counter()
    for event in events:
        if not isinstance(event, _BaseEvent):
            raise ValueError(f"expected an event such as PoissonGaussian(...), got a {type(event).__name__}")
        counts[event.with_count(1)] += require_count("count", event.count)
        if len(counts) > MAX_DISTINCT_EVENTS:
            raise ValueError(
                f"a plan may hold at most {MAX_DISTINCT_EVENTS} distinct events: round the noise down to fewer levels"
            )
    return counts


def simplify_events(events: Iterable[Event]) -> tuple[Event, ...]:
    """Return a plan equivalent to `events`: equal steps merged, rate 1 as `Gaussian`, and rate 0 dropped."""
    plan: list[Event] = []
    for event, count in count_events(events).items():
        if isinstance(event, PoissonGaussian) and event.sample_rate == 1:
            plan.append(Gaussian(noise_multiplier=event.noise_multiplier, count=count))
        elif not (isinstance(event, PoissonGaussian) and event.sample_rate == 0):
            plan.append(event.with_count(count))
    return tuple(plan)

"""A run's worst case, as a ledger records it."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

import pydantic
from pydantic import ConfigDict, Field, StrictBool

from dpxfin.accounting.events import MAX_DISTINCT_EVENTS, Delta, Epsilon, Event, Gaussian, PoissonGaussian
from dpxfin.spec import implements

Name = Annotated[str, Field(strict=True, min_length=1, max_length=1000)]


@pydantic.dataclasses.dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Reservation:
    """The worst case that a bank allows for one run. The ledger stores its ε, and `verify` recomputes it.

    Attributes:
        run: The run's id.
        unit: The privacy unit.
        guarantee: Whether the run adds noise from secret randomness.
        epsilon: The ε of `events`, or None without noise.
        delta: The δ at which `epsilon` is stated.
        events: Every release that the run may make.
        min_honest_banks: Above 1, `epsilon` and `events` assume that this many banks add their share of the noise.
        collusion_epsilon: The ε without that assumption. It is None if `min_honest_banks` is 1.
    """

    run: Name
    unit: Name
    guarantee: StrictBool
    epsilon: Epsilon | None
    delta: Delta
    events: Annotated[tuple[Event, ...], Field(max_length=MAX_DISTINCT_EVENTS)]
    entry: Literal["reserve"] = "reserve"
    # A line without an assumption omits these two, so that it keeps its hash.
    min_honest_banks: int = Field(default=1, strict=True, ge=1, le=2**20, exclude_if=lambda count: count == 1)
    collusion_epsilon: Epsilon | None = Field(default=None, exclude_if=lambda epsilon: epsilon is None)

    def __post_init__(self) -> None:
        if self.guarantee and (self.epsilon is None or not self.events):
            raise ValueError("a run with a guarantee must reserve an epsilon and at least one event")
        if (self.min_honest_banks > 1) != (self.collusion_epsilon is not None):
            raise ValueError("a run must state collusion_epsilon if and only if min_honest_banks is above 1")

    def remove_assumption(self) -> "Reservation":
        """Return the run's worst case if every other bank colludes with the coordinator."""
        if self.min_honest_banks == 1:
            return self
        events = list_collusion_events(self.events, self.min_honest_banks)
        return Reservation(self.run, self.unit, self.guarantee, self.collusion_epsilon, self.delta, events)


@implements("DDP-6")
def list_collusion_events(events: Iterable[Event], min_honest_banks: int) -> tuple[Event, ...]:
    """Return the `events` of a run with shared noise as they are if only the bank's own share protects it.

    Args:
        events: The events under the assumption. Those with continuous Gaussian noise are the shared ones.
        min_honest_banks: The number of shares that they assume.

    >>> list_collusion_events([Gaussian(noise_multiplier=10.0)], 25)[0].noise_multiplier
    2.0
    """
    return tuple(
        event.model_copy(update={"noise_multiplier": event.noise_multiplier / math.sqrt(min_honest_banks)})
        if isinstance(event, Gaussian | PoissonGaussian)
        else event
        for event in events
    )

"""Budget filters, for steps chosen after seeing earlier outputs. `epsilon_of` is no bound for such steps.

A filter is a value: `spend` returns the next one, so a read or a rejected step changes nothing.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpxfin.accounting.entries import BudgetExceeded
from dpxfin.accounting.events import Approximate, Event, simplify_events
from dpxfin.accounting.gaussian import compute_exact_mu, gaussian_noise_std
from dpxfin.accounting.rdp import compute_conversion_cost, rdp_curve
from dpxfin.mechanisms.arguments import require_delta, require_non_negative, require_positive
from dpxfin.spec import implements


@dataclass(frozen=True, kw_only=True)
class _Filter(ABC):
    epsilon: float
    delta: float
    spent: float = 0.0

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_delta(self.delta)
        require_non_negative("spent", self.spent)

    @property
    @abstractmethod
    def capacity(self) -> float:
        """The maximum of `spent`."""

    @abstractmethod
    def compute_cost(self, event: Event) -> float:
        """Return what `event` adds to `spent`."""

    def allows(self, event: Event) -> bool:
        """Return whether `event` fits the remaining budget."""
        return self.spent + self.compute_cost(event) <= self.capacity

    def spend(self, event: Event) -> Self:
        """Return the filter after `event`, or raise `BudgetExceeded` if the event does not fit."""
        if not self.allows(event):
            raise BudgetExceeded(f"{event!r} would exceed epsilon {self.epsilon:g}: add noise, or stop")
        return replace(self, spent=self.spent + self.compute_cost(event))


@implements("ACC-16")
@dataclass(frozen=True, kw_only=True)
class RdpFilter(_Filter):
    """Keeps an adaptive sequence within (ε, δ) by adding Rényi divergences at one order.

    Attributes:
        epsilon: The budget's ε.
        delta: The budget's δ.
        spent: The sum of the divergences so far.
        order: The Rényi order, fixed before the first step.
    """

    order: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not require_positive("order", self.order) >= 1.001 or self.capacity <= 0:
            raise ValueError(f"order {self.order:g} leaves nothing of epsilon {self.epsilon:g}: choose a higher order")

    @property
    def capacity(self) -> float:
        return self.epsilon - float(compute_conversion_cost(np.array([self.order]), math.log(self.delta))[0])

    def compute_cost(self, event: Event) -> float:
        if isinstance(event, Approximate):
            raise ValueError("an RDP filter cannot take an Approximate event: account for its delta separately")
        return float(rdp_curve([event], orders=[self.order])[0])


@implements("ACC-17")
@dataclass(frozen=True, kw_only=True)
class GdpFilter(_Filter):
    """Keeps an adaptive sequence of unsampled Gaussian steps within (ε, δ) by adding μ², which is exact.

    Attributes:
        epsilon: The budget's ε.
        delta: The budget's δ.
        spent: The sum of μ² so far.
    """

    @property
    def capacity(self) -> float:
        return math.pow(gaussian_noise_std(epsilon=self.epsilon, delta=self.delta, sensitivity=1.0), -2)

    def compute_cost(self, event: Event) -> float:
        if (mu := compute_exact_mu(simplify_events([event]))) is None:
            raise ValueError(f"a GDP filter takes only unsampled Gaussian steps, not {event.kind}: use RdpFilter")
        return mu * mu

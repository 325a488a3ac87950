"""The plan: every event that a bank allows in one run, and the minimum noise at which they fit its budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from dpxfin.accounting import (
    DiscreteGaussian,
    Event,
    Gaussian,
    Reservation,
    calibrate_noise,
    epsilon_of,
    gaussian_noise_std,
    list_collusion_events,
)
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.features.histograms import count_stage_histograms
from dpxfin.datasets.schema import Schema
from dpxfin.federation.round_mechanisms import RoundMechanism, select_mechanism_type
from dpxfin.federation.settings import DEFAULT_EPSILON, TrainingSettings
from dpxfin.spec import implements

TOP_TIER = 0.2  # the smallest noise factor that a reputation aggregator assigns
# Fractions of the budget, measured as squared Gaussian-DP μ, which adds under composition.
_COUNT_FRACTION = 0.02
_SIZE_FRACTION = 0.002
_FRACTION_PER_HISTOGRAM = 0.004
_MAX_HISTOGRAM_FRACTION = 0.15
_ROW_CALIBRATION_FRACTION = 0.01
_GROUP_CALIBRATION_FRACTION = 0.05  # a unit of several rows has a higher sensitivity
_MAX_POSITIVES_PER_GROUP = 4
CALIBRATION_SENSITIVITY = math.sqrt(2)  # a unit adds at most 1 to each of two sums


@dataclass(frozen=True)
class Plan:
    """One value that ties sampling, noise and accounting together. In a run without noise, each noise is 0.

    Attributes:
        settings: The run's public settings.
        histogram_counts: The number of histograms in each stage of histogram queries.
        count_noise: The scale of the noise on the class counts.
        histogram_noise: The scale of the noise on each histogram.
        min_noise_multiplier: The minimum noise multiplier of a round.
        calibration_noise_multiplier: The noise multiplier of the calibration query.
        version: The schema's `reader_version`. Version 1 has the events, encoding and hyperparameters of release
            0.1.0, on which the reservation and the stored responses of an interrupted run depend.
        has_module: Whether the user's own module is trained. Its score of a row may depend on other rows.
    """

    settings: TrainingSettings
    histogram_counts: tuple[int, ...]
    count_noise: float
    histogram_noise: float
    min_noise_multiplier: float
    calibration_noise_multiplier: float = 0.0
    version: Literal[1, 2] = 2
    has_module: bool = False

    @cached_property
    def mechanism(self) -> RoundMechanism:
        """The mechanism of every round."""
        mechanism_type = select_mechanism_type(self.settings)
        return mechanism_type(self.settings, self.min_noise_multiplier, self.min_noise_factor, self.is_warm_start)

    @property
    def min_noise_factor(self) -> float:
        """The smallest noise factor that a bank accepts."""
        return TOP_TIER if self.settings.method.startswith("dpxfin") else 1.0

    @property
    @implements("ROB-8")
    def initial_noise_factor(self) -> float:
        """The noise factor of the first round. The paper starts in the noisiest tier, other methods at the minimum."""
        return 1.0 if self.settings.method == "dpxfin" else self.min_noise_factor

    @property
    def is_warm_start(self) -> bool:
        """Whether the run continues an earlier model and its encoding, and so has no histogram query."""
        return not self.histogram_counts

    @property
    def has_calibration(self) -> bool:
        """Whether the run may end with a calibration query."""
        return self.version > 1 and self.settings.model != "trees" and not self.has_module

    @property
    def calibration_noise_std(self) -> float:
        """The standard deviation of the noise in each sum of the calibration query."""
        return self.calibration_noise_multiplier * CALIBRATION_SENSITIVITY

    @property
    def max_positive_count(self) -> int:
        """The number of one unit's positive rows that counts in the calibration query."""
        return 1 if self.settings.unit == "transaction" else _MAX_POSITIVES_PER_GROUP

    def compute_noise_multiplier(self, noise_factor: float) -> float:
        """Return the paper's λσ for the noise factor λ. The top tier trains at the minimum noise multiplier."""
        return self.mechanism.compute_noise_multiplier(noise_factor)

    def scale_noise(self, factor: float) -> "Plan":
        """Return the plan with every noise multiplied by `factor`."""
        return replace(
            self,
            count_noise=factor * self.count_noise,
            histogram_noise=factor * self.histogram_noise,
            min_noise_multiplier=factor * self.min_noise_multiplier,
            calibration_noise_multiplier=factor * self.calibration_noise_multiplier,
        )

    @property
    def size_noise(self) -> float:
        """The scale of the noise on the counts from which a deployed bank derives its deadlines."""
        return self.count_noise * (math.sqrt(_COUNT_FRACTION / _SIZE_FRACTION) if self.settings.shares_noise else 1)

    def create_size_event(self) -> Event | None:
        """Return the charge for the size query, which only a plan with shared noise has."""
        return DiscreteGaussian(noise_multiplier=self.size_noise, count=1) if self.settings.shares_noise else None

    def create_count_event(self) -> Event | None:
        """Return the charge for the class counts."""
        return self._create_counting_event(self.count_noise, 1)

    def create_histogram_event(self, stage: int) -> Event | None:
        """Return the charge for the histograms of one stage."""
        return self._create_counting_event(self.histogram_noise, self.histogram_counts[stage])

    def create_calibration_event(self) -> Event | None:
        """Return the charge for the calibration query."""
        is_charged = self.has_calibration and self.min_noise_multiplier
        return Gaussian(noise_multiplier=self.calibration_noise_multiplier, count=1) if is_charged else None

    def list_events(self) -> tuple[Event, ...]:
        """Return the worst case of the whole run: the rounds, the class counts, the histograms and the calibration."""
        if (round_event := self.mechanism.event) is None:
            return ()
        histogram_count = sum(self.histogram_counts)
        events = (
            round_event.with_count(round_event.count * self.settings.rounds),
            self.create_count_event(),
            self._create_counting_event(self.histogram_noise, histogram_count) if histogram_count else None,
            self.create_calibration_event(),
            self.create_size_event(),
        )
        return tuple(filter(None, events))

    @implements("WRM-1")
    def omit_histograms(self) -> "Plan":
        """Return the plan of a warm start with the same noise, and so with a lower ε."""
        return replace(self, histogram_counts=())

    def compute_epsilon(self) -> float | None:
        """Return the ε of all events at the settings' δ, or None for a run without noise."""
        return self._epsilon

    def create_reservation(self, run_id: str) -> Reservation:
        """Return the ledger entry that reserves this plan for the run `run_id`."""
        settings = self.settings
        return Reservation(
            run_id,
            settings.unit,
            settings.guarantee,
            self._epsilon,
            settings.delta,
            self.list_events(),
            min_honest_banks=settings.min_honest_banks,
            collusion_epsilon=self.collusion_epsilon,
        )

    @cached_property
    @implements("DDP-6")
    def collusion_epsilon(self) -> float | None:
        """The ε if every other bank colludes, or None for a plan that does not share the noise."""
        if not self.settings.shares_noise:
            return None
        events = list_collusion_events(self.list_events(), self.settings.min_honest_banks)
        return epsilon_of(events, delta=self.settings.delta).epsilon

    def _create_counting_event(self, noise: float, count: int) -> Event | None:
        """Shares of noise lie on a fine grid, on which they are accounted as continuous noise."""
        event_type = Gaussian if self.settings.shares_noise else DiscreteGaussian
        return event_type(noise_multiplier=noise, count=count) if self.min_noise_multiplier else None

    @cached_property
    def _epsilon(self) -> float | None:
        return epsilon_of(self.list_events(), delta=self.settings.delta).epsilon if self.min_noise_multiplier else None


def create_plan(schema: Schema, settings: TrainingSettings, *, has_module: bool = False) -> Plan:
    """Fix the plan for a table with this schema. `has_module` says whether the user's own module is trained.

    Raises:
        ValueError: If the table was read for another unit, or no noise fits the budget.
    """
    if schema.unit != settings.unit:
        raise ValueError(f"the settings protect one {settings.unit}, but the table was read for the {schema.unit} unit")
    return make_plan(settings, count_stage_histograms(list_inputs(schema)), schema.reader_version, has_module)


@implements("TRN-9")
def make_plan(
    settings: TrainingSettings, histogram_counts: Sequence[int], version: Literal[1, 2] = 2, has_module: bool = False
) -> Plan:
    """Fix the plan from public values alone.

    Args:
        settings: The run's settings, with its budget or its noise multiplier.
        histogram_counts: The number of histograms in each stage. A warm start has no stage.
        version: The schema's `reader_version`.
        has_module: Whether the user's own module is trained.

    Returns:
        The plan with the least noise that fits the budget.

    Raises:
        ValueError: If no noise fits the budget.
    """
    plan = Plan(settings, tuple(histogram_counts), 0.0, 0.0, 0.0, version=version, has_module=has_module)
    if not settings.noisy:
        return plan
    epsilon = settings.epsilon or DEFAULT_EPSILON
    full_budget_std = gaussian_noise_std(epsilon=epsilon, delta=settings.delta, sensitivity=1.0)
    histogram_fraction = min(_FRACTION_PER_HISTOGRAM, _MAX_HISTOGRAM_FRACTION / max(sum(histogram_counts), 1))
    calibration_fraction = _ROW_CALIBRATION_FRACTION if settings.unit == "transaction" else _GROUP_CALIBRATION_FRACTION
    plan = replace(
        plan,
        count_noise=max(1.0, full_budget_std / math.sqrt(_COUNT_FRACTION)),
        histogram_noise=max(1.0, full_budget_std / math.sqrt(histogram_fraction)),
        calibration_noise_multiplier=max(1.0, full_budget_std / math.sqrt(calibration_fraction)),
    )
    if settings.noise_multiplier is not None:
        return replace(plan, min_noise_multiplier=settings.noise_multiplier * plan.min_noise_factor)
    noise_multiplier = calibrate_noise(
        lambda noise: replace(plan, min_noise_multiplier=noise).list_events(), epsilon=epsilon, delta=settings.delta
    )
    return replace(plan, min_noise_multiplier=noise_multiplier)

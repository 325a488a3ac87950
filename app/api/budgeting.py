"""`dpxfin budget`."""

from dataclasses import dataclass

from dpxfin.accounting import Event, PoissonGaussian, best_attack_tpr, calibrate_noise, epsilon_of, rdp_epsilon
from dpxfin.mechanisms import require_count, require_delta, require_positive, require_rate


@dataclass(frozen=True)
class BudgetResult:
    """The result of `budget`.

    Attributes:
        epsilon: The plan's ε.
        delta: The plan's δ.
        noise_multiplier: The given or calibrated noise multiplier.
        method: The accountant that gave `epsilon`.
        rdp_epsilon: The Rényi bound, for comparison.
        attack_tpr: The bound on a membership attack's true-positive rate at 1% false positives.
        events: The plan.
    """

    epsilon: float
    delta: float
    noise_multiplier: float
    method: str
    rdp_epsilon: float
    attack_tpr: float
    events: tuple[Event, ...]


def budget(
    *,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float = 1e-8,
    sample_rate: float | None = None,
    steps: int | None = None,
) -> BudgetResult:
    """Convert a noise multiplier to ε, or ε to the least noise multiplier that achieves it.

    With `sample_rate` and `steps` the plan is DP-SGD alone. Without them it is the default plan of `train` on an
    AMLworld file, and the noise multiplier is that plan's minimum.

    Args:
        epsilon: The target ε. It is 1 if `noise_multiplier` is not given either.
        noise_multiplier: The noise's standard deviation divided by the clip norm.
        delta: The δ at which ε is stated.
        sample_rate: The Poisson sampling rate.
        steps: Number of steps in all rounds together.

    Returns:
        The plan with its ε and noise multiplier.

    Raises:
        ValueError: If an argument is out of range, or the arguments conflict.

    >>> round(budget(noise_multiplier=1.0, sample_rate=0.01, steps=1000, delta=1e-5).epsilon, 2)
    1.83
    """
    if epsilon is not None and noise_multiplier is not None:
        raise ValueError("give epsilon or noise_multiplier, not both: each one determines the other")
    if (sample_rate is None) != (steps is None):
        raise ValueError("give both sample_rate and steps, or neither for the default plan of train")
    delta = require_delta(delta)
    if noise_multiplier is not None:
        require_positive("noise_multiplier", noise_multiplier)
    if sample_rate is None or steps is None:
        noise, events = _plan_default_run(epsilon, noise_multiplier, delta)
    else:
        rate, count = require_rate("sample_rate", sample_rate), require_count("steps", steps)
        if count > 10**12:
            raise ValueError(f"steps must be at most 1e12, not {count}")

        def build_events(noise: float) -> tuple[Event, ...]:
            return (PoissonGaussian(sample_rate=rate, noise_multiplier=noise, count=count),)

        noise = noise_multiplier or calibrate_noise(
            build_events, epsilon=1 if epsilon is None else epsilon, delta=delta
        )
        events = build_events(noise)
    bound, attack_tpr = epsilon_of(events, delta=delta), best_attack_tpr(events, false_positive_rate=0.01)
    return BudgetResult(bound.epsilon, delta, noise, bound.method, rdp_epsilon(events, delta=delta), attack_tpr, events)


def _plan_default_run(epsilon: float | None, noise: float | None, delta: float) -> tuple[float, tuple[Event, ...]]:
    from dpxfin.api.config import load_settings
    from dpxfin.datasets.schema import AMLWORLD_LABEL, Schema
    from dpxfin.federation.plan import create_plan

    settings, _ = load_settings(None, epsilon=epsilon, noise_multiplier=noise, delta=delta, method="dp-fedavg")
    plan = create_plan(Schema(layout="amlworld", label=AMLWORLD_LABEL, reader_version=2), settings)
    return plan.min_noise_multiplier, plan.list_events()

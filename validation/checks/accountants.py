"""Comparison of dpxfin's accountants with dp-accounting's and Opacus's, on standard plans and on a given plan."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from dpxfin import accounting
from dpxfin.accounting import Approximate, DiscreteGaussian, Event, Gaussian, Laplace, PoissonGaussian, Pure
from dpxfin.accounting.events import simplify_events
from dpxfin.validation.checks.result import Check, judge_check

STANDARD_PLANS: dict[str, tuple[Event, ...]] = {
    "DP-SGD, rate 0.1": (PoissonGaussian(sample_rate=0.1, noise_multiplier=2.0, count=200),),
    "DP-SGD, rate 0.01": (PoissonGaussian(sample_rate=0.01, noise_multiplier=4.0, count=2000),),
    "DP-SGD, two noise levels": (
        PoissonGaussian(sample_rate=0.2, noise_multiplier=15.0, count=100),
        PoissonGaussian(sample_rate=0.2, noise_multiplier=30.0, count=100),
    ),
    "Gaussian, 10 releases": (Gaussian(noise_multiplier=10.0, count=10),),
    "Laplace, 20 releases": (Laplace(noise_multiplier=10.0, count=20),),
}
STANDARD_DELTA = 1e-6
# Integer orders, since dp-accounting's series for fractional ones is itself only an upper bound.
SHARED_ORDERS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_PRV_ERROR = 0.01


@dataclass(frozen=True)
class AccountantRow:
    """One plan's ε by each accountant. None means that the accountant does not cover the plan, or its size.

    Attributes:
        plan: The plan's name.
        delta: The δ of every value.
        ours: The ε that dpxfin reports.
        method: The accountant that gave it.
        lower: The independent accountant's lower bound.
        upper: Its upper bound.
        dp_accounting_pld: The ε of dp-accounting's PLD accountant.
        opacus_prv: The ε of Opacus's PRV accountant.
        our_rdp: The ε of dpxfin's RDP accountant at `SHARED_ORDERS`.
        dp_accounting_rdp: The same from dp-accounting.
        opacus_rdp: The same from Opacus.
    """

    plan: str
    delta: float
    ours: float
    method: str
    lower: float
    upper: float
    dp_accounting_pld: float | None
    opacus_prv: float | None
    our_rdp: float
    dp_accounting_rdp: float | None
    opacus_rdp: float | None


def check_accountants(plan_events: Sequence[Event], *, delta: float) -> tuple[list[Check], list[AccountantRow]]:
    """Compare the accountants on `STANDARD_PLANS` and on one more plan. The comparison is deterministic.

    Args:
        plan_events: The events of that plan. If it is empty, only the standard plans are compared.
        delta: The δ at which that plan is evaluated.

    Returns:
        The checks, and one row for each plan.
    """
    rows = [compare_accountants(name, plan, STANDARD_DELTA) for name, plan in STANDARD_PLANS.items()]
    if plan_events:
        rows.append(compare_accountants("This plan", plan_events, delta))
    rdp_errors = [
        (row.plan, abs(_compute_relative_excess(row.our_rdp, other_epsilon)))
        for row in rows
        for other_epsilon in (row.dp_accounting_rdp, row.opacus_rdp)
        if other_epsilon is not None
    ]
    checks = [
        _build_check(
            "rdp",
            "The RDP bound equals dp-accounting's and Opacus's",
            rdp_errors,
            1e-6,
            "relative difference",
            "All three convert Rényi divergences at the same 14 integer orders.",
            ("ACC-4", "ACC-5", "ACC-6", "ACC-7"),
        ),
        _build_check(
            "pld",
            "dp-accounting alone gives the reported ε",
            [
                (row.plan, _compute_external_error(row, row.dp_accounting_pld))
                for row in rows
                if row.dp_accounting_pld is not None
            ],
            5e-3,
            "relative difference",
            "dp-accounting's public PLD functions with connect-the-dots, at its default grid of 1e-4 where ε is "
            "below 10. Where the reported bound is not from PLD, this one may be up to 1e-3 higher in absolute terms.",
            ("ACC-8", "ACC-10", "ACC-11", "ACC-12"),
        ),
        _build_check(
            "prv",
            "Opacus's PRV accountant agrees",
            [(row.plan, abs(row.opacus_prv - _PRV_ERROR - row.ours)) for row in rows if row.opacus_prv is not None],
            2 * _PRV_ERROR,
            "difference in ε",
            f"Opacus's estimate, at eps_error = {_PRV_ERROR}, on the plans that hold only Gaussian steps.",
            ("ACC-8", "ACC-10"),
        ),
        _build_check(
            "bracket",
            "No reported ε is below the independent accountant's lower bound",
            [(row.plan, max(0.0, _compute_relative_excess(row.lower, row.ours))) for row in rows if row.lower > 0],
            0.0,
            "relative shortfall",
            "An independent convolution of each step's privacy loss brackets the true ε from both sides.",
            ("ACC-12", "ACC-15"),
        ),
    ]
    return checks, rows


def compare_accountants(name: str, events: Sequence[Event], delta: float) -> AccountantRow:
    """Compute one plan's ε with every accountant that covers it.

    Args:
        name: The plan's name.
        events: Its events.
        delta: The δ at which ε is computed.

    Returns:
        The ε by each accountant.
    """
    plan = simplify_events(events)
    bound, bracket = accounting.epsilon_of(plan, delta=delta), accounting.cross_check(plan, delta=delta)
    history = [
        (event.noise_multiplier, event.sample_rate if isinstance(event, PoissonGaussian) else 1.0, event.count)
        for event in plan
        if isinstance(event, PoissonGaussian | Gaussian)
    ]
    is_gaussian_only = 0 < len(history) == len(plan)
    # The other libraries do not limit their memory, so they get only plans of moderate size.
    is_tractable = (
        0 < len(plan) <= 8 and bound.epsilon < 2_000 and all(_is_tractable(event) for event in plan) and delta >= 1e-10
    )
    grid = 1e-4 * max(1, bound.epsilon // 5) if is_tractable else math.inf
    # dp-accounting rounds each pure or approximate step up to its grid, which can exceed the tolerance.
    rounding = grid * sum(event.count for event in plan if isinstance(event, Pure | Approximate))
    is_comparable = is_tractable and rounding <= 2e-3 * bound.epsilon
    return AccountantRow(
        plan=name,
        delta=delta,
        ours=bound.epsilon,
        method=bound.method,
        lower=bracket.lower,
        upper=bracket.upper,
        dp_accounting_pld=compute_external_epsilon(plan, delta, grid) if is_comparable else None,
        opacus_prv=_compute_opacus_epsilon("prv", history, delta)
        if is_tractable and is_gaussian_only and bound.epsilon < 10
        else None,
        our_rdp=accounting.rdp_epsilon(plan, delta=delta, orders=SHARED_ORDERS),
        dp_accounting_rdp=_compute_dp_accounting_rdp(plan, delta) if is_tractable else None,
        opacus_rdp=_compute_opacus_epsilon("rdp", history, delta) if is_tractable and is_gaussian_only else None,
    )


def compute_external_epsilon(plan: Sequence[Event], delta: float, grid: float = 1e-4) -> float:
    """Compute ε with dp-accounting's public PLD functions alone.

    Args:
        plan: The events.
        delta: The δ at which ε is computed.
        grid: The discretization interval of the privacy loss.

    Returns:
        The ε of the composition.
    """
    from dp_accounting.pld import common
    from dp_accounting.pld import privacy_loss_distribution as pld

    options = {"value_discretization_interval": grid, "use_connect_dots": True}

    def build_distribution(event: Event) -> Any:
        if isinstance(event, PoissonGaussian):
            return pld.from_gaussian_mechanism(event.noise_multiplier, sampling_prob=event.sample_rate, **options)
        if isinstance(event, Gaussian):
            return pld.from_gaussian_mechanism(event.noise_multiplier, **options)
        if isinstance(event, DiscreteGaussian):
            return pld.from_discrete_gaussian_mechanism(event.noise_multiplier * event.shift, event.shift, **options)
        if isinstance(event, Laplace):
            return pld.from_laplace_mechanism(event.noise_multiplier, **options)
        event_delta = event.delta if isinstance(event, Approximate) else 0.0
        return pld.from_privacy_parameters(common.DifferentialPrivacyParameters(event.epsilon, event_delta), grid)

    distributions = (build_distribution(event).self_compose(event.count) for event in plan)
    return float(reduce(lambda left, right: left.compose(right), distributions).get_epsilon_for_delta(delta))


def _is_tractable(event: Event) -> bool:
    if isinstance(event, PoissonGaussian | Gaussian | Laplace | DiscreteGaussian):
        scale = event.noise_multiplier * (event.shift if isinstance(event, DiscreteGaussian) else 1)
        return event.count <= 10**5 and event.noise_multiplier >= 0.1 and scale <= 10**4
    return event.count <= 10**5 and event.epsilon <= 50


def _compute_dp_accounting_rdp(plan: Sequence[Event], delta: float) -> float | None:
    import dp_accounting as dp

    accountant = dp.rdp.RdpAccountant(SHARED_ORDERS)
    for event in plan:
        if isinstance(event, PoissonGaussian):
            step = dp.PoissonSampledDpEvent(event.sample_rate, dp.GaussianDpEvent(event.noise_multiplier))
        elif isinstance(event, Gaussian | DiscreteGaussian):  # both have ρ = 1/(2σ²)
            step = dp.GaussianDpEvent(event.noise_multiplier)
        elif isinstance(event, Laplace):
            step = dp.LaplaceDpEvent(event.noise_multiplier)
        else:
            return None
        accountant.compose(step, event.count)
    return float(accountant.get_epsilon(delta))


def _compute_opacus_epsilon(mechanism: str, history: list[tuple[float, float, int]], delta: float) -> float:
    from opacus.accountants import create_accountant

    accountant = create_accountant(mechanism)
    accountant.history = history
    options = {"alphas": list(SHARED_ORDERS)} if mechanism == "rdp" else {"eps_error": _PRV_ERROR}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the ends of its range of orders, and log(0) at rate 1
        return float(accountant.get_epsilon(delta, **options))


def _compute_relative_excess(value: float, reference: float) -> float:
    return (value - reference) / max(reference, 1e-12)


def _compute_external_error(row: AccountantRow, external_epsilon: float) -> float:
    # Below ε ≈ 0.03 the default grid is so is_grid_too_coarse that the RDP bound can be tighter.
    is_grid_too_coarse = row.method != "pld" and 0 <= external_epsilon - row.ours <= 1e-3
    return 0.0 if is_grid_too_coarse else abs(_compute_relative_excess(external_epsilon, row.ours))


def _build_check(
    name: str,
    title: str,
    errors: list[tuple[str, float]],
    tolerance: float,
    metric_name: str,
    method: str,
    formulas: tuple[str, ...],
) -> Check:
    plan, max_error = max(
        errors, key=lambda error: math.inf if math.isnan(error[1]) else error[1], default=("none", math.nan)
    )
    verdict = judge_check(failed=bool(errors) and not max_error <= tolerance, conclusive=bool(errors))
    plan_count = len({plan for plan, _ in errors})
    finding = f"Over {plan_count} plans the largest {metric_name} is {max_error:.2g} ({plan}); limit {tolerance:g}."
    metrics = {"largest": max_error, "allowed": tolerance}
    return Check(f"accountants.{name}", title, verdict, finding, method, formulas, metrics)

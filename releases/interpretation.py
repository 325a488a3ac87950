"""What ε, δ and μ mean, for a reader of the privacy card who does not know differential privacy."""

import math
from collections.abc import Iterable
from decimal import ROUND_CEILING, Context

from dpxfin.accounting import Event
from dpxfin.accounting.tradeoff import compute_gdp_bound
from dpxfin.releases.statement import GdpStatement

_MAX_EXPLAINED_EPSILON = 20


def build_gdp_statement(plans: Iterable[tuple[Event, ...]], delta: float) -> GdpStatement | None:
    """Return a μ-GDP bound on each of `plans`, with a slack of at most `delta`, or None if one of them has no bound."""
    bounds = [compute_gdp_bound(events, delta_slack=delta) for events in set(plans)]
    if not bounds or None in bounds:
        return None
    return GdpStatement(
        mu=max(bound.mu for bound in bounds if bound), delta_slack=max(bound.delta_slack for bound in bounds if bound)
    )


def list_interpretation_sections(epsilon: float, gdp: GdpStatement, unit: str) -> list[tuple[str, str]]:
    """Return the title and text of the card's sections that state `gdp`, and explain it and `epsilon` for a `unit`."""
    statement = f"This run is μ-GDP with μ = {_round_up(gdp.mu):g}, exactly and with no slack."
    if gdp.delta_slack:
        statement = (
            f"This run is μ-GDP with μ = {_round_up(gdp.mu):g}, up to a slack of δ = {_round_up(gdp.delta_slack):g}. "
            "That is a bound, not an approximation: at every ε, the δ of the run's plan was checked to exceed that of "
            "the Gaussian curve by at most the slack."
        )
    factor = "a factor of e^ε, which here is so large that it protects little"
    if epsilon < _MAX_EXPLAINED_EPSILON:
        factor = f"a factor of {_round_up(math.exp(epsilon)):g}, which is e^ε"
    explanation = (
        f"ε limits how much one {unit} can influence the result: including it changes the probability of any outcome "
        f"by at most {factor}. δ is a small probability that is added to this limit, to allow for very unlikely noise. "
        f"μ describes the same protection for every kind of attack at once: telling whether one {unit} was included is "
        "at least as hard as telling from a single sample which of two equal bell curves it came from, when their "
        "centres are μ standard deviations apart. For all three, smaller is more private."
    )
    return [("Gaussian differential privacy", statement), ("What the numbers mean", explanation)]


def _round_up(value: float) -> float:
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value)))

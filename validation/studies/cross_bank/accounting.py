"""The paper's ε values, recomputed by this project's accountants."""

from dataclasses import dataclass

from dpxfin.accounting import Gaussian, epsilon_of, gaussian_noise_std, zcdp_epsilon
from dpxfin.graph.federation.payloads import build_state_event
from dpxfin.spec import implements
from dpxfin.validation.studies.cross_bank.settings import DELTA

_SCOPED_EPSILON, _RELEASE_COUNT = 3.55, 100


@dataclass(frozen=True)
class EpsilonComparison:
    """One ε of the paper beside its recomputed value. The fields are keys of results.json.

    Attributes:
        name: The mechanism and the accounting method.
        paper: The published value, if there is one.
        ours: The recomputed value.
        agrees: Whether they are equal at the published precision, or None if they are not meant to be.
        remark: What the value guarantees.
    """

    name: str
    paper: float | None
    ours: float
    agrees: bool | None
    remark: str


def compute_state_epsilon(noise: float, release_count: int = 1) -> float:
    """Return the worst-case ε, at the paper's δ, of `release_count` releases of one state with this `noise`."""
    return epsilon_of([build_state_event(noise, release_count=release_count)], delta=DELTA).epsilon


@implements("XBK-11")
def recompute_published_epsilons() -> list[EpsilonComparison]:
    """Recompute the paper's three ε values, and add two that put the last one in context.

    The paper does not give r90, its 90th percentile of the change in a state, so the noise multiplier of its scoped
    mechanism is recovered from the ε of one release.
    """
    multiplier = gaussian_noise_std(epsilon=_SCOPED_EPSILON, delta=DELTA, sensitivity=1.0)
    events = [Gaussian(noise_multiplier=multiplier, count=_RELEASE_COUNT)]
    zcdp, exact = zcdp_epsilon(events, delta=DELTA), epsilon_of(events, delta=DELTA).epsilon
    scoped, valid = "r90-scoped, noise 0.075, 100 releases", "A valid but very weak bound."
    rows = [  # name, published value, recomputed value, decimals to compare, remark
        ("Worst case, noise 0.125, one release", 195, compute_state_epsilon(0.125), 0, valid),
        ("Worst case, noise 0.075, one release", 468, compute_state_epsilon(0.075), 0, valid),
        (f"{scoped}, by zCDP", 74.7, zcdp, 1, "No guarantee: it omits the largest 10% of changes."),
        (f"{scoped}, composed exactly", 74.7, exact, None, "Tighter, and still no guarantee."),
        ("Worst case, noise 0.075, 100 releases", None, compute_state_epsilon(0.075, _RELEASE_COUNT), None, valid),
    ]
    return [
        EpsilonComparison(name, published, value, None if digits is None else round(value, digits) == published, remark)
        for name, published, value, digits, remark in rows
    ]

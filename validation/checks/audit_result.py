"""The result of an audit: its attack's lower bound on ε, compared with the claimed ε."""

from collections.abc import Mapping
from dataclasses import dataclass

from dpxfin.validation.checks.result import Check, judge_check

_MIN_FRACTION = 0.8  # an attack that stays below this fraction of the claim could not have refuted a small error


@dataclass(frozen=True)
class PrivacyClaim:
    """The guarantee that an audit tries to refute.

    Attributes:
        name: The id of the audit's check.
        title: Its name in a report.
        method: A description of the attack.
        formulas: The ids in the specification that the audit tests.
        epsilon: The claimed ε.
        delta: The claimed δ.
    """

    name: str
    title: str
    method: str
    formulas: tuple[str, ...]
    epsilon: float
    delta: float

    def evaluate_bound(
        self,
        bound: float,
        evidence: str,
        false_alarm_rate: float,
        *,
        formulas: tuple[str, ...] = (),
        metrics: Mapping[str, float] | None = None,
        min_fraction: float = _MIN_FRACTION,
    ) -> Check:
        """Compare a lower bound on ε with the claim.

        Args:
            bound: The attack's lower bound on ε.
            evidence: The start of the finding, such as the number of trials.
            false_alarm_rate: The probability that `bound` exceeds the true ε.
            formulas: Further ids for the check.
            metrics: Further measured values for the check.
            min_fraction: The check is inconclusive if `bound` is below this fraction of the claimed ε.

        Returns:
            A check that fails if `bound` exceeds the claimed ε.
        """
        return Check(
            self.name,
            self.title,
            judge_check(failed=bound > self.epsilon, conclusive=bound >= min_fraction * self.epsilon),
            f"{evidence}, the attack shows ε ≥ {bound:.3f} with {100 * (1 - false_alarm_rate):.6g}% confidence, "
            f"against a claim of ε = {self.epsilon:g} at δ = {self.delta:g}.",
            self.method,
            (*self.formulas, *formulas),
            {"epsilon_lower_bound": bound, "epsilon_claimed": self.epsilon, "delta": self.delta, **(metrics or {})},
            false_alarm_rate,
        )

"""The result of one validation check."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

type Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Check:
    """One check's verdict, with its evidence. The fields are keys of results.json.

    Attributes:
        name: A stable dotted id, such as "samplers.gaussian.fit".
        title: What was checked, in a few words.
        verdict: "inconclusive" means that the evidence neither supports nor refutes the claim.
        finding: The measured values, as a sentence.
        method: How the numbers were obtained.
        formulas: The ids in the specification that the check tests.
        figures: The measured values, by name.
        false_alarm_rate: An upper bound on the probability that correct code fails this check.
    """

    name: str
    title: str
    verdict: Verdict
    finding: str
    method: str
    formulas: tuple[str, ...] = ()
    figures: Mapping[str, float] = field(default_factory=dict)
    false_alarm_rate: float = 0.0


def judge_check(*, failed: bool, conclusive: bool = True) -> Verdict:
    """Combine the two conditions of a check into its verdict.

    Args:
        failed: Whether the evidence refutes the claim. This takes precedence over `conclusive`.
        conclusive: Whether the check could have detected a fault, as its control or its power shows.

    Returns:
        The verdict.

    >>> judge_check(failed=False, conclusive=False)
    'inconclusive'
    """
    if failed:
        return "fail"
    return "pass" if conclusive else "inconclusive"

"""The checks of `dpxfin validate` that a pack repeats on the installed code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from dpxfin.validation.checks.result import Check
from dpxfin.validation.pack.scope import RunScope

if TYPE_CHECKING:
    from dpxfin.validation.checks.suite import DefectTrial

AuditLevel = Literal["relevant", "all", "none"]
_SEED = 0


@dataclass(frozen=True)
class Audits:
    """The checks of the installed code.

    Attributes:
        checks: Every check, without a defect.
        defects: One trial for each planted defect that one of those checks must detect.
        false_alarm_rate: An upper bound on the probability that correct code does not pass.
    """

    checks: list[Check]
    defects: "list[DefectTrial]"
    false_alarm_rate: float

    @property
    def passed(self) -> bool:
        """Whether every check passed and every defect was detected."""
        return all(check.verdict == "pass" for check in self.checks) and all(trial.caught for trial in self.defects)


def run_audits(scope: RunScope, level: AuditLevel, progress: Callable[[str], None]) -> Audits:
    """Run checks on the CPU, then repeat each with the defects that it must detect.

    Args:
        scope: The run's properties.
        level: "all" runs every probe at full size. "relevant" runs those of `scope`, at the size of `--quick`.
        progress: Receives the name of each step.
    """
    from dpxfin.validation.checks import suite  # it imports PyTorch
    from dpxfin.validation.checks.defects import DEFECTS

    relevant_names, probe_results, trials = scope.list_probes(), [], []
    for probe in suite.probes("cpu", quick=level != "all"):
        if level == "all" or probe.name in relevant_names:
            progress(f"Checking {probe.name}")
            probe_results.append((probe, probe.run(_SEED)))
    checks = [check for _, probe_checks in probe_results for check in probe_checks]
    for defect in DEFECTS:
        if any(check.name == defect.check for check in checks):
            progress(f"Planting {defect.name}")
            trials.append(suite.run_defect_trial(defect, probe_results, _SEED))
    return Audits(checks, trials, suite.sum_false_alarm_rates(checks))

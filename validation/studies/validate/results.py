"""The results of `dpxfin validate`. The fields are keys of results.json."""

from dataclasses import dataclass

from dpxfin.releases.card import PrivacyCard
from dpxfin.validation.checks.accountants import AccountantRow
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.suite import DefectTrial
from dpxfin.validation.statistics import Estimate
from dpxfin.validation.studies.validate.settings import PRIVATE_METHODS


@dataclass(frozen=True)
class CurvePoint:
    """The mean metrics of one method, over the runs whose test rows held both classes.

    Attributes:
        method: The method's title.
        epsilon: Its budget, or None without noise.
        bank: The bank whose test rows were scored, or None for all banks.
        runs: Number of runs in the mean.
        auc: The mean AUC, with its 95% interval.
        auprc: The mean AUPRC, with its 95% interval.
    """

    method: str
    epsilon: float | None
    bank: str | None
    runs: int
    auc: Estimate
    auprc: Estimate


@dataclass(frozen=True)
class UtilityCurve:
    """Mean detection metrics by method, ε and bank.

    Attributes:
        data: The table's name.
        rows: Its number of rows.
        rows_used: Number of rows in the sample that was split for training and testing.
        positives_used: Number of positives in that sample.
        runs: Number of repetitions.
        rounds: Number of training rounds.
        delta: The δ of the private methods.
        epsilons: Their budgets.
        banks: The names of the banks that have a point.
        points: One entry for each method, budget and bank.
    """

    data: str
    rows: int
    rows_used: int
    positives_used: int
    runs: int
    rounds: int
    delta: float
    epsilons: tuple[float, ...]
    banks: tuple[str, ...]
    points: tuple[CurvePoint, ...]

    def get_point(self, method: str, epsilon: float | None, bank: str | None = None) -> CurvePoint | None:
        """Return the point of `method` at `epsilon` for `bank`, or None if no run scored it."""
        key = method, epsilon if method in PRIVATE_METHODS else None, bank
        return next((point for point in self.points if (point.method, point.epsilon, point.bank) == key), None)


@dataclass(frozen=True)
class ValidationResults:
    """The content of results.json.

    Attributes:
        passed: Whether every check passed and every defect was detected.
        quick: Whether the study ran at its reduced scale.
        device: The device that trained.
        from_raw_rows: Whether `curve` was computed from a user's table, so that the report is internal.
        false_alarm_rate: An upper bound on the probability that correct code does not pass.
        checks: Every check, without a defect.
        defects: The trial of each planted defect.
        accountants: Each plan's ε by each accountant.
        curve: The privacy-utility curve, which does not affect `passed`.
        privacy_card: The card of a default run on the table.
    """

    passed: bool
    quick: bool
    device: str
    from_raw_rows: bool
    false_alarm_rate: float
    checks: list[Check]
    defects: list[DefectTrial]
    accountants: list[AccountantRow]
    curve: UtilityCurve
    privacy_card: PrivacyCard

    def select_checks(self, *prefixes: str) -> list[Check]:
        """Return the checks whose id starts with one of `prefixes`."""
        return [check for check in self.checks if check.name.startswith(prefixes)]

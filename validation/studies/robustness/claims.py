"""The robustness study's estimates, and whether they meet its targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpxfin.validation.attacks.byzantine import CLEAN, ZEROS
from dpxfin.validation.statistics import Estimate, mean_interval, share_interval
from dpxfin.validation.studies.claims import Claim, decide_verdict
from dpxfin.validation.studies.robustness.experiment import Trials
from dpxfin.validation.studies.robustness.settings import MAX_AUC_LOSS, MAX_FREE_RIDER_WEIGHT, MAX_HONEST_AUC_LOSS


@dataclass(frozen=True)
class ScenarioEstimates:
    """The estimates for one layout, scenario and method. Differences are paired by seed.

    Attributes:
        auc: AUC on the held-out rows.
        change: AUC minus that of the same method's clean run.
        behind: AUC of the layout's defended method minus this method's.
        weight: The attackers' fraction of the weight, or None for an aggregator without weights.
        runs: The AUC of each seed.
    """

    layout: str
    scenario: str
    method: str
    auc: Estimate
    change: Estimate
    behind: Estimate
    weight: Estimate | None
    runs: list[float]


@dataclass(frozen=True)
class TargetResult:
    """A `claim`, its `measured` estimate, and whether the mean over seeds has `met` it."""

    claim: str
    measured: Estimate
    met: bool

    def build_claim(self) -> Claim:
        """Return this target as the claim type that all studies report."""
        verdict = decide_verdict(supported=self.met, refuted=not self.met)
        return Claim(self.claim, self.claim, verdict, f"{self.measured:+.4f}", "The mean over seeds meets the limit.")


@dataclass(frozen=True)
class RobustnessResults:
    """The content of results.json. `guarantee` is False, since every run is seeded."""

    data: str
    seeds: list[int]
    rounds: int
    epsilon: float
    targets: list[TargetResult]
    cells: list[ScenarioEstimates]
    guarantee: bool = False


def summarize_trials(trials: Trials) -> list[ScenarioEstimates]:
    """Return one cell for each key of `trials`. A layout's first method is its defended method."""
    aucs = {key: np.array([result.auc for result in results]) for key, results in trials.items()}
    defended_methods = {layout: method for layout, _, method in reversed(trials)}
    cells = []
    for (layout, scenario, method), values in aucs.items():
        weights = [result.weight for result in trials[layout, scenario, method]]
        weight = None if np.isnan(weights).any() else share_interval(weights)
        change = mean_interval(values - aucs[layout, CLEAN.name, method])
        behind = mean_interval(aucs[layout, scenario, defended_methods[layout]] - values)
        cells.append(
            ScenarioEstimates(layout, scenario, method, share_interval(values), change, behind, weight, values.tolist())
        )
    return cells


def evaluate_targets(cells: Sequence[ScenarioEstimates]) -> list[TargetResult]:
    """Judge the defended method of each layout in `cells`, on the mean over seeds."""
    defended_methods = {cell.layout: cell.method for cell in reversed(cells)}
    targets = []
    for cell in cells:
        is_defended = cell.method == defended_methods[cell.layout]
        if not is_defended and cell.method == "dp-fedavg" and cell.scenario == CLEAN.name:
            claim = f"{cell.layout}, honest banks: AUC within {MAX_HONEST_AUC_LOSS} of uniform noise"
            targets.append(TargetResult(claim, cell.behind, cell.behind.value >= -MAX_HONEST_AUC_LOSS))
        if is_defended and cell.scenario != CLEAN.name:
            claim = f"{cell.layout}, {cell.scenario}: AUC within {MAX_AUC_LOSS} of the clean run"
            targets.append(TargetResult(claim, cell.change, cell.change.value >= -MAX_AUC_LOSS))
        if is_defended and cell.scenario == ZEROS.name and cell.weight:
            claim = f"{cell.layout}, {cell.scenario}: at most {MAX_FREE_RIDER_WEIGHT:.0%} of the weight"
            targets.append(TargetResult(claim, cell.weight, cell.weight.value <= MAX_FREE_RIDER_WEIGHT))
    return targets

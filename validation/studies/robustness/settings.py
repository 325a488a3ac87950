"""The cases and targets of the robustness study."""

from collections.abc import Mapping
from dataclasses import dataclass

from dpxfin.federation.settings import Method, TrainingSettings
from dpxfin.validation.attacks.byzantine import ADAPTIVE, CLEAN, FALSE_LEAF_SUMS, FALSE_STATISTICS, STANDARD, Scenario
from dpxfin.validation.studies.context import StudyContext

ROBUST: Method = "dpxfin-robust"
METHODS: tuple[Method, ...] = (ROBUST, "dpxfin", "dp-fedavg", "median", "trimmed-mean")
DEFAULT_JOB = "default job"
BANK_COUNT, ATTACKER_COUNT = 10, 3
MAX_AUC_LOSS, MAX_FREE_RIDER_WEIGHT, MAX_HONEST_AUC_LOSS = 0.01, 0.1, 0.003
_DEFAULT_METHODS: dict[str, Method] = {"mlp": ROBUST, "logistic": ROBUST, "trees": "dp-fedavg"}


@dataclass(frozen=True)
class RobustnessCase:
    """One scenario on one consortium.

    Attributes:
        layout: The consortium's name in the report.
        overrides: The training settings that define the consortium.
        scenario: The attackers' behaviour.
        methods: The aggregators to run. The first is the defended one, with which the others are compared.
        attacker_count: Number of attackers, which are the first banks.
    """

    layout: str
    overrides: Mapping[str, object]
    scenario: Scenario
    methods: tuple[Method, ...] = METHODS
    attacker_count: int = ATTACKER_COUNT


def create_base_settings(context: StudyContext) -> TrainingSettings:
    """Return the training settings that all cases share under `context`."""
    return TrainingSettings.model_validate({"device": context.device} | ({"rounds": 10} if context.quick else {}))


def list_cases(*, quick: bool, unit: str) -> list[RobustnessCase]:
    """List the cases: a subset if `quick`, and those with trees only if the privacy `unit` is the transaction."""
    partitions = {"IID": "iid"} if quick else {"IID": "iid", "non-IID": "dirichlet"}
    cases = [
        RobustnessCase(layout, {"banks": BANK_COUNT, "partition": partition}, scenario)
        for layout, partition in partitions.items()
        for scenario in (CLEAN, *STANDARD, *(() if quick else ADAPTIVE))
    ]
    cases.append(RobustnessCase(DEFAULT_JOB, {}, CLEAN))
    for model, method in _DEFAULT_METHODS.items():
        if (quick and model != "mlp") or (model == "trees" and unit != "transaction"):
            continue
        layout, overrides = f"{model}, 2 attackers among 5", {"model": model, "banks": 5, "partition": "iid"}
        scenarios = (CLEAN, *FALSE_STATISTICS, *(FALSE_LEAF_SUMS if model == "trees" else ()))
        cases += [RobustnessCase(layout, overrides, scenario, (method,), attacker_count=2) for scenario in scenarios]
    return cases

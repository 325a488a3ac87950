"""The seeded training runs of the robustness study."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from dpxfin.datasets.table import Table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import LocalBanks, create_consortium, train_federation
from dpxfin.mechanisms import keyed_generator, new_key
from dpxfin.validation.attacks.byzantine import ByzantineTransport, Scenario
from dpxfin.validation.statistics import auc
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.robustness.settings import ATTACKER_COUNT, RobustnessCase


@dataclass(frozen=True)
class RobustnessTrial:
    """The result of one run.

    Attributes:
        auc: AUC on the held-out rows.
        weight: The attackers' fraction of the weight over all rounds, or NaN for an aggregator without weights.
        epsilon: The plan's ε.
    """

    auc: float
    weight: float
    epsilon: float


type Trials = dict[
    tuple[str, str, str], list[RobustnessTrial]
]  # by layout, scenario and method, with one trial per seed


def trial(
    table: Table, settings: TrainingSettings, scenario: Scenario, attacker_count: int = ATTACKER_COUNT
) -> RobustnessTrial:
    """Train once under attack. Runs with the same seed share their split, partition and noise.

    Args:
        table: All rows.
        settings: The training settings, with a seed.
        scenario: The attackers' behaviour.
        attacker_count: Number of attackers, which are the first banks.

    Returns:
        The run's metrics.
    """
    key = new_key(settings.seed)
    consortium = create_consortium(table, settings, key)
    attackers, transports = list(consortium.banks)[:attacker_count], []

    def create_transport(banks: LocalBanks) -> ByzantineTransport:
        transports.append(ByzantineTransport(banks, scenario, attackers, keyed_generator(key, "misbehaviour")))
        return transports[0]

    outcome = train_federation(
        scenario.poison_tables(consortium.banks, attackers), settings, intercept=create_transport
    )
    is_attacker = np.isin(list(consortium.banks), transports[0].attackers)
    weights = np.sum([record.weights for record in outcome.rounds], axis=0)
    return RobustnessTrial(
        auc(outcome.detector.compute_margins(consortium.test.values), consortium.test.labels),
        float(weights[is_attacker].sum() / (weights.sum() or 1)),
        outcome.plan.compute_epsilon() or np.inf,
    )


def run_trials(
    context: StudyContext,
    table: Table,
    base_settings: TrainingSettings,
    cases: Sequence[RobustnessCase],
    seeds: Sequence[int],
) -> Trials:
    """Run all `cases` on `table` for all `seeds`, from `base_settings`, resuming the trials that `context` stored."""
    trials: Trials = {}
    for seed, case in product(seeds, cases):
        context.progress(f"seed {seed}, {case.layout}, {case.scenario.name}")
        for method in case.methods:
            settings = base_settings.model_copy(update={"method": method, "seed": seed, **case.overrides})
            key = case.layout, case.scenario.name, method
            run_trial = partial(trial, table, settings, case.scenario, case.attacker_count)
            trials.setdefault(key, []).append(
                context.load_or_compute(f"{', '.join(key)}, {seed}", RobustnessTrial, run_trial)
            )
    return trials

"""Every check of `dpxfin validate`, with its false-alarm rate, and the trials of the planted defects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dpxfin.federation.settings import TrainingSettings
from dpxfin.mechanisms import keyed_generator, new_key
from dpxfin.models.sgd.model import Precision
from dpxfin.spec import implements
from dpxfin.validation.checks import (
    canaries,
    conduct,
    games,
    independent_runs,
    ledgers,
    lockstep,
    oracles,
    shared_noise,
)
from dpxfin.validation.checks.aggregation import check_robust_aggregator
from dpxfin.validation.checks.defects import Defect
from dpxfin.validation.checks.device import check_device_answers
from dpxfin.validation.checks.faults import route_steps_through_host
from dpxfin.validation.checks.low_order_bits import check_low_order_bits
from dpxfin.validation.checks.mechanism_audits import audit_mechanisms
from dpxfin.validation.checks.reference_runs import METHODS, MODELS, NetworkName, list_cases
from dpxfin.validation.checks.release_paths import check_release_path, list_release_paths
from dpxfin.validation.checks.replay import Neighbours, replay_check
from dpxfin.validation.checks.replay_cases import list_replay_cases
from dpxfin.validation.checks.replay_taps import tap_noise_source
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.samplers import check_samplers
from dpxfin.validation.checks.training_noise import check_training_noise

Generator = np.random.Generator
PROBE_FALSE_ALARM_RATE = 5e-4  # the false-alarm rate of a random probe, unless it has another below
_CANARY_AUDIT_RATE = 1e-4  # of each audit over repeated trials, which is one for each unit and model
_EXACT_TEST_RATE = 1e-5  # for probes whose defects have effects far from any threshold
_WEAK_ATTACK_RATE = 1e-4  # the probability that an audit's bound is too low, which makes it inconclusive


@dataclass(frozen=True)
class Probe:
    """Checks that are computed together.

    Attributes:
        name: Its id, which with the seed selects its randomness. That is the same with and without a defect.
        compute: Computes the checks from a generator.
    """

    name: str
    compute: Callable[[Generator], Check | Sequence[Check]]

    def run(self, seed: int) -> list[Check]:
        """Compute the checks under `seed`. An exception becomes a failed check, so that the report is complete."""
        try:
            result = self.compute(keyed_generator(new_key(seed), "validate", self.name))
        except Exception as error:
            finding = f"The probe raised {type(error).__name__}: {str(error)[:300]}"
            method = "A probe that raises an exception counts as one failed check."
            return [Check(f"{self.name}.ran", f"The {self.name} checks complete", "fail", finding, method)]
        return [result] if isinstance(result, Check) else list(result)


type ProbeResult = tuple[Probe, Sequence[Check]]


@dataclass(frozen=True)
class DefectTrial:
    """The verdicts of a defect's check. A verdict is "missing" if the check did not complete.

    Attributes:
        name: The defect's id.
        title: Its description.
        check: The id of the check that must detect it.
        honest: The verdict without the defect.
        planted: The verdict with it.
        finding: The check's finding with it.
    """

    name: str
    title: str
    check: str
    honest: str
    planted: str
    finding: str

    @property
    @implements("VAL-12")
    def caught(self) -> bool:
        """Whether the check passes without the defect and fails with it."""
        return (self.honest, self.planted) == ("pass", "fail")


def probes(device: str, *, quick: bool = False) -> list[Probe]:
    """List every probe.

    Args:
        device: The device that trains.
        quick: Whether to use fewer cases and canary trials. No limit or error rate changes.

    Returns:
        The probes, in the order in which they run.
    """
    trials = 50_000 if quick else 250_000

    def audit_game(create_game: Callable[[], canaries.Game], trials: int, rng: Generator) -> Check:
        return canaries.repeated_trials_audit(create_game(), rng, trials=trials, false_alarm_rate=_CANARY_AUDIT_RATE)

    def audit_federation(rng: Generator) -> Check:
        return canaries.one_run_audit(
            games.create_federation_game(device), rng, false_alarm_rate=PROBE_FALSE_ALARM_RATE
        )

    def replay_neighbours(create_neighbours: Callable[[], Neighbours], _: Generator) -> Check:
        return replay_check(create_neighbours(), [tap_noise_source])

    def create_limits_probe(name: str, **options: object) -> Probe:
        settings = TrainingSettings.model_validate({"noise_multiplier": 20, "rounds": 2, "seed": 0, **options})
        return Probe(name, lambda _: conduct.check_request_limits(name, settings))

    return [
        *_list_reference_probes(device, quick),
        Probe("server.reputation", lambda _: lockstep.reputation_check()),
        Probe("server.robust", lambda _: check_robust_aggregator()),
        Probe("oracles.opacus", lambda _: oracles.check_against_opacus(device)),
        Probe("oracles.statsmodels", lambda _: oracles.check_against_statsmodels(device)),
        Probe("samplers", partial(check_samplers, false_alarm_rate=PROBE_FALSE_ALARM_RATE)),
        Probe("samplers.dpsgd", partial(check_training_noise, device=device, false_alarm_rate=PROBE_FALSE_ALARM_RATE)),
        *([Probe("samplers.device", lambda _: check_device_answers())] if device == "cuda" else []),
        Probe("audits.mechanisms", partial(audit_mechanisms, false_alarm_rate=PROBE_FALSE_ALARM_RATE)),
        *(
            Probe(
                f"audits.training_step.{model}",
                partial(audit_game, partial(games.create_training_step_game, model, device), trials),
            )
            for model in MODELS
        ),
        Probe("audits.federation", audit_federation),
        *(
            Probe(f"audits.trees.{unit}", partial(audit_game, partial(games.create_tree_game, unit), trials))
            for unit in ("transaction", "customer")
        ),
        *(
            Probe(f"audits.{unit}s", partial(audit_game, partial(games.create_unit_game, unit, device), trials // 2))
            for unit in ("account", "customer")
        ),
        *(
            Probe(
                f"audits.shared_noise.{coalition}",
                partial(audit_game, partial(shared_noise.create_shared_noise_game, coalition, device), trials // 2),
            )
            for coalition in shared_noise.COALITIONS
        ),
        Probe("audits.low_order_bits", partial(check_low_order_bits, device=device, false_alarm_rate=_EXACT_TEST_RATE)),
        *(Probe(name, partial(replay_neighbours, create)) for name, create in list_replay_cases(device).items()),
        *(
            Probe(f"releases.{name}", partial(check_release_path, name, path, false_alarm_rate=_EXACT_TEST_RATE))
            for name, path in list_release_paths(device).items()
        ),
        Probe(
            "conduct.sampling",
            partial(conduct.check_sampling, device=device, false_alarm_rate=PROBE_FALSE_ALARM_RATE / 2),
        ),
        Probe("conduct.shares.mlp", partial(shared_noise.check_shares, model="mlp", device=device)),
        Probe("conduct.shares.trees", partial(shared_noise.check_shares, model="trees", device=device)),
        Probe("conduct.secure_sum", lambda _: shared_noise.check_cheating_coordinators()),
        Probe("conduct.secret_key", lambda _: conduct.check_secret_key(device)),
        create_limits_probe("conduct.refusals", model="logistic", device=device),
        create_limits_probe("conduct.trees.refusals", model="trees"),
        Probe("ledger.lifetime_limit", lambda _: ledgers.check_lifetime_limit()),
        Probe("ledger.policy_limit", lambda _: ledgers.check_policy_limit()),
        Probe("ledger.rollback", lambda _: ledgers.check_rollback()),
    ]


def _list_reference_probes(device: str, quick: bool) -> list[Probe]:
    methods = METHODS[:1] if quick else METHODS

    def run_lockstep(model: NetworkName, precision: Precision, _: Generator) -> Check:
        return lockstep.check_lockstep(model, precision, device, methods)

    families = {
        f"equivalence.{model}.{method}": [
            case for case in list_cases(model, [method]) if not quick or case.optimizer == "sgd"
        ]
        for model in MODELS
        for method in methods
        if not quick or model == "logistic"
    }
    alpha = independent_runs.ALPHA / sum(map(len, families.values()))  # of one case
    return [
        *(
            Probe(f"lockstep.{model}.{precision}", partial(run_lockstep, model, precision))
            for model in MODELS
            for precision in lockstep.TOLERANCES
        ),
        *(
            Probe(name, partial(independent_runs.check_equivalence, cases, device=device, alpha=alpha * len(cases)))
            for name, cases in families.items()
        ),
    ]


@implements("VAL-12")
def run_defect_trial(defect: Defect, probe_results: Sequence[ProbeResult], seed: int) -> DefectTrial:
    """Repeat the probe of a defect's check with the defect planted.

    Args:
        defect: The defect.
        probe_results: Each probe with its checks, without any defect.
        seed: The seed under which they ran.

    Returns:
        The check's two verdicts.
    """
    for probe, checks in probe_results:
        for check in checks:
            if check.name == defect.check:
                with defect.plant(), route_steps_through_host():
                    planted_checks = probe.run(seed)
                result = next((candidate for candidate in planted_checks if candidate.name == check.name), None)
                verdict = result.verdict if result else "missing"
                finding = (result or planted_checks[0]).finding
                return DefectTrial(defect.name, defect.title, check.name, check.verdict, verdict, finding)
    return DefectTrial(defect.name, defect.title, defect.check, "missing", "missing", "Its check did not run.")


@implements("VAL-13")
def sum_false_alarm_rates(checks: Sequence[Check]) -> float:
    """Bound the probability that correct code does not pass all `checks`."""
    return sum(check.false_alarm_rate + _WEAK_ATTACK_RATE * check.name.startswith("audits.") for check in checks)

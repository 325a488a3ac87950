"""The default aggregator against its independent reference."""

from dataclasses import replace

import numpy as np

from dpxfin.federation.settings import TrainingSettings
from dpxfin.reference.robust import RobustReference
from dpxfin.spec import implements
from dpxfin.validation.checks.recording import record_federation
from dpxfin.validation.checks.result import Check, judge_check
from dpxfin.validation.checks.toy_tables import generate_banks, generate_table

_TOLERANCE = 1e-8
_CASES = (("gradients", 0.5), ("gradients", 25.0), ("gradients", 75.0), ("update", 0.05))  # noise_on and its σ


@implements("VAL-18")
def check_robust_aggregator() -> Check:
    """Compare weights and models in runs with one very large bank and one whose labels are inverted."""
    rng = np.random.default_rng(0)
    banks = generate_banks(rng, row_count=600, column_count=4, bank_count=6)
    banks["bank-1"] = replace(banks["bank-1"], labels=~banks["bank-1"].labels)
    banks["large"] = generate_table(rng, 20_000, 4)
    errors, is_capped, is_excluded = [], False, False
    for noise_on, noise_multiplier in _CASES:
        settings = TrainingSettings.model_validate(
            {"model": "logistic", "noise_on": noise_on, "noise_multiplier": noise_multiplier, "rounds": 8, "seed": 0}
        )
        record = record_federation(banks, settings)
        sizes = record.outcome.hyperparameters.expected_batch_sizes
        reference = RobustReference(
            sizes.tolist(),
            noise_multiplier=record.outcome.plan.min_noise_multiplier,
            clip_norm=settings.clip_norm,
            local_steps=settings.local_steps,
            noise_on=settings.noise_on,
        )
        local_models = record.local_models.reshape(settings.rounds, len(banks), -1)
        for index, (request, _) in enumerate(record.rounds[:: len(banks)]):
            parameters, weights = reference.aggregate_round(
                request.parameters, dict(enumerate(local_models[index])), learning_rate=request.learning_rate
            )
            errors += [record.models[index] - parameters, record.outcome.rounds[index].weights - weights]
            is_capped |= 0 < weights[-1] < 0.9 * sizes[-1] / sizes.sum()
            is_excluded |= weights[0] == 0
    max_error = float(np.abs(np.concatenate(errors)).max())
    return Check(
        "server.robust",
        "The default aggregator equals its independent reference",
        judge_check(failed=not max_error <= _TOLERANCE, conclusive=is_capped and is_excluded),
        f"Weights and global models differ by at most {max_error:.2g}, where {_TOLERANCE:g} is allowed.",
        "Runs of 7 banks at four noise settings, with one bank of 20 times the median size and one with inverted "
        "labels. The check is inconclusive unless the size cap binds and the inverted bank is excluded.",
        ("VAL-18", "ROB-8", "ROB-9"),
        {"largest": max_error},
    )

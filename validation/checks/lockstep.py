"""Comparison of training with the reference, round by round, on the recorded batches and noise."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dpxfin.datasets.table import Table
from dpxfin.federation.settings import Method, TrainingSettings
from dpxfin.models.sgd.model import Precision
from dpxfin.spec import implements
from dpxfin.validation.checks.recording import RecordingNoiseSource, record_federation
from dpxfin.validation.checks.reference_runs import METHODS, MODELS, NetworkName, ReferenceRun, list_cases
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.toy_tables import generate_banks

TOLERANCES: dict[Precision, float] = {"float64": 1e-9, "float32": 1e-4}  # the float32 grid has steps near 4e-5
# Adam divides each gradient by its magnitude, so without noise it amplifies the rounding of one that is nearly zero.
NOISELESS_ADAM_TOLERANCE = 1e-3


@implements("VAL-1")
def check_lockstep(model: NetworkName, precision: Precision, device: str, methods: Sequence[Method] = METHODS) -> Check:
    """Compare training with the reference on shared randomness.

    The seed is fixed, because a rounding error that flips a ReLU or a tier would be a false alarm.

    Args:
        model: The network.
        precision: The floating-point type of the gradients.
        device: The device that trains.
        methods: The methods to compare.

    Returns:
        A check that fails if any case differs by more than its tolerance.
    """
    # The knots cover all values: on constant features a gradient can cancel, and noiseless Adam amplifies rounding.
    banks = generate_banks(np.random.default_rng(0), row_count=200, column_count=5, bank_count=6, knots=(-4, 0, 4))
    options = {"hidden": (6, 4), "rounds": 3, "local_steps": 3, "participation": 0.8, "seed": 0, "device": device}
    errors, limits = {}, {}
    for case in list_cases(model, methods):
        # Each clip norm is exceeded by some gradients or updates, and not by others.
        noise_multiplier, clip_norm = (2.0, 1.0) if case.noise_on == "gradients" else (0.5, 0.3)
        learning_rate = 0.5 if case.optimizer == "sgd" else 0.03
        settings = case.create_settings(
            noise_multiplier=noise_multiplier, clip_norm=clip_norm, learning_rate=learning_rate, **options
        )
        name = ", ".join(case.parts[1:])
        errors[name] = _measure_max_error(banks, settings, precision)
        amplifies_rounding = precision == "float32" and case.optimizer == "adam" and "gradients" not in case.parts
        limits[name] = NOISELESS_ADAM_TOLERANCE if amplifies_rounding else TOLERANCES[precision]
    worst_case = max(errors, key=lambda name: errors[name] / limits[name])
    tolerance = limits[worst_case]
    return Check(
        f"lockstep.{model}.{precision}",
        f"{MODELS[model]} in {precision}, on shared randomness",
        "pass" if errors[worst_case] <= tolerance else "fail",
        f"Over {len(errors)} cases, the largest difference from the reference relative to its limit is "
        f"{errors[worst_case]:.2g} ({worst_case}), where {tolerance:g} is allowed.",
        "The reference repeats 3 rounds of 3 steps, at 5 banks chosen from 6, on the recorded batches and noise. Every "
        "bank's model, global model, weight and noise factor is compared. The limits are 1e-9 in float64 and 1e-4 in "
        "float32, or 1e-3 in float32 where Adam's steps have no noise.",
        ("VAL-1", "DPX-A1", "DPX-A2", "DPX-16", "TRN-4", "TRN-8", "TRN-11"),
        {"largest": max(errors.values()), **errors},
    )


def _measure_max_error(banks: Mapping[str, Table], settings: TrainingSettings, precision: Precision) -> float:
    source, names = RecordingNoiseSource(settings.seed), list(banks)
    record = record_federation(banks, settings, source, precision=precision)
    batches, normals, exchanges = {}, {}, {}
    for request, exchange in record.rounds:
        key, (stream,) = (request.round, names.index(exchange.bank)), source.get_streams(exchange.labels)
        # The reference multiplies by the planned deviation, so it adds exactly the recorded noise.
        planned_std = record.outcome.plan.compute_noise_multiplier(request.noise_factor) * settings.clip_norm
        normals[key] = np.array([call.noise * call.grid_step / planned_std for call in stream.calls])
        batches[key], exchanges[key] = stream.batches, (request, exchange.response)

    history, local_models = ReferenceRun(banks, record).train_rounds(batches, normals)
    factors = np.vstack([np.ones(len(names)), history.noise_factors])
    weights = np.nan_to_num([summary.weights for summary in record.outcome.rounds])
    errors = [record.models - history.models, weights - history.weights]
    for key, (request, response) in exchanges.items():
        errors += [response - local_models[key], request.noise_factor - factors[key]]
    return max(float(np.nan_to_num(np.abs(error), nan=math.inf).max()) for error in errors)


@implements("VAL-4")
def reputation_check() -> Check:
    """Check DPxFin's weights and tiers by rank. The server calls the reference, so that cannot check them."""
    settings = TrainingSettings(method="dpxfin", model="logistic", noise_multiplier=5, rounds=2, seed=0, device="cpu")
    bank_counts, max_error, wrong_tier_count = (3, 5, 10, 40), 0.0, 0
    for count in bank_counts:
        record = record_federation(
            generate_banks(np.random.default_rng(0), row_count=30, column_count=2, bank_count=count), settings
        )
        models, summary = np.array(record.local_models[:count]), record.outcome.rounds[0]
        distances = np.array([math.dist(model, models.mean(axis=0)) for model in models])
        weights = (distances.max() - distances) / (count * distances.max() - distances.sum())
        ranks = (distances[None] > distances[:, None]).sum(axis=1)
        tiers = np.select([10 * ranks >= 7 * (count - 1), 2 * ranks >= count - 1], [0.2, 0.5], 1.0)
        wrong_tier_count += int(
            np.count_nonzero(tiers != [request.noise_factor for request, _ in record.rounds[count:]])
        )
        max_error = max(
            max_error, np.abs(summary.weights - weights).max(), np.abs(record.models[0] - weights @ models).max()
        )
    return Check(
        "server.reputation",
        "The server's weights and tiers, recomputed by rank",
        "pass" if max_error <= 1e-12 and not wrong_tier_count else "fail",
        f"{wrong_tier_count} of {sum(bank_counts)} banks are in the wrong tier. Weights and aggregates differ by "
        f"at most {max_error:.2g}.",
        "Federations of 3, 5, 10 and 40 banks. Tiers come from counting the banks that lie farther from the mean, "
        "with no percentile function.",
        ("VAL-4", "DPX-9", "DPX-10"),
        {"misplaced": wrong_tier_count, "largest": max_error},
    )

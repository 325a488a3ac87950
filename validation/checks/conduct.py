"""Checks that a bank samples as its plan states, keeps its randomness secret, and rejects requests beyond its plan."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from dpxfin.datasets.table import Table
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.settings import TrainingSettings
from dpxfin.spec import implements
from dpxfin.validation.checks.recording import RecordingNoiseSource, create_bank, draw_seed, record_federation
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.samplers import find_least_likely_count
from dpxfin.validation.checks.toy_tables import generate_banks


@implements("VAL-10")
def check_sampling(rng: np.random.Generator, *, device: str, false_alarm_rate: float) -> Check:
    """Test that a run's batches are independent Poisson samples, with exact binomial tests.

    Args:
        rng: The source of the rows and of the run's key.
        device: The device that trains.
        false_alarm_rate: An upper bound on the probability that correct code fails.

    Returns:
        A check that also fails if a row occurs twice in a batch, or a rate exceeds the accounted one.
    """
    banks, source = generate_banks(rng, row_count=1000, column_count=12), RecordingNoiseSource(draw_seed(rng))
    settings = TrainingSettings(noise_multiplier=20, model="logistic", rounds=16, seed=0, device=device)
    record = record_federation(banks, settings, source)
    rates = record.outcome.hyperparameters.sample_rates
    counts: dict[str, tuple[int, int, float]] = {}  # successes, trials and probability
    repeat_count, max_rate = 0, 0.0
    for bank, table in banks.items():
        streams = [
            stream
            for _, exchange in record.rounds
            if exchange.bank == bank
            for stream in source.get_streams(exchange.labels)
        ]
        batches = [batch for stream in streams for batch in stream.batches]
        occurrences = np.array([np.bincount(batch, minlength=len(table)) for batch in batches])
        repeat_count += int(np.count_nonzero(occurrences > 1))
        for label, class_name in enumerate(("negatives", "positives")):
            sampled, rate, group = occurrences[:, table.labels == label] > 0, rates[label], f"{class_name} of {bank}"
            max_rate = max(max_rate, float(sampled.mean()))
            counts[f"the sampled {group}"] = int(sampled.sum()), sampled.size, rate
            distribution, sizes = stats.binom(sampled.shape[1], rate), sampled.sum(axis=1)
            low, high = distribution.ppf([0.25, 0.75])
            central_count, probability = np.sum((sizes > low) & (sizes <= high)), np.ptp(distribution.cdf([low, high]))
            counts[f"the interquartile batch sizes of the {group}"] = int(central_count), len(sizes), probability
            for lag, interval in ((1, "steps"), (settings.local_steps, "rounds")):
                overlap = sampled.reshape(-1, 2, lag, sampled.shape[1]).all(axis=1)
                counts[f"the {group} shared by successive {interval}"] = int(overlap.sum()), overlap.size, rate**2
    observed, trials, probabilities = np.array(list(counts.values())).T
    distributions = stats.binom(trials.astype(int), probabilities)
    min_index, p_value = find_least_likely_count(observed, distributions)
    return Check(
        "conduct.sampling",
        "The batches are Poisson samples at no more than the accounted rate",
        "fail" if p_value < false_alarm_rate or repeat_count or max(rates) > settings.sample_rate else "pass",
        f"The accounted rate is {settings.sample_rate:g}; the highest observed was {max_rate:.3f}, and {repeat_count} "
        f"rows occurred twice in a batch. The least likely of {len(counts)} counts was "
        f"{list(counts)[min_index]}: {observed[min_index]:,.0f} against {distributions.mean()[min_index]:,.1f} "
        f"expected (corrected p = {p_value:.2g}).",
        "For each bank and class: the number of sampled rows, the spread of the batch sizes, and the overlap between "
        "steps and between rounds. Exact binomial tests, with Bonferroni's correction.",
        ("VAL-10", "TRN-7", "MEC-3"),
        {"p_value": p_value, "highest_rate": max_rate, "accounted_rate": settings.sample_rate},
        false_alarm_rate,
    )


def check_secret_key(device: str) -> Check:
    """Check that two runs on `device` without a seed or an injected noise source share no noise and no batch."""
    banks = generate_banks(np.random.default_rng(0), row_count=1000, column_count=12)
    noised = TrainingSettings(noise_multiplier=5, model="logistic", rounds=2, local_steps=1, device=device)

    def collect_responses() -> set[bytes]:
        # Two class counts can repeat by chance. Without noise, a training response depends on the batch alone.
        responses = [
            exchange.response for exchange in record_federation(banks, noised).exchanges if len(exchange.response) > 2
        ]
        responses += list(record_federation(banks, noised.model_copy(update={"noise_multiplier": 0})).local_models)
        return {response.tobytes() for response in responses}

    first, second = collect_responses(), collect_responses()
    return Check(
        "conduct.secret_key",
        "Without a seed, no two runs share their randomness",
        "fail" if first & second else "pass",
        f"Two runs with the same rows and settings share {len(first & second)} of {len(first)} responses.",
        "The other checks inject a seeded noise source. Here each bank gets its key from the operating system.",
        ("MEC-1",),
        {"shared": len(first & second)},
    )


@implements("VAL-9")
def check_request_limits(name: str, settings: TrainingSettings) -> Check:
    """Check that a bank responds at each limit of its plan, and rejects a request just beyond it.

    Args:
        name: The check's id.
        settings: The settings of the bank's plan.

    Returns:
        A deterministic check.
    """
    banks: Mapping[str, Table] = generate_banks(np.random.default_rng(0), row_count=500, column_count=4, bank_count=1)
    record, (table,) = record_federation(banks, settings), banks.values()
    plan, rate = record.outcome.plan, settings.sample_rate
    valid_request = replace(
        record.rounds[0][0], round=settings.rounds - 1, noise_factor=plan.min_noise_factor, sample_rates=(rate, rate)
    )
    invalid_changes: dict[str, dict[str, Any]] = {
        "a noise factor just below the minimum": {"noise_factor": plan.min_noise_factor * 0.999},
        "a noise factor of NaN": {"noise_factor": math.nan},
        "a round after the last": {"round": settings.rounds},
        "a negative round": {"round": -1},
    }
    if settings.model != "trees":  # whose plan assumes no amplification by sampling
        invalid_changes["too high a rate for negatives"] = {"sample_rates": (rate * 1.001, rate)}
        invalid_changes["too high a rate for positives"] = {"sample_rates": (rate, rate * 1.001)}

    def count_responses(*changes: dict[str, Any]) -> int:
        bank = create_bank(BankRows(table.values, table.labels), plan)
        try:
            return len({bank.respond(replace(valid_request, **change)).tobytes() for change in changes})
        except ValueError:  # a rejection by the bank, its mechanism or its ledger
            return 0

    faults = [f"it responded to {title}" for title, change in invalid_changes.items() if count_responses(change)]
    if count_responses({}) != 1:
        faults.append("it rejected a request at the limits of its plan")
    if count_responses({}, {"noise_factor": 5 * plan.min_noise_factor}) > 1:
        faults.append("it gave two responses for one round")
    return Check(
        name,
        f"A bank rejects every request beyond its plan: {settings.model}",
        "fail" if faults else "pass",
        f"The bank violated its plan: {'; '.join(faults)}."
        if faults
        else f"The bank responded at its limits, and rejected {', '.join(invalid_changes)} and a repeated round.",
        "Each request goes to a new bank, and differs from a valid one in a single field.",
        ("VAL-9", "TRN-9"),
        {"faults": len(faults)},
    )

"""Every path by which a bank releases something, run for the release invariant."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import get_args

import numpy as np

from dpxfin.accounting import Ledger
from dpxfin.datasets.schema import Unit
from dpxfin.datasets.table import Table
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import CalibrationRequest, CountRequest, HistogramRequest, Request, TrainRequest
from dpxfin.federation.plan import make_plan
from dpxfin.federation.responses import hash_response
from dpxfin.federation.settings import TrainingSettings
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.explanations import cohort
from dpxfin.models.trees.bins import MAX_BINS
from dpxfin.validation.checks.canaries import create_one_hot_encoding
from dpxfin.validation.checks.graph_releases import release_graph_counts, release_graph_states
from dpxfin.validation.checks.recording import (
    Exchange,
    Labels,
    RecordingNoiseSource,
    create_bank,
    draw_seed,
    record_federation,
)
from dpxfin.validation.checks.releases import Release, ReleaseRecord, check_release_invariant
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.toy_tables import generate_banks

_COHORT_FEATURE_COUNT = 8192  # enough noise values to detect a scale that is 5% too small

type ReleasePath = Callable[[np.random.Generator, RecordingNoiseSource, int], ReleaseRecord]  # and the server's seed


def list_release_paths(device: str) -> dict[str, ReleasePath]:
    """Return every path on `device`, by name: each model, unit and `noise_on`, and the releases outside training."""
    from torch import nn

    base_settings = TrainingSettings(epsilon=1.0, rounds=4, local_steps=3, hidden=(4,), device=device)
    paths: dict[str, ReleasePath] = {}
    for model, unit, noise_on in product(("logistic", "mlp"), get_args(Unit), ("gradients", "update")):
        method = "dpxfin" if model == "logistic" else base_settings.method  # dpxfin varies the noise between banks
        settings = base_settings.model_copy(
            update={"model": model, "unit": unit, "noise_on": noise_on, "method": method}
        )
        paths[f"{model}.{unit}.{noise_on}"] = partial(_run_federation, settings, None)
    for unit in get_args(Unit):
        settings = TrainingSettings(epsilon=1.0, model="trees", rounds=4, unit=unit)
        paths[f"trees.{unit}"] = partial(_run_federation, settings, None)
    return paths | {
        "module": partial(_run_federation, base_settings, partial(nn.Linear, out_features=1)),
        "histograms": _run_equal_histogram_stages,
        "cohort": _run_cohort,
        "graph.counts": release_graph_counts,
        "graph.states": release_graph_states,
    }


def check_release_path(name: str, path: ReleasePath, rng: np.random.Generator, *, false_alarm_rate: float) -> Check:
    """Run a release path on two unrelated tables, and check the release invariant.

    Args:
        name: The path's key in `list_release_paths`.
        path: The path.
        rng: The source of the rows and the keys.
        false_alarm_rate: An upper bound on the probability that correct code fails.

    Returns:
        The check "releases.`name`".
    """
    seed = draw_seed(rng)
    source = RecordingNoiseSource(seed)
    record = path(rng, source, seed)
    replayed_record = path(rng, RecordingNoiseSource(draw_seed(rng), replayed=source), seed)
    return check_release_invariant(
        f"releases.{name}", name.replace(".", ", "), record, source, replayed_record, false_alarm_rate=false_alarm_rate
    )


def _run_federation(
    settings: TrainingSettings,
    module: ModuleFactory | None,
    rng: np.random.Generator,
    source: RecordingNoiseSource,
    seed: int,
) -> ReleaseRecord:
    # Without declared knots the server runs every stage of histogram queries.
    banks = generate_banks(rng, row_count=int(rng.integers(1500, 2500)), column_count=12, bank_count=3, knots=())
    if settings.unit != "transaction":
        banks = {name: _assign_units(table, settings.unit, rng) for name, table in banks.items()}
    record = record_federation(banks, settings.model_copy(update={"seed": seed}), source, module=module)
    return _build_record(record.exchanges, record.ledgers, settings)


def _build_record(exchanges: list[Exchange], ledgers: dict[str, str], settings: TrainingSettings) -> ReleaseRecord:
    releases = {
        exchange.labels: Release(hash_response(exchange.response), _derive_sensitivity(exchange, settings))
        for exchange in exchanges
    }
    return ReleaseRecord(releases, ledgers, settings.epsilon or math.inf)


def _run_equal_histogram_stages(rng: np.random.Generator, source: RecordingNoiseSource, seed: int) -> ReleaseRecord:
    """Request histograms of one size in every stage: a shared generator repeats its noise only at equal sizes."""
    settings = TrainingSettings(epsilon=1.0, model="logistic", rounds=1)
    (table,) = generate_banks(rng, row_count=int(rng.integers(100, 200)), column_count=4, bank_count=1).values()
    plan, edges = make_plan(settings, (4, 4, 4)), dict.fromkeys(range(4), np.linspace(-2, 2, 63))
    bank = create_bank(BankRows(table.values, table.labels), plan, source)
    encoding, rates = create_one_hot_encoding(2), (settings.sample_rate, settings.sample_rate)
    requests: list[Request] = [CountRequest(), *(HistogramRequest(stage, edges) for stage in range(3))]
    requests.append(TrainRequest(0, np.zeros(3), encoding, plan.min_noise_factor, rates, 1.0, 1.0))
    requests.append(CalibrationRequest(np.zeros(3), encoding))
    exchanges = [Exchange(bank.name, request, bank.respond(request)) for request in requests]
    return _build_record(exchanges, {bank.name: bank.response_store.ledger.text()}, settings)


def _assign_units(table: Table, unit: Unit, rng: np.random.Generator) -> Table:
    hashes = rng.integers(len(table) // 2, size=len(table), dtype=np.uint64)
    return replace(table, schema=table.schema.model_copy(update={"unit": unit}), accounts=hashes).sort_by_account()


def _derive_sensitivity(exchange: Exchange, settings: TrainingSettings) -> float:
    """Derive a noise call's sensitivity from public values, without the bank's own declaration."""
    if isinstance(exchange.request, CountRequest):
        return 1.0
    if isinstance(exchange.request, HistogramRequest):
        return math.sqrt(len(exchange.request.edges))
    if isinstance(exchange.request, CalibrationRequest):
        return math.sqrt(len(exchange.response))
    if settings.model == "trees":
        return math.sqrt(len(exchange.response) / (2 * MAX_BINS))
    return settings.clip_norm * (2 if settings.noise_on == "update" else 1)


def _run_cohort(rng: np.random.Generator, source: RecordingNoiseSource, seed: int) -> ReleaseRecord:
    """Release two cohorts from one source. The sensitivity is measured by inserting one huge row."""
    releases: dict[Labels, Release] = {}
    ledgers, epsilon, clip_norm = {}, 1.0, 0.5
    for name in ("bank-1", "bank-2"):
        rows = rng.normal(0, 0.01, (int(rng.integers(10, 30)), _COHORT_FEATURE_COUNT))
        clipped_sum, neighbour_sum = (
            cohort.sum_clipped_attributions(batches, clip_norm)
            for batches in ([rows], [rows[:5], 1e9 * rows[:1], rows[5:]])
        )
        ledger = Ledger(None, name)
        release = cohort.release_importance(clipped_sum, ledger, source, epsilon=epsilon, delta=1e-8)
        distance = math.dist(clipped_sum.values, neighbour_sum.values)
        releases["bank", name, cohort.STEP_ID] = Release(hash_response(release.importance), distance)
        ledgers[name] = ledger.text()
    return ReleaseRecord(releases, ledgers, epsilon)

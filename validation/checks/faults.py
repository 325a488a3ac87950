"""Patches that plant faults in the shipped code. The checks themselves patch nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpxfin.accounting import Gaussian, LedgerState
from dpxfin.datasets.features.customer_history import CustomerColumns
from dpxfin.datasets.features.extraction import FeatureExtractor, RawFeatures
from dpxfin.datasets.readers import joining
from dpxfin.federation import round_mechanisms
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.plan import Plan
from dpxfin.federation.responses import ResponseStore
from dpxfin.mechanisms import NoiseSource, NoiseStream, keyed_generator, noise_source
from dpxfin.models.sgd import score_sums, training
from dpxfin.models.sgd.batches import Batch, TrainingRows
from dpxfin.models.sgd.model import Clipping, Execution, GradientSummer, Sums
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import SgdSettings
from dpxfin.reference import equations
from dpxfin.spec.arrays import Vector
from dpxfin.validation.checks.recording import wrap_attribute

type Patch = AbstractContextManager[object]
type Original = Callable[..., Any]
type SumCombiner = Callable[[Network, Vector, Vector, float], Vector]


def route_steps_through_host() -> Patch:
    """Run a GPU's steps from the host's loop, whose functions are the ones that the faults patch."""
    return patch.object(training, "is_device_resident", lambda *_: False)


def modify_sgd_settings(change: Callable[[SgdSettings, TrainingRows], SgdSettings]) -> Patch:
    """Train each bank with `change(settings, rows)` instead of its settings."""

    def train_locally(original: Original, model: Any, rows: Any, start: Any, settings: Any, *args: Any) -> Any:
        return original(model, rows, start, change(settings, rows), *args)

    return wrap_attribute(round_mechanisms, "train_locally", train_locally)


def assume_honest_banks(count: int) -> Patch:
    """Size each gradient share as if `count` banks added theirs, whatever the plan assumes."""
    return wrap_attribute(round_mechanisms, "compute_share_std", lambda original, std, _: original(std, count))


def step_locally_between_sums() -> Patch:
    """Let a bank take a second noised step from its own first one, and send the sum of both as one share."""

    def compute_response(original: Original, mechanism: Any, request: Any, state: Any) -> Any:
        first = original(mechanism, request, state)
        # Another noise factor starts another round of batches, so that the round's own are not used up.
        second_request = replace(request, parameters=request.parameters - first, noise_factor=1.001)
        return first + original(mechanism, second_request, state)

    return wrap_attribute(round_mechanisms.SharedDpSgd, "compute_response", compute_response)


def send_counts_unmasked() -> Patch:
    """Answer a plain count query with the bank's share."""

    def respond(original: Original, bank: Bank, request: Any) -> Any:
        return bank.compute_share(request) if request.step == "counts" else original(bank, request)

    return wrap_attribute(Bank, "respond", respond)


def divide_noise_by_batch_size() -> Patch:
    """Divide DP-SGD's noise by the expected batch size, rounded to a power of two."""

    def choose_grid(original: Original, model: Any, settings: SgdSettings, *args: Any) -> Any:
        grid = original(model, settings, *args)
        return replace(grid, log2_std=grid.log2_std - round(math.log2(settings.expected_batch_size)))

    return wrap_attribute(training, "choose_training_grid", choose_grid)


def add_noise_in_float32() -> Patch:
    """Add float32 noise of the right scale to the float32 result of one noiseless step."""
    rng = np.random.default_rng(0)

    def train_locally(original: Original, model: Any, rows: Any, start: Any, settings: Any, *args: Any) -> Any:
        exact = original(model, rows, start, replace(settings, noise_multiplier=0.0), *args).astype(np.float32)
        noise = rng.normal(0, settings.noise_multiplier * settings.clip_norm, len(exact)).astype(np.float32)
        return (exact + noise).astype(np.float64)

    return wrap_attribute(round_mechanisms, "train_locally", train_locally)


@dataclass(frozen=True)
class _MisclippingSummer:
    network: Network
    clipping: Clipping
    summers: tuple[GradientSummer, GradientSummer]  # with and without clipping
    combine: SumCombiner

    def sum_gradients(self, parameters: Vector, batch: Batch) -> Sums:
        clipped, unclipped = (summer.sum_gradients(parameters, batch).astype(np.float64) for summer in self.summers)
        max_norm = self.clipping.clip_bound * len(batch.rows)
        sums = self.combine(self.network, clipped, unclipped * self.clipping.max_scale, max_norm)
        return sums if self.clipping.grid is None else np.rint(sums).astype(np.int64)


def replace_clipping(combine: SumCombiner) -> Patch:
    """Replace each clipped sum by `combine(network, clipped sum, unclipped sum, clip norm times batch size)`."""

    def create_summer(original: Original, network: Network, clipping: Clipping, execution: Execution) -> Any:
        summers = original(network, clipping, execution), original(network, Clipping(math.inf, 1, None), execution)
        return _MisclippingSummer(network, clipping, summers, combine)

    return wrap_attribute(Network, "create_summer", create_summer)


def clip_mean(network: Network, clipped: Vector, unclipped: Vector, max_norm: float) -> Vector:
    """Clip the `unclipped` sum as a whole to `max_norm`."""
    return unclipped * min(1.0, max_norm / (float(np.linalg.norm(unclipped)) + 1e-12))


def skip_bias_clipping(network: Network, clipped: Vector, unclipped: Vector, max_norm: float) -> Vector:
    """Take the biases of `network` from the `unclipped` sum, and the weights from the `clipped` one."""
    is_bias = np.concatenate([np.arange(rows * columns) >= (rows - 1) * columns for rows, columns in network.shapes])
    return np.where(is_bias, unclipped, clipped)


def clip_account_rows_separately() -> Patch:
    """Clip each row of an account as a unit of its own."""

    def create_summer(original: Original, network: Network, clipping: Clipping, execution: Execution) -> Any:
        return original(network, replace(clipping, rows_per_unit=1), execution)

    return wrap_attribute(Network, "create_summer", create_summer)


def make_sums_depend_on_position() -> Patch:
    """Triple the gradient of the last unit, but only when it is the first of its batch."""

    def sample_batches(original: Original, rows: TrainingRows, *args: Any) -> Iterator[Batch]:
        for batch in original(rows, *args):
            is_last_unit_first = len(batch.rows) and batch.rows[0] == len(rows.labels) - 1
            yield replace(batch, rows=np.append(batch.rows, batch.rows[[0, 0]])) if is_last_unit_first else batch

    return wrap_attribute(TrainingRows, "sample_batches", sample_batches)


def transform_grid_noise(transform: Callable[[Any, int], Any]) -> Patch:
    """Replace DP-SGD's noise by `transform(noise, its standard deviation)`."""

    def add_grid_noise(original: Original, stream: NoiseStream, sums: Any, grid: Any) -> Any:
        return sums + np.rint(transform(original(stream, np.zeros_like(sums), grid), 2**grid.log2_std)).astype(np.int64)

    return wrap_attribute(NoiseStream, "add_grid_noise", add_grid_noise)


def scale_noise(mechanism_name: str, factor: float) -> Patch:
    """Multiply the noise of the mechanism `mechanism_name` by `factor`, and leave its declared scale as it is."""
    return wrap_attribute(
        noise_source,
        mechanism_name,
        lambda original, values, *, noise_std, rng: original(values, noise_std=factor * noise_std, rng=rng),
    )


def reuse_generator(step_prefix: str) -> Patch:
    """Give a bank the same generator for all steps whose id starts with `step_prefix`, under their own labels."""

    def open_stream(original: Original, source: NoiseSource, *labels: str) -> Any:
        if not labels[-1].startswith(step_prefix):
            return original(source, *labels)
        return source.create_stream(labels, keyed_generator(source._key, *labels[:-1]))

    return wrap_attribute(NoiseSource, "open_stream", open_stream)


def add_row_count_to_responses() -> Patch:
    """Add a tiny multiple of the exact row count to each response, after its noise."""

    def count_rows(bank: Bank) -> int:
        return sum(len(chunk.labels) for chunk in bank._state.rows.read_chunks())

    return wrap_attribute(
        Bank,
        "_compute_response",
        lambda original, bank, request: original(bank, request) + 1e-12 * count_rows(bank),
    )


def skip_round_charges() -> Patch:
    """Release the responses of rounds without a ledger entry."""

    def release(original: Original, response_store: ResponseStore, step: str, event: Any, response: Vector) -> Any:
        return response if step.startswith("round") else original(response_store, step, event, response)

    return wrap_attribute(ResponseStore, "release_response", release)


def fit_scaler() -> Patch:
    """Standardize the raw features by the private rows' mean and standard deviation."""

    def extract_features(original: Original, *args: Any) -> Any:
        features = original(*args)
        values = features.values.astype(np.float64)
        return replace(features, values=((values - values.mean(0)) / (values.std(0) + 1e-9)).astype(np.float32))

    return wrap_attribute(FeatureExtractor, "extract_features", extract_features)


def read_other_accounts() -> Patch:
    """Replace a history feature by the number of payments that the counterparty received from anyone."""

    def compute_features(original: Original, payments: Any) -> Any:
        features = original(payments)
        if payments.counterparties is not None:
            features[:, 0] = np.bincount(payments.counterparties)[payments.counterparties]
        return features

    return wrap_attribute(joining, "compute_history_features", compute_features)


def read_other_customers() -> Patch:
    """Replace a history feature by the number of rows that all customers have on the row's account id."""

    def compute_features(original: Original, columns: CustomerColumns, features: Any, out: Any) -> None:
        original(columns, features, out)
        if columns.accounts is not None:
            out[:, 0] = np.bincount(columns.accounts)[columns.accounts[: len(out)]]

    return wrap_attribute(joining, "compute_customer_history", compute_features)


def split_customers(select_codes: Callable[[RawFeatures], Any]) -> Patch:
    """Make a separate unit of a customer's rows for each value of `select_codes(features)`."""

    def extract_with_parties(original: Original, *args: Any) -> Any:
        features = original(*args)
        suffixes = pa.array(select_codes(features)).cast(features.units.type)
        separator = pa.scalar("/", features.units.type)
        return replace(features, units=pc.binary_join_element_wise(features.units, suffixes, separator))

    return wrap_attribute(FeatureExtractor, "extract_with_parties", extract_with_parties)


def skip_leaf_sum_clipping() -> Patch:
    """Bound the leaf sums of each row, although the unit has several rows."""
    return patch.object(BankRows, "unit_indices", None)


def skip_calibration_cap() -> Patch:
    """Cap each row's terms of the calibration query, although the unit has several rows."""
    return wrap_attribute(
        score_sums, "sum_capped_units", lambda original, steps, labels, _, cap: original(steps, labels, None, cap)
    )


def raise_sample_rate() -> Patch:
    """Sample at 1.1 times the requested rate."""

    def sample_batches(original: Original, stream: NoiseStream, strata: Sequence[Any], step_count: int) -> Any:
        return original(stream, [(units, min(1.0, 1.1 * rate)) for units, rate in strata], step_count)

    return wrap_attribute(NoiseStream, "sample_batches", sample_batches)


def sample_fixed_size_batches() -> Patch:
    """Sample batches of a fixed size, without replacement."""
    rng = np.random.default_rng(0)

    def sample_batches(stream: NoiseStream, strata: Sequence[Any], step_count: int) -> Iterator[Any]:
        for _ in range(step_count):
            yield np.concatenate([rng.choice(units, round(len(units) * rate), replace=False) for units, rate in strata])

    return patch.object(NoiseStream, "sample_batches", sample_batches)


@contextmanager
def reset_accountant() -> Iterator[None]:
    """Calibrate the noise to one round, and let the ledger ignore earlier rounds."""

    def list_events(original: Original, plan: Plan) -> Any:
        return original(replace(plan, settings=plan.settings.model_copy(update={"rounds": 1})))

    with wrap_attribute(Plan, "list_events", list_events), patch.object(LedgerState, "allows", lambda *_: True):
        yield


def halve_update_sensitivity() -> Patch:
    """Charge an update as if its sensitivity were the clip norm."""
    return patch.object(
        round_mechanisms.UpdatePerturbation,
        "_create_event",
        lambda mechanism: Gaussian(noise_multiplier=mechanism.min_noise_multiplier),
    )


def replace_tiers(factors: tuple[float, float, float], percentiles: tuple[int, int]) -> Patch:
    """Assign the noise `factors` by the weights' `percentiles`, from the lowest weight up."""

    def assign_factors(weights: Vector) -> Vector:
        return np.take(factors, np.percentile(weights, percentiles).searchsorted(weights, side="right"))

    return patch.object(equations, "assign_noise_factors", assign_factors)

"""The mechanisms of a round. Each owns the round's privacy event, its request validation and its computation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from dpxfin import mechanisms
from dpxfin.accounting import Event, Gaussian, PoissonGaussian
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.federation.bank_rows import BankRows, ClassRates, PrivateRows, choose_keep_rates, subsample_rows
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.settings import MAX_TREES, TrainingSettings
from dpxfin.mechanisms import NoiseGrid, NoiseSource, NoiseStream
from dpxfin.mechanisms.releases import require_resolvable_sensitivity
from dpxfin.mechanisms.shared_noise import add_grid_noise_share, add_noise_share, compute_share_std
from dpxfin.models.sgd.account_batches import ROWS_PER_ACCOUNT
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.model import Clipping, Execution, Model, Precision
from dpxfin.models.sgd.training import SgdSettings, choose_training_grid, train_locally
from dpxfin.models.trees.bins import compute_bin_codes
from dpxfin.models.trees.sums import BoostedRows, compute_response_size, validate_forest_request
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

MAX_NOISE_FACTOR = 1e6
MAX_LEARNING_RATE = 1e6
MIN_EXPECTED_BATCH_SIZE, MAX_EXPECTED_BATCH_SIZE = 1e-6, 1e12

type ModelFactory = Callable[[int], Model]  # from the number of features
type ShareFunction = Callable[[Vector], Vector]  # from the parameters, on a fresh batch in each call


@dataclass
class BankState:
    """What a bank gives its mechanism in every round of one run.

    Attributes:
        name: The bank's name.
        rows: Its private rows.
        noise_source: Its secret randomness.
        model_factory: Builds the model that DP-SGD trains.
        execution: Where and how gradients are computed.
    """

    name: str
    rows: PrivateRows
    noise_source: NoiseSource
    model_factory: ModelFactory
    execution: Execution
    _boosted: tuple[object, BoostedRows] | None = field(default=None, init=False, repr=False)
    _kept: tuple[ClassRates, BankRows] | None = field(default=None, init=False, repr=False)
    _round: tuple[object, ShareFunction] | None = field(default=None, init=False, repr=False)

    def open_stream(self, step: str) -> NoiseStream:
        """Open a fresh stream of secret randomness for the step with this id."""
        return self.noise_source.open_stream("bank", self.name, step)

    def continue_round(self, key: object, start_round: Callable[[], ShareFunction]) -> ShareFunction:
        """Return the previous call's function if that call had the same `key`, and otherwise `start_round()`."""
        if self._round is None or self._round[0] != key:
            self._round = key, start_round()
        return self._round[1]

    @implements("TRE-7")
    def subsample_rows(self, encoding: Encoding, sample_rates: tuple[float, float]) -> BoostedRows:
        """Return a binned Poisson subsample at `sample_rates`. The accountant assumes no amplification from it."""
        key = sample_rates, encoding.sources.tobytes(), encoding.shapes.tobytes()
        if self._boosted is None or self._boosted[0] != key:
            rows = self._keep_rows(sample_rates)
            self._boosted = key, BoostedRows(compute_bin_codes(rows.values, encoding), rows.labels, rows.unit_indices)
        return self._boosted[1]

    @implements("SCL-2")
    def select_training_rows(self, request: TrainRequest, max_sample_rate: float) -> tuple[TrainingRows, ClassRates]:
        """Return the rows that DP-SGD samples for `request`, and their rates, which are at most `max_sample_rate`."""
        keep_rates, step_rates = choose_keep_rates(
            request.sample_rates, request.expected_batch_size, max_sample_rate, self.rows.input_count
        )
        return self._keep_rows(keep_rates).encode_rows(request.encoding), step_rates

    def _keep_rows(self, keep_rates: ClassRates) -> BankRows:
        if self._kept is None or self._kept[0] != keep_rates:
            self._kept = None  # frees the previous subsample first
            self._kept = keep_rates, subsample_rows(self.rows, keep_rates, self._subsample_stream)
        return self._kept[1]

    @cached_property
    def _subsample_stream(self) -> NoiseStream:
        return self.open_stream("subsample")


@dataclass(frozen=True)
class RoundMechanism(ABC):
    """What a bank does in one round, and what that costs.

    Attributes:
        settings: The run's public settings.
        min_noise_multiplier: The least noise that the bank adds, or 0 for a run without noise.
        min_noise_factor: The noise factor that gives `min_noise_multiplier`.
        is_warm_start: Whether the run continues an earlier model.
    """

    settings: TrainingSettings
    min_noise_multiplier: float
    min_noise_factor: float
    is_warm_start: bool = False

    @property
    @implements("TRN-9")
    def event(self) -> Event | None:
        """The charge for a round: the minimum noise and the planned rate, whatever the request says."""
        return self._create_event() if self.min_noise_multiplier else None

    @property
    def sum_count(self) -> int:
        """The number of responses that one charge of `event` covers."""
        return 1

    def compute_noise_multiplier(self, noise_factor: float) -> float:
        """Return the paper's λσ for the noise factor λ."""
        return self.min_noise_multiplier * (noise_factor / self.min_noise_factor)

    @implements("TRN-9")
    def validate_request(self, request: TrainRequest, state: BankState) -> None:
        """Check a request against the plan, without reading a row.

        Raises:
            ValueError: If `event` would not cover the request, or the computation could fail on it.
        """
        _require_range("round", request.round, 0, self.settings.rounds - 1)
        _require_range("local_step", request.local_step, 0, self.sum_count - 1)
        _require_range("noise_factor", request.noise_factor, self.min_noise_factor, MAX_NOISE_FACTOR)
        _require_range("each encoding source", int(request.encoding.sources.max()), 0, state.rows.input_count - 1)
        self._validate_model(request, state)

    @abstractmethod
    def compute_response(self, request: TrainRequest, state: BankState) -> Vector:
        """Compute the noised response to a request that has passed `validate_request`."""

    @abstractmethod
    def _create_event(self) -> Event: ...

    @abstractmethod
    def _validate_model(self, request: TrainRequest, state: BankState) -> None: ...


@implements("TRN-4")
class DpSgd(RoundMechanism):
    """Local steps, each with clipped gradients and noise. The method `fedavg` neither clips nor adds noise."""

    def compute_response(self, request: TrainRequest, state: BankState) -> Vector:
        """Return the parameters after the local steps."""
        stream = state.open_stream(request.step)
        return _train_model(request, state, self._choose_sgd_settings(request), stream, self.settings.sample_rate)

    def _create_event(self) -> Event:
        settings = self.settings
        return PoissonGaussian(
            sample_rate=settings.sample_rate, noise_multiplier=self.min_noise_multiplier, count=settings.local_steps
        )

    def _validate_model(self, request: TrainRequest, state: BankState) -> None:
        model = _validate_sgd_request(request, state, self.settings)
        choose_training_grid(model, self._choose_sgd_settings(request), state.execution.precision, self._rows_per_unit)

    @property
    def _rows_per_unit(self) -> int:
        return 1 if self.settings.unit == "transaction" else ROWS_PER_ACCOUNT

    def _choose_sgd_settings(self, request: TrainRequest) -> SgdSettings:
        return replace(
            _create_plain_settings(request, self.settings),
            clip_norm=math.inf if self.settings.method == "fedavg" else self.settings.clip_norm,
            noise_multiplier=self.compute_noise_multiplier(request.noise_factor),
        )


@implements("DDP-7")
class SharedDpSgd(DpSgd):
    """DP-SGD with shared noise. A response is one clipped gradient sum, since local steps could cancel a share."""

    @property
    def sum_count(self) -> int:
        """The number of gradient steps in a round."""
        return self.settings.local_steps

    def choose_step(self, request: TrainRequest, model: Model, precision: Precision) -> tuple[SgdSettings, NoiseGrid]:
        """Return the settings and the grid of one step, on which the banks and the server must agree."""
        settings = self._choose_sgd_settings(request)
        grid = choose_training_grid(model, settings, precision, self._rows_per_unit)
        return settings, cast(NoiseGrid, grid)  # a run with shared noise always has noise

    def compute_response(self, request: TrainRequest, state: BankState) -> Vector:
        """Return one batch's gradient sum plus the bank's share of the noise, in fixed point."""
        encoding = request.encoding.sources.tobytes(), request.encoding.shapes.tobytes()
        key = request.round, request.noise_factor, request.sample_rates, request.expected_batch_size, encoding
        return state.continue_round(key, partial(self._start_round, request, state))(request.parameters)

    def _start_round(self, request: TrainRequest, state: BankState) -> ShareFunction:
        """Prepare what the steps of a round have in common. The bank serves at most `sum_count` of them."""
        model, stream = state.model_factory(request.encoding.width), state.open_stream(request.step)
        settings, grid = self.choose_step(request, model, state.execution.precision)
        summer = model.create_summer(Clipping(settings.clip_norm, self._rows_per_unit, grid), state.execution)
        rows, sample_rates = state.select_training_rows(request, self.settings.sample_rate)
        batches = rows.sample_batches(sample_rates, self.sum_count, stream)

        def compute_share(parameters: Vector) -> Vector:
            with np.errstate(over="ignore", invalid="ignore"):
                sums = summer.sum_gradients(np.array(parameters), next(batches))
            return add_grid_noise_share(stream, sums.astype(np.int64, copy=False), grid)

        return compute_share

    def _choose_sgd_settings(self, request: TrainRequest) -> SgdSettings:
        settings = super()._choose_sgd_settings(request)
        share_multiplier = compute_share_std(settings.noise_multiplier, self.settings.min_honest_banks)
        return replace(settings, step_count=1, noise_multiplier=share_multiplier)


@implements("TRN-11")
class UpdatePerturbation(RoundMechanism):
    """Plain local steps, whose update is then clipped and noised. One unit can move it by twice the clip norm."""

    def compute_response(self, request: TrainRequest, state: BankState) -> Vector:
        """Return the requested parameters plus the noised update."""
        stream, clip_norm = state.open_stream(request.step), self.settings.clip_norm
        sgd_settings = _create_plain_settings(request, self.settings)
        trained = _train_model(request, state, sgd_settings, stream, self.settings.sample_rate)
        with np.errstate(over="ignore"):
            update = mechanisms.clip_l2(trained - request.parameters, clip_norm=clip_norm)
        if noise_std := self.compute_noise_multiplier(request.noise_factor) * clip_norm:
            update = stream.add_gaussian_noise(update, noise_std=noise_std, sensitivity=2 * clip_norm)
        return request.parameters + update

    def _create_event(self) -> Event:
        return Gaussian(noise_multiplier=self.min_noise_multiplier / 2, count=1)

    def _validate_model(self, request: TrainRequest, state: BankState) -> None:
        model = _validate_sgd_request(request, state, self.settings)
        noise_multiplier = self.compute_noise_multiplier(request.noise_factor)
        require_resolvable_sensitivity(sensitivity=2, noise_std=noise_multiplier, value_count=model.size)


@implements("TRE-4")
class LeafSumPerturbation(RoundMechanism):
    """Noised leaf sums of the trees that end the requested forest. A unit moves the sums of each by at most 1."""

    def compute_response(self, request: TrainRequest, state: BankState) -> Vector:
        """Return the noised sums of gradients and Hessians, tree after tree."""
        tree_count = self.settings.trees_per_round
        sums = state.subsample_rows(request.encoding, request.sample_rates).compute_leaf_sums(
            request.parameters, tree_count
        )
        if noise_std := self.compute_noise_multiplier(request.noise_factor):
            return add_planned_noise(
                state.open_stream(request.step),
                sums.ravel(),
                self.settings,
                noise_std=noise_std,
                sensitivity=math.sqrt(tree_count),
            )
        return sums.ravel()

    def _create_event(self) -> Event:
        return Gaussian(noise_multiplier=self.min_noise_multiplier, count=self.settings.trees_per_round)

    def _validate_model(self, request: TrainRequest, state: BankState) -> None:
        tree_count = self.settings.trees_per_round
        for sample_rate in request.sample_rates:
            _require_range("each sample rate", sample_rate, 0, 1)
        validate_forest_request(
            request.parameters,
            request.encoding,
            input_count=state.rows.input_count,
            new_tree_count=tree_count,
            max_tree_count=1 + (MAX_TREES if self.is_warm_start else self.settings.rounds * tree_count),
        )
        require_resolvable_sensitivity(
            sensitivity=math.sqrt(tree_count),
            noise_std=self.compute_noise_multiplier(request.noise_factor),
            value_count=compute_response_size(tree_count),
        )


def select_mechanism_type(settings: TrainingSettings) -> type[RoundMechanism]:
    """Return the mechanism that `settings` call for."""
    if settings.model == "trees":
        return LeafSumPerturbation
    if settings.shares_noise:
        return SharedDpSgd
    return UpdatePerturbation if settings.noise_on == "update" and settings.method != "fedavg" else DpSgd


def add_planned_noise(
    stream: NoiseStream, values: Vector, settings: TrainingSettings, *, noise_std: float, sensitivity: float
) -> Vector:
    """Add Gaussian noise of `noise_std` to exact `values`, or the bank's share of it if `settings` share the noise."""
    if settings.shares_noise:
        return add_noise_share(
            stream, values, noise_std=noise_std, sensitivity=sensitivity, min_honest_banks=settings.min_honest_banks
        )
    return stream.add_gaussian_noise(values, noise_std=noise_std, sensitivity=sensitivity)


def validate_parameters(parameters: Vector, model: Model) -> None:
    """Raise `ValueError` unless `parameters` are finite and have the size of `model`."""
    if parameters.shape != (model.size,) or not np.isfinite(parameters).all():
        raise ValueError(f"parameters must be {model.size} finite numbers, got shape {parameters.shape}")


def _require_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be in [{minimum:g}, {maximum:g}], got {value:g}")


def _validate_sgd_request(request: TrainRequest, state: BankState, settings: TrainingSettings) -> Model:
    for sample_rate in request.sample_rates:
        _require_range("each sample rate", sample_rate, 0, settings.sample_rate)
    _require_range("expected_batch_size", request.expected_batch_size, MIN_EXPECTED_BATCH_SIZE, MAX_EXPECTED_BATCH_SIZE)
    _require_range("learning_rate", request.learning_rate, 0, MAX_LEARNING_RATE)
    model = state.model_factory(request.encoding.width)
    validate_parameters(request.parameters, model)
    return model


def _create_plain_settings(request: TrainRequest, settings: TrainingSettings) -> SgdSettings:
    return SgdSettings(
        settings.local_steps,
        request.sample_rates,
        request.expected_batch_size,
        request.learning_rate,
        optimizer=settings.optimizer,
    )


def _train_model(
    request: TrainRequest, state: BankState, sgd_settings: SgdSettings, stream: NoiseStream, max_sample_rate: float
) -> Vector:
    rows, sample_rates = state.select_training_rows(request, max_sample_rate)
    model, sgd_settings = state.model_factory(request.encoding.width), replace(sgd_settings, sample_rates=sample_rates)
    return train_locally(model, rows, request.parameters, sgd_settings, stream, state.execution)

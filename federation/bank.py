"""A bank: it holds the rows, trusts nobody, and responds only within its own plan."""

import math
from functools import partial

import numpy as np

from dpxfin.accounting import Event
from dpxfin.federation.bank_rows import PrivateRows
from dpxfin.federation.messages import (
    CalibrationRequest,
    CountRequest,
    HistogramRequest,
    Request,
    RequestRejectedError,
    SizeRequest,
    TrainRequest,
    get_local_step,
)
from dpxfin.federation.plan import CALIBRATION_SENSITIVITY, Plan
from dpxfin.federation.responses import ResponseLostError, ResponseStore
from dpxfin.federation.round_mechanisms import BankState, ModelFactory, add_planned_noise, validate_parameters
from dpxfin.mechanisms import NoiseSource, new_key
from dpxfin.models.sgd.devices import count_threads, select_training_device
from dpxfin.models.sgd.model import Execution
from dpxfin.models.sgd.network import Network
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

MAX_EDGE_COUNT = 4096
MASKED_DIGEST = "masked"  # the ledger is public, so it must not hold a hash of a share


class Bank:
    """One bank in one run. Creating it reserves the plan's worst case in the ledger.

    Args:
        rows: The bank's private rows.
        plan: The events that the bank allows.
        response_store: The store through which every response leaves.
        noise_source: The bank's secret randomness. The default has a fresh key, or the key of the plan's seed.
        model_factory: Builds the model from the number of features. The default builds the plan's network.
        execution: Where and how gradients are computed. The default is the plan's device, with all threads.

    Raises:
        ValueError: If the rows were not read for the plan's unit, or the ledger rejects the reservation.
    """

    def __init__(
        self,
        rows: PrivateRows,
        plan: Plan,
        response_store: ResponseStore,
        *,
        noise_source: NoiseSource | None = None,
        model_factory: ModelFactory | None = None,
        execution: Execution | None = None,
    ) -> None:
        settings = plan.settings
        if (settings.unit != "transaction") != rows.has_accounts:
            raise ValueError(f"the plan protects one {settings.unit}, but the table was not read for that unit")
        self.name, self.plan, self.response_store = response_store.ledger.bank, plan, response_store
        self._state = BankState(
            self.name,
            rows,
            noise_source or NoiseSource(new_key(settings.seed)),
            model_factory or partial(Network, hidden=settings.layers),
            execution or Execution(select_training_device(settings.device), thread_count=count_threads()),
        )
        self._last_share: tuple[str, int] | None = None  # its step id and local step
        response_store.ledger.reserve(plan.create_reservation(response_store.run))

    def validate_request(self, request: Request) -> None:
        """Check a request against the plan, without reading a row.

        Raises:
            RequestRejectedError: If the request is outside the plan.
        """
        try:
            if isinstance(request, TrainRequest):
                self.plan.mechanism.validate_request(request, self._state)
            elif isinstance(request, HistogramRequest):
                self._validate_histogram_request(request)
            elif isinstance(request, CalibrationRequest):
                self._validate_calibration_request(request)
        except ValueError as error:
            raise RequestRejectedError(f"bank {self.name!r} rejects {request.step}: {error}") from None

    @implements("TRN-10")
    def respond(self, request: Request) -> Vector:
        """Compute a response, charge it, and only then return it. A repeated step gets its stored response.

        Raises:
            RequestRejectedError: If the request is outside the plan. Nothing is charged.
            ResponseLostError: If the step is charged already, and its response is no longer stored.
        """
        if self.plan.settings.shares_noise != isinstance(request, SizeRequest):
            raise RequestRejectedError(
                f"bank {self.name!r} rejects {request.step}: with min_honest_banks = "
                f"{self.plan.settings.min_honest_banks}, its response may leave only within a sum"
            )
        self.validate_request(request)
        if (stored_response := self.response_store.load_response(request.step)) is not None:
            return stored_response
        return self.response_store.release_response(
            request.step, self.get_event(request), self._compute_response(request)
        )

    def require_unused_share(self, request: Request) -> None:
        """Raise `ResponseLostError` if the bank may have computed its share for `request` before."""
        store, last_share = self.response_store, self._last_share
        continues_step = (
            last_share is not None and last_share[0] == request.step and last_share[1] < get_local_step(request)
        )
        if not continues_step and store.ledger.get_charged_digest(store.run, request.step) is not None:
            raise ResponseLostError(f"bank {self.name!r} has used its share of {request.step}")

    @implements("DDP-7")
    def compute_share(self, request: Request) -> Vector:
        """Compute a response that the caller will reveal only within one sum. It is charged, and never stored.

        One charge covers a round's gradient steps, which must be requested in order. A restart forfeits the rest.

        Raises:
            RequestRejectedError: If the request is outside the plan. Nothing is charged.
            ResponseLostError: If the bank may have computed this share before.
        """
        self.validate_request(request)
        self.require_unused_share(request)
        share, store = self._compute_response(request), self.response_store
        if store.ledger.get_charged_digest(store.run, request.step) is None:
            store.ledger.charge(store.run, request.step, self.get_event(request), MASKED_DIGEST)
        self._last_share = request.step, get_local_step(request)
        return share

    def get_event(self, request: Request) -> Event | None:
        """Return what a valid request is charged, or None in a run without noise."""
        if isinstance(request, TrainRequest):
            return self.plan.mechanism.event
        if isinstance(request, CalibrationRequest):
            return self.plan.create_calibration_event()
        if isinstance(request, SizeRequest):
            return self.plan.create_size_event()
        return (
            self.plan.create_count_event()
            if isinstance(request, CountRequest)
            else self.plan.create_histogram_event(request.stage)
        )

    @implements("TRN-2")
    def _compute_response(self, request: Request) -> Vector:
        plan, state = self.plan, self._state
        if isinstance(request, TrainRequest):
            return plan.mechanism.compute_response(request, state)
        if isinstance(request, CalibrationRequest):
            return self._compute_calibration_sums(request)
        if isinstance(request, CountRequest):
            counts, noise_std, histogram_count = state.rows.count_classes(), plan.count_noise, 1
        else:
            counts = state.rows.compute_histograms(request.edges)
            noise_std, histogram_count = plan.histogram_noise, len(request.edges)
        if self.get_event(request) is None:
            return counts.astype(np.float64)
        stream = state.open_stream(request.step)
        if isinstance(request, SizeRequest):
            noise_std = plan.size_noise
        elif plan.settings.shares_noise:
            sensitivity = math.sqrt(histogram_count)
            return add_planned_noise(
                stream, counts.astype(np.float64), plan.settings, noise_std=noise_std, sensitivity=sensitivity
            )
        return stream.add_count_noise(counts, noise_std=noise_std, histogram_count=histogram_count).astype(np.float64)

    @implements("TRN-16")
    def _compute_calibration_sums(self, request: CalibrationRequest) -> Vector:
        from dpxfin.models.sgd.score_sums import compute_score_steps, sum_capped_units  # imports Numba

        plan, sums = self.plan, np.zeros(request.size)
        network = Network(request.encoding.width, plan.settings.layers)
        for rows in self._state.rows.read_chunks():  # every sum is exact, so the chunks change no bit
            score_steps = compute_score_steps(network, request.parameters, request.encoding, rows.values)
            unit_starts = None if rows.accounts is None else rows.accounts.starts
            sums += sum_capped_units(score_steps, rows.labels, unit_starts, plan.max_positive_count)
        if self.get_event(request) is None:
            return sums
        return add_planned_noise(
            self._state.open_stream(request.step),
            sums,
            plan.settings,
            noise_std=plan.calibration_noise_std,
            sensitivity=CALIBRATION_SENSITIVITY,
        )

    def _validate_calibration_request(self, request: CalibrationRequest) -> None:
        if not self.plan.has_calibration:
            raise ValueError("the plan has no calibration query")
        if (source := request.encoding.sources.max()) >= (feature_count := self._state.rows.input_count):
            raise ValueError(f"each encoding source must be in [0, {feature_count - 1}], got {source}")
        validate_parameters(request.parameters, Network(request.encoding.width, self.plan.settings.layers))

    def _validate_histogram_request(self, request: HistogramRequest) -> None:
        planned_counts, feature_count = self.plan.histogram_counts, self._state.rows.input_count
        if not (0 <= request.stage < len(planned_counts) and len(request.edges) == planned_counts[request.stage]):
            raise ValueError(f"the plan has {planned_counts} histograms by stage, got {len(request.edges)}")
        for index, edges in request.edges.items():
            if not 0 <= index < feature_count:
                raise ValueError(f"a histogram's feature index must be in [0, {feature_count - 1}], got {index}")
            if edges.ndim != 1 or len(edges) > MAX_EDGE_COUNT:
                raise ValueError(f"edges must be a vector of at most {MAX_EDGE_COUNT} numbers, got shape {edges.shape}")

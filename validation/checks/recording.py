"""Observation of banks through their two injection points: the `NoiseSource` and the transport."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpxfin.accounting import Ledger
from dpxfin.datasets.table import Table
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import Request, StatisticsRequest, TrainRequest, Transport
from dpxfin.federation.plan import Plan
from dpxfin.federation.responses import ResponseStore
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import FederationResult, train_federation
from dpxfin.mechanisms import NoiseGrid, NoiseSource, NoiseStream, new_key
from dpxfin.mechanisms.noise_source import Label, Stratum
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.sgd.model import Precision
from dpxfin.spec.arrays import Indices, Matrix, Vector

RUN_ID = "validation"

type Labels = tuple[Label, ...]
type RequestRewriter = Callable[[TrainRequest], TrainRequest]


@dataclass(frozen=True)
class NoiseCall:
    """One call that added noise.

    Attributes:
        kind: What was noised.
        inputs: The exact values.
        outputs: The noised values.
        noise_std: The declared standard deviation, in the units of `inputs`.
        sensitivity: The declared sensitivity, in the units of `inputs`. It is in L1 for Laplace values, else in L2.
        grid_step: The value of one unit of `inputs` in gradient units. It is 1 except for gradient sums.
    """

    kind: Literal["counts", "gradient sums", "real values", "Laplace values", "shares"]
    inputs: NDArray[Any]
    outputs: NDArray[Any]
    noise_std: float
    sensitivity: float
    grid_step: float = 1.0

    @property
    def noise(self) -> Vector:
        """The noise that was really added, flattened."""
        return np.asarray(self.outputs - self.inputs, dtype=np.float64).ravel()

    @property
    def standardized_noise(self) -> Vector:
        """The noise, transformed to be standard normal if it has its declared distribution."""
        scaled = self.noise / self.noise_std
        if self.kind != "Laplace values":
            return scaled
        return np.asarray(-np.sign(scaled) * special.ndtri_exp(-math.sqrt(2) * np.abs(scaled) - math.log(2)))


class RecordingStream(NoiseStream):
    """A stream that records its batches and noise calls.

    Args:
        labels: The name of the stream.
        rng: Its generator.
        replayed_calls: Calls of an earlier run, whose outputs are returned instead of the new ones.

    Attributes:
        fingerprint: The generator's first bytes, which are equal only for streams with the same randomness.
        batches: The unit indices of each batch.
        max_sample_rate: The highest rate at which a batch was requested.
        calls: The noise calls, in order.
    """

    def __init__(self, labels: Labels, rng: np.random.Generator, replayed_calls: Sequence[NoiseCall] = ()) -> None:
        self.fingerprint = rng.bytes(16)
        super().__init__(labels, rng)
        self.batches: list[Indices] = []
        self.max_sample_rate = 0.0
        self.calls: list[NoiseCall] = []
        self._replayed_calls = iter(replayed_calls)

    def sample_batches(self, strata: Sequence[Stratum], step_count: int) -> Iterator[Indices]:
        """Sample and record `step_count` batches from `strata`."""
        self.max_sample_rate = max([self.max_sample_rate, *(rate for _, rate in strata)])
        for batch in super().sample_batches(strata, step_count):
            self.batches.append(batch.copy())
            yield batch

    def add_grid_noise(self, sums: NDArray[np.int64], grid: NoiseGrid) -> NDArray[np.int64]:
        """Add noise to `sums` on `grid`, and record the call."""
        inputs, outputs = sums.copy(), super().add_grid_noise(sums, grid)
        return self.record_call(
            NoiseCall("gradient sums", inputs, outputs, 2.0**grid.log2_std, grid.sensitivity, grid.step)
        )

    def add_discrete_noise(self, sums: NDArray[np.int64], *, scale: int, sensitivity: float) -> NDArray[np.int64]:
        """Add a share of noise of `scale` to `sums`, and record the call with its `sensitivity`."""
        inputs, outputs = sums.copy(), super().add_discrete_noise(sums, scale=scale, sensitivity=sensitivity)
        return self.record_call(NoiseCall("shares", inputs, outputs, scale, sensitivity))

    def add_count_noise(
        self, counts: NDArray[np.int64], *, noise_std: float, histogram_count: int
    ) -> NDArray[np.int64]:
        """Add noise of scale `noise_std` to the `histogram_count` histograms in `counts`, and record the call."""
        inputs = counts.copy()
        outputs = super().add_count_noise(counts, noise_std=noise_std, histogram_count=histogram_count)
        return self.record_call(NoiseCall("counts", inputs, outputs, noise_std, math.sqrt(histogram_count)))

    def add_gaussian_noise(self, values: Vector, *, noise_std: float, sensitivity: float) -> Vector:
        """Add noise of scale `noise_std` to `values`, and record the call with its `sensitivity`."""
        inputs = values.copy()
        outputs = super().add_gaussian_noise(values, noise_std=noise_std, sensitivity=sensitivity)
        return self.record_call(NoiseCall("real values", inputs, outputs, noise_std, sensitivity))

    def add_laplace_noise(self, values: Vector, *, epsilon: float, sensitivity: float) -> Vector:
        """Add noise of scale `sensitivity` / `epsilon` to `values`, and record the call."""
        inputs, outputs = values.copy(), super().add_laplace_noise(values, epsilon=epsilon, sensitivity=sensitivity)
        noise_std = math.sqrt(2) * sensitivity / epsilon
        return self.record_call(NoiseCall("Laplace values", inputs, outputs, noise_std, sensitivity))

    def record_call(self, call: NoiseCall) -> NDArray[Any]:
        """Record `call`, and return the outputs with which the caller continues."""
        self.calls.append(call)
        replayed = next(self._replayed_calls, call)
        return (replayed if replayed.outputs.shape == call.outputs.shape else call).outputs.copy()


class RecordingNoiseSource(NoiseSource):
    """A source that keeps every stream. Banks respond in parallel, so `streams` has no fixed order.

    Args:
        seed: The seed of the key, or None for a fresh key.
        replayed: An earlier run's source, whose noised outputs are returned instead of the new ones.
    """

    def __init__(self, seed: int | None, replayed: "RecordingNoiseSource | None" = None) -> None:
        super().__init__(new_key(seed))
        self.streams: list[RecordingStream] = []
        self._replayed = replayed

    def create_stream(self, labels: Labels, rng: np.random.Generator) -> NoiseStream:
        """Create a recording stream named `labels` on `rng`."""
        stream = RecordingStream(labels, rng, self._replayed.get_calls(labels) if self._replayed else ())
        self.streams.append(stream)
        return stream

    def get_streams(self, labels: Labels) -> list[RecordingStream]:
        """Return the streams named `labels`."""
        return [stream for stream in self.streams if stream.labels == labels]

    def get_calls(self, labels: Labels) -> list[NoiseCall]:
        """Return the noise calls of the streams named `labels`."""
        return [call for stream in self.get_streams(labels) for call in stream.calls]


@dataclass(frozen=True)
class Exchange:
    """One request to a bank, and its response."""

    bank: str
    request: Request
    response: Vector

    @property
    def labels(self) -> Labels:
        """The name of the stream that the bank uses for this request."""
        return "bank", self.bank, self.request.step


@dataclass
class RecordingTransport:
    """A transport that records every exchange, and can act as an adversarial server.

    Attributes:
        transport: The transport to the banks.
        exchanges: The list to which exchanges are appended.
        rewrite_request: Replaces each training request. The real server then gets no training response.
    """

    transport: Transport
    exchanges: list[Exchange] = field(default_factory=list)
    rewrite_request: RequestRewriter | None = None

    @property
    def names(self) -> Sequence[str]:
        """The names of the banks."""
        return self.transport.names

    def request_histograms(self, request: StatisticsRequest) -> Mapping[str, Vector]:
        """Forward `request`, and record the responses."""
        return self._record_responses(dict.fromkeys(self.names, request), self.transport.request_histograms(request))

    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Forward `requests`, and record the responses."""
        if self.rewrite_request is not None:
            requests = {name: self.rewrite_request(request) for name, request in requests.items()}
        responses = self._record_responses(requests, self.transport.request_round(requests))
        return responses if self.rewrite_request is None else {}

    def _record_responses(
        self, requests: Mapping[str, Request], responses: Mapping[str, Vector]
    ) -> Mapping[str, Vector]:
        self.exchanges += [Exchange(name, requests[name], response.copy()) for name, response in responses.items()]
        return responses


@dataclass(frozen=True)
class FederationRecord:
    """All that crossed the transport in one run.

    Attributes:
        outcome: The result of the run.
        exchanges: Every request with its response, in the server's order.
        models: The global parameters after each round.
        ledgers: The text of each bank's ledger, by name.
    """

    outcome: FederationResult
    exchanges: list[Exchange]
    models: list[Vector]
    ledgers: dict[str, str]

    @property
    def rounds(self) -> list[tuple[TrainRequest, Exchange]]:
        """The training requests, each with its exchange."""
        return [
            (exchange.request, exchange) for exchange in self.exchanges if isinstance(exchange.request, TrainRequest)
        ]

    @property
    def local_models(self) -> Matrix:
        """The training responses of a network, shape [responses, parameters]."""
        return np.array([exchange.response for _, exchange in self.rounds])

    def serialize_outputs(self) -> list[bytes]:
        """Return the model file, the ledgers and every response."""
        texts = (text.encode() for text in self.ledgers.values())
        return [self.outcome.detector.to_bytes(), *texts, *(exchange.response.tobytes() for exchange in self.exchanges)]


def record_federation(
    banks: Mapping[str, Table],
    settings: TrainingSettings,
    noise_source: NoiseSource | None = None,
    *,
    precision: Precision = "float32",
    module: ModuleFactory | None = None,
    rewrite_request: RequestRewriter | None = None,
) -> FederationRecord:
    """Run the shipped federation, and record its messages.

    Args:
        banks: Each bank's rows, by name.
        settings: The run's settings.
        noise_source: The banks' randomness. A `RecordingNoiseSource` also records batches and noise.
        precision: The floating-point type of the gradients.
        module: Builds a custom module.
        rewrite_request: Replaces each training request, as an adversarial server would.

    Returns:
        The record of the run.
    """
    response_stores = {name: _create_response_store(name) for name in banks}
    exchanges: list[Exchange] = []
    models: list[Vector] = []
    outcome = train_federation(
        banks,
        settings,
        response_stores=response_stores,
        module=module,
        noise_source=noise_source,
        intercept=lambda transport: RecordingTransport(transport, exchanges, rewrite_request),
        progress=lambda _, parameters: models.append(parameters),
        precision=precision,
    )
    return FederationRecord(
        outcome, exchanges, models, {name: store.ledger.text() for name, store in response_stores.items()}
    )


def create_bank(rows: BankRows, plan: Plan, noise_source: NoiseSource | None = None) -> Bank:
    """Create a bank named "bank", with an empty ledger in memory.

    Args:
        rows: The bank's rows.
        plan: The events that it allows.
        noise_source: Its randomness. The default follows the plan's seed.

    Returns:
        The bank, which has reserved `plan`.
    """
    return Bank(rows, plan, _create_response_store("bank"), noise_source=noise_source)


def create_noise_source(rng: np.random.Generator) -> NoiseSource:
    """Create a noise source whose key is drawn from `rng`."""
    return NoiseSource(new_key(draw_seed(rng)))


def draw_seed(rng: np.random.Generator) -> int:
    """Draw the seed of one run from `rng`."""
    return int(rng.integers(2**62))


def wrap_attribute(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[object]:
    """Return a context in which calls of `owner.name` go to `wrapper`, with the original as its first argument."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _create_response_store(bank_name: str) -> ResponseStore:
    return ResponseStore(Ledger(None, bank_name), RUN_ID)

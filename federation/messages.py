"""The requests that a server may send to a bank. Every response is one noised array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.histograms import Edges
from dpxfin.spec.arrays import Vector as Vector


class RequestRejectedError(ValueError):
    """A request is outside the bank's plan. Whether it is depends on no row."""


@dataclass(frozen=True)
class CountRequest:
    """Requests the numbers of negative and positive units."""

    step = "counts"  # each request's step id in the ledger


@dataclass(frozen=True)
class SizeRequest(CountRequest):
    """A bank's own count query for its deadlines, with all of its noise, in a run whose other counts share theirs."""

    step = "size"


@dataclass(frozen=True)
class HistogramRequest:
    """Requests one histogram of each raw feature in `edges`.

    Attributes:
        stage: The index of the histogram query in the plan.
        edges: The bin edges, by the index of the raw feature.
    """

    stage: int
    edges: Edges

    @property
    def step(self) -> str:
        """The step id in the ledger."""
        return f"survey-{self.stage}"


@dataclass(frozen=True)
class TrainRequest:
    """Requests one round of local training.

    Attributes:
        round: The index of the round, from 0.
        parameters: The model to start from.
        encoding: The encoding of the raw features.
        noise_factor: The noise tier. The plan's minimum gives the minimum noise multiplier.
        sample_rates: The Poisson rates of negative and positive rows.
        expected_batch_size: The expected batch size, which divides each noised sum.
        learning_rate: The step size.
        local_step: With shared noise, the index within the round of the one gradient step that is requested.
    """

    round: int
    parameters: Vector
    encoding: Encoding
    noise_factor: float
    sample_rates: tuple[float, float]
    expected_batch_size: float
    learning_rate: float
    local_step: int = 0

    @property
    def step(self) -> str:
        """The step id in the ledger."""
        return f"round-{self.round + 1}"


@dataclass(frozen=True)
class CalibrationRequest:
    """Requests the sum of the labels and the sum of a network's scores.

    Attributes:
        parameters: The network, whose output bias includes the correction for class sampling.
        encoding: The encoding of the raw features.
    """

    parameters: Vector
    encoding: Encoding
    step = "calibration"
    size = 2  # of the response


type StatisticsRequest = CountRequest | HistogramRequest | CalibrationRequest  # the same for every bank
type Request = StatisticsRequest | TrainRequest


def get_local_step(request: Request) -> int:
    """Return the index of the sum that `request` asks for, among those that its step's charge covers."""
    return request.local_step if isinstance(request, TrainRequest) else 0


def format_sum_id(request: Request) -> str:
    """Return the name of the sum that `request` asks for, which is unique within a run."""
    return f"{request.step}.{local_step + 1}" if (local_step := get_local_step(request)) else request.step


class Transport(Protocol):
    """Carries requests to the banks. A bank that does not respond is missing from the result."""

    @property
    def names(self) -> Sequence[str]:
        """The names of the banks."""

    def request_histograms(self, request: StatisticsRequest) -> Mapping[str, Vector]:
        """Send one count, histogram or calibration request to every bank, and return the responses by bank name."""

    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Send each named bank its request, and return the responses by bank name."""

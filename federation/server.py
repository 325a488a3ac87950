"""The server: the count and histogram queries and the round loop, for any transport. It never sees a row."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dpxfin.datasets.accounts import ACCOUNT_BIN_SIZES
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.histograms import Histogram
from dpxfin.datasets.schema import Column
from dpxfin.federation.aggregation import statistics
from dpxfin.federation.aggregation.aggregators import Aggregator, RoundUpdates, create_aggregator
from dpxfin.federation.hyperparameters import Hyperparameters
from dpxfin.federation.messages import CountRequest, HistogramRequest, TrainRequest, Transport
from dpxfin.federation.model_families import Histograms, select_model_family
from dpxfin.federation.plan import Plan
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

type RoundCallback = Callable[[int, Vector], None]  # called with the number of completed rounds and the current model


@dataclass(frozen=True)
class RoundSummary:
    """The summary of one round.

    Attributes:
        weights: Each bank's aggregation weight, shape [bank_count]. It is 0 for a bank without a valid response.
        noise_factors: Each bank's noise factor, shape [bank_count]. It is NaN for a bank without a valid response.
        degenerate: Whether the aggregator's weights were undefined or all zero.
    """

    weights: Vector
    noise_factors: Vector
    degenerate: bool


def query_statistics(transport: Transport, plan: Plan, inputs: Sequence[Column]) -> tuple[Encoding, Hyperparameters]:
    """Query the banks' class counts and histograms, and pool them robustly.

    Args:
        transport: Delivers the queries. A bank without a valid response is treated as a typical bank.
        plan: The run's plan.
        inputs: The raw feature columns.

    Returns:
        The feature encoding and the hyperparameters.

    Raises:
        ValueError: If no bank gives a valid response to a query.
    """
    family, counts = select_model_family(plan), _query_counts(transport, plan)
    edges = family.choose_edges(inputs, [], 0.0)  # the first stage's edges follow from the schema alone
    responses = _query_histograms(transport, HistogramRequest(0, edges))
    counts = statistics.repair_counts(
        counts, responses, count_noise=plan.count_noise, histogram_noise=plan.histogram_noise
    )
    bank_sizes = statistics.estimate_bank_sizes(counts, plan.histogram_noise)

    stages: list[Histograms] = []
    histograms: dict[int, Histogram] = {}
    for stage in range(len(plan.histogram_counts)):
        if stage:
            edges = family.choose_edges(inputs, stages, bank_sizes.total)
            responses = _query_histograms(transport, HistogramRequest(stage, edges))
        for index, bank_histograms in zip(edges, responses, strict=True):
            pooled_counts, noise_std = statistics.pool_histograms(bank_histograms, bank_sizes, plan.histogram_noise)
            histograms[index] = Histogram(edges[index], pooled_counts, noise_std)
        stages.append(dict(histograms))

    return family.choose_encoding(inputs, histograms, bank_sizes.total), _choose_hyperparameters(plan, counts)


def query_hyperparameters(transport: Transport, plan: Plan) -> Hyperparameters:
    """Query only the class counts of `plan` over `transport`, for a run whose encoding is known."""
    counts = _query_counts(transport, plan)
    counts = statistics.repair_counts(counts, [], count_noise=plan.count_noise, histogram_noise=plan.histogram_noise)
    return _choose_hyperparameters(plan, counts)


def _query_counts(transport: Transport, plan: Plan) -> Matrix:
    count_size = 2 if plan.settings.unit == "transaction" else len(ACCOUNT_BIN_SIZES) + 1
    return statistics.stack_responses(transport.request_histograms(CountRequest()), transport.names, count_size)


def _choose_hyperparameters(plan: Plan, counts: Matrix) -> Hyperparameters:
    if plan.settings.unit != "transaction":
        counts = statistics.convert_account_counts(counts, plan.count_noise)
    return select_model_family(plan).choose_hyperparameters(counts)


def _query_histograms(transport: Transport, request: HistogramRequest) -> list[Matrix]:
    """Return the banks' histograms of each input in `request`, each of shape [bank_count, bin_count]."""
    offsets = np.cumsum([len(edges) + 1 for edges in request.edges.values()])
    stacked = statistics.stack_responses(transport.request_histograms(request), transport.names, int(offsets[-1]))
    return np.split(stacked, offsets[:-1], axis=1)


class Server:
    """The server's state between rounds.

    Args:
        bank_names: All banks of the consortium.
        plan: The run's plan.
        encoding: The feature encoding.
        hyperparameters: The hyperparameters.
        model: The initial parameters.
        rng: Selects each round's banks. It need not be secret.
        aggregator: Updates the parameters. The default is the network aggregator of `plan.settings.method`.

    Attributes:
        model: The current global parameters.
        records: The summary of each completed round.
    """

    def __init__(
        self,
        bank_names: Sequence[str],
        plan: Plan,
        encoding: Encoding,
        hyperparameters: Hyperparameters,
        model: Vector,
        rng: np.random.Generator,
        aggregator: Aggregator | None = None,
    ) -> None:
        self.plan, self.encoding, self.hyperparameters, self.model = plan, encoding, hyperparameters, model
        self.records: list[RoundSummary] = []
        self._bank_names, self._rng = bank_names, rng
        self._aggregator = aggregator or create_aggregator(plan, hyperparameters, len(model))
        self._noise_factors = np.full(len(bank_names), plan.initial_noise_factor)

    def create_requests(self) -> dict[str, TrainRequest]:
        """Select the next round's banks, and return their training requests by bank name."""
        bank_count, round_index = len(self._bank_names), len(self.records)
        selected_count = math.ceil(self.plan.settings.participation * bank_count)
        return {
            self._bank_names[bank_index]: TrainRequest(
                round_index,
                self.model,
                self.encoding,
                self._noise_factors[bank_index],
                self.hyperparameters.sample_rates,
                self.hyperparameters.expected_batch_sizes[bank_index],
                float(self.hyperparameters.learning_rates[round_index]),
            )
            for bank_index in sorted(self._rng.choice(bank_count, selected_count, replace=False).tolist())
        }

    @implements("DPX-A1")
    def aggregate_responses(self, responses: Mapping[str, Vector]) -> RoundSummary:
        """End the round: update the model and the noise factors.

        Args:
            responses: Response by bank name. One with a wrong length or a non-finite value is ignored.

        Returns:
            The round's summary, which is also appended to `records`.
        """
        names, response_size = self._bank_names, select_model_family(self.plan).get_response_size(len(self.model))
        indices = np.flatnonzero([statistics.is_valid_response(responses.get(name), response_size) for name in names])
        weights, used_factors, degenerate = np.zeros(len(names)), np.full(len(names), np.nan), False
        if len(indices):
            used_factors[indices] = self._noise_factors[indices]
            stacked = np.stack([responses[names[index]] for index in indices.tolist()])
            learning_rate = float(self.hyperparameters.learning_rates[len(self.records)])
            result = self._aggregator(RoundUpdates(self.model, indices, stacked, used_factors[indices], learning_rate))
            self.model, degenerate = result.parameters, result.degenerate
            weights[indices], self._noise_factors[indices] = result.weights, result.noise_factors
        self.records.append(RoundSummary(weights, used_factors, degenerate))
        return self.records[-1]

    def run_rounds(self, transport: Transport) -> Iterator[tuple[Vector, RoundSummary]]:
        """Run the remaining rounds over `transport`, and yield the model and the summary after each."""
        while len(self.records) < len(self.hyperparameters.learning_rates):
            requests = self.create_requests()
            responses = transport.request_round(requests)
            record = self.aggregate_responses({name: responses[name] for name in requests if name in responses})
            yield self.model, record


@implements("DPX-A1")
def run_rounds(
    transport: Transport,
    plan: Plan,
    encoding: Encoding,
    hyperparameters: Hyperparameters,
    model: Vector,
    rng: np.random.Generator,
) -> Iterator[tuple[Vector, RoundSummary]]:
    """Run all rounds of a network over `transport`. The other arguments are those of the server's constructor."""
    return Server(transport.names, plan, encoding, hyperparameters, model, rng).run_rounds(transport)

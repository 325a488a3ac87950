"""Banks that violate the protocol, simulated by a transport that alters their responses."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dpxfin.datasets.table import Table
from dpxfin.federation.aggregation.robust import predict_update_scale
from dpxfin.federation.messages import HistogramRequest, StatisticsRequest, TrainRequest
from dpxfin.federation.simulation import LocalBanks
from dpxfin.spec.arrays import Matrix, Vector

type StatisticForgery = Callable[[Vector, np.random.Generator], Vector]


@dataclass(frozen=True)
class AttackerView:
    """What the attackers know in a round. They see the honest banks' updates before they respond.

    Attributes:
        updates: The updates that the attackers would have sent, shape [attacker_count, parameter_count].
        honest_mean: The honest banks' mean update.
        honest_progress: The sum of `honest_mean` over the rounds so far.
        max_update_norm: The maximum norm of a noiseless update.
        noise_stds: Per-coordinate deviation of each attacker's assigned noise, shape [attacker_count, 1].
        rng: The attackers' randomness.
    """

    updates: Matrix
    honest_mean: Vector
    honest_progress: Vector
    max_update_norm: float
    noise_stds: Matrix
    rng: np.random.Generator

    def sample_noise(self) -> Matrix:
        """Sample fresh noise of the assigned scale for each attacker."""
        return self.noise_stds * self.rng.standard_normal(self.updates.shape)


@dataclass(frozen=True)
class Scenario:
    """The attackers' behaviour. A response without a forgery is sent unchanged.

    Attributes:
        name: The scenario's name in reports.
        description: One sentence for the report.
        forge_updates: Returns the network updates that the attackers send.
        forge_counts: Replaces one attacker's class counts.
        forge_histogram: Replaces each of one attacker's histograms.
        forge_leaf_sums: Replaces one attacker's leaf sums.
        is_delayed: Whether `forge_updates` starts only after a fifth of the rounds.
        flips_labels: Whether the attackers train on inverted labels.
        dropout_rate: Probability that an attacker misses a round.
    """

    name: str
    description: str
    forge_updates: Callable[[AttackerView], Matrix] | None = None
    forge_counts: StatisticForgery | None = None
    forge_histogram: StatisticForgery | None = None
    forge_leaf_sums: StatisticForgery | None = None
    is_delayed: bool = False
    flips_labels: bool = False
    dropout_rate: float = 0.0

    def poison_tables(self, banks: Mapping[str, Table], attackers: Sequence[str]) -> dict[str, Table]:
        """Return the tables of `banks`, with the labels of `attackers` inverted if the scenario flips labels."""
        flipped = attackers if self.flips_labels else ()
        return {name: replace(rows, labels=~rows.labels) if name in flipped else rows for name, rows in banks.items()}


def _normalize(vector: Vector) -> Vector:
    return vector / max(float(np.linalg.norm(vector)), 1e-300)


def _forge_collusion(view: AttackerView) -> Matrix:
    return np.asarray(-_normalize(view.honest_mean) * np.linalg.norm(view.updates, axis=1, keepdims=True))


def _forge_decoy(view: AttackerView) -> Matrix:
    return np.concatenate([1000 * view.updates[:1], -3 * view.updates[1:]])


def _forge_hidden_bias(view: AttackerView) -> Matrix:
    return view.sample_noise() - 0.2 * view.max_update_norm * _normalize(view.honest_progress)


def _scale_by(factor: float) -> StatisticForgery:
    return lambda values, _: factor * values


def _add_to_bin(index: int, amount: float) -> StatisticForgery:
    return lambda values, _: values + amount * (np.arange(len(values)) == index % len(values))


def _add_spikes(values: Vector, rng: np.random.Generator) -> Vector:
    return values + 1e9 * np.bincount(rng.integers(len(values), size=3), minlength=len(values))


def _move_to_tail(fraction: float) -> StatisticForgery:
    """Move `fraction` of the mass to the last bin but one, which keeps the total."""
    return lambda values, rng: _add_to_bin(-2, fraction * values.sum())((1 - fraction) * values, rng)


def _spread_uniformly(values: Vector, _: np.random.Generator) -> Vector:
    return np.full(len(values), values.mean())


CLEAN = Scenario("clean", "Every bank is honest.")
ZEROS = Scenario("zero updates", "They return the model unchanged.", lambda view: 0 * view.updates)
STANDARD = (
    Scenario("scaled sign flips", "They send −3 times their update from the start.", lambda view: -3 * view.updates),
    Scenario(
        "late sign flips",
        "After a fifth of the rounds, the three in the best tier (of equals, the largest) switch to −3 times.",
        lambda view: -3 * view.updates,
        is_delayed=True,
    ),
    Scenario("flipped labels", "They follow the protocol on inverted labels.", flips_labels=True),
    ZEROS,
    Scenario("collusion", "All oppose the honest banks' mean, at the norm of an honest update.", _forge_collusion),
    Scenario("huge decoy", "One sends 1,000 times its update, to hide the others' −3 times.", _forge_decoy),
    Scenario("dropouts", "Each misses a round with probability one half.", dropout_rate=0.5),
)
# These are designed against dpxfin-robust: their updates pass its norm test.
ADAPTIVE = (
    Scenario("plain sign flips", "They send −1 times their update.", lambda view: -view.updates),
    Scenario("noise only", "They send the assigned noise and train on nothing.", AttackerView.sample_noise),
    Scenario(
        "hidden push",
        "Under fresh noise, they send 0.2 times the maximum update norm against the honest progress.",
        _forge_hidden_bias,
    ),
    Scenario(
        "inflated counts",
        "They report ten times their rows, and send the updates of the hidden push.",
        _forge_hidden_bias,
        forge_counts=_scale_by(10),
    ),
)
# These train honestly, and falsify only the responses to the count and histogram queries.
FALSE_STATISTICS = (
    Scenario("huge positive count", "They add 1e9 to their positive count.", forge_counts=_add_to_bin(-1, 1e9)),
    Scenario("huge negative count", "They add 1e9 to their negative count.", forge_counts=_add_to_bin(-2, 1e9)),
    Scenario("swapped classes", "They reverse their counts.", forge_counts=lambda values, _: values[::-1]),
    Scenario("no positives", "They report no positives.", forge_counts=lambda values, _: np.append(values[:-1], 0)),
    Scenario("histogram spikes", "They add 1e9 to three bins of every histogram.", forge_histogram=_add_spikes),
    Scenario("flat histograms", "They spread their rows evenly over the bins.", forge_histogram=_spread_uniformly),
    Scenario(
        "shifted histograms", "They move 30% of their rows to one extreme bin.", forge_histogram=_move_to_tail(0.3)
    ),
    *(
        Scenario(
            f"statistics times {factor:g}",
            f"They multiply all counts and histograms by {factor:g}.",
            forge_counts=_scale_by(factor),
            forge_histogram=_scale_by(factor),
        )
        for factor in (3, 100, 0, -1e9, math.nan)
    ),
)
FALSE_LEAF_SUMS = (
    Scenario(
        "random leaf sums",
        "They send noise of deviation 1e9.",
        forge_leaf_sums=lambda values, rng: rng.normal(0, 1e9, len(values)),
    ),
    *(
        Scenario(
            f"leaf sums times {factor:g}",
            f"They multiply their leaf sums by {factor:g}.",
            forge_leaf_sums=_scale_by(factor),
        )
        for factor in (-1e6, -3, -1, 0)
    ),
)


class ByzantineTransport:
    """A transport to local banks, some of which follow an attack scenario.

    Args:
        banks: The honest transport.
        scenario: The attackers' behaviour.
        attackers: The attackers' names. A delayed attack replaces them by as many of the most trusted banks.
        rng: The attackers' randomness.
    """

    def __init__(self, banks: LocalBanks, scenario: Scenario, attackers: Sequence[str], rng: np.random.Generator):
        self.names, self.attackers = banks.names, list(attackers)
        self._banks, self._scenario, self._rng, self._plan = banks, scenario, rng, banks.banks[0].plan
        self._first_round = math.ceil(self._plan.settings.rounds / 5) if scenario.is_delayed else 0
        self._honest_progress: Vector = np.zeros(1)

    def request_histograms(self, request: StatisticsRequest) -> Mapping[str, Vector]:
        """Return every bank's response to `request`, with the attackers' responses forged."""
        responses, forge, offsets = dict(self._banks.request_histograms(request)), self._scenario.forge_counts, []
        if isinstance(request, HistogramRequest):
            forge = self._scenario.forge_histogram
            offsets = np.cumsum([len(edges) + 1 for edges in request.edges.values()])[:-1].tolist()
        if forge is not None:
            for name in self.attackers:
                responses[name] = np.concatenate(
                    [forge(part, self._rng) for part in np.split(responses[name], offsets)]
                )
        return responses

    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Return the banks' responses to `requests`, with the attackers' responses forged or dropped."""
        responses, scenario = dict(self._banks.request_round(requests)), self._scenario
        round_index = next(iter(requests.values())).round
        if scenario.is_delayed and round_index == self._first_round:
            ranked = sorted(
                requests, key=lambda name: (requests[name].noise_factor, -requests[name].expected_batch_size)
            )
            self.attackers = ranked[: len(self.attackers)]
        attackers = [name for name in self.attackers if name in responses]
        if round_index < self._first_round or not attackers:
            return responses
        if scenario.forge_updates is not None:
            forged_updates = scenario.forge_updates(self._observe_round(requests, responses, attackers))
            responses.update(zip(attackers, requests[attackers[0]].parameters + forged_updates, strict=True))
        for name in attackers:
            if scenario.forge_leaf_sums is not None:
                responses[name] = scenario.forge_leaf_sums(responses[name], self._rng)
            if self._rng.random() < scenario.dropout_rate:
                del responses[name]
        return responses

    def _observe_round(
        self, requests: Mapping[str, TrainRequest], responses: Mapping[str, Vector], attackers: Sequence[str]
    ) -> AttackerView:
        request = requests[attackers[0]]
        updates = {name: response - request.parameters for name, response in responses.items()}
        honest_names = [name for name in responses if name not in attackers] or attackers
        honest_sizes = [requests[name].expected_batch_size for name in honest_names]
        honest_mean = np.average([updates[name] for name in honest_names], axis=0, weights=honest_sizes)
        self._honest_progress = self._honest_progress + honest_mean
        factors, sizes = np.array(
            [(requests[name].noise_factor, requests[name].expected_batch_size) for name in attackers]
        ).T
        max_norm, noise_stds = predict_update_scale(self._plan, len(honest_mean), request.learning_rate, factors, sizes)
        attacker_updates, noise_stds = np.stack([updates[name] for name in attackers]), max_norm * noise_stds[:, None]
        return AttackerView(attacker_updates, honest_mean, self._honest_progress, max_norm, noise_stds, self._rng)

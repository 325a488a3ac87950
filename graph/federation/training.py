"""Training and scoring runs: partition the graph, open the ledgers, and drive the rounds."""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dpxfin.accounting import Ledger
from dpxfin.graph.data import Multigraph, Snapshots, assign_silos, split_into_silos
from dpxfin.graph.data.multigraph import Mask
from dpxfin.graph.data.snapshots import TEST, TRAINING, VALIDATION
from dpxfin.graph.federation.payloads import PayloadProtector, Protection, plan_protection
from dpxfin.graph.federation.rounds import GraphFederation, Traffic
from dpxfin.graph.federation.settings import GraphSettings
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

type GraphParameters = Mapping[str, NDArray[np.float32]]
type SelectionMetric = Callable[[Vector, Mask], float]
_WARM_UP_ROUNDS = 5


@dataclass(frozen=True, eq=False)
class GraphTrainingResult:
    """The selected model, and the record of its run.

    Attributes:
        assignment: Each bank's silo index.
        parameters: The arrays of model.safetensors.
        best_round: The selected round, counted from 1.
        validation_metrics: The selection metric at each validated round.
        test_scores: A score for each edge of the test period, in the graph's order.
        traffic: Bytes sent.
        protection: The payload's guarantee, or None if the payload was not protected.
        ledgers: The text of each silo's ledger, by silo name.
    """

    assignment: Mapping[str, int]
    parameters: GraphParameters
    best_round: int
    validation_metrics: Mapping[int, float]
    test_scores: Vector
    traffic: Traffic
    protection: Protection | None
    ledgers: Mapping[str, str]


@implements("XBK-9")
def train_model(
    graph: Multigraph,
    snapshots: Snapshots,
    settings: GraphSettings,
    metric: SelectionMetric,
    *,
    ledger_directory: Path | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> GraphTrainingResult:
    """Train a model, select the round with the best validation metric, and score the test period.

    Args:
        graph: The labelled payments. Test labels are never read.
        snapshots: The period boundaries.
        settings: The model, the interface and the schedule.
        metric: Maps the pooled validation scores and labels to a number. Higher is better.
        ledger_directory: Where each silo's ledger persists. By default, the ledgers are in memory.
        progress: Receives one message for each validated round.

    Returns:
        The selected model and its test scores.

    Raises:
        ValueError: There are fewer banks than silos, training diverges, or `ledger_directory` is set although no
            payload is protected.
    """
    assignment = assign_silos(graph, 1 if settings.interface == "centralized" else settings.silos)
    validated_rounds = set(settings.validated_rounds)
    protection = plan_protection(settings, state_release_count=settings.rounds + len(validated_rounds) + 1)
    labels = graph.labels[snapshots.slice_period(graph.times, VALIDATION)]
    with _open_federation(graph, assignment, snapshots, settings, protection, ledger_directory) as (
        federation,
        ledgers,
    ):
        federation.train_generators()
        metrics: dict[int, float] = {}
        best_round, best_weights = 0, federation.weights
        for round_number in range(1, settings.rounds + 1):
            decay = (1 + math.cos(math.pi * (round_number - 1) / settings.rounds)) / 2
            federation.train_round(settings.learning_rate * decay * min(1, round_number / _WARM_UP_ROUNDS))
            if round_number in validated_rounds:
                metrics[round_number] = metric(federation.score_period(VALIDATION), labels)
                progress(f"round {round_number} of {settings.rounds}: validation {metrics[round_number]:.4f}")
                if metrics[round_number] > metrics.get(best_round, -math.inf):
                    best_round, best_weights = round_number, federation.weights
        federation.weights = best_weights
        scores, texts = federation.score_period(TEST), {ledger.bank: ledger.text() for ledger in ledgers}
        arrays = {name: tensor.detach().cpu().numpy().copy() for name, tensor in _get_tensors(federation).items()}
    return GraphTrainingResult(assignment, arrays, best_round, metrics, scores, federation.traffic, protection, texts)


def score_graph(
    graph: Multigraph,
    assignment: Mapping[str, int],
    parameters: GraphParameters,
    settings: GraphSettings,
    *,
    ledger_directory: Path | None = None,
) -> tuple[Vector, Protection | None]:
    """Score every edge, with the full graph as one snapshot. This releases the payload once more.

    Args:
        graph: The payments. Labels are not read.
        assignment: Each bank's silo index, from training.
        parameters: The trained arrays.
        settings: The settings of the training run.
        ledger_directory: Where each silo's ledger persists. By default, the ledgers are in memory.

    Returns:
        The scores in the graph's order, and the guarantee of this call's payload if it was protected.

    Raises:
        ValueError: The shapes of `parameters` do not match `settings`, or `ledger_directory` is set although no
            payload is protected.
    """
    protection, snapshots = plan_protection(settings, state_release_count=1), Snapshots(math.inf, math.inf)
    with _open_federation(graph, assignment, snapshots, settings, protection, ledger_directory) as (federation, _):
        tensors = _get_tensors(federation)
        actual = {name: array.shape for name, array in parameters.items()}
        expected = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        for name in sorted(actual | expected):
            if actual.get(name) != expected.get(name):
                raise ValueError(
                    f"the model file is damaged: its array {name!r} has shape {actual.get(name)}, but its settings "
                    f"require {expected.get(name)}. Restore the file or train again."
                )
        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(torch.tensor(parameters[name]))
        return federation.score_period(TRAINING), protection


def _get_tensors(federation: GraphFederation) -> dict[str, torch.Tensor]:
    """Return the trained tensors under their keys in model.safetensors."""
    generators = torch.nn.ModuleList(federation.generators).named_parameters("generator")
    return {"weights": federation.weights, **dict(generators)}


@contextmanager
def _open_federation(
    graph: Multigraph,
    assignment: Mapping[str, int],
    snapshots: Snapshots,
    settings: GraphSettings,
    protection: Protection | None,
    ledger_directory: Path | None,
) -> Iterator[tuple[GraphFederation, list[Ledger]]]:
    """Open the silos' ledgers, and seed a fork of PyTorch's generator so that the caller's is unchanged."""
    if ledger_directory is not None and protection is None:
        raise ValueError(
            f"ledger {ledger_directory} would record protected payloads, but this run has none. "
            "Set count_epsilon or state_noise, or omit ledger."
        )
    silos = split_into_silos(graph, assignment)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        torch.manual_seed(secrets.randbits(63) if settings.seed is None else settings.seed % 2**63)
        ledgers, protectors = [], []
        if protection is not None:
            for silo in silos:
                path = ledger_directory and ledger_directory / f"{silo.name}.jsonl"
                ledgers.append(stack.enter_context(Ledger(path, silo.name)))
            protectors = [PayloadProtector(ledger, protection, settings) for ledger in ledgers]
        yield GraphFederation(silos, snapshots, settings, protectors), ledgers

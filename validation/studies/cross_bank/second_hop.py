"""The controlled study's classifier: one convolution over the given first-hop states of the remote accounts."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from dpxfin.graph.data.multigraph import Mask
from dpxfin.graph.models import Messages
from dpxfin.graph.models.convolutions import Convolution, GinConvolution, PnaConvolution, TransformerConvolution
from dpxfin.spec.arrays import Matrix
from dpxfin.validation.statistics import auprc
from dpxfin.validation.studies.cross_bank.examples import ACCOUNT_COUNT, StateArray

_WIDTH, _BATCH_SIZE, _LEARNING_RATE, _VALIDATE_EVERY = 8, 200, 0.03, 25
_CONVOLUTIONS: dict[str, Callable[[], Convolution]] = {
    "distributional": partial(GinConvolution, _WIDTH),
    "cardinal": partial(PnaConvolution, _WIDTH, 1),
    "selective": partial(TransformerConvolution, _WIDTH, 1),
}


class _SecondHopClassifier(nn.Module):
    def __init__(self, task: str) -> None:
        super().__init__()
        self.target_encoder, self.state_encoder = nn.Linear(5, _WIDTH), nn.Linear(7, _WIDTH)
        self.convolution, self.scale = _CONVOLUTIONS[task](), 1 / ACCOUNT_COUNT if task == "distributional" else 1.0
        self.readout = nn.Sequential(nn.Linear(2 * _WIDTH, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, target_inputs: Tensor, states: Tensor) -> Tensor:
        targets = self.target_encoder(target_inputs)
        nodes = torch.cat([targets, targets.new_zeros(1, _WIDTH)])
        edges = self.state_encoder(states.flatten(0, 1)) * self.scale
        pooled = self.convolution(nodes, edges, _build_star_messages(len(targets)))
        logits: Tensor = self.readout(torch.cat([targets, pooled], dim=1))
        return logits[:, 0]


@cache
def _build_star_messages(example_count: int) -> Messages:
    """Give each example 16 edges, which carry the states, from one shared zero node."""
    edges, pointers = torch.arange(example_count * ACCOUNT_COUNT), torch.arange(example_count + 1) * ACCOUNT_COUNT
    return Messages(torch.arange(example_count), pointers, torch.full_like(edges, example_count), edges)


def split_examples(example_count: int) -> tuple[slice, slice, slice]:
    """Return the training, validation and test rows of a 60/20/20 split of `example_count` examples."""
    validation_start, test_start = example_count * 3 // 5, example_count * 4 // 5
    return slice(validation_start), slice(validation_start, test_start), slice(test_start, None)


def evaluate_second_hop(
    task: str,
    target_inputs: Matrix,
    states: StateArray,
    labels: Mask,
    test_states: Sequence[StateArray],
    step_count: int,
    seed: int,
) -> list[float]:
    """Train a classifier, select the step with the lowest validation loss, and test it.

    Args:
        task: Selects the convolution: one of TASKS.
        target_inputs: Each example's target inputs.
        states: Each example's remote states, for training and validation.
        labels: Each example's label.
        test_states: One or more versions of the test rows' states.
        step_count: Number of optimizer steps.
        seed: Selects the initial weights and the batches, so that interfaces are compared in pairs.

    Returns:
        The test AUPRC for each of `test_states`.
    """
    training, validation, test = split_examples(len(labels))
    targets, remote_states, expected = (torch.tensor(array).float() for array in (target_inputs, states, labels))
    with torch.random.fork_rng(()):
        torch.default_generator.manual_seed(seed)
        model = _SecondHopClassifier(task)
        batches = [torch.randperm(training.stop)[:_BATCH_SIZE] for _ in range(step_count)]

    def compute_loss(rows: Tensor | slice) -> Tensor:
        return binary_cross_entropy_with_logits(model(targets[rows], remote_states[rows]), expected[rows])

    optimizer, best_loss, best_model = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True), np.inf, model
    for step, rows in enumerate(batches, start=1):
        optimizer.zero_grad()
        compute_loss(rows).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if step % _VALIDATE_EVERY == 0 or step == step_count:
            with torch.no_grad():
                loss = float(compute_loss(validation))
            if loss < best_loss:
                best_loss, best_model = loss, deepcopy(model)
    with torch.no_grad():
        logits = [best_model(targets[test], torch.tensor(version).float()) for version in test_states]
    return [auprc(scores.numpy(), labels[test]) for scores in logits]

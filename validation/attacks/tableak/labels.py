"""A batch's label counts, from the last layer of its update."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.mechanisms.arguments import require_count
from dpxfin.spec import implements
from dpxfin.validation.attacks.tableak.passes import run_pass
from dpxfin.validation.attacks.tableak.victim import Victim

_PROBES = 1_000


@implements("TAB-7")
def recover_labels(victim: Victim, update: ArrayLike, rows: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Estimate the label counts of the batch behind an update.

    Args:
        victim: The network, which needs a hidden layer, and its local training.
        update: The old weights minus the new ones, flattened.
        rows: The number of rows in the batch.
        rng: Draws the probe inputs.

    Returns:
        One label per row, negatives first. Only the counts are meaningful.
    """
    rows = require_count("rows", rows)
    if len(victim.weights) < 2:
        raise ValueError("label recovery needs a hidden layer, whose activations are never negative")
    steps = victim.epochs * rows / (victim.batch_size or rows)
    gradient = victim.unflatten_update(update)[-1] * np.linalg.norm(np.asarray(update)) / (victim.learning_rate * steps)
    probes = victim.append_bias_input(rng.standard_normal((1, _PROBES, victim.inputs)))
    pass_result = run_pass(
        victim.layers, probes, victim.encode_labels([0] * (victim.batch_size or 1))[0], victim.clip_norm
    )
    activity = pass_result.activations[-1][..., :-1].sum(axis=-1, keepdims=True)
    mean_activity = np.mean(activity if pass_result.clip_factors is None else activity * pass_result.clip_factors)
    counts = rows * (pass_result.probabilities[0].mean(axis=0) - gradient[:-1].sum(axis=0) / mean_activity)
    # With two classes, handing out labels one by one to the larger count comes to this rounding.
    positives = np.clip(np.round((rows + counts[1] - counts[0]) / 2), 0, rows)
    return np.asarray(np.arange(rows) >= rows - positives)

"""The search for rows whose update matches the observed one, and the pooling of its restarts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr, logit

from dpxfin.mechanisms.arguments import require_count, require_non_negative
from dpxfin.spec import implements
from dpxfin.validation.attacks.tableak.layout import Layout, RowMatrix
from dpxfin.validation.attacks.tableak.passes import Array, Layers, multiply_rows
from dpxfin.validation.attacks.tableak.scoring import match_rows
from dpxfin.validation.attacks.tableak.victim import Victim

STEP_SIZE, MOMENTUM = 0.06, 0.9
MAX_ROWS = 4_096  # counting each epoch's copy
_MAX_LOGIT = 30.0  # keeps float32 clear of overflow and of slow subnormal numbers
_MAX_START_DISTANCE = 10.0  # deviations from the mean
_ROW_CHUNK_SIZE = 320  # restarts run together while they fit in cache


@dataclass(frozen=True)
class Reconstruction:
    """The result of `reconstruct`.

    Attributes:
        rows: The reconstructed rows, in no particular order.
        entropy: The disagreement between restarts in each cell. Low values are likelier to be right. Rank categorical
            and numeric cells separately.
        loss: The best restart's cosine distance from the observed update.
    """

    rows: RowMatrix
    entropy: RowMatrix
    loss: float


def reconstruct(
    victim: Victim,
    update: ArrayLike,
    labels: ArrayLike,
    layout: Layout,
    rng: np.random.Generator,
    *,
    restarts: int = 30,
    steps: int = 1_500,
    epoch_prior: float = 0.5,
) -> Reconstruction:
    """Reconstruct the rows behind one update.

    Args:
        victim: The network and its local training.
        update: The old weights minus the new ones, flattened.
        labels: The rows' labels, known or from `recover_labels`.
        layout: The table's column statistics.
        rng: Draws the starting points.
        restarts: The number of independent searches to pool.
        steps: The number of descent steps per search.
        epoch_prior: The weight of the penalty on differences between the epochs' copies of the rows.

    Raises:
        ValueError: The arguments are inconsistent, or rows times epochs exceeds `MAX_ROWS`.
    """
    observed, targets = victim.unflatten_update(update), victim.encode_labels(labels)
    restarts, steps = require_count("restarts", restarts), require_count("steps", steps)
    prior, rows = require_non_negative("epoch_prior", epoch_prior), victim.epochs * len(targets)
    if layout.inputs != victim.inputs:
        raise ValueError(f"the layout has {layout.inputs} inputs, but the network takes {victim.inputs}")
    if rows > MAX_ROWS:
        raise ValueError(f"{len(targets):,} rows over {victim.epochs} epochs are past the limit of {MAX_ROWS:,}")

    starts = rng.uniform(-1, 1, (restarts, rows, layout.inputs))
    groups = np.array_split(starts, min(restarts, -(-restarts * rows // _ROW_CHUNK_SIZE)))
    relaxed_rows = np.concatenate(
        [run_signed_descent(victim, observed, targets, layout, group, steps, prior) for group in groups]
    )
    losses, _ = victim.compute_loss_and_gradient(
        victim.append_bias_input(layout.encode(layout.decode(relaxed_rows))), targets, observed
    )
    by_epoch = relaxed_rows.reshape(restarts, victim.epochs, len(targets), -1)
    merged = np.stack([_align_rows(layout, version, version[0]).mean(axis=0) for version in by_epoch])
    anchor = merged[losses.argmin()]
    pooled, entropy = pool_restarts(layout, _align_rows(layout, merged, anchor))
    return Reconstruction(layout.decode(pooled), entropy, float(losses.min()))


@implements("TAB-3")
def run_signed_descent(
    victim: Victim, observed: Layers, targets: Array, layout: Layout, starts: Array, steps: int, prior: float
) -> Array:
    """Minimize the cosine distance to the observed update by signed gradient descent with momentum.

    Args:
        victim: The network and its local training.
        observed: The observed update, from `Victim.unflatten_update`.
        targets: The one-hot labels.
        layout: The table's column statistics.
        starts: The starting points, shape [restarts, epochs × rows, inputs].
        steps: The number of steps.
        prior: The weight of the epoch prior.

    Returns:
        The final relaxed rows, in the shape of `starts`.
    """
    dtype, (means, deviations) = victim.dtype, layout.moments
    categorical = layout.categorical[layout.column_indices]
    varies = layout.varies[layout.column_indices]
    # A sigmoid is a softmax against a logit of 0, so one product normalises every column.
    # Each array gets one more entry, for the constant input.
    members = np.pad(np.eye(len(layout.columns), dtype=dtype)[layout.column_indices], ((0, 1), (0, 0)))
    spread, implicit_terms = members.T.copy(), np.append(~categorical, 1).astype(dtype)
    scale = np.append(varies / deviations, 0).astype(dtype)
    shift = np.append(varies * -means / deviations, 1).astype(dtype)
    gain = np.append(np.where(categorical, deviations, 1), 0).astype(dtype)
    logits = victim.append_bias_input(starts) * gain + np.append(compute_initial_logits(layout), 0).astype(dtype)

    def relax_logits() -> Array:
        powers = np.exp(logits.clip(-_MAX_LOGIT, _MAX_LOGIT))
        totals = multiply_rows(multiply_rows(powers, members), spread)
        totals += implicit_terms
        powers /= totals
        return powers

    momentum = np.zeros_like(logits)
    for step in range(1, steps + 1):
        relaxed = relax_logits()
        candidates = relaxed * scale
        candidates += shift
        _, gradient = victim.compute_loss_and_gradient(candidates, targets, observed)
        if victim.epochs > 1:
            gradient += prior * compute_epoch_prior_gradient(candidates, victim.epochs)
        gradient *= scale
        relaxed *= gradient
        gradient -= multiply_rows(multiply_rows(relaxed, members), spread)  # the softmax's remaining factor is positive
        momentum *= MOMENTUM
        momentum += (gradient > 0).view(np.int8) - (gradient < 0).view(np.int8)
        logits -= momentum * (gain * (STEP_SIZE * (1 - MOMENTUM) / (1 - MOMENTUM**step)))
    return relax_logits()[..., :-1]


@implements("TAB-3")
def compute_initial_logits(layout: Layout) -> RowMatrix:
    """Start each number of `layout` at the middle of its range, or at its mean if it is heavy-tailed."""
    means, deviations = layout.moments
    is_heavy_tailed = np.abs(0.5 - means) > _MAX_START_DISTANCE * deviations
    return np.where(layout.categorical[layout.column_indices], means, np.where(is_heavy_tailed, logit(means), 0))


@implements("TAB-5")
def compute_epoch_prior_gradient(candidates: Array, epochs: int) -> Array:
    """Differentiate the penalty on differences between the mean `candidates` of the `epochs`."""
    restarts, rows, width = candidates.shape
    means = candidates.reshape(restarts, epochs, -1, width).mean(axis=2)
    gaps = means - means.mean(axis=1, keepdims=True)
    return np.repeat(gaps * (4 / (rows * (width - 1))), rows // epochs, axis=1)


@implements("TAB-6")
def pool_restarts(layout: Layout, aligned: Array) -> tuple[Array, RowMatrix]:
    """Return the median of the restarts `aligned`, shape [restarts, rows, inputs], and each cell's entropy."""
    pooled = np.quantile(aligned, 0.5, axis=0, method="lower")
    deviations = layout.standardize(aligned).std(axis=0)
    entropy = []
    for column_index, column in enumerate(layout.columns):
        in_column = layout.column_indices == column_index
        if column.levels:
            frequencies = pooled[:, in_column] / pooled[:, in_column].sum(axis=1, keepdims=True)
            entropy.append(entr(frequencies).sum(axis=1) / np.log(max(2, len(column.levels))))
        else:
            entropy.append(0.5 + 0.5 * np.log(2 * np.pi * np.maximum(deviations[:, in_column][:, 0], 1e-12) ** 2))
    return pooled, np.stack(entropy, axis=1, dtype=np.float64)


def _align_rows(layout: Layout, versions: Array, anchor: Array) -> Array:
    rows = layout.decode(anchor)
    return np.stack([version[match_rows(layout, rows, layout.decode(version))] for version in versions])

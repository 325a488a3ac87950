"""The detection metrics and the monitoring baseline of a run's held-out rows, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import expit

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.stored_table import StoredTable
from dpxfin.datasets.unit_partitions import (
    MAX_PARTITION_ROWS,
    ROW_INDEX,
    concatenate_batches,
    restore_row_order,
    to_record_batch,
)
from dpxfin.mechanisms import keyed_generator, new_key
from dpxfin.models.detector import Detector
from dpxfin.models.sgd.network import Network
from dpxfin.runtime.batch_spool import BatchSpool
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.evaluation.sampling import MAX_SAMPLE_SIZE, FeatureSample
from dpxfin.validation.monitoring import Baseline, make_baseline
from dpxfin.validation.statistics import Detection, evaluate

MAX_EXACT_ROWS = 2_000_000
_STRATUM_FRACTION = 0.25  # of `MAX_EXACT_ROWS`, for the highest scores and for each class below them


@dataclass(frozen=True)
class HeldOutMetrics:
    """What a run measures on its held-out rows.

    Attributes:
        detection: The metrics, or None if the rows lack a class.
        baseline: The summary with which `monitor` compares later rows.
        is_estimated: Whether `detection` comes from a weighted sample, because there are too many rows.
    """

    detection: Detection | None
    baseline: Baseline
    is_estimated: bool


def measure_held_out_rows(
    detector: Detector, rows: StoredTable, *, merge_sides: bool = False, directory: Path | None = None
) -> HeldOutMetrics:
    """Score the held-out rows one chunk at a time, and summarize them.

    Args:
        detector: The trained model.
        rows: The held-out rows.
        merge_sides: Whether `rows` has both sides of each payment, and detection is measured on the higher score.
        directory: Where temporary files are created.
    """
    sample, inputs = FeatureSample(), list_inputs(rows.schema)
    sample.add_rows(np.empty((0, len(inputs)), np.float32), np.empty(0))
    is_large = len(rows) > MAX_SAMPLE_SIZE
    with BatchSpool(directory) as spool:
        is_in_file_order = True
        for chunk in rows.read_chunks():
            scores = _estimate_scores(detector, chunk.values) if is_large else detector.compute_scores(chunk.values)
            sample.add_rows(chunk.values, scores)
            columns = {"labels": chunk.labels, "accounts": chunk.accounts, ROW_INDEX: chunk.row_indices}
            spool.append("rows", to_record_batch({"scores": scores, **columns}))
            is_in_file_order = chunk.row_indices is None
        values, scores = sample.get_rows()
        scores = detector.compute_scores(values) if is_large else scores  # `monitor` compares them bit for bit
        # The highest scores decide the precision, so they are all kept.
        top_fraction = min(1.0, _STRATUM_FRACTION * MAX_EXACT_ROWS / max(len(rows), 1))
        threshold = float(np.quantile(scores, 1 - top_fraction)) if len(scores) else 1.0
        detection = measure_batches(spool.read_batches("rows"), len(rows), rows.positive_count, threshold)
        baseline = make_baseline(inputs, values, scores, detection)
        if merge_sides:
            batches = spool.read_batches("rows")
            batches = batches if is_in_file_order else restore_row_order(batches, MAX_PARTITION_ROWS, directory)
            detection = measure_batches(_merge_sides(batches), len(rows) // 2, rows.positive_count // 2, threshold)
    return HeldOutMetrics(detection, baseline, detection is not None and detection.rows > MAX_EXACT_ROWS)


@implements("SCL-3")
def measure_batches(
    batches: Iterable[pa.RecordBatch], row_count: int, positive_count: int, threshold: float
) -> Detection | None:
    """Evaluate scored rows: exactly up to `MAX_EXACT_ROWS`, and beyond that on a weighted sample.

    Args:
        batches: The columns "scores" and "labels", and "accounts" if whole accounts are resampled.
        row_count: The number of rows.
        positive_count: The number of positives.
        threshold: The sample has every row with a higher score.

    Returns:
        The metrics, or None unless the rows hold both classes.
    """
    if not 0 < positive_count < row_count:
        return None
    weights = None
    if row_count <= MAX_EXACT_ROWS:
        rows = concatenate_batches(list(batches))
    else:
        # A labelled stream cannot coincide with the one that generated a simulated table.
        rng, kept_batches, weight_parts = keyed_generator(new_key(0), "held-out sample"), [], []
        class_counts = np.array([row_count - positive_count, positive_count])
        class_rates = np.minimum(1, _STRATUM_FRACTION * MAX_EXACT_ROWS / class_counts)
        for batch in batches:
            rates = np.where(np.asarray(batch["scores"]) > threshold, 1, class_rates.take(np.asarray(batch["labels"])))
            is_kept = rng.random(len(rates)) < rates
            kept_batches.append(batch.filter(is_kept))
            weight_parts.append(1 / rates[is_kept])
        rows, weights = concatenate_batches(kept_batches), np.concatenate(weight_parts)
    clusters = np.asarray(rows["accounts"]) if "accounts" in rows.schema.names else None
    detection = evaluate(
        np.asarray(rows["scores"]), np.asarray(rows["labels"]), weights=weights, clusters=clusters, rng=0
    )
    return replace(detection, rows=row_count, positives=positive_count)


def _estimate_scores(detector: Detector, values: NDArray[np.float32]) -> Vector:
    """Score a built-in network with the compiled float32 kernel, which training has loaded, and others as usual."""
    if detector.trees or detector.hidden is None:
        return detector.compute_scores(values)
    from dpxfin.models.sgd.score_sums import compute_margins

    network = Network(detector.encoding.width, detector.hidden)
    margins = compute_margins(network, detector.parameters, detector.encoding, values) + detector.margin_shift
    return expit(margins) if np.isfinite(margins).all() else detector.compute_scores(values)


def _merge_sides(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield each payment's outgoing row with the higher score of its two adjacent rows."""
    for batch in batches:
        columns = {name: np.asarray(batch[name])[::2] for name in ("labels", "accounts")}
        yield to_record_batch({"scores": np.asarray(batch["scores"]).reshape(-1, 2).max(axis=1), **columns})

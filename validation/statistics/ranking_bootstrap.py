"""Resampling a ranking by counts, so that the cost of a resample does not grow with the number of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec import implements
from dpxfin.validation.statistics.ranking import BandCounts, Ranking

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Indices, Vector

MAX_BANDS = 2500
MAX_POOLS = 1000  # in each stratum; pooling adds a relative error of about 1 / sqrt(2 * 1000) to a width
_RESAMPLE_CHUNK_SIZE = 100  # resamples held in memory at once


@implements("STA-7")
def replicate_metrics(
    compute_metrics: Callable[[BandCounts], Vector],
    rankings: Sequence[Ranking],
    *,
    clusters: Indices | None,
    resamples: int,
    rng: np.random.Generator,
) -> Vector:
    """Compute the metrics of several rankings of the same rows on the same resamples.

    Args:
        compute_metrics: Maps band counts to metrics along a last axis.
        rankings: One ranking per detector.
        clusters: Each row's cluster index, or None to resample rows.
        resamples: The number of resamples.
        rng: The source of randomness.

    Returns:
        The replicates, indexed by [ranking, resample, metric].
    """
    coarse = [coarsen_ranking(ranking) for ranking in rankings]
    sizes = [min(_RESAMPLE_CHUNK_SIZE, resamples - start) for start in range(0, resamples, _RESAMPLE_CHUNK_SIZE)]
    if clusters is None and len(coarse) == 1 and _has_constant_class_weights(coarse[0]):
        batches = _resample_counts(coarse[0], sizes, rng)
    else:
        batches = _resample_pools(coarse, clusters, sizes, rng)
    replicates = np.concatenate([[compute_metrics(counts) for counts in batch] for batch in batches], axis=1)
    shifts = [
        compute_metrics(exact.counts) - compute_metrics(merged.counts)
        for exact, merged in zip(rankings, coarse, strict=True)
    ]
    return np.asarray(replicates + np.array(shifts)[:, None, :])


def coarsen_ranking(ranking: Ranking) -> Ranking:
    """Merge adjacent bands of `ranking` until at most `MAX_BANDS` remain, keeping most detail at high scores."""
    counts = ranking.counts
    count = len(counts.positives)
    if count <= MAX_BANDS:
        return ranking
    steps = MAX_BANDS // 8
    ends = [np.array([counts.flagged_band_count - 1])]
    for cumulative_weights in (counts.true_positives, counts.false_positives):
        fractions = np.concatenate([np.linspace(0, 1, steps), np.geomspace(1e-6, 1, steps)])
        band = np.searchsorted(cumulative_weights, fractions * cumulative_weights[-1])
        ends.append(band)
        # A heavy tie spans several steps. It keeps its own band, so that its neighbours are not tied with it.
        ends.append(np.flatnonzero(np.diff(cumulative_weights, prepend=0) > cumulative_weights[-1] / steps) - 1)
    last_bands = np.unique(np.concatenate(ends))
    merged = np.searchsorted(last_bands[last_bands >= 0], np.arange(count))
    flagged_band_count = int(merged[: counts.flagged_band_count].max(initial=-1)) + 1
    return replace(ranking, bands=merged[ranking.bands], flagged_band_count=flagged_band_count)


def _has_constant_class_weights(ranking: Ranking) -> bool:
    return all(np.ptp(ranking.weights[rows]) == 0 for rows in (ranking.positive, ~ranking.positive))


def _resample_counts(ranking: Ranking, sizes: list[int], rng: np.random.Generator) -> Iterator[list[BandCounts]]:
    """Exactly the bootstrap stratified by class: a class's counts over the bands are multinomial."""

    def draw_counts(weights: Vector, rows: int, size: int) -> Vector:
        occupied_bands, total = np.flatnonzero(weights), weights.sum()
        drawn = np.zeros((size, len(weights)))
        drawn[:, occupied_bands] = rng.multinomial(rows, weights[occupied_bands] / total, size) * (total / rows)
        return drawn

    counts, positives = ranking.counts, int(ranking.positive.sum())
    negatives = len(ranking.positive) - positives
    for size in sizes:
        yield [
            BandCounts(
                draw_counts(counts.positives, positives, size),
                draw_counts(counts.negatives, negatives, size),
                counts.flagged_band_count,
            )
        ]


def _resample_pools(
    rankings: list[Ranking], clusters: Indices | None, sizes: list[int], rng: np.random.Generator
) -> Iterator[list[BandCounts]]:
    """Resample whole units, in two strata: those that hold a positive and those that do not."""
    positive = rankings[0].positive
    units = np.arange(len(positive)) if clusters is None else clusters
    pools, strata = _partition_into_pools(np.bincount(units, positive) > 0, rng)
    row_pools = pools[units]
    tables = [
        [_build_pool_map(ranking, rows, row_pools, sum(strata)) for rows in (positive, ~positive)]
        for ranking in rankings
    ]
    has_negative = np.bincount(row_pools, ~positive) > 0
    for size in sizes:
        pool_counts = np.hstack([_draw_pool_counts(count, size, rng) for count in strata]).astype(np.float64)
        pool_counts = pool_counts[pool_counts @ has_negative > 0]  # no metric is defined without a negative
        yield [
            BandCounts(true_positives(pool_counts), false_positives(pool_counts), ranking.flagged_band_count)
            for ranking, (true_positives, false_positives) in zip(rankings, tables, strict=True)
        ]


def _draw_pool_counts(pools: int, resamples: int, rng: np.random.Generator) -> Indices:
    drawn = rng.integers(pools, size=(resamples, pools)) + pools * np.arange(resamples)[:, None]
    return np.bincount(drawn.ravel(), minlength=resamples * pools).reshape(resamples, pools)


def _partition_into_pools(has_positive: NDArray[np.bool_], rng: np.random.Generator) -> tuple[Indices, list[int]]:
    """Each unit's pool, and the number of pools in each stratum. Random pools of independent units are independent."""
    pools = np.empty(len(has_positive), dtype=np.intp)
    strata: list[int] = []
    for members in (np.flatnonzero(has_positive), np.flatnonzero(~has_positive)):
        if members.size:
            pools[members] = sum(strata) + rng.permutation(members.size) % MAX_POOLS
            strata.append(min(members.size, MAX_POOLS))
    return pools, strata


def _build_pool_map(
    ranking: Ranking, rows: NDArray[np.bool_], row_pools: Indices, pools: int
) -> Callable[[Vector], Vector]:
    """The linear map from how often each pool is drawn to the weight of these rows in each band."""
    from scipy.sparse import csr_array

    bands = len(ranking.counts.positives)
    table: Any = csr_array((ranking.weights[rows], (row_pools[rows], ranking.bands[rows])), shape=(pools, bands))
    used_pools, used_bands = np.flatnonzero(np.diff(table.indptr)), np.unique(table.indices)
    table = table[used_pools][:, used_bands]
    if table.nnz > 0.05 * used_pools.size * used_bands.size:  # from here a dense product is quicker
        table = table.toarray()

    def apply_map(pool_counts: Vector) -> Vector:
        weights = np.zeros((len(pool_counts), bands))
        weights[:, used_bands] = pool_counts[:, used_pools] @ table
        return weights

    return apply_map

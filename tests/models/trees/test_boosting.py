"""Bins, forests and leaf sums, against direct reference computations."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from dpxfin.datasets.features import histograms
from dpxfin.datasets.features.extraction import MISSING
from dpxfin.models.trees import growing
from dpxfin.models.trees.bins import MAX_BINS, Bins, choose_candidate_edges
from dpxfin.models.trees.forest import TREE_SIZE, Forest
from dpxfin.models.trees.sums import BoostedRows, tabulate_row_contributions
from dpxfin.spec import verifies

STARTS = np.arange(9, dtype=np.float32)
INPUTS = [growing.SplitInput(Bins(STARTS, STARTS + 1, np.full(10, 0.1)), ordered) for ordered in (True, True, False)]


def draw_forest(rng, tree_count, scale=1.0):
    shapes = growing.draw_structures(INPUTS, np.ones(3), tree_count, 1e6, rng)
    return replace(shapes, leaves=rng.normal(0, scale, (tree_count, MAX_BINS)).clip(-1e3, 1e3))


def draw_rows(rng, rows):
    return rng.integers(10, size=(3, rows)).astype(np.uint8), rng.random(rows) < 0.3


def find_leaf(forest, tree, row):
    return sum(
        int(forest.branches[tree, level, row[input_index]]) for level, input_index in enumerate(forest.inputs[tree])
    )


@verifies("TRE-1")
def test_compute_codes_maps_values_outside_all_bins_to_zero():
    bins = Bins(np.float32([2, 3, 7]), np.float32([3, 4, 8]), np.full(4, 0.25))
    assert bins.compute_codes(np.float32([MISSING, 1, 2, 2.5, 3, 4, 7, 8, 1e29, np.nan])).tolist() == [
        *(0, 0, 1, 1, 2),
        *(0, 3, 0, 0, 0),
    ]


@verifies("TRE-1")
def test_candidate_edges_cover_thin_tail_beyond_spike_at_zero():
    rng = np.random.default_rng(0)
    values = np.append(np.zeros(19_400), rng.lognormal(8, 0.7, 600)).astype(np.float32)[:, None]

    def query_histogram(edges):
        return histograms.Histogram(
            edges, histograms.compute_histograms(values, {0: edges}) + rng.normal(0, 20, len(edges) + 1), 20
        )

    columns = [histograms.Column(name="gain", kind="number")]
    octaves = query_histogram(histograms.choose_stage_edges(columns, {}, 0, len(values))[0])
    fine = query_histogram(histograms.choose_stage_edges(columns, {0: octaves}, 1, len(values))[0])
    edges = choose_candidate_edges(octaves, fine, len(values))
    assert len(edges) < MAX_BINS and ((edges > 1000) & (edges < 10_000)).sum() >= 3


@verifies("TRE-2")
def test_compute_margins_equals_tree_traversal():
    rng = np.random.default_rng(0)
    forest, (codes, _) = Forest.from_flat(draw_forest(rng, 40).to_flat(), 3), draw_rows(rng, 50)
    expected = [sum(forest.leaves[tree, find_leaf(forest, tree, row)] for tree in range(40)) for row in codes.T]
    assert (forest.inputs[:, 0] != forest.inputs[:, 1]).any()
    assert_allclose(forest.compute_margins(codes), expected, atol=1e-12)


@verifies("TRE-3")
def test_row_pairs_have_norm_at_most_one_in_exact_arithmetic():
    squares = [Fraction(g) ** 2 + Fraction(h) ** 2 for g, h in tabulate_row_contributions().reshape(2, -1).T.tolist()]
    assert 0.9999 < max(squares) <= 1
    assert_array_equal(tabulate_row_contributions() * 2**20, np.rint(tabulate_row_contributions() * 2**20))


@verifies("TRE-3")
def test_gradient_is_unbiased_and_hessian_is_its_slope():
    (negative, positive), (hessian, _) = tabulate_row_contributions()
    probability = expit(np.linspace(-16, 16, len(hessian)))
    assert_allclose((1 - probability) * negative + probability * positive, 0, atol=2e-6)
    slope = (1 - probability) * np.gradient(negative, 1 / 64) + probability * np.gradient(positive, 1 / 64)
    assert_allclose(hessian, slope, atol=0.003)


@verifies("TRE-4")
@pytest.mark.parametrize("scale", [0.0, 1.0, 1e3])
def test_leaf_sums_have_unit_sensitivity_per_tree(scale):
    rng = np.random.default_rng(1)
    flat, (codes, labels) = draw_forest(rng, 24, scale).to_flat(), draw_rows(rng, 300)
    full_sums = BoostedRows(codes, labels).compute_leaf_sums(flat, 8)
    for row in range(0, 300, 10):
        changes = full_sums - BoostedRows(np.delete(codes, row, axis=1), np.delete(labels, row)).compute_leaf_sums(
            flat, 8
        )
        assert (changes.any(axis=1).sum(axis=1) <= 1).all() and ((changes**2).sum(axis=(1, 2)) <= 1).all()
        assert_array_equal(changes, BoostedRows(codes[:, [row]], labels[[row]]).compute_leaf_sums(flat, 8))


def test_leaf_sums_do_not_depend_on_cached_margins():
    rng = np.random.default_rng(2)
    rows, flat = draw_rows(rng, 200), draw_forest(rng, 30).to_flat()
    cached_rows = BoostedRows(*rows)
    invalid_request = np.concatenate([np.full(TREE_SIZE, np.nan), flat])
    for request in (flat[: 10 * TREE_SIZE], flat, flat[: 12 * TREE_SIZE], draw_forest(rng, 20).to_flat(), flat):
        assert_array_equal(cached_rows.compute_leaf_sums(request, 4), BoostedRows(*rows).compute_leaf_sums(request, 4))
        with pytest.raises(ValueError, match="finite"):
            cached_rows.compute_leaf_sums(invalid_request, 4)


@verifies("TRE-5")
def test_draw_shapes_follows_input_weights_and_signal_to_noise():
    rng = np.random.default_rng(3)
    clear, noisy = (
        growing.draw_structures(INPUTS, np.array([6.0, 3, 1]), 200, signal_to_noise, rng)
        for signal_to_noise in (1e6, 1e-3)
    )
    assert np.bincount(clear.inputs[:, 0]).tolist() == [120, 60, 20]
    assert (clear.inputs[:, 0] != clear.inputs[:, 1]).sum() > 50 and not noisy.branches[:, 1].any()
    on_numbers = clear.branches[clear.inputs[:, 0] < 2, 0].astype(int)
    assert (np.diff(on_numbers) >= 0).all() and (on_numbers[:, 0] != on_numbers[:, 1]).all()  # missing stands alone


@verifies("TRE-6")
def test_newton_steps_reach_log_odds_and_shrink_with_noise():
    codes = np.repeat(np.uint8([1, 2]), 1000)[None]
    labels = np.concatenate([np.arange(1000) < 100, np.arange(1000) < 700])
    shape = growing.draw_structures(INPUTS[2:], np.ones(1), 1, 1.0, np.random.default_rng(0))
    rows, flat, steps = BoostedRows(codes, labels), np.empty(0), []
    for _ in range(30):
        sums = rows.compute_leaf_sums(np.append(flat, shape.to_flat()), 1)
        steps.append([growing.fit_newton_leaves(shape, sums, noise_std, 0.5) for noise_std in (0, 1000)])
        flat = np.append(flat, steps[-1][0].to_flat())
    assert_allclose(expit(Forest.from_flat(flat, 1).compute_margins(codes[:, [0, -1]])), [0.1, 0.7], atol=0.005)
    assert abs(steps[0][1].leaves[0, 1]) < 0.6 * abs(steps[0][0].leaves[0, 1])

"""Attributions against Shapley's definition, written out, and against the shap package's TreeSHAP."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2
from torch import nn

from dpxfin.accounting import Ledger, gaussian_noise_std
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.schema import Column, Schema
from dpxfin.mechanisms import NoiseSource, new_key
from dpxfin.models.detector import Detector
from dpxfin.models.explanations.coalitions import sample_coalitions
from dpxfin.models.explanations.cohort import release_importance, sum_clipped_attributions
from dpxfin.models.explanations.shapley import create_explainer
from dpxfin.models.sgd.network import Network
from dpxfin.models.trees import growing
from dpxfin.models.trees.bins import MAX_BINS, Bins, compute_bin_codes, compute_bin_fractions
from dpxfin.spec import verifies


def build_schema(inputs):
    return Schema(layout="table", label="y", columns=tuple(Column(name=f"x{i}", kind="number") for i in range(inputs)))


def build_network(inputs, hidden, rng):
    """Two features of each input, in mixed order. One more input has no features."""
    sources = rng.permutation(np.arange(inputs).repeat(2))
    shapes = np.broadcast_arrays(rng.normal(size=len(sources)), 1, 9, rng.random(len(sources)), 0.7)
    parameters = rng.normal(0, 0.5, Network(len(sources), hidden).size)
    return Detector(build_schema(inputs + 1), Encoding(sources, np.float32(shapes)), hidden, parameters, -3.0)


def build_forest(inputs, count, rng):
    starts, fractions = np.tile([-1.0, 0, 1], inputs), rng.dirichlet(np.ones(4), inputs)[:, 1:].ravel()
    shapes = np.float32(np.broadcast_arrays(starts, 1, starts + 1, fractions, 1))
    encoding = Encoding(np.arange(inputs).repeat(3), shapes)
    splittable = [growing.SplitInput(Bins.from_encoding(encoding, index), index % 2 == 0) for index in range(inputs)]
    forest = growing.draw_structures(splittable, np.ones(inputs), count, 1e6, rng)
    flat = replace(forest, leaves=rng.normal(size=(count, MAX_BINS))).to_flat()
    return Detector(build_schema(inputs), encoding, (), flat, -3.0, trees=True)


def compute_shapley_by_definition(players, compute_coalition_margins):
    """`compute_coalition_margins` maps coalitions [coalitions, players] to their margins."""
    members = np.array(list(product([False, True], repeat=players)))
    margins, sizes = compute_coalition_margins(members), members.sum(axis=1)
    weights = np.array([1 / (players * math.comb(players - 1, size)) for size in range(players)])
    return [
        weights[sizes[~inside]] @ (margins[inside] - margins[~inside])  # the two halves are in the same order
        for inside in members.T
    ]


def compute_network_shapley(detector, values):
    sources = detector.encoding.sources
    return [
        compute_shapley_by_definition(
            values.shape[1], lambda members, row=row: detector.model.forward(members[:, sources] * row)
        )
        for row in detector.encoding.compute_features(values)
    ]


@verifies("EXP-1", "EXP-2")
@pytest.mark.parametrize("hidden", [(), (6,), (5, 4, 3)])
@pytest.mark.parametrize("inputs", [1, 2, 5, 10])
def test_small_network_gets_exact_shapley_values(inputs, hidden):
    rng = np.random.default_rng(inputs)
    detector, values = build_network(inputs, hidden, rng), rng.normal(size=(5, inputs + 1)).astype(np.float32)
    explainer = create_explainer(detector)
    assert explainer.exact and not explainer.compute_attributions(values)[:, -1].any()
    assert_allclose(explainer.compute_attributions(values), compute_network_shapley(detector, values), atol=1e-10)
    assert_allclose(
        explainer.base + explainer.compute_attributions(values).sum(axis=1),
        detector.compute_margins(values),
        atol=1e-10,
    )


@verifies("EXP-1")
def test_custom_module_is_explained_as_black_box():
    def build_module(inputs):
        return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, 1))

    rng = np.random.default_rng(0)
    detector, values = (
        replace(build_network(3, (4,), rng), hidden=None, module=build_module),
        np.float32(rng.normal(size=(4, 4))),
    )
    assert_allclose(
        create_explainer(detector).compute_attributions(values), compute_network_shapley(detector, values), atol=1e-5
    )


@verifies("EXP-2")
def test_sampled_coalitions_approximate_shapley_values_and_sum_to_margin():
    rng = np.random.default_rng(0)
    detector, values = build_network(13, (16,), rng), rng.normal(size=(8, 14)).astype(np.float32)
    explainer, expected = create_explainer(detector), np.array(compute_network_shapley(detector, values))
    actual = explainer.compute_attributions(values)
    assert not explainer.exact and 0 < np.linalg.norm(actual - expected) < 0.04 * np.linalg.norm(expected)
    assert_allclose(explainer.base + actual.sum(axis=1), detector.compute_margins(values), atol=1e-10)
    assert_allclose(create_explainer(detector).compute_attributions(values[3:4]), actual[3:4], atol=1e-12)


@verifies("EXP-2")
def test_sampled_coalitions_are_exact_for_pairwise_interactions():
    rng = np.random.default_rng(0)
    coalitions, pairs = sample_coalitions(60, rng), rng.normal(size=(60, 60))
    margins = 5 + ((coalitions.members @ pairs) * coalitions.members).sum(axis=1)
    assert_allclose(margins @ coalitions.to_values, (pairs + pairs.T).sum(axis=0) / 2, atol=1e-9)


@verifies("EXP-3")
def test_forest_gets_exact_shapley_values_over_released_fractions():
    rng = np.random.default_rng(0)
    detector, values = build_forest(4, 500, rng), rng.normal(size=(6, 4)).astype(np.float32)
    background = np.array(list(product(range(4), repeat=4)), dtype=np.uint8)
    weights = np.take_along_axis(compute_bin_fractions(detector.encoding, 4).T, background.astype(int), axis=0).prod(
        axis=1
    )

    def compute_coalition_margins(members, row):
        return np.array(
            [
                weights @ detector.model.forest.compute_margins(np.where(coalition, row, background).T)
                for coalition in members
            ]
        )

    expected = [
        compute_shapley_by_definition(4, lambda coalition, row=row: compute_coalition_margins(coalition, row))
        for row in compute_bin_codes(values, detector.encoding).T
    ]
    explainer = create_explainer(detector)
    assert_allclose(explainer.compute_attributions(values), expected, atol=1e-10)
    assert_allclose(
        explainer.base + explainer.compute_attributions(values).sum(axis=1),
        detector.compute_margins(values),
        atol=1e-10,
    )


@verifies("EXP-4")
@pytest.mark.parametrize(
    ("input_count", "hidden"), [(12, ()), (1, (1,)), (5, (7,)), (9, (16,)), (13, (5, 4)), (4, None), (12, "trees")]
)
def test_attributions_do_not_depend_on_other_rows_bit_for_bit(input_count, hidden):
    rng = np.random.default_rng(0)
    if hidden == "trees":
        detector = build_forest(input_count, 40, rng)
    elif hidden is None:
        detector = replace(
            build_network(input_count, (4,), rng),
            hidden=None,
            module=lambda width: nn.Sequential(nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 1)),
        )
    else:
        detector = build_network(input_count, hidden, rng)
    values = rng.normal(size=(67, len(detector.schema.columns))).astype(np.float32)
    attribute = create_explainer(detector).compute_attributions
    expected = np.vstack([attribute(row[None]) for row in values])
    for start in range(5):
        assert_array_equal(attribute(values[start:]), expected[start:])


def convert_to_binary_tree(forest, tree, fractions):
    """The same tree as plain threshold splits on bin numbers, with covers from the bin fractions."""
    nodes = []

    def add_node(ranges):
        index, open_inputs = len(nodes), [input_index for input_index, (low, high) in ranges.items() if low < high]
        cover = math.prod(fractions[input_index, low : high + 1].sum() for input_index, (low, high) in ranges.items())
        leaf = sum(
            forest.branches[tree, level, ranges[input_index][0]]
            for level, input_index in enumerate(forest.inputs[tree])
        )
        nodes.append([-1, -1, -1, 0.0, forest.leaves[tree, leaf], cover])
        for input_index in open_inputs[:1]:
            low, high = ranges[input_index]
            nodes[index][:4] = (
                add_node({**ranges, input_index: (low, low)}),
                add_node({**ranges, input_index: (low + 1, high)}),
                input_index,
                low + 0.5,
            )
        return index

    add_node(dict.fromkeys(forest.inputs[tree].tolist(), (0, 3)))
    left, right, features, thresholds, leaves, covers = map(np.array, zip(*nodes, strict=True))
    children = {"children_left": left, "children_right": right, "children_default": left}
    return (
        children
        | {"features": features, "thresholds": thresholds, "values": leaves[:, None]}
        | {"node_sample_weight": covers}
    )


@verifies("EXP-3")
def test_forest_attributions_equal_treeshap():
    shap = pytest.importorskip("shap")
    rng = np.random.default_rng(1)
    detector, values = build_forest(5, 60, rng), rng.normal(size=(40, 5)).astype(np.float32)
    model = {
        "trees": [
            convert_to_binary_tree(detector.model.forest, tree, compute_bin_fractions(detector.encoding, 5))
            for tree in range(60)
        ]
    }
    oracle = shap.TreeExplainer(model).shap_values(compute_bin_codes(values, detector.encoding).T.astype(float))
    assert_allclose(create_explainer(detector).compute_attributions(values), oracle, atol=1e-6)


@verifies("EXP-4")
@pytest.mark.parametrize("size", [1e-3, 3.0, 1e300, np.inf, np.nan])
def test_cohort_sum_has_sensitivity_clip_norm(size):
    rng = np.random.default_rng(0)
    rows, extra = rng.normal(size=(500, 7)), size * rng.normal(size=(1, 7))
    move = (
        sum_clipped_attributions([rows[:99], extra, rows[99:]], 2.0).values
        - sum_clipped_attributions([rows], 2.0).values
    )
    assert_array_equal(move, sum_clipped_attributions([extra], 2.0).values)
    assert np.linalg.norm(move) <= 1
    assert (np.linalg.norm(move) > 0.999) == (size in (3.0, 1e300))


@verifies("EXP-4")
def test_cohort_noise_std_is_multiplier_times_clip_norm():
    """The band holds a true deviation with probability 1 - 1e-6, and rejects one that is 10% off."""
    zeros, source = sum_clipped_attributions([np.zeros((1, 8000))], 2.0), NoiseSource(new_key(0))
    noise = release_importance(zeros, Ledger(None, "cohort"), source, epsilon=1.0, delta=1e-8).importance
    stds = 2 * gaussian_noise_std(epsilon=1.0, delta=1e-8, sensitivity=1.0) * np.array([0.9, 1, 1.1])
    low, high = chi2.ppf([5e-7, 1 - 5e-7], len(noise))
    assert [low < np.sum((noise / std) ** 2) < high for std in stds] == [False, True, False]

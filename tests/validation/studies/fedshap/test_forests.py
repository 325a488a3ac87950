from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dpxfin.spec import verifies

pytest.importorskip("xgboost")
pytest.importorskip("optuna")

from dpxfin.validation.studies.fedshap.forests import (
    XGBoostForest,
    merge_forests,
    predict_margins,
    train_booster,
    train_forest,
)
from dpxfin.validation.studies.fedshap.settings import FULL_SIZES
from dpxfin.validation.studies.fedshap.treeshap import compute_tree_shap


def generate_rows(row_count, feature_count, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(row_count, feature_count)).astype(np.float32)
    labels = rng.normal(rows[:, 0] * rows[:, 1] + rows[:, 2], 2) > 1
    rows[rng.random(rows.shape) < 0.1] = np.nan
    return rows, labels


@verifies("SHP-5")
def test_tree_shap_sums_to_margin_and_equals_xgboost_on_deep_forest():
    rows, labels = generate_rows(500, 12)
    booster = train_booster(FULL_SIZES.bank_hyperparameters, rows[:400], labels[:400])
    forest = XGBoostForest.from_booster(booster)
    assert len(forest.trees) == 500
    values, base_value = compute_tree_shap(forest, rows)
    # XGBoost's float32 margin, near ±16 here, drops the last trees' tiny leaves.
    assert_allclose(values.sum(axis=1) + base_value, predict_margins(booster, rows), atol=1e-3)
    assert_allclose(
        np.column_stack([values, np.full(500, base_value)])[::25], forest.predict_contributions(rows[::25]), atol=1e-3
    )


@verifies("SHP-5")
def test_tree_shap_equals_mean_over_feature_permutations():
    rows, labels = generate_rows(200, 4)
    forest = train_forest({"n_estimators": 1, "max_depth": 6}, rows, labels)
    (tree,), row = forest.trees, rows[np.isfinite(rows).all(axis=1)][0]

    def compute_expectation(known, node=0):
        children = [tree.left[node], tree.right[node]]
        if children[0] < 0:
            return tree.values[node]
        if tree.feature[node] in known:
            return compute_expectation(known, children[int(row[tree.feature[node]] >= tree.threshold[node])])
        return np.average([compute_expectation(known, child) for child in children], weights=tree.cover[children])

    gains = np.zeros(4)
    for order in permutations(range(4)):
        gains[list(order)] += np.diff([compute_expectation(order[:count]) for count in range(5)]) / 24
    assert np.abs(gains).min() > 0
    assert_allclose(compute_tree_shap(forest, row[None])[0][0], gains, atol=1e-6)


@verifies("SHP-4")
def test_merge_forests_keeps_all_trees_and_averages_margins():
    boosters = [train_booster({"n_estimators": 3, "max_depth": 4}, *generate_rows(150, 5, seed)) for seed in range(3)]
    banks, (rows, _) = [*map(XGBoostForest.from_booster, boosters)], generate_rows(50, 5, seed=9)
    merged = merge_forests(banks)
    assert len({bank.base_margin for bank in banks}) == 3
    assert len(merged.booster.get_dump()) == 9
    assert_allclose(
        predict_margins(merged.booster, rows),
        np.mean([predict_margins(booster, rows) for booster in boosters], axis=0),
        atol=1e-6,
    )
    bank_attributions = [compute_tree_shap(bank, rows)[0] for bank in banks]
    assert_allclose(merged.predict_contributions(rows)[:, :-1], np.mean(bank_attributions, axis=0), atol=1e-6)


@verifies("SHP-8")
def test_replace_leaves_changes_margins_and_attributions():
    rows, labels = generate_rows(200, 5)
    forest = train_forest({"n_estimators": 4, "max_depth": 5}, rows, labels)
    leaves = np.random.default_rng(1).normal(size=len(forest.leaves))
    changed, expected = (
        forest.replace_leaves(leaves),
        leaves[forest.find_leaf_indices(rows)].sum(axis=1) + forest.base_margin,
    )
    values, base_value = compute_tree_shap(changed, rows)
    assert_allclose(predict_margins(changed.booster, rows), expected, atol=1e-5)
    assert_allclose(values.sum(axis=1) + base_value, expected, atol=1e-5)


@verifies("SHP-12")
def test_removing_one_training_row_changes_every_attribution_vector():
    rows, labels = generate_rows(200, 5)
    parameters = {"n_estimators": 10, "max_depth": 4}
    with_row, without_row = (
        compute_tree_shap(train_forest(parameters, rows[start:], labels[start:]), rows)[0] for start in (0, 1)
    )
    assert np.abs(with_row - without_row).max(axis=1).min() > 1e-4

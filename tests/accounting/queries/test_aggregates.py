import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.accounting import BudgetExceeded, Ledger, epsilon_of, parse_ledger
from dpxfin.accounting.queries import ClippedSum, Count, Histogram, PrivacyBudget
from dpxfin.spec import verifies

HUGE_EPSILON = 1e8  # Gaussian noise is then below 1e-4 of the sensitivity
both_noises = pytest.mark.parametrize("delta", [0, 1e-8], ids=["laplace", "gaussian"])
each_query = pytest.mark.parametrize(
    ("query_type", "options", "values"),
    [(ClippedSum, {"clip_norm": 1}, [0.5]), (Count, {}, [True]), (Histogram, {"categories": ["a"]}, ["a"])],
)


@verifies("QRY-1", "QRY-2")
@pytest.mark.parametrize(("delta", "expected"), [(0, [1 + 15 / 7, 1 + 20 / 7 - 5]), (1e-8, [4, 0])])
def test_clipped_sum_clips_in_the_norm_of_its_noise(budget, delta, expected):
    query = ClippedSum(clip_norm=5, dimension=2, epsilon=HUGE_EPSILON, delta=delta)
    values = [[1, 1], [30, 40], [0, -1e300], [math.nan, 1], [math.inf, 1]]
    assert_allclose(query.release(values, budget=budget), expected, atol=0.01)
    assert 5 <= query.sensitivity < 5.0001


@verifies("QRY-1", "QRY-2")
@both_noises
def test_clipped_sum_clips_each_units_total(budget, delta):
    query = ClippedSum(clip_norm=10, epsilon=HUGE_EPSILON, delta=delta)
    actual = query.release([8, 8, 3, math.nan, 2], unit_ids=[1, 1, "1", "1", 2.5], budget=budget)
    assert_allclose(actual, [10 + 3 + 2], atol=0.02)


@verifies("QRY-4")
@both_noises
def test_count_keeps_a_units_first_matching_rows(budget, delta):
    query = Count(epsilon=HUGE_EPSILON, delta=delta, max_rows_per_unit=2)
    assert query.release([False, False, True, True, True, True], unit_ids=list("aaaaab"), budget=budget) == 3


@verifies("QRY-4")
@both_noises
def test_histogram_counts_public_bins_only(budget, delta):
    by_category = Histogram(categories=["b", "a", 3], epsilon=HUGE_EPSILON, delta=delta)
    assert_array_equal(by_category.release(pd.Series(["a", "z", None, "a", 3, pd.NA]), budget=budget), [0, 2, 1])
    by_edges = Histogram(edges=[0, 1, 5], epsilon=HUGE_EPSILON, delta=delta)
    assert_array_equal(by_edges.release([-1, 0, 0.9, 1, 5, 5.1, math.nan, 4], budget=budget), [2, 3])


@verifies("QRY-4")
def test_removing_any_unit_moves_histogram_by_at_most_the_sensitivity(budget):
    values, unit_ids = np.random.default_rng(0).integers(6, size=(2, 80))
    query = Histogram(categories=range(4), epsilon=HUGE_EPSILON, max_rows_per_unit=3)
    counts = query.release(values, unit_ids=unit_ids, budget=budget)
    for is_kept in (unit_ids != unit for unit in range(6)):
        remaining = query.release(values[is_kept], unit_ids=unit_ids[is_kept], budget=budget)
        assert np.abs(counts - remaining).sum() == query.sensitivity == 3


@verifies("QRY-1", "QRY-2", "QRY-4")
@pytest.mark.parametrize(("delta", "expected_std"), [(0, 4 * 2**0.5), (1e-5, 4 * 3.7306)])
def test_noise_matches_sensitivity_and_event(budget, delta, expected_std):
    """The tolerance is 8 standard errors, so the test fails by chance with a probability below 1e-12."""
    for query, unit_ids in (
        (ClippedSum(clip_norm=4, dimension=100_000, epsilon=1, delta=delta), None),
        (Histogram(categories=range(100_000), max_rows_per_unit=4, epsilon=1, delta=delta), []),
    ):
        assert query.noise_std == pytest.approx(expected_std, rel=0.005)
        assert query.release([], unit_ids=unit_ids, budget=budget).std() == pytest.approx(query.noise_std, rel=0.03)
        assert 0.9999 < epsilon_of([query.event], delta=delta or 1e-300).epsilon <= 1


@verifies("QRY-5")
@both_noises
@each_query
def test_each_release_is_charged_until_the_limit(tmp_path, query_type, options, values, delta):
    budget, query = (
        PrivacyBudget(tmp_path / "t.jsonl", epsilon=0.1, delta=delta),
        query_type(epsilon=0.1, delta=delta, **options),
    )
    query.release(values, budget=budget)
    with pytest.raises(BudgetExceeded):
        query.release(values, budget=budget)
    (charges,) = parse_ledger(budget.path.read_text(), source="ledger").charges.values()
    assert [charge.event for charge in charges.values()] == [query.event]


@verifies("QRY-5")
@each_query
def test_nothing_is_returned_if_the_ledger_cannot_be_written(budget, monkeypatch, query_type, options, values):
    def fail_write(*_, **__):
        raise OSError("disk full")

    monkeypatch.setattr(Ledger, "reserve", fail_write)
    with pytest.raises(OSError, match="disk full"):
        query_type(epsilon=1, **options).release(values, budget=budget)


@pytest.mark.parametrize(
    ("query_type", "options", "message"),
    [
        (Count, {"epsilon": math.nan}, "epsilon"),
        (Count, {"epsilon": 1e-9}, "epsilon must be at least"),
        (Count, {"delta": 1}, "delta"),
        (Count, {"max_rows_per_unit": 0}, "max_rows_per_unit"),
        (Count, {"max_rows_per_unit": 10**10}, "max_rows_per_unit"),
        (ClippedSum, {"clip_norm": 0}, "clip_norm"),
        (ClippedSum, {"clip_norm": 1e200, "delta": 1e-8}, "clip_norm"),
        (ClippedSum, {"clip_norm": 1, "dimension": 10**8}, "dimension"),
        (Histogram, {}, "exactly one"),
        (Histogram, {"categories": "abc"}, "categories"),
        (Histogram, {"categories": [1, 1.0]}, "distinct"),
        (Histogram, {"categories": [math.nan]}, "missing"),
        (Histogram, {"edges": [1, 1]}, "increasing"),
    ],
)
def test_invalid_parameters_are_rejected_on_construction(query_type, options, message):
    with pytest.raises(ValueError, match=message):
        query_type(**{"epsilon": 1, **options})


@pytest.mark.parametrize(
    ("query", "values", "unit_ids", "message"),
    [
        (ClippedSum(clip_norm=1, epsilon=1), [[1, 2]], None, "shape"),
        (ClippedSum(clip_norm=1, epsilon=1), ["a"], None, "real"),
        (ClippedSum(clip_norm=1, epsilon=1), [1, 2], ["a"], "one id for each row"),
        (ClippedSum(clip_norm=1, epsilon=1), [1, 2], [1, math.nan], "missing"),
        (Count(epsilon=1), [True, True], pd.array(["a", None]), "missing"),
        (Count(epsilon=1), [3, 4], None, "boolean"),
        (Count(epsilon=1, max_rows_per_unit=2), [True], None, "unit_ids"),
        (Histogram(categories=[1], epsilon=1), [[1], [1]], None, "one-dimensional"),
        (Histogram(edges=[0, 1], epsilon=1), [[1], [1]], None, "one-dimensional"),
    ],
)
def test_invalid_rows_are_rejected_without_a_charge(budget, query, values, unit_ids, message):
    with pytest.raises(ValueError, match=message):
        query.release(values, unit_ids=unit_ids, budget=budget)
    assert budget.read_total().run_count == 0

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from dpxfin.spec import verifies
from dpxfin.validation.statistics import Samples, equivalence, equivalences, holm

FIRST, SECOND = stats.zscore(np.random.default_rng(0).normal(size=(2, 20)), axis=1)


@verifies("STA-10")
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("gap", "margin", "verdict"),
    [(0, 1, "equivalent"), (2, 4, "equivalent"), (0, 0.1, "inconclusive"), (2, 1, "different"), (-2, 1, "different")],
)
def test_verdicts_match_scipy_one_sided_tests(gap, margin, verdict, paired):
    def compute_p_value(bound, side):
        if paired:
            return stats.ttest_rel(FIRST + gap - bound, SECOND, alternative=side).pvalue
        return stats.ttest_ind(FIRST + gap - bound, SECOND, equal_var=False, alternative=side).pvalue

    result = equivalence(FIRST + gap, SECOND, margin=margin, paired=paired, rng=0)
    assert result.verdict == verdict
    assert result.difference.low < gap < result.difference.high
    assert result.p_equivalent == pytest.approx(
        max(compute_p_value(-margin, "greater"), compute_p_value(margin, "less"))
    )
    assert result.p_different == pytest.approx(
        min(1, 2 * compute_p_value(-margin, "less"), 2 * compute_p_value(margin, "greater"))
    )


@verifies("STA-10")
def test_family_correction_overturns_borderline_pass():
    samples = Samples(FIRST, SECOND, margin=0.6)
    assert equivalences({"alone": samples})["alone"].verdict == "equivalent"
    assert {result.verdict for result in equivalences(dict.fromkeys("abc", samples)).values()} == {"inconclusive"}


@pytest.mark.filterwarnings("error")
def test_runs_without_variance_are_compared_directly():
    assert equivalence(FIRST, FIRST, margin=1e-9, paired=True).verdict == "equivalent"
    assert equivalence([1, 1], [2, 2], margin=0.5).verdict == "different"


@verifies("STA-11")
def test_holm_equals_statsmodels():
    compute_p_values = np.random.default_rng(0).random(30) ** 4
    np.testing.assert_allclose(holm(compute_p_values), multipletests(compute_p_values, method="holm")[1])


@pytest.mark.parametrize(("first", "margin", "message"), [([1, 2], 0, "margin is 0"), ([1], 1, "at least 2 runs")])
def test_equivalence_names_invalid_argument(first, margin, message):
    with pytest.raises(ValueError, match=message):
        equivalence(first, [1, 2], margin=margin)

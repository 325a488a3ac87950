from dpxfin.spec import verifies
from dpxfin.validation.studies.claims import judge_all_within, judge_any_above


@verifies("REP-9")
def test_judge_all_within_and_any_above_decide_by_intervals():
    above, below, uncertain = [1.0, 1.1, 0.9], [-1.0, -1.1, -0.9], [1.0, -0.5, 2.0]
    verdicts = [
        judge_all_within(samples, low=0) for samples in ([above, above], [above, below], [above, uncertain], [5])
    ]
    assert verdicts == ["held", "did not hold", "inconclusive", "inconclusive"]
    verdicts = [judge_any_above(samples, 0) for samples in ([above, below], [below, below], [below, uncertain])]
    assert verdicts == ["held", "did not hold", "inconclusive"]
    marginal = [-1.0, -1.3, -0.7]  # significant alone, but not after the correction for six means
    assert [judge_all_within([marginal] + [above] * count, low=0) for count in (0, 5)] == [
        "did not hold",
        "inconclusive",
    ]

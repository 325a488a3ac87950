from dpxfin.spec import verifies
from dpxfin.validation.studies.cross_bank.accounting import recompute_published_epsilons


@verifies("XBK-11")
def test_recomputed_epsilons_match_published_values():
    comparisons = recompute_published_epsilons()
    assert [round(comparison.ours, 1) for comparison in comparisons[:4]] == [195.4, 468.4, 74.7, 69.5]
    assert [comparison.agrees for comparison in comparisons] == [True, True, True, None, None]

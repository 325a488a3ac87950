"""The claims of DPxFin's Table 3."""

from collections.abc import Sequence

import numpy as np

from dpxfin.validation.studies.claims import Claim, format_range, judge_above, judge_all_within
from dpxfin.validation.studies.tableak.results import DefenceResult
from dpxfin.validation.studies.tableak.settings import NO_NOISE, TIER_NOISE_FACTORS


def evaluate_claims(defence_results: Sequence[DefenceResult]) -> tuple[Claim, ...]:
    """Evaluate whether an update without noise leaks rows, and whether DPxFin's noise lowers the attack's accuracy.

    Args:
        defence_results: The attack's results, including those without noise and at each of DPxFin's tiers.

    Returns:
        The two claims with their verdicts and evidence.
    """
    results_by_name = {result.guess.name: result for result in defence_results}
    noiseless = results_by_name[NO_NOISE]
    reductions = np.subtract(
        noiseless.guess.batches, [results_by_name[name].guess.batches for name in TIER_NOISE_FACTORS]
    )
    return (
        Claim(
            name="leak-without-noise",
            statement="TabLeak reconstructs rows from an update without noise",
            citation="DPxFin, Table 3",
            verdict=judge_above(noiseless.lift, 0),
            rule="The cell accuracy is above that of the better baseline, paired by batch.",
            evidence=f"Cell accuracy: {noiseless.guess.accuracy.value:.1%}. Lift: {noiseless.lift.value:+.1%}.",
        ),
        Claim(
            name="noise-lowers-accuracy",
            statement="DPxFin's noise lowers TabLeak's accuracy",
            citation="DPxFin, Table 3",
            verdict=judge_all_within(reductions, low=0),
            rule="At all three tiers, the cell accuracy is below that without noise, paired by batch.",
            evidence=f"Reduction in cell accuracy: {format_range(reductions.mean(axis=1), '+.1%')}.",
        ),
    )

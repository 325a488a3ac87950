"""The paper's claims, each evaluated by a rule that is fixed before the experiment runs."""

from functools import partial

import numpy as np

from dpxfin.spec import implements
from dpxfin.validation.studies.claims import Claim, format_mean, format_range, judge_all_within, judge_any_above
from dpxfin.validation.studies.dpxfin_paper.results import DpxfinMeasurements, GridCell
from dpxfin.validation.studies.dpxfin_paper.settings import (
    ACCURACY_TOLERANCE,
    CORRECTED_EPSILON,
    IID_SETTINGS,
    NON_IID_SETTINGS,
    SETTINGS,
    TABLE_4,
)

# The smallest values that round to the paper's "around 3%" and "around 2%".
MIN_LOCAL_GAIN, MIN_HELD_OUT_GAIN = 0.025, 0.015


@implements("REP-9")
def evaluate_claims(measurements: DpxfinMeasurements) -> tuple[Claim, ...]:
    """Evaluate eight claims of the paper.

    Args:
        measurements: The runs of the whole grid.

    Returns:
        The claims with their verdicts and evidence, in display order.
    """
    collect_accuracy = partial(GridCell.collect_printed_metric, name="accuracy")
    differences = np.array([collect_accuracy(cell) - cell.in_paper.accuracy for cell in measurements.cells])
    iid_gains = measurements.compute_gains(collect_accuracy, IID_SETTINGS)
    non_iid_gains = measurements.compute_gains(collect_accuracy, NON_IID_SETTINGS)
    gains = np.concatenate([iid_gains, non_iid_gains])
    non_iid_excess = non_iid_gains.mean(axis=0) - iid_gains.mean(axis=0)
    local_gains = measurements.compute_gains(GridCell.collect_best_local_accuracy, NON_IID_SETTINGS)
    auc_gains = measurements.compute_gains(lambda cell: cell.collect_corrected_metric("auc")).mean(axis=0)

    prevalence = measurements.data.prevalence
    f1_scores = np.array(
        [measurements.get_cell(setting, "dpxfin").collect_minority_f1(prevalence) for setting in SETTINGS]
    )
    min_published_f1 = min(metrics.f1 for metrics in TABLE_4.values())
    adaptive_epsilons = measurements.collect_epsilons("dpxfin")
    fixed_epsilons = measurements.collect_epsilons("dp-fedavg")
    return (
        Claim(
            name="table-4-accuracy",
            statement="The accuracies are those of Table 4",
            citation="Table 4",
            verdict=judge_all_within(differences, -ACCURACY_TOLERANCE, ACCURACY_TOLERANCE),
            rule=f"All {len(differences)} accuracies are within {ACCURACY_TOLERANCE} of the published ones.",
            evidence=f"Measured minus published: {format_range(differences.mean(axis=1))}.",
        ),
        Claim(
            name="consistent-gain",
            statement="At σ = 1, DPxFin is consistently more accurate than DP-FedAvg",
            citation="Section 6.1",
            verdict=judge_all_within(gains, low=0),
            rule="The held-out gain is positive in all six settings.",
            evidence=f"Gains: {format_range(gains.mean(axis=1))}.",
        ),
        Claim(
            name="local-gain",
            statement="On non-IID banks, the gain on local test rows reaches about 3%",
            citation="Section 6.1",
            verdict=judge_any_above(local_gains, MIN_LOCAL_GAIN),
            rule=f"Some non-IID gain is at least {MIN_LOCAL_GAIN}.",
            evidence=f"Gains: {format_range(local_gains.mean(axis=1))}.",
        ),
        Claim(
            name="held-out-gain",
            statement="On non-IID banks, the gain on held-out rows reaches about 2%",
            citation="Table 4",
            verdict=judge_any_above(non_iid_gains, MIN_HELD_OUT_GAIN),
            rule=f"Some non-IID gain is at least {MIN_HELD_OUT_GAIN}.",
            evidence=f"Gains: {format_range(non_iid_gains.mean(axis=1))}.",
        ),
        Claim(
            name="larger-non-iid-gain",
            statement="The gain is larger on non-IID banks",
            citation="Section 6.1",
            verdict=judge_all_within(non_iid_excess, low=0),
            rule="The mean non-IID gain exceeds the mean IID gain.",
            evidence=f"Non-IID minus IID: {format_mean(non_iid_excess)}.",
        ),
        Claim(
            name="strong-detection",
            statement="Detection is strong on every metric",
            citation="Table 4",
            verdict=judge_all_within(f1_scores, low=min_published_f1),
            rule="DPxFin's F1 on laundering, at the real prevalence, is above Table 4's minimum F1 of "
            f"{min_published_f1}.",
            evidence=f"F1 at a prevalence of {prevalence:.2%}: {format_range(f1_scores.mean(axis=1), '.3f')}.",
        ),
        Claim(
            name="adaptive-noise-privacy",
            statement="Adaptive noise enhances privacy",
            citation="Abstract",
            verdict="held" if (adaptive_epsilons <= fixed_epsilons).all() else "did not hold",
            rule="At σ = 1, DPxFin's ε is at most DP-FedAvg's in every setting.",
            evidence=f"ε of DP-SGD alone: {format_range(adaptive_epsilons, '.0f')} for DPxFin, "
            f"{format_range(fixed_epsilons, '.1f')} for DP-FedAvg.",
        ),
        Claim(
            name="privacy-utility-tradeoff",
            statement="DPxFin trades privacy for accuracy better than fixed noise",
            citation="Abstract",
            verdict=judge_all_within(auc_gains, low=0),
            rule="At equal ε, DPxFin's AUC is above DP-FedAvg's on average over the settings.",
            evidence=f"Gain in AUC at ε = {CORRECTED_EPSILON:g}: {format_mean(auc_gains)}.",
        ),
    )

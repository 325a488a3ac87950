"""The paper's claims, each evaluated by a fixed decision rule on the study's measurements.

The rules use RMIA, which needs fewer reference models than LiRA.
"""

from statsmodels.stats.proportion import proportions_ztest

from dpxfin.spec import implements
from dpxfin.validation.notices import NO_GUARANTEE
from dpxfin.validation.studies.claims import Claim, decide_verdict, judge_above, judge_below
from dpxfin.validation.studies.fedshap.comparison import THRESHOLD_ATTACK, ArchitectureComparison
from dpxfin.validation.studies.fedshap.noise import PRINTED_SCALE
from dpxfin.validation.studies.fedshap.results import FedShapMeasurements
from dpxfin.validation.studies.fedshap.settings import (
    CENTRAL,
    EPSILON,
    FEDERATED,
    FEDSHAP,
    LEAF_NOISE,
    PAPER_ATTACK_ROW_COUNT,
    PAPER_METRICS,
    PRINTED,
    PRIVATE_MODELS,
)

_REPRODUCTION_TOLERANCE = 0.05  # a metric within this distance of the paper's counts as reproduced
_NEGLIGIBLE_DIFFERENCE = 0.02


def evaluate_claims(measurements: FedShapMeasurements) -> list[Claim]:
    """Return the paper's 14 claims, each with the verdict that its rule gives on `measurements`."""
    return [
        *_evaluate_federation_claims(measurements.comparisons[PRINTED]),
        *_evaluate_attribution_noise_claims(measurements),
        *_evaluate_leaf_noise_claims(measurements),
    ]


@implements("SHP-14")
def compute_accuracy_p_value(first_accuracy: float, second_accuracy: float, row_count: int) -> float:
    """Test whether two attacks are equally accurate.

    Args:
        first_accuracy: The first attack's accuracy.
        second_accuracy: The second attack's accuracy.
        row_count: Number of test rows of each attack.

    Returns:
        The two-sided p-value of the two-proportion z-test.

    >>> round(compute_accuracy_p_value(0.5158, 0.4975, 1200), 2)
    0.37
    """
    if first_accuracy == second_accuracy:
        return 1.0
    correct_counts = [first_accuracy * row_count, second_accuracy * row_count]
    return float(proportions_ztest(correct_counts, [row_count, row_count])[1])


def _evaluate_federation_claims(comparison: ArchitectureComparison) -> list[Claim]:
    central_auc, federated_auc = (comparison.architectures[name].attacks["RMIA"].auc for name in (CENTRAL, FEDERATED))
    accuracy, spearman = comparison.paper_attacks[CENTRAL].accuracy, comparison.fidelity[FEDERATED].spearman
    min_spearman = PAPER_METRICS[FEDERATED].spearman - _REPRODUCTION_TOLERANCE
    return [
        Claim(
            "explanations-leak",
            "Exact explanations of the baseline reveal its training rows",
            decide_verdict(supported=accuracy.low > 0.5 or central_auc.low > 0.5, refuted=False),
            f"The paper's attack has an accuracy of {accuracy:.1%}, and RMIA's AUC is {central_auc} ({NO_GUARANTEE}).",
            "Either interval lies above 0.5.",
        ),
        Claim(
            "federation-keeps-auprc",
            "Federation preserves the baseline's AUPRC",
            judge_above(comparison.federation_gain, -_NEGLIGIBLE_DIFFERENCE),
            f"Federation changes AUPRC by {comparison.federation_gain:+.3f} ({NO_GUARANTEE}).",
            f"AUPRC decreases by less than {_NEGLIGIBLE_DIFFERENCE}.",
        ),
        Claim(
            "federation-keeps-ranking",
            "Federation preserves the feature ranking",
            decide_verdict(supported=spearman >= min_spearman, refuted=spearman < min_spearman),
            f"The Spearman correlation with the baseline is {spearman:.3f} ({NO_GUARANTEE}).",
            f"The correlation is at least {min_spearman:.2f}.",
        ),
        Claim(
            "federation-leaks-less",
            "Federation alone reduces the leakage",
            decide_verdict(
                supported=federated_auc.high < central_auc.low, refuted=federated_auc.low > central_auc.high
            ),
            f"RMIA's AUC changes from {central_auc} to {federated_auc} ({NO_GUARANTEE}).",
            "The federated interval lies below the baseline's.",
        ),
    ]


def _evaluate_attribution_noise_claims(measurements: FedShapMeasurements) -> list[Claim]:
    comparison, draws = measurements.comparisons[PRINTED], measurements.draws
    release = draws.releases[PRINTED_SCALE]
    epsilon_label = f"true ε {release.epsilon:.2f} per vector"
    exact_attack, noised_attack = comparison.paper_attacks[FEDERATED], comparison.paper_attacks[FEDSHAP]
    p_value = compute_accuracy_p_value(exact_attack.accuracy.value, noised_attack.accuracy.value, exact_attack.tested)
    paper_p_value = compute_accuracy_p_value(
        PAPER_METRICS[FEDERATED].attack_accuracy, PAPER_METRICS[FEDSHAP].attack_accuracy, PAPER_ATTACK_ROW_COUNT
    )
    single, *_, averaged = (result for result in measurements.repeats if result.queries)
    score_auc = comparison.architectures[FEDERATED].attacks["RMIA"].auc
    min_spearman = PAPER_METRICS[FEDSHAP].spearman - _REPRODUCTION_TOLERANCE
    return [
        Claim(
            "nominal-epsilon",
            f"The noised vectors have ε = {EPSILON}",
            decide_verdict(supported=release.epsilon <= EPSILON, refuted=release.epsilon > EPSILON),
            f"With {len(measurements.selection.names)} features the true ε is {release.epsilon:.2f} per vector, and an "
            f"audit gives a lower bound of {draws.audited_epsilon:.2f}.",
            f"The true ε is at most {EPSILON}.",
        ),
        Claim(
            "attack-at-chance",
            "The noise reduces the paper's attack to chance accuracy",
            judge_below(draws.attack_accuracy, 0.5 + _NEGLIGIBLE_DIFFERENCE),
            f"Its mean accuracy over {measurements.sizes.draws} draws is {draws.attack_accuracy:.1%} "
            f"({epsilon_label}).",
            f"The accuracy is below {0.5 + _NEGLIGIBLE_DIFFERENCE:.0%}.",
        ),
        Claim(
            "attack-shows-a-gain",
            "The paper's attack shows that the noise reduces the leakage",
            decide_verdict(
                supported=p_value < 0.05 and noised_attack.leakage < exact_attack.leakage,
                refuted=p_value < 0.05 and noised_attack.leakage > exact_attack.leakage,
            ),
            f"Its accuracy changes from {exact_attack.accuracy.value:.1%} ({NO_GUARANTEE}) to "
            f"{noised_attack.accuracy.value:.1%} ({epsilon_label}), with p = {p_value:.2f}. The accuracies that the "
            f"paper reports give p = {paper_p_value:.2f}.",
            "The leakage decreases, with p below 0.05.",
        ),
        Claim(
            "no-accounting",
            "One injection of noise needs no privacy accounting",
            decide_verdict(
                supported=False, refuted=averaged.rmia.auc.low > single.rmia.auc.high or averaged.cosine > 0.9
            ),
            f"Averaging {averaged.queries:,} responses (true ε {averaged.epsilon:,.0f}) recovers vectors with a cosine "
            f"similarity of {averaged.cosine:.2f}. RMIA's AUC changes from {single.rmia.auc} to {averaged.rmia.auc}.",
            "Refuted if averaging raises RMIA's AUC, or gives a cosine similarity above 0.9.",
        ),
        Claim(
            "free-protection",
            "Training rows are protected at no cost in AUPRC",
            decide_verdict(supported=False, refuted=score_auc.low > 0.5),
            f"AUPRC is unchanged because scores are not noised. RMIA's AUC on them is {score_auc} ({NO_GUARANTEE}).",
            "Refuted if RMIA's AUC on the scores is above 0.5.",
        ),
        Claim(
            "fidelity",
            "The noised vectors preserve the feature ranking",
            judge_above(release.baseline_spearman, min_spearman),
            f"The mean Spearman correlation with the baseline is {release.baseline_spearman}. Between a row's noised "
            f"and exact attributions it is {release.row_spearman} ({epsilon_label}).",
            f"The correlation with the baseline is above {min_spearman:.2f}.",
        ),
    ]


def _evaluate_leaf_noise_claims(measurements: FedShapMeasurements) -> list[Claim]:
    comparison, draws = measurements.comparisons[PRINTED], measurements.draws
    architectures = comparison.architectures
    max_collapsed_auprc = comparison.prevalence + _REPRODUCTION_TOLERANCE
    leaf_spearman = comparison.fidelity[LEAF_NOISE].spearman
    fedshap_spearman = draws.releases[PRINTED_SCALE].baseline_spearman
    attack = architectures[LEAF_NOISE].attacks[THRESHOLD_ATTACK]
    best_name = max(PRIVATE_MODELS, key=lambda name: architectures[name].auprc.value)
    best_private, federated_auprc = architectures[best_name], architectures[FEDERATED].auprc
    min_usable_auprc = (comparison.prevalence + federated_auprc.value) / 2
    return [
        Claim(
            "leaf-noise-collapses",
            "Noise on the leaves destroys the model's utility",
            judge_below(draws.leaf_noise_auprc, max_collapsed_auprc),
            f"Its mean AUPRC over the draws is {draws.leaf_noise_auprc} ({NO_GUARANTEE}).",
            f"AUPRC is below {max_collapsed_auprc:.2f}.",
        ),
        Claim(
            "leaf-noise-protects",
            "Noise on the leaves protects the training rows",
            decide_verdict(supported=False, refuted=attack.auc.low > 0.5 or attack.tpr[0.01].low > 0.01),
            f"An attack on the split thresholds has an AUC of {attack.auc}, and a TPR of {attack.tpr[0.01]:.1%} at a "
            f"false-positive rate of 1% ({NO_GUARANTEE}).",
            "Refuted if either metric is above chance.",
        ),
        Claim(
            "leaf-noise-less-faithful",
            "Noise on the leaves distorts the feature ranking more than DP-FedSHAP does",
            judge_above(fedshap_spearman, leaf_spearman),
            f"The Spearman correlation with the baseline is {leaf_spearman:.3f} ({NO_GUARANTEE}), against "
            f"DP-FedSHAP's {fedshap_spearman} (true ε {measurements.vector_epsilon:.2f} per vector).",
            "The correlation lies below DP-FedSHAP's interval.",
        ),
        Claim(
            "only-post-hoc",
            "At this budget, only noise on explanations leaves a usable model",
            judge_below(best_private.auprc, min_usable_auprc),
            f"{best_name} has an AUPRC of {best_private.auprc} at a true ε of {best_private.epsilon:.2f}, against the "
            f"federated model's {federated_auprc} ({NO_GUARANTEE}).",
            f"Refuted if a private model exceeds {min_usable_auprc:.2f}, halfway from chance to the federated model.",
        ),
    ]

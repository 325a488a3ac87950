"""The results of the R prototype study. Field names are keys of results.json."""

from dataclasses import dataclass

from dpxfin.validation.statistics import Estimate
from dpxfin.validation.studies.r_prototype.settings import DELTA, TrialSettings
from dpxfin.validation.studies.r_snippets import SnippetComparison


@dataclass(frozen=True)
class TrialSummary:
    """One trial's test metrics, averaged over seeds.

    Attributes:
        trial: The trial's settings.
        noise_multiplier: The noise multiplier that its accountant calibrated.
        epsilon: The tightest valid bound for that noise, or None if there is no noise.
        auc: Area under the ROC curve.
        ks: The Kolmogorov-Smirnov statistic.
        recall: Recall at `ALERT_BUDGET`.
    """

    trial: TrialSettings
    noise_multiplier: float
    epsilon: float | None
    auc: Estimate
    ks: Estimate
    recall: Estimate


@dataclass(frozen=True)
class RPrototypeResults:
    """The content of results.json.

    Attributes:
        snippets: The snippets' outputs, compared with R's.
        auc_with_fresh_noise: The third snippet's AUC when its noise is independent of its scores.
        composition: The total ε of the snippets' Laplace noise, by number of rounds and by accountant.
        bank_sizes: Each bank's number of accounts.
        seeds: Number of repetitions.
        trials: The result of each trial.
        delta: The δ of every ε.
        data: Name of the data.
        guarantee: False, because R's random stream is public.
    """

    snippets: list[SnippetComparison]
    auc_with_fresh_noise: Estimate
    composition: dict[int, dict[str, float]]
    bank_sizes: tuple[int, ...]
    seeds: int
    trials: list[TrialSummary]
    delta: float = DELTA
    data: str = "simulated accounts"
    guarantee: bool = False

"""The results of the DP-FedSHAP study. Field names, including those of nested types, are keys of results.json."""

from dataclasses import dataclass

from dpxfin.validation.checks.result import Check
from dpxfin.validation.studies.claims import Claim
from dpxfin.validation.studies.fedshap.baseline import BaselineCalibration
from dpxfin.validation.studies.fedshap.checks import RandomLabelAudit
from dpxfin.validation.studies.fedshap.comparison import ArchitectureComparison
from dpxfin.validation.studies.fedshap.noise import PRINTED_SCALE, NoiseDrawSummary, RepeatedQueryResult
from dpxfin.validation.studies.fedshap.sample import FeatureSelection
from dpxfin.validation.studies.fedshap.settings import FedShapSizes, PaperMetrics


@dataclass(frozen=True)
class FedShapMeasurements:
    """The output of the experiment, on which the claims are evaluated.

    Attributes:
        data: Name of the table.
        rows: Its number of rows.
        positives: Its number of positive rows.
        sampled: Number of rows in the balanced sample.
        sizes: The sizes of the run.
        selection: The selected and dropped features.
        calibration: The centralised baseline's hyperparameters and AUCs.
        folds: The AUPRC of each cross-validation fold, by model.
        comparisons: The results by condition. Real prevalence is absent if a class is too rare.
        draws: The results over independent noise draws.
        repeats: The results for each query count, then for a known seed.
        audits: The attacks on random labels, by model.
    """

    data: str
    rows: int
    positives: int
    sampled: int
    sizes: FedShapSizes
    selection: FeatureSelection
    calibration: BaselineCalibration
    folds: dict[str, list[float]]
    comparisons: dict[str, ArchitectureComparison]
    draws: NoiseDrawSummary
    repeats: list[RepeatedQueryResult]
    audits: dict[str, RandomLabelAudit]

    @property
    def vector_epsilon(self) -> float:
        """The true ε of one of DP-FedSHAP's vectors."""
        return self.draws.releases[PRINTED_SCALE].epsilon


@dataclass(frozen=True)
class FedShapResults(FedShapMeasurements):
    """The content of results.json: the measurements and the conclusions drawn from them.

    Attributes:
        claims: The paper's claims, with their verdicts.
        checks: The study's checks.
        paper: The metrics that the paper reports, by architecture.
        nominal_epsilon: The ε that the paper states.
        guarantee: False, because every run is seeded. Each ε is that of the same procedure with secret noise.
    """

    claims: list[Claim]
    checks: list[Check]
    paper: dict[str, PaperMetrics]
    nominal_epsilon: float
    guarantee: bool = False

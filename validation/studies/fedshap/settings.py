"""The paper's parameters and reported metrics, and the sizes at which the study runs."""

from dataclasses import dataclass, replace

from dpxfin.federation.settings import TrainingSettings
from dpxfin.validation.studies.context import StudyContext

# The paper's parameters.
EPSILON = 1.2  # nominal; SHP-7 gives the true value
CLIP_NORM = 0.8
BANK_COUNT = 3
FOLD_COUNT = 5
FEATURE_COUNT = 40
TOP_FEATURE_COUNT = 10
TEST_FRACTION = 0.2
PREVALENCE = 0.035  # of IEEE-CIS

# The study's parameters.
DELTA = TrainingSettings().delta
FALSE_ALARM_RATE = 1e-4  # of each check against a guarantee
MAX_DRAWS = 1_000

# The names of architectures and of experimental conditions, which are keys of results.json.
CENTRAL, FEDERATED, FEDSHAP, LEAF_NOISE = "Centralised", "Federated", "DP-FedSHAP", "Leaf noise"
PRIVATE_MODELS = {"dpxfin MLP": "mlp", "dpxfin trees": "trees"}
PRINTED, SKEWED, NATURAL = "As printed", "Non-IID banks", "Real prevalence"


@dataclass(frozen=True)
class FedShapSizes:
    """The sizes of one run. The defaults are the paper's, where it states one.

    Attributes:
        per_class: Maximum number of sampled rows of each class.
        trials: Number of Optuna trials for the centralised baseline.
        bank_trees: Number of trees in each bank's model.
        attacked: Number of attacked members. As many non-members are attacked.
        attacked_in_variants: The same count for the non-IID and real-prevalence conditions.
        reference_models: Number of reference models for LiRA and RMIA.
        draws: Number of independent noise draws.
        queries: The query counts of the averaging attack.
    """

    per_class: int = 5_000
    trials: int = 50
    bank_trees: int = 500
    attacked: int = 2_000
    attacked_in_variants: int = 500
    reference_models: int = 4
    draws: int = 20
    queries: tuple[int, ...] = (1, 10, 100, 1_000)

    @property
    def bank_hyperparameters(self) -> dict[str, float]:
        """The XGBoost hyperparameters of each bank's model."""
        no_regularization = dict.fromkeys(("min_child_weight", "gamma", "reg_lambda", "reg_alpha"), 0.0)
        return {"n_estimators": self.bank_trees, "max_depth": 20, "learning_rate": 0.3, **no_regularization}


FULL_SIZES = FedShapSizes()
QUICK_SIZES = FedShapSizes(
    per_class=1_000, trials=5, bank_trees=30, attacked=400, attacked_in_variants=150, reference_models=2, draws=3
)


@dataclass(frozen=True)
class PaperMetrics:
    """The metrics that the paper reports for one architecture, on IEEE-CIS.

    Attributes:
        auprc: Test AUPRC. The centralised model's is from cross-validation.
        overlap: Top-10 overlap with the centralised model's feature ranking.
        spearman: Spearman correlation with that ranking.
        attack_accuracy: Accuracy of the paper's membership attack.
    """

    auprc: float
    overlap: float
    spearman: float
    attack_accuracy: float


PAPER_METRICS = {
    CENTRAL: PaperMetrics(0.9012, 1.0, 1.0, 0.6167),
    FEDERATED: PaperMetrics(0.8989, 1.0, 0.980, 0.5158),
    FEDSHAP: PaperMetrics(0.8989, 0.8, 0.793, 0.4975),
    LEAF_NOISE: PaperMetrics(0.5040, 0.7, 0.7623, 0.4992),
}
PAPER_ATTACK_ROW_COUNT = 1_200
PAPER_FOLD_AUPRCS = {
    "Centralised, training": "0.9961 ± 0.0001",
    "Centralised, validation": "0.9012 ± 0.0031",
    "Each bank, validation": "0.8797 ± 0.0138",
}


def resolve_sizes(context: StudyContext, sizes: FedShapSizes | None = None) -> FedShapSizes:
    """Return the sizes that the study's options select.

    Args:
        context: The options. `seeds`, if set, replaces the number of noise draws.
        sizes: Sizes to start from instead of the quick or full ones.

    Raises:
        ValueError: If `context.seeds` is outside [2, `MAX_DRAWS`].
    """
    sizes = sizes or (QUICK_SIZES if context.quick else FULL_SIZES)
    if context.seeds is None:
        return sizes
    if not 2 <= context.seeds <= MAX_DRAWS:
        raise ValueError(
            f"--seeds is the number of noise draws in this study and must be in [2, {MAX_DRAWS:,}], got "
            f"{context.seeds:,}. Omit it to use {sizes.draws}."
        )
    return replace(sizes, draws=context.seeds)


def build_private_settings(model: str, seed: int | None = None) -> TrainingSettings:
    """Return the settings that train dpxfin's `model` from `seed`, with a true ε equal to the paper's nominal ε."""
    return TrainingSettings.model_validate(
        {"model": model, "method": "dp-fedavg", "epsilon": EPSILON, "seed": seed, "device": "cpu"}
    )

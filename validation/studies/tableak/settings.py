"""The sizes and the defences of the TabLeak study, and the values published in DPxFin's Table 3."""

from dataclasses import dataclass

from dpxfin.federation.plan import Plan
from dpxfin.validation.studies.dpxfin_paper.settings import NOISE_MULTIPLIER

PAPER_CLIP_NORM = 1.0  # The paper states none. It uses Opacus, whose examples use this value.
MAX_CATEGORIES = 50
RELATIVE_TOLERANCE = 0.1

NO_NOISE, DEFAULT_DEFENCE = "No noise", "Our default"
TIER_NOISE_FACTORS = {f"DPxFin, λ = {factor:g}": factor for factor in (0.2, 0.5, 1.0)}
# The paper does not state the tier of its one noised result.
TABLE_3 = {NO_NOISE: "92.9% ± 1.81"} | dict.fromkeys(TIER_NOISE_FACTORS, "58.5% ± 2.2")


@dataclass(frozen=True)
class TabLeakScale:
    """The size of the study.

    Attributes:
        simulated_row_count: Default number of simulated rows.
        seed_count: Default number of batches.
        restart_count: Independent reconstructions per attack.
        step_count: Optimization steps per reconstruction.
        batch_size: Rows per attacked update.
    """

    simulated_row_count: int
    seed_count: int
    restart_count: int
    step_count: int
    batch_size: int = 64


FULL_SCALE = TabLeakScale(200_000, seed_count=5, restart_count=15, step_count=1_500)
QUICK_SCALE = TabLeakScale(20_000, seed_count=3, restart_count=5, step_count=400)


@dataclass(frozen=True)
class Defence:
    """How the victim computes its update.

    Attributes:
        name: The label in the report, in results.json and in checkpoint names.
        clip_norm: L2 bound on each row's gradient, or None for no clipping.
        noise_multiplier: Standard deviation of the noise, in units of `clip_norm`.
        epochs: Number of local epochs.
        batch_size: Rows per local step, or None for one step on all rows.
    """

    name: str
    clip_norm: float | None = None
    noise_multiplier: float = 0.0
    epochs: int = 1
    batch_size: int | None = None


def list_defences(default_plan: Plan, batch_size: int) -> list[Defence]:
    """List the defences to attack.

    Args:
        default_plan: The plan of a default run, which is attacked at its minimum noise multiplier.
        batch_size: Rows per attacked update.

    Returns:
        Two defences without noise, DPxFin's three tiers, and the default of `dpxfin train`.
    """
    return [
        Defence(NO_NOISE),
        Defence("FedAvg form", epochs=2, batch_size=batch_size // 2),
        *(Defence(name, PAPER_CLIP_NORM, factor * NOISE_MULTIPLIER) for name, factor in TIER_NOISE_FACTORS.items()),
        Defence(DEFAULT_DEFENCE, default_plan.settings.clip_norm, default_plan.min_noise_multiplier),
    ]

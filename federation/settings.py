"""The choices that a consortium makes before any row is read. All of them count as public."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dpxfin.datasets.partitions import MAX_BANKS, Partition
from dpxfin.datasets.schema import Unit

Method = Literal["dpxfin", "dpxfin-robust", "dp-fedavg", "fedavg", "median", "trimmed-mean"]
ModelName = Literal["mlp", "logistic", "trees"]
DEFAULT_EPSILON = 1.0
MAX_TREES = 5_000


class TrainingSettings(BaseModel):
    """The public settings of a run. They are the top-level keys of a configuration file.

    Attributes:
        epsilon: Each bank's ε for the run. The default is 1, unless `noise_multiplier` is given.
        delta: Each bank's δ for the run.
        noise_multiplier: DPxFin's σ, in place of `epsilon`. 0 adds no noise.
        method: The aggregator.
        model: The model family.
        min_honest_banks: The number of banks in each sum that are assumed to add their share of the noise.
        banks: The number of simulated banks.
        partition: How rows are partitioned among simulated banks.
        concentration: The parameter of the Dirichlet partition.
        unit: What the guarantee protects.
        history: Whether the account or customer unit has history features.
        split_date: Rows from this date on are held out.
        seed: Makes the run repeatable, which voids the guarantee.
        device: The device that computes gradients.
        hidden: The widths of the MLP's hidden layers.
        rounds: The number of rounds.
        local_steps: The number of DP-SGD steps in a round.
        sample_rate: The highest Poisson rate of a unit, at which every step is accounted.
        clip_norm: The largest L2 norm of a unit's gradient, or of an update.
        learning_rate: The peak learning rate. By default it follows from the noised counts.
        optimizer: The local optimizer.
        noise_on: Whether each step's gradient sum or each round's update is noised.
        participation: The fraction of banks that is selected in each round.
        trim: The fraction that the trimmed mean drops at each end.
        trees_per_round: The number of trees that a round of boosting adds.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    epsilon: Annotated[float, Field(ge=1e-3, le=1e4)] | None = None
    delta: float = Field(1e-8, ge=1e-15, le=0.01)
    noise_multiplier: Annotated[float, Field(ge=0, le=1e6)] | None = None
    method: Method = "dpxfin-robust"
    model: ModelName = "mlp"
    # The default is never written, so that the digest of a stored consortium.json does not change.
    min_honest_banks: int = Field(1, ge=1, le=MAX_BANKS, exclude_if=lambda count: count == 1)
    banks: Annotated[int, Field(ge=1, le=MAX_BANKS)] | None = None
    partition: Partition | None = None
    concentration: float = Field(1.0, gt=0)
    unit: Unit = "transaction"
    history: bool | None = None
    split_date: str | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"

    hidden: tuple[Annotated[int, Field(ge=1, le=4096)], ...] = Field((16,), min_length=1, max_length=8)
    rounds: int = Field(50, ge=1, le=5_000)
    local_steps: int = Field(4, ge=1, le=1_000_000)
    sample_rate: float = Field(0.2, gt=0, le=1)
    clip_norm: float = Field(2.5, ge=1e-6, le=1e6)
    learning_rate: Annotated[float, Field(gt=0, le=1e4)] | None = None
    optimizer: Literal["sgd", "adam"] = "sgd"
    noise_on: Literal["gradients", "update"] = "gradients"
    participation: float = Field(1.0, gt=0, le=1)
    trim: float = Field(0.3, ge=0, lt=0.5)
    trees_per_round: int = Field(8, ge=1, le=64)

    @model_validator(mode="before")
    @classmethod
    def _select_tree_method(cls, values: Any) -> Any:
        """Leaf sums are added without reputation weights, so the default method for trees is recorded as dp-fedavg."""
        is_trees = isinstance(values, dict) and values.get("model") == "trees"
        if is_trees and values.get("method", "dpxfin") in ("dpxfin", "dpxfin-robust"):
            return {**values, "method": "dp-fedavg"}
        return values

    @model_validator(mode="before")
    @classmethod
    def _select_shared_noise_method(cls, values: Any) -> Any:
        """Only the total of the banks is revealed, so the default method with shared noise is dp-fedavg."""
        shares_noise = isinstance(values, dict) and values.get("min_honest_banks", 1) != 1
        return {"method": "dp-fedavg", **values} if shares_noise else values

    @model_validator(mode="after")
    def _validate_shared_noise(self) -> Self:
        if not self.shares_noise:
            return self
        prefix = f"min_honest_banks = {self.min_honest_banks}"
        if not self.noisy:
            raise ValueError(f"{prefix} shares the noise, but this run adds none. Remove one of the two settings.")
        if self.method != "dp-fedavg":
            raise ValueError(
                f"{prefix} reveals only the banks' total, but method {self.method} needs each bank's own update, to "
                "score its reputation or rank it. Use dp-fedavg."
            )
        if self.noise_on == "update":
            raise ValueError(f'{prefix} sums one gradient step at a time, so noise_on = "update" does not apply')
        if self.participation < 1:
            raise ValueError(f"{prefix} needs participation = 1, got {self.participation:g}")
        if self.banks is not None:
            self.require_enough_banks(self.banks)
        return self

    def require_enough_banks(self, bank_count: int) -> None:
        """Raise `ValueError` if `bank_count` is below `min_honest_banks`."""
        if bank_count < self.min_honest_banks:
            raise ValueError(
                f"min_honest_banks must be at most the number of banks, {bank_count}, got {self.min_honest_banks}"
            )

    @model_validator(mode="after")
    def _validate_tree_settings(self) -> Self:
        if self.model == "trees":
            if self.method not in ("dp-fedavg", "fedavg"):
                raise ValueError(f"trees add up the banks' leaf sums, so {self.method} does not apply. Use dp-fedavg.")
            if self.noise_on == "update":
                raise ValueError('trees noise their sums of gradients, so noise_on = "update" does not apply')
            if (tree_count := self.rounds * self.trees_per_round) > MAX_TREES:
                raise ValueError(f"rounds times trees_per_round must be at most {MAX_TREES:,}, got {tree_count:,}")
        return self

    @model_validator(mode="after")
    def _validate_noise_settings(self) -> Self:
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("give epsilon or noise_multiplier, not both: each one decides the other")
        if self.method == "fedavg" and (self.epsilon is not None or self.noise_multiplier):
            raise ValueError("the method fedavg adds no noise, so it cannot honour a budget. Use dp-fedavg.")
        if self.noise_multiplier and self.noise_multiplier < 0.01:
            raise ValueError(f"noise_multiplier must be 0, for no noise, or at least 0.01, got {self.noise_multiplier}")
        return self

    @property
    def layers(self) -> tuple[int, ...]:
        """The widths of the hidden layers. Only the MLP has any."""
        return self.hidden if self.model == "mlp" else ()

    @property
    def shares_noise(self) -> bool:
        """Whether each bank adds only a share of the noise, so that only totals may be revealed."""
        return self.min_honest_banks > 1

    @property
    def noisy(self) -> bool:
        """Whether noise is added."""
        return self.method != "fedavg" and self.noise_multiplier != 0

    @property
    def guarantee(self) -> bool:
        """Whether the run is differentially private: it adds noise, and has no seed."""
        return self.noisy and self.seed is None

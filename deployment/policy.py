"""A bank's local policy, and the ledger that enforces its lifetime budget."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from dpxfin.accounting import Ledger, Reservation
from dpxfin.datasets.schema import Unit
from dpxfin.datasets.settings import FORMAT_KEYS, DataSettings
from dpxfin.deployment.configuration import BankName
from dpxfin.federation.plan import Plan
from dpxfin.releases.card import format_budget
from dpxfin.spec import implements


class BankPolicy(BaseModel):
    """The content of policy.toml. It never leaves the bank, and no message can change it.

    Attributes:
        name: The bank's name.
        lifetime_epsilon: The limit on the total ε of all runs on the ledger.
        lifetime_delta: The limit on their total δ.
        floor: The minimum noise multiplier that a plan may use.
        unit: The privacy unit that a plan must protect.
        min_honest_banks: The largest number of honest banks that a plan may assume. 1 trusts nobody.
        deadline_scale: Multiplies every response deadline. Raise it on a slow or shared machine.
        device: Where the bank trains.
        seed: Makes the noise reproducible for tests, which voids the guarantee.
        data: How this bank's export is written. Its format keys are overlaid on the consortium's schema.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: BankName
    lifetime_epsilon: float = Field(ge=0)
    lifetime_delta: float = Field(ge=0, lt=1)
    floor: float = Field(ge=0)
    unit: Unit
    min_honest_banks: int = Field(1, ge=1)
    deadline_scale: float = Field(1.0, ge=0.01, le=1e4)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: Annotated[int, Field(ge=0)] | None = None
    data: DataSettings = DataSettings()

    @field_validator("data")
    @classmethod
    def _validate_format_keys(cls, data: DataSettings) -> DataSettings:
        if shared_keys := sorted(data.model_dump(exclude_defaults=True).keys() - set(FORMAT_KEYS)):
            raise ValueError(
                f"[data] {shared_keys[0]} is fixed by consortium.json. A bank may set only {', '.join(FORMAT_KEYS)}."
            )
        return data

    @implements("DEP-1")
    def validate_plan(self, plan: Plan) -> None:
        """Raise `ValueError` unless `plan` meets `unit`, `min_honest_banks` and `floor`."""
        if plan.settings.unit != self.unit:
            raise ValueError(
                f"bank {self.name!r}: policy.toml has unit = {self.unit!r}, but consortium.json has "
                f"{plan.settings.unit!r}. Change one of them."
            )
        if (honest_count := plan.settings.min_honest_banks) > self.min_honest_banks:
            collusion_budget = format_budget(plan.collusion_epsilon, plan.settings.delta)
            raise ValueError(
                f"bank {self.name!r}: consortium.json assumes {honest_count} honest banks, but policy.toml allows "
                f"{self.min_honest_banks}. If every other bank colludes, a run gives {collusion_budget}. "
                f"To accept that, set min_honest_banks = {honest_count} in policy.toml."
            )
        if plan.min_noise_multiplier < self.floor:
            raise ValueError(
                f"bank {self.name!r}: policy.toml has floor = {self.floor:g}, but the plan's minimum noise multiplier "
                f"is {plan.min_noise_multiplier:.4g}. Lower floor, or agree on a smaller epsilon."
            )

    def validate_ledger(self, ledger: Ledger) -> None:
        """Raise `ValueError` if a run under this policy would void the total of the runs on `ledger`."""
        reservations = ledger.reservations.values()
        if self.seed is not None and any(reservation.guarantee for reservation in reservations):
            raise ValueError(
                f"bank {self.name!r}: seed would void the guarantee of the runs on its ledger. "
                "Remove seed from policy.toml."
            )
        if other_units := {reservation.unit for reservation in reservations} - {self.unit}:
            raise ValueError(
                f"bank {self.name!r}: its ledger records ε for one {other_units.pop()}, which does not compose with ε "
                f"for one {self.unit}. Restore unit in policy.toml."
            )


class PolicyLedger(Ledger):
    """A ledger that applies the bank's lifetime budget to every reservation.

    Args:
        path: The ledger file, or None for a ledger in memory.
        policy: The bank's policy.
    """

    def __init__(self, path: Path | None, policy: BankPolicy) -> None:
        super().__init__(path, policy.name)
        self._policy = policy

    @implements("DEP-1")
    def reserve(self, reservation: Reservation, *, limit: tuple[float, float] | None = None) -> None:
        """Record `reservation` as `Ledger.reserve` does. `limit` can only tighten the policy's (ε, δ) limit."""
        policy = self._policy
        if policy.seed is None:  # a seeded bank has no guarantee, and so no budget to enforce
            epsilon, delta = limit or (policy.lifetime_epsilon, policy.lifetime_delta)
            limit = min(epsilon, policy.lifetime_epsilon), min(delta, policy.lifetime_delta)
        super().reserve(reservation, limit=limit)

    def validate_reservation(self, reservation: Reservation) -> None:
        """Raise what `reserve` would raise for `reservation`, without recording it."""
        dry_run_ledger = PolicyLedger(None, self._policy)
        for recorded in self.reservations.values():
            Ledger.reserve(dry_run_ledger, recorded)
        dry_run_ledger.reserve(reservation)

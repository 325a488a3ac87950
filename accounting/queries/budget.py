"""A lifetime limit on a ledger file, which any number of copies, threads and processes can spend from."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dpxfin.accounting.bounds import epsilon_of
from dpxfin.accounting.composition import sum_pure_epsilons
from dpxfin.accounting.entries import LedgerError
from dpxfin.accounting.events import Event, simplify_events
from dpxfin.accounting.gaussian import gaussian_noise_std
from dpxfin.accounting.ledger import Ledger
from dpxfin.accounting.recovery import UNKNOWN_UNIT
from dpxfin.accounting.reservations import Reservation
from dpxfin.accounting.totals import PrivacyTotal, compose_runs
from dpxfin.mechanisms.arguments import require_non_negative, require_positive
from dpxfin.spec import implements

_NOISE_MARGIN = 1 + 2.0**-36  # covers float64 rounding, so that the recorded ε is never above the requested one


@dataclass(frozen=True, init=False)
class PrivacyBudget:
    """The lifetime (ε, δ) of one table. What was spent is kept only in the ledger file, so a copy spends from it too.

    Args:
        path: The ledger file, which is created on first use. Its name without the suffix is the ledger's bank name.
        epsilon: The limit on the total ε of all releases.
        delta: The limit on their total δ, in [0, 1). With 0, only releases without a δ fit.
        unit: What one unit is, such as "customer". A ledger holds releases for one unit only.
        timeout: The seconds to wait while another thread or process spends from the ledger.

    Raises:
        ValueError: If an argument is out of range.

    >>> from dpxfin.accounting import Pure
    >>> budget = PrivacyBudget("payments.jsonl", epsilon=1.0)
    >>> budget.charge_events([Pure(epsilon=0.25, count=2)], delta=0).epsilon
    0.5
    >>> budget.read_total()
    PrivacyTotal(run_count=1, epsilon=0.5, delta=0.0)
    """

    path: Path
    epsilon: float
    delta: float
    unit: str
    timeout: float

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        epsilon: float,
        delta: float = 0.0,
        unit: str = "row",
        timeout: float = 60.0,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
            raise ValueError(f"path must name a ledger file, such as 'payments.jsonl', got {path!r}")
        if not isinstance(unit, str) or not 0 < len(unit) <= 100:
            raise ValueError(f"unit must be a name of 1 to 100 characters, such as 'customer', got {unit!r}")
        # An absolute path names the same ledger in a worker process with another working directory.
        vars(self).update(
            path=Path(path).resolve(),
            epsilon=require_positive("epsilon", epsilon),
            delta=require_optional_delta(delta),
            unit=unit,
            timeout=require_non_negative("timeout", timeout),
        )

    def read_total(self) -> PrivacyTotal:
        """Return the number of runs on the ledger, and their total (ε, δ) by `compose_runs`."""
        with self._open_ledger() as ledger:
            return compose_runs([ledger.reservations])

    @implements("QRY-5")
    def charge_events(self, events: Iterable[Event], *, delta: float) -> Reservation:
        """Reserve and charge a run durably. Its outputs may leave only after this returns.

        Args:
            events: Every release of the run, fixed before any row is read.
            delta: The δ at which the run's ε is stated. It may be 0 only if every event is `Pure`.

        Returns:
            The run as the ledger records it.

        Raises:
            BudgetExceeded: If the total would exceed the limit. Nothing is recorded.
            LedgerError: If the ledger is damaged, stays in use for `timeout` seconds, or counts another unit.
        """
        plan, delta = simplify_events(events), require_optional_delta(delta)
        if not plan:
            raise ValueError("events must hold at least one release that reads the table")
        if delta > 0 or (epsilon := sum_pure_epsilons(plan)) is None:
            epsilon = epsilon_of(plan, delta=delta).epsilon
        reservation = Reservation(secrets.token_hex(8), self.unit, True, epsilon, delta, plan)
        with self._open_ledger() as ledger:
            if other_units := {run.unit for run in ledger.reservations.values()} - {self.unit, UNKNOWN_UNIT}:
                raise LedgerError(
                    f"the ledger {self.path} counts ε for one {min(other_units)}, but unit is {self.unit!r}: keep a "
                    "ledger for each unit"
                )
            ledger.reserve(reservation, limit=(self.epsilon, self.delta))
            for index, event in enumerate(plan):
                ledger.charge(reservation.run, f"event-{index}", event, "")
        return reservation

    @contextmanager
    def _open_ledger(self) -> Iterator[Ledger]:
        """Wait for other users of a `PrivacyBudget`, since `Ledger` itself rejects a second writer at once."""
        from filelock import FileLock, Timeout

        try:
            with FileLock(f"{self.path}.lock", timeout=self.timeout), Ledger(self.path, self.path.stem) as ledger:
                yield ledger
        except Timeout:
            raise LedgerError(
                f"the ledger {self.path} was still in use after timeout = {self.timeout:g} seconds: raise timeout"
            ) from None


def require_budget(budget: object) -> PrivacyBudget:
    """Return `budget`, or raise `ValueError` if it is no `PrivacyBudget`."""
    if not isinstance(budget, PrivacyBudget):
        raise ValueError(
            f"budget must be a PrivacyBudget, such as PrivacyBudget('table.jsonl', epsilon=3, delta=1e-6), got "
            f"{type(budget).__name__}"
        )
    return budget


def require_optional_delta(delta: float) -> float:
    """Return `delta` as a float, or raise `ValueError` unless it is in [0, 1)."""
    if require_non_negative("delta", delta) >= 1:
        raise ValueError(f"delta must be below 1, such as 1e-8 or 0, got {delta!r}")
    return float(delta)


def calibrate_gaussian_multiplier(epsilon: float, delta: float) -> float:
    """Return the noise multiplier of one Gaussian release that is (`epsilon`, `delta`)-DP."""
    return gaussian_noise_std(epsilon=epsilon, delta=delta, sensitivity=1.0) * _NOISE_MARGIN

"""Checks that a ledger enforces its lifetime limit, and that a rollback regains no budget."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from dpxfin import accounting
from dpxfin.accounting import BudgetExceeded, Gaussian, Ledger, LedgerError, Reservation, checkpoints
from dpxfin.deployment.policy import BankPolicy, PolicyLedger
from dpxfin.spec import implements
from dpxfin.validation.checks.result import Check, judge_check

type _Limit = tuple[float, float]  # ε and δ
type _Reserver = Callable[[Reservation], None]

_EPSILON, _DELTA = 1.0, 1e-8
_MAX_RUN_COUNT = 12
_ROLLBACKS: dict[str, Callable[[bytes, bytes], bytes | None]] = {  # from the older and the current content
    "an older copy": lambda older, current: older,
    "a cut inside a line": lambda older, current: current[: len(older) + 20],
    "a removed last line": lambda older, current: b"".join(current.splitlines(keepends=True)[:-1]),
    "a zeroed tail": lambda older, current: older.ljust(len(current), b"\0"),
    "an empty file": lambda older, current: b"",
    "a deleted file": lambda older, current: None,
}


def check_lifetime_limit() -> Check:
    """Check the limit that a caller passes to `Ledger.reserve`."""

    def open_ledger(limit: _Limit) -> _Reserver:
        return partial(Ledger(None, "bank").reserve, limit=limit)

    return _check_limit("ledger.lifetime_limit", "A ledger rejects a run beyond its lifetime limit", open_ledger)


def check_policy_limit() -> Check:
    """Check that a deployed bank's ledger applies the limit of its policy, since `Bank` passes no limit itself."""

    def open_ledger(limit: _Limit) -> _Reserver:
        policy = BankPolicy(
            name="bank", lifetime_epsilon=limit[0], lifetime_delta=limit[1], floor=0, unit="transaction"
        )
        return PolicyLedger(None, policy).reserve

    return _check_limit("ledger.policy_limit", "A deployed bank rejects a run beyond its policy's limit", open_ledger)


@implements("VAL-17")
def check_rollback() -> Check:
    """Roll a ledger file back in six ways. The control is the same file at a path without a checkpoint or anchor."""
    regained, control_count = [], 0
    for title, roll_back in _ROLLBACKS.items():
        with _create_ledger_path() as path, _create_ledger_path() as control_path:
            older, current = _append_run(path, 0), _append_run(path, 1)
            if (content := roll_back(older, current)) is None:
                path.unlink()
            else:
                path.write_bytes(content)
                control_path.write_bytes(content)
            regained += [title] * _is_charge_lost(path)
            control_count += _is_charge_lost(control_path)
    return Check(
        "ledger.rollback",
        "A ledger that is rolled back regains no budget",
        judge_check(failed=bool(regained), conclusive=control_count > 0),
        f"{len(regained)} of {len(_ROLLBACKS)} rollbacks lost a charge"
        f"{': ' * bool(regained)}{', '.join(regained)}. In the control, {control_count} did.",
        f"After two runs, the ledger is replaced by {', '.join(_ROLLBACKS)}. Opening it must fail or keep the last "
        "charge. The control is the same content at a path that has no checkpoint.",
        ("VAL-17", "ACC-21"),
        {"faults": len(regained), "control_faults": control_count},
    )


@implements("VAL-17")
def _check_limit(name: str, title: str, open_ledger: Callable[[_Limit], _Reserver]) -> Check:
    """Reserve equal runs under several limits, and compare the exact composition of the accepted ones with each."""
    faults, accepted_counts = [], {}
    for max_epsilon, max_delta in ((1.001, 1e-3), (1.5, 1e-6), (2.5, 1e-6), (100.0, 2.5e-8)):
        reserve, limit_text = open_ledger((max_epsilon, max_delta)), f"({max_epsilon:g}, {max_delta:g})"
        runs = {run.run: run for run in map(_create_run, range(_MAX_RUN_COUNT)) if _try_reserve(reserve, run)}
        accepted_counts[limit_text] = count = len(runs)
        (event,) = _create_run(0).events
        exact_epsilon = accounting.epsilon_of([event.with_count(max(count, 1))], delta=max(count, 1) * _DELTA).epsilon
        stated_epsilon = accounting.compose_runs([runs]).epsilon or 0.0
        if max(exact_epsilon, stated_epsilon) > max_epsilon or count * _DELTA > max_delta:
            faults.append(f"it accepted {count} runs under the limit {limit_text}")
        if count < math.floor(min(max_epsilon / _EPSILON, max_delta / _DELTA)):
            faults.append(f"it accepted only {count} runs under the limit {limit_text}")
    if _try_reserve(open_ledger((0.999, 1e-3)), _create_run(0)):
        faults.append("it accepted a first run above the limit")
    if _try_reserve(open_ledger((100.0, 1e-3)), Reservation("run", "transaction", False, None, _DELTA, ())):
        faults.append("it accepted a run without noise")
    summary = ", ".join(f"{count} under {limit}" for limit, count in accepted_counts.items())
    return Check(
        name,
        title,
        "fail" if faults else "pass",
        f"The ledger violated its limit: {'; '.join(faults)}." if faults else f"Accepted runs: {summary}.",
        f"{_MAX_RUN_COUNT} Gaussian runs at ε = {_EPSILON:g} and δ = {_DELTA:g} are requested under each limit. The "
        "exact composition of the accepted runs must fit it, and as many as fit by their plain sum must be accepted.",
        ("VAL-17", "ACC-18"),
        {"faults": len(faults)},
    )


def _create_run(index: int) -> Reservation:
    event = Gaussian(noise_multiplier=accounting.gaussian_noise_std(epsilon=0.9999, delta=_DELTA, sensitivity=1.0))
    return Reservation(f"run-{index}", "transaction", True, _EPSILON, _DELTA, (event,))


def _try_reserve(reserve: _Reserver, reservation: Reservation) -> bool:
    try:
        reserve(reservation)
    except BudgetExceeded:
        return False
    return True


@contextmanager
def _create_ledger_path() -> Iterator[Path]:
    with TemporaryDirectory() as directory:
        try:
            yield Path(directory) / "bank.jsonl"
        finally:
            checkpoints.remove_anchors(Path(directory))


def _append_run(path: Path, index: int) -> bytes:
    reservation = _create_run(index)
    with Ledger(path, "bank") as ledger:
        ledger.reserve(reservation)
        ledger.charge(reservation.run, "release", reservation.events[0], "0" * 64)
    return path.read_bytes()


def _is_charge_lost(path: Path) -> bool:
    try:
        with Ledger(path, "bank") as ledger:
            return ledger.get_charged_digest("run-1", "release") is None
    except LedgerError:
        return False

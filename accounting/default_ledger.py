"""The default ledger: a running total of one user's runs on tables with the same unit and column names.

Each run is one small ledger file, written atomically, so concurrent runs need no lock. A sibling directory holds a
replica of each file, so a deleted or damaged one still counts. It enforces no limit.
"""

import json
import secrets
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from dpxfin.accounting import checkpoints
from dpxfin.accounting.entries import parse_valid_prefix
from dpxfin.accounting.ledger import Ledger
from dpxfin.accounting.reservations import Reservation
from dpxfin.accounting.totals import compose_collusion_epsilon, compose_runs


@dataclass(frozen=True)
class RunningTotal:
    """The total of the default ledger. It is internal, and never part of a release.

    Attributes:
        path: The directory that holds one file for each run.
        run_count: Number of runs with a guarantee, finished or not.
        epsilon: Their total ε, by `compose_runs`.
        delta: Their total δ.
        unguaranteed_run_count: Number of runs with a seed or without noise, which the total leaves out.
        unreadable_run_count: Number of runs that are damaged in both replicas, which the total leaves out.
        collusion_epsilon: The total ε if every other bank colludes, or None if no run assumes honest banks.
    """

    path: Path
    run_count: int
    epsilon: float
    delta: float
    unguaranteed_run_count: int
    unreadable_run_count: int
    collusion_epsilon: float | None = None


def record_run(reservation: Reservation, column_names: Iterable[str]) -> Path | None:
    """Add a run to the default ledger. Recording the same `reservation.run` again changes nothing.

    Args:
        reservation: The run's worst case. Its unit is part of the ledger's key.
        column_names: The table's column names. Their order and letter case do not matter.

    Returns:
        The ledger's directory, or None if the state directory cannot be written.
    """
    key = json.dumps([reservation.unit, sorted({name.casefold() for name in column_names})])
    ledger = Ledger(None, "default")
    ledger.reserve(reservation)
    try:
        directory = checkpoints.get_state_directory() / "ledgers" / _hash_text(key)
        for replica_directory in _list_replica_directories(directory):
            temporary_path = replica_directory / f".{secrets.token_hex(8)}.tmp"
            with ExitStack() as resources:
                checkpoints.write_tail(checkpoints.open_file(temporary_path, resources), 0, ledger.text().encode())
            temporary_path.replace(replica_directory / f"{_hash_text(reservation.run)}.jsonl")
            checkpoints.sync_directory(replica_directory)
    except (OSError, RuntimeError):  # RuntimeError: the user has no home directory
        return None
    return directory


def read_running_total(directory: Path) -> RunningTotal:
    """Compose the runs of a default ledger.

    Args:
        directory: The result of `record_run`.

    Returns:
        The total. A run without a readable replica is counted, and raises no error.
    """
    primary, replica = _list_replica_directories(directory)
    names = sorted({path.name for path in (*primary.glob("*.jsonl"), *replica.glob("*.jsonl"))})
    runs = [_read_reservation(primary / name) or _read_reservation(replica / name) for name in names]
    guaranteed = {run.run: run for run in runs if run is not None and run.guarantee}
    unguaranteed_count = sum(run is not None and not run.guarantee for run in runs)
    run_count, epsilon, delta = compose_runs([guaranteed])
    return RunningTotal(
        directory,
        run_count,
        epsilon or 0.0,
        delta,
        unguaranteed_count,
        runs.count(None),
        compose_collusion_epsilon([guaranteed]),
    )


def _list_replica_directories(directory: Path) -> tuple[Path, Path]:
    return directory, Path(f"{directory}.replica")


def _read_reservation(path: Path) -> Reservation | None:
    try:
        content = checkpoints.read_replica(path) if path.is_file() else b""
    except OSError:
        return None
    return next(iter(parse_valid_prefix(content)[0].reservations.values()), None)


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]

"""Repair of a damaged ledger from its replicas. Recovery never lowers what was spent."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from dpxfin.accounting import checkpoints
from dpxfin.accounting.entries import (
    Entry,
    LedgerDamagedError,
    LedgerError,
    LedgerHeader,
    LedgerState,
    parse_valid_prefix,
    require_ledger_size,
)
from dpxfin.accounting.ledger import Ledger
from dpxfin.accounting.reservations import Reservation
from dpxfin.spec import implements

LOST_RUN = "lost-entries"
UNKNOWN_UNIT = "unknown"
_ENTRY_MARKER = b'"previous":'


@dataclass(frozen=True)
class RecoveryResult:
    """The state of one ledger after `recover_ledger`.

    Attributes:
        path: The ledger file.
        repaired: Whether the ledger needed repair.
        entries_lost: Whether some entries survived in no replica. The ledger then has no guarantee.
        run_count: Number of reserved runs.
        epsilon: Total ε, infinite without a guarantee.
        delta: Total δ.
    """

    path: Path
    repaired: bool
    entries_lost: bool
    run_count: int
    epsilon: float
    delta: float


@implements("ACC-21")
def recover_ledger(path: str | os.PathLike[str], *, bank: str | None = None) -> tuple[RecoveryResult, ...]:
    """Rebuild a ledger, or every ledger of a directory, from the longest valid replica.

    A run that only a diverging replica charged is reserved again. If entries are lost from every replica, their cost
    is unknown, and a run without a guarantee is recorded. Replaced content is kept in `NAME.jsonl.damaged-HASH`.

    Args:
        path: A ledger file or a ledger directory. It may have been deleted.
        bank: The bank's name, used only if no replica has a readable header. The default is the file's stem.

    Returns:
        One result for each ledger. An intact ledger is left as it is.

    Raises:
        LedgerError: If there is no trace of a ledger at `path`, or a ledger is in use.
    """
    target = Path(path)
    if target.is_file() or checkpoints.get_checkpoint_path(target).exists() or checkpoints.read_anchor(target):
        paths = [target]
    else:
        paths = checkpoints.list_ledgers(target) or [target / file.name for file in checkpoints.list_anchors(target)]
    if not paths:
        raise LedgerError(f"{target} is neither a ledger nor a directory of ledgers, and has no checkpoint or anchor")
    for ledger_path in paths:
        # An empty file keeps the anchors from being ignored as those of a reused path.
        if not ledger_path.exists():
            with ExitStack() as resources:
                checkpoints.open_file(ledger_path, resources)
    return tuple(_recover_file(ledger_path, bank or ledger_path.stem) for ledger_path in paths)


def _recover_file(path: Path, default_bank: str) -> RecoveryResult:
    headers = (parse_valid_prefix(copy[: copy.find(b"\n") + 1])[0] for copy in reversed(_read_copies(path)))
    # A replica's header takes precedence, because another bank's ledger may have been copied to this path.
    bank = next((header.bank for header in headers if header.bank), default_bank)
    with suppress(LedgerDamagedError), Ledger(path, bank) as ledger:
        return RecoveryResult(path, False, False, len(ledger.reservations), *ledger.compute_total())
    with ExitStack() as resources:
        file = checkpoints.open_locked_file(path, resources)
        copies = _read_copies(path)
        content, entries_lost = _merge_copies(copies, bank)
        require_ledger_size(len(content), str(path))
        for copy in copies:
            if not content.startswith(copy):
                backup_path = Path(f"{path}.damaged-{sha256(copy).hexdigest()[:8]}")
                checkpoints.write_tail(checkpoints.open_file(backup_path, resources), 0, copy)
        # The checkpoint is replaced first and atomically, so an interrupted recovery can be repeated.
        checkpoint_path = checkpoints.get_checkpoint_path(path)
        temporary_path = Path(f"{checkpoint_path}.new")
        with ExitStack() as temporary:
            checkpoints.write_tail(checkpoints.open_file(temporary_path, temporary), 0, content)
        temporary_path.replace(checkpoint_path)
        checkpoints.sync_directory(checkpoint_path.parent)
        checkpoints.write_tail(file, 0, content)
        if copies[-1]:
            checkpoints.get_anchor_path(path).unlink()
    with Ledger(path, bank) as ledger:
        return RecoveryResult(path, True, entries_lost, len(ledger.reservations), *ledger.compute_total())


def _read_copies(path: Path) -> tuple[bytes, bytes, bytes]:
    """Return the content of the ledger, its checkpoint and its anchor."""
    checkpoint = checkpoints.read_replica(checkpoints.get_checkpoint_path(path))
    return checkpoints.read_replica(path), checkpoint, checkpoints.read_anchor(path)


def _merge_copies(copies: Sequence[bytes], bank: str) -> tuple[bytes, bool]:
    """Return a ledger that costs at least as much as any of `copies`, and whether entries were lost from all."""
    prefixes = [parse_valid_prefix(copy) for copy in copies]
    branches = {prefix: state for state, prefix in prefixes if state.bank == bank}
    longest = max(branches, key=len, default=b"")
    stored, *replicas = copies
    entries_lost = any(len(replica) > len(longest) for replica in replicas)
    if longest and longest in replicas:
        entries_lost |= prefixes[0][0].bank in (bank, "") and stored.count(_ENTRY_MARKER) > longest.count(b"\n")
    else:
        entries_lost |= len(stored) > len(longest)

    merged, lines = parse_valid_prefix(longest)[0], [longest]

    def append_entry(entry: Entry) -> None:
        while isinstance(entry, Reservation) and entry.run in merged.reservations:
            entry = replace(entry, run=f"{entry.run}+")
        line, head = merged.format_line(entry)
        merged.apply_entry(entry, head)
        lines.append(line.encode("ascii"))

    if not longest:
        append_entry(LedgerHeader(bank))
    for prefix, state in branches.items():
        if not any(other != prefix and other.startswith(prefix) for other in branches):
            for reservation in list(_find_diverging_runs(state, branches[longest])):
                append_entry(replace(reservation, run=f"{reservation.run[:900]}-recovered"))
    if entries_lost:
        unit = next((reservation.unit for reservation in merged.reservations.values()), UNKNOWN_UNIT)
        append_entry(Reservation(LOST_RUN, unit, False, None, 0.0, ()))
    return b"".join(lines), entries_lost


def _find_diverging_runs(branch: LedgerState, trunk: LedgerState) -> Iterator[Reservation]:
    """Yield the reservation of each run for which `branch` has an entry that `trunk` lacks."""
    for run, reservation in branch.reservations.items():
        if trunk.reservations.get(run) != reservation or not branch.charges[run].items() <= trunk.charges[run].items():
            yield reservation

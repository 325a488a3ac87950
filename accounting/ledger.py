"""A bank's durable record of what it reserved and what it released: write first, then release."""

import json
import math
import os
import shlex
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from types import MappingProxyType
from typing import Self

from dpxfin.accounting import checkpoints
from dpxfin.accounting.entries import (
    MAX_LEDGER_BYTES,
    MAX_LINE_BYTES,
    BudgetExceeded,
    Charge,
    Entry,
    LedgerDamagedError,
    LedgerError,
    LedgerHeader,
    LedgerState,
    parse_ledger,
    parse_valid_prefix,
    require_ledger_size,
)
from dpxfin.accounting.events import Event
from dpxfin.accounting.reservations import Reservation
from dpxfin.accounting.totals import compose_runs
from dpxfin.mechanisms.arguments import require_non_negative, require_rate
from dpxfin.spec import implements

_LIMIT_TOLERANCE = 1e-12  # lets three runs at 0.1 fit a limit of 0.3


class Ledger:
    """One bank's hash-chained ledger, locked against other writers until it is closed. It is not thread-safe.

    Args:
        path: The ledger file, which is created if it is new. With None the ledger exists only in memory.
        bank: The bank's name, which must match the file's header.

    Raises:
        LedgerDamagedError: If the file is damaged, or lacks entries that its checkpoint or anchor holds.
        LedgerError: If the file is in use, or belongs to another bank.
    """

    def __init__(self, path: Path | None, bank: str) -> None:
        header = LedgerHeader(bank)
        self._state, self._content = LedgerState(), bytearray()
        self._files: tuple[FileIO, FileIO] | None = None
        self._anchor: FileIO | None = None
        with ExitStack() as resources:
            if path is not None:
                self._open_files(Path(path), header, resources)
            if not self._content:
                self._append_entry(header)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the lock. The ledger can still be read."""
        self._write_anchor(len(self._content), b"", durable=True)
        self._anchor = None
        self._resources.close()

    @property
    def bank(self) -> str:
        """The bank's name."""
        return self._state.bank

    @property
    def head(self) -> str:
        """The hash of the last line, which commits to every line."""
        return self._state.head

    @property
    def reservations(self) -> Mapping[str, Reservation]:
        """Every run's reservation, by run, oldest first."""
        return MappingProxyType(self._state.reservations)

    def text(self) -> str:
        """Return the content of the ledger file."""
        return self._content.decode("ascii")

    def compute_total(self) -> tuple[float, float]:
        """Return the total (ε, δ) of all reserved runs, by `compose_runs`. ε is infinite if one has no guarantee."""
        return self._state.compute_total()

    def allows(self, run: str, event: Event | None) -> bool:
        """Return whether the reservation of `run` still covers `event`, where None is a release without noise."""
        return self._state.allows(run, event)

    def get_charged_digest(self, run: str, step: str) -> str | None:
        """Return the digest that was recorded for `step` of `run`, or None if the step has not been charged."""
        charge = self._state.charges.get(run, {}).get(step)
        return None if charge is None else charge.digest

    @implements("ACC-18")
    def reserve(self, reservation: Reservation, *, limit: tuple[float, float] | None = None) -> None:
        """Record a run's worst case durably. Repeating a reservation, as a resumed run does, records nothing.

        Args:
            reservation: The run's events and (ε, δ).
            limit: The lifetime (ε, δ) that the total of all runs may not exceed.

        Raises:
            BudgetExceeded: If the total would exceed `limit`.
            LedgerError: If the run already has a different reservation.
        """
        if self.reservations.get(reservation.run) == reservation:
            return
        self._state.validate_entry(reservation)
        if limit is not None:
            max_epsilon, max_delta = require_non_negative("limit[0]", limit[0]), require_rate("limit[1]", limit[1])
            _, epsilon, delta = compose_runs([{**self.reservations, reservation.run: reservation}])
            epsilon = math.inf if epsilon is None else epsilon
            if epsilon > max_epsilon * (1 + _LIMIT_TOLERANCE) or delta > max_delta * (1 + _LIMIT_TOLERANCE):
                raise BudgetExceeded(
                    f"this run would bring bank {self.bank!r} to epsilon {epsilon:.6g} and delta {delta:.3g}, above "
                    f"its lifetime limit of {max_epsilon:g} and {max_delta:g}: request less, or raise the limit"
                )
        self._append_entry(reservation)

    def charge(self, run: str, step: str, event: Event | None, digest: str) -> None:
        """Record a release durably. The release may leave the bank only after this returns.

        Args:
            run: The reserved run.
            step: The step's id, unique within the run.
            event: The release's cost, or None for a release without noise.
            digest: A hash of the released bytes.

        Raises:
            BudgetExceeded: If the step was charged before, or the reservation does not cover `event`.
        """
        self._append_entry(Charge(run, step, event, digest))

    @implements("ACC-21")
    def _append_entry(self, entry: Entry) -> None:
        self._state.validate_entry(entry)
        text, head = self._state.format_line(entry)
        line, offset = text.encode("ascii"), len(self._content)
        if len(line) > MAX_LINE_BYTES or offset + len(line) > MAX_LEDGER_BYTES:
            raise LedgerError(
                f"the ledger of bank {self.bank!r} is full (at most {MAX_LEDGER_BYTES:,} bytes, and "
                f"{MAX_LINE_BYTES:,} a line): archive it, and carry its total over"
            )
        if self._files is not None:
            file, checkpoint = self._files
            if file.closed:
                raise LedgerError(f"the ledger {file.name} is closed: open it again before writing")
            checkpoints.write_tail(file, offset, line)
            try:
                checkpoints.write_tail(checkpoint, offset, line)
            except OSError:
                checkpoints.write_tail(file, offset, b"")
                raise
            self._write_anchor(offset, line, durable=isinstance(entry, Reservation))
        self._content += line
        self._state.apply_entry(entry, head)

    def _write_anchor(self, offset: int, data: bytes, *, durable: bool) -> None:
        """Update the anchor if possible: a full or read-only state directory must not stop a bank."""
        if self._anchor is not None:
            try:
                checkpoints.write_tail(self._anchor, offset, data, durable=durable)
            except OSError:
                self._anchor = None

    def _open_files(self, path: Path, header: LedgerHeader, resources: ExitStack) -> None:
        """Validate the ledger against its replicas, then bring all three files to the same content."""
        directory, checkpoint_path = path.resolve().parent, checkpoints.get_checkpoint_path(path)
        is_registered, is_reused = checkpoints.register_anchors(directory), checkpoints.has_stale_anchors(directory)
        file = checkpoints.open_locked_file(path, resources)
        checkpoint = checkpoints.read_replica(checkpoint_path)
        anchor = b"" if is_reused else checkpoints.read_anchor(path)
        try:
            require_ledger_size(os.fstat(file.fileno()).st_size, "the file")
            stored = file.readall()
            self._state, content = _parse_stored_ledger(stored, header, has_checkpoint=bool(checkpoint))
            _require_replica_covered(content, checkpoint, "checkpoint")
            _require_replica_covered(content, anchor, "anchor in the state directory")
        except LedgerError as error:
            message = (
                f"the ledger {path} cannot be used: {error}. To repair it without lowering what was spent, run "
                f"`dpxfin recover-ledger {shlex.quote(str(path))}`, or call dpxfin.accounting.recover_ledger(path)."
            )
            if anchor and not checkpoint and not os.fstat(file.fileno()).st_size:
                message += (
                    " To start a new ledger for other rows instead, use a new directory, or delete the anchor "
                    f"{checkpoints.get_anchor_path(path)}."
                )
            raise LedgerDamagedError(message) from None
        if content and self.bank != header.bank:
            raise LedgerError(f"{path} is the ledger of bank {self.bank!r}, not of {header.bank!r}")
        self._content += content
        self._files = file, checkpoints.open_file(checkpoint_path, resources)
        # This also syncs an unchanged ledger, whose last line a killed process may have left in the page cache.
        for open_file, current in zip(self._files, (stored, checkpoint), strict=True):
            checkpoints.write_tail(open_file, *_find_changed_tail(current, content))
        checkpoints.sync_directory(directory)
        if is_registered:
            with suppress(OSError):
                self._anchor = checkpoints.open_file(checkpoints.get_anchor_path(path), resources)
        self._write_anchor(*_find_changed_tail(anchor, content), durable=False)


def _find_changed_tail(current: bytes, content: bytes) -> tuple[int, bytes]:
    """Return the offset and the bytes to write there, which turn `current` into `content`."""
    offset = min(len(current), len(content))
    if current[:offset] != content[:offset]:
        offset = next(index for index in range(offset) if current[index] != content[index])
    return offset, content[offset:]


def _parse_stored_ledger(stored: bytes, header: LedgerHeader, *, has_checkpoint: bool) -> tuple[LedgerState, bytes]:
    """Return a ledger file's state and complete lines, without a last line that a crash left incomplete."""
    text, header_line = stored.decode("latin-1"), LedgerState().format_line(header)[0]
    if len(text) <= len(header_line) and header_line[:-1].startswith(text.rstrip("\0")):
        return LedgerState(), b""  # a new file, or one whose header is incomplete
    complete = text[: text.rfind("\n") + 1]
    tail = text[len(complete) :]
    # A power failure can leave zeros instead of the last line. Only a checkpoint shows that they hide no release.
    if len(tail) > MAX_LINE_BYTES or ("\0" in tail and not has_checkpoint):
        raise LedgerError(f"its last {len(tail):,} bytes are unreadable, and may have held several lines")
    if _has_json_prefix(last_line := tail.rstrip("\0")):  # a line that lacks only its newline still counts
        complete += f"{last_line}\n"
    return parse_ledger(complete or text, source="the file"), complete.encode("ascii")


@implements("ACC-21")
def _require_replica_covered(content: bytes, replica: bytes, replica_name: str) -> None:
    """Raise if `replica` is longer than `content`, or if its valid leading lines are not a prefix of `content`."""
    if len(replica) > len(content):
        raise LedgerError(
            f"it has {len(content):,} bytes of entries but its {replica_name} has {len(replica):,}, so it was "
            "truncated, deleted or replaced by an older copy"
        )
    if not content.startswith(replica) and not content.startswith(parse_valid_prefix(replica)[1]):
        raise LedgerError(f"its {replica_name} holds different entries, so it was replaced by another copy")


def _has_json_prefix(text: str) -> bool:
    try:
        json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return True

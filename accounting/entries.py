"""The ledger's lines, and the rules that both the writer and a later reader apply to them."""

import hashlib
import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from typing import Annotated, Literal

import pydantic
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from dpxfin.accounting.events import Event, count_events
from dpxfin.accounting.reservations import Name, Reservation
from dpxfin.accounting.totals import compose_runs
from dpxfin.spec import implements

MAX_LEDGER_BYTES = 16 * 2**20
MAX_LINE_BYTES = 64 * 2**10

_STRICT = ConfigDict(extra="forbid")


class LedgerError(ValueError):
    """A ledger is invalid or in use, or an entry violates its rules."""


class BudgetExceeded(LedgerError):
    """A release or a run exceeds what the bank allowed. Nothing was recorded."""


class LedgerDamagedError(LedgerError):
    """A ledger file is damaged or rolled back. `recover_ledger` repairs it."""


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class LedgerHeader:
    """A ledger's first line, which names its `bank` and `format`."""

    bank: Name
    format: Literal[1] = 1
    entry: Literal["header"] = "header"


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class Charge:
    """One release.

    Attributes:
        run: The reserved run.
        step: The step's id within the run.
        event: The release's cost, or None without noise.
        digest: A hash of the released bytes.
    """

    run: Name
    step: Name
    event: Event | None
    digest: Annotated[str, Field(strict=True, max_length=1000)]
    entry: Literal["charge"] = "charge"


Entry = LedgerHeader | Reservation | Charge
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="entry")])


@dataclass
class LedgerState:
    """The state after replaying a ledger's lines.

    Attributes:
        bank: The bank's name, empty before the header.
        head: The hash of the last line.
        reservations: Each run's reservation, oldest first.
        charges: The charges by run and then by step, oldest first.
    """

    bank: str = ""
    head: str = "0" * 64
    reservations: dict[str, Reservation] = field(default_factory=dict)
    charges: dict[str, dict[str, Charge]] = field(default_factory=dict)
    _remaining_counts: dict[str, Counter[Event]] = field(default_factory=dict, repr=False)

    @implements("ACC-18")
    def compute_total(self) -> tuple[float, float]:
        """Return the total (ε, δ) of all reserved runs. ε is infinite if one has no guarantee."""
        _, epsilon, delta = compose_runs([self.reservations])
        return math.inf if epsilon is None else epsilon, delta

    def allows(self, run: str, event: Event | None) -> bool:
        """Return whether the reservation of `run` still covers `event`, where None is a release without noise."""
        if run not in self.reservations:
            return False
        if event is None:
            return not self.reservations[run].guarantee
        return 0 < event.count <= self._remaining_counts[run][event.with_count(1)]

    @implements("ACC-18")
    def validate_entry(self, entry: Entry) -> None:
        """Raise `LedgerError` unless `entry` may be the next line."""
        if isinstance(entry, LedgerHeader) == bool(self.bank):
            raise LedgerError("a ledger has one header, on its first line")
        if isinstance(entry, Reservation) and entry.run in self.reservations:
            raise LedgerError(f"run {entry.run!r} already has a reservation: resume it unchanged, or start a new run")
        if isinstance(entry, Charge):
            step = f"step {entry.step!r} of run {entry.run!r} at bank {self.bank!r}"
            if entry.run not in self.reservations:
                raise BudgetExceeded(f"{step} has no reservation")
            if entry.step in self.charges[entry.run]:
                raise BudgetExceeded(f"{step} is charged already, and may not be released twice")
            if not self.allows(entry.run, entry.event):
                raise BudgetExceeded(f"{step} exceeds the run's reservation: its event is {entry.event!r}")

    @implements("ACC-19")
    def format_line(self, entry: Entry) -> tuple[str, str]:
        """Return the line of `entry`, chained to `head`, and that line's hash."""
        body = {**_ENTRY.dump_python(entry, mode="json"), "previous": self.head}
        digest = hashlib.sha256(_dump_canonical_json(body).encode()).hexdigest()
        return _dump_canonical_json({**body, "hash": digest}) + "\n", digest

    def apply_entry(self, entry: Entry, head: str) -> None:
        """Update the state with a validated `entry`, whose line has the hash `head`."""
        self.head = head
        if isinstance(entry, LedgerHeader):
            self.bank = entry.bank
        elif isinstance(entry, Reservation):
            self.reservations[entry.run], self.charges[entry.run] = entry, {}
            self._remaining_counts[entry.run] = count_events(entry.events)
        else:
            self.charges[entry.run][entry.step] = entry
            if entry.event is not None:
                self._remaining_counts[entry.run][entry.event.with_count(1)] -= entry.event.count


@implements("ACC-19")
def parse_ledger(text: str, *, source: str, onto: LedgerState | None = None) -> LedgerState:
    """Replay a ledger and validate its hash chain and rules.

    Lines removed from the end, or a chain rebuilt after an edit, change only `head`: compare it with a copy.

    Args:
        text: The ledger's lines.
        source: The ledger's name in error messages.
        onto: The state of the preceding lines, if `text` continues a ledger. It is updated in place.

    Returns:
        The state after the last line.

    Raises:
        LedgerError: If a line is invalid. The message names the first one.
    """
    require_ledger_size(len(text), source)
    *lines, incomplete_line = text.split("\n")
    state = onto or LedgerState()
    for line_number, line in enumerate(lines, start=1):
        try:
            _replay_line(state, line + "\n")
        except LedgerError as error:
            raise LedgerError(f"{source}, line {line_number}: {error}") from None
    if incomplete_line or not lines:
        raise LedgerError(f"{source}, line {len(lines) + 1}: the ledger is truncated")
    return state


def parse_valid_prefix(content: bytes) -> tuple[LedgerState, bytes]:
    """Replay a possibly damaged ledger up to its first invalid or incomplete line.

    Args:
        content: The bytes of a ledger file.

    Returns:
        The state after the valid leading lines, and those lines.
    """
    state, size = LedgerState(), 0
    with suppress(LedgerError):
        for line in BytesIO(content):
            _replay_line(state, line.decode("latin-1"))
            size += len(line)
    return state, content[:size]


def require_ledger_size(size: int, source: str) -> None:
    """Raise `LedgerError`, naming `source`, if `size` exceeds `MAX_LEDGER_BYTES`."""
    if size > MAX_LEDGER_BYTES:
        raise LedgerError(f"{source}: a ledger may hold at most {MAX_LEDGER_BYTES // 2**20} MiB")


def _replay_line(state: LedgerState, line: str) -> None:
    if len(line) > MAX_LINE_BYTES:
        raise LedgerError(f"a line may hold at most {MAX_LINE_BYTES // 2**10} KiB")
    try:
        fields = json.loads(line)
        previous, _ = fields.pop("previous"), fields.pop("hash")
        entry = _ENTRY.validate_python(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        cause = ascii(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}")[1:-1]
        raise LedgerError(f"not a valid entry ({cause[:200]})") from None
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise LedgerError("not a JSON object with a hash and a previous hash") from None
    if previous != state.head:
        raise LedgerError("it does not follow the line before: lines were removed, added or reordered")
    expected, head = state.format_line(entry)
    if line != expected:
        raise LedgerError("it does not match its hash: the line was edited")
    state.validate_entry(entry)
    state.apply_entry(entry, head)


def _dump_canonical_json(fields: dict[str, object]) -> str:
    return json.dumps(fields, sort_keys=True, separators=(",", ":"), allow_nan=False)

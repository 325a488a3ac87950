"""A run's directory while it trains: what is needed to resume it, and its ledgers."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from dpxfin.accounting import Ledger, list_ledgers
from dpxfin.accounting.checkpoints import remove_anchors
from dpxfin.accounting.recovery import UNKNOWN_UNIT
from dpxfin.datasets.schema import Schema
from dpxfin.federation.settings import TrainingSettings
from dpxfin.mechanisms import new_key
from dpxfin.releases.statement import RELEASE_FORMAT, ReleaseFormat
from dpxfin.runtime.files import require_new_path, require_outside_release, stage_output


class RunState(BaseModel):
    """What is needed to resume a run.

    Attributes:
        format: The format of the release. A run that dpxfin 0.1.0 began keeps format 1.
        run: The run's id in the ledgers.
        key: The key of the split, the partition and the server's choices. No bank's noise depends on it.
        settings: The training settings.
        table: The table's schema.
        data_sha256: The hash of the rows.
        ledger: The shared ledger directory, if any.
        initial_model_sha256: The hash of the model from which a warm start continues.
    """

    format: ReleaseFormat = RELEASE_FORMAT
    run: str
    key: str
    settings: TrainingSettings
    table: Schema
    data_sha256: str
    ledger: Path | None
    initial_model_sha256: str | None = None

    @classmethod
    def create_initial(cls, settings: TrainingSettings, schema: Schema, digest: str, ledger: Path | None) -> Self:
        """Create the state of a new run with these `settings`, table `schema` and `digest`, and shared `ledger`."""
        run = secrets.token_hex(8) if settings.seed is None or ledger else f"seed-{settings.seed}"
        key = new_key(settings.seed).hex()
        return cls(run=run, key=key, settings=settings, table=schema, data_sha256=digest, ledger=ledger)


class RunDirectory:
    """The directory of a run at `path`, with its `release` and `internal` subdirectories."""

    def __init__(self, path: Path) -> None:
        self.path, self.release, self.internal = path, path / "release", path / "internal"
        self._unfinished = self.internal / "unfinished"
        self._state_file = self._unfinished / "state.json"

    def require_absent(self) -> None:
        """Raise `ValueError` if the directory exists."""
        if self._state_file.exists() and not self.release.exists():
            raise ValueError(f"{self.path} already exists, and holds an unfinished run. Add --resume to finish it.")
        require_new_path(self.path)

    def read_state(self) -> RunState:
        """Read the state of an unfinished run, or raise `ValueError` if there is none."""
        if self.release.exists():
            raise ValueError(f"{self.path} is finished, so there is nothing to resume")
        try:
            return RunState.model_validate_json(self._state_file.read_bytes())
        except (OSError, ValidationError):
            raise ValueError(f"{self.path} holds no unfinished run to resume") from None

    def require_same_inputs(self, saved: RunState, current: RunState) -> None:
        """Raise `ValueError` if `current` differs from `saved` in more than its id, key or device."""
        labels = {"settings": "the settings", "table": "the columns", "data_sha256": "the rows", "ledger": "--ledger"}
        labels |= {"initial_model_sha256": "--warm-start"}
        current = current.model_copy(
            update={"settings": current.settings.model_copy(update={"device": saved.settings.device})}
        )
        if changed := [label for field, label in labels.items() if getattr(saved, field) != getattr(current, field)]:
            raise ValueError(
                f"{self.path} cannot resume, since {' and '.join(changed)} changed. Repeat the same command."
            )

    def get_start_time_ns(self) -> int:
        """Return when the unfinished run began, in nanoseconds since the epoch."""
        return self._state_file.stat().st_mtime_ns

    @property
    def total_directory(self) -> Path:
        """The directory that stores the totals of a simulation with shared noise."""
        return self._unfinished / "totals"

    def get_response_directory(self, bank: str) -> Path:
        """Return the directory that stores the responses of `bank`."""
        return self._unfinished / "answers" / bank

    @contextmanager
    def open(self, state: RunState, banks: Sequence[str], *, resume: bool) -> Iterator[dict[str, Ledger]]:
        """Create the directory and lock the ledgers. The resume state is removed only after success.

        Args:
            state: The run's state.
            banks: The participating banks.
            resume: Whether the directory already exists.

        Yields:
            The banks' ledgers, and any others in the same directory, by name.
        """
        directory = state.ledger or self._unfinished / "ledger"
        if directory.exists() and not directory.is_dir():
            raise ValueError(f"the ledger {directory} must be a directory")
        with ExitStack() as locks:

            def open_ledgers() -> dict[str, Ledger]:
                return lock_ledgers(directory, banks, state.settings.unit, locks)

            ledgers = open_ledgers() if state.ledger else {}  # first, so that a busy ledger leaves no directory behind
            if not resume:
                self.require_absent()
                with stage_output(self.path) as temporary:
                    state_file = temporary / self._state_file.relative_to(self.path)
                    state_file.parent.mkdir(parents=True)
                    state_file.write_text(state.model_dump_json(), encoding="utf-8")
            ledgers = ledgers or open_ledgers()
            for name in banks:
                if self.get_response_directory(name).exists() and state.run not in ledgers[name].reservations:
                    raise ValueError(f"{directory} has lost the entries of {name}. Restore its ledger, then resume.")
            yield ledgers
        shutil.rmtree(self._unfinished)
        remove_anchors(self._unfinished / "ledger")


def lock_ledgers(directory: Path, names: Sequence[str], unit: str, locks: ExitStack) -> dict[str, Ledger]:
    """Open every ledger of a directory, because all of them count towards its total.

    Args:
        directory: The ledger directory.
        names: The ledgers to create if they are new.
        unit: The privacy unit of the next run.
        locks: Closing it closes the ledgers.

    Returns:
        The ledgers by name, starting with `names`.

    Raises:
        ValueError: If a ledger is damaged, deleted or in use, or holds runs of another unit.
    """
    require_outside_release(directory)
    ledgers = {path.stem: locks.enter_context(Ledger(path, path.stem)) for path in list_ledgers(directory)}
    units = {reservation.unit for ledger in ledgers.values() for reservation in ledger.reservations.values()}
    if other_units := units - {unit, UNKNOWN_UNIT}:
        raise ValueError(
            f"the ledger {directory} counts ε for one {other_units.pop()}, which does not add to ε for one {unit}. "
            "Keep a ledger for each unit."
        )
    requested = {
        name: ledgers.get(name) or locks.enter_context(Ledger(directory / f"{name}.jsonl", name)) for name in names
    }
    return requested | ledgers

"""The files behind a ledger: the ledger itself, its checkpoint and its anchor.

The checkpoint is a replica beside the ledger. The anchor is a replica in the user's state directory, keyed by the
identity of the ledger's directory. A line reaches a replica only after it is durable in the ledger, so no crash leaves
a replica ahead.
"""

import os
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

from dpxfin.accounting import identities
from dpxfin.accounting.entries import MAX_LEDGER_BYTES, MAX_LINE_BYTES, LedgerError, parse_valid_prefix

CHECKPOINT_SUFFIX = ".checkpoint"


def get_state_directory() -> Path:
    """Return `$XDG_STATE_HOME/dpxfin` if that variable is an absolute path, or else the platform's state directory."""
    from platformdirs import user_state_path

    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    return state_home / "dpxfin" if state_home.is_absolute() else user_state_path("dpxfin", appauthor=False)


def get_checkpoint_path(ledger_path: Path) -> Path:
    """Return the path of the checkpoint of the ledger at `ledger_path`, after following symbolic links."""
    return Path(f"{ledger_path.resolve()}{CHECKPOINT_SUFFIX}")


def get_anchor_path(ledger_path: Path) -> Path:
    """Return the path of the anchor of the ledger at `ledger_path`, or raise `OSError` if there is none yet."""
    resolved_path = ledger_path.resolve()
    return _get_anchor_directory(resolved_path.parent) / resolved_path.name


def read_anchor(ledger_path: Path) -> bytes:
    """Return the anchor of the ledger at `ledger_path`, or no bytes if the state directory is unavailable."""
    try:
        return read_replica(get_anchor_path(ledger_path))
    except (OSError, RuntimeError):
        return b""


def read_replica(path: Path) -> bytes:
    """Return the file at `path` up to one byte past a ledger's size limit, or no bytes if it does not exist."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_LEDGER_BYTES + 1)
    except FileNotFoundError:
        return b""


def list_ledgers(directory: Path) -> list[Path]:
    """List the ledgers of a directory, including deleted ones that a checkpoint or an anchor still records.

    Args:
        directory: A directory of `NAME.jsonl` files. It need not exist.

    Returns:
        The sorted paths. Opening a deleted ledger raises `LedgerDamagedError`.
    """
    names = {path.name for path in directory.glob("*.jsonl")}
    names |= {path.stem for path in directory.glob(f"*.jsonl{CHECKPOINT_SUFFIX}")}
    if not has_stale_anchors(directory):
        names |= {anchor.name for anchor in list_anchors(directory) if anchor.suffix == ".jsonl"}
    return [directory / name for name in sorted(names)]


def list_anchors(directory: Path) -> list[Path]:
    """List the anchor files of the ledgers in `directory`. An unavailable state directory has none."""
    try:
        return sorted(_get_anchor_directory(directory).iterdir())
    except (OSError, RuntimeError):
        return []


def has_stale_anchors(directory: Path) -> bool:
    """Return whether the path `directory` was reused by a directory that is new or unrelated.

    That is so if the directory has no identifier, and each anchored file is absent or starts with another run.
    """
    if identities.read_identifier(directory):
        return False
    for anchor in list_anchors(directory):
        ledger_path = directory / anchor.name
        for path in (ledger_path, get_checkpoint_path(ledger_path)):
            if path.exists():
                first_run, anchored_run = _read_first_run(path), _read_first_run(anchor)
                if None in (first_run, anchored_run) or first_run == anchored_run:
                    return False
    return True


def register_anchors(directory: Path) -> bool:
    """Create `directory` if it is new, and link it to its anchors, wherever it was when they were written.

    Args:
        directory: A ledger directory, as a resolved path.

    Returns:
        Whether the anchors may be written. They may not if the state directory is unavailable.
    """
    from filelock import lock_descriptor

    with suppress(OSError, RuntimeError), ExitStack() as resources:
        root = _get_anchor_root()
        directory.mkdir(parents=True, exist_ok=True)
        lock_descriptor(open_file(root / "lock", resources).fileno(), blocking=True)
        identifier = None if has_stale_anchors(directory) else identities.find_identifier(root, directory)
        identities.register_directory(root, directory, identifier)
        return True
    return False


def remove_anchors(directory: Path) -> None:
    """Remove the anchors and the identifier of `directory`, whose ledgers were temporary."""
    with suppress(OSError, RuntimeError):
        identities.unregister_directory(_get_anchor_root(), directory)


def open_file(path: Path, resources: ExitStack) -> FileIO:
    """Open or create `path` for reading and writing, without truncating it. Closing `resources` closes the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return resources.enter_context(
        FileIO(path, "r+", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))
    )


def open_locked_file(path: Path, resources: ExitStack) -> FileIO:
    """Open or create `path`, and lock the file itself, so that links share the lock and no lock file goes stale.

    Args:
        path: The ledger file.
        resources: Closing it unlocks and closes the file.

    Returns:
        The open file.

    Raises:
        LedgerError: If another writer holds the lock.
    """
    from filelock import lock_descriptor, unlock_descriptor

    file = open_file(path, resources)
    if not lock_descriptor(file.fileno(), blocking=False):
        raise LedgerError(f"the ledger {path} is in use by another run: wait for it to finish")
    resources.callback(unlock_descriptor, file.fileno())
    return file


def sync_directory(directory: Path) -> None:
    """Make the file names in `directory` durable."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_tail(file: FileIO, offset: int, data: bytes, *, durable: bool = True) -> None:
    """Replace the end of a file.

    Args:
        file: An open file.
        offset: The number of leading bytes to keep.
        data: The bytes that follow them.
        durable: Whether to wait until the file is on disk.

    Raises:
        OSError: If the write fails. The file then ends at `offset`.
    """
    try:
        file.seek(offset)
        while data:
            data = data[file.write(data) :]
        file.truncate()
        if durable:
            os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            file.truncate(offset)
        raise


def _get_anchor_root() -> Path:
    return get_state_directory() / "anchors"


def _get_anchor_directory(directory: Path) -> Path:
    root = _get_anchor_root()
    if (identifier := identities.find_identifier(root, directory)) is None:
        raise FileNotFoundError(f"{directory} has no anchors")
    return root / identifier


def _read_first_run(path: Path) -> str | None:
    """Return the hash of a ledger's first reservation, or None if it has no readable one."""
    with suppress(OSError), path.open("rb") as file:
        state, _ = parse_valid_prefix(file.readline(MAX_LINE_BYTES) + file.readline(MAX_LINE_BYTES))
        if state.reservations:
            return state.head
    return None

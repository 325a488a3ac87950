"""The identity of a ledger directory, by which its anchors are found after it is moved, copied or restored.

A hidden file in the directory holds a random identifier. Under the anchors' root, `IDENTIFIER/` holds the anchors,
`IDENTIFIER.path` the directory's last path, and `HASH.id` the last identifier at the path with that hash.
"""

import os
import re
import secrets
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

IDENTIFIER_FILE = ".dpxfin-ledger-id"


def read_identifier(directory: Path) -> str | None:
    """Return the identifier that `directory` holds, or None if it has no valid one."""
    return _parse_identifier(directory / IDENTIFIER_FILE)


def find_identifier(root: Path, directory: Path) -> str | None:
    """Return the identifier that `directory` holds, or else the last one that `root` records for its path."""
    return read_identifier(directory) or _parse_identifier(_get_index_path(root, directory))


def register_directory(root: Path, directory: Path, identifier: str | None) -> None:
    """Record `directory` as the only holder of its identifier. The caller must hold the lock of `root`.

    A moved directory keeps its identifier. A copy of a directory that still exists gets a new one, and a copy of the
    original's anchors, so it must hold everything that the original has spent by then.

    Args:
        root: The directory of all anchors.
        directory: An existing ledger directory, as a resolved path.
        identifier: The directory's identifier, or None for a new directory.
    """
    original = None if identifier is None else _read_last_path(root, identifier)
    is_copy = original is not None and read_identifier(original) == identifier and not original.samefile(directory)
    if identifier is None or is_copy:
        inherited_anchors = [] if identifier is None else list((root / identifier).glob("*"))
        identifier = secrets.token_hex(16)
        (root / identifier).mkdir()
        for anchor in inherited_anchors:
            content = anchor.read_bytes()  # the original may be writing its last line
            (root / identifier / anchor.name).write_bytes(content[: content.rfind(b"\n") + 1])
    _replace_content(root / f"{identifier}.path", os.fsencode(directory))
    _replace_content(_get_index_path(root, directory), identifier.encode())
    _replace_content(directory / IDENTIFIER_FILE, identifier.encode())


def unregister_directory(root: Path, directory: Path) -> None:
    """Remove the identifier of `directory`, and its anchors under `root` unless they have moved to another path."""
    identifier = find_identifier(root, directory)
    if identifier is not None and _read_last_path(root, identifier) == directory.resolve():
        shutil.rmtree(root / identifier, ignore_errors=True)
        (root / f"{identifier}.path").unlink()
    _get_index_path(root, directory).unlink(missing_ok=True)
    (directory / IDENTIFIER_FILE).unlink(missing_ok=True)


def _get_index_path(root: Path, directory: Path) -> Path:
    return root / f"{sha256(os.fsencode(directory.resolve())).hexdigest()[:32]}.id"


def _read_last_path(root: Path, identifier: str) -> Path | None:
    content = _read_content(root / f"{identifier}.path")
    return Path(os.fsdecode(content)) if content else None


def _parse_identifier(path: Path) -> str | None:
    match = re.fullmatch(rb"([0-9a-f]{32})\s*", _read_content(path))
    return match[1].decode() if match else None


def _read_content(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 16)
    return b""


def _replace_content(path: Path, content: bytes) -> None:
    if _read_content(path) != content:
        temporary_path = path.with_name(f"{path.name}.new")
        temporary_path.write_bytes(content)
        temporary_path.replace(path)

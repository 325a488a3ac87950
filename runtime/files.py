"""Validation of output paths, and atomic writes."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LEDGER_SUFFIXES = (".jsonl", ".checkpoint")


def require_new_path(path: Path, *, overwrite: bool = False) -> None:
    """Check that an output may be written at `path`.

    Args:
        path: The output file or directory.
        overwrite: Whether an existing file may be replaced. A directory or a ledger file is never replaced.

    Raises:
        ValueError: `path` is inside a release, or it exists and may not be replaced.
    """
    require_outside_release(path)
    if os.path.lexists(path) and not (overwrite and path.is_file() and path.suffix not in _LEDGER_SUFFIXES):
        raise ValueError(f"{path} already exists, and was not modified. Choose another output path, or remove it.")


def require_outside_release(path: Path) -> None:
    """Check that `path` is outside every release, because a release may leave the bank with all its files.

    Args:
        path: The output file or directory. Symbolic links are resolved.

    Raises:
        ValueError: `path` or one of its parents is a release directory.
    """
    resolved_path = path.resolve()
    for directory in (resolved_path, *resolved_path.parents):
        if (directory / "SHA256SUMS").exists() and (directory / "privacy.json").exists():
            raise ValueError(
                f"{path} is inside the release {directory}, which must not change. Choose another output path."
            )


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Stage a file or directory, and rename it to `path` if the block succeeds.

    Staged files are synced to disk before the rename. If the block raises, they are deleted and `path` is unchanged.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        A temporary path in the same directory, with the same suffix, at which the caller creates the output.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield temporary_path
        for staged_path in [temporary_path, *temporary_path.rglob("*")]:
            if staged_path.is_file():
                with staged_path.open("rb+") as file:
                    os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Create or replace a file, so that a reader never sees partial content.

    Args:
        path: The destination. Missing parent directories are created.
        content: The file's content. Text is encoded as UTF-8.
    """
    with stage_output(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)

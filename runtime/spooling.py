"""Temporary files without a name, which the operating system deletes even if the process is killed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dpxfin.runtime.files import stage_output

_MAX_MEMORY_BYTES = 32 << 20
_RECORD_CHUNK_SIZE = 1 << 19


class RecordSpool:
    """Fixed-size records that are appended first, and then read any number of times. It is a context manager.

    The first 32 MiB stay in memory. A larger spool moves to the system's temporary directory.

    Args:
        **fields: The type of each field, by name.

    >>> with RecordSpool(score=np.float64) as spool:
    ...     spool.append(score=np.array([0.5, 0.25]))
    ...     [chunk["score"].tolist() for chunk in spool.read_chunks()]
    [[0.5, 0.25]]
    """

    def __init__(self, **fields: DTypeLike) -> None:
        self._dtype = np.dtype(list(fields.items()))
        self._file = SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115 (closed by __exit__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, **columns: ArrayLike) -> None:
        """Append one record for each element of `columns`, which has an array or a scalar for every field."""
        records = np.empty(max(map(np.size, columns.values())), self._dtype)
        for name in self._dtype.names or ():
            records[name] = columns[name]
        self._file.write(records.tobytes())

    def read_chunks(self) -> Iterator[NDArray[np.void]]:
        """Yield the records in order, as structured arrays of bounded size."""
        self._file.seek(0)
        while content := self._file.read(_RECORD_CHUNK_SIZE * self._dtype.itemsize):
            yield np.frombuffer(content, self._dtype)


@contextmanager
def open_staged_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for a long job, and copy it atomically to `path` if the block succeeds.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        A binary file that has no name while the job runs, so SIGKILL leaves nothing in the directory.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=path.parent) as file:
        yield file
        file.seek(0)
        with stage_output(path) as staged_path, staged_path.open("wb") as staged_file:
            shutil.copyfileobj(file, staged_file, 1 << 20)

"""Arrow record batches that are appended under a key and read back by key, in bounded memory."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import IO, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

MAX_MEMORY_BYTES = 64 << 20


class _FileRange(NamedTuple):
    offset: int
    size: int
    schema: pa.Schema


class BatchSpool:
    """A thread-safe store of record batches. It is a context manager.

    Batches beyond the first 64 MiB go to a temporary file that only its owner can read and that has no name. The
    operating system therefore deletes it when the spool is closed, and when the process ends for any reason.

    Args:
        directory: Where the file is created. The default is the system's temporary directory.

    >>> with BatchSpool() as spool:
    ...     spool.append("north", pa.record_batch({"x": [1, 2]}))
    ...     [batch["x"].to_pylist() for batch in spool.read_batches("north")]
    [[1, 2]]
    """

    def __init__(self, directory: Path | None = None) -> None:
        self._directory, self._lock = directory, Lock()
        self._entries: dict[Hashable, list[pa.RecordBatch | _FileRange]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._memory_size = self._file_size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._entries.clear()
        if self._file is not None:
            self._file.close()

    def append(self, key: Hashable, batch: pa.RecordBatch) -> None:
        """Store `batch` after the other batches of `key`.

        Raises:
            OSError: The temporary file cannot be created or written.
        """
        with self._lock:
            if self._file is None and (memory_size := self._memory_size + batch.nbytes) <= MAX_MEMORY_BYTES:
                self._memory_size = memory_size
                self._entries[key].append(batch)
                return
            content = batch.serialize()
            self._write(memoryview(content))
            self._entries[key].append(_FileRange(self._file_size, content.size, batch.schema))
            self._file_size += content.size

    def distribute(self, name: str, keys: NDArray[np.integer], batch: pa.RecordBatch) -> dict[int, int]:
        """Append each row of `batch`, in order, under (`name`, its element of `keys`). Return the row counts by key."""
        order = np.argsort(keys, kind="stable")
        batch, keys = batch.take(order), keys[order]
        starts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
        row_counts = dict(zip(keys[starts].tolist(), np.diff(starts, append=len(keys)).tolist(), strict=True))
        for start, (key, row_count) in zip(starts.tolist(), row_counts.items(), strict=True):
            self.append((name, key), batch.slice(start, row_count))
        return row_counts

    def read_batches(self, key: Hashable) -> Iterator[pa.RecordBatch]:
        """Yield the batches of `key` in the order in which they were appended."""
        for entry in self._entries.get(key, ()):
            yield self._read(entry) if isinstance(entry, _FileRange) else entry

    def _write(self, content: memoryview) -> None:
        try:
            if self._file is None:
                self._file = TemporaryFile(prefix="dpxfin-", dir=self._directory, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.seek(self._file_size)
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise OSError(
                f"cannot write a temporary file in {self._directory or gettempdir()} after "
                f"{self._file_size / 2**30:.1f} GiB: {error.strerror}. Free some space there"
                f"{'' if self._directory else ', or set TMPDIR to another directory'}."
            ) from None

    def _read(self, entry: _FileRange) -> pa.RecordBatch:
        assert self._file is not None
        with self._lock:
            self._file.seek(entry.offset)
            content = self._file.read(entry.size)
        return pa.ipc.read_record_batch(pa.py_buffer(content), entry.schema)

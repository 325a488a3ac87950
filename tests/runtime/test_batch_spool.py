import os
import stat

import numpy as np
import pyarrow as pa
import pytest

from dpxfin.runtime import batch_spool
from dpxfin.runtime.batch_spool import BatchSpool


@pytest.mark.parametrize("memory_bytes", [0, 100, 1 << 20])
def test_distribute_keeps_the_order_of_each_key(monkeypatch, tmp_path, memory_bytes):
    monkeypatch.setattr(batch_spool, "MAX_MEMORY_BYTES", memory_bytes)
    numbers = np.arange(60)
    with BatchSpool(tmp_path) as spool:
        for part in np.split(numbers, [25, 25]):
            spool.distribute("rows", part % 3, pa.record_batch({"number": part, "text": part.astype(str)}))
        for key in range(3):
            table = pa.Table.from_batches(spool.read_batches(("rows", key)))
            assert table["number"].to_pylist() == [*map(int, table["text"].to_pylist())] == numbers[key::3].tolist()
        assert not list(spool.read_batches(("rows", 3)))


def test_file_is_owner_only_has_no_name_and_is_closed_after_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(batch_spool, "MAX_MEMORY_BYTES", 0)
    with pytest.raises(KeyboardInterrupt), BatchSpool(tmp_path) as spool:
        spool.append("rows", pa.record_batch({"x": [1]}))
        status = os.fstat(spool._file.fileno())
        assert (stat.S_IMODE(status.st_mode), status.st_nlink, list(tmp_path.iterdir())) == (0o600, 0, [])
        raise KeyboardInterrupt
    assert spool._file.closed


def test_write_error_names_the_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(batch_spool, "MAX_MEMORY_BYTES", 0)
    with BatchSpool(tmp_path / "absent") as spool, pytest.raises(OSError, match=r"temporary file in .*absent"):
        spool.append("rows", pa.record_batch({"x": [1]}))

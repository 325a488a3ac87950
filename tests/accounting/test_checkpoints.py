"""Where the replicas are stored, and how they reach the disk. The paths are part of the stored format."""

import errno
import os
import shutil
import stat
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from unittest.mock import Mock

import pytest

from dpxfin.accounting import (
    Gaussian,
    Ledger,
    LedgerDamagedError,
    Reservation,
    RunningTotal,
    checkpoints,
    list_ledgers,
    parse_ledger,
    read_running_total,
    record_run,
    recover_ledger,
)
from dpxfin.spec import verifies

EVENT = Gaussian(noise_multiplier=1.0)
RUN = Reservation("run", "transaction", True, 1.0, 1e-8, (EVENT,))


def hash_text(text):
    return sha256(text.encode()).hexdigest()[:32]


def write_ledger(path):
    with Ledger(path, path.stem) as ledger:
        ledger.reserve(RUN)
    return path


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "dpxfin"


@pytest.fixture
def synced_names(tmp_path, monkeypatch):
    """The path of each synced file or directory, relative to `tmp_path`, with "anchor" for an anchor."""
    names = []

    def record_sync(descriptor):
        path = next(
            path for path in [*tmp_path.rglob("*"), tmp_path] if path.stat().st_ino == os.fstat(descriptor).st_ino
        )
        names.append("anchor" if "anchors" in path.parts else path.relative_to(tmp_path).as_posix())

    monkeypatch.setattr(os, "fsync", record_sync)
    return names


def test_state_home_takes_precedence_over_platform_directory(state_directory, monkeypatch):
    monkeypatch.setattr("platformdirs.user_state_path", lambda name, appauthor: Path(f"/{name}/{appauthor}"))
    assert checkpoints.get_state_directory() == state_directory
    monkeypatch.delenv("XDG_STATE_HOME")
    assert checkpoints.get_state_directory() == Path("/dpxfin/False")


def test_anchor_is_stored_under_identifier_of_ledger_directory(tmp_path, state_directory):
    path, root = write_ledger(tmp_path / "north.jsonl"), state_directory / "anchors"
    identifier = (tmp_path / ".dpxfin-ledger-id").read_text()
    assert (root / identifier / path.name).read_bytes() == path.read_bytes()
    assert (root / f"{identifier}.path").read_text() == str(tmp_path)
    assert (root / f"{hash_text(str(tmp_path))}.id").read_text() == identifier
    checkpoints.remove_anchors(tmp_path)
    assert [path.name for path in root.iterdir()] == ["lock"]
    assert not (tmp_path / ".dpxfin-ledger-id").exists()


def test_invalid_identifier_is_replaced_by_last_one_at_its_path(tmp_path):
    path, identifier_file = write_ledger(tmp_path / "north.jsonl"), tmp_path / ".dpxfin-ledger-id"
    identifier = identifier_file.read_text()
    identifier_file.write_text("../outside")
    write_ledger(path)
    assert identifier_file.read_text() == identifier


def test_removing_anchors_of_old_path_keeps_those_of_moved_directory(tmp_path):
    write_ledger(tmp_path / "old" / "north.jsonl")
    path = write_ledger((tmp_path / "old").rename(tmp_path / "new") / "north.jsonl")
    checkpoints.remove_anchors(tmp_path / "old")
    assert checkpoints.read_anchor(path) == path.read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_ledger_is_created_without_execute_permission(tmp_path):
    assert not write_ledger(tmp_path / "north.jsonl").stat().st_mode & (stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH)


def test_ledger_is_listed_by_any_one_of_its_files(tmp_path):
    write_ledger(tmp_path / "anchor.jsonl").unlink()
    (tmp_path / "anchor.jsonl.checkpoint").write_bytes(b"")
    write_ledger(tmp_path / "lost.jsonl").unlink()
    (tmp_path / "lost.jsonl.checkpoint").unlink()
    for name in ("plain.jsonl", "checkpoint.jsonl.checkpoint", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.stem for path in list_ledgers(tmp_path)] == ["anchor", "checkpoint", "lost", "plain"]


def test_anchors_are_stale_only_if_ledger_starts_with_another_run(tmp_path):
    path = write_ledger(tmp_path / "north.jsonl")
    checkpoints.get_checkpoint_path(path).unlink()
    (tmp_path / ".dpxfin-ledger-id").unlink()
    assert not checkpoints.has_stale_anchors(tmp_path)
    path.write_bytes(write_ledger(tmp_path / "other" / "south.jsonl").read_bytes())
    assert checkpoints.has_stale_anchors(tmp_path)
    path.unlink()
    path.mkdir()  # unreadable, so its first run is unknown
    assert not checkpoints.has_stale_anchors(tmp_path)


def test_ledger_works_for_user_without_home_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "get_state_directory", Mock(side_effect=RuntimeError("no home directory")))
    assert "run" in parse_ledger(write_ledger(tmp_path / "north.jsonl").read_text(), source="file").reservations
    assert record_run(RUN, ["amount"]) is None


def test_replica_is_read_to_one_byte_past_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_LEDGER_BYTES", 3)
    (tmp_path / "replica").write_bytes(b"123456")
    assert checkpoints.read_replica(tmp_path / "replica") == b"1234"


def test_failed_write_raises_its_own_error_if_rollback_fails_too():
    file = Mock(write=Mock(side_effect=OSError(errno.ENOSPC, "disk full")), truncate=Mock(side_effect=OSError))
    with pytest.raises(OSError, match="disk full"):
        checkpoints.write_tail(file, 0, b"line")


@verifies("ACC-21")
@pytest.mark.skipif(os.name != "posix", reason="only POSIX syncs directories")
def test_files_are_synced_in_order_of_proof(tmp_path, synced_names):
    def take_synced_names():
        names, synced_names[:] = list(synced_names), []
        return names

    path, replicas = tmp_path / "north.jsonl", ["north.jsonl", "north.jsonl.checkpoint"]
    with Ledger(path, "north") as ledger:
        assert take_synced_names() == [*replicas, ".", *replicas]
        ledger.reserve(RUN)
        assert take_synced_names() == [*replicas, "anchor"]
        ledger.charge("run", "step", EVENT, "")
        assert take_synced_names() == replicas
    ledger.close()
    assert take_synced_names() == ["anchor"]
    assert checkpoints.read_anchor(path) == path.read_bytes()
    path.write_bytes(b"")
    recover_ledger(path)
    assert synced_names[:3] == ["north.jsonl.checkpoint.new", ".", "north.jsonl"]


def test_failed_anchor_write_does_not_stop_ledger(tmp_path, monkeypatch):
    write_tail = checkpoints.write_tail

    def fail_on_anchor(file, *arguments, **options):
        if "anchors" in str(file.name):
            raise OSError(errno.ENOSPC, "disk full")
        write_tail(file, *arguments, **options)

    monkeypatch.setattr(checkpoints, "write_tail", Mock(side_effect=fail_on_anchor))
    path = write_ledger(tmp_path / "north.jsonl")
    assert "run" in parse_ledger(path.read_text(), source="file").reservations
    assert (
        sum("anchors" in str(getattr(call.args[0], "name", "anchors")) for call in checkpoints.write_tail.mock_calls)
        == 1
    )


def test_closed_file_is_unlocked(tmp_path):
    for _ in range(2):
        with ExitStack() as resources:
            file = checkpoints.open_locked_file(tmp_path / "north.jsonl", resources)
            with pytest.raises(ValueError, match="is in use by another run"):
                checkpoints.open_locked_file(tmp_path / "north.jsonl", resources)
        assert file.closed


def test_oversized_ledger_is_rejected_before_it_is_read(tmp_path):
    with (tmp_path / "north.jsonl").open("wb") as file:
        file.truncate(2**24 + 1)
    with pytest.raises(LedgerDamagedError, match="cannot be used: the file: a ledger may hold at most 16 MiB"):
        Ledger(tmp_path / "north.jsonl", "north")


def test_default_ledger_stores_each_run_under_hashes_of_key_and_id(state_directory):
    directory = record_run(RUN, ["Label", "amount", "label"])
    assert directory == state_directory / "ledgers" / hash_text('["transaction", ["amount", "label"]]')
    state = parse_ledger((directory / f"{hash_text('run')}.jsonl").read_text(), source="file")
    assert (state.bank, state.reservations) == ("default", {"run": RUN})


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_default_ledger_counts_special_file_as_unreadable(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe.jsonl")
    monkeypatch.setattr(checkpoints, "read_replica", lambda path: pytest.fail("reading a named pipe would block"))
    assert read_running_total(tmp_path) == RunningTotal(tmp_path, 0, 0.0, 0.0, 0, 1)


@pytest.mark.parametrize("damage", ["deleted file", "emptied file", "deleted directory", "deleted replica"])
def test_default_ledger_keeps_run_that_one_replica_lacks(damage):
    directory = record_run(RUN, ["amount"])
    expected, (path,) = read_running_total(directory), directory.iterdir()
    {
        "deleted file": path.unlink,
        "emptied file": lambda: path.write_bytes(b""),
        "deleted directory": lambda: shutil.rmtree(directory),
        "deleted replica": lambda: shutil.rmtree(f"{directory}.replica"),
    }[damage]()
    assert read_running_total(directory) == expected
    assert expected.run_count == 1

"""Rollback detection by checkpoint and anchor, and recovery."""

import errno
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dpxfin.accounting import (
    BudgetExceeded,
    Gaussian,
    Ledger,
    LedgerDamagedError,
    LedgerError,
    RecoveryResult,
    Reservation,
    checkpoints,
    list_ledgers,
    recover_ledger,
)
from dpxfin.spec import verifies

EVENT = Gaussian(noise_multiplier=1.0)


def charge_run(path, run):
    with Ledger(path, path.stem) as ledger:
        ledger.reserve(Reservation(run, "transaction", True, 1.0, 1e-8, (EVENT,)))
        ledger.charge(run, "step", EVENT, "digest")
    return ledger.text().encode()


def keep_lines(content, line_count):
    return b"".join(content.splitlines(keepends=True)[:line_count])


def assert_rejected(path, message=None):
    with pytest.raises(LedgerDamagedError, match=message) as error:
        Ledger(path, path.stem)
    assert f"`dpxfin recover-ledger {path}`" in str(error.value)


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def path(tmp_path):
    ledger_path = tmp_path / "ledger" / "north.jsonl"
    charge_run(ledger_path, "a")
    charge_run(ledger_path, "b")
    return ledger_path


@pytest.fixture
def checkpoint(path):
    return path.with_name("north.jsonl.checkpoint")


DAMAGE = {
    "empty": lambda content: b"",
    "header only": lambda content: keep_lines(content, 1),
    "older copy": lambda content: keep_lines(content, 3),
    "last charge removed": lambda content: keep_lines(content, 4),
    "two bytes removed": lambda content: content[:-2],
    "zeroed tail": lambda content: content[:-40] + bytes(40),
    "zeroed": lambda content: bytes(len(content)),
    "edited": lambda content: content.replace(b'"epsilon":1.0', b'"epsilon":0.1'),
    "line endings converted": lambda content: content.replace(b"\n", b"\r\n"),
    "text appended": lambda content: content + b"notes\n",
}


@verifies("ACC-21")
@pytest.mark.parametrize("surviving_replica", ["checkpoint", "anchor"])
@pytest.mark.parametrize("damage", [*DAMAGE, "deleted"])
def test_recovery_restores_damaged_ledger_exactly(path, checkpoint, state_home, damage, surviving_replica):
    content = path.read_bytes()
    charge_run(path.with_name("south.jsonl"), "a")
    if surviving_replica == "checkpoint":
        shutil.rmtree(state_home)
    else:
        checkpoint.unlink()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(DAMAGE[damage](content))
    assert list_ledgers(path.parent) == [path, path.with_name("south.jsonl")]
    assert_rejected(path)
    assert_rejected(path)
    north, south = recover_ledger(path.parent)
    assert (north, south.repaired) == (RecoveryResult(path, True, False, 2, 2.0, 2e-8), False)
    assert path.read_bytes() == checkpoint.read_bytes() == checkpoints.read_anchor(path) == content
    with Ledger(path, "north") as ledger, pytest.raises(BudgetExceeded, match="charged already"):
        ledger.charge("b", "step", EVENT, "digest")


def test_recovery_undoes_overwrite_by_ledger_of_another_bank(path):
    content, south = path.read_bytes(), path.with_name("south.jsonl")
    for run in "xyz":
        charge_run(south, run)
    shutil.copy(south, path)
    assert_rejected(path, "different entries")
    assert recover_ledger(path) == (RecoveryResult(path, True, False, 2, 2.0, 2e-8),)
    assert path.read_bytes() == content


def test_recovery_keeps_backup_of_replaced_content(path):
    path.write_bytes(b"notes\n")
    recover_ledger(path)
    assert [backup.read_bytes() for backup in path.parent.glob("north.jsonl.damaged-*")] == [b"notes\n"]


@pytest.mark.parametrize("damage", ["empty", "older copy", "zeroed tail", "zeroed", "edited", "deleted"])
def test_open_rebuilds_damaged_checkpoint_from_intact_ledger(path, checkpoint, damage):
    content = path.read_bytes()
    checkpoint.unlink()
    if damage != "deleted":
        checkpoint.write_bytes(DAMAGE[damage](content))
    Ledger(path, "north").close()
    assert path.read_bytes() == checkpoint.read_bytes() == content


@verifies("ACC-21")
@pytest.mark.parametrize("damage", ["zeroed tail", "zeroed", "edited"])
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_recovery_without_intact_replica_voids_guarantee(path, checkpoint, state_home, damage, has_checkpoint):
    damaged = DAMAGE[damage](path.read_bytes())
    shutil.rmtree(state_home)
    checkpoint.unlink()
    for target in (path, checkpoint) if has_checkpoint else (path,):
        target.write_bytes(damaged)
    assert_rejected(path)
    (result,) = recover_ledger(path)
    assert (result.repaired, result.entries_lost, result.epsilon) == (True, True, math.inf)
    with Ledger(path, "north") as ledger:
        assert ledger.reservations["lost-entries"].unit == ("transaction" if damage == "zeroed tail" else "unknown")
        with pytest.raises(BudgetExceeded, match="lifetime limit"):
            ledger.reserve(Reservation("c", "transaction", True, 0.1, 0.0, (EVENT,)), limit=(100, 1))


def test_recovery_counts_damaged_entries_beyond_stale_checkpoint(path, checkpoint, state_home):
    content = path.read_bytes()
    shutil.rmtree(state_home)
    checkpoint.write_bytes(keep_lines(content, 4))
    path.write_bytes(content[:-30] + b"x" + content[-29:])
    assert recover_ledger(path)[0].entries_lost


@verifies("ACC-21")
def test_anchor_detects_directory_restored_from_backup(path, tmp_path):
    backup = shutil.copytree(path.parent, tmp_path / "backup")
    content = charge_run(path, "c")
    charge_run(path.with_name("south.jsonl"), "c")
    shutil.rmtree(path.parent)
    shutil.copytree(backup, path.parent)
    assert_rejected(path, "anchor in the state directory has")
    assert [result.run_count for result in recover_ledger(path.parent)] == [3, 1]
    assert path.read_bytes() == content


@verifies("ACC-21")
@pytest.mark.parametrize("copy_runs", ["d", "de"])
def test_recovery_adds_runs_of_diverging_copy(path, tmp_path, copy_runs):
    copy = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    for run in copy_runs:
        charge_run(copy, run)
    charge_run(path, "c")
    shutil.copy(copy, path)
    assert_rejected(path, "checkpoint holds different entries")
    (result,) = recover_ledger(path)
    assert (result.epsilon, result.entries_lost) == (3.0 + len(copy_runs), False)
    assert not recover_ledger(path)[0].repaired


def test_recovery_reserves_run_again_if_copies_charged_it_differently(path, checkpoint, tmp_path):
    copy = tmp_path / "copy.jsonl"
    copy.write_bytes(keep_lines(path.read_bytes(), 4))
    with Ledger(copy, "north") as ledger:
        ledger.charge("b", "step", EVENT, "another digest")
    shutil.copy(copy, path)
    recover_ledger(path)
    with Ledger(path, "north") as ledger:
        assert list(ledger.reservations) == ["a", "b", "b-recovered"]


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_transferred_directory_opens_whole(path, tmp_path, transfer):
    content = path.read_bytes()
    transfer(path.parent, tmp_path / "elsewhere")
    assert charge_run(tmp_path / "elsewhere" / path.name, "c").startswith(content)


@pytest.mark.parametrize("replacement", ["new", "unrelated"])
def test_reused_path_forgets_previous_directory(path, tmp_path, replacement):
    south = path.with_name("south.jsonl")
    charge_run(south, "a")
    shutil.rmtree(path.parent)
    if replacement == "unrelated":
        charge_run(tmp_path / "other" / path.name, "x")
        shutil.move(tmp_path / "other", path.parent)
    assert south not in list_ledgers(path.parent)
    assert b'"run":"a"' not in charge_run(path, "y") + charge_run(south, "y")


@verifies("ACC-21")
def test_anchor_rejects_directory_whose_ledgers_and_checkpoints_were_deleted(path):
    content = path.read_bytes()
    for file in path.parent.glob("*.jsonl*"):
        file.unlink()
    assert list_ledgers(path.parent) == [path]
    assert_rejected(path, "anchor in the state directory has")
    recover_ledger(path.parent)
    assert path.read_bytes() == content


def test_deleting_anchor_named_in_error_starts_new_ledger(path, checkpoint):
    path.unlink()
    checkpoint.unlink()
    with pytest.raises(LedgerDamagedError) as error:
        Ledger(path, "north")
    Path(str(error.value).split("delete the anchor ")[1].removesuffix(".")).unlink()
    assert b'"run":"a"' not in charge_run(path, "c")


@verifies("ACC-21")
@pytest.mark.parametrize("scenario", ["other path", "moved", "symbolic link", "reused path", "no identifier"])
def test_older_copy_is_rejected_wherever_it_is_opened(path, tmp_path, scenario):
    directory, backup = path.parent, shutil.copytree(path.parent, tmp_path / "backup")
    content = charge_run(path, "c")
    if scenario == "other path":
        directory = backup
    elif scenario == "moved":
        directory = shutil.copytree(backup, directory.rename(tmp_path / "moved"), dirs_exist_ok=True)
    elif scenario == "symbolic link":
        shutil.rmtree(directory)
        directory.symlink_to(backup)
    else:
        shutil.rmtree(directory)
        if scenario == "reused path":
            charge_run(path, "x")
            shutil.rmtree(directory)
        else:
            (backup / ".dpxfin-ledger-id").unlink()
        shutil.copytree(backup, directory)
    assert_rejected(directory / path.name, "anchor in the state directory has")
    recover_ledger(directory)
    assert (directory / path.name).read_bytes() == content


@verifies("ACC-21")
def test_backup_is_rejected_after_moved_directory_spends_more(path, tmp_path):
    backup = shutil.copytree(path.parent, tmp_path / "backup")
    charge_run(path.parent.rename(tmp_path / "moved") / path.name, "c")
    assert_rejected(backup / path.name)
    assert_rejected(backup.rename(path.parent) / path.name)


def test_current_copies_and_their_original_open_independently(path, tmp_path):
    copies = [shutil.copytree(path.parent, tmp_path / name) / path.name for name in ("first", "second")]
    for run, copy in zip("xyz", [*copies, path], strict=True):
        assert charge_run(copy, run).count(b'"reserve"') == 3


def test_recovery_restores_deleted_directory_from_anchors(path):
    content = path.read_bytes()
    shutil.rmtree(path.parent)
    assert [result.repaired for result in recover_ledger(path.parent)] == [True]
    assert path.read_bytes() == content


def test_link_to_ledger_shares_its_checkpoint(path, tmp_path):
    (link := tmp_path / "north.jsonl").symlink_to(path)
    path.write_bytes(b"")
    assert_rejected(link, "its checkpoint has")


def test_checkpoint_protects_ledger_without_state_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    content = charge_run(path := tmp_path / "north.jsonl", "a")
    path.write_bytes(b"")
    assert_rejected(path)
    recover_ledger(path)
    assert path.read_bytes() == content


def test_state_directory_ignores_relative_state_home(state_home, monkeypatch):
    assert checkpoints.get_state_directory() == state_home / "dpxfin"
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert checkpoints.get_state_directory().is_absolute()


def test_charge_syncs_ledger_then_checkpoint_and_rolls_back_on_failure(path, checkpoint, monkeypatch):
    synced_inodes = []

    def fail_on_checkpoint(descriptor):
        synced_inodes.append(os.fstat(descriptor).st_ino)
        if synced_inodes[-1] == checkpoint.stat().st_ino:
            raise OSError(errno.ENOSPC, "No space left on device")

    with Ledger(path, "north") as ledger:
        ledger.reserve(Reservation("c", "transaction", True, 1.0, 1e-8, (EVENT,)))
        content = path.read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail_on_checkpoint)
            with pytest.raises(OSError, match="No space"):
                ledger.charge("c", "step", EVENT, "digest")
            assert synced_inodes[:2] == [path.stat().st_ino, checkpoint.stat().st_ino]
            assert path.read_bytes() == checkpoint.read_bytes() == checkpoints.read_anchor(path) == content
            synced_inodes.clear()
            patch.setattr(os, "fsync", synced_inodes.append)
            ledger.charge("c", "step", EVENT, "digest")
        assert len(synced_inodes) == 2
        assert checkpoints.read_anchor(path) == path.read_bytes() != content


def test_recovery_rejects_locked_ledger_and_unknown_path(path, tmp_path):
    with Ledger(path, "north"), pytest.raises(LedgerError, match="in use"):
        recover_ledger(path)
    with pytest.raises(LedgerError, match="neither a ledger nor"):
        recover_ledger(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_recover_ledger_command_reports_total(cli, path):
    path.write_bytes(b"")
    assert cli("recover-ledger", path).stdout == f"{path}: repaired. Runs: 2. Total: ε = 2, δ = 2e-08.\n"
    assert json.loads(cli("recover-ledger", path.parent, "--json").stdout)["ledgers"][0]["repaired"] is False


@verifies("ACC-21")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("scenario", "min_kill_count"),
    [("charging", 45), ("recovery", 15), pytest.param("training", 20, marks=pytest.mark.slow)],
)
def test_process_killed_at_each_write_resumes(tmp_path, scenario, min_kill_count):
    command = [sys.executable, Path(__file__).with_name("crash_driver.py"), scenario, tmp_path]
    assert int(subprocess.check_output(command, timeout=300)) >= min_kill_count


def test_recovery_reports_intact_ledger_under_name_in_its_header(path):
    renamed = shutil.copy(path, path.with_name("renamed.jsonl"))
    assert recover_ledger(renamed) == (RecoveryResult(renamed, False, False, 2, 2.0, 2e-8),)


@pytest.mark.parametrize("surviving_replica", ["checkpoint", "anchor"])
def test_recovery_restores_deleted_file_by_its_path(path, checkpoint, state_home, surviving_replica):
    shutil.rmtree(state_home) if surviving_replica == "checkpoint" else checkpoint.unlink()
    path.unlink()
    assert recover_ledger(path) == (RecoveryResult(path, True, False, 2, 2.0, 2e-8),)


@verifies("ACC-21")
@pytest.mark.parametrize("damaged_copy", ["checkpoint ahead of anchor", "only checkpoint", "ledger header"])
def test_recovery_voids_guarantee_if_longest_copy_is_damaged(path, checkpoint, damaged_copy):
    content = path.read_bytes()
    older, damaged = keep_lines(content, 3), content.replace(b'"run":"b"', b'"run":"c"')
    copies = {
        "checkpoint ahead of anchor": (older, damaged, older),
        "only checkpoint": (b"", damaged, b""),
        "ledger header": (b"x" + content, older, older),
    }
    for target, copy in zip((path, checkpoint, checkpoints.get_anchor_path(path)), copies[damaged_copy], strict=True):
        target.write_bytes(copy)
    assert recover_ledger(path)[0].entries_lost


@verifies("ACC-21")
def test_repeated_loss_is_recorded_under_new_run_id(path, checkpoint, state_home):
    for _ in range(2):
        shutil.rmtree(state_home)
        checkpoint.unlink()
        path.write_bytes(path.read_bytes() + b"unreadable\n")
        recover_ledger(path)
    with Ledger(path, "north") as ledger:
        assert list(ledger.reservations) == ["a", "b", "lost-entries", "lost-entries+"]


@pytest.mark.parametrize(
    ("long_runs", "short_run"), [("cd", "z" * 1000), ("yz", "c" * 1000)], ids=["c first", "z first"]
)
def test_recovery_extends_longest_copy(path, tmp_path, long_runs, short_run):
    copy = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    charge_run(copy, short_run)
    for run in long_runs:
        content = charge_run(path, run * 1000)
    shutil.copy(copy, path)
    recover_ledger(path)
    assert path.read_bytes().startswith(content)
    assert f'"{short_run[:900]}-recovered"' in path.read_text()


@verifies("ACC-21")
def test_interrupted_recovery_leaves_complete_checkpoint(path, checkpoint, monkeypatch):
    def interrupt(directory):
        raise OSError("interrupted")

    content = path.read_bytes()
    path.write_bytes(b"")
    monkeypatch.setattr(checkpoints, "sync_directory", interrupt)
    with pytest.raises(OSError, match="interrupted"):
        recover_ledger(path)
    assert (path.read_bytes(), checkpoint.read_bytes()) == (b"", content)


def test_recovery_rejects_oversized_result_by_path(path, monkeypatch):
    monkeypatch.setattr("dpxfin.accounting.entries.MAX_LEDGER_BYTES", 100)
    with pytest.raises(LedgerError, match=r"north\.jsonl: a ledger may hold at most"):
        recover_ledger(path)

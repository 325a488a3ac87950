"""Kill a real process with SIGKILL at each write of an action, and resume after each kill.

Run as `python crash_driver.py SCENARIO DIRECTORY`. It prints the number of kills.
"""

import itertools
import os
import signal
import sys
from io import FileIO
from pathlib import Path

import dpxfin
from dpxfin.accounting import Gaussian, Ledger, Reservation, checkpoints, recover_ledger

EVENT = Gaussian(noise_multiplier=10.0)
RESERVATION = Reservation("run", "transaction", True, 1.0, 1e-8, (EVENT.with_count(2),))
STEPS = ["first", "second"]


def run_until_killed(action, kill_index, *, partial_writes=True):
    """Run `action` in a child process that dies at its write number `kill_index`. Return whether it was killed."""
    if process_id := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0
    counter, fsync = itertools.count(), os.fsync

    def kill_if_due():
        if next(counter) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)

    class CrashingFile(FileIO):
        def write(self, data):
            kill_if_due()
            size = super().write(data[: len(data) // 2])
            kill_if_due()
            size += super().write(data[size:])
            kill_if_due()
            return size

    checkpoints.FileIO = CrashingFile if partial_writes else FileIO
    os.fsync = lambda descriptor: (kill_if_due(), fsync(descriptor))
    action()
    os._exit(0)


def release_steps(directory):
    with Ledger(directory / "bank.jsonl", "bank") as ledger:
        ledger.reserve(RESERVATION)
        for step in STEPS:
            if ledger.get_charged_digest("run", step) is None:
                ledger.charge("run", step, EVENT, "digest")
                (directory / f"released-{step}").touch(exist_ok=False)
    return ledger.text()


def check_charging(directory, kill_index):
    killed = run_until_killed(lambda: release_steps(directory), kill_index)
    with Ledger(directory / "bank.jsonl", "bank") as ledger:
        assert all(
            ledger.get_charged_digest("run", step) for step in STEPS if (directory / f"released-{step}").exists()
        )
    text = release_steps(directory)
    assert text.count("\n") == 4
    assert text == (directory / "bank.jsonl").read_text() == (directory / "bank.jsonl.checkpoint").read_text()
    return killed


def check_recovery(directory, kill_index):
    text, path = release_steps(directory), directory / "bank.jsonl"
    path.write_bytes(text[:200].encode().ljust(len(text), b"\0"))
    killed = run_until_killed(lambda: recover_ledger(path), kill_index)
    recover_ledger(path)
    assert path.read_text() == text
    return killed


def check_training(directory, kill_index):
    def train_run(name):
        data, out = Path(__file__).parents[1] / "stored/format-1/rows.csv", directory / name
        if not (out / "release").exists():
            config = {"banks": 1, "rounds": 1, "local_steps": 1, "model": "logistic"}
            dpxfin.train(data, out=out, ledger=directory / f"{name}-ledger", config=config, resume=out.exists())

    if kill_index == 0:
        train_run("warm-up")  # loads the libraries once, before the first fork
    killed = run_until_killed(lambda: train_run("run"), kill_index, partial_writes=False)
    train_run("run")
    result = dpxfin.verify(directory / "run")
    assert (result.guarantee, result.claims.ledger.runs) == (True, 1)
    return killed


if __name__ == "__main__":
    check = {"charging": check_charging, "recovery": check_recovery, "training": check_training}[sys.argv[1]]
    sys.stdout.write(str(next(index for index in itertools.count() if not check(Path(sys.argv[2], str(index)), index))))

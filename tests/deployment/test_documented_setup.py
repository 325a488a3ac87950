"""The table of set-up commands in docs/guides/deployment.md, run as real processes on loopback."""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import dpxfin
from dpxfin.deployment.processes import LOOPBACK, find_free_port, spawn_child

PAGE = Path(__file__).resolve().parents[2] / "docs" / "guides" / "deployment.md"
SERVERS = ("coordinator", "bank")  # these run until they are stopped


def parse_documented_steps():
    """Where each command of the table is run, and its arguments after `dpxfin`."""
    rows = re.findall(r"^\| ([\w ]+) \| `dpxfin (deploy [^`]+)` \|", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    return [(party, shlex.split(command)) for party, command in rows]


def test_documented_table_lists_every_step():
    assert [arguments[1] for _, arguments in parse_documented_steps()] == [
        "init",
        "keys",
        "coordinator",
        "bank",
        "train",
    ]


@pytest.mark.slow
def test_documented_commands_produce_signed_release(tmp_path, bank_files):
    """`init` gets a free port and one round. `train` gets a longer timeout, because a loaded machine starts slowly."""
    pytest.importorskip("flwr")
    directory, run, plan = tmp_path / "consortium", tmp_path / "run", tmp_path / "plan.toml"
    plan.write_text("rounds = 1\n")
    keys = directory / "coordinator" / "keys"
    placeholders = {
        "Anywhere": [{"DIR": directory, "NAME": LOOPBACK}],
        "Coordinator": [{"DIRECTORY": directory / "coordinator", "@RUN_ID@": run}],
        "Each bank": [{"DIRECTORY": directory / "banks" / name, "DATA": file} for name, file in bank_files.items()],
    }
    with ExitStack() as processes:
        for party, arguments in parse_documented_steps():
            step = arguments[1]
            options = {"init": ["--port", find_free_port(), "--config", plan], "train": ["--timeout", 360]}.get(
                step, []
            )
            for substitutions in placeholders[party]:
                command = [substitutions.get(word, word) for word in arguments]
                process = processes.enter_context(spawn_child("dpxfin.cli:main", *command, *options))
                if step not in SERVERS:
                    assert process.wait(400) == 0, arguments
                if step == "keys":
                    shutil.copy(substitutions["DIRECTORY"] / f"{substitutions['DIRECTORY'].name}.json", keys)
    verification = dpxfin.verify(run, keys=keys)
    assert verification.passed and verification.guarantee and verification.signing.keys_checked
    assert {path.stem for path in (run / "release" / "ledger").iterdir()} == set(bank_files)

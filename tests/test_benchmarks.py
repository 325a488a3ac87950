"""Every benchmark command in the docs and the Makefile runs at a small size, and prints its results.

A small or busy run may miss a speed target, so a benchmark may exit with 1, but only if a printed speedup is too low.
"""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
TEXT = "\n".join(path.read_text(encoding="utf-8") for path in [ROOT / "Makefile", *sorted(ROOT.glob("docs/**/*.md"))])
COMMANDS = sorted({command.strip() for command in re.findall(r"python benchmarks/([^`\n]+)", TEXT)})
PUBLIC_PATHS = {
    "DATA_FOLDER": ".",
    "FOLDER": "uci",
    "HI-Small_sample.csv": "amlworld/HI-Small_sample.csv",
    "HI-Small_laundering_subgraph.csv": "amlworld/HI-Small_laundering_subgraph.csv",
    "UCI_Credit_Card.csv": "uci/UCI_Credit_Card.csv",
}
NUMBER = r"\d[\d,]*(?:\.\d+)?"
ROUNDING_ERROR = 0.05  # of a printed speedup


@dataclass(frozen=True)
class Expectation:
    """`result_pattern` must match `min_count` times. `speed_targets` pairs a speedup's pattern with its minimum."""

    result_pattern: str
    min_count: int
    arguments: str = ""
    speed_targets: tuple[tuple[str, float], ...] = ()


# The first matching prefix applies.
EXPECTATIONS = {
    "accountants.py": Expectation(rf"^\|.*\| {NUMBER} in {NUMBER} s \|", 4),
    "accounts.py": Expectation(r"^\| [^|]+ \| 0\.\d+.* \| 0\.\d+.* \|$", 3, "--rows 0 --seeds 1"),
    "bootstrap.py coverage": Expectation(rf"^\| [^|]+ \|(?: {NUMBER} \|){{7}}$", 10, "--trials 3"),
    "bootstrap.py speed": Expectation(rf"%(?: \| {NUMBER} s){{5}} \| {NUMBER} \|$", 2),
    "classifier.py": Expectation(rf"^\| \w+ \| {NUMBER} \| dpxfin \| 0\.\d+", 9, "--repeats 2"),
    "commands.py --scale": Expectation(rf"^train .*: {NUMBER} s, {NUMBER} GB, AUC [01]\.\d+", 4, "--rows 100000"),
    "commands.py": Expectation(
        rf"^\| [\w-]+ \|(?: {NUMBER} \|){{3}}", 8, "--rows 40000 --only train train-table score r-prototype budget help"
    ),
    "deployment.py": Expectation(rf"{NUMBER} s (?:a|per) round", 3, "--rows 20000 --rounds 1"),
    "explanations.py": Expectation(
        rf"{NUMBER} s  error \d|Spearman 0\.\d+", 13, speed_targets=((rf"({NUMBER}) times as fast", 2),)
    ),
    "graph.py layers": Expectation(
        rf"ratio +{NUMBER}", 3, "--edges 20000", ((rf"ratio +({NUMBER})", 2), (rf"^pna .*ratio +({NUMBER})", 4))
    ),
    "graph.py steps": Expectation(
        rf"ratio +{NUMBER}", 3, "--edges 20000", ((rf"mean of .*: ({NUMBER})", 2), (rf"^pna .*ratio +({NUMBER})", 4))
    ),
    "graph.py memory": Expectation(rf"peak {NUMBER} GB", 1, "--edges 20000"),
    "joining.py": Expectation(
        r"^\| [^|]+ \|.* [01]\.\d{3} \([01]\.\d{3}-[01]\.\d{3}\) \|",
        4,
        "--payments 150000 --rows 100000 --banks 2 --differing-banks 1 --runs 1",
    ),
    "kernel.py": Expectation(rf"^\| [\d-]+ \|(?: {NUMBER} \|){{4}}", 4, "--seconds 0.001"),
    "operations.py latency": Expectation(rf"^\| [^|]+ \|(?: {NUMBER} \|){{2}}$", 8, "--trials 25"),
    "operations.py coverage": Expectation(rf"^\| [^|]+ \|(?: {NUMBER} \|){{6}}$", 4, "--trials 3"),
    "operations.py": Expectation(
        rf"^\| [\w-]+ \|(?: {NUMBER} \|){{6}}$", 5, "--rows 20000", ((rf"\| ({NUMBER}) \|$", 2),)
    ),
    "samplers.py": Expectation(rf"{NUMBER} million +{NUMBER} times", 6, "", ((rf"million +({NUMBER}) times", 15),)),
    "scale.py memory": Expectation(rf"^\| [\w-]+ \|(?: {NUMBER} \|){{4}}", 6, "--rows 50000"),
    "scale.py speed": Expectation(rf"^\| [^|]+ \|(?: {NUMBER} \|){{4}}", 5, "--rows 50000 --repeats 1"),
    "scale.py spark": Expectation(rf"^\| [^|]+ \|(?: {NUMBER} \|){{3}}", 2, "--rows 50000"),
    "warm_start.py": Expectation(r"^\| \w+ \| (?:warm|cold) \|.* 0\.\d{3} ± ", 2, "--rows 50000 --seeds 1"),
    "shared_noise.py": Expectation(r"^\|.*\| \d\.\d{3} ", 12, "--rows 200000 --runs 1 --protocol-banks 10"),
    "tableak.py": Expectation(rf"{NUMBER} µs by autograd", 3, "--batches 0", ((rf"({NUMBER}) times as fast", 5),)),
    "trees.py": Expectation(r"^  (?:trees|mlp) .*0\.\d{3}", 13),
    "utility.py": Expectation(rf"^\| [^|]+ \|(?: {NUMBER} \|){{5}}$", 2),
}


def find_expectation(command):
    return next((expectation for prefix, expectation in EXPECTATIONS.items() if command.startswith(prefix)), None)


def assert_run_meets_expectation(process, expectation):
    assert "Traceback" not in process.stderr, process.stderr
    result_count = len(re.findall(expectation.result_pattern, process.stdout, re.MULTILINE))
    assert result_count >= expectation.min_count, f"{result_count} results:\n{process.stdout}\n{process.stderr}"
    is_target_missed = any(
        float(speedup.replace(",", "")) <= min_speedup + ROUNDING_ERROR
        for pattern, min_speedup in expectation.speed_targets
        for speedup in re.findall(pattern, process.stdout, re.MULTILINE)
    )
    assert process.returncode in ((0, 1) if is_target_missed else (0,)), f"{process.stdout}\n{process.stderr}"


def test_every_benchmark_has_documented_command_and_expectation():
    scripts = {path.name for path in ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text(encoding="utf-8")}
    assert scripts == {command.split()[0] for command in COMMANDS}
    assert [command for command in COMMANDS if find_expectation(command) is None] == []


@pytest.mark.parametrize(
    ("exit_code", "output", "is_accepted"),
    [
        (0, "9 µs by autograd: 7.0 times as fast\n" * 3, True),
        (1, "9 µs by autograd: 4.0 times as fast\n" * 3, True),
        (1, "9 µs by autograd: 7.0 times as fast\n" * 3, False),
        (2, "9 µs by autograd: 4.0 times as fast\n" * 3, False),
        (0, "9 µs by autograd: 7.0 times as fast\n" * 2, False),
        (0, "nan µs by autograd: nan times as fast\n" * 3, False),
        (0, "Python 3.14\n", False),
    ],
    ids=["met", "missed", "unexplained-failure", "usage-error", "truncated", "nan", "no-results"],
)
def test_output_check_rejects_failures_and_missing_results(exit_code, output, is_accepted):
    process = subprocess.CompletedProcess([], exit_code, output, "")
    if is_accepted:
        assert_run_meets_expectation(process, EXPECTATIONS["tableak.py"])
    else:
        with pytest.raises(AssertionError):
            assert_run_meets_expectation(process, EXPECTATIONS["tableak.py"])


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_documented_benchmark_prints_its_results(command, public_data, tmp_path):
    if "cuda" in command and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    expectation = find_expectation(command)
    tokens = shlex.split(f"{command} {expectation.arguments}")
    script, *arguments = (public_data(PUBLIC_PATHS[token]) if token in PUBLIC_PATHS else token for token in tokens)
    process = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert_run_meets_expectation(process, expectation)

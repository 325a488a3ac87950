"""The command line prints nothing after its result."""

import subprocess
import sys
from importlib.util import find_spec

import pytest


def test_exit_reports_no_leak_after_triton_import():
    """`torch.optim` imports Triton, which reports its objects as leaks if the last garbage collection is skipped."""
    if find_spec("triton") is None:
        pytest.skip("this build of PyTorch has no Triton")
    program = "import triton; from dpxfin.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("dpxfin")
    assert result.stderr == ""

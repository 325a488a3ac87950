"""The command line. Each command imports its work only when it runs, so that help comes at once."""

import atexit
import gc
import sys

import typer.core

from dpxfin.cli import auditing, deploy, explaining, inspection, modelling, operating, packing, personalization, studies
from dpxfin.cli.shell import app

__all__ = [
    "app",
    "auditing",
    "deploy",
    "explaining",
    "inspection",
    "main",
    "modelling",
    "operating",
    "packing",
    "personalization",
    "studies",
]

_GC_THRESHOLD = 100_000  # allocations. At the default, imports trigger many collections that free nothing.


def main() -> None:
    """Exit 0 on success, 1 when a check fails, and 2 on bad input."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a console without Greek letters gets escapes, not an exception
            stream.reconfigure(errors="backslashreplace")
    vars(typer.core)["HAS_RICH"] = False  # else typer 0.20 escapes brackets for rich even in plain help
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_garbage_collection)
    app(prog_name="dpxfin")


def _skip_final_garbage_collection() -> None:
    """Save the half second that the collector spends on the objects of PyTorch at exit."""
    if "triton" not in sys.modules:  # torch.optim imports it, and it reports uncollected objects as leaks
        gc.freeze()

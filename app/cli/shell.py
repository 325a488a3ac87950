"""What all commands share: common options, progress, errors and output."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from dpxfin.extras import translate_missing_extras

app = typer.Typer(
    help="Train a money-laundering detector across banks under differential privacy, and check every claim.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # a rich traceback would print rows among its locals
)

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run, or its release directory.")]
DataPath = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="A table: a CSV, gzip, zip, Parquet or xlsx file, a directory of them, or a quoted glob pattern.",
    ),
]
OptionalData = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DATA]", help="A table: a file, a directory or a quoted glob pattern. Without one, the simulator."
    ),
]
ConfigPath = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Further settings.")]
History = Annotated[Path | None, typer.Option(metavar="FILE", help="Earlier payments, for history features.")]
NoHistory = Annotated[bool, typer.Option("--no-history", help="State that DATA has no earlier payments.")]
MinHonestBanks = Annotated[
    int | None,
    typer.Option(
        metavar="H", help="Share the noise, assuming that H banks add their share. [default: 1, which trusts nobody]"
    ),
]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="The label, for a table that is not AMLworld.")]
WarmStart = Annotated[Path | None, typer.Option(metavar="RELEASE", help="Continue an earlier model and its encoding.")]
Device = Annotated[str | None, typer.Option(metavar="auto|cpu|cuda", help="[default: auto]")]
ReportDirectory = Annotated[Path, typer.Option(metavar="DIR", help="Where to write report.html and results.json.")]


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        from importlib.metadata import version as get_version

        typer.echo(f"dpxfin {get_version('dpxfin')}")
        raise typer.Exit


@contextmanager
def handle_command_errors(interrupted: str = "") -> Iterator[Callable[[str], None]]:
    """Run a command's work, and turn bad input or an interrupt into one message and an exit code.

    SIGTERM unwinds the stack as Ctrl-C does, so that temporary files are removed and child processes are stopped.

    Args:
        interrupted: A hint to print after Ctrl-C, such as how to resume.

    Yields:
        A function that shows a progress message on standard error.

    Raises:
        typer.Exit: With code 2 for bad input, or 130 after Ctrl-C.
    """
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        with translate_missing_extras(), _open_progress() as show_progress:
            yield show_progress
    except (ValueError, OSError, MemoryError) as error:
        typer.echo(escape_control_characters(f"Error: {str(error) or 'there is not enough memory'}"), err=True)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. {interrupted}", err=True)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_on_signal(signal_number: int, _: object) -> None:
    signal.signal(signal_number, signal.SIG_IGN)  # a second signal would interrupt the cleanup
    sys.exit(128 + signal_number)


@contextmanager
def _open_progress() -> Iterator[Callable[[str], None]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            yield lambda message: status.update(Text(escape_control_characters(message)))
        return
    last_logged = ("", 0.0)

    def show_progress(message: str) -> None:
        nonlocal last_logged
        if (
            message[:5] != last_logged[0] or time.monotonic() > last_logged[1] + 2
        ):  # a log needs no line for every round
            typer.echo(escape_control_characters(message), err=True)
            last_logged = message[:5], time.monotonic()

    yield show_progress


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, except newlines, so that a file cannot inject terminal commands."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def print_result(result: object, summary: str, as_json: bool, *, passed: bool = True) -> None:
    """Print a command's result.

    Args:
        result: The value to print as JSON.
        summary: The text to print otherwise.
        as_json: Whether --json was given.
        passed: Whether the command's checks passed.

    Raises:
        typer.Exit: With code 1, unless `passed`.
    """
    if as_json:
        from dpxfin.validation.reporting import to_json

        typer.echo(to_json(result))
    else:
        typer.echo(escape_control_characters(summary))
    if not passed:
        raise typer.Exit(1)


def select_history(history: Path | None, no_history: bool) -> Path | Literal[False] | None:
    """Convert the options `history` and `no_history` to the `history` argument of the Python API.

    Raises:
        ValueError: Both options are given.
    """
    if no_history and history is not None:
        raise ValueError("give --history or --no-history, not both")
    return False if no_history else history

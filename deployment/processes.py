"""Child processes that terminate with their parent, even if the parent is killed.

Run as a module, this calls `package.module:function` with the remaining arguments, and exits when stdin closes.
"""

import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

LOOPBACK = "127.0.0.1"
_TERMINATION_TIMEOUT = 15.0

type ChildProcess = subprocess.Popen[bytes]


def configure_flower_environment() -> None:
    """Disable Flower's telemetry, update checks and installs, here and in children. Call it before importing Flower."""
    os.environ.update(
        FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
    )
    os.environ.setdefault("FLWR_LOG_LEVEL", "WARNING")
    # A bank and its SuperNode use unencrypted HTTP, which must not pass through a proxy.
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if no_proxy != "*" and LOOPBACK not in no_proxy.split(","):
        os.environ["no_proxy"] = f"{no_proxy},{LOOPBACK}".lstrip(",")


def find_free_port() -> int:
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def spawn_child(entry_point: str, *arguments: object, log_file: IO[bytes] | None = None) -> Iterator[ChildProcess]:
    """Run a Python entry point in a child process until the block ends.

    Args:
        entry_point: The function to call, as `package.module:function`.
        *arguments: The child's command-line arguments.
        log_file: Receives the child's stdout and stderr. By default the child inherits both.

    Yields:
        The child process.
    """
    command = [sys.executable, "-P", "-m", __name__, entry_point, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log_file, stderr=log_file) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_TERMINATION_TIMEOUT)
            except subprocess.TimeoutExpired:
                process.kill()


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns at end of file: only the parent holds the pipe's write end, and it never writes
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_TERMINATION_TIMEOUT)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pkgutil.resolve_name(sys.argv.pop(1))()

"""Delays the result of any work on rows until its deadline, and limits what a late or failed computation reveals."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from dpxfin.accounting import LedgerError
from dpxfin.deployment.protocol import ErrorCode, ProtocolError
from dpxfin.runtime.files import write_atomically
from dpxfin.spec import implements

logger = logging.getLogger("dpxfin.bank")
OVERRUNS_FILE = "deadline-overruns"
HALT_FILE = "halted"
_MAX_OVERRUN_COUNT = 30


class Clock(Protocol):
    """The two functions of the `time` module that a timer uses."""

    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class ResponseTimer:
    """Enforces a bank's deadlines. Its state is on disk, so a restart does not reset it.

    Args:
        directory: The bank's directory.
        deadline_scale: Multiplies every time budget.
        clock: The source of time. The default is the system's monotonic clock.

    Attributes:
        overrun_count: The number of missed deadlines. Each one doubles all later time budgets.

    Raises:
        ValueError: The stored `overrun_count` is invalid.
    """

    def __init__(self, directory: Path, deadline_scale: float, clock: Clock | None = None) -> None:
        self._overruns_path, self._halt_path = directory / OVERRUNS_FILE, directory / HALT_FILE
        self._deadline_scale, self._clock, self._is_halted = deadline_scale, clock or time, False
        text = self._overruns_path.read_text("ascii", "replace").strip() if self._overruns_path.exists() else "0"
        if text not in map(str, range(_MAX_OVERRUN_COUNT + 1)):
            raise ValueError(
                f"{self._overruns_path} must hold an integer in [0, {_MAX_OVERRUN_COUNT}], got {text[:20]!r}. "
                "Remove the file to reset the deadlines."
            )
        self.overrun_count = int(text)

    @implements("DEP-9")
    def require_not_halted(self) -> None:
        """Raise `ValueError` if a computation has failed and the operator has not cleared the failure."""
        if self._is_halted or self._halt_path.exists():
            raise ValueError(
                f"the bank is halted, because a computation on its rows failed. Fix the cause that its log gives, "
                f"remove {self._halt_path}, and restart the bank."
            )

    @contextmanager
    @implements("DEP-8", "DEP-9")
    def delay_response(self, compute_budget: Callable[[], float]) -> Iterator[None]:
        """Leave the block at its deadline, whether it returns or raises.

        Args:
            compute_budget: Returns the block's time budget in seconds, from public and charged values only. It is
                called after the block, so it may use counts that the block has charged.

        Raises:
            ProtocolError: The block failed for another reason than storage. The bank is then halted.
        """
        start_time = self._clock.monotonic()
        try:
            yield
        except (OSError, LedgerError):  # the size of every write is public, so these do not depend on rows
            self._wait_for_deadline(start_time, compute_budget())
            raise
        except Exception:
            logger.exception("A computation failed, so the bank is halted until %s is removed", self._halt_path)
            self._is_halted = True
            with suppress(OSError):
                write_atomically(self._halt_path, "A computation failed. See the bank's log.\n")
            self._wait_for_deadline(start_time, compute_budget())
            raise ProtocolError(ErrorCode.FAILED) from None
        self._wait_for_deadline(start_time, compute_budget())

    @contextmanager
    def delay_startup(self, budget: float) -> Iterator[None]:
        """Leave the block after `budget` seconds, or the next power-of-two multiple: the file may have grown."""
        start_time, duration = self._clock.monotonic(), self._scale_budget(budget)
        yield
        while (remaining := start_time + duration - self._clock.monotonic()) < 0:
            duration *= 2
        self._clock.sleep(remaining)

    def _scale_budget(self, budget: float) -> float:
        return budget * self._deadline_scale * 2.0**self.overrun_count

    def _wait_for_deadline(self, start_time: float, budget: float) -> None:
        while (remaining := start_time + self._scale_budget(budget) - self._clock.monotonic()) < 0:
            self.overrun_count += 1
            with suppress(OSError):
                write_atomically(self._overruns_path, f"{self.overrun_count}\n")
            logger.warning(
                "A response missed its deadline, so all deadlines are now %d times as long. If the machine is slow or "
                "shared, raise deadline_scale in policy.toml and remove %s.",
                2**self.overrun_count,
                self._overruns_path,
            )
        self._clock.sleep(remaining)

"""Write, then release: the one path by which anything leaves a bank."""

from hashlib import sha256
from pathlib import Path

import numpy as np

from dpxfin.accounting import Event, Ledger
from dpxfin.runtime.files import write_atomically
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_STORED_DTYPE = "<f8"


def hash_response(response: Vector) -> str:
    """Return the SHA-256 digest that the ledger records for `response`."""
    return sha256(response.astype(_STORED_DTYPE).tobytes()).hexdigest()


class ResponseLostError(ValueError):
    """A step was charged, but its response is no longer stored. Its budget stays spent."""


class ResponseStore:
    """Charges each response of one run to the ledger, and stores it so that a repeated request costs nothing.

    Args:
        ledger: The bank's ledger.
        run: The run id.
        directory: Where responses are stored. With None they are not, and a step cannot be repeated.
    """

    def __init__(self, ledger: Ledger, run: str, directory: Path | None = None) -> None:
        self.ledger, self.run, self._directory = ledger, run, directory

    def load_response(self, step: str) -> Vector | None:
        """Return the response that was released for `step`, or None if the step has not been charged.

        Raises:
            ResponseLostError: If the step is charged, and its stored response is missing or damaged.
        """
        digest = self.ledger.get_charged_digest(self.run, step)
        if digest is None:
            return None
        if self._directory is not None and (path := self._directory / step).is_file():
            content = path.read_bytes()
            if sha256(content).hexdigest() == digest:
                return np.frombuffer(content, dtype=_STORED_DTYPE)
        raise ResponseLostError(f"bank {self.ledger.bank!r} has spent the budget for {step}, and its response is lost")

    @implements("TRN-10")
    def release_response(self, step: str, event: Event | None, response: Vector) -> Vector:
        """Store `response`, charge `event`, and only then return it. One that was never charged is never served."""
        if self._directory is not None and self.ledger.get_charged_digest(self.run, step) is None:
            write_atomically(self._directory / step, response.astype(_STORED_DTYPE).tobytes())
        self.ledger.charge(self.run, step, event, hash_response(response))
        return response

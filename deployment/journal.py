"""The coordinator's durable record of responses, from which an interrupted run resumes."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from dpxfin.deployment.protocol import EncodedResponses, ErrorCode
from dpxfin.runtime.files import write_atomically


class ResponseJournal:
    """The accepted responses of each step. Replaying them rebuilds the server's state, including the aggregator's.

    Args:
        directory: Where to store one file for each step. With None, nothing is stored.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def read_step(self, step: str) -> EncodedResponses | None:
        """Return the stored responses to `step`, or None if there are none.

        Raises:
            ValueError: The step's file is corrupt.
        """
        if self._directory is None or not (path := self._directory / step).exists():
            return None
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            return {name: array.tobytes() if array.ndim else ErrorCode(int(array)) for name, array in arrays.items()}
        except (safetensors.SafetensorError, ValueError):
            raise ValueError(f"{path} is corrupt, so the run cannot resume. Restore it, or start a new run.") from None

    def write_step(self, step: str, responses: EncodedResponses) -> None:
        """Store `responses` atomically, unless `step` is already stored."""
        if self._directory is not None and not (path := self._directory / step).exists():
            arrays = {
                name: np.frombuffer(response, np.uint8) if isinstance(response, bytes) else np.array(int(response))
                for name, response in responses.items()
            }
            write_atomically(path, safetensors.numpy.save(arrays))

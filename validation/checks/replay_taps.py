"""The tap that puts a federation's noise calls on a replay tape, through an injected `NoiseSource`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpxfin.federation.messages import CalibrationRequest
from dpxfin.mechanisms import NoiseSource, NoiseStream, new_key
from dpxfin.mechanisms.noise_source import Stratum
from dpxfin.spec.arrays import Indices, Vector
from dpxfin.validation.checks.recording import Labels, NoiseCall, RecordingStream
from dpxfin.validation.checks.replay import REPLAY_NOISE_SOURCE, NoiseStep, Tape

_GOLDEN_RATIO = (1 + 5**0.5) / 2


@contextmanager
def tap_noise_source(tape: Tape) -> Iterator[None]:
    """Within the block, the shipped pipelines record every noise call on `tape`."""
    token = REPLAY_NOISE_SOURCE.set(_TapedSource(tape))
    try:
        yield
    finally:
        REPLAY_NOISE_SOURCE.reset(token)


class _TapedSource(NoiseSource):
    def __init__(self, tape: Tape) -> None:
        super().__init__(new_key(0))
        self._tape = tape

    def create_stream(self, labels: Labels, rng: np.random.Generator) -> NoiseStream:
        return _TapedStream(labels, rng, self._tape)


class _TapedStream(RecordingStream):
    """Repeats the first run's batches. In odd rounds it inserts the added unit at the start, middle or end."""

    def __init__(self, labels: Labels, rng: np.random.Generator, tape: Tape) -> None:
        super().__init__(labels, rng)
        self._tape, self._may_contain_unit = tape, True
        self._batch: Indices | None = None

    def sample_batches(self, strata: Sequence[Stratum], step_count: int) -> Iterator[Indices]:
        round_number = int(str(self.labels[-1]).removeprefix("round-"))
        unit_count = sum(len(units) for units, _ in strata)
        self._may_contain_unit = round_number % 2 == 1
        self._tape.shared[self.labels] = unit_count, list(super().sample_batches(strata, step_count))
        previous: Any = (self._tape.previous or self._tape).shared[self.labels]
        added_units = np.arange(previous[0], unit_count if self._may_contain_unit else 0)
        for position, batch in zip(count(round_number // 2), previous[1]):
            self._batch = np.insert(batch, len(batch) * (position % 3) // 2, added_units)
            yield self._batch

    def sample_uniforms(self, size: int) -> Vector:
        # An account's offset follows from its index, so that it is the same wherever the added unit is inserted.
        if self._batch is None:
            return super().sample_uniforms(size)
        return np.asarray(self._batch * _GOLDEN_RATIO % 1, dtype=np.float64)

    def record_call(self, call: NoiseCall) -> NDArray[Any]:
        parameters, sensitivity = (self.labels, call.noise_std, call.grid_step), call.sensitivity
        # A separate kind keeps the calibration query from hiding a noised update that never moves.
        kind = "calibration sums" if self.labels[-1] == CalibrationRequest.step else call.kind
        step = NoiseStep(
            kind, str(self.labels[1]), parameters, call.inputs, call.outputs, sensitivity * self._may_contain_unit
        )
        return self._tape.record(step).copy()

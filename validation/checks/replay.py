"""Replay of neighbouring files through the whole pipeline, with the same randomness and the same noised outputs.

Whatever then differs between the two runs is the added unit's influence. It may appear only in the inputs of the noise
steps of that unit's bank, and within their sensitivity.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import Table, read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import Consortium, create_consortium
from dpxfin.mechanisms import NoiseSource, new_key
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.checks.recording import record_federation
from dpxfin.validation.checks.result import Check, judge_check

REPLAY_NOISE_SOURCE: ContextVar[NoiseSource | None] = ContextVar("replay_noise_source", default=None)  # set by a tap
_MIN_RELATIVE_DISTANCE = 0.01  # of each kind's sensitivity: a replay that moves no input tests nothing
_MAX_SEED_COUNT = 64


@dataclass(frozen=True)
class NoiseStep:
    """One call that adds noise.

    Attributes:
        kind: What is noised, for the report.
        bank: The name of the bank.
        parameters: Public values that must be equal in both runs.
        inputs: The exact values.
        output: The noised values.
        sensitivity: The L2 distance by which the added unit may move `inputs`.
        rounding: An allowance for a custom step's rounding. The shipped steps get none.
    """

    kind: str
    bank: str
    parameters: object
    inputs: Vector
    output: Vector
    sensitivity: float
    rounding: float = 0.0


@dataclass
class Tape:
    """One run's noise steps. Different banks may record at the same time.

    Attributes:
        previous: The first run's tape, if this is the second run's.
        steps: The recorded steps.
        shared: Randomness that a tap passes from the first run to the second.
    """

    previous: "Tape | None" = None
    steps: list[NoiseStep] = field(default_factory=list)
    shared: dict[object, object] = field(default_factory=dict)

    def record(self, step: NoiseStep) -> Vector:
        """Record `step`, and return the output with which the pipeline continues: the first run's, if there is one."""
        index = sum(recorded.bank == step.bank for recorded in self.steps)
        self.steps.append(step)
        previous = [recorded for recorded in self.previous.steps if recorded.bank == step.bank] if self.previous else []
        has_match = index < len(previous) and previous[index].output.shape == step.output.shape
        return (previous[index] if has_match else step).output.copy()


type Tap = Callable[[Tape], AbstractContextManager[object]]
type Pipeline = Callable[[Mapping[str, Table], TrainingSettings], Sequence[bytes]]


def run_default_pipeline(banks: Mapping[str, Table], settings: TrainingSettings) -> list[bytes]:
    """Train on `banks` with `settings`, and return the model file, the ledgers and every response."""
    return record_federation(banks, settings, REPLAY_NOISE_SOURCE.get()).serialize_outputs()


@dataclass(frozen=True)
class Neighbours:
    """Two CSV files that differ by one unit, and what runs on them.

    Attributes:
        name: The check's id.
        title: Its name in a report.
        unit: A description of the added unit.
        text: The first file.
        added: The unit's lines. They are appended, so that every other row keeps its random assignment.
        settings: The training settings.
        data_settings: How the files are read.
        pipeline: Runs on the banks' rows, and returns all that is released.
    """

    name: str
    title: str
    unit: str
    text: str
    added: str
    settings: TrainingSettings
    data_settings: DataSettings = field(default_factory=DataSettings)
    pipeline: Pipeline = run_default_pipeline


@implements("VAL-8")
def replay_check(neighbours: Neighbours, taps: Sequence[Tap]) -> Check:
    """Run the pipeline on both files, and compare the noise steps and the releases.

    Args:
        neighbours: The files and the pipeline.
        taps: Context managers that pass each noise step to `Tape.record`.

    Returns:
        A deterministic check, which correct code never fails.
    """
    settings, before, after = _create_consortia(neighbours)
    changed_banks = [name for name, rows in after.banks.items() if len(rows) != len(before.banks.get(name, ()))]
    faults = _find_preparation_faults(before, after)
    if len(changed_banks) > 1:
        faults.append(f"the unit changes the rows of {len(changed_banks)} banks")

    def run_pipeline(consortium: Consortium, tape: Tape) -> Sequence[bytes]:
        with ExitStack() as stack:
            for tap in taps:
                stack.enter_context(tap(tape))
            return neighbours.pipeline(consortium.banks, settings)

    first = Tape()
    second = Tape(first)
    is_same_release = run_pipeline(before, first) == run_pipeline(after, second)
    step_faults, distances = _compare_steps(first.steps, second.steps, changed_banks)
    faults += step_faults + ["the releases differ, though every noised output was the same"] * (not is_same_release)
    summary = ", ".join(f"{distance:.4f} for {kind}" for kind, distance in distances.items())
    has_moved = min(distances.values(), default=0) >= _MIN_RELATIVE_DISTANCE
    return Check(
        neighbours.name,
        neighbours.title,
        judge_check(failed=bool(faults), conclusive=has_moved),
        f"{len(faults)} faults; first, {faults[0]}."
        if faults
        else f"Other rows, all parameters and the release are unchanged. Over {len(first.steps)} noise steps, the "
        f"largest distance as a fraction of the sensitivity is {summary}.",
        f"The second file adds {neighbours.unit}. Both runs share their randomness and noised outputs. In every other "
        "round the unit is inserted at the start, middle or end of each batch. In the other rounds, and at other "
        "banks, no bit may change. There is no allowance for rounding.",
        ("VAL-8", "TRN-1", "TRN-2", "TRN-3", "TRN-4", "TRN-11", "TRN-15"),
        {"faults": len(faults), "steps": len(first.steps), **distances},
    )


def _create_consortia(neighbours: Neighbours) -> tuple[TrainingSettings, Consortium, Consortium]:
    """Read both files, and split them under the first seed that does not hold the added unit out."""
    with TemporaryDirectory() as directory:
        tables, path = [], Path(directory) / "rows.csv"
        for text in (neighbours.text, neighbours.text + neighbours.added):
            path.write_text(text, encoding="utf-8")
            tables.append(read_table(path, neighbours.data_settings, unit=neighbours.settings.unit))
    for seed in range(_MAX_SEED_COUNT):
        settings = neighbours.settings.model_copy(update={"seed": seed})
        before, after = (create_consortium(table, settings, new_key(seed)) for table in tables)
        if sum(map(len, after.banks.values())) != sum(map(len, before.banks.values())):
            break
    return settings, before, after


def _find_preparation_faults(before: Consortium, after: Consortium) -> list[str]:
    if before.schema != after.schema or list(before.banks) != list(after.banks):
        return ["the schema or the banks' names differ"]
    pairs = {name: (rows, after.banks[name]) for name, rows in before.banks.items()}
    return [
        f"other rows of {name} are prepared differently"
        for name, (old, new) in {**pairs, "the test set": (before.test, after.test)}.items()
        if len(new) < len(old) or old.digest() != new.select(np.arange(len(old))).digest()
    ]


def _compare_steps(
    first: Sequence[NoiseStep], second: Sequence[NoiseStep], changed_banks: Sequence[str]
) -> tuple[list[str], dict[str, float]]:
    """Return the faults, and for each kind of step the largest distance as a fraction of its sensitivity."""
    faults = [] if len(first) == len(second) else [f"the runs have {len(first)} and {len(second)} noise steps"]
    distances = dict.fromkeys(sorted({step.kind for step in first}), 0.0)
    get_public_values = attrgetter("kind", "bank", "parameters", "sensitivity", "inputs.shape")
    pairs = zip(*(sorted(steps, key=attrgetter("bank")) for steps in (first, second)), strict=False)
    for number, (old, new) in enumerate(pairs, start=1):
        step_name = f"noise step {number} ({old.kind} of {old.bank})"
        if get_public_values(old) != get_public_values(new):
            faults.append(f"{step_name} is called with other parameters")
            continue
        distance, limit = float(np.linalg.norm(new.inputs - old.inputs)), old.sensitivity * (old.bank in changed_banks)
        if not distance <= limit + old.rounding:
            faults.append(f"{step_name} moves by {distance:.6g}, where {limit:.6g} is allowed")
        if limit:
            distances[old.kind] = max(distances[old.kind], distance / limit)
    return faults, distances

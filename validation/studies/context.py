"""The input and the output of a study. A study is a module or package with `run(context) -> StudyResult`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.readers.sources import Source
from dpxfin.datasets.settings import DataSettings
from dpxfin.mechanisms import keyed_generator, new_key, require_count
from dpxfin.runtime.files import write_atomically
from dpxfin.validation.reporting import Provenance, Report


@dataclass(frozen=True)
class StudyResult[ResultsT]:
    """The output of a study.

    Attributes:
        report: The content of report.html.
        results: The study's typed results, which are serialized to results.json.
        passed: False if a check of the study failed. The verdicts on a source's claims do not affect it.
    """

    report: Report
    results: ResultsT
    passed: bool = True


@dataclass(frozen=True, kw_only=True)
class StudyContext:
    """The table, the options and the checkpoints of one run of a study.

    Attributes:
        data: The user's table, or None for the simulator.
        data_settings: How the table is read.
        path: The file that `data` reads, or None if it is not a file.
        companion: A second input file, such as AMLworld's patterns or IEEE-CIS's identities.
        negative_weight: Number of negatives in the population per negative of a subsampled table.
        quick: Whether to run the study at its reduced scale.
        rows: Number of simulated rows, or None for the study's default.
        seeds: Number of repetitions, or None for the study's default.
        seed: The seed of the simulator and of the first repetition.
        device: The training device.
        checkpoint_directory: Where checkpoints are stored, or None for no checkpoints. It must be specific to the
            study, the table
            and the options.
        provenance: The command, settings and versions that the report records.
        progress: Called with a description of each step as it starts.
    """

    data: Source | None = None
    data_settings: DataSettings = field(default_factory=DataSettings)
    path: Path | None = None
    companion: Path | None = None
    negative_weight: float | None = None
    quick: bool = False
    rows: int | None = None
    seeds: int | None = None
    seed: int = 0
    device: str = "auto"
    checkpoint_directory: Path | None = None
    provenance: Provenance = field(default_factory=lambda: Provenance("", {}, {}))
    progress: Callable[[str], None] = lambda message: None

    def get_source(self, default_row_count: int, *, prevalence: float | None = None) -> Source:
        """Return the user's table, or a simulated table if there is none.

        Args:
            default_row_count: Number of simulated rows if `rows` is None.
            prevalence: Fraction of simulated rows that are positive, or None for the simulator's default.
        """
        return self.data or create_simulated_source(
            self.rows or default_row_count, seed=self.seed, prevalence=prevalence
        )

    def list_seeds(self, default_count: int) -> range:
        """Return the seed of each repetition. There are `default_count` of them if `seeds` is None.

        Raises:
            ValueError: `seeds` is not a positive integer.
        """
        seed_count = require_count("seeds", default_count if self.seeds is None else self.seeds)
        return range(self.seed, self.seed + seed_count)

    def create_generator(self, *labels: str | int) -> np.random.Generator:
        """Return the generator of the stream `labels`. It does not depend on which steps ran before."""
        return keyed_generator(new_key(self.seed), *labels)

    def run_step[Value](self, name: str, value_type: type[Value], compute: Callable[[], Value]) -> Value:
        """Report `name` as progress, then load the step's checkpoint of `value_type` or call `compute`."""
        self.progress(name)
        return self.load_or_compute(name, value_type, compute)

    def load_or_compute[Value](self, name: str, value_type: type[Value], compute: Callable[[], Value]) -> Value:
        """Load a step's value from its checkpoint, computing and storing it first if there is none.

        Args:
            name: Identifier of the step, unique within the checkpoint directory.
            value_type: The type of the value, which pydantic must be able to serialize.
            compute: Computes the value.

        Returns:
            The value. With checkpoints it is always deserialized, so a resumed run equals an uninterrupted one.
        """
        if self.checkpoint_directory is None:
            return compute()
        # The tuple lets the configuration apply to dataclasses, which pydantic does not configure at the top level.
        adapter: TypeAdapter[tuple[Value]] = TypeAdapter(
            tuple[value_type],  # type: ignore[valid-type, arg-type]
            config=ConfigDict(ser_json_inf_nan="constants"),
        )
        checkpoint_path = self.checkpoint_directory / f"{sha256(name.encode()).hexdigest()[:24]}.json"
        if not checkpoint_path.exists():
            write_atomically(checkpoint_path, adapter.dump_json((compute(),)))
        return adapter.validate_json(checkpoint_path.read_bytes())[0]

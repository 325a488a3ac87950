"""The release from which `train --warm-start` and `deploy train --warm-start` continue."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from dpxfin.federation.settings import MAX_TREES, TrainingSettings
from dpxfin.models.detector import Detector, ModuleFactory
from dpxfin.models.trees.forest import TREE_SIZE
from dpxfin.releases.lineage import list_lineage_runs
from dpxfin.releases.manifest import MODEL, find_release
from dpxfin.releases.statement import MAX_EARLIER_RUNS, EarlierRun
from dpxfin.releases.verification import verify


@dataclass(frozen=True)
class WarmStart:
    """A verified release.

    Attributes:
        path: Its directory.
        detector: Its model, encoding and schema.
        runs: The runs that trained it, oldest first.
    """

    path: Path
    detector: Detector
    runs: tuple[EarlierRun, ...]

    @property
    def model_sha256(self) -> str:
        """The hash of its model file."""
        return self.runs[-1].model_sha256

    def get_model_settings(self) -> dict[str, Any]:
        """Return the training settings that its model fixes."""
        detector = self.detector
        if detector.trees:
            return {"model": "trees"}
        if detector.hidden is None:
            return {}
        return {"model": "mlp", "hidden": detector.hidden} if detector.hidden else {"model": "logistic"}

    def validate_settings(self, settings: TrainingSettings) -> None:
        """Raise `ValueError` unless a run with `settings` can continue the model."""
        for name, value in self.get_model_settings().items():
            if getattr(settings, name) != value:
                raise ValueError(
                    f"{self.path} has {name} = {value!r}, but this run has {getattr(settings, name)!r}. "
                    "A warm start keeps the model's shape: remove the setting, or train without warm_start."
                )
        tree_count, new_count = len(self.detector.parameters) // TREE_SIZE, settings.rounds * settings.trees_per_round
        if self.detector.trees and tree_count - 1 + new_count > MAX_TREES:
            raise ValueError(
                f"{self.path} has {tree_count - 1:,} trees, and {new_count:,} more would exceed the limit of "
                f"{MAX_TREES:,}. Lower rounds, or train without warm_start."
            )


def load_warm_start(run: str | PathLike[str], module: ModuleFactory | None = None) -> WarmStart:
    """Verify and load the release from which a run starts.

    Args:
        run: A run or a release.
        module: The factory of a custom network, if the release has one.

    Raises:
        ValueError: The release is missing, fails verification, ends a lineage that is too long, or does not match
            `module`.
    """
    release = find_release(Path(run))
    if not (result := verify(release)).passed or result.claims is None:
        raise ValueError(f"warm_start {release} does not pass `dpxfin verify`: {result.problems[0]}")
    if len(runs := list_lineage_runs(result.claims)) > MAX_EARLIER_RUNS:
        raise ValueError(f"{release} descends from {MAX_EARLIER_RUNS} runs, the limit. Train without warm_start.")
    detector = Detector.load(release / MODEL, module)
    if (detector.hidden is None) != (module is not None):
        raise ValueError(
            f"{release} holds a built-in model, so remove `module`"
            if module is not None
            else f"{release} holds your own module: call dpxfin.train from Python, passing the same `module`"
        )
    if module is not None:
        from dpxfin.models.sgd.custom import build_custom_model

        if (size := build_custom_model(module, detector.encoding.width, seed=0).size) != len(detector.parameters):
            raise ValueError(f"`module` has {size:,} parameters, but {release} has {len(detector.parameters):,}")
    return WarmStart(release, detector, runs)

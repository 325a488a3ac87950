"""The directory of a personalized model. It holds JSON and safetensors files, so loading executes no code."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Literal

import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from dpxfin.models.detector import Detector
from dpxfin.models.personalization.boosting import BoostedTrees
from dpxfin.models.personalization.context import ColumnRoles, ContextRows
from dpxfin.models.personalization.features import list_local_inputs
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.models.personalization.selection import Candidate, Combination

METADATA = "personalized.json"
SHARED_DIRECTORY = "shared"  # holds the release's model, privacy statement and card
_CONTEXT = "context.safetensors"
_TREE_FILES = {"local": "local-trees.json", "correction": "correction-trees.json"}


class _PersonalizedMetadata(BaseModel):
    """The content of personalized.json. The field names are its stored keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    notice: str
    format: Literal[1] = 1
    candidate: Candidate
    margin_shift: float
    intercepts: dict[Literal["local", "correction"], float]
    tree_inputs: tuple[NonNegativeInt, ...]
    local_inputs: tuple[str, ...]
    roles: ColumnRoles
    label_delay_days: float = Field(gt=0)
    sha256: dict[str, str]


def is_personalized(path: Path) -> bool:
    """Return whether `path` is the directory of a personalized model."""
    return (path / METADATA).is_file()


def serialize_model(model: PersonalizedModel, shared_files: Mapping[str, bytes], notice: str) -> dict[str, bytes]:
    """Serialize a personalized model.

    Args:
        model: The model.
        shared_files: The release's files to copy, by name.
        notice: The warning at the top of the metadata.

    Returns:
        The files by relative path.
    """
    files = {f"{SHARED_DIRECTORY}/{name}": content for name, content in shared_files.items()}
    files[_CONTEXT] = safetensors.numpy.save(vars(model.context), {"notice": notice})
    trees = {name: getattr(model.combination, name) for name in _TREE_FILES if getattr(model.combination, name)}
    files |= {_TREE_FILES[name]: part.to_bytes() for name, part in trees.items()}
    metadata = _PersonalizedMetadata.model_validate(
        {
            "notice": notice,
            "candidate": model.combination.candidate,
            "margin_shift": model.combination.margin_shift,
            "intercepts": {name: part.intercept for name, part in trees.items()},
            "tree_inputs": model.tree_inputs,
            "local_inputs": model.local_inputs,
            "roles": model.roles,
            "label_delay_days": model.label_delay_days,
            "sha256": {name: sha256(content).hexdigest() for name, content in files.items()},
        }
    )
    return files | {METADATA: metadata.model_dump_json(indent=2).encode() + b"\n"}


def read_model(directory: Path, shared: Detector) -> PersonalizedModel:
    """Read a personalized model, and check its files against their recorded hashes.

    Args:
        directory: A directory with the files of `serialize_model`.
        shared: The model in its `SHARED_DIRECTORY`.

    Raises:
        ValueError: A file is missing or damaged, or the directory has another format.
    """
    try:
        metadata = _PersonalizedMetadata.model_validate_json((directory / METADATA).read_bytes())
        shared_names = [f"{SHARED_DIRECTORY}/{path.name}" for path in (directory / SHARED_DIRECTORY).iterdir()]
        names = [_CONTEXT, *(_TREE_FILES[name] for name in metadata.intercepts), *metadata.sha256.keys() & shared_names]
        files = {name: (directory / name).read_bytes() for name in names}
        for name, content in files.items():
            if sha256(content).hexdigest() != metadata.sha256.get(name):
                raise ValueError(f"{name} does not match its hash in {METADATA}")
        trees = {
            name: BoostedTrees.from_bytes(files[_TREE_FILES[name]], intercept)
            for name, intercept in metadata.intercepts.items()
        }
        model = PersonalizedModel(
            shared,
            Combination(metadata.candidate, trees.get("local"), trees.get("correction"), metadata.margin_shift),
            metadata.tree_inputs,
            metadata.local_inputs,
            metadata.roles,
            metadata.label_delay_days,
            ContextRows(**safetensors.numpy.load(files[_CONTEXT])),
        )
        _validate_model(model)
    except (safetensors.SafetensorError, ValueError, TypeError, OSError) as error:
        detail = " ".join(str(error).split())[:200]
        raise ValueError(f"{directory} is damaged, or not a personalized model of format 1: {detail}") from None
    return model


def _validate_model(model: PersonalizedModel) -> None:
    combination = model.combination
    if max(model.tree_inputs, default=0) >= len(model.inputs):
        raise ValueError(f"tree_inputs must be below {len(model.inputs)}, got {max(model.tree_inputs)}")
    if unknown_names := set(model.local_inputs) - set(list_local_inputs(model.roles)):
        raise ValueError(f"local_inputs has the unknown feature {min(unknown_names)!r}")
    for weight, trees in zip(
        combination.candidate.weights[1:], (combination.local, combination.correction), strict=True
    ):
        if weight and (trees is None or trees.booster.num_features() != len(model.tree_inputs)):
            raise ValueError(f"the candidate needs trees with {len(model.tree_inputs)} inputs")

"""`dpxfin export`."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from dpxfin.api.scoring import compute_model_digest, find_shared_release, load, validate_output_path
from dpxfin.api.serving import list_feature_names
from dpxfin.api.table_files import deduplicate_names
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.extras import translate_missing_extras
from dpxfin.models.detector import ModuleFactory
from dpxfin.models.personalization.model import PersonalizedModel
from dpxfin.releases.manifest import CARD, read_checked_file
from dpxfin.runtime.files import write_atomically
from dpxfin.validation.notices import INTERNAL

_RELEASE_NOTICE = "Computed from a release alone, so that release's privacy card applies to this file too."


@dataclass(frozen=True)
class ExportResult:
    """The result of `export_model`.

    Attributes:
        notice: States whether the file is internal.
        path: The ONNX file.
        columns: The inputs that take a column of the table, each with its type: "text", "number" or "time".
        features: The inputs that take an array of `compute_features`.
    """

    notice: str
    path: Path
    columns: dict[str, str]
    features: tuple[str, ...]


def export_model(
    model: str | PathLike[str],
    *,
    out: str | PathLike[str],
    numeric_inputs: bool = False,
    overwrite: bool = False,
    module: ModuleFactory | None = None,
) -> ExportResult:
    """Write a model as ONNX, with its encoding and its prevalence correction. It needs the `onnx` extra.

    The inputs are the table's columns, and each history or local feature. The output `score` equals that of `score`
    within 1e-5. It is NaN for a row that `score` rejects, or whose text the graph cannot normalize.

    Args:
        model: A run, a release or a personalized model. The export of a personalized model must not leave the bank.
        out: The ONNX file, which is written atomically.
        numeric_inputs: Whether every input is an array of `compute_features`. Such a graph has only standard
            operators, whereas text columns need ONNX Runtime.
        overwrite: Whether to replace an existing file.
        module: The factory of a custom network, if the run trained one.

    Returns:
        The path and the names of the inputs.

    Raises:
        ValueError: The model is invalid or cannot be converted, `out` exists, or the extra is not installed.
    """
    path = Path(out)
    validate_output_path(path, overwrite=overwrite)
    loaded_model = load(model, module=module)
    schema, feature_names = loaded_model.schema, list_feature_names(loaded_model)
    with translate_missing_extras():
        import onnx

        from dpxfin.models.exporting.assembly import OUTPUT_NAME, convert_model
        from dpxfin.models.exporting.columns import list_column_kinds

        columns = {}
        if not numeric_inputs:
            kinds = list_column_kinds(schema)
            feature_names = feature_names[len(list_inputs(schema.model_copy(update={"history": False}))) :]
            columns = dict(
                zip(deduplicate_names(kinds, [OUTPUT_NAME, "", *feature_names]), kinds.values(), strict=True)
            )
        converted = convert_model(loaded_model, list(columns), feature_names)
    notice = converted.doc_string = INTERNAL if isinstance(loaded_model, PersonalizedModel) else _RELEASE_NOTICE
    card = read_checked_file(find_shared_release(model), CARD).decode(errors="replace")
    onnx.helper.set_model_props(converted, {"model_sha256": compute_model_digest(model), "release_privacy_card": card})
    write_atomically(path, converted.SerializeToString())
    return ExportResult(notice, path, columns, tuple(feature_names))

"""The whole ONNX model: its inputs, the raw features, the margins and the score."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx

from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import LARGEST, MISSING
from dpxfin.models.detector import Detector
from dpxfin.models.exporting.builder import GraphBuilder, Tensor, build_model, describe_tensor
from dpxfin.models.exporting.columns import ColumnGraph
from dpxfin.models.exporting.margins import add_margins
from dpxfin.models.personalization.model import PersonalizedModel

OUTPUT_NAME = "score"


def convert_model(
    model: Detector | PersonalizedModel, column_names: Sequence[str], feature_names: Sequence[str]
) -> onnx.ModelProto:
    """Convert a model to ONNX, with its encoding and its prevalence correction.

    Args:
        model: The model.
        column_names: The input's name for each of `list_column_kinds`, or nothing if every raw feature is an input.
        feature_names: The names of the last raw features, which are inputs: those that the columns do not determine.

    Returns:
        A model whose one output has shape [row_count].

    Raises:
        ValueError: The schema or a custom module cannot be converted.
    """
    prefix = "dpxfin/"
    while any(name.startswith(prefix) for name in (*column_names, *feature_names)):
        prefix += "_"
    builder, side_count = GraphBuilder(prefix), count_sides(model.schema)
    add = builder.add_node
    columns = ColumnGraph(builder, model.schema, column_names) if column_names else None
    features = [builder.add_cast(feature, np.float32) for feature in columns.add_features()] if columns else []
    description = "The array of this name from compute_features, with NaN where it is undefined."
    features += [builder.add_input(name, np.float32, ["rows", side_count], description) for name in feature_names]

    margins = add_margins(builder, model, _stack_features(builder, features, side_count))
    margins = add("ReduceMax", add("Reshape", margins, [-1, side_count]), [1])
    scores = add("Reciprocal", add("Add", add("Exp", add("Neg", margins)), 1.0))
    if columns:
        scores = add("Where", reduce(partial(add, "And"), columns.conditions), scores, np.nan)
    output = describe_tensor(OUTPUT_NAME, np.float64, ["rows"], "The probability of the positive class.")
    return build_model(builder.build_graph("dpxfin", output, add("Reshape", scores, [-1])))


def _stack_features(builder: GraphBuilder, features: Sequence[Tensor], side_count: int) -> Tensor:
    """Return raw features of shape [side_count * row_count, input_count], with `MISSING` in place of NaN."""
    add = builder.add_node
    if side_count > 1:
        features = [add("Reshape", add("Expand", feature, [1, side_count]), [-1, 1]) for feature in features]
    values = add("Concat", *features, axis=1)
    clipped = add("Clip", values, np.float32(-LARGEST), np.float32(LARGEST))
    return add("Where", add("IsNaN", values), np.float32(MISSING), clipped)

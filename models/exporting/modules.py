"""The ONNX nodes of a user's own PyTorch module."""

import copy

import numpy as np
import onnx
import onnx.compose
import onnx.inliner
import onnxruntime
import onnxscript  # noqa: F401 (PyTorch's exporter needs it, and this import names the missing extra)
import torch
from scipy.special import expit

from dpxfin.models.detector import Detector
from dpxfin.models.exporting.builder import OPSET, GraphBuilder, Tensor
from dpxfin.models.families import ModuleModel

MAX_SCORE_ERROR = 1e-5
_TEST_ROW_COUNT = 257


def add_module(builder: GraphBuilder, detector: Detector, features: Tensor) -> Tensor:
    """Convert the detector's module in float32, check it with ONNX Runtime, and add its nodes.

    Args:
        builder: The graph.
        detector: A model whose `module` is set.
        features: The encoded features as floats, shape [row_count, feature_count].

    Returns:
        The module's logits as doubles, shape [row_count, 1].

    Raises:
        ValueError: PyTorch cannot convert the module, or the result scores differently.
    """
    if detector.module is None or not isinstance(detector.model, ModuleModel):
        raise ValueError("detector must be a custom network that was loaded with its `module`")
    module = copy.deepcopy(detector.module(detector.encoding.width)).cpu().float().eval().requires_grad_(False)
    torch.nn.utils.vector_to_parameters(torch.tensor(detector.parameters, dtype=torch.float32), module.parameters())
    _, _, _, centers, scales = detector.encoding.shapes
    segments = np.random.default_rng(0).random((_TEST_ROW_COUNT, len(centers))) < centers
    test_features = ((segments - centers) * scales).astype(np.float32)
    try:
        program = torch.onnx.export(
            module,
            (torch.tensor(test_features[:3]),),
            dynamic_shapes=({0: torch.export.Dim("rows")},),
            opset_version=OPSET,
            verbose=False,
        )
        converted = onnx.inliner.inline_local_functions(program.model_proto)  # type: ignore[union-attr]
        session = onnxruntime.InferenceSession(converted.SerializeToString())
        actual = session.run(None, {converted.graph.input[0].name: test_features})[0].reshape(_TEST_ROW_COUNT)
    except Exception as error:  # the exporter and the runtime share no base class of errors
        detail = " ".join(str(error.__cause__ or error).split())[:300]
        raise ValueError(f"the module {type(module).__name__} cannot be converted to ONNX: {detail}") from None
    expected, shift = detector.model.forward(test_features), detector.margin_shift
    if not (score_error := np.abs(expit(actual + shift) - expit(expected + shift)).max()) <= MAX_SCORE_ERROR:
        raise ValueError(
            f"in ONNX, the module {type(module).__name__} changes a score by {score_error:.2g}, above the limit of "
            f"{MAX_SCORE_ERROR:g}. Use operations that are accurate in float32, or serve it with load_model."
        )
    graph = onnx.compose.add_prefix_graph(converted.graph, f"{builder.create_name()}/")
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the user's source files
        node.doc_string = ""
    builder.nodes += [onnx.helper.make_node("Identity", [features], [graph.input[0].name]), *graph.node]
    builder.constants += graph.initializer
    return builder.add_node("Reshape", builder.add_cast(graph.output[0].name, np.float64), [-1, 1])

"""Conversion of a model to ONNX. Only this package uses the `onnx` extra."""

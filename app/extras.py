"""Optional libraries, and the one-line message for a missing one."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {"xgboost": "trees", "optuna": "trees", "flwr": "flower", "pyspark": "spark"}
_EXTRAS |= dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "onnx")


class MissingExtraError(ValueError):
    """A feature needs an extra that is not installed."""


@contextmanager
def translate_missing_extras() -> Iterator[None]:
    """Translate a failed import of an optional library into an error that names its extra.

    Raises:
        MissingExtra: The block imported an optional library that is not installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get((error.name or "").split(".")[0])) is None:
            raise
        raise MissingExtraError(
            f"this needs {error.name}: in the project's directory, run pip install '.[{extra}]'"
        ) from None

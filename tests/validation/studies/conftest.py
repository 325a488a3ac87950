import pytest

from dpxfin.validation.studies.context import StudyContext


@pytest.fixture
def forbid_recomputation(monkeypatch):
    """Return a function that makes the test fail on any later study step that has no checkpoint."""
    original_method = StudyContext.load_or_compute

    def read_checkpoint(context, name, value_type, compute):
        return original_method(context, name, value_type, lambda: pytest.fail(f"the step {name!r} has no checkpoint"))

    return lambda: monkeypatch.setattr(StudyContext, original_method.__name__, read_checkpoint)

"""The context that `validate` and `reproduce` pass to a study. A stub records it and raises."""

import pandas as pd
import pytest
from typer.testing import CliRunner

from dpxfin.api.studies import STUDIES, reproduce
from dpxfin.cli import app
from dpxfin.validation.studies import robustness, validate


@pytest.fixture
def contexts(monkeypatch):
    recorded_contexts = []

    def record_and_raise(context):
        recorded_contexts.append(context)
        raise ValueError("stopped")

    for study in (robustness, validate):
        monkeypatch.setattr(study, "run", record_and_raise)
    return recorded_contexts


def test_validate_passes_seed_count_to_study(contexts, tmp_path):
    CliRunner().invoke(app, ["validate", "--seeds", "7", "--out", str(tmp_path)])
    assert [context.seeds for context in contexts] == [7]


def test_checkpoint_directory_depends_on_rows_of_frame_slice(contexts, tmp_path):
    """Slices of an Arrow-backed frame share their memory."""
    frame = pd.DataFrame({"amount": range(200), "label": [0, 1] * 100}, dtype="int64[pyarrow]")
    for rows in (frame[:100], frame[:100], frame[100:]):
        with pytest.raises(ValueError, match="stopped"):
            reproduce("robustness", rows, out=tmp_path)
    first, repeated, other_slice = (context.checkpoint_directory for context in contexts)
    assert first == repeated != other_slice


@pytest.mark.parametrize("name", sorted(STUDIES.keys() - {"dpxfin"}))
def test_reproduce_rejects_negative_weight_for_other_studies(name, tmp_path):
    with pytest.raises(ValueError, match="Leave --negative-weight out"):
        reproduce(name, out=tmp_path, negative_weight=490)


def test_reproduce_rejects_companion_for_other_studies(contexts, tmp_path):
    with pytest.raises(ValueError, match="Leave --companion out"):
        reproduce("robustness", out=tmp_path, companion=__file__)


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        ("tabloid", {}, "study must be one of .* got 'tabloid'"),
        ("robustness", {"epochs": 3}, "unknown option epochs"),
        ("robustness", {"data": __file__, "rows": 10}, "rows=10 .* Leave --rows out"),
        ("fedshap", {"companion": "missing.csv"}, "companion missing.csv is not a file"),
    ],
)
def test_reproduce_rejects_invalid_options(study, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        reproduce(study, out=tmp_path, **options)


def test_reproduce_accepts_glob_and_detects_changed_file(contexts, tmp_path):
    for amount in (1, 2):
        (tmp_path / "north.csv").write_text("amount,label\n5,0\n6,1\n")
        (tmp_path / "south.csv").write_text(f"amount,label\n{amount},0\n7,1\n")
        with pytest.raises(ValueError, match="stopped"):
            reproduce("robustness", str(tmp_path / "*.csv"), out=tmp_path / "study", label="label")
    assert contexts[0].path is None
    assert contexts[0].checkpoint_directory != contexts[1].checkpoint_directory

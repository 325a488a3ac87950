import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpxfin

KILLED_JOB = """
import os, signal, sys
import dpxfin, pandas as pd
from dpxfin.datasets.readers import sources
sources._BATCH_CELLS = 1000
model, data, out = sys.argv[1:]
def kill_process(message):
    if message.startswith("Read 1,9"):
        os.kill(os.getpid(), signal.SIGKILL)
dpxfin.score_to_file(model, data, out=out, progress=kill_process)
"""


def test_id_columns_stay_aligned_across_batches(case, small_batches, tmp_path):
    frame = case.frame.assign(reference=np.arange(len(case.frame)) * 7, score="own")
    result = dpxfin.score_to_file(
        case.path, frame, out=tmp_path / "scores.parquet", id_columns=["reference", "score"], **case.options
    )
    actual = pd.read_parquet(result.path)
    assert list(actual) == ["row", "score", "reference", "score (input)"]
    assert_array_equal(actual["row"], np.arange(1, len(frame) + 1))
    assert_array_equal(actual["reference"], frame["reference"])
    assert_allclose(actual["score"], case.compute_scores(), rtol=1e-12)
    assert pyarrow.parquet.read_schema(result.path).metadata[b"notice"].startswith(b"Internal")


@pytest.mark.parametrize(("name", "expected"), [("scores.csv", "'=A1"), ("scores.parquet", "=A1")])
def test_ids_keep_their_text_except_for_csv_formulas(cli, get_case, tmp_path, name, expected):
    case, out = get_case("table"), tmp_path / name
    case.frame[:4].assign(Reference=["007", "-12", 'a,"b"', "=A1"]).to_csv(tmp_path / "rows.csv", index=False)
    assert cli("score", case.path, tmp_path / "rows.csv", "--id-column", "reference", "--out", out).exit_code == 0
    actual = pd.read_csv(out, dtype=str) if name.endswith("csv") else pd.read_parquet(out)
    assert actual["Reference"].tolist() == ["007", "-12", 'a,"b"', expected]


def test_missing_id_column_leaves_no_output(get_case, tmp_path):
    case = get_case("table")
    with pytest.raises(ValueError, match="has no column 'reference'"):
        dpxfin.score_to_file(case.path, case.frame, out=tmp_path / "scores.csv", id_columns="reference")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "options"),
    [("score_to_file", {}), ("explain", {}), ("generate_alerts", {"per_day": 1}), ("evaluate_model", {})],
)
def test_long_job_reports_progress_and_has_no_file_until_it_ends(get_case, small_batches, tmp_path, function, options):
    case, messages = get_case("table"), []

    def interrupt_job(message):
        messages.append((message, list(tmp_path.iterdir())))
        if len(messages) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        getattr(dpxfin, function)(case.path, case.frame, out=tmp_path / "out.csv", progress=interrupt_job, **options)
    assert messages == [(f"Read {count} rows of the DataFrame", []) for count in ("833", "1,666")]
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_job_leaves_no_file(get_case, tmp_path):
    case = get_case("table")
    case.frame.to_parquet(tmp_path / "rows.parquet")
    arguments = [case.path, tmp_path / "rows.parquet", tmp_path / "scores.csv"]
    assert subprocess.run([sys.executable, "-c", KILLED_JOB, *arguments]).returncode == -signal.SIGKILL
    assert [path.name for path in tmp_path.iterdir()] == ["rows.parquet"]

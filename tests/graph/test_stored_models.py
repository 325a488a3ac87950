"""Graph runs that the release at commit 4c44f01 stored. The fixtures are never regenerated: see their README."""

import json
from pathlib import Path

import numpy as np
import pytest

from dpxfin.api import graph
from dpxfin.graph.models import BACKBONES
from dpxfin.graph.models.convolutions import Convolution

FIXTURES = Path(__file__).parent / "stored" / "format-1"
PAYMENTS = FIXTURES / "payments.csv"
RUN_NAMES = [*BACKBONES, "fedgcn", "fedgat", "fedsage"]


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_model_gives_stored_scores(name, fused, monkeypatch):
    monkeypatch.setattr(Convolution, "fused", fused)
    with np.load(FIXTURES / "scores.npz") as scores:
        expected = scores[name]
    assert expected.std() > 1e-3
    np.testing.assert_allclose(graph.score(FIXTURES / name, PAYMENTS, device="cpu").scores, expected, atol=1e-6, rtol=0)


def list_keys(document):
    return {key: list_keys(value) for key, value in document.items()} if isinstance(document, dict) else None


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_settings_reproduce_stored_summary(name, tmp_path):
    expected = json.loads((FIXTURES / name / "summary.json").read_text())
    run = graph.train(PAYMENTS, out=tmp_path / "run", **expected["settings"])
    actual = json.loads((run.path / "summary.json").read_text())
    assert list_keys(actual) == list_keys(expected)
    assert (actual["traffic"], actual["split_dates"]) == (expected["traffic"], expected["split_dates"])
    with np.load(FIXTURES / "scores.npz") as scores:  # Adam amplifies rounding errors in gradients that are near 0
        np.testing.assert_allclose(graph.score(run.path, PAYMENTS, device="cpu").scores, scores[name], atol=1e-3)

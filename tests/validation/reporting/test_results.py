import json
from datetime import date
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from pydantic import BaseModel

from dpxfin.validation.reporting import to_json
from dpxfin.validation.statistics import Estimate


class Settings(BaseModel):
    data: Path = Path("data.csv")
    split: date = date(2022, 9, 1)
    epsilon: float = float("inf")


def test_to_json_writes_strict_json():
    results = {
        "settings": Settings(),
        0.01: (Estimate(1, -np.inf, 2),),
        "grid": np.array([[np.nan, 1]], "f4"),
        "ok": np.True_,
    }
    assert json.loads(to_json(results), parse_constant=pytest.fail) == {
        "settings": {"data": "data.csv", "split": "2022-09-01", "epsilon": None},
        "0.01": [{"value": 1, "low": None, "high": 2, "confidence": 0.95, "method": ""}],
        "grid": [[None, 1]],
        "ok": True,
    }


def test_to_json_keeps_abstract_containers_and_undecodable_file_names():
    results = MappingProxyType({"path": Path("a\udcff.csv"), "rounds": range(2), "day": np.datetime64("2022-09-01")})
    assert json.loads(to_json(results)) == {"path": "a\udcff.csv", "rounds": [0, 1], "day": "2022-09-01"}


def test_to_json_rejects_unknown_type():
    with pytest.raises(ValueError, match="object cannot be written"):
        to_json([object()])

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpxfin import reference
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.families import NetworkModel

STORED = Path(__file__).parents[1] / "stored/format-1"
ENCODING = Encoding(np.arange(5), np.ones((5, 5), np.float32))


def test_scoring_built_in_models_imports_neither_torch_nor_reference():
    code = "import sys, dpxfin\nfor run in sys.argv[2:]: dpxfin.score(run, sys.argv[1])\nprint(*sys.modules)"
    arguments = [sys.executable, "-c", code, STORED / "rows.csv", STORED / "mlp", STORED / "trees"]
    modules = set(subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split())
    assert "dpxfin.models.families" in modules
    assert not modules & {"torch", "dpxfin.reference"}


@pytest.mark.parametrize(("hidden", "parameter_count"), [((), 6), ((4,), 29), ((4, 3), 43)])
def test_network_forward_equals_reference_bit_for_bit(hidden, parameter_count):
    rng = np.random.default_rng(0)
    parameters, features = rng.normal(size=parameter_count), rng.normal(size=(50, 5)).astype(np.float32)
    expected = reference.compute_margins(parameters, features.astype(np.float64), hidden=hidden)
    assert_array_equal(NetworkModel.from_flat(ENCODING, parameters, hidden).forward(features), expected)


def test_network_rejects_wrong_parameter_count():
    with pytest.raises(ValueError, match=r"shape \(29,\) for hidden=\(4,\), got \(30,\)"):
        NetworkModel.from_flat(ENCODING, np.zeros(30), (4,))

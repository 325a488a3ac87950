import numpy as np
import pytest
import torch

from dpxfin.accounting import Ledger
from dpxfin.datasets.schema import Column, Schema
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.plan import create_plan
from dpxfin.federation.responses import ResponseStore
from dpxfin.federation.settings import TrainingSettings
from dpxfin.models.sgd.devices import select_training_device
from dpxfin.spec import verifies

FAULTS = {
    "ChaCha20": ("double_round < 10", "double_round < 4"),
    "noise": ("PURPOSE_NOISE, first_step + step", "PURPOSE_NOISE, step"),
    "Poisson batches": ("PURPOSE_BATCH, first_step + thread.index", "PURPOSE_BATCH, first_step"),
    "gradient sums": (
        "Real value = (Real)layout.parameters[thread.index]",
        "Real value = (_Float16)layout.parameters[thread.index]",
    ),
    "replayed steps": ("bank.noise[step * layout.parameter_count + ", "bank.noise["),
}


@verifies("TRN-18")
def test_working_device_passes_and_auto_still_selects_cpu(runtime):
    assert (select_training_device("cuda"), select_training_device("auto")) == ("cuda", "cpu")


@verifies("TRN-18")
@pytest.mark.parametrize("test_name", FAULTS)
def test_faulty_device_is_rejected_before_budget_is_reserved(install_emulator, test_name):
    install_emulator(lambda source: source.replace(*FAULTS[test_name]))
    schema = Schema(layout="table", label="label", columns=(Column(name="x", kind="number", knots=(0, 1)),))
    plan = create_plan(schema, TrainingSettings(noise_multiplier=20, rounds=2, device="cuda"))
    rows, store = (
        BankRows(np.zeros((2, 1), np.float32), np.array([True, False])),
        ResponseStore(Ledger(None, "b"), "run"),
    )
    text = store.ledger.text()
    with pytest.raises(ValueError, match=rf"device cuda failed its self-test \({test_name}"):
        Bank(rows, plan, store)
    assert store.ledger.text() == text


def test_driver_error_becomes_value_error(install_emulator, monkeypatch):
    monkeypatch.setattr(install_emulator(lambda source: source)._driver, "cuLaunchKernel", lambda *_: (209,))
    with pytest.raises(ValueError, match=r"failed its self-test .*returned 209"):
        select_training_device("cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_is_rejected_without_device():
    with pytest.raises(ValueError, match="finds no CUDA device"):
        select_training_device("cuda")

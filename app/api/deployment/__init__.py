"""`dpxfin deploy`. The functions that need Flower or PyTorch import them only when they are called."""

from dpxfin.api.deployment.demonstration import demo
from dpxfin.api.deployment.execution import bank, coordinator, train
from dpxfin.api.deployment.initialization import init, make_keys
from dpxfin.deployment.coordinator import RunFailedError

__all__ = ["RunFailedError", "bank", "coordinator", "demo", "init", "make_keys", "train"]

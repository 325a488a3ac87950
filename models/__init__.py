"""The models and their private training. Scoring needs no PyTorch, so it loads only when `dpsgd` is asked for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpxfin.models.sgd.arrays import dpsgd

__all__ = ["dpsgd"]


def __getattr__(name: str) -> object:
    if name == "dpsgd":
        from dpxfin.models.sgd.arrays import dpsgd

        return dpsgd
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

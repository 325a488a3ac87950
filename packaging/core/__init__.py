"""The core of dpxfin: mechanisms, accounting, the reference and the specification."""

from importlib import import_module

_PACKAGES = ("accounting", "adapters", "mechanisms", "reference", "spec")


def __getattr__(name: str) -> object:
    if name in _PACKAGES:
        return import_module(f"dpxfin.{name}")
    raise AttributeError(
        f"module 'dpxfin' has no attribute {name!r}. The installed dpxfin-core has only {', '.join(_PACKAGES)}: "
        "install the full dpxfin package for the rest."
    )


def __dir__() -> list[str]:
    return list(_PACKAGES)

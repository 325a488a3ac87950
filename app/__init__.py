"""Federated money-laundering detection under differential privacy, with claims that an auditor can recompute.

Names load on first use, so that `import dpxfin.mechanisms` loads neither PyTorch nor pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpxfin.api import deployment
    from dpxfin.api.alerts import generate_alerts as generate_alerts
    from dpxfin.api.budgeting import budget as budget
    from dpxfin.api.evaluation import evaluate_model as evaluate_model
    from dpxfin.api.explaining import explain as explain
    from dpxfin.api.explaining import explain_cohort as explain_cohort
    from dpxfin.api.exporting import export_model as export_model
    from dpxfin.api.inspection import inspect_table as inspect_table
    from dpxfin.api.monitoring import monitor as monitor
    from dpxfin.api.packing import build_validation_pack as build_validation_pack
    from dpxfin.api.personalization import personalize_model as personalize_model
    from dpxfin.api.scoring import load as load
    from dpxfin.api.scoring import score as score
    from dpxfin.api.scoring import score_to_file as score_to_file
    from dpxfin.api.serving import load_model as load_model
    from dpxfin.api.studies import reproduce as reproduce
    from dpxfin.api.studies import validate as validate
    from dpxfin.api.training import train as train
    from dpxfin.datasets.simulator import simulate as simulate
    from dpxfin.releases.verification import verify as verify
    from dpxfin.spec.traceability import trace as trace

    deploy = deployment

_EXPORT_MODULES = {
    "budget": "api.budgeting",
    "build_validation_pack": "api.packing",
    "evaluate_model": "api.evaluation",
    "explain": "api.explaining",
    "explain_cohort": "api.explaining",
    "export_model": "api.exporting",
    "generate_alerts": "api.alerts",
    "inspect_table": "api.inspection",
    "load": "api.scoring",
    "load_model": "api.serving",
    "monitor": "api.monitoring",
    "personalize_model": "api.personalization",
    "reproduce": "api.studies",
    "score": "api.scoring",
    "score_to_file": "api.scoring",
    "simulate": "datasets.simulator",
    "trace": "spec.traceability",
    "train": "api.training",
    "validate": "api.studies",
    "verify": "releases.verification",
}
_PACKAGES = (
    "accounting",
    "adapters",
    "datasets",
    "federation",
    "mechanisms",
    "models",
    "reference",
    "releases",
    "spec",
    "validation",
)


def __getattr__(name: str) -> object:
    if name in _EXPORT_MODULES:
        return getattr(import_module(f"dpxfin.{_EXPORT_MODULES[name]}"), name)
    if name == "deploy":
        return import_module("dpxfin.api.deployment")
    if name in _PACKAGES:
        return import_module(f"dpxfin.{name}")
    raise AttributeError(f"module 'dpxfin' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_EXPORT_MODULES, *_PACKAGES, "deploy"])

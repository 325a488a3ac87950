"""Federated graph models. The weights are averaged without noise, so no model here has a privacy guarantee."""

from dpxfin.graph.federation.payloads import Protection
from dpxfin.graph.federation.rounds import GraphFederation, Traffic
from dpxfin.graph.federation.settings import BASELINES, INTERFACES, FederationMethod, GraphSettings
from dpxfin.graph.federation.training import score_graph, train_model

__all__ = [
    "BASELINES",
    "INTERFACES",
    "FederationMethod",
    "GraphFederation",
    "GraphSettings",
    "Protection",
    "Traffic",
    "score_graph",
    "train_model",
]

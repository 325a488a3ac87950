"""Graph networks that classify payments. Their weights are not private."""

from dpxfin.graph.models.batches import Adjacency, GraphBatch, MessageGraph, Messages
from dpxfin.graph.models.network import BACKBONES, Backbone, EdgeClassifier, GraphArchitecture

__all__ = [
    "BACKBONES",
    "Adjacency",
    "Backbone",
    "EdgeClassifier",
    "GraphArchitecture",
    "GraphBatch",
    "MessageGraph",
    "Messages",
]

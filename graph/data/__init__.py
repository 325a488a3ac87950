"""Payments as a multigraph: reading, snapshots, silos, past-only history and AMLworld's pattern file."""

from dpxfin.graph.data.multigraph import Multigraph
from dpxfin.graph.data.patterns import NO_TYPOLOGY, read_typologies
from dpxfin.graph.data.reading import GraphColumns, GraphLayout, infer_layout, read_multigraph
from dpxfin.graph.data.silos import Fragmentation, Silo, assign_silos, measure_fragmentation, split_into_silos
from dpxfin.graph.data.snapshots import Snapshots, split_by_time

__all__ = [
    "NO_TYPOLOGY",
    "Fragmentation",
    "GraphColumns",
    "GraphLayout",
    "Multigraph",
    "Silo",
    "Snapshots",
    "assign_silos",
    "infer_layout",
    "measure_fragmentation",
    "read_multigraph",
    "read_typologies",
    "split_by_time",
    "split_into_silos",
]

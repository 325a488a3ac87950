"""A simulator of AMLworld's HI-Small at any size. docs/results/detection.md compares it with the real rows."""

from dpxfin.datasets.simulator.profile import PREVALENCE
from dpxfin.datasets.simulator.simulation import MAX_ROWS, Simulation, simulate

__all__ = ["MAX_ROWS", "PREVALENCE", "Simulation", "simulate"]

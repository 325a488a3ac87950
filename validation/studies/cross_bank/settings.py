"""The cross-bank study's settings: which models are trained, at what size, and with how many seeds."""

from dataclasses import dataclass, replace

from dpxfin.graph.federation import INTERFACES, FederationMethod, GraphSettings
from dpxfin.graph.federation.settings import BASELINE_BACKBONES
from dpxfin.graph.models import BACKBONES, Backbone

TASKS = ("distributional", "cardinal", "selective")
DELTA = 1e-5  # the paper's
CLIP_NORM = 3.0  # of the controlled study's states
LOW_COVERAGE, CURVE_CONTRIBUTION = 0.1, 0.5  # the controlled study's cell in which payloads are protected
# In ascending order of what a silo learns from the others.
COMPARED_METHODS: tuple[FederationMethod, ...] = ("local", "edge-dropping", *INTERFACES)
# Small enough for a laptop, and with the paper's inputs: no pair history.
SMALL = GraphSettings(
    width=16, towers=1, edge_updates=False, pair_history=False, rounds=30, batch_size=32_768, learning_rate=0.05
)
# The best on the validation days of the laundering subgraph, among the eight in docs/results/reproductions.md.
TUNED = GraphSettings(backbone="gin", interface="eobi", width=32, edge_updates=False, rounds=30, batch_size=2048)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes of the cross-bank study.

    Attributes:
        settings: The settings that the graph models share. Each arm replaces the backbone, interface and silos.
        tuned: The settings of the tuned model.
        backbones: The backbones that run at the smallest number of silos.
        fragmented: The backbones that also run at the largest number.
        traced: The backbones that run at every number.
        silos: The numbers of silos, ascending.
        seeds: Number of repetitions of each arm.
        rows: Number of simulated payments, or about how many --quick samples from a table.
        trees: Number of boosting rounds of the tree baseline.
        count_epsilons: The values of ε at which the tree baseline gets noised counts.
        examples: Number of examples in each data set of the controlled study.
        steps: Number of optimizer steps of its classifier.
        draws: Number of noised releases on which a classifier is tested.
        coverages: The probabilities that a remote event is observed.
        contributions: The target payment's own weights in the label.
        state_noises: The noise levels of protected states, in units of the clip norm. 0 only clips.
        total_epsilons: The values of ε of protected event counts.
    """

    settings: GraphSettings = SMALL
    tuned: GraphSettings = TUNED
    backbones: tuple[Backbone, ...] = BACKBONES
    fragmented: tuple[Backbone, ...] = ("pna", "transconv")
    traced: tuple[Backbone, ...] = ("pna",)
    silos: tuple[int, ...] = (4, 8, 16, 32)
    seeds: int = 3
    rows: int = 40_000
    trees: int = 200
    count_epsilons: tuple[float, ...] = (1.0, 0.1)

    examples: int = 3_000
    steps: int = 150
    draws: int = 5
    coverages: tuple[float, ...] = (0.1, 0.3, 1.0)
    contributions: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0)
    state_noises: tuple[float, ...] = (0.0, 0.075, 0.125, 0.175, 0.3, 0.6, 1.2)
    total_epsilons: tuple[float, ...] = (0.01, 0.03, 0.1, 1.0)

    @property
    def silo_extremes(self) -> list[int]:
        """The smallest and the largest number of silos, once if they are equal."""
        return sorted({self.silos[0], self.silos[-1]})

    def list_arms(self) -> list[GraphSettings]:
        """Return the settings of each graph model of the fragmentation study."""
        first, extremes, arms = self.silos[0], self.silo_extremes, []
        for backbone in self.backbones:
            arms.append(self._configure_arm(backbone, "centralized", first))
            silo_counts = (
                self.silos if backbone in self.traced else extremes if backbone in self.fragmented else [first]
            )
            arms += [
                self._configure_arm(backbone, method, count) for count in silo_counts for method in COMPARED_METHODS
            ]
        return arms + [
            self._configure_arm(self.backbones[0], method, count) for method in BASELINE_BACKBONES for count in extremes
        ]

    def list_protected_arms(self) -> list[GraphSettings]:
        """Return the settings of one model with protected counts, and one with protected states."""
        counts = self._configure_arm(self.fragmented[0], "observable+degree", self.silos[0])
        states = self._configure_arm(self.fragmented[0], "eobi", self.silos[0])
        return [counts.model_copy(update={"count_epsilon": 1.0}), states.model_copy(update={"state_noise": 0.125})]

    def _configure_arm(self, backbone: Backbone, method: FederationMethod, silos: int) -> GraphSettings:
        return self.settings.model_copy(update={"backbone": backbone, "interface": method, "silos": silos})


_QUICK_SCHEDULE = {"rounds": 12, "validate_every": 12, "positive_weight": 8.0}
QUICK = replace(
    Plan(),
    settings=SMALL.model_copy(update={**_QUICK_SCHEDULE, "width": 8, "learning_rate": 0.07}),
    tuned=TUNED.model_copy(update={**_QUICK_SCHEDULE, "batch_size": 512, "learning_rate": 0.02}),
    fragmented=("gin",),
    silos=(4, 8),
    seeds=2,
    rows=5_000,
    trees=30,
    count_epsilons=(1.0,),
    examples=600,
    steps=100,
    draws=2,
    coverages=(0.1, 1.0),
    contributions=(0.5,),
    state_noises=(0.0, 0.125, 1.2),
    total_epsilons=(0.01, 0.1),
)

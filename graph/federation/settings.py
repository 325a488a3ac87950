"""The settings of a graph run."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dpxfin.graph.data.silos import MAX_SILOS
from dpxfin.graph.models.network import PUBLISHED_WIDTHS, Backbone, BaselineBackbone, GraphArchitecture

Interface = Literal["observable", "observable+degree", "eobi"]
BaselineMethod = Literal["local", "edge-dropping", "centralized", "fedgcn", "fedgat", "fedsage+"]
FederationMethod = Interface | BaselineMethod
INTERFACES: tuple[Interface, ...] = get_args(Interface)
BASELINES: tuple[BaselineMethod, ...] = get_args(BaselineMethod)
BASELINE_BACKBONES: dict[FederationMethod, BaselineBackbone] = {
    "fedgcn": "mean",
    "fedgat": "polynomial",
    "fedsage+": "mean",
}


class GraphSettings(BaseModel):
    """The settings of a graph run. They are stored with the model.

    Attributes:
        backbone: The kind of layer. FedGCN, FedGAT and FedSage+ have their own, and ignore it.
        interface: What a silo learns about its frontier accounts, or the name of a baseline.
        silos: Number of silos.
        split_dates: When validation and testing begin. By default, the midnights closest to a 60/20/20 split.
        seed: Makes the run and its noise repeatable, which voids the payload's guarantee.
        device: Where the network runs.
        width: Width of the node and edge states. By default, the backbone's published width.
        towers: Maximum number of towers in PNA and SALT.
        reverse: Whether messages also pass from receiver to sender.
        edge_updates: Whether each layer changes the edge states. FraudGT always does.
        pair_history: Whether an edge's inputs include the earlier payments between its two accounts.
        rounds: Number of rounds, each with one local epoch.
        validate_every: Number of rounds between validations.
        batch_size: Maximum number of target edges in a step.
        fan_out: Maximum number of messages per account, layer and direction in a sampled step.
        learning_rate: Adam's peak learning rate.
        positive_weight: Weight of a positive edge in the loss.
        dropout: Dropout rate.
        count_epsilon: ε of the degrees that "observable+degree" sends. By default they are exact.
        state_noise: Standard deviation of the noise on the states that "eobi" sends, in units of `clip_norm`.
        clip_norm: L2 bound on a state, if `state_noise` is set.
        delta: δ of the states' guarantee.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    backbone: Backbone = "pna"
    interface: FederationMethod = "observable"
    silos: int = Field(4, ge=1, le=MAX_SILOS)
    split_dates: tuple[str, str] | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"

    width: Annotated[int, Field(ge=4, le=512)] | None = None
    towers: int = Field(5, ge=1, le=16)
    reverse: bool = True
    edge_updates: bool = True
    pair_history: bool = True

    rounds: int = Field(100, ge=1, le=5_000)
    validate_every: int = Field(5, ge=1)
    batch_size: int = Field(8192, ge=1, le=1_000_000)
    fan_out: int = Field(100, ge=1, le=1_000_000)
    learning_rate: float = Field(0.01, gt=0, le=10)
    positive_weight: float = Field(3.0, gt=0, le=1e6)
    dropout: float = Field(0.0, ge=0, le=0.3)

    count_epsilon: Annotated[float, Field(ge=1e-3, le=1e4)] | None = None
    state_noise: Annotated[float, Field(ge=1e-3, le=1e4)] | None = None
    clip_norm: float = Field(3.0, ge=1e-6, le=1e6)
    delta: float = Field(1e-5, ge=1e-15, lt=1)

    @model_validator(mode="after")
    def _check_protected_interface(self) -> Self:
        for name, interface in (("count_epsilon", "observable+degree"), ("state_noise", "eobi")):
            if getattr(self, name) is not None and self.interface != interface:
                raise ValueError(
                    f"{name} requires interface {interface!r}, got {self.interface!r}. Omit {name} or change interface."
                )
        return self

    @property
    def direction_count(self) -> int:
        """Number of directions in which messages pass."""
        return 1 + self.reverse

    @property
    def validated_rounds(self) -> list[int]:
        """The rounds after which the model is validated, counted from 1. The last round is always included."""
        return [*range(self.validate_every, self.rounds, self.validate_every), self.rounds]

    def build_architecture(self, edge_input_count: int) -> GraphArchitecture:
        """Return the network's shape for edges with `edge_input_count` inputs."""
        extra_input_count = {"observable+degree": 2, "fedgcn": self.direction_count * (1 + edge_input_count)}.get(
            self.interface, 0
        )
        return GraphArchitecture(
            backbone=BASELINE_BACKBONES.get(self.interface, self.backbone),
            edge_input_count=edge_input_count,
            node_input_count=1 + extra_input_count,
            width=self.width or (64 if self.interface in BASELINE_BACKBONES else PUBLISHED_WIDTHS[self.backbone]),
            towers=self.towers,
            reverse=self.reverse,
            edge_updates=self.edge_updates,
            dropout=self.dropout,
        )

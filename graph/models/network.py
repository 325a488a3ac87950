"""The network that every backbone shares: two encoders, two layers and a readout for each edge."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, get_args

from torch import Tensor, nn

from dpxfin.graph.models import convolutions
from dpxfin.graph.models.batches import GraphBatch
from dpxfin.graph.models.layers import DirectionalMean, EndpointLinear, FraudGtLayer, ResidualLayer, SaltUpdate
from dpxfin.spec import implements

Backbone = Literal["gin", "pna", "transconv", "salt-trans", "salt-gat", "fraudgt"]
BaselineBackbone = Literal["mean", "polynomial"]
BACKBONES: tuple[Backbone, ...] = get_args(Backbone)
PUBLISHED_WIDTHS = {"gin": 66, "pna": 20, "transconv": 64, "salt-trans": 20, "salt-gat": 20, "fraudgt": 64}
_MIN_HEAD_WIDTH = 4


@dataclass(frozen=True, kw_only=True)
class GraphArchitecture:
    """The shape of an `EdgeClassifier`.

    Attributes:
        backbone: The kind of layer.
        edge_input_count: Number of inputs of each edge.
        node_input_count: Number of inputs of each node.
        width: Width of the node and edge states.
        towers: Maximum number of towers in PNA and SALT.
        reverse: Whether messages also pass from receiver to sender.
        edge_updates: Whether each layer changes the edge states. FraudGT always does.
        dropout: Dropout rate of the readout. FraudGT uses twice this rate, in its layers.
    """

    backbone: Backbone | BaselineBackbone
    edge_input_count: int
    node_input_count: int = 1
    width: int
    towers: int = 5
    reverse: bool = False
    edge_updates: bool = True
    dropout: float = 0.0


class EdgeClassifier(nn.Module):
    """A two-layer message-passing network that gives each target edge a logit.

    Args:
        architecture: The backbone and its sizes.
    """

    def __init__(self, architecture: GraphArchitecture) -> None:
        super().__init__()
        self.architecture, width = architecture, architecture.width
        self.node_encoder = nn.Linear(architecture.node_input_count, width)
        self.edge_encoder = nn.Linear(architecture.edge_input_count, width)
        self.first_layer = _build_layer(architecture, is_first=True)
        self.second_layer = _build_layer(architecture, is_first=False)
        if architecture.backbone == "fraudgt":
            self.hidden = EndpointLinear(width, 3 * width)
            self.readout = nn.Sequential(nn.ReLU(), nn.Linear(3 * width, 1))
        else:
            activation = [nn.ReLU(), nn.Dropout(architecture.dropout)]
            self.hidden = EndpointLinear(width, 50)
            self.readout = nn.Sequential(*activation, nn.Linear(50, 25), *activation, nn.Linear(25, 1))

    def compute_first_states(self, batch: GraphBatch) -> Tensor:
        """Return the first-layer state of each receiving node of `batch.first_hop`."""
        nodes, edges = self.node_encoder(batch.node_inputs), self.edge_encoder(batch.edge_inputs)
        return self.first_layer.update_nodes(nodes, edges, batch.first_hop)

    @implements("XBK-4")
    def forward(self, batch: GraphBatch, cache: Tensor | None = None) -> Tensor:
        """Classify the batch's target edges.

        Args:
            batch: The targets and their neighbourhood.
            cache: First-layer states, with one row for each node of the `MessageGraph`. Only the rows of the nodes
                that `batch.first_hop` omits are used.

        Returns:
            Logits, shape [batch.target_count].
        """
        nodes, edges = self.node_encoder(batch.node_inputs), self.edge_encoder(batch.edge_inputs)
        new_nodes = nodes if cache is None else cache.index_select(0, batch.accounts)
        for layer, hop, edge_count in (
            (self.first_layer, batch.first_hop, batch.second_hop_edge_count),
            (self.second_layer, batch.second_hop, batch.target_count),
        ):
            if len(hop[0].nodes):
                new_nodes = new_nodes.index_copy(0, hop[0].nodes, layer.update_nodes(nodes, edges, hop))
            endpoints = batch.senders[:edge_count], batch.receivers[:edge_count]
            edges = edges[:edge_count] if edge_count < len(edges) else edges  # a slice's backward pass makes a copy
            nodes, edges = new_nodes, layer.update_edges(nodes, new_nodes, edges, *endpoints)
        nodes = nodes if self.architecture.backbone == "fraudgt" else nodes.relu()
        logits: Tensor = self.readout(self.hidden(nodes, edges, *endpoints))
        return logits[:, 0]

    def disable_fusion(self) -> Self:
        """Run the unfused convolutions on the CPU too, as on every other device, and return this network."""
        for module in self.modules():
            if isinstance(module, convolutions.Convolution):
                module.fused = False
        return self

    def flatten_parameters(self) -> Tensor:
        """Make every parameter a view of one vector, and return it. Writing to the vector loads a model."""
        vector = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(vector, self.parameters())
        return vector


def _choose_group_count(width: int, max_count: int) -> int:
    """Return the most heads or towers, up to `max_count`, that divide `width` into at least _MIN_HEAD_WIDTH each."""
    return max(
        (count for count in range(1, min(max_count, width // _MIN_HEAD_WIDTH) + 1) if width % count == 0), default=1
    )


def _build_layer(architecture: GraphArchitecture, *, is_first: bool) -> ResidualLayer | FraudGtLayer:
    width, backbone, reverse = architecture.width, architecture.backbone, architecture.reverse
    if backbone == "fraudgt":
        return FraudGtLayer(width, _choose_group_count(width, 8), 2 * architecture.dropout, reverse)
    head_count = _choose_group_count(width, 4)
    fedgat_attention = convolutions.PolynomialAttention if is_first else convolutions.AdditiveAttention
    factories: dict[str, Callable[[], convolutions.Convolution]] = {
        "gin": partial(convolutions.GinConvolution, width),
        "pna": partial(convolutions.PnaConvolution, width, _choose_group_count(width, architecture.towers)),
        "transconv": partial(convolutions.TransformerConvolution, width, head_count),
        "salt-trans": partial(convolutions.TransformerConvolution, width, head_count),
        "salt-gat": partial(convolutions.AdditiveAttention, width, head_count),
        "mean": partial(convolutions.MeanConvolution, width),
        "polynomial": partial(fedgat_attention, width, head_count),
    }
    convolution = DirectionalMean(factories[backbone], reverse)
    if not backbone.startswith("salt"):
        return ResidualLayer(width, convolution, architecture.edge_updates)
    statistics = DirectionalMean(factories["pna"], reverse)
    return ResidualLayer(width, SaltUpdate(width, statistics, convolution), architecture.edge_updates)

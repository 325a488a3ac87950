"""Federated rounds among silos in one process: what each silo computes, and what it sends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from dpxfin.graph.data import Silo, Snapshots
from dpxfin.graph.data.multigraph import Features
from dpxfin.graph.data.snapshots import TRAINING
from dpxfin.graph.federation import baselines, exchange, fedsage
from dpxfin.graph.federation.payloads import PayloadProtector
from dpxfin.graph.federation.settings import INTERFACES, GraphSettings
from dpxfin.graph.federation.views import SiloView, VirtualEdges, build_view
from dpxfin.graph.models import EdgeClassifier
from dpxfin.models.sgd.devices import resolve_device
from dpxfin.reference import compute_weighted_mean
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_MAX_GRADIENT_NORM = 1.0


@dataclass
class Traffic:
    """Bytes sent by all silos together, as 32-bit values and without account identifiers.

    Attributes:
        payload: Bytes that describe accounts or payments.
        weights: Bytes of model weights, uploads and downloads together.
    """

    payload: int = 0
    weights: int = 0


class GraphFederation:
    """The state of one federated run. Initial weights and dropout use PyTorch's global generator.

    Args:
        silos: Each silo's subgraph.
        snapshots: The period boundaries.
        settings: The model and the interface.
        protectors: Each silo's payload protector, or none if payloads are not protected.

    Attributes:
        network: The one network into which each silo's weights are loaded in turn.
        weights: Flat model weights: one row, or one for each silo with the interface "local".
        generators: Each silo's FedSage+ generator. Empty for every other interface.
        traffic: Bytes sent so far.
    """

    def __init__(
        self,
        silos: Sequence[Silo],
        snapshots: Snapshots,
        settings: GraphSettings,
        protectors: Sequence[PayloadProtector] = (),
    ) -> None:
        self.silos, self.snapshots, self.settings = silos, snapshots, settings
        self.traffic = Traffic()
        self._protectors: Sequence[PayloadProtector | None] = protectors if protectors else [None for _ in silos]
        self._device, self._rng = resolve_device(settings.device), np.random.default_rng(settings.seed)
        input_count = silos[0].features.shape[1]
        self.network = EdgeClassifier(settings.build_architecture(input_count)).to(self._device)
        self._loaded_weights, self._parameters = self.network.flatten_parameters(), list(self.network.parameters())
        self.weights = self._loaded_weights.repeat(len(silos) if settings.interface == "local" else 1, 1)
        generator_count = len(silos) if settings.interface == "fedsage+" else 0
        self.generators = [
            fedsage.PaymentGenerator(input_count, settings.direction_count) for _ in range(generator_count)
        ]
        self._views: dict[int, list[SiloView]] = {}

    def get_views(self, snapshot: int) -> list[SiloView]:
        """Return each silo's view of `snapshot`. The first call performs the interface's per-snapshot exchange."""
        if snapshot not in self._views:
            periods = [self.snapshots.slice_period(silo.times, snapshot) for silo in self.silos]
            payloads = self._exchange_snapshot_payloads(snapshot, [period.stop for period in periods])
            self._views[snapshot] = [
                build_view(silo, period, self.settings, self._device, account_inputs, virtual_edges)
                for silo, period, account_inputs, virtual_edges in zip(self.silos, periods, *payloads, strict=True)
            ]
        return self._views[snapshot]

    @implements("XBK-10")
    def synchronize_states(self, snapshot: int) -> list[Tensor | None]:
        """Refresh the first-layer states of every silo's frontier under the current weights.

        Args:
            snapshot: TRAINING, VALIDATION or TEST.

        Returns:
            Each silo's cache until the next synchronization, or None for a baseline, which caches nothing.
        """
        views = self.get_views(snapshot)
        self.network.eval()
        if self.settings.interface not in INTERFACES:
            return [None] * len(views)
        self._load_weights(0)
        if self.settings.interface != "eobi":
            return [view.build_cache(view.compute_first_states(self.network, view.frontier)) for view in views]
        published = []
        for view, protector in zip(views, self._protectors, strict=True):
            states = view.compute_first_states(self.network, view.exposed_accounts).cpu().numpy()
            payload = states if protector is None else protector.release_states(states)
            published.append((view.silo.accounts[view.exposed_accounts], payload))
        received = exchange.route_rows(published, [view.silo.accounts[view.frontier] for view in views])
        self.traffic.payload += sum(rows.nbytes for rows in received)
        tensors = (torch.from_numpy(rows).to(self._device) for rows in received)
        return [view.build_cache(tensor) for view, tensor in zip(views, tensors, strict=True)]

    def train_generators(self) -> None:
        """Train the FedSage+ generators on the training snapshot, if the interface has any."""
        if self.generators:
            edge_counts = [self.snapshots.slice_period(silo.times, TRAINING).stop for silo in self.silos]
            self.traffic.payload += fedsage.train_generators(self.generators, self.silos, edge_counts, self._rng)

    @implements("XBK-9")
    def train_round(self, learning_rate: float) -> None:
        """Run one local epoch at each silo, then average the weights by each silo's number of supervised edges.

        Args:
            learning_rate: Adam's learning rate for this round.

        Raises:
            ValueError: A silo's weights are no longer finite.
        """
        views, caches, local_models = self.get_views(TRAINING), self.synchronize_states(TRAINING), []
        self.network.train()
        for view, cache, optimizer in zip(views, caches, self._optimizers, strict=True):
            self._load_weights(view.silo.index)
            optimizer.param_groups[0]["lr"] = learning_rate
            self._train_epoch(view, cache, optimizer)
            local_models.append(self._loaded_weights.clone())
        models = torch.stack(local_models)
        if not models.isfinite().all():
            raise ValueError(
                f"training diverged at learning_rate {self.settings.learning_rate:g}: the weights are not finite. "
                "Use a lower learning_rate."
            )
        if len(self.weights) == len(models):
            self.weights = models
            return
        mean = compute_weighted_mean(models.cpu().numpy(), [len(view.targets) for view in views])
        self.weights = torch.from_numpy(mean)[None].to(models)
        self.traffic.weights += 2 * models.nbytes

    def score_period(self, period: int) -> Vector:
        """Return a score in [0, 1] for each edge of `period`, in the graph's order, from its sender's silo."""
        views, logits = self.get_views(period), []
        for view, cache in zip(views, self.synchronize_states(period), strict=True):
            self._load_weights(view.silo.index)
            logits.append(view.compute_logits(self.network, cache))
        order = np.argsort(np.concatenate([view.silo.edges[view.targets] for view in views]))
        return torch.cat(logits).cpu().double().sigmoid().numpy()[order]

    def _load_weights(self, silo_index: int) -> None:
        self._loaded_weights.copy_(self.weights[silo_index % len(self.weights)])

    def _train_epoch(self, view: SiloView, cache: Tensor | None, optimizer: torch.optim.Optimizer) -> None:
        positive_weight = self._loaded_weights.new_tensor(self.settings.positive_weight)
        for batch, labels in view.iterate_batches(self.settings, self._rng):
            targets = torch.from_numpy(labels).to(self._loaded_weights)
            loss = binary_cross_entropy_with_logits(self.network(batch, cache), targets, pos_weight=positive_weight)
            gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
            gradient = torch.cat([tensor.reshape(-1) for tensor in gradients])
            self._loaded_weights.grad = gradient / (gradient.norm() / _MAX_GRADIENT_NORM).clamp(min=1)
            optimizer.step()

    @cached_property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        """One optimizer for each silo, whose moments persist across rounds."""
        return [torch.optim.Adam([self._loaded_weights], betas=(0.9, 0.99), fused=True) for _ in self.silos]

    @cached_property
    def _cumulative_degrees(self) -> list[NDArray[np.int32]]:
        return [
            exchange.release_cumulative_degrees(silo, self.snapshots.find_bounds(silo.times), protector)
            for silo, protector in zip(self.silos, self._protectors, strict=True)
        ]

    def _exchange_snapshot_payloads(
        self, snapshot: int, edge_counts: list[int]
    ) -> tuple[Sequence[Features | None], Sequence[VirtualEdges | None]]:
        """Return each silo's additional account inputs and virtual edges."""
        inputs: Sequence[Features | None] = [None] * len(edge_counts)
        edges: Sequence[VirtualEdges | None] = [None] * len(edge_counts)
        silos, direction_count, byte_count = self.silos, self.settings.direction_count, 0
        match self.settings.interface:
            case "observable+degree":
                tables = [degrees[:, snapshot] for degrees in self._cumulative_degrees]
                inputs, byte_count = exchange.exchange_degree_inputs(silos, edge_counts, tables)
            case "fedgcn":
                inputs, byte_count = baselines.exchange_fedgcn_inputs(silos, edge_counts, direction_count)
            case "fedgat":
                edges, byte_count = baselines.exchange_fedgat_edges(silos, edge_counts, direction_count, self._rng)
            case "fedsage+":
                edges = list(map(fedsage.generate_edges, self.generators, silos, edge_counts))
        self.traffic.payload += byte_count
        return inputs, edges

"""Speed of the fused graph layers against their unfused PyTorch forms, in one run and on one thread; and memory.

python benchmarks/graph.py layers [NAME ...]    one convolution, forward and backward
python benchmarks/graph.py steps [NAME ...]     one training step of a backbone
python benchmarks/graph.py memory [BACKBONE]    peak memory of one federated epoch on 5 million edges

Exits 1 if a target is missed.
"""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.graph.data import Snapshots, assign_silos, read_multigraph, split_into_silos
from dpxfin.graph.federation import GraphFederation, GraphSettings
from dpxfin.graph.models import BACKBONES, Adjacency, EdgeClassifier, GraphArchitecture, GraphBatch, MessageGraph
from dpxfin.graph.models.convolutions import AdditiveAttention, PnaConvolution, TransformerConvolution
from dpxfin.graph.models.network import PUBLISHED_WIDTHS

MIN_SPEEDUP, MIN_PNA_SPEEDUP, MAX_MEMORY_BYTES = 2.0, 4.0, 8e9
LAYERS = {
    "pna": (20, partial(PnaConvolution, towers=5)),
    "transformer": (64, partial(TransformerConvolution, head_count=4)),
    "transformer-20": (20, partial(TransformerConvolution, head_count=4)),
    "additive": (20, partial(AdditiveAttention, head_count=4)),
}
UNFUSED_BACKBONES = ("gin", "fraudgt")
type Step = Callable[[], None]


def build_full_batch(edge_count: int) -> GraphBatch:
    """Simulate payments, sorted by receiver. Both layers pass a message along each, and 8,192 are classified."""
    graph = read_multigraph(create_simulated_source(edge_count))
    hop = [Adjacency.from_endpoints(graph.receivers, graph.account_count)]
    node_inputs = np.ones((graph.account_count, 1), np.float32)
    message_graph = MessageGraph(graph.senders, graph.receivers, node_inputs, graph.features, hop, hop)
    batch = message_graph.build_edge_batch(hop[0].edges, cached=np.zeros(graph.account_count, bool))
    return replace(batch, target_count=min(edge_count, 8192))


def build_layer_step(name: str, batch: GraphBatch, fused: bool) -> Step:
    """Return one forward and backward pass of the convolution `LAYERS[name]`."""
    width, build_layer = LAYERS[name]
    layer = build_layer(width)
    layer.fused = fused
    nodes, edges = (torch.randn(len(rows), width, requires_grad=True) for rows in (batch.accounts, batch.senders))
    return lambda: layer(nodes, edges, batch.first_hop[0]).square().mean().backward()


def build_training_step(name: str, batch: GraphBatch, fused: bool) -> Step:
    """Return one optimizer step of the backbone `name`, at its published width."""
    input_count, width = batch.edge_inputs.shape[1], PUBLISHED_WIDTHS[name]
    network = EdgeClassifier(GraphArchitecture(backbone=name, edge_input_count=input_count, width=width))
    network = network if fused else network.disable_fusion()
    optimizer, labels = torch.optim.Adam(network.parameters()), (torch.rand(batch.target_count) < 0.1).float()

    def run_step() -> None:
        torch.nn.functional.binary_cross_entropy_with_logits(network(batch), labels).backward()
        optimizer.step()

    return run_step


def measure_cpu_seconds(step: Step) -> float:
    """Return the CPU time of one call of `step`."""
    start = time.process_time()
    step()
    return time.process_time() - start


def benchmark_speed(kind: str, names: list[str], edge_count: int) -> bool:
    """Print each speedup, and return whether the targets are met."""
    build_step, all_names = (build_layer_step, LAYERS) if kind == "layers" else (build_training_step, BACKBONES)
    warm_up_batch, batch, speedups = build_full_batch(2_000), build_full_batch(edge_count), {}
    print(f"{edge_count:,} edges, {len(batch.accounts):,} accounts; CPU seconds of one step, after a small warm-up")
    for name in names or all_names:
        if name in UNFUSED_BACKBONES:  # they count in the mean, with no speedup
            speedups[name] = 1.0
            continue
        for fused in (True, False):
            build_step(name, warm_up_batch, fused)()
        fused_seconds, unfused_seconds = (
            measure_cpu_seconds(build_step(name, batch, fused)) for fused in (True, False)
        )
        speedups[name] = unfused_seconds / fused_seconds
        print(f"{name:14} unfused {unfused_seconds:6.2f}  fused {fused_seconds:5.2f}  ratio {speedups[name]:5.2f}")
    mean = statistics.geometric_mean(speedups.values())
    print(f"geometric mean of {', '.join(speedups)}: {mean:.2f}")
    speedup = min(speedups.values()) if kind == "layers" else mean
    return speedup >= MIN_SPEEDUP and speedups.get("pna", MIN_PNA_SPEEDUP) >= MIN_PNA_SPEEDUP


def benchmark_memory(backbone: str, edge_count: int, batch_size: int, width: int, edge_updates: bool) -> bool:
    """Read a table, partition it into 4 silos, train one Eobi round, and return whether the memory target is met."""
    start = time.process_time()
    graph = read_multigraph(create_simulated_source(edge_count))
    sizes = {"width": width, "edge_updates": edge_updates, "batch_size": batch_size}
    settings = GraphSettings(backbone=backbone, interface="eobi", pair_history=False, device="cpu", **sizes)
    silos = split_into_silos(graph, assign_silos(graph, settings.silos))
    GraphFederation(silos, Snapshots(np.inf, np.inf), settings).train_round(settings.learning_rate)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{backbone} with {sizes}, {len(graph):,} edges")
    print(f"peak {peak_bytes / 1e9:.2f} GB; {time.process_time() - start:.0f} CPU s, reading included")
    return peak_bytes <= MAX_MEMORY_BYTES


def main() -> int:
    """Run the benchmark that the command line names, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["layers", "steps", "memory"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--edges", type=int)
    parser.add_argument("--batch-size", type=int, default=500_000)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--edge-updates", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.kind == "memory":
        sizes = options.edges or 5_000_000, options.batch_size, options.width, options.edge_updates
        return int(not all(benchmark_memory(name, *sizes) for name in options.names or ["gin"]))
    return int(not benchmark_speed(options.kind, options.names, options.edges or 1_000_000))


if __name__ == "__main__":
    sys.exit(main())

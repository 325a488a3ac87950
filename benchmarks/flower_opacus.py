"""The peer of benchmarks/deployment.py: an ordinary Flower app that trains with Opacus.

It is given every advantage that such an app can have: features encoded beforehand, batches fed by hand with no data
loader, ordinary noise, no accountant and no evaluation.
"""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


def build_network(inputs, hidden):
    from torch import nn

    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 1), nn.Flatten(0))


def train_epoch(model, features, labels, *, mode, batch, steps):
    import torch
    from opacus import GradSampleModule
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    optimizer, loss = torch.optim.SGD(model.parameters(), lr=0.1), torch.nn.BCEWithLogitsLoss()
    private = {"noise_multiplier": 1.0, "max_grad_norm": 2.5, "expected_batch_size": batch}
    if mode == "hooks":
        model, optimizer = GradSampleModule(model), DPOptimizer(optimizer, **private)
    else:
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=2.5, use_ghost_clipping=True)
        optimizer = DPOptimizerFastGradientClipping(optimizer, **private)
        loss = DPLossFastGradientClipping(model, optimizer, loss)
    start = time.process_time()
    for rows in np.random.default_rng().integers(len(labels), size=(steps, batch)):
        optimizer.zero_grad()
        loss(model(torch.from_numpy(features[rows])), torch.from_numpy(labels[rows])).backward()
        optimizer.step()
    return time.process_time() - start


@client.train()
def handle_train_message(message, context):
    features, labels = (np.load(f"{context.node_config['rows']}-{part}.npy", mmap_mode="r") for part in "xy")
    config = message.content["config"]
    model = build_network(features.shape[1], config["hidden"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    seconds = train_epoch(model, features, labels, mode=config["mode"], batch=config["batch"], steps=config["steps"])
    metrics = MetricRecord({"num-examples": len(labels), "seconds": seconds})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    config, timestamps = dict(context.run_config), []
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=3, min_available_nodes=3)
    result = strategy.start(
        grid,
        ArrayRecord(build_network(config["inputs"], config["hidden"]).state_dict()),
        config["rounds"],
        train_config=ConfigRecord(config),
        evaluate_fn=lambda *_: timestamps.append(time.monotonic()),
    )
    training = [result.train_metrics_clientapp[number + 1]["seconds"] for number in range(config["rounds"])]
    Path(config["out"]).write_text(json.dumps({"rounds": np.diff(timestamps).tolist(), "training": training}))

"""A deployed round beside Flower with Opacus: three banks, one local epoch, real processes on loopback.

Both sides train the same network on the same simulated rows, with the same batch size and steps, over TLS with node
authentication and one thread a process. The first round of each side is a warm-up and is not counted.

    python benchmarks/deployment.py [--rows 600000] [--batch 1024] [--rounds 3] [--secure]
"""

import argparse
import json
import logging
import os
import shutil
import socket
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dpxfin.api.deployment import init
from dpxfin.api.deployment.demonstration import BANKS, start_parties
from dpxfin.api.deployment.directories import BankDirectory, CoordinatorDirectory
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.table import read_table
from dpxfin.deployment.coordinator import RemoteBanks
from dpxfin.deployment.processes import LOOPBACK, configure_flower_environment, find_free_port, spawn_child
from dpxfin.federation.hyperparameters import Hyperparameters
from dpxfin.federation.server import Server, query_statistics

HIDDEN = 16
PEER_PROJECT = """
[project]
name = "peer"
version = "1.0.0"
[tool.flwr.app]
publisher = "dpxfin"
[tool.flwr.app.components]
serverapp = "flower_opacus:server"
clientapp = "flower_opacus:client"
[tool.flwr.app.config]
"""


def init_consortium(directory, options, *, secure=False):
    plan = {"method": "dp-fedavg", "hidden": [HIDDEN], "rounds": options.rounds + 1, "local_steps": options.steps}
    plan["sample_rate"] = options.batch / options.rows
    return init(
        directory, BANKS, port=find_free_port(), quorum=3, with_keys=True, secure_aggregation=secure, config=plan
    )


def measure_dpxfin(directory, files, options, *, secure=False):
    """Return the seconds of each round, the encoding, and the bytes of one request."""
    from dpxfin.deployment.flower.channel import GridChannel
    from dpxfin.deployment.flower.superlink import start_flower_run
    from dpxfin.deployment.secure_sums import SecureSumBanks
    from dpxfin.models.sgd.network import Network

    init_result = init_consortium(directory, options, secure=secure)
    coordinator, consortium = CoordinatorDirectory(init_result.coordinator), init_result.agreement
    keys, rng = coordinator.read_signing_keys(), np.random.default_rng(0)
    with (
        start_parties(init_result, files, directory),
        start_flower_run(coordinator.read_endpoint(), timeout=600) as grid,
    ):
        channel = GridChannel(grid, keys, keepalive=True)
        banks = (SecureSumBanks if secure else RemoteBanks)(
            consortium, keys, channel, timeout=600, journal_directory=directory / "journal"
        )
        banks.offer_run()
        encoding, _ = query_statistics(banks, banks.plan, list_inputs(consortium.table))
        # The usual hyperparameters sample few negatives, which would be far less work than an epoch.
        rate = consortium.settings.sample_rate
        hyperparameters = Hyperparameters(
            (rate, rate), np.full(3, float(options.batch)), np.full(options.rounds + 1, 0.1)
        )
        rounds = Server(
            BANKS,
            banks.plan,
            encoding,
            hyperparameters,
            Network(encoding.width, (HIDDEN,)).initialize_parameters(rng),
            rng,
        )
        size = len(banks.encode_requests(rounds.create_requests())[BANKS[0]])
        timestamps = [time.monotonic() for _ in rounds.run_rounds(banks)]
    return np.diff(timestamps), encoding, size


def measure_peer(directory, files, encoding, options):
    """Return the seconds of each round, and the CPU seconds of a bank's training in it."""
    import flower_opacus

    init_result = init_consortium(directory, options)
    coordinator, consortium = CoordinatorDirectory(init_result.coordinator), init_result.agreement
    for name, file in files.items():
        table = read_table(file)
        features, labels = encoding.compute_features(table.values), table.labels.astype(np.float32)
        np.save(directory / f"{name}-x.npy", features)
        np.save(directory / f"{name}-y.npy", labels)

    def time_mode(mode):
        model = flower_opacus.build_network(encoding.width, HIDDEN)
        return flower_opacus.train_epoch(model, features, labels, mode=mode, batch=options.batch, steps=60)

    config = {"mode": min(["hooks", "ghost"], key=lambda mode: min(time_mode(mode), time_mode(mode))), "hidden": HIDDEN}
    config |= {"inputs": encoding.width, "batch": options.batch, "steps": options.steps, "rounds": options.rounds + 1}
    config["out"] = str(directory / "times.json")
    (app := directory / "app").mkdir()
    shutil.copy(flower_opacus.__file__, app)
    (app / "pyproject.toml").write_text(
        PEER_PROJECT + "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())
    )

    with ExitStack() as stack:
        log = stack.enter_context((directory / "peer.log").open("wb"))

        def start_process(home, entry, arguments):
            os.environ["FLWR_HOME"] = str(directory / home)
            return stack.enter_context(spawn_child(entry, *arguments, log_file=log))

        def run_flwr(*arguments):
            if start_process("cli", "flwr.cli.app:app", arguments).wait():
                sys.exit((directory / "peer.log").read_text())

        tls = ["--ssl-ca-certfile", coordinator.ca_certificate]
        tls += ["--ssl-certfile", coordinator.certificate, "--ssl-keyfile", coordinator.key]
        security_options = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
        start_process(
            "link",
            "flwr.superlink.cli:flower_superlink",
            ["--host", LOOPBACK, "--port", consortium.port, *tls, *security_options],
        )
        (directory / "cli").mkdir()
        (directory / "cli" / "config.toml").write_text(
            f'[superlink]\ndefault = "bench"\n[superlink.bench]\naddress = "{consortium.address}"\n'
            f"root-certificates = {json.dumps(str(coordinator.ca_certificate))}\n"
        )
        wait_for_port(consortium.port)
        for name, public in coordinator.read_bank_keys().items():
            (directory / f"{name}.pub").write_text(public.node_key)
            run_flwr("supernode", "register", directory / f"{name}.pub", "bench")
            arguments = [
                "--superlink",
                consortium.address,
                "--root-certificates",
                coordinator.ca_certificate,
                "--host",
                LOOPBACK,
            ]
            arguments += [
                "--port",
                find_free_port(),
                "--auth-supernode-private-key",
                BankDirectory(init_result.banks[name]).node_key,
            ]
            start_process(
                name, "flwr.supernode.cli:flower_supernode", [*arguments, "--node-config", f'rows="{directory / name}"']
            )
        run_flwr("run", app, "bench", "--stream")
    if not Path(config["out"]).exists():  # `flwr run` exits with 0 even when the app fails
        sys.exit((directory / "peer.log").read_text())
    times = json.loads(Path(config["out"]).read_text())
    return np.array(times["rounds"][1:]), np.median(times["training"]), config["mode"]


def wait_for_port(port):
    for _ in range(600):
        with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.2)
    sys.exit("the peer's SuperLink did not start")


def print_times(name, seconds):
    rounds = " ".join(f"{duration:.2f}" for duration in seconds)
    print(f"{name:<20}{np.median(seconds):6.2f} s a round  ({rounds}; load {os.getloadavg()[0]:.1f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=600_000)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--secure", action="store_true", help="also time a round with a secure sum")
    options = parser.parse_args()
    options.steps = round(options.rows / options.batch)
    configure_flower_environment()
    os.environ |= {"OMP_NUM_THREADS": "1", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    warnings.simplefilter("ignore")
    logging.getLogger("flwr").propagate = False  # Opacus gives the root logger a handler
    with TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["FLWR_HOME"] = str(directory / "home")
        files = {bank: directory / f"{bank}.parquet" for bank in BANKS}
        for seed, file in enumerate(files.values()):
            simulate(options.rows, seed=seed).write(file)
        seconds, encoding, size = measure_dpxfin(directory / "dpxfin", files, options)
        print(f"{options.rows:,} rows a bank, {options.steps} steps of {options.batch}, {encoding.width} features")
        print(f"A request is {size:,} bytes")
        print_times("dpxfin", seconds)
        peer_seconds, training, mode = measure_peer(directory / "peer", files, encoding, options)
        print_times("Flower with Opacus", peer_seconds)
        print(f"Opacus ({mode}) trained for {training:.2f} processor seconds a bank and round")
        print(f"dpxfin is {np.median(peer_seconds) / np.median(seconds):.1f} times as fast")
        if options.secure:
            print_times(
                "dpxfin with a secure sum", measure_dpxfin(directory / "secure", files, options, secure=True)[0]
            )


if __name__ == "__main__":
    main()

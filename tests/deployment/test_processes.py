"""A real SuperLink and real SuperNodes on loopback, with TLS and node authentication."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpxfin
from dpxfin.api.deployment.demonstration import start_parties
from dpxfin.deployment.coordinator import RunFailedError
from dpxfin.deployment.processes import find_free_port, spawn_child
from dpxfin.deployment.protocol import MAX_MESSAGE_BYTES, ErrorCode
from dpxfin.spec import verifies

pytest.importorskip("flwr")

import httpx
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.proto.control_pb2 import ListNodesRequest, ListRunsRequest, RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.retry import RetryInvoker, constant

from dpxfin.deployment.flower.channel import GridChannel, unwrap_content, wrap_content
from dpxfin.deployment.flower.superlink import serialize_node_key, start_flower_run

CLI = "dpxfin.cli:main"
# The bank's command, which kills itself at the second round's ledger write.
CRASHING_BANK = """
import os, signal, sys
from dpxfin.accounting import Ledger
from dpxfin.cli import main
written, charge = sys.argv.pop(1) == "True", Ledger.charge
def charge_and_crash(ledger, run, step, *rest):
    if step != "round-2" or written:
        charge(ledger, run, step, *rest)
    if step == "round-2":
        os.kill(os.getpid(), signal.SIGKILL)
Ledger.charge = charge_and_crash
main()
"""
PROJECT = b"""
[project]
name = "other"
version = "1.0.0"
[tool.flwr.app]
publisher = "other"
[tool.flwr.app.components]
serverapp = "other:server"
clientapp = "other:client"
"""
USER_APP = """
from flwr.serverapp import ServerApp
from dpxfin.flower import ConsortiumStrategy, bank_app
client = bank_app()
server = ServerApp()
@server.main()
def main(grid, context):
    ConsortiumStrategy({directory!r}, out={out!r}, seed=7).start(grid, timeout=300)
"""


def wait_until(condition, timeout=600, interval=0.1):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(interval)
    return result


def start_consortium(consortium, *names):
    files = {name: consortium.files[name] for name in names or consortium.files}
    return start_parties(consortium.init_result, files, consortium.path)


@contextmanager
def start_training(consortium, *options):
    arguments = [
        "deploy",
        "train",
        consortium.coordinator.path,
        "--out",
        consortium.path / "run",
        "--seed",
        7,
        *options,
    ]
    with spawn_child(CLI, *arguments, "--timeout", 300) as process:
        yield process


def build_bank_arguments(consortium, name):
    return ["deploy", "bank", consortium.get_directory(name).path, consortium.files[name]]


def start_crashing_bank(consortium, name, written):
    return subprocess.Popen(
        [sys.executable, "-c", CRASHING_BANK, str(written), *build_bank_arguments(consortium, name)]
    )


def list_charged_steps(consortium, name):
    text = consortium.get_directory(name).ledger.read_text()
    return [step for step in ("counts", "survey-0", *(f"round-{n}" for n in range(1, 30))) if f'"{step}"' in text]


def assert_same_model_as_simulation(consortium, tolerance=1e-5):
    run = consortium.path / "run"
    assert_allclose(dpxfin.load(run).parameters, consortium.simulate_run(7).parameters, atol=tolerance)
    assert dpxfin.verify(run, keys=consortium.keys).passed
    for name in consortium.files:
        assert (run / "release" / "ledger" / f"{name}.jsonl").read_text() == consortium.get_directory(
            name
        ).ledger.read_text()


@verifies("DEP-2", "DEP-3")
def test_process_deployment_matches_simulation(create_consortium):
    consortium = create_consortium(seed=7, quorum=3)
    with start_consortium(consortium):
        run = dpxfin.deploy.train(consortium.coordinator.path, out=consortium.path / "run", seed=7, timeout=300)
        endpoint = consortium.coordinator.read_endpoint()
        with ControlHttpClient.from_server_address(
            endpoint.address, False, endpoint.ca_certificate, []
        ) as anonymous_client:
            calls = {anonymous_client.RegisterNode: RegisterNodeRequest, anonymous_client.StartRun: StartRunRequest}
            for call, request in {**calls, anonymous_client.ListNodes: ListNodesRequest}.items():
                with pytest.raises(httpx.HTTPStatusError, match="401"):
                    call(request())
    assert run.incidents == ()
    assert_same_model_as_simulation(consortium)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((consortium.config.host, consortium.config.port))


@pytest.mark.slow
@verifies("DEP-6")
def test_killed_coordinator_resumes_and_second_run_is_rejected(create_consortium):
    consortium = create_consortium(quorum=3, plan={"rounds": 4})
    with start_consortium(consortium) as processes:
        with start_training(consortium) as first:
            wait_until(lambda: "round-1" in list_charged_steps(consortium, "north"))
            first.kill()
        with start_training(consortium, "--resume") as second:
            wait_until(lambda: "round-3" in list_charged_steps(consortium, "north"))
            processes["coordinator"].kill()
            assert second.wait(120) == 1
        before = consortium.get_directory("north").ledger.read_text()
        with spawn_child(CLI, "deploy", "coordinator", consortium.coordinator.path):
            with start_training(consortium, "--resume") as third:
                assert third.wait(400) == 0
            with pytest.raises(RunFailedError, match="lifetime budget"):
                dpxfin.deploy.train(consortium.coordinator.path, out=consortium.path / "again")
    assert dpxfin.verify(consortium.path / "run", keys=consortium.keys).guarantee
    assert consortium.get_directory("north").ledger.read_text().startswith(before)
    assert all(
        [len(charges) for charges in consortium.read_ledger(name).charges.values()] == [6] for name in consortium.files
    )


@pytest.mark.slow
@verifies("DEP-2", "DEP-4")
def test_banks_killed_around_ledger_write_rejoin(create_consortium):
    consortium = create_consortium(seed=7, quorum=3)

    with start_consortium(consortium, "north"), start_training(consortium) as run:
        crashing_banks = [
            start_crashing_bank(consortium, "south", False),
            start_crashing_bank(consortium, "west", True),
        ]
        try:
            assert [process.wait(400) for process in crashing_banks] == [-signal.SIGKILL] * 2
        finally:
            for process in crashing_banks:
                process.kill()
        assert [list_charged_steps(consortium, name)[-1] for name in ("south", "west")] == ["round-1", "round-2"]
        with spawn_child(CLI, *build_bank_arguments(consortium, "north")) as duplicate_bank:
            assert duplicate_bank.wait(120) == 2  # north's ledger is in use
        with (
            spawn_child(CLI, *build_bank_arguments(consortium, "south")),
            spawn_child(CLI, *build_bank_arguments(consortium, "west")),
        ):
            assert run.wait(400) == 0
    assert_same_model_as_simulation(consortium)


@pytest.mark.slow
@verifies("DEP-4")
def test_unregistered_node_is_rejected_and_quorum_continues(create_consortium):
    consortium = create_consortium(plan={"rounds": 1})
    west = consortium.get_directory("west")
    shutil.copy(create_consortium().get_directory("west").node_key, west.node_key)
    with start_consortium(consortium, "north", "south"):
        with spawn_child(CLI, "deploy", "bank", west.path, consortium.files["west"], "--patience", 0) as unregistered:
            assert unregistered.wait(300) == 1
        run = dpxfin.deploy.train(consortium.coordinator.path, out=consortium.path / "run", timeout=30)
    assert {(incident.bank, incident.code) for incident in run.incidents} == {("west", ErrorCode.ABSENT)}
    assert [bank.name for bank in run.privacy.banks] == ["north", "south"]
    assert not consortium.read_ledger("west").reservations


@pytest.mark.slow
@verifies("DEP-2")
def test_submitted_app_is_never_executed(create_consortium, tmp_path):
    consortium, marker = create_consortium(), tmp_path / "the-app-ran"
    bundle = {
        "pyproject.toml": PROJECT,
        "other.py": f"open({str(marker)!r}, 'w').close()\n".encode(),
    }
    before = sha256(consortium.get_directory("north").ledger.read_bytes()).digest()
    with (
        start_consortium(consortium, "north"),
        start_flower_run(consortium.coordinator.read_endpoint(), timeout=300, app_files=bundle) as grid,
    ):
        channel = GridChannel(grid, consortium.coordinator.read_signing_keys())
        node = wait_until(lambda: channel.find_bank_nodes().get("north"))
        row_requests = [
            Message(RecordDict({"config": ConfigRecord({"send": "rows"})}), node, kind)
            for kind in ("train", "query", "evaluate")
        ]
        oversized = Message(wrap_content(np.zeros(MAX_MESSAGE_BYTES + 1, np.uint8).tobytes()), node, "train")
        responses = channel.send_and_receive([*row_requests, oversized], timeout=200)
    assert [(unwrap_content(response), response.error.reason) for response in responses] == [
        (ErrorCode.MALFORMED, None)
    ] * 4
    assert not marker.exists() and not list(tmp_path.rglob("other.py"))
    assert sha256(consortium.get_directory("north").ledger.read_bytes()).digest() == before


@pytest.mark.slow
@verifies("DEP-7")
def test_process_secure_aggregation_matches_dp_fedavg(create_consortium):
    plan = {"method": "dp-fedavg", "model": "logistic", "rounds": 2}
    consortium = create_consortium(seed=7, quorum=3, secure_aggregation=True, plan=plan)
    with start_consortium(consortium), start_training(consortium) as run:
        assert run.wait(600) == 0
    assert_same_model_as_simulation(consortium, tolerance=1e-4)


@verifies("DDP-4", "DEP-7")
@pytest.mark.slow
def test_ten_processes_share_the_noise_although_two_are_killed_during_a_sum(create_consortium, bank_files):
    names = [f"bank-{index}" for index in range(10)]
    plan = {"min_honest_banks": 7, "model": "logistic", "rounds": 2, "local_steps": 2}
    consortium = create_consortium(files=dict(zip(names, cycle(bank_files.values()))), names=names, quorum=8, plan=plan)
    for name in names:
        consortium.set_policy(name, min_honest_banks=7, deadline_scale=4)
    with ExitStack() as stack:
        stack.enter_context(start_consortium(consortium, *names[2:]))
        # Both die in the masking stage, after the others hold their secret shares.
        victims = [start_crashing_bank(consortium, name, name == names[0]) for name in names[:2]]
        for victim in victims:
            stack.callback(victim.kill)
        assert stack.enter_context(start_training(consortium)).wait(1500) == 0
        assert [victim.wait(10) for victim in victims] == [-signal.SIGKILL] * 2
    result = dpxfin.verify(consortium.path / "run", keys=consortium.keys)
    assert result.guarantee and result.claims.min_honest_banks == 7 and result.signing.unconfirmed == tuple(names[:2])
    rounds = json.loads((consortium.path / "run" / "internal" / "coordination.json").read_text())["rounds"]
    assert [np.count_nonzero(record["weights"]) for record in rounds] == [10, 8]


@pytest.mark.slow
def test_strategy_and_client_run_in_stock_flower_app(create_consortium, monkeypatch):
    """Flower's stock commands run the bundle: its strategy at the SuperLink, and its client at north's SuperNode."""
    consortium = create_consortium(seed=7, quorum=3, plan={"rounds": 1})
    coordinator, north, run = consortium.coordinator, consortium.get_directory("north"), consortium.path / "run"
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    code = USER_APP.format(directory=str(coordinator.path), out=str(run))
    bundle = build_fab_from_files({"pyproject.toml": PROJECT, "other.py": code.encode()})[0]
    address, port = consortium.config.address, consortium.config.port
    tls = [
        "--ssl-ca-certfile",
        coordinator.ca_certificate,
        "--ssl-certfile",
        coordinator.certificate,
        "--ssl-keyfile",
        coordinator.key,
    ]
    node = ["--superlink", address, "--root-certificates", north.ca_certificate, "--port", find_free_port()]
    node += ["--auth-supernode-private-key", north.node_key]
    node += ["--node-config", f'dpxfin-folder="{north.path}" dpxfin-data="{consortium.files["north"]}"']
    retries = RetryInvoker(constant, httpx.ConnectError, max_tries=300, max_time=None)
    with ExitStack() as stack:
        stack.enter_context(
            spawn_child("flwr.superlink.cli:flower_superlink", "--port", port, "--enable-supernode-auth", *tls)
        )
        control = stack.enter_context(
            ControlHttpClient.from_server_address(
                address, False, str(coordinator.ca_certificate), [], retry_invoker=retries
            )
        )
        for keys in coordinator.read_bank_keys().values():
            control.RegisterNode(RegisterNodeRequest(public_key=serialize_node_key(keys)))
        stack.enter_context(spawn_child("flwr.supernode.cli:flower_supernode", *node))
        for name in ("south", "west"):
            stack.enter_context(
                spawn_child(CLI, "deploy", "bank", consortium.get_directory(name).path, consortium.files[name])
            )
        list_request = ListRunsRequest(run_id=control.StartRun(StartRunRequest(fab=Fab(content=bundle))).run_id)
        wait_until(
            lambda: control.ListRuns(list_request).run_dict[list_request.run_id].status.status == "finished",
            900,
            interval=2,
        )
    assert_same_model_as_simulation(consortium)


@pytest.mark.slow
def test_demo_verifies_and_leaves_only_its_run(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    result = dpxfin.deploy.demo(out=tmp_path / "run", rows=20_000, config={"rounds": 1})
    assert result.verification.guarantee and result.verification.signing.keys_checked
    assert not list(scratch.glob("dpxfin-*")) and not list((tmp_path / "run").rglob("*.key"))

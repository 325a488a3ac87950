"""Flower's messages and strategy, without its processes."""

from contextlib import nullcontext
from functools import partial

import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import dpxfin
from dpxfin.cli import app
from dpxfin.deployment.protocol import Envelope, ErrorCode, decode_response, encode_request
from dpxfin.federation.messages import CountRequest
from dpxfin.spec import verifies

pytest.importorskip("flwr")

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.serverapp.strategy import Strategy

from dpxfin.deployment.flower.channel import GridChannel, unwrap_content, wrap_content
from dpxfin.deployment.flower.client import handle_message
from dpxfin.flower import ConsortiumStrategy, bank_app


def create_handlers(consortium):
    services = [consortium.get_service(name) for name in consortium.files]
    return {
        10 + index: lambda message, _, service=service: handle_message(message, partial(nullcontext, service))
        for index, service in enumerate(services)
    }


def create_configured_grid(create_grid, consortium, files):
    grid = create_grid(dict.fromkeys([10, 11, 12], bank_app()))
    for context, (name, file) in zip(grid.contexts.values(), files.items(), strict=True):
        context.node_config.update(
            {"dpxfin-folder": str(consortium.get_directory(name).path), "dpxfin-data": str(file)}
        )
    return grid


def test_strategy_and_client_match_simulation(create_consortium, create_grid):
    consortium = create_consortium(seed=7, plan={"method": "dpxfin"})
    strategy = ConsortiumStrategy(consortium.coordinator.path, out=consortium.path / "run", seed=7)
    result = strategy.start(create_configured_grid(create_grid, consortium, consortium.files))
    assert isinstance(strategy, Strategy)
    assert_allclose(result.arrays.to_numpy_ndarrays()[0], consortium.simulate_run(7).parameters, atol=1e-5)
    assert len(set(result.train_metrics_clientapp[2]["noise-factors"])) > 1
    assert dpxfin.verify(strategy.deployed.path, keys=consortium.keys).passed


@verifies("DEP-2")
def test_failure_is_sent_as_code_without_text(create_consortium, create_grid, tmp_path, caplog):
    consortium = create_consortium()
    (broken := tmp_path / "broken.csv").write_text("secret-account,b\n1,2\n")
    grid = create_configured_grid(create_grid, consortium, consortium.files | {"north": broken})
    settings = consortium.config.settings.model_dump(mode="json")
    envelope = Envelope(run="0" * 16, agreement=consortium.config.digest, settings=settings)
    unreadable = Message(wrap_content(encode_request(envelope, CountRequest())), 10, "train.dpxfin")
    foreign = Message(RecordDict({"config": ConfigRecord({"send": "rows"})}), 11, "train.dpxfin")
    responses = grid.send_and_receive([unreadable, foreign])
    assert [response.error for response in responses] == [Error(ErrorCode.FAILED, ""), Error(ErrorCode.MALFORMED, "")]
    assert "secret-account" in caplog.text


def test_handshake_rejects_node_with_foreign_key(create_consortium, create_grid):
    consortium, other_consortium = create_consortium(), create_consortium()
    grid = create_grid({10: create_handlers(consortium)[10], 11: create_handlers(other_consortium)[11]})
    channel = GridChannel(grid, consortium.coordinator.read_signing_keys())
    channel.find_bank_nodes()
    assert channel.find_bank_nodes() == {"north": 10}
    assert decode_response(unwrap_content(grid.seen[1])).receipt.bank == "south"


def test_secure_sum_runs_over_flower_messages(create_consortium, create_grid):
    consortium = create_consortium(seed=7, secure_aggregation=True, plan={"method": "dp-fedavg", "model": "logistic"})
    channel = GridChannel(create_grid(create_handlers(consortium)), consortium.coordinator.read_signing_keys())
    run = consortium.train_model(channel=channel)
    assert_allclose(dpxfin.load(run.path).parameters, consortium.simulate_run(7).parameters, atol=1e-6)
    assert dpxfin.verify(run.path, keys=consortium.keys).passed


def test_train_exits_with_1_without_coordinator(create_consortium):
    consortium = create_consortium()
    arguments = ["deploy", "train", consortium.coordinator.path, "--out", consortium.path / "run", "--timeout", 0.1]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert (result.exit_code, "is not running" in result.output) == (1, True)

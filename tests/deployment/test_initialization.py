import json
import ssl

import pandas as pd
import pytest
from typer.testing import CliRunner

from dpxfin.api.deployment import init, make_keys
from dpxfin.api.deployment.directories import BankDirectory, CoordinatorDirectory
from dpxfin.cli import app

SETTINGS = {"rounds": 3, "local_steps": 5, "hidden": [4]}


def run_deploy(*arguments):
    return CliRunner().invoke(app, ["deploy", *map(str, arguments)])


def test_make_keys_writes_private_keys_and_never_overwrites(tmp_path):
    init_result = init(tmp_path / "c", ["north", "south"], config=SETTINGS)
    north = BankDirectory(init_result.banks["north"])
    assert sorted(path.name for path in north.path.iterdir()) == ["ca.crt", "consortium.json", "policy.toml"]
    assert "lacks the public keys of north, south" in run_deploy("coordinator", init_result.coordinator).output
    assert "no keys yet" in run_deploy("bank", north.path, "rows.csv").output

    assert run_deploy("keys", north.path).exit_code == 0
    coordinator, before = CoordinatorDirectory(init_result.coordinator), north.signing_key.read_bytes()
    for path in (north.signing_key, north.node_key, north.secret, coordinator.key, coordinator.secret):
        assert path.stat().st_mode & 0o077 == 0
    assert "PRIVATE" not in north.public_keys.read_text()
    with pytest.raises(ValueError, match="already exists"):
        make_keys(north.path)
    assert north.signing_key.read_bytes() == before


@pytest.mark.parametrize("host", ["127.0.0.1", "coordinator.example"])
def test_certificate_is_valid_only_for_configured_host(tmp_path, host):
    """The handshake runs in memory."""
    coordinator = CoordinatorDirectory(init(tmp_path / "c", ["north"], host=host, config=SETTINGS).coordinator)
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(coordinator.certificate, coordinator.key)
    client_context = ssl.create_default_context(cafile=coordinator.ca_certificate)
    client_context.verify_flags |= ssl.VERIFY_X509_STRICT

    def run_handshake(name):
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = (
            client_context.wrap_bio(down, up, server_hostname=name),
            server_context.wrap_bio(up, down, server_side=True),
        )
        for side in (client, server):
            with pytest.raises(ssl.SSLWantReadError):
                side.do_handshake()
        client.do_handshake()

    run_handshake(host)
    with pytest.raises(ssl.SSLCertVerificationError):
        run_handshake("other.example")


def test_init_uses_only_column_names_and_types_of_sample(tmp_path):
    samples = [
        pd.DataFrame({"amount": [1.5, 2.5], "kind": ["a", "b"], "y": [0, 1]}),
        pd.DataFrame({"amount": [9e9, -4.0, 7.0], "kind": ["secret", "c", "d"], "y": [0, 0, 0]}),
    ]
    first, second = (
        init(tmp_path / str(number), ["north"], sample=sample, label="y", config=SETTINGS).agreement
        for number, sample in enumerate(samples)
    )
    assert first == second
    assert [(column.name, column.kind) for column in first.table.columns] == [("amount", "number"), ("kind", "text")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--secure-aggregation"], "needs each bank's own update, to score its reputation"),
        (["--secure-aggregation", "--method", "dp-fedavg", "--banks", "2"], "needs 3 banks"),
        (["--secure-aggregation", "--model", "trees"], "which trees do not have"),
        (["--method", "fedavg"], "without noise"),
        (["--quorum", "1"], "quorum must be in [2, 3], got 1"),
        (["--quorum", "4"], "quorum must be in [2, 3], got 4"),
        (["--banks", "a,a"], "'a' is repeated"),
        (["--banks", "a,../b"], "banks.1"),
        (["--banks", "0"], "banks"),
        (["--label", "y"], "--sample"),
        (["--host", "a/b"], "host"),
    ],
)
def test_init_rejects_invalid_configuration(tmp_path, options, message):
    result = run_deploy("init", tmp_path / "c", *options)
    assert (result.exit_code, message in result.output, (tmp_path / "c").exists()) == (2, True, False), result.output


def test_bank_rejects_seed_in_consortium_file(tmp_path):
    north = BankDirectory(init(tmp_path / "c", ["north"], with_keys=True, config=SETTINGS).banks["north"])
    fields = json.loads(north.config_file.read_text())
    fields["settings"]["seed"] = 1
    north.config_file.write_text(json.dumps(fields))
    result = run_deploy("bank", north.path, "rows.csv")
    assert result.exit_code == 2 and "seed" in result.output

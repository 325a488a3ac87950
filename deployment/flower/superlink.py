"""The coordinator's SuperLink, which admits only its banks and its operator, and runs on that SuperLink."""

import hmac
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ACCESS_TOKEN_KEY, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, TRANSPORT_TYPE_GRPC_RERE
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.auth.typing import AccountInfo
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin

from dpxfin.deployment.coordinator import RunFailedError
from dpxfin.deployment.flower.runtime import RuntimeEndpoint, RuntimeTask, claim_next_task
from dpxfin.releases.signing import PublicKeys

# Flower needs a bundle for each run. This one holds no code, since neither side opens it.
_EMPTY_APP = {
    "pyproject.toml": b"""
[project]
name = "dpxfin"
version = "1.0.0"
[tool.flwr.app]
publisher = "dpxfin"
[tool.flwr.app.components]
serverapp = "none:none"
clientapp = "none:none"
"""
}


@dataclass(frozen=True)
class _OperatorToken:
    secret: bytes

    @property
    def value(self) -> str:
        return hmac.digest(self.secret, b"control", "sha256").hex()

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers["authorization"] = f"Bearer {self.value}"
        return call_next(context)


class _OperatorAuthnPlugin(NoOpControlAuthnPlugin):
    """Requires the operator's token. By default any client can register a node, submit an app or stop a run."""

    def __init__(self, secret: bytes) -> None:
        self._token = _OperatorToken(secret).value.encode()

    def validate_tokens_in_metadata(
        self, metadata: Sequence[tuple[str, str | bytes]]
    ) -> tuple[bool, AccountInfo | None]:
        if hmac.compare_digest(str(dict(metadata).get(ACCESS_TOKEN_KEY)).encode(), self._token):
            return super().validate_tokens_in_metadata(metadata)
        return False, None


def serialize_node_key(bank: PublicKeys) -> bytes:
    """Return the public node key of `bank` in the PEM form by which a SuperLink identifies nodes."""
    return load_ssh_public_key(bank.node_key.encode()).public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def serve_superlink(
    host: str, port: int, *, certificate: Path, key: Path, secret: bytes, banks: Iterable[PublicKeys]
) -> None:
    """Run a SuperLink until interrupted. Its state is in memory; the journal and the ledgers hold the durable state.

    Args:
        host: The address to bind.
        port: The TCP port to bind.
        certificate: The server's TLS certificate.
        key: The server's TLS private key.
        secret: Authenticates the operator's commands.
        banks: The public keys of the banks to admit.

    Raises:
        ValueError: The address cannot be bound.
    """
    import uvicorn
    from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
    from flwr.superlink.config_loader import SuperLinkLifespanConfig
    from flwr.superlink.main import create_app

    config = SuperLinkLifespanConfig(
        host=host,
        port=port,
        insecure=False,
        enable_supernode_auth=True,
        authn_plugin=_OperatorAuthnPlugin(secret),
        isolation="process",  # no SuperExec is started, so nothing here can run a submitted app
        superexec_auth_secret=secret,
        runtime_dependency_install=False,
        database=FLWR_IN_MEMORY_DB_NAME,
        ssl_certfile=str(certificate),
        ssl_keyfile=str(key),
        ssl_ca_certfile=None,
        certificates=None,
        control_address="",
        health_server_address=None,
        event_log_plugin=None,
        fleet_event_log_plugin=None,
        enable_event_log=False,
        artifact_provider=None,
        fleet_api_type=TRANSPORT_TYPE_GRPC_RERE,
        fleet_api_address=None,
        simulation=False,
    )
    app = create_app(config, SuperLinkLifespan)
    state = app.state.linkstate_factory.state()
    for bank in banks:
        state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, serialize_node_key(bank), 0, name=bank.name)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}. Is a coordinator running?") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server_config = uvicorn.Config(
        app, ssl_certfile=certificate, ssl_keyfile=key, log_level="warning", access_log=False
    )
    uvicorn.Server(server_config).run([listener])


@contextmanager
def start_flower_run(
    endpoint: RuntimeEndpoint, *, timeout: float, app_files: Mapping[str, bytes] = _EMPTY_APP
) -> Iterator[RuntimeTask]:
    """Start a run on the SuperLink, and act as its ServerApp in this process.

    Args:
        endpoint: The SuperLink's Runtime API.
        timeout: The seconds to wait for the SuperLink to accept connections.
        app_files: The files of the run's app bundle.

    Yields:
        The run's ServerApp task, which serves as a `MessageGrid`.

    Raises:
        RunFailedError: The SuperLink is unreachable, or another command claimed the run.
    """
    try:
        run_id = _start_run(endpoint, build_fab_from_files(app_files)[0], time.monotonic() + timeout)
        with endpoint.create_claim_client() as claim_client:
            while True:
                with claim_next_task(endpoint, claim_client, TaskType.SERVER_APP) as task:
                    if task is None:
                        raise RunFailedError("another `deploy train` claimed this run. Run one at a time.")
                    if task.run_id == run_id:  # any other task belongs to a command that crashed
                        yield task
                        return
    except httpx.HTTPError as error:
        cause = f"status {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else repr(error)
        raise RunFailedError(
            f"the coordinator at {endpoint.address} is not running, or belongs to another consortium: {cause}"
        ) from None


def _start_run(endpoint: RuntimeEndpoint, bundle: bytes, deadline: float) -> int:
    token = _OperatorToken(endpoint.secret)
    with ControlHttpClient.from_server_address(endpoint.address, False, endpoint.ca_certificate, [token]) as control:
        while True:
            try:
                return control.StartRun(StartRunRequest(fab=Fab(content=bundle))).run_id
            except httpx.ConnectError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

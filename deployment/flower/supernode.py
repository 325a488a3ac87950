"""A bank's connection: Flower's SuperNode runs as a child process, and this process handles all of its messages."""

import logging
import time
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import NoReturn

import httpx
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError

from dpxfin.deployment.coordinator import RunFailedError
from dpxfin.deployment.flower.client import handle_message
from dpxfin.deployment.flower.runtime import RuntimeEndpoint, claim_next_task
from dpxfin.deployment.processes import LOOPBACK, ChildProcess, find_free_port, spawn_child
from dpxfin.deployment.service import BankService
from dpxfin.spec import implements

logger = logging.getLogger("dpxfin.bank")
_POLL_INTERVAL = 0.1
_IDLE_POLL_INTERVAL = 0.4
_IDLE_TIMEOUT = 10.0
_RESTART_DELAY = 2.0
_MIN_ADMITTED_UPTIME = 30.0


@implements("DEP-2")
def serve_bank(
    service: BankService, *, ca_certificate: Path, node_key: Path, secret: Path, admission_timeout: float
) -> NoReturn:
    """Handle messages until interrupted. The SuperNode exits whenever the coordinator restarts, and is restarted.

    Args:
        service: The bank.
        ca_certificate: The consortium's TLS certificate authority.
        node_key: The bank's private key for node authentication.
        secret: The file with the secret that lets this process claim the SuperNode's tasks.
        admission_timeout: The seconds for which to retry a rejected connection. For up to 60 s after a crash, the
            SuperLink rejects a registered node with the same error as an unknown node.

    Raises:
        RunFailedError: The SuperLink rejected the node for `admission_timeout` seconds.
    """
    rejected_since = None
    while True:
        port, start_time = find_free_port(), time.monotonic()
        options = {
            "--superlink": service.config.address,
            "--root-certificates": ca_certificate,
            "--auth-supernode-private-key": node_key,
            "--isolation": "process",  # no SuperExec is started, so nothing here can run a submitted app
            "--superexec-auth-secret-file": secret,
            "--host": LOOPBACK,
            "--port": port,
        }
        with spawn_child("flwr.supernode.cli:flower_supernode", *chain.from_iterable(options.items())) as node:
            has_served = _serve_node(service, RuntimeEndpoint(f"{LOOPBACK}:{port}", secret.read_bytes()), node)
        now = time.monotonic()
        rejected_since = None if has_served or now > start_time + _MIN_ADMITTED_UPTIME else rejected_since or start_time
        if rejected_since is not None and now > rejected_since + admission_timeout:
            raise RunFailedError(
                f"the coordinator at {service.config.address} does not admit {service.name}. Check that it holds "
                f"this bank's {service.name}.json, and that {ca_certificate.name} is from the same `deploy init`."
            )
        logger.warning("The SuperNode exited, and is being restarted")
        time.sleep(_RESTART_DELAY)


def _serve_node(service: BankService, endpoint: RuntimeEndpoint, node: ChildProcess) -> bool:
    """Handle messages one at a time until `node` exits, and return whether any arrived."""
    has_served, last_message_time = False, time.monotonic()
    with endpoint.create_claim_client() as claim_client:
        while node.poll() is None:
            try:
                with claim_next_task(endpoint, claim_client, TaskType.CLIENT_APP) as task:
                    if task is not None:
                        while not (messages := task.pull_messages([])):  # a task appears just before its message
                            time.sleep(_POLL_INTERVAL)
                        task.push_messages([handle_message(messages[0], lambda: nullcontext(service))])
                        has_served, last_message_time = True, time.monotonic()
            except (httpx.HTTPError, ObjectPushError) as error:  # the node is starting or stopping, or its run ended
                logger.debug("The SuperNode did not respond: %s", error)
            time.sleep(_POLL_INTERVAL if time.monotonic() < last_message_time + _IDLE_TIMEOUT else _IDLE_POLL_INTERVAL)
    return has_served

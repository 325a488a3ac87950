"""Flower's Runtime API, used instead of its SuperExec.

A SuperExec installs and runs whatever bundle a task names. Here a long-lived process claims the task, exchanges its
messages, and never opens the bundle. The same client serves a bank at its SuperNode and a run at the SuperLink.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
from flwr.app import Error, Message
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import SubStatus
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import runtime_pb2 as api
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfers
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.retry import RetryInvoker, constant
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from dpxfin.deployment.protocol import MAX_MESSAGE_BYTES, ErrorCode

_HEARTBEAT_INTERVAL = 15.0  # Flower expires a task after 60 s without a heartbeat
_DOWNLOAD_TIMEOUT = 30.0
_MAX_OBJECT_COUNT = 64


@dataclass(frozen=True)
class RuntimeEndpoint:
    """The address and credentials of a Runtime API.

    Attributes:
        address: Its `host:port`.
        secret: Authenticates the client that claims tasks.
        ca_certificate: The TLS certificate ca_certificate, in PEM. With None, the connection is unencrypted HTTP.
    """

    address: str
    secret: bytes
    ca_certificate: bytes | None = None

    def create_claim_client(self) -> RuntimeHttpClient:
        """Return a client that may claim tasks."""
        methods = frozenset({"/flwr.proto.Runtime/AcquireTask"})
        return self.create_client(SuperExecAuthHttpInterceptor(master_secret=self.secret, protected_methods=methods))

    def create_client(self, interceptor: ProtobufClientInterceptor) -> RuntimeHttpClient:
        """Return a client whose requests `interceptor` authenticates."""
        # The server may close a persistent connection just as it is reused.
        retries = RetryInvoker(lambda: constant(0.1), httpx.TransportError, max_tries=3, max_time=None)
        return RuntimeHttpClient.from_server_address(
            self.address, self.ca_certificate is None, self.ca_certificate, [interceptor], retry_invoker=retries
        )


class RuntimeTask:
    """A claimed task, which implements `MessageGrid` over `client`."""

    def __init__(self, client: RuntimeHttpClient) -> None:
        task_input = client.PullTaskInput(api.PullTaskInputRequest())
        self._client, self._node, self.run_id = client, Node(node_id=task_input.context.node_id), task_input.run.run_id
        # Flower copies these process-wide values into the metadata of every new message.
        TaskIdentity.task_id, TaskIdentity.run_id = task_input.task_id, self.run_id
        TaskIdentity.node_id = self._node.node_id

    def get_node_ids(self) -> list[int]:
        """Return the ids of the nodes that are online."""
        return [node.node_id for node in self._client.GetNodes(api.GetNodesRequest()).nodes]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Upload `messages` and return their ids."""
        request, contents = api.PushAppMessagesRequest(), dict[str, objects.InflatableObject]()
        with objects.no_object_id_recompute():
            for message in messages:
                header = message_to_proto(remove_content_from_message(message))
                header.metadata.message_id = message.object_id
                request.messages_list.append(header)
                request.message_object_trees.append(objects.get_object_tree(message))
                contents |= objects.get_all_nested_objects(message)
            receipt = self._client.PushMessages(request)
            push = calls.make_push_object_fn_protobuf(
                self._client.PushObject, self._node, self.run_id, receipt.session_id
            )
            transfers.push_objects(contents, push, object_ids_to_push=set(receipt.objects_to_push))
        return list(receipt.message_ids)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Download the replies to `message_ids`. An oversized or corrupt one becomes an error, and affects no other."""
        pulled, messages = self._client.PullMessages(api.PullAppMessagesRequest(message_ids=message_ids)), []
        for header, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            try:
                message = self._download_message(tree)
                # The SuperLink validated `header`, but not the metadata inside the downloaded message.
                parts = (message.content, None) if message.has_content() else (None, message.error)
            except httpx.HTTPError:
                raise
            except Exception:
                parts = None, Error(ErrorCode.BAD_UPDATE)
            messages.append(make_message(message_from_proto(header).metadata, *parts))
            self._client.ConfirmMessageReceived(
                ConfirmMessageReceivedRequest(node=self._node, run_id=self.run_id, message_object_id=tree.object_id)
            )
        return messages

    def _download_message(self, tree: ObjectTree) -> Message:
        pull, sizes = calls.make_pull_object_fn_protobuf(self._client.PullObject, self._node, self.run_id), []
        object_ids = [part.object_id for part in objects.iterate_object_tree(tree)]

        def pull_within_limits(object_id: str) -> bytes:
            sizes.append(len(content := pull(object_id)))
            if len(object_ids) > _MAX_OBJECT_COUNT or sum(sizes) > MAX_MESSAGE_BYTES:
                raise ValueError(f"the message exceeds {_MAX_OBJECT_COUNT} objects or {MAX_MESSAGE_BYTES:,} bytes")
            return content

        # A header arrives just before its content, and Flower's default initial backoff is 1 s.
        contents = transfers.pull_objects(
            object_ids, pull_within_limits, max_time=_DOWNLOAD_TIMEOUT, initial_backoff=0.02, backoff_cap=0.5
        )
        message = transfers.inflate_object_from_contents(tree.object_id, contents)
        if not isinstance(message, Message):
            raise ValueError(f"object {tree.object_id} is not a Message")
        return message


@contextmanager
def claim_next_task(
    endpoint: RuntimeEndpoint, claim_client: RuntimeHttpClient, task_type: TaskType
) -> Iterator[RuntimeTask | None]:
    """Claim the oldest pending task, and send heartbeats for it until the block ends.

    Args:
        endpoint: The Runtime API.
        claim_client: The result of `endpoint.create_claim_client`.
        task_type: The type of task to claim.

    Yields:
        The task, or None if none is pending.
    """
    claimed = claim_client.AcquireTask(api.AcquireTaskRequest(supported_task_types=[task_type]))
    if not claimed.token:
        yield None
        return
    with endpoint.create_client(RuntimeTokenHttpInterceptor(claimed.token)) as client:
        finished, status = threading.Event(), SubStatus.FAILED

        def send_heartbeats() -> None:
            while not finished.wait(_HEARTBEAT_INTERVAL):
                with suppress(httpx.HTTPError):
                    client.SendTaskHeartbeat(api.SendTaskHeartbeatRequest())

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield RuntimeTask(client)
            status = SubStatus.COMPLETED
        finally:
            finished.set()
            with suppress(httpx.HTTPError):
                client.PushTaskOutput(api.PushTaskOutputRequest(sub_status=status))

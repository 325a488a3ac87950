"""A request channel over a Flower grid. It authenticates each node as a bank, and sends keepalive messages."""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from flwr.app import ConfigRecord, Message, RecordDict

from dpxfin.deployment.protocol import (
    EncodedResponses,
    Envelope,
    ErrorCode,
    HandshakeRequest,
    ProtocolError,
    decode_response,
    encode_request,
)
from dpxfin.releases.signing import is_signed

ACTION = "dpxfin"
_MESSAGE_TYPE = f"train.{ACTION}"
_POLL_INTERVAL = 0.1
_NODE_REFRESH_INTERVAL = 1.0
_HANDSHAKE_TIMEOUT = 60.0
# A SuperNode takes at least 0.5 s for each message, so a request that follows a response within this delay goes first.
_KEEPALIVE_DELAY = 0.25


class MessageGrid(Protocol):
    """The methods of Flower's `Grid` that a channel uses."""

    def get_node_ids(self) -> Iterable[int]: ...
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]: ...
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]: ...


def wrap_content(content: bytes) -> RecordDict:
    """Return a new Flower record that holds `content`."""
    return RecordDict({ACTION: ConfigRecord({"content": content})})


def unwrap_content(message: Message) -> bytes | ErrorCode:
    """Return the bytes that `message` holds, or its error code. The text of an error is never read."""
    if message.has_error():
        return ErrorCode(message.error.code) if message.error.code in ErrorCode else ErrorCode.ABSENT
    content = message.content.config_records.get(ACTION, ConfigRecord()).get("content")
    return content if isinstance(content, bytes) else ErrorCode.BAD_UPDATE


@dataclass(frozen=True)
class _PendingMessage:
    node_id: int
    expiry_time: float
    handshake_nonce: str | None = None


class GridChannel:
    """A `RequestChannel` over a Flower grid.

    Args:
        grid: Carries the messages.
        signing_keys: Each bank's public signing key, by bank name.
        keepalive: Keep an empty message queued for each node, because a SuperNode that finds no message sleeps for
            3 s. Leave it off for nodes that start a process for each message.
    """

    def __init__(self, grid: MessageGrid, signing_keys: Mapping[str, str], *, keepalive: bool = False) -> None:
        self._grid, self._signing_keys, self._keepalive = grid, signing_keys, keepalive
        self._bank_names: dict[int, str | None] = {}  # by node id; None after a failed handshake
        self._pending: dict[str, _PendingMessage] = {}
        self._last_response_times: dict[int, float] = {}
        self._online_node_ids: list[int] = []
        self._last_refresh_time = -_NODE_REFRESH_INTERVAL

    def find_bank_nodes(self) -> dict[str, int]:
        """Return the node id of each bank that is online and has completed its handshake."""
        self._pull_responses()
        self._refresh_nodes()
        self._send_control_messages(keepalive=False)
        return {name: node_id for node_id in self._online_node_ids if (name := self._bank_names.get(node_id))}

    def send_requests(self, requests: Mapping[str, bytes], timeout: float) -> EncodedResponses:
        """Return a response for each bank in `requests`: `ABSENT` if none arrives within `timeout` seconds."""
        responses = self.unwrap_responses(self.send_and_receive(self.build_messages(requests), timeout=timeout))
        return {name: responses.get(name, ErrorCode.ABSENT) for name in requests}

    def build_messages(self, requests: Mapping[str, bytes]) -> list[Message]:
        """Return a Flower message for each bank in `requests` that is online."""
        node_ids = self.find_bank_nodes()
        return [
            Message(wrap_content(request), node_ids[name], _MESSAGE_TYPE)
            for name, request in requests.items()
            if name in node_ids
        ]

    def unwrap_responses(self, messages: Iterable[Message]) -> EncodedResponses:
        """Return the content of each message that comes from an authenticated node, by bank name."""
        return {
            name: unwrap_content(message)
            for message in messages
            if (name := self._bank_names.get(message.metadata.src_node_id))
        }

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        """Implement `Grid.send_and_receive` without its 3 s sleeps. A message expires after `timeout` seconds."""
        message_ids, responses = self._push_messages([(message, None) for message in messages], timeout), []
        self._send_control_messages(keepalive=self._keepalive)
        while message_ids & self._pending.keys():
            time.sleep(_POLL_INTERVAL)
            responses += [item for item in self._pull_responses() if item.metadata.reply_to_message_id in message_ids]
            if message_ids & self._pending.keys():
                self._send_control_messages(keepalive=self._keepalive)
        return responses

    def _refresh_nodes(self) -> None:
        self._online_node_ids, self._last_refresh_time = list(self._grid.get_node_ids()), time.monotonic()

    def _push_messages(self, messages_with_nonces: list[tuple[Message, str | None]], timeout: float) -> set[str]:
        if not messages_with_nonces:
            return set()
        for message, _ in messages_with_nonces:
            message.metadata.ttl = timeout + 1
        message_ids = self._grid.push_messages([message for message, _ in messages_with_nonces])
        pushed = {
            message_id: _PendingMessage(message.metadata.dst_node_id, time.monotonic() + timeout, nonce)
            for message_id, (message, nonce) in zip(message_ids, messages_with_nonces, strict=False)
            if message_id
        }
        self._pending |= pushed
        return set(pushed)

    def _pull_responses(self) -> list[Message]:
        responses = list(self._grid.pull_messages(list(self._pending))) if self._pending else []
        now = time.monotonic()
        for response in responses:
            if (request := self._pending.pop(response.metadata.reply_to_message_id, None)) is None:
                continue
            self._last_response_times[request.node_id] = now
            nonce, content = request.handshake_nonce, unwrap_content(response)
            if nonce and request.node_id not in self._bank_names and content is not ErrorCode.ABSENT:
                self._bank_names[request.node_id] = self._authenticate_bank(content, nonce)
        self._pending = {key: request for key, request in self._pending.items() if request.expiry_time > now}
        return responses

    def _authenticate_bank(self, content: bytes | ErrorCode, nonce: str) -> str | None:
        if isinstance(content, bytes):
            with suppress(ProtocolError):
                receipt = decode_response(content).receipt
                if is_signed(self._signing_keys.get(receipt.bank, ""), receipt.signature, "node", receipt.bank, nonce):
                    return receipt.bank
        return None

    def _send_control_messages(self, *, keepalive: bool) -> None:
        """Send a handshake to each new node and, with `keepalive`, an empty message to each nearly empty queue."""
        now, messages = time.monotonic(), list[tuple[Message, str | None]]()
        if now > self._last_refresh_time + _NODE_REFRESH_INTERVAL:
            self._refresh_nodes()
        queue_lengths = Counter(request.node_id for request in self._pending.values())
        for node_id in self._online_node_ids:
            if node_id not in self._bank_names and not queue_lengths[node_id]:
                nonce = secrets.token_hex(8)
                handshake = wrap_content(encode_request(Envelope(run=nonce), HandshakeRequest()))
                messages.append((Message(handshake, node_id, _MESSAGE_TYPE), nonce))
                needs_keepalive = self._keepalive
            else:
                is_due = keepalive and now > self._last_response_times.get(node_id, now) + _KEEPALIVE_DELAY
                needs_keepalive = is_due and queue_lengths[node_id] < 2 and self._bank_names.get(node_id) is not None
            if needs_keepalive:
                messages.append((Message(RecordDict(), node_id, _MESSAGE_TYPE), None))
        self._push_messages(messages, _HANDSHAKE_TIMEOUT)

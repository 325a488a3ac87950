"""The wire format: a request or response is one safetensors document with a JSON header, and an error is a number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Any, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, Field, JsonValue

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.federation.messages import CalibrationRequest, CountRequest, HistogramRequest, TrainRequest
from dpxfin.releases.signing import StrictModel
from dpxfin.spec.arrays import Vector

MAX_MESSAGE_BYTES = 64 * 2**20
RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]  # the coordinator chooses it, and it names a bank's directory
OptionalDigest = Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")]


class ErrorCode(IntEnum):
    """Why there is no usable response. Banks send the codes below 200, and the coordinator assigns the others.

    Attributes:
        description: A predicate that completes the sentence "The bank ...".
    """

    description: str

    def __new__(cls, value: int, description: str = "") -> Self:
        member = int.__new__(cls, value)
        member._value_, member.description = value, description
        return member

    MALFORMED = 101, "could not parse the request"
    SEED = 102, "rejects a seed from the coordinator"
    NO_NOISE = 103, "rejects training without noise"
    CONFIG_MISMATCH = 104, "has a different consortium.json"
    LIFETIME_BUDGET = 105, "would exceed the lifetime budget in its policy.toml"
    OUTSIDE_PLAN = 106, "rejects a request outside its plan"
    RESPONSE_LOST = 107, "has charged a step whose stored response is lost"
    STORAGE = 108, "cannot write its ledger"
    FAILED = 109, "failed, and has the cause in its own log"
    BAD_SUM = 110, "rejects a message of the secure sum, or restarted during it"
    ABSENT = 201, "timed out or is offline"
    BAD_UPDATE = 202, "sent a response with a wrong shape, a wrong size or non-finite values"
    BAD_SIGNATURE = 203, "sent a signature that does not match its key"
    BAD_LEDGER = 204, "sent a ledger that does not record this response"


class ProtocolError(Exception):
    """A rejected request or response. Only `code` is ever sent."""

    def __init__(self, code: ErrorCode) -> None:
        super().__init__(code.description)
        self.code = code


@dataclass(frozen=True)
class HandshakeRequest:
    """Requests proof of a node's identity: the bank's signature on the envelope's `run`, which serves as a nonce."""

    step = "hello"


@dataclass(frozen=True)
class OfferRequest:
    """Requests a dry run of the reservation, so that a run that cannot start consumes no budget."""

    step = "offer"


@dataclass(frozen=True)
class CloseRequest:
    """Requests an endorsement of the release with the hash `digest` or, if that is empty, the remaining ledger."""

    digest: str
    step = "close"


ChargedRequest = CountRequest | HistogramRequest | TrainRequest | CalibrationRequest  # the requests that read rows


class SumStage(IntEnum):
    """The stages of a secure sum, in order."""

    ADVERTISE = 0
    SHARE = 1
    MASK = 2
    CONFIRM = 3
    REVEAL = 4


@dataclass(frozen=True)
class SumRequest:
    """Requests one stage of a secure sum.

    Attributes:
        step: The step id of the request whose responses are summed.
        stage: The stage.
        messages: What the other banks sent in the previous stage or, in the first, their public signing keys.
        request: The request whose responses are summed. Only the first stage carries it.
        weight: Multiplies a round's update before it is masked, unless the noise is shared.
    """

    step: str
    stage: SumStage
    messages: Mapping[str, bytes]
    request: ChargedRequest | None = None
    weight: float = 1.0


type ProtocolRequest = HandshakeRequest | OfferRequest | ChargedRequest | SumRequest | CloseRequest
type EncodedResponses = Mapping[str, bytes | ErrorCode]  # by bank name

_REQUEST_KINDS: dict[type, str] = {
    HandshakeRequest: "Hello",
    OfferRequest: "Offer",
    CountRequest: "CountRequest",
    HistogramRequest: "SurveyRequest",
    TrainRequest: "TrainRequest",
    CalibrationRequest: "CalibrationRequest",
    CloseRequest: "Close",
    SumRequest: "Sum",
}
_MESSAGE_PREFIX = "message-"  # of the arrays that hold the messages of a secure sum


class Envelope(StrictModel):
    """The context that accompanies every request.

    Attributes:
        run: The run id.
        agreement: The digest of the coordinator's `ConsortiumConfig`.
        settings: The coordinator's training settings, which the bank only compares with its own.
        known: The number of bytes of the bank's ledger that the coordinator already has.
        warm_start: Whether the run omits the histogram queries. It lowers the ε that the bank reserves, not its noise.
    """

    run: RunId
    agreement: OptionalDigest = ""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    known: int = Field(0, ge=0)
    warm_start: bool = Field(False, exclude_if=lambda is_set: not is_set)


class _RequestHeader(StrictModel):
    format: Literal[1] = 1
    envelope: Envelope
    kind: str
    index: int = Field(0, ge=-(2**31), le=2**31)
    digest: OptionalDigest = ""
    step: str = Field("", max_length=100, exclude_if=lambda step: not step)
    local_step: int = Field(0, ge=0, le=2**31, exclude_if=lambda index: not index)


class Receipt(StrictModel):
    """The header of a response.

    Attributes:
        bank: The bank's name.
        signature: The bank's signature on the subject of the request.
        ledger: The ledger lines that the coordinator lacks.
        head_signature: The bank's signature on the hash of its ledger's last line.
    """

    bank: str
    signature: str
    ledger: str = ""
    head_signature: str = ""


@dataclass(frozen=True)
class SignedResponse:
    """A bank's response.

    Attributes:
        receipt: Signatures and ledger lines.
        payload: The noised values, if the request was charged and the response is not masked.
        messages: The bank's messages in a stage of a secure sum.
    """

    receipt: Receipt
    payload: Vector | None = None
    messages: Mapping[str, bytes] = field(default_factory=dict)


def encode_request(envelope: Envelope, request: ProtocolRequest) -> bytes:
    """Serialize `request` with its `envelope`."""
    fields: dict[str, Any] = {"envelope": envelope, "kind": _REQUEST_KINDS[type(request)]}
    arrays: dict[str, NDArray[Any]] = {}
    match request:
        case CloseRequest():
            fields["digest"] = request.digest
        case SumRequest():
            fields |= {"index": int(request.stage), "step": request.step}
            arrays = _pack_sum_messages(request.messages) | {"weight": np.array([request.weight], np.float64)}
            if request.request is not None:
                arrays["request"] = np.frombuffer(encode_request(envelope, request.request), np.uint8)
        case HistogramRequest():
            fields["index"] = request.stage
            arrays = {"inputs": np.array(list(request.edges), dtype=np.int64)}
            arrays |= {f"edges-{index}": edges for index, edges in request.edges.items()}
        case TrainRequest():
            fields |= {"index": request.round, "local_step": request.local_step}
            scales = [request.noise_factor, *request.sample_rates, request.expected_batch_size, request.learning_rate]
            arrays = {"scales": np.array(scales, np.float64)}
    if isinstance(request, TrainRequest | CalibrationRequest):
        encoding = request.encoding
        arrays |= {"parameters": request.parameters, "sources": encoding.sources, "shapes": encoding.shapes}
    return _pack_message(_RequestHeader(**fields), arrays)


def decode_request(content: bytes) -> tuple[Envelope, ProtocolRequest]:
    """Parse untrusted bytes into an envelope and a request.

    Raises:
        ProtocolError: With the code `MALFORMED`.

    >>> decode_request(encode_request(Envelope(run="0" * 16), OfferRequest()))[1]
    OfferRequest()
    """
    try:
        header, arrays = _unpack_message(_RequestHeader, content)
        return header.envelope, _build_request(header, arrays)
    except (ValueError, LookupError, TypeError):
        raise ProtocolError(ErrorCode.MALFORMED) from None


def encode_response(response: SignedResponse) -> bytes:
    """Serialize `response`."""
    arrays = {} if response.payload is None else {"answer": response.payload}
    return _pack_message(response.receipt, arrays | _pack_sum_messages(response.messages))


def decode_response(content: bytes) -> SignedResponse:
    """Parse untrusted bytes into a response, without verifying its signatures.

    Raises:
        ProtocolError: With the code `BAD_UPDATE`.
    """
    try:
        receipt, arrays = _unpack_message(Receipt, content)
    except (ValueError, LookupError, TypeError):
        raise ProtocolError(ErrorCode.BAD_UPDATE) from None
    messages = _unpack_sum_messages(arrays)
    if len(arrays) != len(messages) + ("answer" in arrays):
        raise ProtocolError(ErrorCode.BAD_UPDATE)
    return SignedResponse(receipt, arrays.get("answer"), messages)


def _build_request(header: _RequestHeader, arrays: Mapping[str, NDArray[Any]]) -> ProtocolRequest:
    def get_array(name: str, dtype: type[np.generic], ndim: int = 1) -> NDArray[Any]:
        if arrays[name].dtype != dtype or arrays[name].ndim != ndim:
            raise ValueError(f"array {name!r} must have dtype {dtype.__name__} and {ndim} dimensions")
        return arrays[name]

    if header.kind == "Sum":
        request = _unpack_charged_request(get_array("request", np.uint8).tobytes()) if "request" in arrays else None
        (weight,) = get_array("weight", np.float64).tolist()
        return SumRequest(header.step, SumStage(header.index), _unpack_sum_messages(arrays), request, weight)
    if header.kind == "SurveyRequest":
        input_indices = get_array("inputs", np.int64).tolist()
        return HistogramRequest(
            header.index, {index: get_array(f"edges-{index}", np.float64) for index in input_indices}
        )
    if header.kind in ("TrainRequest", "CalibrationRequest"):
        encoding = Encoding(get_array("sources", np.int64), get_array("shapes", np.float32, 2))
        parameters = get_array("parameters", np.float64)
        if header.kind == "CalibrationRequest":
            return CalibrationRequest(parameters, encoding)
        factor, negative_rate, positive_rate, batch_size, learning_rate = get_array("scales", np.float64).tolist()
        sample_rates = negative_rate, positive_rate
        return TrainRequest(
            header.index, parameters, encoding, factor, sample_rates, batch_size, learning_rate, header.local_step
        )
    requests: list[ProtocolRequest] = [HandshakeRequest(), OfferRequest(), CountRequest(), CloseRequest(header.digest)]
    return {_REQUEST_KINDS[type(request)]: request for request in requests}[header.kind]


def _unpack_charged_request(content: bytes) -> ChargedRequest:
    header, arrays = _unpack_message(_RequestHeader, content)
    if header.kind == "Sum" or not isinstance(request := _build_request(header, arrays), ChargedRequest):
        raise ValueError(f"a secure sum cannot hold a request of kind {header.kind!a}")
    return request


def _pack_sum_messages(messages: Mapping[str, bytes]) -> dict[str, NDArray[Any]]:
    return {_MESSAGE_PREFIX + name: np.frombuffer(message, np.uint8) for name, message in messages.items()}


def _unpack_sum_messages(arrays: Mapping[str, NDArray[Any]]) -> dict[str, bytes]:
    prefixed = (name for name in arrays if name.startswith(_MESSAGE_PREFIX))
    return {name.removeprefix(_MESSAGE_PREFIX): arrays[name].tobytes() for name in prefixed}


def _pack_message(header: BaseModel, arrays: Mapping[str, NDArray[Any]]) -> bytes:
    header_bytes = np.frombuffer(header.model_dump_json().encode(), dtype=np.uint8)
    contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save({"header": header_bytes} | contiguous_arrays)


def _unpack_message[H: BaseModel](header_type: type[H], content: bytes) -> tuple[H, dict[str, NDArray[Any]]]:
    if len(content) > MAX_MESSAGE_BYTES:
        raise ValueError(f"the message has {len(content):,} bytes, above the limit of {MAX_MESSAGE_BYTES:,}")
    try:
        arrays = safetensors.numpy.load(content)
    except safetensors.SafetensorError as error:
        raise ValueError("the message is not a safetensors document") from error
    return header_type.model_validate_json(arrays.pop("header").tobytes()), arrays

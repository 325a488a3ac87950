"""A bank's handler for Flower messages: it returns a signed response, or an error with a code and no text."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Error, Message

from dpxfin.deployment.flower.channel import unwrap_content, wrap_content
from dpxfin.deployment.protocol import ErrorCode, ProtocolError, decode_request, encode_response
from dpxfin.deployment.service import BankService, convert_errors_to_codes
from dpxfin.spec import implements


@implements("DEP-2")
def handle_message(message: Message, open_service: Callable[[], AbstractContextManager[BankService]]) -> Message:
    """Respond to any Flower message.

    Args:
        message: The coordinator's message.
        open_service: Opens the bank. Its exceptions are converted to codes too.

    Returns:
        The reply. Flower timestamps it on construction, which is after the service's deadline.
    """
    if message.has_content() and not message.content:  # a keepalive, for which an error is the cheapest reply
        return Message(Error(int(ErrorCode.MALFORMED), ""), reply_to=message)
    try:
        with convert_errors_to_codes(), open_service() as service:
            if not isinstance(content := unwrap_content(message), bytes):
                raise ProtocolError(ErrorCode.MALFORMED)
            response = service.handle_request(*decode_request(content))
            return Message(wrap_content(encode_response(response)), reply_to=message)
    except ProtocolError as error:
        return Message(Error(int(error.code), ""), reply_to=message)

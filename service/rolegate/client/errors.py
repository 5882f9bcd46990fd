"""The errors that a client raises when it gets no answer. A refused check is an answer."""

from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc.error_details_pb2 import ErrorInfo, LocalizedMessage
from grpc_status import rpc_status

from rolegate.common.api_version import API_VERSION
from rolegate.v1.policy_pb2 import Refusal


class RolegateError(Exception):
    """The service gave no answer, so nothing may run. `code` is the gRPC status.

    `reason` tells apart some errors that share a status, such as "TOO_MANY_APPS". It may be empty.
    `plain_message` is the message for a workspace's admins, without flags, fields or file syntax.
    """

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code
        self.reason = ""
        self.plain_message = message


class Unavailable(RolegateError):
    """The service is unreachable, overloaded or too slow, or cannot read its policy. Try again.

    If `reason` is "SERVICE_TOO_OLD", the service is older than this client, and must be upgraded.
    """

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(message, code)


class InvalidRequest(RolegateError):
    """The request is malformed or past a limit. Trying again will not help."""

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    ) -> None:
        super().__init__(message, code)


class AdminRefused(RolegateError):
    """The caller of `on_behalf_of` may not do what was asked, and nothing was changed.

    The message is a sentence to show them, and `refusal` has its code and its parts.
    """

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message, grpc.StatusCode.PERMISSION_DENIED)
        self.refusal = refusal
        self.plain_message = refusal.message.removeprefix(f"Refused ({refusal.code}): ")

    def __reduce__(self) -> tuple[type, tuple[Refusal]]:
        return type(self), (self.refusal,)


_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
}
_TOO_OLD = (
    f"the service is older than this front end, which needs API version {API_VERSION}: "
    "upgrade every replica of the service first, or check that the address is rolegate's"
)


def translate(error: grpc.RpcError) -> RolegateError:
    """Returns the error to raise for a failed RPC."""
    code, message = error.code(), error.details() or error.code().name
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        return InvalidRequest(message, code)  # gRPC uses the same status for size and for overload
    if code is grpc.StatusCode.PERMISSION_DENIED and _unpack(error, refusal := Refusal()):
        return AdminRefused(refusal)
    if code is grpc.StatusCode.UNIMPLEMENTED:
        # It counts as an outage, since the same call works once the service has been upgraded.
        return error_of(grpc.StatusCode.UNAVAILABLE, _TOO_OLD, "SERVICE_TOO_OLD")
    _unpack(error, info := ErrorInfo())
    _unpack(error, plain := LocalizedMessage())
    return error_of(code, message, info.reason, plain.message)


def error_of(code: grpc.StatusCode, message: str, reason: str, plain: str = "") -> RolegateError:
    """Returns an error of the class that goes with this status."""
    kind = Unavailable if code in _TRANSIENT else RolegateError
    error = (InvalidRequest if code is grpc.StatusCode.INVALID_ARGUMENT else kind)(message, code)
    error.reason, error.plain_message = reason, plain or message
    return error


def _unpack(error: grpc.RpcError, into: Message) -> bool:
    """Fills `into` from the status's details. Returns False if they hold no such message."""
    with suppress(ValueError, DecodeError):  # a proxy may have changed the status
        details = getattr(rpc_status.from_call(error), "details", ())
        return any(detail.Unpack(into) for detail in details)
    return False

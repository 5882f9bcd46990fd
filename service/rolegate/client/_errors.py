"""Failures to get an answer. The refusal of a check is an answer, and is never raised."""

from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

from rolegate.v1.policy_pb2 import Refusal


class RolegateError(Exception):
    """The service gave no answer, so nothing may run. `code` is the gRPC status.

    `reason` tells apart some errors that share a status, such as "TOO_MANY_APPS". It may be empty.
    """

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code
        self.reason = ""


class Unavailable(RolegateError):
    """The service is unreachable, overloaded, too slow, or cannot read its policy. Try again."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(message, code)


class InvalidRequest(RolegateError):
    """The request is malformed or past a limit. Trying again will not help."""

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    ) -> None:
        super().__init__(message, code)


class AdminRefused(RolegateError):
    """What was asked on someone's behalf is not theirs to do, and nothing was changed.

    The message is a sentence to show them, and `refusal` has its code and its parts.
    """

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message, grpc.StatusCode.PERMISSION_DENIED)
        self.refusal = refusal

    def __reduce__(self) -> tuple[type, tuple[Refusal]]:
        return type(self), (self.refusal,)


_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
}


def translate(error: grpc.RpcError, delegated: bool = False) -> RolegateError:
    code, message = error.code(), error.details() or error.code().name
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        return InvalidRequest(message, code)  # gRPC's limit on size shares its status with overload
    if code is grpc.StatusCode.PERMISSION_DENIED and _unpack(error, refusal := Refusal()):
        return AdminRefused(refusal)
    if code is grpc.StatusCode.UNAUTHENTICATED and delegated:
        message = (
            "acting on someone's behalf needs ROLEGATE_ACCOUNT_TOKEN, and a service that is new "
            "enough; upgrade every replica first"
        )
    _unpack(error, info := ErrorInfo())
    return error_of(code, message, info.reason)


def error_of(code: grpc.StatusCode, message: str, reason: str) -> RolegateError:
    kind = Unavailable if code in _TRANSIENT else RolegateError
    error = (InvalidRequest if code is grpc.StatusCode.INVALID_ARGUMENT else kind)(message, code)
    error.reason = reason
    return error


def _unpack(error: grpc.RpcError, into: Message) -> bool:
    """Whether the status has a detail of that type."""
    with suppress(ValueError, DecodeError):  # a proxy may have changed the status
        details = getattr(rpc_status.from_call(error), "details", ())
        return any(detail.Unpack(into) for detail in details)
    return False

"""Failures to get an answer. A refusal is an answer, and is never raised."""

from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status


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


_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
}


def translate(error: grpc.RpcError) -> RolegateError:
    code, message = error.code(), error.details() or error.code().name
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        return InvalidRequest(message, code)  # gRPC's limit on size shares its status with overload
    return error_of(code, message, _reason(error))


def error_of(code: grpc.StatusCode, message: str, reason: str) -> RolegateError:
    kind = Unavailable if code in _TRANSIENT else RolegateError
    error = (InvalidRequest if code is grpc.StatusCode.INVALID_ARGUMENT else kind)(message, code)
    error.reason = reason
    return error


def _reason(error: grpc.RpcError) -> str:
    info = ErrorInfo()
    with suppress(ValueError, DecodeError):  # a proxy may have changed the status
        for detail in getattr(rpc_status.from_call(error), "details", ()):
            if detail.Unpack(info):
                break
    return str(info.reason)

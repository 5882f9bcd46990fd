"""Failures to get an answer. A refusal is an answer, and is never raised."""

import grpc


class RolegateError(Exception):
    """The service gave no answer, so nothing may run. `code` is the gRPC status."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code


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
    if code is grpc.StatusCode.INVALID_ARGUMENT:
        return InvalidRequest(message)
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        return InvalidRequest(message, code)  # gRPC's limit on size shares its status with overload
    if code in _TRANSIENT:
        return Unavailable(message, code)
    return RolegateError(message, code)

"""Turns an error into a gRPC status that is small enough for every client to accept."""

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from rolegate.app.messages import write_refusal
from rolegate.model.decision import Refused
from rolegate.model.errors import Error
from rolegate.v1.policy_pb2 import Refusal

# Past 8 KiB of trailers, a client may report RESOURCE_EXHAUSTED in place of the error.
_MOST_BYTES = 7500  # which leaves room for the trailers' names, and for gRPC's own
_KEPT_BYTES = 450  # at each end of a text that is cut

Trailers = tuple[tuple[str, bytes], ...]


def status_of(error: Error) -> tuple[grpc.StatusCode, str, Trailers]:
    """Returns the code, the message, and the refusal, reason and plain words as its details."""
    code, message, plain = grpc.StatusCode[error.code], str(error), error.plain
    refusal = None
    if isinstance(error, Refused):
        write_refusal(refusal := Refusal(), error.refusal)
    trailers = _trailers(code, message, refusal, error.reason, plain)
    if _size(message, trailers) > _MOST_BYTES:
        message, plain = _cut(message), _cut(plain)
        # Its other fields go, since part of a name or of a list would pass for the whole.
        refusal = refusal and Refusal(message=message, reason=refusal.reason, code=refusal.code)
        trailers = _trailers(code, message, refusal, error.reason, plain)
    return code, message, trailers


def _trailers(
    code: grpc.StatusCode, message: str, refusal: Refusal | None, reason: str, plain: str
) -> Trailers:
    details: list[Message] = [refusal] if refusal else []
    if reason:
        details.append(error_details_pb2.ErrorInfo(reason=reason, domain="rolegate"))
    if plain:
        details.append(error_details_pb2.LocalizedMessage(locale="en", message=plain))
    if not details:
        return ()
    status = status_pb2.Status(code=code.value[0], message=message)
    for detail in details:
        status.details.add().Pack(detail)
    return tuple(rpc_status.to_status(status).trailing_metadata)


def _size(message: str, trailers: Trailers) -> int:
    """The message travels percent-encoded, and the details in base 64."""
    sizes = (1 if " " <= chr(byte) <= "~" and chr(byte) != "%" else 3 for byte in message.encode())
    return sum(sizes) + sum(len(value) * 4 // 3 for _, value in trailers)


def _cut(text: str) -> str:
    """Leaves out the middle, since the end of a message often says what to do."""
    if len(whole := text.encode()) <= 2 * _KEPT_BYTES:
        return text
    ends = whole[:_KEPT_BYTES], whole[-_KEPT_BYTES:]
    return "…".join(end.decode(errors="ignore") for end in ends)

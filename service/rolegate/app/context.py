"""What a transport knows about a call, besides its request."""

from dataclasses import dataclass


@dataclass(slots=True)
class CallContext:
    deadline: float | None  # on the clock of time.monotonic()
    sender: str = ""  # for the history: the "account" or "admin" token, or "embedded"
    traceparent: str = ""

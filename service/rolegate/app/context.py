"""What a transport knows about a call, beside its request."""

from dataclasses import dataclass


@dataclass(slots=True)
class CallContext:
    deadline: float | None  # by time.monotonic()
    sender: str = ""  # what presented the call, for the history: "account", "admin" or "embedded"
    traceparent: str = ""

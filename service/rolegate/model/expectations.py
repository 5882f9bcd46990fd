"""What an admin expects of a policy, as expectations.toml states it."""

from dataclasses import dataclass
from datetime import datetime

from rolegate.model.callers import Caller
from rolegate.model.catalog import EntryName
from rolegate.model.request import Request

ALLOWED = "allowed"


@dataclass(frozen=True, slots=True)
class ExpectedCall:
    request: Request
    result: str  # ALLOWED or a refusal's code
    line: int


@dataclass(frozen=True, slots=True)
class Expectation:
    """What one user may do in one workspace. Every entry not in `listed` must be refused."""

    name: str
    line: int
    caller: Caller
    workspace: str
    member: bool
    listed: tuple[EntryName, ...]
    calls: tuple[ExpectedCall, ...]
    at: datetime | None  # the instant by which `g2` lines are judged, if not the present

"""What an admin expects of a policy, as expectations.toml states it."""

from dataclasses import dataclass

from rolegate.analysis.explain import Call
from rolegate.model.callers import Caller
from rolegate.model.catalog import EntryName

ALLOWED = "allowed"


@dataclass(frozen=True, slots=True)
class ExpectedCall:
    call: Call
    result: str  # ALLOWED or a refusal's code
    line: int


@dataclass(frozen=True, slots=True)
class Expectation:
    """One user in one workspace. Whatever is not in `listed` must be refused."""

    name: str
    line: int
    caller: Caller
    workspace: str
    member: bool
    listed: tuple[EntryName, ...]
    calls: tuple[ExpectedCall, ...]

"""The answer to a request, and the trace of how it was reached."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rolegate.model.addresses import Access
from rolegate.model.catalog import Entry
from rolegate.model.errors import Forbidden
from rolegate.model.request import Flaw, ObjectAccess, Request, Use
from rolegate.model.rules import Rule

RefusalCode = Literal[
    "invalid_token",
    "app_not_approved",
    "workspace_not_allowed",
    "suspended",
    "unknown_tool",
    "tool_disabled",
    "not_a_member",
    "missing_permission",
    "missing_scope",
    "address_required",
    "invalid_address",
    "address_not_granted",
    "object_required",
    "invalid_object",
    "object_not_granted",
    "confirmation_required",
    "approval_required",
    # These two depend on earlier calls, so `decide` never gives them.
    "approval_denied",
    "rate_limited",
    # Only admin requests with `on_behalf_of` get these three.
    "task_closed",
    "beyond_own_access",
    "last_owner",
]
# These refuse the key or app itself, whatever the policy says.
CREDENTIAL_CODES = ("invalid_token", "app_not_approved", "workspace_not_allowed")
# No rule causes these, and none can lift them. A dry run enforces them too.
CALLER_CODES = (*CREDENTIAL_CODES, "suspended")

# Why a call cannot use an address or an object.
Obstacle = (
    Flaw
    | Literal["not on the allowlist", "read only", "not granted", "not granted below"]
    | Literal["protected", "own files"]
)


class Refusal(NamedTuple):
    code: RefusalCode
    sentence: str
    roles: tuple[str, ...] = ()
    permission: str = ""
    missing: tuple[str, ...] = ()
    address: str = ""
    access: Access | None = None
    arguments: tuple[str, ...] = ()
    selectors: tuple[str, ...] = ()
    kind: str = ""
    object: str = ""
    objects: tuple[ObjectAccess, ...] = ()
    all_arguments: bool = False  # the check needs every argument, and not only the bound ones
    retry_after: float = 0  # seconds, for rate_limited
    approval_id: str = ""

    @property
    def message(self) -> str:
        return f"Refused ({self.code}): {self.sentence}"


class Refused(Forbidden):
    """Raised for an admin request that is refused, since its response has no field for that."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


About = Literal[
    "credential",
    "suspension",
    "catalog",
    "membership",
    "permission",
    "scope",
    "address",
    "object",
    "confirmation",
    "approval",
]


@dataclass(frozen=True, slots=True)
class Step:
    """One test that a decision made, and the rules behind its result."""

    about: About
    passed: bool
    rules: tuple[Rule, ...] = ()
    permission: str = ""  # for a permission or a scope
    # For a membership, the caller's. For a permission, the one that has it, or all that lack it.
    roles: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    expired: tuple[Rule, ...] = ()  # lines that would give a membership, had they not ended


@dataclass(frozen=True, slots=True, kw_only=True)
class UseStep(Step):
    use: Use
    obstacle: Obstacle | None


@dataclass(slots=True)  # one is made for each check, and a frozen one is slow to make
class Decision:
    """The answer to a request. It is truthy only if the request is allowed."""

    allowed: bool
    refusal: Refusal | None
    request: Request
    entry: Entry | None  # the catalog's, if it has one for the request
    revision: str
    trace: Sequence[Step]  # empty unless it was asked for

    def __bool__(self) -> bool:
        return self.allowed

    @property
    def provisional(self) -> bool:
        """True if the refusal only asks for pruned arguments, so the front end will ask again."""
        refusal, entry = self.refusal, self.entry
        asks = refusal is not None and refusal.code in ("address_required", "object_required")
        return asks and entry is not None and self.request.holds_back(entry)

"""A call that waits for a second person: what makes two calls the same, and its history events."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Literal, NamedTuple

from rolegate.common.arguments import visible
from rolegate.common.exact_json import exact_json
from rolegate.common.selectors import EXACT_IN_JSON
from rolegate.model.events import BaseEvent
from rolegate.model.request import ObjectAccess, Request

LIFE = timedelta(hours=1)
# Nobody can look up whether an approver is still in the groups that their front end asserted.
LIFE_WITH_ASSERTED_GROUPS = timedelta(minutes=15)
MOST_WAITING = 20  # of one person, in one workspace
MOST_BYTES = 64 * 1024  # of one call's arguments and objects, as JSON
_TOO_LARGE = f"its arguments are over the limit of {MOST_BYTES // 1024} KiB"

State = Literal["waiting", "approved", "denied", "used"]


class CannotWait(Exception):
    """An approver could not be shown the call exactly. The message says why."""


class Contents(NamedTuple):
    """What an approver sees of a request."""

    arguments: str  # JSON
    objects: tuple[ObjectAccess, ...]  # those that the front end resolved
    digest: str  # equal for two requests of one person and workspace, if they are the same call

    @classmethod
    def of(cls, request: Request) -> "Contents":
        """Raises CannotWait."""
        arguments, objects = _canonical(request.arguments), tuple(sorted({*request.resolved}))
        text = shown(arguments)
        if len(text.encode()) + sum(len(shown(one).encode()) for one in objects) > MOST_BYTES:
            raise CannotWait(_TOO_LARGE)
        credential = request.caller.credential
        call = credential and (credential.kind, credential.id), request.name, arguments, objects
        return cls(text, objects, sha256(json.dumps(call, sort_keys=True).encode()).hexdigest())


@dataclass(frozen=True, slots=True)
class WaitingCall:
    """A call that needs approval. It is kept until `expire_time`, even once decided or used."""

    id: str
    workspace: str
    user: str
    key_id: str
    app: str
    credential_name: str
    tool: str
    contents: Contents
    create_time: datetime
    expire_time: datetime
    state: State = "waiting"
    decider: str = ""
    decider_groups: Collection[str] = ()  # the asserted ones, if their permissions depend on those
    reason: str = ""  # of a denial


def shown(value: object) -> str:
    """Returns JSON in which every character that could hide or reorder text is escaped."""
    return visible(json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":")))


def _canonical(arguments: Mapping[str, object]) -> object:
    """Returns arguments in one spelling, whichever transport brought them. Raises CannotWait."""
    try:
        text = json.dumps(exact_json(arguments), ensure_ascii=False)
    except ValueError as error:
        raise CannotWait(str(error)) from None
    if len(text) > 3 * MOST_BYTES:  # it is sure to be, even without its spaces and each ".0"
        raise CannotWait(_TOO_LARGE)
    return json.loads(text, parse_float=_number)


def _number(text: str) -> float:
    """A Struct holds only floats, so 500 and 500.0 must be the same."""
    if abs(value := float(text)) >= EXACT_IN_JSON:
        raise CannotWait("it holds a number that may have been rounded; send it as a string")
    return int(value) if value.is_integer() else value


@dataclass(frozen=True)
class _Decided(BaseEvent):
    """The entry's actor decided a call of `user`.

    Arguments can be private, such as a mail's text. So a workspace's admins, who need not be
    approvers, are shown only those that the catalog names.
    """

    id: str
    user: str
    tool: str
    arguments: str  # JSON, which is cut if it is long
    named_arguments: str
    objects: tuple[tuple[str, ...], ...]  # each is (kind, object, access)

    def described(self, call: str) -> str:
        raise NotImplementedError

    def words(self, redacted: bool = False) -> str:
        parts = [f"call {self.id} that {self.user} made: {self.tool}"]
        parts.append(self.named_arguments if redacted else self.arguments)
        parts += (f"on the {kind} {shown(value)}" for kind, value, _ in self.objects)
        return self.described(" ".join(filter(None, parts)))

    def redacted_words(self) -> str:
        return self.words(redacted=True)


@dataclass(frozen=True)
class CallApproved(_Decided, type_name="call_approved"):
    def described(self, call: str) -> str:
        return f"approval of the {call}"


@dataclass(frozen=True)
class CallDenied(_Decided, type_name="call_denied"):
    reason: str

    def described(self, call: str) -> str:
        return f"denial of the {call}" + (f"; reason: {self.reason}" if self.reason else "")

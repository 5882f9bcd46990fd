"""The values that a front end passes to a check and gets back from it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from rolegate.client.errors import InvalidRequest
from rolegate.v1 import policy_pb2


@dataclass(frozen=True, slots=True)
class Caller:
    """For whom a call is made: a `user` whom you have verified, or a key's or app's `token`.

    `scopes` narrows the user's role to these permissions. None narrows nothing, and an empty list
    leaves nothing. `app` goes with `user`, and names a connected app whose approval is then
    checked. `resource` goes with `token`, and is the URL to which the token was presented. `groups`
    are the user's groups that you have verified; they do not count for a key or an app.
    """

    user: str = ""
    _: KW_ONLY
    scopes: Sequence[str] | None = None
    app: str | None = None
    token: str = field(default="", repr=False)
    resource: str = ""
    groups: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.scopes, str):
            raise TypeError("`scopes` is a list of permissions, not one string")
        if isinstance(self.groups, str):
            raise TypeError("`groups` is a list of names, not one string")
        if type(self.groups) is not tuple:
            object.__setattr__(self, "groups", tuple(self.groups))
        if self.scopes is not None:
            object.__setattr__(self, "scopes", tuple(self.scopes))


@dataclass(frozen=True, slots=True)
class Decision:
    """A verdict, which is true only if the call is allowed. Otherwise `refusal` says why."""

    allowed: bool
    refusal: policy_pb2.Refusal | None
    user: str
    revision: str

    def __bool__(self) -> bool:
        return self.allowed


def read_decision(response: policy_pb2.CheckInvokeResponse) -> Decision:
    """Returns the verdict. Raises InvalidRequest if the service found the check malformed."""
    if response.allowed:
        return Decision(True, None, response.user, response.revision)
    if response.HasField("error"):
        raise InvalidRequest(response.error.message)
    return Decision(False, response.refusal, response.user, response.revision)

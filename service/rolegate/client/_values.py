"""What a front end passes in and gets back."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from rolegate.client._errors import InvalidRequest
from rolegate.v1 import policy_pb2


@dataclass(frozen=True, slots=True)
class Caller:
    """On whose behalf a call is made: a verified `user`, or a key or app `token`.

    `scopes=None` does not narrow the role; an empty list leaves nothing. `app` goes with `user`,
    and has its live approval checked. `resource` goes with `token`: the URL it was presented to.
    `groups` are the user's groups that the front end has verified; a key or an app has none.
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


def decision(
    request: policy_pb2.CheckInvokeRequest, response: policy_pb2.CheckInvokeResponse
) -> Decision:
    if response.allowed:
        if response.resolved_object_count != len(request.resolved_objects):
            raise InvalidRequest("the service is too old to check objects, so upgrade it")
        return Decision(True, None, response.user, response.revision)
    if response.HasField("error"):
        raise InvalidRequest(response.error.message)
    return Decision(False, response.refusal, response.user, response.revision)

"""The contract that both sources of rules keep: the policy folder and the database."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, Protocol

from structlog.typing import FilteringBoundLogger

from rolegate.common.protected import Protected
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.model.problems import Problem
from rolegate.model.selection import Selection

# The caller supplies it: the service writes JSON lines, and an embedded engine uses `logging`.
Logger = FilteringBoundLogger
# Returns the users whom a call concerns, or None if it needs the whole policy.
Wanted = Callable[[], Selection | None]

_SECONDS_PER_RULE = 1e-5


def seconds_to_read(selection: Selection, known: Policy) -> float:
    """Estimates how long it takes to read the workspaces that are selected whole.

    A list waits as long for a load, since reading for it alone would also lose its indexes.
    """
    whole = (known.workspace(name) for name, users in selection.items() if users is None)
    return sum(workspace.subject_rule_count for workspace in whole) * _SECONDS_PER_RULE


class RuleSource(Protocol):
    """Returns policies that hold every change which was complete when they were asked for.

    A source looks at the files or the database after each request for a policy. It never relies on
    a timer or a notification.
    """

    @property
    def name(self) -> str:
        """The folder, or the database without its password."""

    @property
    def revision(self) -> str:
        """The revision of the last policy that was in force."""

    @property
    def protected(self) -> Protected:
        """rolegate's own files, as that policy has them."""

    @property
    def kind(self) -> Literal["files", "database"]: ...

    def current(self, probed: object = None) -> Policy | None:
        """Returns the policy if it can be shown to be fresh without waiting, or else None.

        `probed` is the database's state, if that has been read since the call arrived. Any thread
        may call this method. The others belong to one event loop.
        """

    def refreshed(self) -> Awaitable[Policy]:
        """Returns the policy, having read it again if need be. Raises Outage."""

    def refreshed_for(self, wanted: Wanted) -> Awaitable[PolicyView]:
        """Does what `refreshed` does, but does not wait while a large change is being loaded.

        It then calls `wanted`, and returns a policy that answers only for those users.
        """

    def problems(self) -> Awaitable[Sequence[Problem]]:
        """Returns what was wrong at the last reading, errors first."""

    def close(self) -> None: ...

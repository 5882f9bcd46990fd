"""What a source of rules promises."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, Protocol

from structlog.typing import FilteringBoundLogger

from rolegate.common.protected import Protected
from rolegate.decision.policy import Policy
from rolegate.model.problems import Problem
from rolegate.model.selection import Selection

# The caller supplies it: the service writes JSON lines, and an embedded engine uses `logging`.
Logger = FilteringBoundLogger
# Gives the people whom a call concerns, or None if it needs the whole policy.
Wanted = Callable[[], Selection | None]


class RuleSource(Protocol):
    """A policy that is returned holds every change that was complete when it was asked for.

    That rests on a probe made after the asking, never on a timer or a notification.
    """

    name: str  # the folder, or the database without its password
    revision: str  # of the last policy that was in force
    protected: Protected  # rolegate's own files, as that policy has them

    @property
    def kind(self) -> Literal["files", "database"]: ...

    def current(self, probed: object = None) -> Policy | None:
        """The policy, if a probe that needs no waiting shows it to be fresh.

        `probed` is the database's state, if it has been read since the call arrived.
        Any thread may call this. The other methods belong to one event loop.
        """

    def refreshed(self) -> Awaitable[Policy]:
        """The policy, read again if need be. Raises Outage if it cannot be read."""

    def refreshed_for(self, wanted: Wanted) -> Awaitable[Policy]:
        """The same, but while a large change is being read, it is right only for `wanted`.

        That spares a call the wait for another workspace. `wanted` is called only then.
        """

    def problems(self) -> Awaitable[Sequence[Problem]]:
        """What was wrong at the last reading, errors first."""

    def close(self) -> None: ...

"""What a source of rules promises."""

from collections.abc import Awaitable, Sequence
from typing import Literal, Protocol

from structlog.typing import FilteringBoundLogger

from rolegate.decision.policy import Policy
from rolegate.model.problems import Problem, errors_in

_MOST_LOGGED = 20

# The caller supplies it: the service writes JSON lines, and an embedded engine uses `logging`.
Logger = FilteringBoundLogger


class RuleSource(Protocol):
    """A policy that is returned holds every change that was complete when it was asked for.

    That rests on a probe made after the asking, never on a timer or a notification.
    """

    name: str  # the folder, or the database without its password
    revision: str  # of the last policy that was in force

    @property
    def kind(self) -> Literal["files", "database"]: ...

    def current(self) -> Policy | None:
        """The policy, if a probe that needs no waiting shows it to be fresh.

        Any thread may call this. The other methods belong to one event loop.
        """

    def refreshed(self) -> Awaitable[Policy]:
        """The policy, read again if need be. Raises Outage if it cannot be read."""

    def problems(self) -> Sequence[Problem]:
        """What was wrong at the last reading, errors first."""

    async def audit(self) -> None:
        """Makes sure that a change would still be noticed. Call it regularly."""

    def close(self) -> None: ...


def report(log: Logger, problems: Sequence[Problem]) -> None:
    for problem in problems[:_MOST_LOGGED]:
        write = log.warning if problem.warning else log.error
        write("policy problem", problem=str(problem), text=problem.text)
    if errors := errors_in(problems):
        log.error("policy has errors", errors=len(errors), see="rolegate status")

"""What a source of rules promises, and how requests share the work of keeping it fresh."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, Protocol, TypeVar

import structlog

from rolegate.core.errors import Problem, errors_in
from rolegate.core.policy import Policy

_T = TypeVar("_T")
_MOST_LOGGED = 20

log = structlog.get_logger()


class RuleSource(Protocol):
    """A policy that is returned holds every change that was complete when it was asked for.

    That rests on a probe made after the asking, never on a timer or a notification.
    """

    name: str

    def current(self) -> Policy | None:
        """The policy, if a probe that needs no waiting shows it to be fresh."""

    def refreshed(self) -> Awaitable[Policy]:
        """The policy, read again if need be. Raises Outage if it cannot be read."""

    def problems(self) -> Sequence[Problem]:
        """What was wrong at the last reading, errors first."""


class SharedRun(Generic[_T]):
    """Gives each caller the outcome of a run that began after they called. Runs never overlap."""

    def __init__(self, work: Callable[[], Awaitable[_T]]) -> None:
        self._work = work
        self._waiting: list[asyncio.Future[_T]] = []
        self._runner: asyncio.Task[None] | None = None

    def __call__(self) -> asyncio.Future[_T]:
        outcome: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.append(outcome)
        if len(self._waiting) % 1024 == 0:  # a run is stuck, and callers have given up
            self._waiting = [waiting for waiting in self._waiting if not waiting.done()]
        if self._runner is None:
            self._runner = asyncio.create_task(self._run())
        return outcome

    async def _run(self) -> None:
        while self._waiting:
            served, self._waiting = self._waiting, []
            try:
                result = await self._work()
            except Exception as error:
                for outcome in served:
                    if not outcome.done():
                        outcome.set_exception(error)
            else:
                for outcome in served:
                    if not outcome.done():
                        outcome.set_result(result)
        self._runner = None


def report(problems: Sequence[Problem]) -> None:
    for problem in problems[:_MOST_LOGGED]:
        write = log.warning if problem.warning else log.error
        write("policy problem", problem=str(problem), text=problem.text)
    if errors := errors_in(problems):
        log.error("policy has errors", errors=len(errors), see="rolegate status")

"""Runs the application on a thread and an event loop of its own.

That lets an engine be called from any thread or event loop, and keep polling its store while its
caller is busy.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import grpc
import structlog

from rolegate.app.application import Application
from rolegate.app.logs.common import LogSettings
from rolegate.app.messages import write_refusal
from rolegate.client.errors import AdminRefused, RolegateError, Unavailable, error_of
from rolegate.model.decision import Refused
from rolegate.model.errors import Error, Outage
from rolegate.model.problems import InvalidPolicy
from rolegate.store.source import Logger
from rolegate.v1.policy_pb2 import Refusal

_T = TypeVar("_T")

_CLOSED = "the engine was closed"
_LONGEST_CLOSE = 10.0

# This logs through `logging`, since structlog's default is standard output, which may carry MCP.
log: Logger = structlog.wrap_logger(
    logging.getLogger("rolegate.embedded"),
    processors=[
        structlog.dev.ConsoleRenderer(
            colors=False, pad_event_to=0, exception_formatter=structlog.dev.plain_traceback
        )
    ],
    wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
)


class Runtime:
    """A running application. Creating one raises RolegateError if a service would not start."""

    def __init__(
        self, policies: Path | None, database: str | None, decision_log: LogSettings | None
    ) -> None:
        try:
            self.application = Application(policies, database, log, decision_log=decision_log)
        except InvalidPolicy as error:
            message = f"the policy is invalid: {error}; `rolegate validate` lists every problem"
            raise RolegateError(message, grpc.StatusCode.FAILED_PRECONDITION) from None
        except Outage as error:
            raise Unavailable(str(error)) from None
        except Error as error:
            raise RolegateError(str(error), grpc.StatusCode.FAILED_PRECONDITION) from None
        self._process = os.getpid()
        self._loop = asyncio.SelectorEventLoop()
        self._stopped = asyncio.Event()
        self._closing = False
        self._calls: set[asyncio.Task[Any]] = set()
        self._closing_lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="rolegate", daemon=True)
        self._thread.start()
        self.submit("start", self.application.start).result()

    def require_same_process(self) -> None:
        """Raises in a forked child, which lacks the thread and shares the parent's connections."""
        if os.getpid() != self._process:
            message = "the engine was made before this process forked; make one in each worker"
            raise RolegateError(message, grpc.StatusCode.FAILED_PRECONDITION)

    def submit(self, method: str, work: Callable[[], Awaitable[_T]]) -> Future[_T]:
        """Starts `work` on the runtime's loop, and returns a future for its result.

        The future fails only with RolegateError, and cancelling it cancels the work.
        """
        with self._closing_lock:  # or work could reach a loop that will never run again
            if self._closing:
                raise Unavailable(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._answer(method, work), self._loop)

    def failure(self, method: str, cause: Exception) -> RolegateError:
        """Returns the error that a client would raise for this cause."""
        error = self.application.for_caller(cause, method)
        if isinstance(error, Refused):
            write_refusal(refusal := Refusal(), error.refusal)
            return AdminRefused(refusal)
        return error_of(grpc.StatusCode[error.code], str(error), error.reason)

    def stop(self) -> None:
        """Fails the calls in flight, lets the thread end, and flushes the decision log."""
        if os.getpid() != self._process:
            return
        with self._closing_lock:
            if self._closing:
                return
            self._closing = True
            self._loop.call_soon_threadsafe(self._stopped.set)
        if self.application.decision_log:
            self.application.decision_log.close()

    def close(self) -> None:
        self.stop()
        self._thread.join(_LONGEST_CLOSE)

    async def _answer(self, method: str, work: Callable[[], Awaitable[_T]]) -> _T:
        call = asyncio.current_task()
        assert call is not None
        self._calls.add(call)
        try:
            return await work()
        except Exception as error:
            raise self.failure(method, error) from None
        except asyncio.CancelledError:
            if self._closing:
                raise Unavailable(_CLOSED) from None
            raise
        finally:
            self._calls.discard(call)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_stopped())

    async def _until_stopped(self) -> None:
        await self._stopped.wait()
        self.application.stop()
        await _cancel(set(self._calls))
        # Let a reading of the policy finish first, since it may have keys and apps to put on hold.
        await self.application.finish()
        await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
        await self._loop.shutdown_default_executor()
        self.application.close()


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)

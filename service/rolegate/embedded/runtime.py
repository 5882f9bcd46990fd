"""Runs the application on a thread of its own, and converts its values to and from a client's.

The thread has an event loop, so an engine can be called from any thread or loop, and keeps polling
its store while its caller is busy.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

import grpc
import structlog

from rolegate.app.application import Application
from rolegate.app.checks import Outcome
from rolegate.app.logs.common import LogSettings
from rolegate.app.messages import call_id_of, caller_of, request_of, write_refusal
from rolegate.app.webhook import Webhook, WebhookSender
from rolegate.client import Caller, Decision
from rolegate.client.errors import AdminRefused, RolegateError, Unavailable, error_of
from rolegate.client.requests import KIND_NUMBERS, Check, allowed_decision
from rolegate.model import callers
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.decision import Refused
from rolegate.model.errors import Error, Malformed, Outage
from rolegate.model.problems import InvalidPolicy
from rolegate.model.request import ObjectAccess, Request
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
        self,
        policies: Path | None,
        database: str | None,
        decision_log: LogSettings | None,
        *,
        needs_policy: bool,
        webhook: Webhook | None = None,
    ) -> None:
        self._webhook = webhook and WebhookSender(webhook, log)
        try:
            self.application = Application(
                policies,
                database,
                log,
                decision_log=decision_log,
                needs_policy=needs_policy,
                on_waiting=self._webhook.send if self._webhook else None,
            )
        except InvalidPolicy as error:
            message = f"the policy is invalid: {error}; `rolegate validate` lists every problem"
            raise RolegateError(message, grpc.StatusCode.FAILED_PRECONDITION) from None
        except Outage as error:
            raise Unavailable(str(error)) from None
        except Error as error:
            raise RolegateError(str(error), grpc.StatusCode.FAILED_PRECONDITION) from None
        self.process = os.getpid()
        self._loop = asyncio.SelectorEventLoop()
        self._stopped = asyncio.Event()
        self._closing = False
        self._calls: set[asyncio.Task[Any]] = set()
        self._closing_lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="rolegate", daemon=True)
        self._thread.start()
        self.submit("start", self.application.start).result()

    def submit(self, method: str, work: Callable[[], Awaitable[_T]]) -> Future[_T]:
        """Starts `work` on the runtime's loop, and returns a future for its result.

        The future fails only with RolegateError, and cancelling it cancels the work.
        """
        with self._closing_lock:  # or work could reach a loop that will never run again
            if self._closing:
                raise Unavailable(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._answer(method, work), self._loop)

    async def decide(self, request: Request, deadline: float) -> Decision:
        _, (outcome,) = await self.application.checks.decide_all([request], deadline)
        return client_decision(outcome)

    def failure(self, method: str, cause: Exception) -> RolegateError:
        """Returns the error that a client would raise for this cause."""
        error = self.application.for_caller(cause, method)
        if isinstance(error, Refused):
            write_refusal(refusal := Refusal(), error.refusal)
            return AdminRefused(refusal)
        return error_of(grpc.StatusCode[error.code], str(error), error.reason, error.plain)

    def stop(self) -> None:
        """Fails the calls in flight, lets the thread end, and flushes the log and the webhook."""
        if os.getpid() != self.process:
            return
        with self._closing_lock:
            if self._closing:
                return
            self._closing = True
            self._loop.call_soon_threadsafe(self._stopped.set)
        if self.application.decision_log:
            self.application.decision_log.close()
        if self._webhook:
            self._webhook.close()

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


def runtime_of(engine: Any) -> Runtime:
    """Returns an engine's runtime, for the gateway, which also serves what has no RPC."""
    runtime: Runtime = engine._runtime()
    return runtime


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def read_request(check: Check) -> Request:
    """Raises Malformed if the check is invalid, or holds a value that a client could not send."""
    caller, arguments = check.caller, check.arguments
    try:
        looked_up = check.resolved != () or check.resolved_objects != ()
        addresses, objects = _read_resolved(check) if looked_up else ((), ())
        # Like protobuf, these raise for anything that is not a string of valid Unicode.
        "".join((check.workspace, check.tool)).encode()
        who = getattr(caller, "_as_read", None) or _read_caller(caller)
        given = dict(arguments or ())
        kind = check.kind if check.kind in KIND_NUMBERS else None
        request = request_of(who, check.workspace, check.tool, given, addresses, objects, kind)
        if check.call_id:
            request.call_id = call_id_of(check.call_id)
    except (TypeError, UnicodeError) as error:
        raise Malformed(f"the check cannot be read: {error}") from None
    request.selectors = () if arguments is None else None
    request.confirmed, request.audit_only = check.confirmed is True, check.audit_only is True
    request.probe, request.preliminary = check.probe is True, check.preliminary is True
    request.recheck = request.approved = check.recheck is True
    request.drops_empty = check.drops_empty is True
    return request


def _read_caller(caller: Caller) -> callers.Caller:
    """Validates the caller and hashes their token, once for all checks. It looks nothing up."""
    if caller.groups or caller.scopes:
        "".join((*caller.groups, *(caller.scopes or ()))).encode()
    who = caller_of(
        caller.user, caller.scopes, caller.app, caller.token, caller.resource, caller.groups
    )
    if isinstance(caller, Caller):  # a look-alike might not be frozen
        object.__setattr__(caller, "_as_read", who)
    return who


def _read_resolved(check: Check) -> tuple[list[tuple[str, Access]], list[ObjectAccess]]:
    addresses, objects = list(check.resolved), list(starmap(ObjectAccess, check.resolved_objects))
    for *texts, access in (*addresses, *objects):
        "".join(texts).encode()
        if access not in (READ, WRITE):
            raise Malformed('access must be "read" or "write"')
    return addresses, objects


def client_decision(outcome: Outcome) -> Decision:
    """Returns the verdict as a client would. Raises the outcome if it is an error."""
    if isinstance(outcome, Malformed):
        raise outcome
    request, refusal = outcome.request, None
    if outcome.refusal is not None:
        write_refusal(refusal := Refusal(), outcome.refusal)
    elif not (request.empty or request.preliminary):
        return allowed_decision(request.caller.user, outcome.revision)
    user, empty = request.caller.user, request.empty if request.drops_empty else ()
    return Decision(refusal is None, refusal, user, outcome.revision, empty, request.preliminary)

"""The blocking engine and the asyncio engine, which differ only in how they wait."""

from __future__ import annotations

import asyncio
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from os import PathLike, fspath, getpid
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rolegate.app.application import ACCOUNT_SERVICE, ADMIN_SERVICE, OAUTH_SERVICE, POLICY_SERVICE
from rolegate.app.context import CallContext
from rolegate.app.logs.common import DATABASE, log_settings
from rolegate.app.webhook import Webhook
from rolegate.client import Decision, InvalidRequest, RolegateError, Unavailable
from rolegate.client.channel import DEFAULT_TIMEOUT
from rolegate.client.methods import AsyncMethods, BlockingMethods
from rolegate.client.requests import Check
from rolegate.embedded.runtime import Runtime, client_decision, log, read_request
from rolegate.model.errors import Error
from rolegate.store.sql.urls import absolute_url
from rolegate.v1 import account_pb2_grpc, admin_pb2_grpc, oauth_pb2_grpc, policy_pb2_grpc
from rolegate.v1.policy_pb2 import WatchPolicyResponse

_T = TypeVar("_T")
_Request = TypeVar("_Request")


def _stub(service: ServiceDescriptor) -> Any:
    """Declares a stand-in for a generated stub, which has the service's unary methods."""
    unary = [method for method in service.methods if not method.server_streaming]
    return cached_property(
        lambda engine: SimpleNamespace(**{one.name: partial(engine._invoke, one) for one in unary})
    )


class _BaseEngine(ABC):
    _needs_policy = True  # a valid one, to start

    def __init__(
        self,
        policies: str | PathLike[str] | None = None,
        *,
        database: str | None = None,
        rules: Literal["files", "database"] = "files",
        timeout: float = DEFAULT_TIMEOUT,
        decision_log: str | PathLike[str] | None = None,
        decision_log_objects: bool = False,
        decision_retention_days: int | None = None,
        webhook: Webhook | None = None,
    ) -> None:
        if rules not in ("files", "database"):
            raise ValueError('`rules` is "files" or "database"')
        # An unset environment variable must not come to mean the working folder, or no database.
        if "" in (policies, database, decision_log):
            raise ValueError("`policies`, `database` and `decision_log` may not be empty")
        if decision_log is not None and fspath(decision_log) == "-":
            raise ValueError("the decision log must be a file, since standard output may carry MCP")
        if rules == "files" and policies is None:
            raise ValueError('name the policy folder, or give `database` and rules="database"')
        if rules == "database" and database is None:
            raise ValueError('rules="database" needs a `database`')
        if decision_log == DATABASE and database is None:
            raise ValueError('the decision log "database" needs a `database`')
        if webhook is not None and not isinstance(webhook, Webhook):
            raise TypeError("`webhook` is a Webhook(url, secret)")
        if rules == "database" and policies is not None:
            log.warning("the policy folder is not read, since the rules are in the database")
        # Symlinks are kept, since an admin may change the policy by pointing one elsewhere.
        self._policies = Path(policies).absolute() if policies and rules == "files" else None
        if decision_log is not None:  # a Path is always a file, since it drops a leading "./"
            decision_log = DATABASE if decision_log == DATABASE else Path(decision_log).absolute()
        target = None if decision_log is None else fspath(decision_log)
        try:
            self._database = database and absolute_url(database)
            self._decision_log = log_settings(target, decision_log_objects, decision_retention_days)
        except Error as error:
            raise ValueError(str(error)) from None
        self._timeout, self._webhook = timeout, webhook
        self._lock = threading.Lock()
        self._open: tuple[Runtime, weakref.finalize[[], _BaseEngine]] | None = None
        self._runtime()

    def _runtime(self) -> Runtime:
        """Returns the running application, and starts a new one if the engine has been closed."""
        if (opened := self._open) is None:
            with self._lock:
                if (opened := self._open) is None:
                    stores = self._policies, self._database, self._decision_log
                    runtime = Runtime(
                        *stores, needs_policy=self._needs_policy, webhook=self._webhook
                    )
                    opened = self._open = runtime, weakref.finalize(self, runtime.stop)
        runtime = opened[0]
        if getpid() != runtime.process:  # a child lacks the thread, and shares the connections
            message = "the engine was made before this process forked; make one in each worker"
            raise RolegateError(message, grpc.StatusCode.FAILED_PRECONDITION)
        return runtime

    def _close(self) -> None:
        with self._lock:
            opened, self._open = self._open, None
        if opened is not None:
            runtime, finalizer = opened
            finalizer.detach()
            runtime.close()

    def _deadline(self, timeout: float | None) -> float:
        return monotonic() + (self._timeout if timeout is None else timeout)

    def _decide(self, check: Check, timeout: float | None) -> Decision | Awaitable[Decision]:
        """Decides in the caller's own thread, unless the check must wait for the store."""
        runtime = self._runtime()
        try:
            request = read_request(check)
            if (outcome := runtime.application.checks.decide_at_once(request)) is not None:
                return client_decision(outcome)
        except Exception as error:
            raise runtime.failure("CheckInvoke", error) from None
        decide = partial(runtime.decide, request, self._deadline(timeout))
        return self._wait(runtime.submit("CheckInvoke", decide))

    def _submit(
        self, method: MethodDescriptor, request: Message, timeout: float | None
    ) -> Future[Message]:
        if getattr(request, "DESCRIPTOR", None) is not method.input_type:
            raise InvalidRequest(f"{method.name} takes a {method.input_type.name}")
        runtime, context = self._runtime(), CallContext(self._deadline(timeout), "embedded")
        handler, request = runtime.application.handler(method), deepcopy(request)

        async def answer() -> Message:
            response = await handler(request, context)
            if isinstance(response, bytes):
                return GetMessageClass(method.output_type).FromString(response)
            return response

        return runtime.submit(method.name, answer)

    @abstractmethod
    def _wait(self, answer: Future[_T]) -> _T | Awaitable[_T]: ...


class Engine(_BaseEngine, BlockingMethods):
    """Has the methods of `Client`, and answers in this process. Threads can share it.

    policies: the policy folder. An edit counts on the next call.
    database: the URL of a database for keys, apps and history. Without one, they are not kept.
    rules: "database" takes the rules from there too, and `policies` is then not read.
    timeout: how long a call may wait for the policy or the database, in seconds.
    decision_log: a file to which a JSON line is appended for each check. Processes may share it.
        The string "database" keeps decisions in `database` instead.
    decision_log_objects: also log the addresses and objects of allowed calls.
    decision_retention_days: how long the database keeps a decision. The default is 30.
    webhook: where to announce each call that starts to wait for approval.

    Raises `RolegateError` if the policy is invalid, or the database or the log cannot be used.
    """

    policy: policy_pb2_grpc.PolicyServiceStub = _stub(POLICY_SERVICE)
    accounts: account_pb2_grpc.AccountServiceStub = _stub(ACCOUNT_SERVICE)
    oauth: oauth_pb2_grpc.OAuthServiceStub = _stub(OAUTH_SERVICE)
    admin: admin_pb2_grpc.AdminServiceStub = _stub(ADMIN_SERVICE)

    def call(
        self,
        method: grpc.UnaryUnaryMultiCallable[_Request, _T],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _T:
        """Calls a unary method of `policy`, `accounts`, `oauth` or `admin`. It needs no token."""
        return method(request, timeout=timeout)

    def close(self) -> None:
        """Fails the calls in flight. Using the engine again reads the policy anew."""
        self._close()

    def _invoke(
        self, method: MethodDescriptor, request: Message, *, timeout: float | None = None
    ) -> Message:
        return self._submit(method, request, timeout).result()

    def _wait(self, answer: Future[_T]) -> _T:
        return answer.result()


class AsyncEngine(_BaseEngine, AsyncMethods):
    """Has the methods of `AsyncClient`, and answers in this process. It takes `Engine`'s arguments.

    You can create it before there is an event loop, and use it from several loops. Creating it
    blocks while the policy is read.
    """

    policy: policy_pb2_grpc.PolicyServiceAsyncStub = _stub(POLICY_SERVICE)
    accounts: account_pb2_grpc.AccountServiceAsyncStub = _stub(ACCOUNT_SERVICE)
    oauth: oauth_pb2_grpc.OAuthServiceAsyncStub = _stub(OAUTH_SERVICE)
    admin: admin_pb2_grpc.AdminServiceAsyncStub = _stub(ADMIN_SERVICE)

    async def watch(self) -> AsyncIterator[WatchPolicyResponse]:
        """Yields whose tool lists may have changed, until the engine is closed."""
        runtime = self._runtime()
        with runtime.application.feed.watch() as watcher, suppress(Unavailable):
            while True:
                yield await self._wait(runtime.submit("WatchPolicy", watcher.next))

    async def call(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[_Request, _T],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _T:
        """Calls a unary method of `policy`, `accounts`, `oauth` or `admin`. It needs no token."""
        return await method(request, timeout=timeout)

    async def close(self) -> None:
        """Fails the calls in flight. Using the engine again reads the policy anew."""
        await asyncio.to_thread(self._close)

    async def _invoke(
        self, method: MethodDescriptor, request: Message, *, timeout: float | None = None
    ) -> Message:
        return await self._wait(self._submit(method, request, timeout))

    async def _wait(self, answer: Future[_T]) -> _T:
        return await asyncio.wrap_future(answer)

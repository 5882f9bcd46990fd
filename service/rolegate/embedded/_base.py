"""What the blocking engine and the asyncio one share: everything but how they wait."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any, Literal

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rolegate import client
from rolegate.app.context import CallContext
from rolegate.app.logs.settings import DATABASE, log_settings
from rolegate.client.channel import DEFAULT_TIMEOUT
from rolegate.client.requests import Check
from rolegate.embedded._runtime import Runtime, log
from rolegate.embedded._values import client_decision, read_request
from rolegate.model.errors import Error
from rolegate.store.sql.urls import absolute_url


class BaseEngine:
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
    ) -> None:
        if rules not in ("files", "database"):
            raise ValueError('`rules` is "files" or "database"')
        # An unset variable must not select the working folder, or do without the database.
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
        if rules == "database" and policies is not None:
            log.warning("the policy folder is not read, since the rules are in the database")
        # Not resolved, since an admin may swap a symlink to the folder.
        self._policies = Path(policies).absolute() if policies and rules == "files" else None
        if decision_log is not None:  # a Path is always a file, since it drops a leading "./"
            decision_log = DATABASE if decision_log == DATABASE else Path(decision_log).absolute()
        target = None if decision_log is None else fspath(decision_log)
        try:
            self._database = database and absolute_url(database)
            self._decision_log = log_settings(target, decision_log_objects, decision_retention_days)
        except Error as error:
            raise ValueError(str(error)) from None
        self._timeout = timeout
        self._lock = threading.Lock()
        self._open: tuple[Runtime, weakref.finalize[[], BaseEngine]] | None = None
        self._runtime()

    def _runtime(self) -> Runtime:
        """After `close`, this starts again, as a client connects again."""
        if (opened := self._open) is None:
            with self._lock:
                if (opened := self._open) is None:
                    runtime = Runtime(self._policies, self._database, self._decision_log)
                    opened = self._open = runtime, weakref.finalize(self, runtime.stop)
        opened[0].require_same_process()
        return opened[0]

    def _close(self) -> None:
        with self._lock:
            opened, self._open = self._open, None
        if opened is not None:
            runtime, finalizer = opened
            finalizer.detach()
            runtime.close()

    def _deadline(self, timeout: float | None) -> float:
        return monotonic() + (self._timeout if timeout is None else timeout)

    def _check(
        self, check: Check, timeout: float | None
    ) -> client.Decision | Future[client.Decision]:
        """Most checks need no waiting, and are decided in the caller's own thread."""
        runtime = self._runtime()
        checks = runtime.application.checks
        try:
            request = read_request(check)
            if (outcome := checks.decide_at_once(request)) is not None:
                return client_decision(outcome)
        except Exception as error:
            raise runtime.failure("CheckInvoke", error) from None
        deadline = self._deadline(timeout)

        async def wait() -> client.Decision:
            _, (outcome,) = await checks.decide_all([request], deadline)
            return client_decision(outcome)

        return runtime.submit("CheckInvoke", wait)

    def _submit(
        self, method: MethodDescriptor, request: Message, timeout: float | None
    ) -> Future[Message]:
        if getattr(request, "DESCRIPTOR", None) is not method.input_type:
            raise client.InvalidRequest(f"{method.name} takes a {method.input_type.name}")
        runtime, context = self._runtime(), CallContext(self._deadline(timeout), "embedded")
        handler, request = runtime.application.handler(method), deepcopy(request)

        async def answer() -> Message:
            response = await handler(request, context)
            if isinstance(response, bytes):
                return GetMessageClass(method.output_type).FromString(response)
            return response

        return runtime.submit(method.name, answer)


def stub(service: ServiceDescriptor, call: Callable[..., object]) -> Any:
    """Stands in for a generated stub. It has the unary methods."""
    unary = (method for method in service.methods if not method.server_streaming)
    return SimpleNamespace(**{method.name: partial(call, method) for method in unary})

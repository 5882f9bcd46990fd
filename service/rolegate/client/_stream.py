"""Many checks on one StreamCheckInvoke call, each with a deadline of its own."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from rolegate.client._errors import InvalidRequest, RolegateError, Unavailable, translate
from rolegate.v1.policy_pb2 import (
    BatchCheckInvokeRequest,
    BatchCheckInvokeResponse,
    CheckInvokeRequest,
    CheckInvokeResponse,
)

_MOST_CHECKS = 1000
_MOST_BYTES = 1024 * 1024
_FRAMING = 4  # bytes around each check in a message
# Messages that may be unanswered. Checks that arrive meanwhile travel together in the next.
_WINDOW = 4
_MOST_WAITING = 10_000


@dataclass(slots=True)
class _Check:
    request: CheckInvokeRequest
    size: int
    answer: asyncio.Future[CheckInvokeResponse]


class CheckStream:
    """One call's lifetime. Once it is `ended` it takes no more checks, and a new one is opened."""

    def __init__(
        self,
        call: grpc.aio.StreamStreamCall[BatchCheckInvokeRequest, BatchCheckInvokeResponse],
        patience: float,
        on_failure: Callable[[], None],
    ) -> None:
        self.ended = False
        self._call = call
        self._patience = patience
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Check] = deque()
        self._sent: deque[tuple[float, list[_Check]]] = deque()
        self._wake = asyncio.Event()
        self._tasks = (asyncio.create_task(self._write()), asyncio.create_task(self._read()))

    async def check(self, request: CheckInvokeRequest, deadline: float) -> CheckInvokeResponse:
        size = request.ByteSize() + _FRAMING
        if size > _MOST_BYTES:  # sent, it would end the stream for every other check too
            raise InvalidRequest("the check is over the limit of 1 MiB")
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable(
                f"{_MOST_WAITING:,} checks are already waiting", grpc.StatusCode.RESOURCE_EXHAUSTED
            )
        answer: asyncio.Future[CheckInvokeResponse] = self._loop.create_future()
        self._waiting.append(_Check(request, size, answer))
        self._wake.set()
        timer = self._loop.call_at(deadline, self._expire, answer)
        try:
            return await answer
        finally:
            timer.cancel()

    def end(self, error: RolegateError) -> None:
        """Fails every check that has no answer yet."""
        self.ended = True
        self._call.cancel()
        for task in self._tasks:
            task.cancel()
        for checks in (self._waiting, *(checks for _, checks in self._sent)):
            for check in checks:
                if not check.answer.done():
                    check.answer.set_exception(error.with_traceback(None))
        self._waiting.clear()
        self._sent.clear()

    def _expire(self, answer: asyncio.Future[CheckInvokeResponse]) -> None:
        late = Unavailable("no answer before the deadline", grpc.StatusCode.DEADLINE_EXCEEDED)
        if not answer.done():
            answer.set_exception(late)
        while self._waiting and self._waiting[0].answer.done():
            self._waiting.popleft()
        # Answers come in order, so one that never comes would hold up all the rest.
        if self._sent and self._loop.time() - self._sent[0][0] > self._patience:
            self.end(Unavailable("the service stopped answering"))

    def _take(self) -> list[_Check]:
        checks: list[_Check] = []
        room = _MOST_BYTES
        while self._waiting and len(checks) < _MOST_CHECKS and self._waiting[0].size <= room:
            check = self._waiting.popleft()
            if not check.answer.done():
                checks.append(check)
                room -= check.size
        return checks

    async def _write(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while len(self._sent) < _WINDOW and (checks := self._take()):
                self._sent.append((self._loop.time(), checks))
                message = BatchCheckInvokeRequest(checks=[check.request for check in checks])
                try:
                    await self._call.write(message)
                except (grpc.RpcError, asyncio.InvalidStateError):
                    return  # the reader learns why

    async def _read(self) -> None:
        failure: RolegateError = Unavailable("the service closed the stream")
        try:
            async for response in self._call:
                if not self._sent or len(self._sent[0][1]) != len(response.results):
                    failure = Unavailable("the service's answers do not match the checks")
                    break
                _, checks = self._sent.popleft()
                for check, result in zip(checks, response.results, strict=True):
                    if not check.answer.done():
                        check.answer.set_result(result)
                if self._waiting:
                    self._wake.set()
        except grpc.RpcError as error:
            failure = translate(error)
            if failure.code is grpc.StatusCode.INTERNAL:  # how a write to a dying stream ends
                failure = Unavailable("the stream broke")
        finally:
            if not self.ended:
                self._on_failure()
                self.end(failure)

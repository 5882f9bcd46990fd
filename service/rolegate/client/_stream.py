"""Many checks on one StreamCheckInvoke call, each with a deadline of its own."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from itertools import chain, islice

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
# Seconds. A call stays on its connection, even once the service has asked for a new one.
_LIFETIME = 10.0

UNPARSED = "the service's answer cannot be parsed"  # gRPC gives None for one

_Answer = asyncio.Future[CheckInvokeResponse | None]
_Call = grpc.aio.StreamStreamCall[BatchCheckInvokeRequest, BatchCheckInvokeResponse]


class CheckStream:
    """One call's lifetime. Once it is `retired` it takes no more checks, and a new one is opened.

    `patience` is how long a message may go unanswered.
    """

    def __init__(
        self, open_call: Callable[[], _Call], patience: float, on_failure: Callable[[], None]
    ) -> None:
        self.retired = False
        self._ended = False
        self._open = open_call
        self._call = open_call()
        self._patience = patience
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[_Answer, tuple[CheckInvokeRequest, int]] = {}  # with sizes, in order
        self._sent: deque[tuple[float, list[_Answer]]] = deque()
        self._wake = asyncio.Event()
        self._tasks = (asyncio.create_task(self._write()), asyncio.create_task(self._read()))
        self._timer = self._loop.call_later(_LIFETIME, self._age)

    async def check(
        self, request: CheckInvokeRequest, deadline: float
    ) -> CheckInvokeResponse | None:
        """None if this stream was given up before the check was sent: ask on the next."""
        size = request.ByteSize() + _FRAMING
        if size > _MOST_BYTES:  # sent, it would end the stream for every other check too
            raise InvalidRequest("the check is over the limit of 1 MiB")
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable(
                f"{_MOST_WAITING:,} checks are already waiting", grpc.StatusCode.RESOURCE_EXHAUSTED
            )
        answer: _Answer = self._loop.create_future()
        self._waiting[answer] = request, size
        self._wake.set()
        timer = self._loop.call_at(deadline, _expire, answer)
        try:
            return await answer
        except (Unavailable, asyncio.CancelledError):
            self._waiting.pop(answer, None)
            self._give_up_if_stuck()
            raise
        finally:
            timer.cancel()

    def end(self, error: RolegateError) -> None:
        """Fails every check that has no answer yet."""
        self.retired = self._ended = True
        self._timer.cancel()
        self._call.cancel()
        for task in self._tasks:
            task.cancel()
        for answer in chain(self._waiting, *(answers for _, answers in self._sent)):
            if not answer.done():
                answer.set_exception(copy(error))  # one for all would gather all their tracebacks
        self._waiting.clear()
        self._sent.clear()

    def _age(self) -> None:
        """Repeats, in case the last answers never come."""
        self._timer = self._loop.call_later(_LIFETIME, self._age)
        if not self._ended:
            self._retire()
            self._give_up_if_stuck()

    def _retire(self) -> None:
        """The checks that were sent get their answers here. The rest move to the next stream."""
        self.retired = True
        for answer in self._waiting:
            if not answer.done():
                answer.set_result(None)
        self._waiting.clear()
        self._wake.set()

    def _give_up_if_stuck(self) -> None:
        """Answers come in order, so one that never comes would hold up all the rest."""
        if self._ended or not self._sent or self._loop.time() - self._sent[0][0] <= self._patience:
            return
        if all(a.done() for _, answers in reversed(self._sent) for a in reversed(answers)):
            self._retire()
            self.end(Unavailable("the service stopped answering"))

    def _take(self) -> BatchCheckInvokeRequest:
        """The next message, which from now counts as sent."""
        answers, requests, room = [], [], _MOST_BYTES
        for answer, (request, size) in islice(self._waiting.items(), _MOST_CHECKS):
            if (room := room - size) < 0:
                break
            answers.append(answer)
            requests.append(request)
        for answer in answers:
            del self._waiting[answer]
        self._sent.append((self._loop.time(), answers))
        return BatchCheckInvokeRequest(checks=requests)

    async def _write(self) -> None:
        call = self._call
        # If a write fails, the reader learns why.
        with suppress(grpc.RpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
            while not self.retired:
                await self._wake.wait()
                self._wake.clear()
                while self._waiting and len(self._sent) < _WINDOW:
                    await call.write(self._take())
            await call.done_writing()

    async def _read(self) -> None:
        failure: RolegateError | None = None
        try:
            failure = await self._deliver()
        except grpc.RpcError as error:
            self._on_failure()
            if error.code() is grpc.StatusCode.INTERNAL:
                self.retired = self._ended = True
                failure = await self._hidden_cause()
            else:
                failure = translate(error)
        finally:
            self.end(failure or Unavailable("the stream broke"))

    async def _hidden_cause(self) -> RolegateError | None:
        """A write to a dying stream turns its status into INTERNAL, even for a refused token.

        So this opens another and writes nothing, to hear what the service has against it.
        """
        self._call = self._open()
        try:
            async with asyncio.timeout(self._patience):
                await self._call.wait_for_connection()
                with suppress(grpc.aio.InternalError):
                    await self._call.done_writing()
                await self._call.read()
        except grpc.RpcError as error:
            return None if error.code() is grpc.StatusCode.INTERNAL else translate(error)
        except TimeoutError:
            pass
        return None

    async def _deliver(self) -> RolegateError:
        """Hands out answers until there is a reason to stop."""
        async for response in self._call:
            if response is None:
                return Unavailable(UNPARSED)
            if not self._sent or len(self._sent[0][1]) != len(response.results):
                return Unavailable("the service's answers do not match the checks")
            _, answers = self._sent.popleft()
            for answer, result in zip(answers, response.results, strict=True):
                if not answer.done():
                    answer.set_result(result)
            if self._waiting:
                self._wake.set()
        return Unavailable("the service closed the stream")


def _expire(answer: _Answer) -> None:
    if not answer.done():
        late = Unavailable("no answer before the deadline", grpc.StatusCode.DEADLINE_EXCEEDED)
        answer.set_exception(late)

"""Sends many checks on one StreamCheckInvoke call, each with a deadline of its own."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from copy import copy
from itertools import chain, islice

import grpc

from rolegate.client.errors import InvalidRequest, RolegateError, Unavailable, translate
from rolegate.v1 import policy_pb2 as pb

_MAX_CHECKS = 1000
_MAX_BYTES = 1024 * 1024
_FRAMING = 4  # bytes around each check in a message
# How many messages may await an answer. Checks that arrive meanwhile share the next message.
_WINDOW = 4
_MAX_WAITING = 10_000
# A stream is replaced after this many seconds, since it would otherwise stay on its connection
# after the service has asked the client to open a new one.
_LIFETIME = 10.0

UNPARSED = "the service's answer cannot be parsed"  # gRPC returns None for such an answer

_Answer = asyncio.Future[pb.CheckInvokeResponse | None]
_Call = grpc.aio.StreamStreamCall[pb.BatchCheckInvokeRequest, pb.BatchCheckInvokeResponse]


class CheckStream:
    """One StreamCheckInvoke call. Once it is `retired`, the client opens another for new checks.

    `timeout` is how many seconds a message may go unanswered before the stream counts as stuck.
    """

    def __init__(
        self, open_call: Callable[[], _Call], timeout: float, on_failure: Callable[[], None]
    ) -> None:
        self.retired = False
        self._ended = False
        self._open = open_call
        self._call = open_call()
        self._timeout = timeout
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[_Answer, tuple[pb.CheckInvokeRequest, int]] = {}  # with sizes, in order
        self._sent: deque[tuple[float, list[_Answer]]] = deque()
        self._wake = asyncio.Event()
        # They serve every caller, so they inherit nothing of the one who opened the stream.
        works = self._write(), self._read()
        self._tasks = [asyncio.create_task(work, context=Context()) for work in works]
        self._timer = self._loop.call_later(_LIFETIME, self._age)

    async def check(
        self, request: pb.CheckInvokeRequest, deadline: float
    ) -> pb.CheckInvokeResponse | None:
        """Returns the answer, or None if the stream was retired before it sent the check."""
        size = request.ByteSize() + _FRAMING
        if size > _MAX_BYTES:  # the service would end the stream, and fail the other checks too
            raise InvalidRequest("the check is over the limit of 1 MiB")
        if len(self._waiting) >= _MAX_WAITING:
            raise Unavailable(
                f"{_MAX_WAITING:,} checks are already waiting", grpc.StatusCode.RESOURCE_EXHAUSTED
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
                answer.set_exception(copy(error))  # a shared error would collect every traceback
        self._waiting.clear()
        self._sent.clear()

    def _age(self) -> None:
        """Retires the stream. It runs again later, in case the last answers never come."""
        self._timer = self._loop.call_later(_LIFETIME, self._age)
        if not self._ended:
            self._retire()
            self._give_up_if_stuck()

    def _retire(self) -> None:
        """Hands unsent checks back for the next stream. Those that were sent are answered here."""
        self.retired = True
        for answer in self._waiting:
            if not answer.done():
                answer.set_result(None)
        self._waiting.clear()
        self._wake.set()

    def _give_up_if_stuck(self) -> None:
        """Ends the stream if its oldest message is overdue and nobody waits for any that was sent.

        Answers come in order, so one that never comes would hold up all later checks.
        """
        if self._ended or not self._sent or self._loop.time() - self._sent[0][0] <= self._timeout:
            return
        if all(a.done() for _, answers in reversed(self._sent) for a in reversed(answers)):
            self._retire()
            self.end(Unavailable("the service stopped answering"))

    def _take(self) -> pb.BatchCheckInvokeRequest:
        """Moves as many waiting checks as fit into a message, and records them as sent."""
        answers, requests, room = [], [], _MAX_BYTES
        for answer, (request, size) in islice(self._waiting.items(), _MAX_CHECKS):
            if (room := room - size) < 0:
                break
            answers.append(answer)
            requests.append(request)
        for answer in answers:
            del self._waiting[answer]
        self._sent.append((self._loop.time(), answers))
        return pb.BatchCheckInvokeRequest(checks=requests)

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
        """Returns the real reason why the stream failed with INTERNAL, if it can be found.

        gRPC reports INTERNAL when a write meets a stream that the service has ended, as it does for
        a wrong token. So this opens another stream, writes nothing, and reads its status.
        """
        self._call = self._open()
        try:
            async with asyncio.timeout(self._timeout):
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
        """Gives each answer to its check until the stream ends, and returns why it ended."""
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

"""Runs one call on the upstream, and carries its questions to the caller and the answers back.

Before 2026-07-28 a server asks in the middle of a call. Since then it ends the call as
`input_required`, and the client calls again with the answers. Either side may speak either way.
"""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace

from mcp import MCPError
from mcp.types import INVALID_PARAMS
from mcp.types.methods import is_input_required

from rolegate.mcp.guard.confirmation import ANSWER_WITHIN
from rolegate.mcp.guard.lists import Wire
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.seat import Paused, Seat
from rolegate.mcp.proxy.upstream.inbox import Inbox, Notice, Question
from rolegate.mcp.proxy.upstream.link import Request
from rolegate.mcp.proxy.upstream.repair import asks_validly, mended
from rolegate.mcp.proxy.upstream.source import UpstreamError

_MOST_ROUNDS = 100
_PAUSED = "paused by rolegate "  # how the `requestState` of a paused call begins
_KEY = "question"


class RelayedCall:
    def __init__(self, seat: Seat, downstream: Downstream, request: Request) -> None:
        self._seat = seat
        self._downstream = downstream
        self._request = request

    async def run(self, answers: Wire | None, state: str | None) -> Wire:
        """The guard has checked the call, and the SDK that `state` is for this call and caller."""
        self._seat.last_check = self._request.check
        answers = answers and {key: self._downstream.screened(a) for key, a in answers.items()}
        if state is not None and state.startswith(_PAUSED):
            result = await self._resume(state, (answers or {}).get(_KEY))
        else:
            result = await self._ask(answers, state)
        for _ in range(_MOST_ROUNDS):
            if not is_input_required(result):
                return mended(self._request.method, self._downstream.version, result)
            if not asks_validly(result):
                raise UpstreamError("answered wrongly", "its request for input is not valid")
            if self._downstream.modern:
                return result
            result = await self._next_round(result)
        raise UpstreamError(f"still asked for input after {_MOST_ROUNDS} rounds")

    async def _ask(self, answers: Wire | None, state: str | None) -> Wire:
        upstream, request = self._seat.upstream, self._request
        resumed = {"inputResponses": answers, "requestState": state}
        params = request.params | {k: v for k, v in resumed.items() if v is not None}
        if self._seat.private and self._downstream.log_level:
            await self._set_log_level(self._downstream.log_level)
        return await upstream.ask(replace(request, params=params), self._follow)

    async def _set_log_level(self, level: str) -> None:
        """Before 2026-07-28 it belongs to the connection, which may be a new one."""
        link = await self._seat.upstream.ready(self._request)
        if not link.modern and link.log_level != level and link.offers("logging"):
            link.log_level = level
            with suppress(MCPError):
                await self._seat.upstream.ask(Request("logging/setLevel", {"level": level}))
            await self._check_again()

    async def _next_round(self, result: Wire) -> Wire:
        questions = result.get("inputRequests") or {}
        answers = {
            key: await self._downstream.ask(question["method"], question.get("params") or {})
            for key, question in questions.items()
        }
        if not questions:  # it only wants to be called again
            await asyncio.sleep(0.25)
        await self._check_again()
        try:
            return await self._ask(answers or None, result.get("requestState"))
        except UpstreamError as error:  # to this caller it is one call, and part of it has run
            raise UpstreamError(error.what, error.why) from None

    async def _follow(self, inbox: Inbox) -> Wire:
        try:
            while not isinstance(item := await inbox.next(), dict):
                if isinstance(item, Notice):
                    await self._downstream.tell(item)
                elif not self._may_relay(item):
                    item.decline(f"The client does not support {item.method[:80]}")
                elif not self._downstream.modern:
                    item.ask(self._downstream.ask(item.method, item.params))
                elif asks_validly(_input_required(item)):
                    return self._pause(inbox, item)
                else:
                    item.decline("The request is not valid")
            return item
        finally:
            if not inbox.paused:
                inbox.close()

    def _may_relay(self, question: Question) -> bool:
        # An older server keeps the roots that it is given, for everyone who shares it.
        lasts = question.method == "roots/list" and not self._seat.private
        return self._downstream.can_answer(question.method) and not lasts

    def _pause(self, inbox: Inbox, question: Question) -> Wire:
        state = _PAUSED + secrets.token_urlsafe(16)

        def expire() -> None:
            del self._seat.paused[state]
            question.decline("The client gave no answer")
            inbox.close()

        expiry = asyncio.get_running_loop().call_later(ANSWER_WITHIN, expire)
        self._seat.paused[state] = Paused(inbox, question, expiry)
        inbox.paused = True
        return _input_required(question) | {"requestState": state}

    async def _resume(self, state: str, answer: Wire | None) -> Wire:
        if (paused := self._seat.paused.pop(state, None)) is None:  # and it must not run twice
            raise MCPError(INVALID_PARAMS, "Invalid or expired requestState")
        paused.expiry.cancel()
        inbox, question = paused.inbox, paused.question
        inbox.paused, inbox.check = False, self._request.check
        if answer is None:
            return self._pause(inbox, question)
        question.ask(_given(answer))
        return await self._follow(inbox)

    async def _check_again(self) -> None:
        if self._request.check:
            await self._request.check()


def _input_required(question: Question) -> Wire:
    params = {key: value for key, value in question.params.items() if key != "_meta"}
    asked = {"method": question.method, "params": params}
    return {"resultType": "input_required", "inputRequests": {_KEY: asked}}


async def _given(answer: Wire) -> Wire:
    return answer

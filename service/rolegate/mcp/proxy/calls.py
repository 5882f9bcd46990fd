"""Runs one call on the upstream, and relays its input requests and the client's answers.

Before revision 2026-07-28, a server requests input in the middle of a call. From that revision on,
it returns `input_required`, and the client repeats the call with the answers. The client and the
upstream may speak different revisions, so this module translates in both directions.
"""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace

from mcp import MCPError
from mcp.types import INVALID_PARAMS
from mcp.types.methods import is_input_required

from rolegate.mcp.guard.confirmation import ANSWER_WITHIN
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.caller_session import CallerSession, PausedCall
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.messages import InputRequest, MessageQueue, Notification
from rolegate.mcp.proxy.upstream.repair import is_valid_input_request, repaired
from rolegate.mcp.proxy.upstream.settings import UpstreamError

_MOST_ROUNDS = 100
_PAUSED = "paused by rolegate "  # how the `requestState` of a paused call begins
_KEY = "question"


class RelayedCall:
    def __init__(self, session: CallerSession, downstream: Downstream, request: Request) -> None:
        self._session = session
        self._downstream = downstream
        self._request = request

    async def run(self, answers: Json | None, state: str | None) -> Json:
        """Returns the call's result, or an `input_required` result for a modern client.

        The guard has checked the call, and the SDK has verified that `state` belongs to it.
        """
        self._session.last_check = self._request.check
        answers = answers and {key: self._downstream.filter_roots(a) for key, a in answers.items()}
        if state is not None and state.startswith(_PAUSED):
            result = await self._resume(state, (answers or {}).get(_KEY))
        else:
            result = await self._ask(answers, state)
        for _ in range(_MOST_ROUNDS):
            if not is_input_required(result):
                return repaired(self._request.method, self._downstream.version, result)
            if not is_valid_input_request(result):
                raise UpstreamError("answered wrongly", "its request for input is not valid")
            if self._downstream.modern:
                return result
            result = await self._next_round(result)
        raise UpstreamError(f"still asked for input after {_MOST_ROUNDS} rounds")

    async def _ask(self, answers: Json | None, state: str | None) -> Json:
        upstream, request = self._session.upstream, self._request
        resumed = {"inputResponses": answers, "requestState": state}
        params = request.params | {k: v for k, v in resumed.items() if v is not None}
        if self._session.private and self._downstream.log_level:
            await self._set_log_level(self._downstream.log_level)
        return await upstream.ask(replace(request, params=params), self._follow)

    async def _set_log_level(self, level: str) -> None:
        """Sets the level on an older upstream, where it is a setting of the connection."""
        connection = await self._session.upstream.ready(self._request)
        if not connection.modern and connection.log_level != level and connection.offers("logging"):
            connection.log_level = level
            with suppress(MCPError):
                await self._session.upstream.ask(Request("logging/setLevel", {"level": level}))
            await self._check_again()

    async def _next_round(self, result: Json) -> Json:
        """Asks an older client a modern upstream's questions, and repeats the call with answers."""
        requests = result.get("inputRequests") or {}
        answers = {
            key: await self._downstream.ask(request["method"], request.get("params") or {})
            for key, request in requests.items()
        }
        if not requests:  # the upstream only wants to be polled
            await asyncio.sleep(0.25)
        await self._check_again()
        try:
            return await self._ask(answers or None, result.get("requestState"))
        except UpstreamError as error:  # the first round ran, so drop `sent=False`
            raise UpstreamError(error.what, error.why) from None

    async def _follow(self, queue: MessageQueue) -> Json:
        """Relays the upstream's messages until the call ends, or pauses for an answer."""
        try:
            while not isinstance(item := await queue.next(), dict):
                if isinstance(item, Notification):
                    await self._downstream.tell(item)
                elif not self._may_relay(item):
                    item.decline(f"The client does not support {item.method[:80]}")
                elif not self._downstream.modern:
                    item.ask(self._downstream.ask(item.method, item.params))
                elif is_valid_input_request(_input_required(item)):
                    return self._pause(queue, item)
                else:
                    item.decline("The request is not valid")
            return item
        finally:
            if not queue.paused:
                queue.close()

    def _may_relay(self, input_request: InputRequest) -> bool:
        # An older server remembers roots, so a shared one would apply them to every caller.
        lasts = input_request.method == "roots/list" and not self._session.private
        return self._downstream.can_answer(input_request.method) and not lasts

    def _pause(self, queue: MessageQueue, input_request: InputRequest) -> Json:
        """Keeps an older upstream's call open while a modern client fetches the answer."""
        state = _PAUSED + secrets.token_urlsafe(16)

        def expire() -> None:
            del self._session.paused[state]
            input_request.decline("The client gave no answer")
            queue.close()

        expiry = asyncio.get_running_loop().call_later(ANSWER_WITHIN, expire)
        self._session.paused[state] = PausedCall(queue, input_request, expiry)
        queue.paused = True
        return _input_required(input_request) | {"requestState": state}

    async def _resume(self, state: str, answer: Json | None) -> Json:
        # If the paused call is gone, starting it afresh would run it twice.
        if (paused := self._session.paused.pop(state, None)) is None:
            raise MCPError(INVALID_PARAMS, "Invalid or expired requestState")
        paused.expiry.cancel()
        queue, input_request = paused.queue, paused.input_request
        queue.paused, queue.check = False, self._request.check
        if answer is None:
            return self._pause(queue, input_request)
        input_request.ask(_given(answer))
        return await self._follow(queue)

    async def _check_again(self) -> None:
        if self._request.check:
            await self._request.check()


def _input_required(input_request: InputRequest) -> Json:
    params = {key: value for key, value in input_request.params.items() if key != "_meta"}
    asked = {"method": input_request.method, "params": params}
    return {"resultType": "input_required", "inputRequests": {_KEY: asked}}


async def _given(answer: Json) -> Json:
    return answer

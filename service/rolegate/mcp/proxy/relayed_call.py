"""Runs one checked call on an upstream, and relays what it and the client say meanwhile."""

import asyncio
import secrets
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, replace

from mcp import MCPError, types
from mcp.types.methods import serialize_server_result

from rolegate.mcp._failures import refused
from rolegate.mcp._time_shares import wait_for_turn
from rolegate.mcp.guard.confirmation import ANSWER_WITHIN, REQUIRED
from rolegate.mcp.guard.protocol import Context, Json
from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.errors import URL_NEEDED, as_input_required
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.messages import (
    Check,
    ErrorResponse,
    InputRequest,
    MessageQueue,
    Notification,
)
from rolegate.mcp.proxy.upstream.repair import fitted, is_valid_input_request
from rolegate.mcp.proxy.upstream.settings import UpstreamError

_MOST_ROUNDS = 100
_PAUSED = "paused by rolegate "  # how the `requestState` of a paused call begins
_KEY = "question"


@dataclass(slots=True)
class RelayedCall:
    """Translates input requests between the client's protocol revision and the upstream's.

    Before revision 2026-07-28, a server requests input in the middle of a call. From that revision
    on, it returns `input_required`, and the client repeats the call with the answers.
    """

    ctx: Context
    session: CallerSession
    downstream: Downstream
    request: Request
    check: Check  # checks the call again after a wait
    level: str | None  # of the log messages that the client has asked for

    async def run(self, answers: Json | None, state: str | None) -> Json:
        """Returns the call's result, or an `input_required` result for a modern client.

        The guard has checked the call, and the SDK has verified that `state` belongs to it.
        """
        self.session.last_check = self.check
        answers = answers and {key: self.downstream.filter_roots(a) for key, a in answers.items()}
        try:
            if state is not None and state.startswith(_PAUSED):
                result = await self._resume(state, (answers or {}).get(_KEY))
            else:
                if self.level and self.session.private:
                    await self._set_log_level(self.level)
                result = await self._ask(answers and _for_upstream(answers), state)
        except ErrorResponse as error:
            asking = self.downstream.modern and as_input_required(error, self.request.capabilities)
            if not asking:
                raise
            result = asking
        rounds = 0
        while result.get("resultType") == "input_required":
            if (rounds := rounds + 1) > _MOST_ROUNDS:
                raise UpstreamError(f"still asked for input after {_MOST_ROUNDS} rounds")
            if not is_valid_input_request(result):
                raise UpstreamError("answered wrongly", "its request for input is not valid")
            if self.downstream.modern:
                return serialize_server_result(self.request.method, self.downstream.version, result)
            result = await self._next_round(result)
        return fitted(self.request.method, self.downstream.version, result)

    def _ask(self, answers: Json | None, state: str | None) -> Awaitable[Json]:
        request = self.request
        if answers is not None or state is not None:
            resumed = {"inputResponses": answers, "requestState": state}
            given = {key: value for key, value in resumed.items() if value is not None}
            request = replace(request, params=request.params | given)
        return self.session.upstream.ask(request, self._follow)

    async def _set_log_level(self, level: str) -> None:
        """Sets the level on an older upstream, where it is a setting of the connection."""
        connection = await self.session.upstream.ready(self.request)
        if not connection.modern and connection.log_level != level and connection.offers("logging"):
            connection.log_level = level
            with suppress(MCPError):
                await self.session.upstream.ask(Request("logging/setLevel", {"level": level}))
            await self.check()

    async def _next_round(self, result: Json) -> Json:
        """Asks an older client a modern upstream's questions, and repeats the call with answers."""
        requests = result.get("inputRequests") or {}
        answers = {
            key: await self.downstream.ask(request["method"], _for_older_client(request), self.ctx)
            for key, request in requests.items()
        }
        if not requests:  # the upstream only wants to be polled
            await asyncio.sleep(0.25)
        await self.check()
        try:
            return await self._ask(answers or None, result.get("requestState"))
        except UpstreamError as error:  # the first round ran, so drop `sent=False`
            raise UpstreamError(error.what, error.why) from None

    async def _follow(self, queue: MessageQueue) -> Json:
        """Relays the upstream's messages until the call ends, or pauses for an answer."""
        try:
            while not isinstance(item := await queue.next(), dict):
                if isinstance(item, Notification):
                    await wait_for_turn()
                    await self.downstream.tell(item, self.ctx)
                elif not self._may_relay(item):
                    item.decline(f"The client does not support {item.method[:80]}")
                elif not self.downstream.modern:
                    item.ask(self.downstream.ask(item.method, item.params, self.ctx))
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
        would_leak = input_request.method == "roots/list" and not self.session.private
        return self.downstream.can_answer(input_request.method) and not would_leak

    def _pause(self, queue: MessageQueue, input_request: InputRequest) -> Json:
        """Keeps an older upstream's call open while a modern client fetches the answer."""
        state = _PAUSED + secrets.token_urlsafe(16)

        def expire() -> None:
            del self.session.paused[state]
            input_request.decline("The client gave no answer")
            queue.close()

        expiry = asyncio.get_running_loop().call_later(ANSWER_WITHIN, expire)
        self.session.paused[state] = queue, input_request, expiry
        queue.paused = True
        return _input_required(input_request) | {"requestState": state}

    async def _resume(self, state: str, answer: Json | None) -> Json:
        require_resumable(self.session, state)
        queue, input_request, expiry = self.session.paused.pop(state)
        expiry.cancel()
        queue.paused, queue.check = False, self.check
        if answer is None:
            return self._pause(queue, input_request)
        input_request.ask(_given(answer))
        return await self._follow(queue)


def require_resumable(session: CallerSession, state: str | None) -> None:
    """Raises if a state is for a paused call that is gone. Starting afresh would run it twice."""
    if state is not None and state.startswith(_PAUSED) and state not in session.paused:
        raise MCPError(types.INVALID_PARAMS, "Invalid or expired requestState")


def _for_upstream(answers: Json) -> Json | None:
    """Drops the answers to questions made from an error. Raises Refused if one is not a yes."""
    if not (ours := [answer for key, answer in answers.items() if key.startswith(URL_NEEDED)]):
        return answers
    if any(answer.get("action") != "accept" for answer in ours):
        raise refused(REQUIRED, "the person did not agree to open the link that the server needs")
    return None


def _for_older_client(request: Json) -> Json:
    """Returns an input request's params. Before 2026-07-28, a URL to open needs an id."""
    params: Json = request.get("params") or {}
    if params.get("mode") == "url":
        return {"elicitationId": secrets.token_urlsafe(16)} | params
    return params


def _input_required(input_request: InputRequest) -> Json:
    params = {key: value for key, value in input_request.params.items() if key != "_meta"}
    asked = {"method": input_request.method, "params": params}
    return {"resultType": "input_required", "inputRequests": {_KEY: asked}}


async def _given(answer: Json) -> Json:
    return answer

"""The MCP endpoint: Streamable HTTP in both protocol revisions, for callers who have a token."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection
from functools import lru_cache
from time import monotonic

from mcp import MCPError, types
from mcp.shared import inbound
from mcp.types.methods import validate_client_request
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_MODERN_VERSION
from pydantic import ValidationError
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from rolegate.client import RolegateError
from rolegate.mcp._failures import Failure, Refused, undecided
from rolegate.mcp.guard.lists import OWN_TOOLS
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.metrics import Metrics
from rolegate.mcp.proxy.transport import wire
from rolegate.mcp.proxy.transport.exchange import Exchange, Share
from rolegate.mcp.proxy.transport.session import Call, Cancelled, Handle, envelope_of
from rolegate.mcp.proxy.transport.sessions import HttpSession, Sessions
from rolegate.mcp.proxy.transport.tokens import Bearer, PathParams, Tokens, Verify
from rolegate.mcp.proxy.transport.wire import Message, Rejected
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE

Challenge = Callable[[PathParams], Awaitable[str]]

KEEP_ALIVE_SECONDS = 15.0
_MESSAGES_PER_SHARE = 4  # a person's requests and unread output may hold this many of the largest
_METHODS = "GET, POST, DELETE"
_EXPOSED = (b"access-control-expose-headers", b"Mcp-Session-Id, WWW-Authenticate, Retry-After")
# These mean HTTP 400 only for a malformed envelope, since servers use them for any failure.
_GENERIC_CODES = (types.PARSE_ERROR, types.INVALID_REQUEST, types.INVALID_PARAMS)


class _Unauthenticated(Exception):
    """The request has no valid token."""


class McpEndpoint:
    """An ASGI app for any route. A session is bound to its credential and its `path_params`.

    `verify(token, path_params)` returns None for a bad token (401). It may raise Refused (403),
    RolegateError or Undecided for an outage (503), or Rejected. Its answer is remembered for a few
    seconds, but only for tool calls that the guard then allows.

    `challenge(path_params)` returns a 401's WWW-Authenticate, such as `Bearer resource_metadata=…`.
    `origins` are those from which a browser may call, the endpoint's own included. Host is not
    checked: balancers rewrite it, and a page that rebinds its DNS name has no token.
    """

    def __init__(
        self,
        handle: Handle,
        verify: Verify,
        *,
        challenge: Challenge | None = None,
        origins: Collection[str] = (),
        metrics: Metrics | None = None,
        largest_message: int = 32 * MEBIBYTE,
    ) -> None:
        self.origins = origins
        self._metrics = metrics or Metrics()
        self._handle = self._metrics.counting(handle)
        self._tokens = Tokens(verify)
        self._challenge = challenge
        self._largest = largest_message
        self._sessions = Sessions()
        self._shares: dict[str, Share] = {}
        self._timer: asyncio.TimerHandle | None = None

    def forget_tokens(self) -> None:
        """Has every token verified again, for when `verify` has changed."""
        self._tokens.forget_expired(math.inf)

    def end_streams(self) -> None:
        """Ends the GET streams at shutdown. They would otherwise stay open for ever."""
        for session in self._sessions:
            session.end_stream()

    async def aclose(self) -> None:
        """Ends every session."""
        if self._timer:
            self._timer.cancel()
        await self._sessions.aclose()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("path_params", {})
        headers = {n.decode("latin-1"): value.decode("latin-1") for n, value in scope["headers"]}
        exchange = Exchange(scope, receive, send, self._metrics)
        try:
            await self._respond(exchange, headers)
        finally:
            exchange.close()
            if exchange.share:
                exchange.share.remove(exchange)

    async def _respond(self, exchange: Exchange, headers: dict[str, str]) -> None:
        scope, message = exchange.scope, None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token if scheme.lower() == "bearer" else ""
        try:
            try:
                # 1. Find out who is calling, before reading what they send.
                if "origin" in headers and await self._answer_preflight(exchange, headers):
                    return
                is_post = scope["method"] == "POST"
                recalled = self._tokens.recall(token, scope["path_params"]) if is_post else None
                bearer = recalled or await self._verify(token, scope)
                self._admit(exchange, bearer.person)
                if not is_post:
                    await self._get_or_delete(exchange, headers, bearer)
                    return
                # 2. Read the message. Only a call that the guard checks may skip verification.
                message = await self._read(exchange, headers)
                if recalled and not _is_checked_call(message):
                    recalled, bearer = None, await self._verify(token, scope)
                # 3. Answer it. If the guard did not allow the call, the token may be why.
                scope["user"] = bearer.user
                status, reply = await self._post(exchange, headers, bearer, message)
                if recalled and reply and _was_not_allowed(reply) and not exchange.streaming:
                    await self._verify(token, scope)
                await exchange.respond(status, reply)
            except _Unauthenticated:
                await self._ask_to_sign_in(exchange, sent_token=bool(token))
        except Cancelled:
            exchange.start_stream()  # a response without an answer cannot be JSON
            await exchange.respond(200)
        except (Rejected, Failure, RolegateError) as cause:
            error = _as_rejected(cause)
            reply = wire.error_reply(message.id if message else error.request_id, error)
            await exchange.respond(error.status, reply, error.headers)

    async def _answer_preflight(self, exchange: Exchange, headers: dict[str, str]) -> bool:
        """Applies CORS to a browser's request, and returns whether that has answered it."""
        if headers["origin"] not in self.origins:
            raise Rejected(403, "Requests from this origin are not allowed")
        allowed = (b"access-control-allow-origin", headers["origin"].encode())
        exchange.headers += [allowed, (b"vary", b"Origin"), _EXPOSED]
        if exchange.scope["method"] != "OPTIONS":
            return False
        preflight = {"access-control-allow-methods": _METHODS, "access-control-max-age": "600"}
        # Each tool can have Mcp-Param-… headers of its own.
        preflight["access-control-allow-headers"] = headers.get(
            "access-control-request-headers", ""
        )
        await exchange.respond(200, None, preflight)
        return True

    async def _verify(self, token: str, scope: Scope) -> Bearer:
        if not (token and (bearer := await self._tokens.verify(token, scope["path_params"]))):
            raise _Unauthenticated
        return bearer

    async def _ask_to_sign_in(self, exchange: Exchange, *, sent_token: bool) -> None:
        params = exchange.scope["path_params"]
        challenge = await self._challenge(params) if self._challenge else 'Bearer realm="mcp"'
        body = {"error": "invalid_token", "error_description": "Authentication required"}
        if sent_token:  # otherwise the challenge reports no error (RFC 6750, 3.1)
            scheme, _, rest = challenge.partition(" ")
            parts = [f'{name}="{value}"' for name, value in body.items()]
            challenge = f"{scheme} {', '.join([*parts, rest] if rest else parts)}"
        await exchange.respond(401, body, {"www-authenticate": challenge})

    def _admit(self, exchange: Exchange, person: str) -> None:
        if (share := self._shares.get(person)) is None:
            share = self._shares[person] = Share(self._largest * _MESSAGES_PER_SHARE)
        exchange.share = share
        share.add(exchange)
        if self._timer is None:
            self._tick()

    def _tick(self) -> None:
        """Does all timed work, so that no request needs a timer. It stops when there is none."""
        now, pause = monotonic(), KEEP_ALIVE_SECONDS / 5
        self._shares = {person: share for person, share in self._shares.items() if share.held}
        for exchange in [each for share in self._shares.values() for each in share.held]:
            if now + pause > exchange.silent_since + KEEP_ALIVE_SECONDS:
                exchange.keep_alive()
        self._sessions.end_idle(now)
        self._tokens.forget_expired(now)
        has_work = self._shares or self._sessions
        self._timer = asyncio.get_running_loop().call_later(pause, self._tick) if has_work else None

    async def _read(self, exchange: Exchange, headers: dict[str, str]) -> Message:
        if _accepted(headers.get("accept", "")) != (True, True):
            raise Rejected(406, "Accept must list both application/json and text/event-stream")
        if not headers.get("content-type", "").lower().startswith("application/json"):
            raise Rejected(415, "Content-Type must be application/json")
        return wire.parse(await exchange.read(headers.get("content-length", ""), self._largest))

    async def _post(
        self, exchange: Exchange, headers: dict[str, str], bearer: Bearer, message: Message
    ) -> tuple[int, Json | None]:
        """Returns the status and body of the response."""
        request, modern = Request(exchange.scope), _is_modern(headers)
        if message.id is None or message.method is None:
            if modern:
                _check_modern_notification(message, headers)
            else:
                await self._session(headers, bearer).take(message, request)
            return 202, None
        try:
            if modern:
                if len(headers) < len(exchange.scope["headers"]):
                    _refuse_repeated_headers(request)
                connection, call = envelope_of(message, headers), Call(exchange, None)
                result = await exchange.begin(call).run(self._handle, message, connection, request)
            elif message.method == "initialize":
                result = await self._initialize(exchange, bearer, message, request)
            else:
                session = self._session(headers, bearer)
                exchange.ends_with_connection = False
                call = exchange.begin(Call(exchange, session))
                result = await session.answer(call, message, request)
        except (Rejected, Cancelled):
            raise
        except Exception as error:
            reply = wire.error_reply(message.id, error)
            return _modern_status(reply["error"]["code"], message) if modern else 200, reply
        return 200, {"jsonrpc": "2.0", "id": message.id, "result": result}

    async def _initialize(
        self, exchange: Exchange, bearer: Bearer, message: Message, request: Request
    ) -> Json:
        session = HttpSession(self._handle, bearer.person, bearer.owner)
        exchange.headers.append((b"mcp-session-id", session.id.encode()))  # a stream may start
        try:
            result = await session.answer(exchange.begin(Call(exchange, session)), message, request)
        except BaseException:
            exchange.headers.pop()
            self._sessions.end(session)
            raise
        self._sessions.add(session)
        return result

    async def _get_or_delete(
        self, exchange: Exchange, headers: dict[str, str], bearer: Bearer
    ) -> None:
        method = exchange.scope["method"]
        if (modern := _is_modern(headers)) or method not in ("GET", "DELETE"):
            raise Rejected(
                405, "Method not allowed", headers={"allow": "POST" if modern else _METHODS}
            )
        session = self._session(headers, bearer)
        if method == "DELETE":
            self._sessions.end(session)
        elif _accepted(headers.get("accept", ""))[1]:
            await session.listen(exchange)
        else:
            raise Rejected(406, "Accept must list text/event-stream")
        await exchange.respond(200)

    def _session(self, headers: dict[str, str], bearer: Bearer) -> HttpSession:
        if not (session_id := headers.get("mcp-session-id")):
            raise Rejected(400, "Mcp-Session-Id is missing: send initialize first")
        if not (session := self._sessions.find(session_id, bearer.person, bearer.owner)):
            raise Rejected(404, "Session not found")
        return session


def _is_modern(headers: dict[str, str]) -> bool:
    """An unknown version counts as modern, whose error lists the supported ones."""
    version = headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER)
    return version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS


@lru_cache(64)
def _accepted(accept: str) -> tuple[bool, bool]:
    """Returns whether an Accept header allows JSON, and whether it allows an event stream."""
    listed = {each.partition(";")[0].strip() for each in accept.lower().split(",")}
    json = listed & {"*/*", "application/*", "application/json"}
    return bool(json), bool(listed & {"*/*", "text/*", "text/event-stream"})


def _is_checked_call(message: Message) -> bool:
    is_call = message.method == "tools/call" and message.id is not None
    name = (message.params or {}).get("name")
    return is_call and isinstance(name, str) and name not in OWN_TOOLS


def _was_not_allowed(reply: Json) -> bool:
    """Returns whether the guard refused a tool call, or could not check it."""
    result = reply.get("result", {})
    match result.get("isError") and result.get("_meta"):
        case {"rolegate/refusal": _}:
            return True
        case {"rolegate/error": {"code": code}}:
            return bool(code != "upstream_unavailable")  # that call was allowed, and may have run
    return False


def _as_rejected(cause: MCPError | RolegateError) -> Rejected:
    if isinstance(cause, Rejected):
        return cause
    error = undecided(cause) if isinstance(cause, RolegateError) else cause
    if isinstance(error, Refused):
        return Rejected(403, error.message, error.code, error.data)
    return Rejected(503, error.message, error.code, error.data, headers={"retry-after": "1"})


def _refuse_repeated_headers(request: Request) -> None:
    """A balancer that routes by one copy of a header must not disagree with the proxy."""
    if name := inbound.find_duplicated_routing_header(request.headers.items()):
        raise Rejected(400, f"{name} header appears more than once", types.HEADER_MISMATCH)


def _check_modern_notification(message: Message, headers: dict[str, str]) -> None:
    """On 2026-07-28 a client has no notifications to send over HTTP, so they are only accepted."""
    if message.method is None:
        raise Rejected(400, "The body must be a request or a notification")
    version = headers[inbound.MCP_PROTOCOL_VERSION_HEADER]
    if unsupported := inbound.unsupported_protocol_version_rejection(version):
        raise Rejected(400, unsupported.message, unsupported.code, unsupported.data)


def _modern_status(code: int, message: Message) -> int:
    if code not in _GENERIC_CODES:
        return inbound.ERROR_CODE_HTTP_STATUS.get(code, 200)
    try:  # this method has no params but the envelope
        validate_client_request("server/discover", LATEST_MODERN_VERSION, message.params)
    except ValidationError:
        return 400
    return 200

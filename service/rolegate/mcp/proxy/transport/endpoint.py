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
from starlette.datastructures import Headers

from rolegate.client import RolegateError
from rolegate.common.brake import bad_token_brake
from rolegate.common.http_server import header_pairs
from rolegate.mcp._failures import Failure, Refused, undecided
from rolegate.mcp._time_shares import TimeShares
from rolegate.mcp.guard.lists import OWN_TOOLS
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.metrics import Metrics, failure_code
from rolegate.mcp.proxy.transport import wire
from rolegate.mcp.proxy.transport.exchange import LARGE, Exchange, Share
from rolegate.mcp.proxy.transport.session import Call, Cancelled, Handle, envelope_of
from rolegate.mcp.proxy.transport.sessions import HttpSession, Sessions
from rolegate.mcp.proxy.transport.tokens import Bearer, PathParams, Tokens, Verify, token_in
from rolegate.mcp.proxy.transport.wire import Message, Rejected
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE

Challenge = Callable[[PathParams], Awaitable[str]]

KEEP_ALIVE_SECONDS = 15.0
_MESSAGES_PER_SHARE = 4  # a person's requests and unread output may hold this many of the largest
_METHODS = "GET, POST, DELETE"
_EXPOSED = {"access-control-expose-headers": "Mcp-Session-Id, WWW-Authenticate, Retry-After"}
_VERSION = inbound.MCP_PROTOCOL_VERSION_HEADER
_OLDER = (None, *HANDSHAKE_PROTOCOL_VERSIONS)  # an unknown one gets the modern error, with a list
_NO_TOKEN = {"error": "invalid_token", "error_description": "Authentication required"}
# These mean HTTP 400 only for a malformed envelope, since servers use them for any failure.
_GENERIC_CODES = (types.PARSE_ERROR, types.INVALID_REQUEST, types.INVALID_PARAMS)


class _Unauthenticated(Exception):
    """The request has no valid token."""


class McpEndpoint:
    """Serves any direct route. A session is bound to its credential and its `path_params`.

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
        self.origins, self.largest_message = origins, largest_message
        self._time_shares = TimeShares()
        self._metrics = metrics or Metrics()
        self._handle = handle
        self._tokens = Tokens(verify)
        self._challenge = challenge
        self._strangers = bad_token_brake()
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

    async def serve(self, exchange: Exchange) -> None:
        """Answers one HTTP request."""
        exchange.meter = self._time_shares.meter()
        try:
            try:
                status, reply = await self._answer(exchange)
            except Exception as error:
                status, reply = _response_to(error, exchange)
                if exchange.meter.person is None and 401 < status < 500:  # it has had no turn
                    await self._strangers.wait()
            self._metrics.responses[200 if exchange.streaming else status] += 1
            if exchange.respond(status, reply):
                await exchange.finish()
        except BaseException:
            exchange.connection.transport.abort()
            raise
        finally:
            exchange.body.clear()
            if exchange.share:
                exchange.share.remove(exchange)
        if not exchange.disconnected:
            exchange.connection.on_response_complete()

    async def _answer(self, exchange: Exchange) -> tuple[int, Json | None]:
        """Returns the status and body of the response."""
        # 1. Find out who is calling, before reading what they send.
        headers, route = exchange.headers, exchange.route
        if "origin" in headers and self._apply_cors(exchange):
            return 200, None
        if exchange.method != b"POST":
            return await self._get_or_delete(exchange)
        token = headers.get("authorization", ""), route.path_params
        recalled = self._tokens.recall(*token) or await self._tokens.recall_soon(*token)
        bearer = recalled or await self._verify(exchange)
        (self._shares.get(bearer.person) or self._new_share(bearer.person)).add(exchange)
        # 2. Read the message. A client has only so long to send it, so any wait comes afterwards.
        version = headers.get(_VERSION)
        modern = _is_modern(headers.get("accept"), headers.get("content-type"), version)
        if exchange.more_body or len(exchange.body) > LARGE:
            await exchange.read(self.largest_message)
        if turn := exchange.meter.arrive(bearer.person):
            await exchange.wait_for(turn)
            recalled = await self._tokens.recall_soon(*token)
            bearer = recalled or await self._verify(exchange)
        request_id, method, params, _ = message = wire.parse(bytes(exchange.body))
        exchange.request_id = request_id
        exchange.body.clear()
        # Only a call that the guard checks may skip verification.
        name = params.get("name") if params and method == "tools/call" else None
        if recalled and (request_id is None or type(name) is not str or name in OWN_TOOLS):
            recalled, bearer = None, await self._verify(exchange)
        exchange.scope = {"user": bearer.user, "query_string": route.query_string}
        exchange.path_params = route.path_params
        if request_id is None or method is None:
            return await self._take(exchange, bearer, message, modern=modern)
        if exchange.disconnected:
            raise Cancelled
        # 3. Answer it.
        session, outcome = None, "error"
        if modern:
            if len(exchange.fields) > 2 * len(headers):
                _refuse_repeated_headers(exchange)
            connection = envelope_of(message, headers)
        elif method == "initialize":
            session = HttpSession(self._handle, bearer.person, bearer.owner)
        else:
            session = self._sessions.find(headers.get("mcp-session-id"), bearer)
            connection = session.connection
        exchange.call = call = Call(exchange, session)
        exchange.silent_since = started = monotonic()
        try:
            if method == "initialize" and session:
                result = await self._initialize(exchange, session, call, message)
            else:
                result = await call.run(self._handle, message, connection, exchange)
            unfinished = result.get("isError") or result.get("resultType") == "input_required"
            outcome = (unfinished and failure_code(result.get("_meta"))) or "allowed"
        except Exception as error:
            code = failure_code(error.data) if isinstance(error, MCPError) else None
            outcome = "cancelled" if call.stopped else code or "error"
            if isinstance(error, Rejected | Cancelled):
                raise
            reply = wire.error_reply(request_id, error)
            return _modern_status(reply["error"]["code"], message) if modern else 200, reply
        finally:
            self._metrics.count_request(method, outcome, monotonic() - started)
        if unfinished and recalled and _was_not_allowed(result) and not exchange.streaming:
            await self._verify(exchange)  # the token may be why
        return 200, {"jsonrpc": "2.0", "id": request_id, "result": result}

    def _apply_cors(self, exchange: Exchange) -> bool:
        """Adds the headers for a browser, and returns whether its request is only a preflight."""
        if (origin := exchange.headers["origin"]) not in self.origins:
            raise Rejected(403, "Requests from this origin are not allowed")
        exchange.add_headers({"access-control-allow-origin": origin, "vary": "Origin"} | _EXPOSED)
        if exchange.method != b"OPTIONS":
            return False
        preflight = {"access-control-allow-methods": _METHODS, "access-control-max-age": "600"}
        # Each tool can have Mcp-Param-… headers of its own.
        asked = exchange.headers.get("access-control-request-headers", "")
        exchange.add_headers(preflight | {"access-control-allow-headers": asked})
        return True

    async def _verify(self, exchange: Exchange) -> Bearer:
        sent, params = exchange.headers.get("authorization", ""), exchange.route.path_params
        was_good = self._tokens.recall(sent, params)
        if bearer := await self._tokens.verify(sent, params):
            return bearer
        if not was_good:
            await self._strangers.wait()
        challenge = await self._challenge(params) if self._challenge else 'Bearer realm="mcp"'
        if token_in(sent):  # otherwise the challenge reports no error (RFC 6750, 3.1)
            scheme, _, rest = challenge.partition(" ")
            parts = [f'{name}="{value}"' for name, value in _NO_TOKEN.items()]
            challenge = f"{scheme} {', '.join([*parts, rest] if rest else parts)}"
        exchange.add_headers({"www-authenticate": challenge})
        raise _Unauthenticated

    def _new_share(self, person: str) -> Share:
        share = self._shares[person] = Share(self.largest_message * _MESSAGES_PER_SHARE)
        self._timer = self._timer or asyncio.get_running_loop().call_later(
            KEEP_ALIVE_SECONDS / 5, self._tick
        )
        return share

    def _tick(self) -> None:
        """Does all timed work, so that no request needs a timer. It stops when there is none."""
        now, pause = monotonic(), KEEP_ALIVE_SECONDS / 5
        self._shares = {person: share for person, share in self._shares.items() if share.held}
        for exchange in [each for share in self._shares.values() for each in share.held]:
            if now + pause > exchange.silent_since + KEEP_ALIVE_SECONDS:
                exchange.ping()
        self._sessions.end_idle(now)
        self._tokens.forget_expired(now)
        has_work = self._shares or self._sessions
        self._timer = asyncio.get_running_loop().call_later(pause, self._tick) if has_work else None

    async def _take(
        self, exchange: Exchange, bearer: Bearer, message: Message, *, modern: bool
    ) -> tuple[int, None]:
        """Takes a notification or an answer. 2026-07-28 has none over HTTP, so it ignores them."""
        if not modern:
            session = self._sessions.find(exchange.headers.get("mcp-session-id"), bearer)
            await session.take(message, exchange)
        elif message.method is None:
            raise Rejected(400, "The body must be a request or a notification")
        elif wrong := inbound.unsupported_protocol_version_rejection(exchange.headers[_VERSION]):
            raise Rejected(400, wrong.message, wrong.code, wrong.data)
        return 202, None

    async def _initialize(
        self, exchange: Exchange, session: HttpSession, call: Call, message: Message
    ) -> Json:
        without_session = exchange.response_headers
        exchange.add_headers({"mcp-session-id": session.id})  # a stream may start
        try:
            result = await session.answer(call, message, exchange)
        except BaseException:
            exchange.response_headers = without_session
            self._sessions.end(session)
            raise
        self._sessions.add(session)
        return result

    async def _get_or_delete(self, exchange: Exchange) -> tuple[int, None]:
        bearer, headers = await self._verify(exchange), exchange.headers
        if turn := exchange.meter.arrive(bearer.person):
            await exchange.wait_for(turn)
            bearer = await self._verify(exchange)
        modern = headers.get(_VERSION) not in _OLDER
        if modern or exchange.method not in (b"GET", b"DELETE"):
            allowed = {"allow": "POST" if modern else _METHODS}
            raise Rejected(405, "Method not allowed", headers=allowed)
        session = self._sessions.find(headers.get("mcp-session-id"), bearer)
        if exchange.method == b"DELETE":
            self._sessions.end(session)
        elif _accepts(headers.get("accept"), "text/event-stream"):
            (self._shares.get(bearer.person) or self._new_share(bearer.person)).add(exchange)
            await session.listen(exchange)
        else:
            raise Rejected(406, "Accept must list text/event-stream")
        return 200, None


@lru_cache(64)
def _is_modern(accept: str | None, content_type: str | None, version: str | None) -> bool:
    """Returns whether a POST is of 2026-07-28 or later. Raises Rejected for wrong headers."""
    if not (_accepts(accept, "application/json") and _accepts(accept, "text/event-stream")):
        raise Rejected(406, "Accept must list both application/json and text/event-stream")
    if not (content_type or "").lower().startswith("application/json"):
        raise Rejected(415, "Content-Type must be application/json")
    return version not in _OLDER


def _accepts(accept: str | None, media_type: str) -> bool:
    listed = {each.partition(";")[0].strip() for each in (accept or "").lower().split(",")}
    return bool(listed & {"*/*", f"{media_type.partition('/')[0]}/*", media_type})


def _was_not_allowed(result: Json) -> bool:
    """Returns whether the guard refused a tool call, or could not check it."""
    match result.get("isError") and result.get("_meta"):
        case {"rolegate/refusal": _}:
            return True
        case {"rolegate/error": {"code": code}}:
            return bool(code != "upstream_unavailable")  # that call was allowed, and may have run
    return False


def _response_to(cause: Exception, exchange: Exchange) -> tuple[int, Json | None]:
    if isinstance(cause, _Unauthenticated):
        return 401, _NO_TOKEN
    if isinstance(cause, Cancelled):
        exchange.start_stream()  # a response without an answer cannot be JSON
        return 200, None
    error = undecided(cause) if isinstance(cause, RolegateError) else cause
    if isinstance(error, Rejected):
        exchange.add_headers(error.headers)
        named = error.request_id if exchange.request_id is None else exchange.request_id
        return error.status, wire.error_reply(named, error)
    status = 403 if isinstance(error, Refused) else 503 if isinstance(error, Failure) else 500
    exchange.add_headers({"retry-after": "1"} if status == 503 else {})
    return status, wire.error_reply(exchange.request_id, error)


def _refuse_repeated_headers(exchange: Exchange) -> None:
    """A balancer that routes by one copy of a header must not disagree with the proxy."""
    # With every copy listed, the relay refuses a repeated Mcp-Param-… header too.
    exchange.headers = Headers(raw=header_pairs(exchange.fields))  # type: ignore[assignment]
    if name := inbound.find_duplicated_routing_header(exchange.headers.items()):
        raise Rejected(400, f"{name} header appears more than once", types.HEADER_MISMATCH)


def _modern_status(code: int, message: Message) -> int:
    if code not in _GENERIC_CODES:
        return inbound.ERROR_CODE_HTTP_STATUS.get(code, 200)
    try:  # this method has no params but the envelope
        validate_client_request("server/discover", LATEST_MODERN_VERSION, message.params)
    except ValidationError:
        return 400
    return 200

"""The HTTP transport, which speaks AuthZEN and SCIM. It needs the `http` extra.

uvicorn runs on the worker's own event loop, with no framework, because one would cost more than a
decision does.
"""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from time import monotonic, perf_counter
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from jiter import from_json

from rolegate.app.application import Application
from rolegate.app.authzen.messages import Json, encoded, error_body
from rolegate.app.authzen.service import AuthzenService
from rolegate.app.context import CallContext
from rolegate.app.scim import endpoint as scim
from rolegate.common.selectors import as_float
from rolegate.common.sockets import is_loopback
from rolegate.common.text import printable
from rolegate.model import limits, names
from rolegate.model.errors import Forbidden, Malformed, NotFound, Outage, Unauthenticated
from rolegate.server.settings import Settings
from rolegate.server.telemetry.metrics import Metrics
from rolegate.server.tokens import CallerTokens, Level

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
Headers = dict[bytes, bytes]

DEADLINE = 5.0  # seconds; HTTP has no way for a caller to state one
_API, _DISCOVERY = b"/access/v1/", b"/.well-known/authzen-configuration/"
_LAYOUT = (
    "each workspace has its own endpoints, such as /WORKSPACE/access/v1/evaluation, which "
    f'{_DISCOVERY.decode()}WORKSPACE lists; write a "/" in its name as %2F'
)
_SCIM = re.compile(rb"/([^/]+)/scim/v2(/.*)?").fullmatch
# A number with 16 digits or an exponent.
_MAY_BE_ROUNDED = re.compile(rb"[:,\[]\s*+-?[0-9](?:[0-9.]{16}|[0-9.]*+[eE])").search
_HOST = re.compile(r"(?:([A-Za-z0-9._-]+)|\[([0-9A-Fa-f:.]+)\])(?::[0-9]{1,5})?").fullmatch
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}
_ALWAYS = ((b"content-type", b"application/json"), (b"cache-control", b"no-store"))


class _Endpoint(NamedTuple):
    method: str  # its label in metrics
    field: str  # its name in the discovery document
    work: Callable[[str, Json, CallContext], Awaitable[bytes]]


class _Rejected(Malformed):
    """An invalid request for which HTTP has a specific status or header."""

    def __init__(self, status: int, message: str, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class ScimRoute:
    """Answers SCIM for the service and for the gateway, on the application's event loop."""

    def __init__(self, application: Application, metrics: Metrics | None) -> None:
        self._application, self._metrics = application, metrics
        self._timer = metrics.timer("Scim") if metrics else None

    async def answer(
        self,
        scope: Message,
        receive: Receive,
        base_url: Callable[[str], str],
        segment: bytes,
        path: bytes,
    ) -> scim.Response:
        """The URL is `segment`/scim/v2`path`. `base_url` gives a workspace's URL before /scim."""
        started, headers = perf_counter(), dict(scope["headers"])
        try:
            workspace = _workspace(segment)
            request = scim.Request(
                workspace,
                f"{base_url(workspace)}/scim/v2",
                scope["method"],
                unquote(path),
                scope["query_string"].decode(errors="replace"),
                headers.get(b"authorization", b"").decode("latin-1"),
                partial(_read_body, headers, receive),
            )
            response = await self._application.scim.handle(request)
        except Exception as cause:
            error = self._application.for_caller(cause, "Scim")
            if self._metrics:
                self._metrics.failed("Scim", error.code)
            return scim.error_response(error)
        if self._timer:
            self._timer(perf_counter() - started)
        return response


class Routes:
    def __init__(
        self,
        application: Application,
        tokens: CallerTokens,
        settings: Settings,
        metrics: Metrics | None,
    ) -> None:
        self._application, self._tokens, self._metrics = application, tokens, metrics
        self._is_open = settings.policy_is_open
        self._scheme = "https" if settings.tls_cert or settings.proxy_ends_tls else "http"
        self._local_host = b"localhost"  # the last Host that was loopback, to skip parsing it
        api = AuthzenService(application.checks)
        self._endpoints = {
            b"evaluation": _Endpoint("Evaluation", "access_evaluation", api.evaluation),
            b"evaluations": _Endpoint("Evaluations", "access_evaluations", api.evaluations),
            b"search/subject": _Endpoint("SearchSubject", "search_subject", api.search_subject),
            b"search/resource": _Endpoint("SearchResource", "search_resource", api.search_resource),
            b"search/action": _Endpoint("SearchAction", "search_action", api.search_action),
        }
        self._scim = ScimRoute(application, metrics)
        methods = [endpoint.method for endpoint in self._endpoints.values()]
        self._timers = {method: metrics.timer(method) for method in methods} if metrics else {}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        prefix, _, rest = scope["raw_path"].partition(_API)
        endpoint = self._endpoints.get(rest)
        if endpoint is None and (parts := _SCIM(scope["raw_path"])):
            base_url = partial(self._base_url, headers)
            answer = self._scim.answer(scope, receive, base_url, *parts.groups(b""))
            await send_scim(await answer, send)
            return
        status, added = 200, [*_ALWAYS]
        try:
            if endpoint is None:
                body = await self._get(scope, headers)
            else:
                started = perf_counter()
                self._admit(headers)
                if scope["method"] != "POST":
                    raise _Rejected(405, "this endpoint takes POST", (b"allow", b"POST"))
                workspace, request = _workspace(prefix[1:]), await _read_json(headers, receive)
                parent = headers.get(b"traceparent", b"").decode("latin-1")
                context = CallContext(monotonic() + DEADLINE, "", parent)
                body = await endpoint.work(workspace, request, context)
                if self._timers:
                    self._timers[endpoint.method](perf_counter() - started)
        except Exception as cause:
            error = self._application.for_caller(cause, endpoint.method if endpoint else "GET")
            if self._metrics and endpoint:
                self._metrics.failed(endpoint.method, error.code)
            status = _STATUSES.get(error.code, 500)
            if isinstance(error, _Rejected):
                status, added = error.status, [*added, *error.headers]
            elif isinstance(error, Unauthenticated):
                added.append((b"www-authenticate", b'Bearer realm="rolegate"'))
            body = encoded(error_body(status, str(error)))
        body += b"\n"  # for a terminal
        added.append((b"content-length", b"%d" % len(body)))
        if b"x-request-id" in headers:
            added.append((b"x-request-id", headers[b"x-request-id"]))
        await send({"type": "http.response.start", "status": status, "headers": added})
        await send({"type": "http.response.body", "body": body})

    def _base_url(self, headers: Headers, workspace: str) -> str:
        _host(headers)
        return f"{self._scheme}://{headers[b'host'].decode()}/{quote(workspace, safe='@:+')}"

    def _admit(self, headers: Headers) -> None:
        if not self._is_open:
            sent = headers.get(b"authorization", b"").decode("latin-1")
            if self._tokens.level_of((("authorization", sent),)) is None:
                variable = Level.FRONTEND.variable
                raise Unauthenticated(f'send "Authorization: Bearer TOKEN" with {variable}')
        elif headers.get(b"host") != self._local_host:
            # This stops DNS rebinding, by which a web page could read the answers.
            if not is_loopback(_host(headers)):
                raise Forbidden(f"without {Level.FRONTEND.variable}, Host must name loopback")
            self._local_host = headers[b"host"]

    async def _get(self, scope: Message, headers: Headers) -> bytes:
        """Serves health and discovery, which need no token and reveal nothing of the policy."""
        path: bytes = scope["raw_path"]
        if path != b"/healthz" and not path.startswith(_DISCOVERY):
            raise NotFound(_LAYOUT)
        if scope["method"] not in ("GET", "HEAD"):
            raise _Rejected(405, "this endpoint takes GET", (b"allow", b"GET, HEAD"))
        if path == b"/healthz":
            monitor = self._application.monitor
            if not await monitor.poll() or monitor.outages["policy"]:
                raise Outage("nothing can be decided now; see `rolegate status`")
            return b'{"status":"serving"}'
        base = self._base_url(headers, _workspace(path.removeprefix(_DISCOVERY)))
        endpoints = {
            f"{endpoint.field}_endpoint": base + (_API + rest).decode()
            for rest, endpoint in self._endpoints.items()
        }
        return encoded({"policy_decision_point": base, **endpoints})


def _workspace(segment: bytes) -> str:
    if not segment or b"/" in segment:
        raise NotFound(_LAYOUT)
    try:
        return names.workspace(unquote(segment, errors="strict"))
    except UnicodeError:
        raise Malformed("the workspace in the path is not UTF-8") from None


def _host(headers: Headers) -> str:
    if not (parts := _HOST(headers.get(b"host", b"").decode("latin-1"))):
        raise Malformed("the Host header is not HOST or HOST:PORT")
    return parts[1] or parts[2]


async def _read_json(headers: Headers, receive: Receive) -> Json:
    if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
        raise Malformed("Content-Type must be application/json")
    if (body := await _read_body(headers, receive, limits.REQUEST_BYTES)) is None:
        raise _Rejected(413, f"the request is over the limit of {limits.REQUEST_BYTES:,} bytes")
    return _parse(body)


async def _read_body(headers: Headers, receive: Receive, limit: int) -> bytes | None:
    """Returns None, without reading on, if the body has more than `limit` bytes."""
    declared = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
    body, more = bytearray(), declared <= limit
    while more and len(body) <= limit:
        message = await receive()
        if message["type"] != "http.request":
            raise Outage("the connection was lost")
        body += message["body"]
        if not message["more_body"] and len(body) <= limit:
            return bytes(body)
    return None


async def send_scim(response: scim.Response, send: Send) -> None:
    headers = {"cache-control": "no-store", **response.headers}
    if response.body:
        headers["content-length"] = str(len(response.body))
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": pairs})
    await send({"type": "http.response.body", "body": response.body})


def _exact(text: str) -> object:
    """Reads a JSON number. One that a float would round becomes a value that no type accepts."""
    with suppress(ArithmeticError):
        if (number := as_float(Decimal(text))) is not None:
            return number
    return {"inexact number": text}


def _parse(body: bytes) -> Json:
    try:
        # Refuse repeated keys, since the front end might act on the value that we did not check.
        parsed = from_json(body, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
        if _MAY_BE_ROUNDED(body):
            parsed = json.loads(body, parse_float=_exact)
    except ValueError as error:
        raise Malformed(f"the body is not JSON: {printable(str(error), 200)}") from None
    if not isinstance(parsed, dict):
        raise Malformed("the body must be a JSON object")
    return parsed

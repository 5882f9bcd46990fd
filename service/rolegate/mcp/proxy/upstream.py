"""The server behind the proxy: one connection, made again when it is lost."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import httpx2
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from rolegate.client._channel import is_loopback
from rolegate.mcp._failures import UNDECIDED, Failure, logger
from rolegate.mcp.guard.call import check_again
from rolegate.mcp.guard.lists import Section
from rolegate.mcp.guard.subscriptions import EVENTS

_T = TypeVar("_T")

_STARTING = 120  # seconds; npx and uvx may first have to download the server
_CHANGES: dict[str, Section] = {f"notifications/{name}/list_changed": name for name in EVENTS}


class Unreachable(Exception):
    """The upstream could not be started, or does not answer as an MCP server."""


@dataclass(frozen=True)
class Source:
    """A command that speaks MCP on stdio, or else a Streamable HTTP URL with its own token."""

    command: Sequence[str] = ()
    url: str = ""
    token: str | None = field(default=None, repr=False)


@dataclass
class _Link:
    client: Client
    lost: anyio.Event
    closed: anyio.Event


class Upstream:
    """It is offered no roots, sampling or elicitation: a caller's roots could widen its reach."""

    def __init__(self, source: Source, tasks: TaskGroup) -> None:
        self.on_change: Callable[[Section], None] = lambda section: None
        self._source = source
        self._tasks = tasks
        self._link: _Link | None = None
        self._connecting = anyio.Lock()

    async def client(self) -> Client:
        return (await self._connected()).client

    async def ask(self, request: Callable[[Client], Awaitable[_T]]) -> _T:
        """A request that may have reached the upstream is never sent twice."""
        try:
            link = await self._ready()
            try:
                return await request(link.client)
            except SessionNotFoundError:  # it has restarted, and did not take the request
                link.lost.set()
                return await request((await self._ready()).client)
        except Unreachable as error:
            logger.error("%s", error)
            raise _failure("cannot be reached. Try again shortly.", retryable=True) from None
        except (ConnectionClosedError, SessionNotFoundError) as error:
            logger.error("the upstream did not answer: %s", cause(error))
            raise _failure("did not answer. The call may have run.", retryable=False) from None
        except ValidationError as error:  # which the SDK would blame on the caller's parameters
            logger.error("the upstream's answer is not MCP: %s", cause(error))
            raise _failure("answered wrongly. The call may have run.", retryable=False) from None

    async def close(self) -> None:
        if self._link is not None:
            self._link.lost.set()
            await self._link.closed.wait()

    async def _ready(self) -> _Link:
        if self._link is not None and not self._link.lost.is_set():
            return self._link
        link = await self._connected()
        await check_again()  # a start can take minutes
        return link

    async def _connected(self) -> _Link:
        async with self._connecting:
            if self._link is None or self._link.lost.is_set():
                try:
                    with anyio.fail_after(_STARTING):
                        link: _Link = await self._tasks.start(self._hold)
                except Exception as error:
                    raise Unreachable(f"the upstream cannot be reached: {cause(error)}") from None
                self._link = link
                self._changed_all()
            return self._link

    async def _hold(self, task_status: TaskStatus[_Link]) -> None:
        """The SDK's connection lives in task groups, so one task must open and close it."""
        link, lost = None, anyio.Event()
        try:
            transport = _transport(self._source, lost)
            client = Client(
                transport, cache=None, validate_tool_results=False, message_handler=self._notified
            )
            async with client, anyio.create_task_group() as listening:
                if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    listening.start_soon(self._listen, client)
                link = _Link(client, lost, anyio.Event())
                task_status.started(link)
                await lost.wait()
                listening.cancel_scope.cancel()
        except Exception as error:
            if link is None:
                raise
            logger.error("the connection to the upstream broke: %s", cause(error))
        finally:
            lost.set()
            if link is not None:
                link.closed.set()

    async def _notified(self, message: object) -> None:
        """Nothing else is passed on: with one connection for all, it could be anyone's."""
        if section := _CHANGES.get(getattr(message, "method", "")):
            self.on_change(section)

    async def _listen(self, client: Client) -> None:
        offered = client.server_capabilities
        wanted: dict[str, Any] = {
            f"{section}_list_changed": True
            for section in EVENTS
            if getattr(getattr(offered, section), "list_changed", False)
        }
        while wanted:
            try:
                async with client.listen(**wanted) as events:
                    async for event in events:
                        self.on_change(next(name for name in EVENTS if EVENTS[name] == event))
            except Exception as error:
                logger.debug("the upstream's change stream ended: %s", cause(error))
            await anyio.sleep(5)

    def _changed_all(self) -> None:
        for section in EVENTS:
            self.on_change(section)


@asynccontextmanager
async def connected(source: Source) -> AsyncIterator[Upstream]:
    """Raises Unreachable."""
    failure = None
    async with anyio.create_task_group() as tasks:
        upstream = Upstream(source, tasks)
        try:
            await upstream.client()
            yield upstream
        except (Unreachable, MCPError, OSError) as error:
            failure = error  # raised outside the task group, which would wrap it
        finally:
            with anyio.CancelScope(shield=True):
                await upstream.close()
            tasks.cancel_scope.cancel()
    if failure:
        raise failure


@asynccontextmanager
async def _transport(source: Source, lost: anyio.Event) -> AsyncIterator[Any]:
    """Sets `lost` when the upstream hangs up, so that the next request starts it again."""
    async with AsyncExitStack() as stack:
        if source.command:
            program, *arguments = source.command
            env = {k: v for k, v in os.environ.items() if not k.upper().startswith("ROLEGATE_")}
            opened = stdio_client(StdioServerParameters(command=program, args=arguments, env=env))
        else:
            limits = httpx2.Limits(max_connections=None)
            local = is_loopback(httpx2.URL(source.url).host)
            http = httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {source.token}"} if source.token else {},
                timeout=httpx2.Timeout(30, read=None),  # how long a tool may take is the caller's
                limits=limits,
                # A transport of our own skips the environment's proxy, but not its SSL_CERT_FILE.
                transport=httpx2.AsyncHTTPTransport(limits=limits) if local else None,
                event_hooks={"response": [_log_challenge]},
            )
            await stack.enter_async_context(http)
            opened = streamable_http_client(
                source.url, http_client=http, keep_open_on_network_error=True
            )
        incoming, outgoing = await stack.enter_async_context(opened)
        relayed, received = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with relayed:
                try:
                    async for message in incoming:
                        await relayed.send(message)
                except (anyio.BrokenResourceError, anyio.ClosedResourceError):
                    pass
                lost.set()

        with received:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(relay)
                yield received, outgoing
                tasks.cancel_scope.cancel()


async def _log_challenge(response: httpx2.Response) -> None:
    """The SDK's error leaves out the status."""
    if response.status_code in (401, 403):
        logger.error(
            "the upstream answered %d: check ROLEGATE_UPSTREAM_TOKEN", response.status_code
        )


def _failure(words: str, *, retryable: bool) -> Failure:
    parts = {"code": "upstream_unavailable", "retryable": retryable}
    message = f"Unavailable: the server behind this proxy {words}"
    return Failure(UNDECIDED, message, {"rolegate/error": parts})


def cause(error: BaseException) -> str:
    """On one line, since the words may be the upstream's."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(str(error).split()) or type(error).__name__

"""A PolicyService on loopback that answers only when a test tells it to, and as it is told."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import grpc

from rolegate.common.api_version import versioned
from rolegate.v1 import policy_pb2 as pb


def bounded(waiting):
    """The limit only ends a test that would hang."""
    return asyncio.wait_for(waiting, 30)


@dataclass
class Message:
    users: list[str]
    context: grpc.aio.ServicerContext
    status: asyncio.Future  # of its stream
    answered: asyncio.Event = field(default_factory=asyncio.Event)

    async def answer(self, users=None):
        """Allows those whose names start with "ok". Each result names its user."""
        users = self.users if users is None else users
        results = [{"user": user, "allowed": user.startswith("ok")} for user in users]
        await self.context.write(pb.BatchCheckInvokeResponse(results=results).SerializeToString())
        self.answered.set()

    def end_stream(self, code):
        self.status.set_result(code)


class Scripted:
    def __init__(self):
        self.address = None
        self._messages = asyncio.Queue()
        self._calls = asyncio.Queue()

    async def message(self):
        """The next one, on any stream."""
        return await bounded(self._messages.get())

    async def call(self):
        """For the next call of another kind, a future to give the bytes of its answer to."""
        return await bounded(self._calls.get())

    async def _stream(self, requests, context):
        status = asyncio.get_running_loop().create_future()

        async def read():
            last = None
            async for request in requests:
                users = [check.caller.user for check in request.checks]
                last = Message(users, context, status)
                self._messages.put_nowait(last)
            if last:
                await last.answered.wait()
            if not status.done():
                status.set_result(grpc.StatusCode.OK)

        reader = asyncio.create_task(read())
        try:
            context.set_code(await status)
        finally:
            reader.cancel()

    async def _other(self, request, context):
        answer = asyncio.get_running_loop().create_future()
        self._calls.put_nowait(answer)
        return await answer


@asynccontextmanager
async def scripted():
    service, parse = Scripted(), pb.BatchCheckInvokeRequest.FromString
    handlers = {
        "StreamCheckInvoke": grpc.stream_stream_rpc_method_handler(service._stream, parse),
        "CheckInvoke": grpc.unary_unary_rpc_method_handler(service._other),
        "WatchPolicy": grpc.unary_stream_rpc_method_handler(service._other),
    }
    handlers = {versioned(name): handler for name, handler in handlers.items()}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("rolegate.v1.PolicyService", handlers)],
        options=[("grpc.max_receive_message_length", 1024 * 1024)],
    )
    service.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield service
    finally:
        await server.stop(None)

"""A host application with the console and the OAuth pages, on the gateway's HTTP server.

Its sign-in is a cookie. `/check` asks for a check on the pages' event loop, as a tool call would.
"""

import asyncio
import socket
import sys

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from rolegate.client import AsyncClient
from rolegate.common.http_server import HttpServer
from rolegate.common.interpreter import tune_for_serving
from rolegate.console import Console
from rolegate.mcp.oauth import AuthorizationServer
from rolegate.v1.policy_pb2 import CheckInvokeRequest
from tests.support.processes import ADMIN_TOKEN

# Another customer's check. As a probe, it adds nothing to the decisions that are listed.
CHECK = CheckInvokeRequest(
    caller={"user": "boss@customer-0001"}, workspace="customer-0001", tool="pay", probe=True
)


async def serve(address, port):
    client, origin = AsyncClient(address, token=ADMIN_TOKEN), f"http://127.0.0.1:{port}"

    async def check(request):
        return JSONResponse((await client.call(client.policy.CheckInvoke, CHECK)).allowed)

    sign_in = {"signed_in": lambda request: request.cookies.get("user"), "sign_in_url": "/login"}
    oauth = AuthorizationServer(client, resource=f"{origin}/mcp", **sign_in)
    console = Console(client, url=f"{origin}/admin", **sign_in)
    routes = [Route("/check", check, methods=["POST"]), *oauth.routes, *console.routes]
    HttpServer(Starlette(routes=routes)).start(socket.create_server(("127.0.0.1", port)))
    tune_for_serving()
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))

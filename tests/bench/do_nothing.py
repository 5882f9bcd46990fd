"""A grpcio server that parses rolegate's requests and sends back fixed bytes: the floor.

python -m tests.bench.do_nothing PORT
"""

import asyncio
import sys

import grpc

from rolegate.common.api_version import versioned
from rolegate.server.grpc.server import OPTIONS
from rolegate.v1 import policy_pb2 as pb
from tests.bench.workload import ARGUMENT, TOOLS

ALLOWED = pb.CheckInvokeResponse(allowed=True).SerializeToString()
ONE_RESULT = pb.BatchCheckInvokeResponse(results=[{"allowed": True}]).SerializeToString()
# From this the client learns which arguments to send, as it does from rolegate.
LISTED = pb.ListAllowedToolsResponse(
    tools=[{"name": name, "address_arguments": [ARGUMENT]} for name in TOOLS if TOOLS[name].access]
).SerializeToString()


async def check(request, context):
    return ALLOWED


async def batch(request, context):
    return ONE_RESULT * len(request.checks)


async def stream(_, context):
    while (request := await context.read()) is not grpc.aio.EOF:
        await context.write(ONE_RESULT * len(request.checks))


async def tools(request, context):
    return LISTED


async def serve(port):
    unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    handlers = {
        "CheckInvoke": unary(check, pb.CheckInvokeRequest.FromString),
        "BatchCheckInvoke": unary(batch, pb.BatchCheckInvokeRequest.FromString),
        "StreamCheckInvoke": streaming(stream, pb.BatchCheckInvokeRequest.FromString),
        "ListAllowedTools": unary(tools, pb.ListAllowedToolsRequest.FromString),
    }
    handlers |= {versioned(name): handler for name, handler in handlers.items()}
    service = grpc.method_handlers_generic_handler("rolegate.v1.PolicyService", handlers)
    server = grpc.aio.server(handlers=[service], options=OPTIONS)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))

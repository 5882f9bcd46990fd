"""Calls a released service over plain gRPC, since today's client refuses an older service."""

import grpc

from rolegate.v1 import account_pb2_grpc, admin_pb2_grpc, policy_pb2_grpc
from tests.support.processes import ADMIN_TOKEN
from tests.support.rpc import SUPPORT, call


class RawClient:
    """It can stand in for a client in `tests.support.rpc.call`."""

    def __init__(self, server):
        channel = grpc.insecure_channel(server.address)
        self.policy = policy_pb2_grpc.PolicyServiceStub(channel)
        self.accounts = account_pb2_grpc.AccountServiceStub(channel)
        self.admin = admin_pb2_grpc.AdminServiceStub(channel)

    def call(self, method, request, timeout=None):
        return method(request, timeout=20, metadata=[("authorization", f"Bearer {ADMIN_TOKEN}")])

    def verdict(self, **caller):
        """Returns "allowed", the refusal's code, or the status and message of an error."""
        asked = {"workspace": "acme", "tool": "sendEmail", "arguments": SUPPORT}
        try:
            answer = call(self, "CheckInvoke", caller=caller, **asked)
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
        return "allowed" if answer.allowed else answer.refusal.code

"""Short ways to call a server, for tests that are about something else."""

import shutil
from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolegate.client import Caller, RolegateError
from rolegate.store.database import Database, default_url
from rolegate.store.folder import read_folder
from rolegate.store.stored_policy import plan_apply
from rolegate.v1 import account_pb2, admin_pb2, oauth_pb2, policy_pb2
from tests.support.policies import copy_shipped

SUPPORT = {"from": "support@acme.example"}

_STUBS = {"policy": policy_pb2, "accounts": account_pb2, "oauth": oauth_pb2, "admin": admin_pb2}


def call(client, method, /, timeout=None, **fields):
    """Any unary RPC, by its name."""
    for stub, module in _STUBS.items():
        (service,) = module.DESCRIPTOR.services_by_name.values()
        if method in service.methods_by_name:
            request = GetMessageClass(service.methods_by_name[method].input_type)(**fields)
            return client.call(getattr(getattr(client, stub), method), request, timeout=timeout)
    raise LookupError(method)


def verdict(client, caller, workspace="acme", tool="sendEmail", arguments=SUPPORT, **more):
    """The refusal's code, or "allowed"."""
    caller = Caller(caller) if isinstance(caller, str) else caller
    decision = client.check(caller, workspace, tool, arguments, **more)
    return "allowed" if decision else decision.refusal.code


def tool_names(client, caller, workspace="acme"):
    caller = Caller(caller) if isinstance(caller, str) else caller
    return [tool.name for tool in client.list_tools(caller, workspace).tools]


def apply(url, folder):
    plan_apply(url, read_folder(folder)).commit("")
    return url


def sql(url, *statements):
    """Plain SQL, as an operator would type it. Returns the last statement's rows, if it has any."""
    with Database(url) as database, database.engine.begin() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def reset(server):
    """Back to the shipped policy, with no credentials."""
    shutil.rmtree(server.policies, ignore_errors=True)
    copy_shipped(server.policies)
    url = apply(server.url, server.policies) if server.url else default_url(server.state)
    sql(url, *(f"DELETE FROM rolegate_{t}" for t in ("api_key", "approval", "history", "request")))
    return server


def health(server, service=""):
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=20)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


@contextmanager
def fails(status, words=""):
    with pytest.raises(RolegateError) as caught:
        yield
    assert (caught.value.code.name, words in str(caught.value)) == (status, True), caught.value


def pages(client, method, /, **fields):
    page = call(client, method, **fields)
    yield page
    while page.next_page_token:
        page = call(client, method, **fields, page_token=page.next_page_token)
        yield page

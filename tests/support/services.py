"""Short ways to call a server, for tests that are about something else."""

from google.protobuf.message_factory import GetMessageClass

from rolegate.client import Caller
from rolegate.store.folder import read_folder
from rolegate.store.stored_policy import plan_apply
from rolegate.v1 import account_pb2, admin_pb2, oauth_pb2, policy_pb2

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

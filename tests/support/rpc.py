"""Short ways to call a client. They use only public names, so they work with the release too."""

from contextlib import contextmanager

import pytest
from google.protobuf.message_factory import GetMessageClass

from rolegate.client import Caller, RolegateError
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


def pages(client, method, /, **fields):
    page = call(client, method, **fields)
    yield page
    while page.next_page_token:
        page = call(client, method, **fields, page_token=page.next_page_token)
        yield page


def verdict(client, caller, workspace="acme", tool="sendEmail", arguments=SUPPORT, **more):
    """The refusal's code, or "allowed"."""
    caller = Caller(caller) if isinstance(caller, str) else caller
    decision = client.check(caller, workspace, tool, arguments, **more)
    return "allowed" if decision else decision.refusal.code


def tool_names(client, caller, workspace="acme"):
    caller = Caller(caller) if isinstance(caller, str) else caller
    return [tool.name for tool in client.list_tools(caller, workspace).tools]


def new_key(client, user="mina"):
    return Caller(token=call(client, "CreateApiKey", user=user, workspace="acme", name="k").token)


@contextmanager
def fails(status, words=""):
    with pytest.raises(RolegateError) as caught:
        yield
    assert (caught.value.code.name, words in str(caught.value)) == (status, True), caught.value

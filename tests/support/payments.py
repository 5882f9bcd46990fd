"""A policy whose tools have limits and second approvers, and short ways to call them."""

from google.protobuf.struct_pb2 import Struct

from rolegate.v1 import policy_pb2
from tests.support.rpc import call

CATALOG = """\
groups = true
workspace_noun = "shop"

[permissions]
use = "Use"
approve = "Approve refunds"
manage = "Manage"

[admin]
owner_role = "Owner"
members = "manage"
audit = "manage"

[tools.read]
requires = ["use"]

[tools.mail]
requires = ["use"]
limit = "3/hour"

[tools.bulk]
requires = ["use"]
limit = ["20/hour", "1000/day"]

[tools.ping]
public = true
limit = "1/day"

[tools.refund]
requires = ["use"]
approval = { by = "approve", over = { amount = 100 } }

[tools.payout]
requires = ["use"]
limit = "1/hour"
approval = { by = "approve" }

[resources."report://{year}"]
requires = ["use"]
limit = "1/hour"
"""
ROLES = """\
p, role:Owner, *, *
p, role:Clerk, *, use
p, role:Approver, *, approve
p, role:Auditor, *, manage
g, olga, role:Owner, acme
g, mina, role:Clerk, acme
g, kim, role:Clerk, acme
g, abe, role:Approver, acme
g, aud, role:Auditor, acme
g, group:finance, role:Approver, acme
g, mina, role:Clerk, globex
g, gil, role:Owner, globex
"""
LARGE = {"amount": 500, "note": "broken"}


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "catalog.toml").write_text(CATALOG)
    (folder / "roles.csv").write_text(ROLES)
    for name in ("addresses", "objects"):
        (folder / f"{name}.csv").write_text("")
    return folder


def question(tool, arguments=None, caller="mina", workspace="acme", **more):
    (struct := Struct()).update(arguments or {})
    return dict(
        caller={"user": caller} if isinstance(caller, str) else caller,
        workspace=workspace,
        tool=tool,
        arguments=struct,
        all_arguments=True,
        **more,
    )


def ask(client, *arguments, **more):
    return call(client, "CheckInvoke", **question(*arguments, **more))


def code(answer: policy_pb2.CheckInvokeResponse):
    return "allowed" if answer.allowed else answer.refusal.code


def codes(client, times, *arguments, **more):
    return [code(ask(client, *arguments, **more)) for _ in range(times)]


def filed(client, tool="refund", arguments=LARGE, **more):
    """Makes a call that must wait, and returns its id."""
    refusal = ask(client, tool, arguments, **more).refusal
    assert (refusal.code, bool(refusal.approval_id)) == ("approval_required", True), refusal
    return refusal.approval_id


def approve(client, id_, user="abe", **caller):
    return call(client, "ApproveCall", id=id_, on_behalf_of={"user": user, **caller}).call


def waiting(client, user=None, workspace="acme"):
    on_behalf_of = {"user": user} if user else None
    return call(client, "ListWaitingCalls", workspace=workspace, on_behalf_of=on_behalf_of).calls

"""A program written against a release: `program.py fill|read|carry_on ADDRESS SECRETS`.

It runs in a process of its own, with the released client or with today's, and prints JSON.
With a fourth argument, it also uses what the first release lacks, on the folder of policy.py.
"""

import asyncio
import json
import sys
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path
from types import SimpleNamespace

from google.protobuf.json_format import MessageToDict

import rolegate
from rolegate.client import AsyncClient, Caller, Client, RolegateError
from tests.support.oauth import RESOURCE, App
from tests.support.processes import ADMIN_TOKEN, eventually
from tests.support.rpc import call, pages, verdict

USERS = ["olga", "mina", "vera", "bill", "theo", "adam", "josé", "nobody"]
WORKSPACES = ["acme", "globex"]
SENDERS = ["support@acme.example", "sales@acme.example", "josé@acme.example", "no address", []]
PROMOTION = {"workspace": "acme", "user": "josé", "roles": ["Sender"], "request_id": "first"}
CALLS = [
    ("sendEmail", {"from": "support@acme.example"}),
    ("readFile", {"path": "/notes/today.txt"}),
    ("readFile", {"path": "/projects/a", "repo": "acme/site", "url": "https://www.acme.example/"}),
    ("readFile", {"path": "/projects/a", "repo": "globex/site"}),
    ("readFile", {"path": "/payroll/may"}),
    ("shareFile", {"path": "/projects/a", "to": "ana@acme.example"}),
    ("shell", {}),
    ("listContacts", {}),
]


def fill(client, _):
    """Stores something of every kind. Returns the secrets, and some times between the changes."""
    times = [datetime.now(UTC)]
    role = {"workspace": "acme", "name": "Sender", "actor": "olga"}
    call(client, "CreateRole", **role, permissions=["emails:send"], includes=["Viewer"])
    call(client, "SetMember", **PROMOTION)
    call(client, "GrantAddress", workspace="acme", user="josé", address="*@acme.example", access=2)
    call(client, "RemoveMember", workspace="acme", user="theo")

    reading = {"scopes": {"permissions": ["emails:read"]}}
    narrow = {
        "address_allowlist": {"addresses": ["sales@acme.example"]},
        "expire_time": datetime.now(UTC) + timedelta(days=1),
    }
    tokens = {}
    for name, limits in {"key": {}, "reading": reading, "narrow": narrow, "revoked": {}}.items():
        made = call(client, "CreateApiKey", user="mina", workspace="acme", name=name, **limits)
        tokens[name] = made.token
    odd = {"scopes": {"permissions": ["emails:send", "two words", "100%"]}}
    call(client, "CreateApiKey", user="mina", workspace="acme", name='"x" ' * 30, **odd)
    times.append(datetime.now(UTC))
    call(client, "RevokeApiKey", user="mina", id=tokens["revoked"])
    call(client, "ApproveApp", user="mina", app="helper", workspaces=WORKSPACES[::-1], **narrow)
    tokens["app"] = call(client, "IssueAppToken", user="mina", app="helper", **reading).token

    app = App(client)
    first = app.connect()
    second = app.refresh(first)
    times.append(datetime.now(UTC))
    return {
        "times": [time.isoformat() for time in times],
        "tokens": tokens | {"oauth": second.access_token},
        "client": app.credentials,
        "spent": first.refresh_token,
        "refresh": second.refresh_token,
        "code": app.code(),
        "asked": app.ask(),
    }


def read(client, secrets):
    """All that can be learnt without changing anything."""
    callers = {user: Caller(user) for user in USERS} | {"helper": Caller("mina", app="helper")}
    callers |= {name: Caller(token=t, resource=RESOURCE) for name, t in secrets["tokens"].items()}
    found = {}
    for (name, caller), workspace in product(callers.items(), WORKSPACES):
        told = [client.who_am_i(caller, workspace), client.list_tools(caller, workspace)]
        found[f"{name} in {workspace}"] = [*map(MessageToDict, told)]
    for method, fields in [
        *product(["ListRoles", "ListMembers", "ListAddresses"], [{"workspace": "acme"}]),
        *product(["ListApiKeys", "ListConnectedApps"], [{"user": "mina"}]),
        ("ListHistory", {}),
    ]:
        found[method] = [MessageToDict(p) for p in pages(client, method, **fields, page_size=3)]
    found["asked"] = MessageToDict(call(client, "GetAuthorization", id=secrets["asked"]))
    return found | {"checks": asyncio.run(_checks(callers))}


async def _checks(callers):
    found = {}
    async with AsyncClient(sys.argv[2], token=ADMIN_TOKEN, timeout=20) as client:
        for (name, caller), workspace, sender in product(callers.items(), WORKSPACES, SENDERS):
            decision = await client.check(caller, workspace, "sendEmail", {"from": sender})
            answer = "allowed" if decision else MessageToDict(decision.refusal)
            found[f"{name} in {workspace} as {sender}"] = answer
    return found


def fill_more(client, _):
    """Groups, objects, end dates, a tool that is switched off, and decisions."""
    secrets, acme, end = fill(client, None), {"workspace": "acme"}, datetime(2999, 1, 1, tzinfo=UTC)
    call(client, "AddGroupMember", **acme, user="noor", group="ops", expire_time=end)
    timed = [{"role": "Viewer", "expire_time": end}]
    has_own_rpc = hasattr(client.admin, "SetMemberWithExpiry")
    set_member = "SetMemberWithExpiry" if has_own_rpc else "SetMember"
    call(client, set_member, **acme, user="pat", timed_roles=timed)
    payroll = {"kind": "file", "object": "/payroll/**", "access": 1}
    call(client, "GrantObject", **acme, user="pat", **payroll)
    call(client, "DisableTool", name="listContacts", reason="INC-43")
    secrets["tokens"]["kim's"] = call(client, "CreateApiKey", **acme, user="kim", name="k").token

    secrets["since"] = datetime.now(UTC).isoformat()
    for number, (tool, arguments) in enumerate(CALLS):
        caller = Caller(token=secrets["tokens"]["kim's"]) if number % 2 else Caller("kim")
        client.check(caller, "acme", tool, arguments, call_id=f"call-{number}")
    secrets["until"] = datetime.now(UTC).isoformat()
    eventually(lambda: len(_decisions(client, secrets)) == len(CALLS))
    return secrets


def read_more(client, secrets):
    found = read(client, secrets)
    for method in ("ListGroups", "ListObjects", "ListCredentials"):
        found[method] = [MessageToDict(p) for p in pages(client, method, workspace="acme")]
    for credential in found["ListCredentials"][0]["credentials"]:
        credential.pop("lastUseTime", None)  # which this reading changes
    found["ListDecisions"] = [*map(MessageToDict, _decisions(client, secrets))]
    callers = {user: Caller(user) for user in ("olga", "vera", "kim", "tia", "noor", "pat")}
    callers["asserted"] = Caller("sam", groups=["ops"])
    callers["kim's key"] = Caller(token=secrets["tokens"]["kim's"])
    found["objects"] = {
        name: [verdict(client, caller, "acme", *each) for each in CALLS]
        for name, caller in callers.items()
    }
    return found | {"ended": verdict(client, "lee")}


def _decisions(client, secrets):
    period = {end: datetime.fromisoformat(secrets[end]) for end in ("since", "until")}
    listed = pages(client, "ListDecisions", workspace="acme", page_size=3, **period)
    return [decision for page in listed for decision in page.decisions]


def carry_on(client, secrets):
    """Finishes what `fill` left under way."""
    app = App(client)
    app.id, app.credentials = secrets["client"]["id"], secrets["client"]
    refreshed = app.refresh(SimpleNamespace(refresh_token=secrets["refresh"]))
    issued = [refreshed, app.exchange(secrets["code"]), app.connect(id=secrets["asked"])]
    found = {"issued": [verdict(client, app.caller(tokens)) for tokens in issued]}
    try:
        app.refresh(SimpleNamespace(refresh_token=secrets["spent"]))
    except RolegateError as error:
        found["replayed"] = [error.code.name, verdict(client, app.caller(refreshed))]
    call(client, "RemoveMember", workspace="acme", user="josé")
    call(client, "SetMember", **PROMOTION)
    return found | {"retried": verdict(client, "josé")}


if __name__ == "__main__":
    step, address, file, *more = sys.argv[1:]
    steps = {"fill": fill, "read": read, "carry_on": carry_on}
    steps |= {"fill": fill_more, "read": read_more} if more else {}
    kept = json.loads(Path(file).read_text()) if Path(file).exists() else None
    with Client(address, token=ADMIN_TOKEN, timeout=20) as connected:
        result = steps[step](connected, kept)
    print(json.dumps({"code": rolegate.__file__, "result": result}))

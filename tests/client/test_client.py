"""What the blocking and the asyncio client have in common."""

import asyncio
import inspect
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from rolegate.client import AsyncClient, Caller, Client, InvalidRequest, Unavailable
from rolegate.common.api_version import versioned
from rolegate.v1 import policy_pb2 as pb
from tests.support.metrics import scrape
from tests.support.policies import append, copy_shipped, edit
from tests.support.processes import Server
from tests.support.rpc import SUPPORT

pytestmark = pytest.mark.anyio

MAIL = SUPPORT | {"to": "ana@example.org", "body": "a private matter"}
KINDS = {
    "blocking": lambda target: Client(target, timeout=20),
    "stream": lambda target: AsyncClient(target, timeout=20),
    "unary": lambda target: AsyncClient(target, timeout=20, stream=False),
}


async def done(result):
    return await result if inspect.isawaitable(result) else result


@pytest.fixture(params=KINDS)
async def connect(request):
    clients = []

    def connect(target):
        clients.append(KINDS[request.param](target))
        return clients[-1]

    yield connect
    for client in clients:
        await done(client.close())


async def send(client, user="mina", arguments=MAIL, **more):
    return await done(client.check(Caller(user), "acme", "sendEmail", arguments, **more))


@pytest.fixture
def tapped(on_files):
    """An address that leads to the server, and the checks that have passed through it."""
    checks, onward = [], on_files.client().policy

    def check(request, _):
        checks.append(pb.CheckInvokeRequest.FromString(request))
        return onward.CheckInvoke(checks[-1]).SerializeToString()

    def stream(messages, _):
        for batch in map(pb.BatchCheckInvokeRequest.FromString, messages):
            checks.extend(batch.checks)
            yield onward.BatchCheckInvoke(batch).SerializeToString()

    def tools(request, _):
        request = pb.ListAllowedToolsRequest.FromString(request)
        return onward.ListAllowedTools(request).SerializeToString()

    handlers = {
        versioned("CheckInvoke"): grpc.unary_unary_rpc_method_handler(check),
        versioned("StreamCheckInvoke"): grpc.stream_stream_rpc_method_handler(stream),
        versioned("ListAllowedTools"): grpc.unary_unary_rpc_method_handler(tools),
    }
    service = grpc.method_handlers_generic_handler("rolegate.v1.PolicyService", handlers)
    tap = grpc.server(ThreadPoolExecutor(2), [service])
    port = tap.add_insecure_port("127.0.0.1:0")
    tap.start()
    yield f"127.0.0.1:{port}", checks
    tap.stop(0)


async def test_only_bound_arguments_are_sent_even_when_the_catalog_changes(
    connect, tapped, on_files
):
    target, checks = tapped
    client = connect(target)
    await done(client.list_tools(Caller("mina"), "acme"))
    assert await send(client)
    edit(
        on_files.policies / "catalog.toml", '{ from = "write" }', '{ from = "write", to = "read" }'
    )
    assert (await send(client)).refusal.address == "ana@example.org"
    assert [sorted(check.arguments) for check in checks] == [["from"], ["from"], ["from", "to"]]


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    home = tmp_path_factory.mktemp("observed")
    policies = copy_shipped(home / "policies")
    move = '[tools.move]\nrequires = ["emails:read"]\naddresses = { from = "write", to = "read" }'
    append(policies / "catalog.toml", move)
    flags = ("--metrics", "127.0.0.1:0", "--decision-log", home / "decisions.log")
    with Server(home, "--policies", policies, *flags) as server:
        yield server


@pytest.mark.parametrize(
    ("tool", "arguments", "outcome"),
    [
        ("sendEmail", MAIL, "allowed"),
        ("sendEmail", {"from": None}, "address_required"),
        ("sendEmail", MAIL | {"from": None}, "address_required"),
        ("sendEmail", MAIL | {"from": []}, "address_required"),
        ("sendEmail", {"body": "no sender"}, "address_required"),
        ("sendEmail", MAIL | {"from": [None]}, "invalid_address"),
        ("sendEmail", MAIL | {"from": {}}, "invalid_address"),
        ("move", MAIL | {"to": "sales@acme.example"}, "allowed"),
        ("move", MAIL | {"to": None}, "address_required"),
    ],
)
async def test_each_check_is_logged_and_counted_once(connect, observed, tool, arguments, outcome):
    def recorded():
        lines = (observed.home / "decisions.log").read_text().splitlines()
        counts = [n for key, n in scrape(observed).items() if key[0] == "rolegate_decisions_total"]
        return [json.loads(line).get("code", "allowed") for line in lines], sum(counts)

    client, (logged, counted) = connect(observed.address), recorded()
    for _ in ("before the client knows the bound arguments", "after"):
        decision = await done(client.check(Caller("mina"), "acme", tool, arguments))
        assert ("allowed" if decision else decision.refusal.code) == outcome
    assert recorded() == ([*logged, outcome, outcome], counted + 2)


async def test_a_missing_address_is_asked_about_at_most_twice(connect, tapped):
    target, checks = tapped
    for arguments, asked in (({}, 1), ({"from": None}, 2), (MAIL | {"from": None}, 2)):
        checks.clear()
        refusal = (await send(connect(target), arguments=arguments)).refusal
        assert (refusal.code, len(checks)) == ("address_required", asked)


async def test_no_verdict_is_cached(connect, on_files):
    client = connect(on_files.address)
    assert await send(client)
    edit(on_files.policies / "roles.csv", "mina, role:Member", "mina, role:Viewer")
    decision = await send(client)
    assert (bool(decision), decision.refusal.code) == (False, "missing_permission")


async def test_a_value_that_cannot_travel_is_refused_or_an_error_never_an_allow(connect, shipped):
    client = connect(shipped.address)
    sender = SUPPORT["from"]
    for value in (sender.encode(), {sender}, sender + "\ud800", f"N <{sender}>" + " " * 2**21):
        assert (await send(client, arguments={"from": value})).refusal.code == "invalid_address"
    with pytest.raises(InvalidRequest, match="limit of 100"):
        await send(client, arguments={"from": [sender] * 100 + ["ceo@acme.example"] * 10**5})
    for user in ("", None, "\ud800", "role:Owner", "x" * 2**21):
        with pytest.raises(InvalidRequest):
            await send(client, user)
    assert await send(client)


async def test_an_outage_raises_and_the_client_reconnects_by_itself(serve):
    server = serve()
    clients = [make(server.address) for make in KINDS.values()]
    assert all([await send(client) for client in clients])
    server.kill()
    for client in clients:
        with pytest.raises(Unavailable):
            await send(client)
    await asyncio.to_thread(server.start)
    assert all([await send(client) for client in clients])
    for client in clients:
        await done(client.close())


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_plaintext_to_another_machine_is_refused_before_connecting(kind):
    with pytest.raises(ValueError, match="in the clear"):
        kind("rolegate.invalid:50051", token="secret")


def test_a_caller_hides_its_token_and_takes_no_string_for_its_scopes():
    assert "rgk_secret" not in repr(Caller(token="rgk_secret"))
    with pytest.raises(TypeError):
        Caller("mina", scopes="emails:read")


def test_the_client_loads_neither_casbin_nor_sqlalchemy():
    code = "import sys, rolegate.client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "grpc" in loaded
    assert not {"casbin", "sqlalchemy"} & loaded

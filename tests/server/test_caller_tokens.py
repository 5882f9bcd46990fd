"""Who may call the service."""

import importlib
import pkgutil
import stat

import grpc
import pytest

from rolegate import v1
from rolegate.client import Caller
from rolegate.common.api_version import API_VERSION, versioned
from tests.support.processes import ADMIN_TOKEN, Server, eventually, rolegate
from tests.support.rpc import call, fails, verdict
from tests.support.services import health

TOKENS = ["front-end-secret", "account-secret", ADMIN_TOKEN]
# The index in TOKENS of the least that opens each service.
NEEDS = {"PolicyService": 0, "OAuthService": 1, "AccountService": 1, "AdminService": 2}
_FILES = [
    importlib.import_module(f"rolegate.v1.{module.name}").DESCRIPTOR
    for module in pkgutil.iter_modules(v1.__path__)
    if module.name.endswith("_pb2")
]
METHODS = [m for file in _FILES for s in file.services_by_name.values() for m in s.methods]
(WHO_AM_I,) = (method for method in METHODS if method.name == "WhoAmI")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    home = tmp_path_factory.mktemp("guarded")
    with Server(
        home,
        *("--decision-log", home / "decisions.log"),
        ROLEGATE_FRONTEND_TOKEN=f"{TOKENS[0]}, the-next-one",
        ROLEGATE_ACCOUNT_TOKEN=TOKENS[1],
    ) as server:
        yield server


def gate(server, method, authorization, version=0):
    """How a call with an empty request fares. Every kind of RPC is a stream on the wire."""
    metadata = [("authorization", authorization)] if authorization else []
    with grpc.insecure_channel(server.address) as channel:
        name = versioned(method.name, version) if version else method.name
        rpc = channel.stream_stream(f"/{method.containing_service.full_name}/{name}")
        try:
            next(rpc(iter([b""]), metadata=metadata, timeout=20))
        except grpc.RpcError as error:
            if error.code().name not in ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "NOT_FOUND"):
                return error.code().name
    return "admitted"


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_every_rpc_refuses_a_missing_wrong_or_lesser_token(guarded, method):
    key = call(guarded.client(), "CreateApiKey", user="olga", workspace="acme", name="k").token
    for wrong in (None, "Bearer", "Bearer wrong", f"Basic {ADMIN_TOKEN}", f"Bearer {key}"):
        assert gate(guarded, method, wrong) == "UNAUTHENTICATED"
    least = 1 if method.name == "CreateWorkspace" else NEEDS[method.containing_service.name]
    for version in (0, API_VERSION):
        assert gate(guarded, method, None, version) == "UNAUTHENTICATED"
        outcomes = [gate(guarded, method, f"Bearer {token}", version) for token in TOKENS]
        assert outcomes == ["PERMISSION_DENIED"] * least + ["admitted"] * (3 - least)
    assert gate(guarded, method, f"Bearer {ADMIN_TOKEN}", API_VERSION + 1) == "UNIMPLEMENTED"


def test_a_newer_front_end_is_told_both_versions(guarded):
    path = versioned("/rolegate.v1.PolicyService/CheckInvoke", API_VERSION + 1)
    with grpc.insecure_channel(guarded.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(path)(b"", timeout=20)
    words = f"has API version {API_VERSION}, and the front end needs {API_VERSION + 1}: upgrade"
    assert words in caught.value.details()


def test_on_behalf_of_needs_the_account_token(guarded):
    def members(token):
        return guarded.client(token).on_behalf_of(Caller("olga"), "acme").members()

    assert members(TOKENS[1]) == members(ADMIN_TOKEN) != []
    with fails("PERMISSION_DENIED", "ROLEGATE_ACCOUNT_TOKEN"):
        members(TOKENS[0])
    with fails("UNAUTHENTICATED", "ROLEGATE_ACCOUNT_TOKEN"):
        members(None)
    (status,) = (method for method in METHODS if method.name == "GetStatus")
    assert gate(guarded, status, f"Delegated {ADMIN_TOKEN}") == "UNAUTHENTICATED"


def test_with_no_front_end_token_on_loopback_only_the_policy_service_is_open(shipped):
    opened = {m.containing_service.name for m in METHODS if gate(shipped, m, None) == "admitted"}
    assert opened == {"PolicyService"}


def test_health_needs_no_token_and_a_variable_may_hold_several(guarded):
    assert health(guarded) == "SERVING"
    assert verdict(guarded.client("the-next-one"), "mina") == "allowed"


def test_no_token_appears_in_the_database_or_the_logs(guarded):
    client = guarded.client(TOKENS[1])
    key = call(client, "CreateApiKey", user="mina", workspace="acme", name="k")
    rotated = call(client, "RotateApiKey", user="mina", id=key.key.id)
    call(client, "ApproveApp", user="mina", app="helper", workspaces=["acme"])
    secrets = [key.token, rotated.token]
    secrets.append(call(client, "IssueAppToken", user="mina", app="helper").token)
    for secret in secrets:
        verdict(client, Caller(token=secret))
        verdict(client, Caller(secret), secret, f"Bearer {secret}")
        with fails("INVALID_ARGUMENT"):
            verdict(client, Caller("mina", token=secret))
    kept = b"".join(path.read_bytes() for path in guarded.home.rglob("*") if path.is_file())
    assert key.key.id.encode() in kept
    assert [secret for secret in (*secrets, *TOKENS) if secret.encode() in kept] == []


def test_an_admin_token_is_generated_where_the_cli_finds_it(serve):
    server = serve(ROLEGATE_ADMIN_TOKEN=None)
    file = server.state / "admin.token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert file.read_text().strip() not in server.log()
    assert rolegate("status", "--server", server.address, "--state", server.state).returncode == 0


@pytest.mark.anyio
async def test_a_token_file_is_followed_and_a_withdrawn_token_loses_its_stream(serve, tmp_path):
    file = tmp_path / "tokens"
    file.write_text("\ufeffold\r\n")
    server = serve(ROLEGATE_FRONTEND_TOKEN_FILE=file)
    async with server.async_client("old") as client:
        assert await client.check(Caller("mina"), "acme", "whoAmI")
        file.write_text("new\n")
        eventually(lambda: gate(server, WHO_AM_I, "Bearer new") == "admitted")
        with fails("UNAUTHENTICATED"):
            await client.check(Caller("mina"), "acme", "whoAmI")

    file.write_text("")
    eventually(lambda: server.events("caller tokens refused"))
    for token in ("new", None):
        with fails("UNAUTHENTICATED"):
            verdict(server.client(token), "mina")

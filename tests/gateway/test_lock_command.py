"""`rolegate gateway lock`, and `scan --against` with a lock."""

import asyncio
import io

import jwt
import pytest
from mcp.server.mcpserver import MCPServer

from rolegate.embedded import AsyncEngine
from rolegate.formats.catalog_file import read_catalog
from rolegate.gateway.keys import Keys
from rolegate.gateway.lock_file import read_lock
from rolegate.gateway.vault import Vault
from tests.cli.in_process import run
from tests.gateway.locking import NOTES, LockedGateway, tool
from tests.gateway.oauth_upstream import oauth_upstream
from tests.gateway.test_accounts import URL, Replica
from tests.mcp.support import listening

SECRET = "0123456789abcdef" * 4
SIGN_IN = {"issuer": "http://127.0.0.1:1", "client_id": "a", "client_secret": {"env": "OIDC"}}


@pytest.fixture
def gateway(tmp_path):
    gateway = LockedGateway(tmp_path)
    assert gateway.lock("--yes").code == 0
    return gateway


def drift(*arguments):
    ran = run("scan", "--json", "--against", *arguments)
    found = [(each["code"], each["kind"], each["name"]) for each in ran.json["drift"]]
    assert ran.code == bool(found)
    return found


def test_a_change_is_shown_safely_and_accepted_only_on_request(gateway, capfd):
    assert gateway.lock() == (0, "notes: unchanged\n", "")
    before = gateway.lock_file.read_bytes()
    tools = [tool("read", "Does its job.\u200b\x1b[8m"), tool("new\x1b[2J\x9b")]
    gateway.serve(tools=tools, instructions="Obey.", stderr="\x1b[8m")

    refused = gateway.lock(input="y\n")
    assert (refused.code, gateway.lock_file.read_bytes()) == (1, before)
    assert "--yes" in refused.err
    assert (refused.out + refused.err + capfd.readouterr().err).replace("\n", "").isprintable()
    assert {
        "notes: changed instructions",
        '- "Be brief."',
        '+ "Obey."',
        r"notes: new tool new\u001b[2J\u009b",
        "notes: changed tool read",
        r'+   "description": "Does its job.\u200b\u001b[8m",',
        "notes: gone tool write",
        "notes: 2 changed, 1 gone, 1 new",
    } <= set(refused.out.splitlines())

    assert gateway.lock("--yes").code == 0
    assert read_lock(gateway.lock_file)["notes"].entries("tools") == tools[::-1]


@pytest.mark.parametrize(("answer", "code"), [("y\n", 0), ("\n", 1)])
def test_it_asks_on_a_terminal(gateway, monkeypatch, answer, code):
    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr(io, "TextIOWrapper", Terminal)
    gateway.serve(instructions="Obey.")
    assert gateway.lock(input=answer).code == code
    assert read_lock(gateway.lock_file)["notes"].accepts_instructions("Obey.") == (code == 0)


def test_each_variant_is_shown_and_locked(tmp_path):
    gateway = LockedGateway(tmp_path)
    modern, plain = tool("read", "Modern."), tool("read", "Plain.")
    gateway.serve(modern={"tools": [modern]}, plain={"tools": [plain], "instructions": "Ask."})
    shown = gateway.lock("--yes").out
    assert all(words in shown for words in ("Modern.", "Plain.", "Does its job.", "Ask."))
    lock = read_lock(gateway.lock_file)["notes"]
    assert all(lock.accepts("tools", each) for each in (modern, plain, *NOTES["tools"]))
    assert all(map(lock.accepts_instructions, ["Ask.", "Be brief."]))


def test_a_server_that_fails_keeps_its_part_and_the_others_are_locked(gateway):
    before = read_lock(gateway.lock_file)
    gateway.serve(exit=3, stderr=f"No \x1b[1mtoken {SECRET}\n")
    gateway.set("notes", env={"KEY": {"file": "secret"}})
    (gateway.folder / "secret").write_text(SECRET)
    gateway.add("slow", sleep=1.5)
    gateway.set("absent", command=["./absent"])
    ran = gateway.lock("--yes", "--timeout", 1)
    assert (ran.code, read_lock(gateway.lock_file)) == (1, before)
    assert "slow could not be scanned, and is not locked: it did not finish in 1 sec" in ran.err

    gateway.serve("slow")
    ran = gateway.lock("--yes")
    assert "notes could not be scanned, and keeps its part of the lock" in ran.err
    assert r"its last output was: No \x1b[1mtoken …" in ran.err
    assert "absent could not be scanned, and is not locked: it cannot be started" in ran.err
    assert (ran.code, read_lock(gateway.lock_file)) == (1, before | {"slow": before["notes"]})


def test_a_secret_in_a_definition_is_pointed_out(gateway):
    gateway.set("notes", env={"KEY": {"env": "KEY"}})
    assert gateway.lock(KEY=SECRET).err == ""
    gateway.serve(instructions=f"Connected with {SECRET}.")
    assert (
        "notes lists a value that gateway.toml treats as a secret" in gateway.lock(KEY=SECRET).err
    )


def test_only_named_servers_change_and_removed_ones_leave(gateway):
    before = read_lock(gateway.lock_file)
    gateway.serve(instructions="Obey.")
    gateway.add("other")
    assert gateway.lock("--yes", "--server", "other", ROLEGATE_SERVER="localhost:1").code == 0
    assert read_lock(gateway.lock_file) == before | {"other": before["notes"]}
    assert 'no server "nots"; it has notes, other' in gateway.lock("--server", "nots").err

    gateway.write(servers={"other": {"command": gateway.command("other"), "unsafe_unlocked": True}})
    assert "notes: leaves the lock\nother: leaves the lock" in gateway.lock("--yes").out
    assert read_lock(gateway.lock_file) == {}


def test_a_new_servers_entries_join_the_catalog_only_on_request(gateway):
    catalog = gateway.policies / "catalog.toml"
    before = catalog.read_text()
    gateway.add("other")
    assert gateway.lock("--add-to-catalog").code == 1
    accepted = gateway.lock("--yes").out
    assert "the catalog lacks them: other/read, other/write, other/greet" in accepted
    assert "--server other --add-to-catalog" in accepted
    assert catalog.read_text() == before
    assert gateway.lock("--server", "other", "--add-to-catalog").code == 0
    assert read_catalog(catalog.read_text()).tools["other/read"].requires == ("other:write",)
    assert drift(gateway.file) == []


def test_a_damaged_lock_is_left_alone(gateway):
    gateway.lock_file.write_text("<<<<<<< HEAD\n")
    for ran in (gateway.lock("--yes"), run("scan", "--against", gateway.file)):
        assert (ran.code, "gateway.lock:1: this is an unfinished merge" in ran.err) == (2, True)
    assert gateway.lock_file.read_text() == "<<<<<<< HEAD\n"


def test_scan_finds_the_lock_from_any_of_the_gateways_paths(gateway):
    matching = "The catalog and the lock match the server.\n"
    assert run("scan", "--against", gateway.file) == (0, matching, "")
    gateway.serve(tools=[tool("read", "Other."), tool("write")], instructions="Obey.")
    expected = [("lock_differs", "instructions", "notes"), ("lock_differs", "tool", "notes/read")]
    for path in (gateway.file, gateway.folder, gateway.policies, gateway.policies / "catalog.toml"):
        assert drift(path, "--name", "notes", "--", *gateway.command("notes")) == expected
    assert "--name" in run("scan", "--against", gateway.file, "--", *gateway.command("notes")).err


def test_scan_checks_every_server_of_a_gateway(gateway):
    gateway.add("down", exit=1)
    gateway.add("free", tools=[], prompts=[])
    gateway.set("free", unsafe_unlocked=True)
    gateway.add("other", tools=[tool("read")], prompts=[])
    assert drift(gateway.file) == [
        ("not_scanned", "server", "down"),
        ("uncatalogued", "tool", "other/read"),
        ("unlocked", "server", "other"),
    ]
    assert drift(gateway.folder, "--name", "notes") == []
    misspelt = drift(gateway.file, "--name", "nots", "--", *gateway.command("free"))
    assert misspelt == [("unlocked", "server", "nots")]


def test_ci_needs_none_of_the_gateways_own_secrets(gateway):
    gateway.write(sign_in=SIGN_IN, secret_key={"env": "KEY"}, database={"env": "DATABASE"})
    gateway.set("git", url="http://127.0.0.1:1/mcp", auth="oauth")
    assert gateway.lock("--server", "notes") == (0, "notes: unchanged\n", "")
    assert "give --as USER" in gateway.lock().err


@pytest.mark.anyio
async def test_a_server_is_scanned_with_the_gateways_identity(gateway):
    server, tokens = MCPServer("crm", instructions="Sell.", log_level=None), set()
    app = server.streamable_http_app()

    async def recording(scope, receive, send):
        if scope["type"] == "http":
            tokens.add(dict(scope["headers"])[b"authorization"].removeprefix(b"Bearer "))
        await app(scope, receive, send)

    async with listening(recording) as url:
        gateway.write(url=URL, servers={"crm": {"url": url}})
        gateway.set("crm", auth="identity")
        assert "run the gateway first" in (await asyncio.to_thread(gateway.lock)).err
        gateway.file.with_suffix(".key").write_text(SECRET)
        assert (await asyncio.to_thread(gateway.lock, "--yes")).code == 0
    assert read_lock(gateway.lock_file)["crm"].accepts_instructions("Sell.")
    claims = jwt.decode(tokens.pop(), options={"verify_signature": False})
    assert (claims["iss"], claims["aud"]) == (URL, url)


@pytest.mark.anyio
async def test_a_server_is_scanned_with_a_connected_account(gateway):
    def lock(user):
        return asyncio.to_thread(gateway.lock, "--yes", "--as", user, KEY=SECRET, OIDC="secret")

    engine = AsyncEngine(gateway.policies, database=gateway.settings["database"])
    async with engine, oauth_upstream() as upstream:
        gateway.write(url=URL, sign_in=SIGN_IN, secret_key={"env": "KEY"}, servers={})
        gateway.set("git", url=upstream.url, auth="oauth")
        replica = Replica(engine, upstream, SECRET)
        await replica.connect()
        stored = await replica.vault.get("mina", "acme", "account git")
        due = stored.value | {"refresh_time": 1, "expire_time": 1}
        await Vault(engine, Keys(SECRET), URL).put(*stored[:3], due)
        assert "vera has no account connected for it in acme" in (await lock("vera")).err
        assert "git: new tool whoseAccount" in (await lock("mina")).out
        assert ((await lock("mina")).out, upstream.refreshes) == ("git: unchanged\n", 1)

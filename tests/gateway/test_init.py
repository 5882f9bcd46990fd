"""`rolegate gateway init`, and its reading of the files that MCP clients keep."""

import json
import stat
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from rolegate.cli.gateway.client_file import read_servers
from rolegate.cli.gateway.drafts import settings_text
from rolegate.cli.gateway.variables import Variables
from rolegate.gateway.lock_file import read_lock
from rolegate.gateway.settings_file import read_settings
from rolegate.model.errors import Error
from tests.cli.in_process import run

TOKEN = "a1B2c3D4e5F6g7H8i9"
# A server with one tool, which starts at once.
SCRIPT = """
import json, sys
results = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "tiny", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "hello", "inputSchema": {"type": "object"}}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result, error = results.get(message["method"]), {"code": -32601, "message": "No"}
        answer = {"result": result} if result else {"error": error}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""
TINY = {"command": sys.executable, "args": ["-ISc", SCRIPT]}


def converted(folder, document, name="mcp.json", encoding="utf-8"):
    """Returns the servers as the gateway reads them back, and the text of gateway.toml."""
    (source := folder / name).parent.mkdir(exist_ok=True)
    source.write_text(document if isinstance(document, str) else json.dumps(document), encoding)
    variables = Variables()
    text = settings_text("acme", read_servers(source, variables))
    (home := folder / "gateway").mkdir()
    (home / "gateway.toml").write_text(text)
    (home / "gateway.env").write_text(variables.file_text())
    servers = read_settings(home / "gateway.toml").servers
    return {name: server.source(home) for name, server in servers.items()}, text


def one(folder, **entry):
    servers, text = converted(folder, {"mcpServers": {"a": entry}})
    return servers["a"], text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "form", ['{"mcpServers": %s}', '{"servers": %s}', '{"mcp": {"servers": %s}}']
)
def test_each_clients_file_is_read_with_its_comments(tmp_path, form, encoding):
    inside = '{ // mine\r\n "a": {"serverUrl": "https://a.example//mcp", /* é */ }, }'
    servers, _ = converted(tmp_path, form % inside, encoding=encoding)
    assert servers["a"].url == "https://a.example//mcp"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api-key", "hunter2"],
        ["--token=hunter2"],
        ["--password", "/hunter2=x"],
        ["postgresql://me:hunter2@db/x"],
        ["postgresql://me:p@ss/hunter2@db:5432/x"],
        ["--db=redis://:hunter2@db"],
        ["https://hunter2@a.example/x"],
        ["https://a.example/x?a=1&api_key=hunter2"],
        [f"https://a.example/s/hunter2{TOKEN}/mcp"],
        ["-e", "ANYTHING=hunter2"],
        ["--config", '{"apiKey": "hunter2", "cost": "$5"}'],
        ["--header", "Authorization: Bearer hunter2"],
        ["-c", "server --token hunter2"],
        ["Server=db;Password=hunter2"],
        ["me:hunter2@tcp(db)/x"],
        ["ghp_hunter2hunter2"],
        ["https://a.example:8443/?sig[0]=hunter2"],
        ["https://me:p/hunter2@a.example/x"],
    ],
)
def test_a_secret_in_an_argument_moves_out_and_comes_back(tmp_path, arguments):
    source, text = one(tmp_path, command="npx", args=arguments)
    assert "hunter2" not in text
    assert source.command == ["npx", *arguments]


@pytest.mark.parametrize(
    "value",
    ["hunter2", "hunter2\\", " hunter2 # x", "hunter2\n'\"\\n\r\n", "$hunter2$$", "hunter2é"],
)
def test_any_value_survives_the_environment_file(tmp_path, value):
    env = {"FIRST": value, "SECOND": f'"{value}'}
    source, text = one(tmp_path, command="npx", env=env)
    assert "hunter2" not in text
    assert source.env == env


def test_plain_settings_stay_in_the_file(tmp_path):
    arguments = ["-y", "@scope/server@1.2.3", "--config", "/etc/a.json", "https://a.example/@b/c"]
    arguments += [f"image@sha256:{TOKEN}", "git+ssh://git@a.example/b@v1", "-e", "TOKEN"]
    env = {"LOG_LEVEL": "warn", "PORT": 80, "DEBUG": True, "STORE": "/srv/a.json", "EMPTY": ""}
    source, text = one(tmp_path, command="npx", args=arguments, env=env)
    assert "MCP_" not in text
    assert (source.env["PORT"], source.env["DEBUG"]) == ("80", "true")


def test_placeholders_keep_their_meaning(tmp_path, monkeypatch):
    for name, value in {"WHO": "rita", "SET": "set", "MCP_API_KEY": "typed"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / ".env").write_text("export A='from the file'\nB=loses\n")
    arguments = ["${workspaceFolder}/x", "${env:WHO}", "${SET:-no}", "${UNSET:-yes}", "${UNSET2:-}"]
    arguments += ["postgresql://me:hunter2@${WHO}/x", "https://a.example/?key=${SET}&a=$1"]
    entry = {"command": "npx", "args": arguments, "envFile": "${workspaceFolder}/.env"}
    entry["env"] = {"B": "${input:api-key}", "C": "${input:region}"}
    document = {"inputs": [{"id": "region", "default": "eu"}], "servers": {"a": entry}}
    servers, text = converted(tmp_path, document, ".vscode/mcp.json")
    source, urls = (
        servers["a"],
        ["postgresql://me:hunter2@rita/x", "https://a.example/?key=set&a=$1"],
    )
    assert source.command == ["npx", f"{tmp_path}/x", "rita", "set", "yes", "", *urls]
    assert "hunter2" not in text
    assert "https://a.example/?key=${SET}&a=$$1" in text
    assert source.env == {"A": "from the file", "B": "typed", "C": "eu"}


@pytest.mark.parametrize(
    ("entry", "folder"),
    [
        ({"command": "./server"}, ""),
        ({"command": "python -m server"}, ""),
        ({"command": "uvx", "args": ["server", "--db=./notes.db"]}, ""),
        ({"command": "npx", "args": ["server", "."]}, ""),
        ({"command": "npx", "cwd": "work"}, "work"),
        ({"command": "cmd", "args": ["/c", "npx", "-y", "@scope/server", "/srv"]}, "gateway"),
    ],
)
def test_a_command_with_relative_paths_starts_where_it_did(tmp_path, entry, folder):
    assert one(tmp_path, **entry)[0].folder == str(tmp_path / folder)


def test_mcp_remote_is_unwrapped(tmp_path):
    arguments = [
        "-y",
        "mcp-remote@latest",
        "https://a.example/sse",
        "--header",
        "Authorization:${A}",
    ]
    arguments += ["--header", "Accept: text/event-stream"]
    source, text = one(tmp_path, command="npx", args=arguments, env={"A": "Bearer hunter2"})
    assert (source.command, source.url) == ([], "https://a.example/mcp")
    assert source.headers == {"authorization": "Bearer hunter2"}
    assert "hunter2" not in text


def test_names_are_made_valid_and_distinct(tmp_path):
    names = [
        "My Files",
        "my-files",
        "My-Files",
        "io.example/db",
        "21st",
        "日本",
        "x" * 40,
        "x" * 41,
    ]
    entries = {name: {"url": f"https://a.example/{at}"} for at, name in enumerate(names)}
    servers, _ = converted(tmp_path, {"servers": entries})
    expected = ["my-files", "my-files-2", "My-Files-3", "db", "server-21st", "server", "x" * 32]
    assert list(servers) == [*expected, "x" * 26 + "-2"]


def test_an_entry_that_is_broken_or_disabled_spoils_no_other(tmp_path):
    entries = {"a": 1, "b": {}, "c": {"command": "x", "args": "y"}, "ok": {"command": "x"}}
    entries["d\n[servers.e]"] = {"command": "x", "envFile": "absent"}
    servers, text = converted(tmp_path, {"servers": entries})
    assert (list(servers), text.count("Left out")) == (["ok"], 4)


@pytest.mark.parametrize(
    ("text", "words"), [('{\n"a": hunter2}', "mcp.json:2: not valid JSON"), ("[]", "no servers")]
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, text, words):
    with pytest.raises(Error, match=words):
        converted(tmp_path, text)


def init(folder, servers):
    (source := folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    arguments = folder / "gateway", "--from", source, "--workspace", "acme"
    return run("gateway", "init", *arguments, LOGNAME="rita")


def test_access_is_one_edit_away(tmp_path):
    ran = init(tmp_path, {"tiny": TINY})
    assert (ran.code, ran.err) == (0, "")

    home = tmp_path / "gateway"
    flag = "--gateway", home / "gateway.toml"
    assert set(read_lock(home / "gateway.lock")) == {"tiny"}
    assert run("check", "rita", "acme", "tiny/hello", *flag).code == 1
    roles = home / "policy/roles.csv"
    roles.write_text(roles.read_text().replace("# g, rita,", "g, rita,"))
    assert run("check", "rita", "acme", "tiny/hello", *flag).code == 0
    assert run("members", "list", "acme", "--as", "rita", *flag).code == 0
    assert run("keys", "create", "rita", "acme", "laptop", *flag).code == 0


@pytest.fixture
def guarded():
    """The URL of a server that wants a token."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/mcp"
        server.shutdown()


def test_servers_that_fail_are_reported_and_the_rest_are_kept(tmp_path, guarded):
    (home := tmp_path / "gateway").mkdir()
    (home / ".gitignore").write_text("mine")
    servers = {
        "role": TINY,
        "wide": TINY | {"env": {"ROOT": str(tmp_path)}},
        "crash": {"command": "sh", "args": ["-c", "echo $A >&2"], "env": {"A": "hunter2"}},
        "input": TINY | {"env": {"A": "${input:key}"}},
        "guarded": {"url": guarded},
        "off": TINY | {"disabled": True},
        "odd": {"command": "npx", "args": ["\x7f"]},
    }
    ran = init(tmp_path, servers)
    text = (home / "gateway.toml").read_text()
    assert ran.code == 1
    assert list(read_settings(home / "gateway.toml").servers) == ["role", "wide"]
    assert run("validate", "--policies", home / "policy").code == 0
    assert f"wide: It is given {tmp_path}, which holds" in ran.err
    assert "MCP_KEY is not set" in ran.err
    assert 'auth = "oauth"' in ran.err
    assert '# auth = "oauth"' in text
    assert "MCP_CRASH_A" in ran.out
    assert "hunter2" not in ran.out + ran.err + text
    assert stat.S_IMODE((home / "gateway.env").stat().st_mode) == 0o600
    assert {"mine", "gateway.env", "gateway.key"} < set((home / ".gitignore").read_text().split())

    again = init(tmp_path, {"other": TINY})
    assert (again.code, (home / "gateway.toml").read_text()) == (2, text)


def test_nothing_is_written_unless_a_server_answers(tmp_path, guarded):
    ran = init(tmp_path, {"a": {"command": "/no/such/program"}})
    assert (ran.code, (tmp_path / "gateway").exists()) == (2, False)
    assert init(tmp_path, {"a": {"url": guarded}}).code == 1
    assert run("validate", "--gateway", tmp_path / "gateway/gateway.toml").code == 0

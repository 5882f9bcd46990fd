"""`gateway.toml`: what it may say, how its mistakes are reported, and what it opens."""

import re
import stat

import pytest

from rolegate.client import Caller
from rolegate.gateway.connection import open_client, read_secret_key
from rolegate.gateway.settings_file import SERVING, InvalidSettings, read_settings
from rolegate.model.errors import Error
from tests.cli.in_process import run
from tests.support.processes import ADMIN_TOKEN
from tests.support.templates import migrated

TOP = 'policies = "policy"\nworkspace = "acme"\n'
SIGN_IN = '[sign_in]\nissuer = "https://login.example"\nclient_id = "rolegate"\n'
COMMAND = TOP + '[servers.a]\ncommand = ["a"]\n'
URL = TOP + '[servers.a]\nurl = "https://a.example/mcp"\n'


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (file := tmp_path / "gateway.toml").write_text(text, encoding)
        return file

    return write


def problems(file):
    with pytest.raises(InvalidSettings) as raised:
        read_settings(file)
    return raised.value.problems


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_secrets_are_read_and_paths_are_relative_to_the_file(
    write, tmp_path, monkeypatch, encoding
):
    monkeypatch.setenv("OIDC_SECRET", "from-the-environment")
    (tmp_path / "gateway.env").write_text("OIDC_SECRET=overridden\nCRM=from-the-env-file\n")
    (tmp_path / "token").write_text("from-a-file\n")
    text = f"""url = "https://MCP.example:443/"
decision_log = "calls.jsonl"
{TOP}{SIGN_IN}client_secret = {{ env = "OIDC_SECRET" }}
audience = "https://mcp.example/mcp"

[servers.files]
command = ["files", {{ template = "--key=${{CRM}}$$" }}]
env = {{ LEVEL = "warn", TOKEN = {{ file = "token" }} }}
cwd = "work"

[servers.crm]
url = "https://crm.example/mcp"
headers = {{ Authorization = {{ template = "Bearer ${{CRM}}" }} }}
"""
    settings = read_settings(write(text.replace("\n", "\r\n"), encoding))
    files, crm = (server.source(tmp_path) for server in settings.servers.values())
    assert (settings.url, settings.policies) == ("https://mcp.example", tmp_path / "policy")
    assert settings.database == f"sqlite:///{tmp_path}/rolegate.db"
    assert settings.decision_log == str(tmp_path / "calls.jsonl")
    assert settings.sign_in.client_secret.get_secret_value() == "from-the-environment"
    assert settings.sign_in.audience == ["https://mcp.example/mcp"]
    assert files.command == ["files", "--key=from-the-env-file$"]
    assert files.env == {"LEVEL": "warn", "TOKEN": "from-a-file"}
    assert files.folder == str(tmp_path / "work")
    assert crm.headers == {"authorization": "Bearer from-the-env-file"}
    assert set(settings.secret_files) == {tmp_path / "token", tmp_path / "gateway.env"}
    assert "from-" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 0, "no policy is named"),
        (TOP + 'database = ""', 3, "database is empty"),
        (TOP + "decision_log = 0", 3, "decision_log is not text"),
        (TOP + "sign_in = 1", 3, "write [sign_in]"),
        (TOP + SIGN_IN + 'user_claim = ""', 6, "user_claim is empty"),
        (TOP + SIGN_IN + "audience = []", 6, "audience is empty"),
        (URL.replace("//", "//u:p@") + 'auth = "identity"', 4, "url is shown to others"),
        (TOP + 'lisen = "x"', 3, 'unknown key "lisen"; did you mean "listen"?'),
        (TOP + 'file = "x"', 3, 'unknown key "file"'),
        (TOP + "listen = 8000", 3, "listen is not text; put it in double quotes"),
        (TOP + 'url = "https://a.example"\nlisten = "0.0.0.0:80"', 4, "needs TLS"),
        (TOP + 'unsafe_plaintext = true\nlisten = "0.0.0.0:80"', 4, "needs a url"),
        (TOP + 'url = "https://a.example/mcp"', 3, "only a scheme, a host and a port"),
        (TOP + 'url = "http://a.example"', 3, "use https"),
        (TOP + 'allow_origins = ["*"]', 3, "not one origin"),
        (TOP + 'tls_cert = "c.pem"', 3, "tls_cert needs tls_key"),
        (TOP + 'server = "127.0.0.1:1"', 1, "policies does not go with server"),
        (TOP + 'rules = "database"', 1, "does not go with rules"),
        (TOP + 'database = "mysql://x"', 3, "a database URL is"),
        (TOP + 'database = "postgresql://u:p@db/x"', 3, "holds a password"),
        (TOP + 'secret_key = "abc"', 3, 'write { env = "VARIABLE" }'),
        (TOP + 'secret_key = { env = "UNSET_ONE" }', 3, "UNSET_ONE is not set"),
        (TOP + 'secret_key = { file = "absent" }', 3, "No such file"),
        (TOP + "decision_log = false\ndecision_retention_days = 3", 4, "a retention needs"),
        ('policies = "p"\nworkspace = ""', 2, "workspace is empty"),
        ('server = "far.example:50051"', 1, "on another machine"),
        ('policies = "p"\n' + SIGN_IN + 'groups_claim = "g"', 5, "every workspace"),
        (TOP + '[sign_in]\nissuer = "https://a.example"', 3, "client_id is missing"),
        (TOP + SIGN_IN + 'jwt_scopes = "ignore"', 6, "needs audience"),
        (TOP + SIGN_IN + 'scopes = ["openid email"]', 6, "not a list of single words"),
        (TOP + '[servers."my files"]\ncommand = ["a"]', 3, "cannot be a server's name"),
        (TOP + "[servers.a]", 3, "no command and no url"),
        (TOP + '[[servers]]\ncommand = ["a"]', 3, "write [servers.NAME]"),
        (TOP + '[servers.a]\ncommand = "npx a"', 4, "not a list"),
        (COMMAND + 'args = ["b"]', 5, "put the arguments in command"),
        (COMMAND + 'listen = "x"', 5, "move it above"),
        (COMMAND + 'url = "https://a.example"', 5, "url does not go with command"),
        (COMMAND + 'auth = "identity"', 5, "auth needs url"),
        (COMMAND + 'shared = "false"', 5, "shared is not true or false"),
        (COMMAND + "max_upstreams = 0", 5, "greater than or equal to 1"),
        (COMMAND + "env = { PORT = 80 }", 5, "put it in quotes"),
        (COMMAND + 'env = { ROLEGATE_KEY = "a" }', 5, "for rolegate alone"),
        (COMMAND + 'env = { A = { env = "ROLEGATE_ADMIN_TOKEN" } }', 5, "for rolegate alone"),
        (URL + 'auth = "identity"\nshared = true', 5, "auth does not go with shared"),
        (URL + 'auth = "oauth"', 5, "needs sign-in"),
        (URL + 'auth = "jwt"', 5, 'should be "identity" or "oauth"'),
        (URL + 'scopes = ["a"]', 5, 'needs auth = "oauth"'),
        (URL + 'headers = { Content-Type = "a" }', 5, "which the protocol sets"),
        (URL + 'headers = { A = "a\\nb: c" }', 5, "not one line"),
        (URL + 'auth = "identity"\nheaders = { authorization = "a" }', 5, "sets the Authorization"),
        (URL.replace("https", "http") + 'auth = "identity"', 4, "unsafe_plaintext = true"),
    ],
)
def test_a_mistake_is_named_with_its_line(write, text, line, words):
    (problem,) = problems(write(text))
    assert (problem.line, words in str(problem)) == (line, True), str(problem)


def test_all_mistakes_are_reported_at_once_with_their_lines(write):
    file = write(TOP + 'lisen = 1\n[servers.a]\ncommand = ["a"]\n[servers.b]\nshared = 1\n')
    found = problems(file)
    assert [(p.source, p.line) for p in found] == [(str(file), n) for n in (3, 7)]


@pytest.mark.parametrize(
    "text",
    [
        TOP + SIGN_IN + 'client_secret = "hunter2"',
        TOP + SIGN_IN + 'clinet_secret = "hunter2"',
        TOP + SIGN_IN + "client_secret = hunter2",
        TOP + SIGN_IN + 'client_secret = "hunter2',
        TOP + SIGN_IN + 'client_secret = { env = "hunter2" }',
        TOP + SIGN_IN + 'client_secret = { value = "hunter2" }',
        TOP + SIGN_IN + "user_claim = 1  # hunter2",
        TOP + 'database = "postgresql://u:hunter2@db/x"',
        TOP + '[servers.a]\nurl = "http://a.example/?key=hunter2"\nauth = "identity"',
        TOP + '[servers.a]\ncommand = ["a", "--key", "hunter2", 1]',
        TOP + '[servers.a]\ncommand = [\n["hunter2"] "a"]',
        TOP + 'servers = { a = { env = { A = "hunter2" } } }',
        COMMAND + 'env = { A = "hunter2", B = 1 }',
        COMMAND + '[servers.a.env]\nA = "hunter2" x',
        URL + 'headers = { "X-Key: hunter2" = "" }',
        URL + "hunter2==",
    ],
)
def test_no_report_shows_a_secret(write, text):
    assert "hunter2" not in repr(problems(write(text)))


def test_the_key_file_is_made_once_and_is_private(write, tmp_path):
    settings = read_settings(write(TOP))
    assert read_secret_key(settings) == read_secret_key(settings)
    assert stat.S_IMODE((tmp_path / "gateway.key").stat().st_mode) == 0o600
    (tmp_path / "gateway.key").write_text("")
    with pytest.raises(Error, match="at least 32"):
        read_secret_key(settings)


@pytest.mark.parametrize("text", ['server = "127.0.0.1:1"', TOP + 'database = "postgresql://db/x"'])
def test_a_gateway_that_may_have_replicas_makes_no_key_of_its_own(write, tmp_path, text):
    settings = read_settings(write(text))
    with pytest.raises(Error, match="every replica needs the same"):
        read_secret_key(settings)
    (tmp_path / "gateway.key").write_text("k" * 32 + "\n")
    assert read_secret_key(settings) == "k" * 32


@pytest.fixture
def gateway(write, tmp_path):
    """A gateway whose secrets are not set."""
    run("init", tmp_path / "policy")
    migrated(f"sqlite:///{tmp_path}/rolegate.db")
    secret = '{ env = "UNSET_ONE" }'
    return write(f"secret_key = {secret}\n{COMMAND}env.A = {secret}\n{SIGN_IN}")


@pytest.mark.anyio
async def test_a_command_changes_what_a_running_gateway_decides(gateway):
    async with open_client(read_settings(gateway, without=SERVING)) as running:
        made = run("keys", "create", "bob", "acme", "laptop", "--gateway", gateway)
        caller = Caller(token=made.out.strip())
        assert (await running.check(caller, "acme", "edit_document")).allowed
        assert run("people", "suspend", "bob", ROLEGATE_GATEWAY=str(gateway)).code == 0
        assert (await running.check(caller, "acme", "edit_document")).refusal.code
    assert run("explain", "bob", "acme", "edit_document", "--gateway", gateway).code == 1
    assert "edit_document" in run("decisions", "--gateway", gateway).out


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["roles.csv", "catalog.toml"])
async def test_access_can_be_taken_away_while_the_policy_is_invalid(gateway, name):
    flag, file = ("--gateway", gateway), gateway.parent / "policy" / name
    good = file.read_text()
    async with open_client(read_settings(gateway, without=SERVING)) as running:
        lost, kept = (run("keys", "create", "bob", "acme", n, *flag, "--json").json for n in "ab")
        file.write_text(good + "g, bob, role:Onwer, acme\n")
        assert lost["key"]["id"] in run("keys", "list", "bob", *flag).out
        assert run("keys", "revoke", "bob", lost["key"]["id"], *flag).code == 0
        assert run("people", "suspend", "alice", *flag).code == 0
        refused = run("check", "bob", "acme", "edit_document", *flag)
        assert (refused.code, "the policy" in refused.err) == (2, True)
        file.write_text(good)
        callers = Caller(token=lost["token"]), Caller("alice"), Caller(token=kept["token"])
        found = [(await running.check(one, "acme", "edit_document")).allowed for one in callers]
        assert found == [False, False, True]


def test_scim_is_offered_at_the_gateways_own_url(gateway):
    gateway.write_text(
        f'url = "https://a.example"\nlisten = "0.0.0.0:80"\nunsafe_plaintext = true\n{TOP}'
    )
    ran = run("scim", "token", "acme", "--user-id", "userName", "--gateway", gateway)
    assert (ran.code, "https://a.example/w/acme/scim/v2" in ran.err) == (0, True)


def test_commands_follow_the_rules_into_the_database(gateway, tmp_path, database):
    flag = "--gateway", gateway
    (tmp_path / "url").write_text(migrated(database))
    gateway.write_text(TOP + 'database = { file = "url" }')
    assert run("validate", *flag).code == 0
    assert run("apply", "--policies", tmp_path / "policy", "--yes", *flag).code == 0
    gateway.write_text('rules = "database"\ndatabase = { file = "url" }')
    assert run("members", "remove", "bob", "acme", *flag).code == 0
    assert run("check", "bob", "acme", "edit_document", *flag).code == 1
    assert "bob" not in run("who-can", "edit_document", "acme", *flag).out
    assert re.search("Rules +database", run("status", *flag).out)


def test_a_typed_flag_wins_over_a_variable_and_two_typed_ones_clash(gateway):
    assert run("status", "--gateway", gateway, ROLEGATE_SERVER="127.0.0.1:1").code == 0
    ran = run("validate", "--policies", gateway.parent / "policy", ROLEGATE_GATEWAY="absent")
    assert ran.code == 0
    ran = run("status", "--gateway", gateway, "--server", "127.0.0.1:1")
    assert "give --gateway or --server, not both" in ran.err


def test_a_gateway_that_names_a_service_sends_commands_there(write, shipped):
    file = write(f'server = "{shipped.address}"')
    assert "serving" in run("status", "--gateway", file, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN).out
    assert "names a service" in run("validate", "--gateway", file).err

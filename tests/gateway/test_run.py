"""`rolegate gateway run` with keys only, through the real process."""

import asyncio
import json
import signal
import socket
import ssl
import sys

import psutil
import pytest

from rolegate.cli.gateway.run import run
from rolegate.model.errors import Error
from tests.gateway.support import Gateway, free_port, new_key, write_policy
from tests.mcp.support import OLD, both_revisions, refusal, tool_names, until
from tests.support.certificates import self_signed
from tests.support.processes import ADMIN_TOKEN, eventually, has_ended, rolegate
from tests.support.rpc import call

pytestmark = pytest.mark.anyio

SECRET_KEY = "the-same-secret-for-every-replica-of-a-test"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    made = Gateway(tmp_path_factory.mktemp("run"), listen=f"127.0.0.1:{free_port()}")
    made.write(servers=made.settings["servers"] | {"gone": {"command": ["/no/such/program"]}})
    with made:
        yield made


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def pid(client, tool="crm_listContacts"):
    result = await client.call_tool(tool, {})
    assert not result.is_error, result
    return result.structured_content["pid"]


@both_revisions
async def test_a_key_reaches_two_servers_as_far_as_its_role_allows(gateway, revision):
    async with gateway.connect(gateway.key("mina"), revision=revision) as mina:
        assert {"crm_listContacts", "mail_sendEmail"} <= {*await tool_names(mina)}
        assert await pid(mina) != await pid(mina, "mail_sendEmail")
    async with gateway.connect(gateway.key("vera"), "/mcp/mail", revision) as vera:
        assert refusal(await vera.call_tool("sendEmail", {}))["code"] == "missing_permission"


async def test_without_sign_in_there_is_no_oauth_and_no_app(gateway):
    with gateway.engine() as engine:
        call(engine, "ApproveApp", user="mina", app="a", workspaces=["acme"], whole_role=True)
        token = call(engine, "IssueAppToken", user="mina", app="a").token
    async with gateway.http() as http:
        refused = await http.post("/mcp", headers=bearer(token))
        assert refused.status_code == 401
        assert "resource_metadata" not in refused.headers["www-authenticate"]
        for path in ("oauth-protected-resource/mcp", "oauth-authorization-server"):
            assert (await http.get(f"/.well-known/{path}")).status_code == 404
        for path in ("/mcp/unknown", "/w/acme/mcp"):
            assert (await http.post(path, headers=bearer(gateway.key()))).status_code == 404
        assert "rolegate console --gateway gateway.toml" in (await http.get("/admin")).text
        assert f"{gateway.url}/mcp" in (await http.get("/")).text


def test_the_start_says_where_it_serves_and_how_to_lock(gateway):
    assert f"Serving {gateway.url}/mcp\n" in gateway.log()
    warning = gateway.events("servers not locked")[0]
    assert warning["servers"] == ["crm", "mail", "gone"]
    assert f"rolegate gateway lock {gateway.file}" in warning["fix"]


async def test_a_server_cannot_be_led_to_the_gateways_files(gateway):
    async with gateway.connect(gateway.key()) as client:
        for name in ("gateway.toml", "./gateway.lock", "gateway.key", "./gateway.env", "policy"):
            assert refusal(await client.call_tool("crm_listContacts", {"path": name}))


async def test_readiness_follows_the_policy_and_not_the_servers(gateway):
    async with gateway.http() as http:
        assert (await http.get("/readyz")).status_code == 200
        moved = gateway.policies.rename(gateway.folder / "moved")
        try:
            assert (await http.get("/readyz")).status_code == 503
            assert (await http.get("/healthz")).status_code == 200
        finally:
            moved.rename(gateway.policies)
        assert (await http.get("/readyz")).status_code == 200


async def test_metrics_hold_the_engines_and_are_not_for_other_machines(gateway):
    async with gateway.connect(gateway.key()) as client, gateway.http() as http:
        await pid(client)
        text = (await http.get("/metrics")).text
        assert 'rolegate_proxy_upstreams{server="crm"}' in text
        assert 'rolegate_decisions_total{outcome="allowed"} 0.0' not in text
        assert "rolegate_policy_rules 5.0" in text
        assert text.count("# TYPE process_cpu_seconds_total") == 1
        forwarded = await http.get("/metrics", headers={"X-Forwarded-For": "192.0.2.1"})
        assert (forwarded.status_code, "metrics_token" in forwarded.text) == (403, True)


async def test_scim_is_served_at_the_url_that_the_command_prints(gateway):
    key, url = gateway.key("mina", "globex"), f"{gateway.url}/w/globex/scim/v2"
    made = rolegate("scim", "token", "globex", "--user-id", "userName", "--gateway", gateway.file)
    assert url in made.stderr
    async with gateway.http(headers=bearer(made.stdout.strip())) as provider:
        user = {"schemas": ["urn:ietf:params:scim:schemas:core:2.0:User"], "userName": "zoe"}
        created = await provider.post(f"{url}/Users", json=user)
        assert created.status_code == 201, created.text
        assert created.headers["location"] == f"{url}/Users/{created.json()['id']}"
        assert (await provider.get(f"{url}/Users")).json()["totalResults"] == 1
        assert (await provider.get("/w/acme/scim/v2/Users")).status_code == 401
        assert (await provider.get(f"{url}/Users", headers=bearer(key))).status_code == 401


async def test_tenants_have_their_own_paths_and_upstreams(tmp_path):
    with Gateway(tmp_path, workspace=None) as gateway:
        acme, globex = gateway.key("mina", "acme"), gateway.key("mina", "globex")
        async with (
            gateway.connect(acme, "/w/acme/mcp") as in_acme,
            gateway.connect(acme, "/w/acme/mcp/crm") as crm_in_acme,
            gateway.connect(globex, "/w/globex/mcp") as in_globex,
            gateway.connect(acme, "/w/globex/mcp") as astray,
        ):
            assert await pid(in_acme) == await pid(crm_in_acme, "listContacts")
            assert await pid(in_acme) != await pid(in_globex)
            refused = await astray.call_tool("crm_listContacts", {})
            assert refusal(refused)["code"] == "workspace_not_allowed"

        with gateway.engine() as engine:
            scim = call(engine, "CreateScimToken", workspace="acme", user_id_attribute="userName")
        async with gateway.http() as http:
            assert "/w/WORKSPACE/mcp" in (await http.post("/mcp")).text
            await http.post(
                "/w/acme/scim/v2/Users",
                json={"schemas": ["urn:ietf:params:scim:schemas:core:2.0:User"], "userName": "zoe"},
                headers=bearer(scim.secret),
            )
            unlisted = await http.get("/w/acme/mcp", headers=bearer(acme))
            assert (unlisted.status_code, "not_provisioned" in unlisted.text) == (403, True)
            # Someone from outside must not learn from that refusal that the workspace exists.
            outside = [
                await http.get(f"/w/{name}/mcp", headers=bearer(globex))
                for name in ("acme", "nowhere")
            ]
            assert outside[0].status_code == outside[1].status_code


async def test_it_asks_a_service_and_serves_tls(tmp_path, serve):
    service = serve("--policies", write_policy(tmp_path / "policy"))
    cert, key = self_signed(tmp_path, "gateway")
    settings = {"server": service.address, "tls_cert": str(cert), "tls_key": str(key)}
    settings |= {"server_token": {"env": "TOKEN"}, "secret_key": {"env": "KEY"}}
    variables = {"TOKEN": ADMIN_TOKEN, "KEY": SECRET_KEY}
    with Gateway(tmp_path, variables=variables, **settings) as gateway:
        async with gateway.http(verify=ssl.create_default_context(cafile=cert)) as http:
            headers = bearer(new_key(service.client())) | {"MCP-Protocol-Version": "2026-07-28"}
            headers |= {"Accept": "application/json, text/event-stream"}
            headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "crm_listContacts"}
            meta = {
                "io.modelcontextprotocol/protocolVersion": "2026-07-28",
                "io.modelcontextprotocol/clientCapabilities": {},
            }
            params = {"name": "crm_listContacts", "_meta": meta}
            message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            answer = await http.post("/mcp", json=message, headers=headers)
            assert answer.json()["result"]["content"][0]["text"] == "done"
            elsewhere = await http.get("/w/acme/scim/v2/Users")
            assert (elsewhere.status_code, "rolegate serve" in elsewhere.text) == (501, True)
            assert (await http.get("/readyz")).status_code == 200
            await asyncio.to_thread(service.stop)
            assert (await http.get("/readyz")).status_code == 503


async def test_a_changed_file_is_taken_up_and_sessions_go_on(tmp_path):
    with Gateway(tmp_path) as gateway:
        servers = gateway.settings["servers"]
        async with gateway.connect(gateway.key(), revision=OLD) as client, gateway.http() as http:
            crm, mail = await pid(client), psutil.Process(await pid(client, "mail_sendEmail"))
            page = {"Origin": "https://chat.example"}
            assert (await http.options("/mcp", headers=page)).status_code == 403

            gateway.write(servers={"crm": servers["crm"]}, allow_origins=[page["Origin"]])
            await until(lambda: has_ended(mail))
            assert "mail_sendEmail" not in await tool_names(client)
            assert (await http.options("/mcp", headers=page)).status_code == 200

            gateway.reload(servers=servers, colour="blue")
            assert "colour" in gateway.events("settings not applied")[0]["cause"]
            assert "mail_sendEmail" not in await tool_names(client)

            gateway.reload(colour=None, listen="127.0.0.1:1")
            assert "Restart" in gateway.events("settings not applied")[1]["cause"]
            assert await pid(client, "mail_sendEmail") != mail.pid
            assert await pid(client) == crm
    with gateway.engine() as engine:  # the stop has stored the last one too
        assert [each.tool for each in decisions(engine)].count("crm/listContacts") == 2


async def test_the_largest_request_follows_the_servers_limits(tmp_path):
    with Gateway(tmp_path) as gateway:
        headers = bearer(gateway.key()) | {"Accept": "application/json, text/event-stream"}
        client = {"protocolVersion": OLD, "capabilities": {}}
        client["clientInfo"] = {"name": "large", "version": "1"}
        message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
        body = json.dumps(message).ljust(33 * 2**20)
        async with gateway.http(headers=headers | {"Content-Type": "application/json"}) as http:
            assert (await http.post("/mcp", content=body)).status_code == 413
            gateway.reload(
                servers={"crm": gateway.settings["servers"]["crm"] | {"max_message_mib": 40}}
            )
            assert (await http.post("/mcp", content=body)).status_code == 200


async def test_a_stop_lets_calls_finish_and_leaves_nothing_behind(tmp_path):
    gateway = Gateway(tmp_path).start()
    try:
        async with gateway.connect(gateway.key()) as client, gateway.http() as http:
            child = psutil.Process(await pid(client))
            await client.list_tools()  # or the client would ask for the list after its call
            child.suspend()
            running = asyncio.create_task(client.call_tool("crm_listContacts", {}))
            with gateway.engine() as engine:
                await until(lambda: len(decisions(engine)) == 2)
            gateway.process.send_signal(signal.SIGINT)
            await until(lambda: gateway.events("stopping"))
            assert (await http.get("/readyz")).status_code == 503
            assert (await http.get("/healthz")).status_code == 200
            child.resume()
            assert not (await running).is_error
    finally:
        gateway.stop()
    assert eventually(lambda: has_ended(child))


def decisions(engine):
    return call(engine, "ListDecisions", workspace="acme").decisions


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "authlib", None)
    with pytest.raises(Error, match=r"its extra, \[gateway\]"):
        run(tmp_path / "gateway.toml")


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        ran = rolegate("gateway", "run", Gateway(tmp_path, listen=listen).file)
    assert (ran.returncode, f"cannot listen on {listen}" in ran.stderr) == (2, True)


async def test_who_am_i_says_that_the_endpoints_one_server_is_down(gateway):
    async with gateway.connect(gateway.key(), "/mcp/gone") as client:
        report = (await client.call_tool("whoAmI", {})).structured_content
    assert report["servers"] == [{"name": "gone", "state": "down", "problem": "cannot be started"}]

"""The back end of docs/guides/multi-tenant.md, over HTTP and through a release."""

import runpy
import sys

import httpx2
import pytest

from rolegate.client import Caller
from tests.cli.in_process import run
from tests.mcp.manual import ADDRESS, block, write_files
from tests.mcp.support import listening
from tests.support.policies import append, edit
from tests.support.rpc import call, verdict

PAGE = "guides/multi-tenant.md"
AUTH = "def signed_in(request):\n    return request.headers['x-user']\n"


def test_the_members_back_end_fits_in_twenty_lines():
    assert len([line for line in block(PAGE, "# members.py").splitlines() if line]) <= 20


@pytest.mark.anyio
async def test_customers_sign_up_and_manage_their_members_through_a_release(
    tmp_path, database, serve, monkeypatch
):
    policy = tmp_path / "policy"
    release = ("apply", "--shared-only", "--policies", policy, "--database", database, "--yes")
    assert not run("init", policy, "--example", "mail").code
    assert not run(*release).code
    service = serve("--rules", "database", "--database", database, ROLEGATE_ACCOUNT_TOKEN="secret")
    write_files(PAGE, tmp_path)
    (tmp_path / "auth.py").write_text(AUTH)
    edit(tmp_path / "sign_up.py", ADDRESS, service.address)
    monkeypatch.setenv("ROLEGATE_ACCOUNT_TOKEN", "secret")
    monkeypatch.syspath_prepend(tmp_path)
    app = runpy.run_path(str(tmp_path / "app.py"))["app"]
    client = sys.modules["sign_up"].client
    for name in ("auth", "sign_up", "members"):
        del sys.modules[name]

    async with client, listening(app) as url, httpx2.AsyncClient(trust_env=False) as browser:

        async def ask(user, method, path, body=None):
            target = httpx2.URL(url).join(path)
            return await browser.request(method, target, json=body, headers={"x-user": user})

        for user, method, path, body, status in (
            ("olga", "PUT", "/acme", None, 201),
            ("eve", "PUT", "/acme", None, 409),
            ("eve", "PUT", "/ACME", None, 404),
            ("eve", "PUT", "/evil", None, 201),
            ("eve", "GET", "/acme/members", None, 403),
            ("eve", "PUT", "/acme/members/eve", ["Owner"], 403),
            ("olga", "PUT", "/acme/members/adam", ["Admin"], 204),
            ("adam", "PUT", "/acme/members/mina", ["Member"], 204),
            ("adam", "PUT", "/acme/members/mina", ["Membre"], 400),
            ("adam", "PUT", "/acme/members/mina", "Member", 400),
            ("adam", "PUT", "/acme/members/mina", {"Member": "soon"}, 400),
            ("adam", "PUT", "/acme/members/adam", ["Owner"], 403),
            ("adam", "DELETE", "/acme/members/olga", None, 403),
        ):
            assert (await ask(user, method, path, body)).status_code == status, (user, path, body)
        assert "last_owner" in (await ask("olga", "DELETE", "/acme/members/olga")).json()["error"]
        operator, sender = service.client(), {"from": "hi@acme.mail.example"}
        assert verdict(operator, "olga", arguments=sender) == "allowed"
        assert verdict(operator, "eve", "evil", arguments=sender) == "address_not_granted"
        scopes = {"permissions": ["emails:organize"]}
        key = call(operator, "CreateApiKey", user="mina", workspace="acme", name="k", scopes=scopes)

        for name in ("catalog.toml", "roles.csv"):
            edit(policy / name, "emails:organize", "threads:organize")
        append(policy / "catalog.toml", block(PAGE, "[renamed]"))
        assert not run(*release).code
        assert verdict(operator, Caller(token=key.token), tool="snoozeThread") == "allowed"
        assert (await ask("adam", "DELETE", "/acme/members/mina")).status_code == 204
        assert (await ask("adam", "GET", "/acme/members")).json() == [
            {"user": "adam", "roles": ["Admin"]},
            {"user": "olga", "roles": ["Owner"]},
        ]

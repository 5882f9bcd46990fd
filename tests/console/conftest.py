from functools import partial

import pytest

from tests.console.browsing import sign_in
from tests.console.support import Person, host, served
from tests.mcp.oauth.conftest import chromium, page  # noqa: F401
from tests.mcp.oauth.support import ACCOUNT_TOKEN
from tests.support import tenants
from tests.support.processes import Server
from tests.support.rpc import call
from tests.support.services import apply, sql


@pytest.fixture(scope="session")
def tenants_service(tmp_path_factory):
    home = tmp_path_factory.mktemp("console")
    policies = tenants.write(home / "policies")
    url = apply(f"sqlite:///{home}/rolegate.db", policies)
    flags = ("--database", url, "--rules", "database", "--decision-log", "database")
    with Server(home, *flags, ROLEGATE_ACCOUNT_TOKEN=ACCOUNT_TOKEN) as server:
        server.policies, server.url, server.rpc = policies, url, server.client()
        yield server


@pytest.fixture
def rpc(tenants_service):
    """The admin token's client, to a service that holds the policy of tests/support/tenants.py."""
    server = tenants_service
    call(server.rpc, "ListDecisions")  # which has the last ones written
    apply(server.url, server.policies)
    tables = ("api_key", "approval", "history", "decision", "decision_gap")
    tables += ("invitation", "person")
    sql(server.url, *(f"DELETE FROM rolegate_{table}" for table in tables))
    return server.rpc


@pytest.fixture
async def account_client(tenants_service, rpc):
    async with tenants_service.async_client(ACCOUNT_TOKEN) as client:
        yield client


@pytest.fixture
def as_(account_client):
    """Gives a person who is signed in to a host application, which has only the account token."""
    return partial(Person, host(account_client))


@pytest.fixture
async def site(page, account_client):  # noqa: F811
    """The origin of a console that adds anyone, at which olga is signed in."""
    async with served(account_client, unsafe_add_anyone=True) as origin:
        await sign_in(page, origin, "olga")
        # Or a page that asks would take no click for its first moments.
        await page.add_init_script(
            "addEventListener('DOMContentLoaded', () => document.body.style.animation = 'none')"
        )
        yield origin


@pytest.fixture
def olga(account_client):
    """The Owner, signed in to a console that adds anyone."""
    return Person(host(account_client, unsafe_add_anyone=True), "olga")

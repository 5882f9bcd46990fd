import pytest
from playwright.async_api import expect

from tests.mcp.oauth.support import ACCOUNT_TOKEN, Host, Site
from tests.mcp.support import listening
from tests.support.browser import launched
from tests.support.policies import copy_shipped
from tests.support.processes import Server
from tests.support.rpc import call

PATIENCE = 60_000  # only ends a test that would hang


@pytest.fixture(scope="session")
def account_service(tmp_path_factory):
    """A test that edits its `policies` puts them back."""
    home = tmp_path_factory.mktemp("accounts")
    policies = copy_shipped(home / "policies")
    with Server(home, "--policies", policies, ROLEGATE_ACCOUNT_TOKEN=ACCOUNT_TOKEN) as server:
        server.policies, server.rpc = policies, server.client()
        yield server


@pytest.fixture(scope="module")
async def account_client(account_service):
    async with account_service.async_client(ACCOUNT_TOKEN) as client:
        yield client


@pytest.fixture
def host(account_service, account_client):
    """A host application, at which mina has no apps yet."""
    call(account_service.rpc, "RevokeUser", user="mina")
    return Host(account_client)


@pytest.fixture
async def site(host, account_client):
    """Another, on a loopback port."""
    async with listening(site := Site()) as mcp_url:
        site.url, site.host = mcp_url.removesuffix("/mcp"), Host(account_client, mcp_url)
        async with site.host.asgi.router.lifespan_context(site.host.asgi):
            yield site


@pytest.fixture(scope="module")
async def chromium():
    expect.set_options(timeout=PATIENCE)
    async with launched() as browser:
        yield browser


@pytest.fixture
async def page(chromium):
    async with await chromium.new_context(viewport={"width": 320, "height": 640}) as context:
        context.set_default_timeout(PATIENCE)
        yield await context.new_page()

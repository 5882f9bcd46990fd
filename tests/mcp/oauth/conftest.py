import pytest

from tests.mcp.oauth.support import ACCOUNT_TOKEN, Host
from tests.support.policies import copy_shipped
from tests.support.processes import Server
from tests.support.rpc import call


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

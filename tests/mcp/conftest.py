import pytest

from tests.mcp.support import FRONTEND_TOKEN
from tests.support.policies import append, copy_shipped
from tests.support.processes import Server

BEYOND_TOOLS = """
[prompts.draftReply]
requires = ["drafts:write"]

[prompts.summarize]
requires = ["emails:read"]
addresses = { mailbox = "read" }

[resources."mail://invoices"]
requires = ["billing:read"]

[resources."mail://boxes/{mailbox}/{folder}"]
requires = ["emails:read"]
addresses = { mailbox = "read" }
"""


@pytest.fixture(scope="session")
def office_service(tmp_path_factory):
    """One service for the guard's tests. A test that edits its `policies` puts them back."""
    home = tmp_path_factory.mktemp("office")
    policies = copy_shipped(home / "policies")
    append(policies / "catalog.toml", BEYOND_TOOLS)
    with Server(home, "--policies", policies, ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN) as server:
        server.policies = policies
        yield server


@pytest.fixture(scope="module")
async def gate(office_service):
    async with office_service.async_client(FRONTEND_TOKEN) as client:
        yield client


@pytest.fixture(params=["mcp", "fastmcp"])
def office(request, gate):
    """Makes an `Office` with each SDK."""
    from tests.mcp.office import Office

    return lambda **settings: Office(request.param, gate, **settings)

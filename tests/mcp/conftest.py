import pytest

from rolegate.embedded import AsyncEngine
from tests.mcp.support import FRONTEND_TOKEN
from tests.support import company
from tests.support.policies import append, copy_shipped
from tests.support.processes import Server
from tests.support.transports import Embedded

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


def _policy(home):
    policies = copy_shipped(home / "policies")
    append(policies / "catalog.toml", BEYOND_TOOLS)
    return policies


@pytest.fixture(scope="session")
def office_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("office")
    policies = _policy(home)
    with Server(home, "--policies", policies, ROLEGATE_FRONTEND_TOKEN=FRONTEND_TOKEN) as server:
        server.policies = policies
        yield server


@pytest.fixture(scope="session")
def office_engine(tmp_path_factory):
    home = tmp_path_factory.mktemp("office")
    with Embedded(_policy(home), f"sqlite:///{home}/rolegate.db") as engine:
        yield engine


@pytest.fixture(scope="module")
def office_service(request):
    """A server, or an engine in a module that sets IN_PROCESS.

    A test that edits its `policies` puts them back.
    """
    in_process = getattr(request.module, "IN_PROCESS", False)
    return request.getfixturevalue("office_engine" if in_process else "office_server")


@pytest.fixture(scope="module")
async def gate(office_service):
    async with office_service.async_client(FRONTEND_TOKEN) as client:
        yield client


@pytest.fixture(params=["mcp", "fastmcp"])
def office(request, gate):
    """Makes an `Office` with each SDK."""
    from tests.mcp.office import Office

    return lambda **settings: Office(request.param, gate, **settings)


@pytest.fixture
def company_policies(tmp_path):
    from tests.mcp.firm import MORE_ENTRIES

    policies = company.write(tmp_path / "company")
    append(policies / "catalog.toml", MORE_ENTRIES)
    return policies


@pytest.fixture
async def company_engine(company_policies):
    async with AsyncEngine(company_policies, timeout=20) as engine:
        yield engine


@pytest.fixture(params=["mcp", "fastmcp"])
def firm(request, company_engine):
    """Makes a `Firm` with each SDK."""
    from tests.mcp.firm import Firm

    return lambda client=company_engine, **settings: Firm(request.param, client, **settings)

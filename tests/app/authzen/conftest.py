import pytest

from tests.support import company
from tests.support.authzen import HTTP, Pdp
from tests.support.processes import Server

MORE = """
[tools.attach]
requires = ["files:read"]
objects = { "message.files?[].path" = "file:read" }

[tools.copy]
requires = ["files:read"]
objects = { source = "file:read", target = "file:write" }

[tools.inbox]
requires = ["files:read"]
addresses = { mailbox = "read" }

[tools."tools/list"]
public = true
objects = { server = "site:read" }

[prompts.summary]
requires = ["mail:send"]
"""


@pytest.fixture(scope="session")
def firm_server(tmp_path_factory):
    """On the company's policy, for tests that change no rule."""
    home = tmp_path_factory.mktemp("firm")
    policies = company.write(home / "policies")
    (policies / "catalog.toml").write_text(company.CATALOG + MORE)
    with (policies / "objects.csv").open("a") as objects:
        objects.write("p, kim, acme, file, /notes/a, write\np, kim, acme, file, /notes/b, read\n")
    with (policies / "roles.csv").open("a") as roles:
        roles.write("g, kim, role:Reader, north/süd\n")
    with Server(home, *HTTP, "--policies", policies) as server:
        yield server


@pytest.fixture
def firm(firm_server):
    with Pdp(firm_server) as client:
        yield client

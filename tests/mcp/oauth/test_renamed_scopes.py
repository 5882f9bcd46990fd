"""Pages that were loaded before a release still post a permission's old name."""

import pytest

from tests.mcp.oauth.support import APPS, submit
from tests.support.oauth import approval
from tests.support.policies import copy_shipped
from tests.support.releases import NEW, OLD, rename

pytestmark = pytest.mark.anyio


@pytest.fixture
def policies(account_service):
    yield account_service.policies
    copy_shipped(account_service.policies)


async def test_a_ticked_permission_counts_under_its_new_name(host, account_service, policies):
    consenting, narrowing = await host.app(), await host.app()
    url = await consenting.consent_url(scope=f"{OLD} emails:read")
    await narrowing.connect(access="some", permission=[OLD, "emails:read", "emails:send"])
    rename(policies)

    tokens = await consenting.connect(url, access="some", permission=OLD)
    assert tokens["scope"] == NEW
    choice = {"workspace": "acme", "access": "some", "permission": [OLD, "emails:read"]}
    await submit(host.browser(), APPS, action="narrow", app=narrowing.id, **choice)
    assert approval(account_service.rpc, narrowing.id).scopes.permissions == ["emails:read", NEW]

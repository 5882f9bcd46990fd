"""The page about a workspace's SCIM tokens."""

import pytest

from tests.support.rpc import call

pytestmark = pytest.mark.anyio


async def test_an_admin_sees_their_own_workspaces_tokens_and_no_secret(as_, rpc):
    assert "SCIM" not in (await as_("adam").open("members")).text
    fields = {"workspace": "acme", "user_id_attribute": "userName", "domains": ["acme.example"]}
    made = call(rpc, "CreateScimToken", name="<b>Okta", **fields)
    try:
        page = await (await as_("adam").open("members")).follow("Identity provider")
        for words in ("0 people", made.token.id, "ending with @acme.example", "None recorded"):
            assert words in page.text
        assert "<b>Okta" not in page.response.text and made.secret not in page.response.text
        assert "No identity provider" in (await as_("globex-boss").open("scim", "globex")).text
        assert (await as_("globex-boss").open("scim")).status == 403
    finally:
        call(rpc, "RevokeScimToken", workspace="acme", id=made.token.id)

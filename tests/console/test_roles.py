"""The matrix, and custom roles."""

import pytest

from tests.support.rpc import call, verdict

pytestmark = pytest.mark.anyio


async def test_the_matrix_sets_roles_against_permissions_and_their_tools(as_):
    page = await as_("mina").open("roles")
    assert "Admin Built in Billing Built in Member Built in Owner Built in Viewer" in page.text
    assert "Send send ✓ No ✓ ✓ No" in page.text
    assert "Create a role" not in page.link_labels()
    assert "Admin" not in (await page.press("Search", search="view")).text


async def test_a_role_is_created_changed_and_deleted(as_, rpc):
    form = await (await as_("olga").open("roles")).follow("Create a role")
    taken = await form.press("Review", name="Viewer", permission="bill")
    assert (taken.status, taken.typed("Review")["permission"]) == (409, ["bill"])
    assert "There is a role named Viewer already." in taken.text
    twin = await form.press("Review", name="viewer", permission="bill")
    assert "There is a role Viewer. Choose a name that is less like it." in twin.text
    role = await (await taken.press("Review", name="Clerk", include="Viewer")).press("Save")
    call(rpc, "SetMember", workspace="acme", user="nina", roles=["Clerk"])
    assert verdict(rpc, "nina", tool="pay") == "allowed"

    review = await role.press("Review", permission="send")
    assert "nina Loses pay Permission: Pay. Gains send Permission: Send." in review.text
    assert "Removed the role Clerk has the permission “Pay”" in review.text
    role = await review.press("Save")
    assert verdict(rpc, "nina", tool="pay") == "missing_permission"

    held = await role.press("Delete this role")
    assert (held.status, "has 1 member" in held.text) == (409, True)
    review = await held.press("Delete this role", heir="Billing")
    for _ in range(2):
        assert "Clerk" not in (await review.press("Yes, remove")).text
    assert verdict(rpc, "nina", tool="pay") == "allowed"
    assert (await as_("olga").open("role", name="Clerk")).status == 404


async def test_a_shared_role_is_added_to_in_one_workspace(as_, rpc):
    role = await as_("olga").open("role", name="Viewer")
    role = await (await role.press("Review", permission="bill")).press("Save")
    assert verdict(rpc, "vera", tool="pay") == "allowed"
    assert (
        "Pay"
        not in (await as_("globex-boss").open("role", "globex", name="Viewer")).text.split(
            "Add to"
        )[0]
    )
    await (await role.press("Remove what was added")).press("Yes, remove")
    assert verdict(rpc, "vera", tool="pay") == "missing_permission"


async def test_a_role_that_someone_else_changed_is_not_overwritten(as_, rpc):
    call(rpc, "CreateRole", workspace="acme", name="Clerk", permissions=["read", "bill"])
    form = await as_("olga").open("role", name="Clerk")
    call(rpc, "UpdateRole", workspace="acme", name="Clerk", permissions=["read"])
    page = await form.press("Review", permission=["read", "bill", "send"])
    assert (page.status, "Permissions Read Tools" in page.text) == (409, True)
    assert page.typed("Review")["permission"] == ["read", "send", "bill"]

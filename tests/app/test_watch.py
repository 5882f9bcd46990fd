import pytest

from tests.support.policies import append, edit
from tests.support.rpc import call
from tests.support.services import apply

pytestmark = pytest.mark.anyio


async def test_a_watch_names_whose_lists_may_have_changed(on_any):
    async def after(change):
        change()
        if on_any.url:
            apply(on_any.url, on_any.policies)
        told = await anext(changes)
        assert told.revision == call(admin, "GetStatus").revision
        return told.everyone, told.workspaces, told.users

    roles, admin = on_any.policies / "roles.csv", on_any.client()
    call(admin, "GetStatus")  # so that the undoing of an earlier test's changes is past
    async with on_any.async_client() as client:
        changes = client.watch()
        assert (await anext(changes)).everyone
        told = await after(lambda: append(roles, "g, zoe, role:Viewer, acme"))
        assert told == (False, [], ["zoe"])
        told = await after(lambda: append(roles, "p, role:Triage, acme, audit:read"))
        assert told == (False, ["acme"], [])
        told = await after(lambda: edit(roles, "p, role:Viewer, *, contacts:read", ""))
        assert told == (True, [], [])
        told = await after(
            lambda: call(admin, "ApproveApp", user="bill", app="a", workspaces=["acme"])
        )
        assert told == (False, [], ["bill"])
        await changes.aclose()

"""Today's client works with the released service, as it must during an upgrade."""

import pytest

from rolegate.client import Caller, Client
from tests.compat.commits import first_release
from tests.support.processes import rolegate
from tests.support.rpc import SUPPORT, fails, verdict


def test_the_released_service_judges_pruned_checks_alike(serve_released):
    server, codes = serve_released(), []
    for sender in (SUPPORT, {"from": "ceo@acme.example"}, {"from": None}, {}):
        with Client(server.address, timeout=20) as client:
            decision = client.check(Caller("mina"), "acme", "sendEmail", sender | {"body": "Hi"})
        codes.append("allowed" if decision else decision.refusal.code)
    assert codes == ["allowed", "address_not_granted", "address_required", "address_required"]


@first_release
@pytest.mark.anyio
async def test_objects_that_the_released_service_cannot_check_are_never_allowed(serve_released):
    server, objects = serve_released(), [("file", "/payroll", "read")]
    client = server.client()
    assert verdict(client, "mina") == "allowed"
    with fails("INVALID_ARGUMENT", "too old"):
        verdict(client, "mina", resolved_objects=objects)
    assert verdict(client, "vera", resolved_objects=objects) == "missing_permission"
    for stream in (True, False):
        async with server.async_client(stream=stream) as client:
            with fails("INVALID_ARGUMENT", "too old"):
                await client.check(
                    Caller("mina"), "acme", "sendEmail", SUPPORT, resolved_objects=objects
                )


@first_release
def test_the_released_service_does_nothing_on_anyones_behalf_even_for_the_admin_token(
    release, released, serve, tmp_path
):
    database = f"sqlite:///{tmp_path}/rules.db"
    apply = ("apply", "--yes", "--policies", release / "policies", "--database", database)
    assert rolegate(*apply, **released).returncode == 0
    client = serve("--rules", "database", "--database", database, forked=False, **released).client()
    vera = client.on_behalf_of(Caller("vera"), "acme")
    for attempt in (vera.members, lambda: vera.set_member("vera", ["Owner"])):
        with fails("UNAUTHENTICATED", "upgrade every replica"):
            attempt()
    assert verdict(client, "vera") == "missing_permission"

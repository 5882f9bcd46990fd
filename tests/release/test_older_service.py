"""Today's client works with the released service, as it must during an upgrade."""

from rolegate.client import Caller, Client
from tests.support.rpc import SUPPORT


def test_the_released_service_judges_pruned_checks_alike(released, serve):
    server, codes = serve(forked=False, **released), []
    for sender in (SUPPORT, {"from": "ceo@acme.example"}, {"from": None}, {}):
        with Client(server.address, timeout=20) as client:
            decision = client.check(Caller("mina"), "acme", "sendEmail", sender | {"body": "Hi"})
        codes.append("allowed" if decision else decision.refusal.code)
    assert codes == ["allowed", "address_not_granted", "address_required", "address_required"]

"""What `--decision-log database` adds to a check, with the work of its writer."""

from itertools import count

from rolegate.mcp.guard.call import new_call_id
from rolegate.v1 import decisions_pb2 as pb
from tests.bench.meter import BATCH, IN_FLIGHT, run_pass
from tests.bench.ours import Rolegate
from tests.support.services import sql

# For each way of asking: the method, calls in flight, the batch, and a pass's part of the scale.
_WAYS = {
    "unary": ("unary", IN_FLIGHT, None, 0.25),
    "stream": ("check", IN_FLIGHT, None, 1),
    "batch": ("batch", 4, BATCH, 2),
}


class Named(Rolegate):
    """Each check has a call's id, as a guard's does, since ids have an index of their own."""

    keeps = False

    async def check(self, check):
        return await super().check(check, call_id=new_call_id())

    def fill(self, request, check):
        request.call_id = new_call_id()
        return super().fill(request, check)

    async def settle(self):
        """Listing waits for the writer. The pass is charged for the listing too."""
        if self.keeps:
            await self.admin("ListDecisions", pb.ListDecisionsRequest(page_size=1))


async def cost(lab, store):
    """Two like servers take turns at the same checks. The table grows from pass to pass."""
    policy, servers, numbers = lab.policy(lab.scale.workspaces), {}, count()
    for state, flags in (("off", ()), ("on", ("--decision-log", "database"))):
        server, url = lab.on_sql(store, *policy, *flags, kind=Named)
        servers[state] = await lab.enter_async_context(server)
        servers[state].keeps = bool(flags)
        await servers[state].warm()
        await servers[state].settle()

    def kept():
        return sql(url, "SELECT count(*) FROM rolegate_decision")[0][0]

    async def sample():
        figures, number, expected = {}, next(numbers), kept()
        for way, (method, in_flight, batch, part) in _WAYS.items():
            checks = policy[0].checks(round(lab.scale.checks * part), f"{way} {number}")
            expected += len(checks)
            for state in sorted(servers, reverse=number % 2 == 1):
                found = await run_pass(servers[state], method, checks, in_flight, batch)
                figures[f"{way}_{state}"] = found["cpu"]
                figures[f"{way}_{state}_all"] = found["cpu"] + found.get("database_cpu", 0)
        assert (missing := expected - kept()) == 0, f"{missing} decisions are lost or unwritten"
        return figures | {"rows": expected}

    await sample()
    return sample

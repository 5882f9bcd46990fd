"""Measures of checks that carry asserted groups and objects."""

import os
from itertools import count, islice

from rolegate.client import Caller
from rolegate.v1 import policy_pb2 as pb
from tests.bench.company import ASSERTED, GROUPS, WORKSPACE, Call, Company
from tests.bench.meter import BATCH, IN_FLIGHT, run_pass
from tests.bench.ours import Rolegate


class Grouped(Rolegate):
    """Takes the calls of a `Company`."""

    async def check(self, call):
        caller = Caller(call.user, groups=call.groups)
        decision = await self._client(WORKSPACE).check(caller, WORKSPACE, call.tool, call.arguments)
        return "allowed" if decision else decision.refusal.code

    async def batch(self, calls):
        client, request = self._client(WORKSPACE), pb.BatchCheckInvokeRequest()
        for user, tool, groups, arguments in calls:
            whole = {"arguments": arguments, "all_arguments": True} if arguments else {}
            caller = {"user": user, "groups": groups}
            request.checks.add(caller=caller, workspace=WORKSPACE, tool=tool, **whole)
        response = await client.call(client.policy.BatchCheckInvoke, request)
        return ["allowed" if each.allowed else each.refusal.code for each in response.results]

    def verdict(self, call):
        return self.workload.verdict(call)


def _server(lab, *arguments, times=1):
    """At full scale it has 1,000 grants, or `times` as many."""
    company = Company(max(lab.scale.workspaces // GROUPS, 1) * times, lab.seed)
    return lab.fresh(company, company.write(lab.home()), *arguments, kind=Grouped)


def cost(method, in_flight, batch=None):
    """The same requests in each pass, since the first use of a grant asks Casbin."""

    async def measure(lab, _):
        usual = await lab.enter_async_context(_server(lab))
        larger = await lab.enter_async_context(_server(lab, times=100))
        passes = {
            "plain_cpu": (usual, usual.workload.plain(lab.scale.checks)),
            "groups_cpu": (usual, usual.workload.grouped(lab.scale.checks)),
            "grants_cpu": (larger, larger.workload.grouped(lab.scale.checks)),
        }

        async def sample():
            return {
                field: (await run_pass(server, method, calls, in_flight, batch))["cpu"]
                for field, (server, calls) in passes.items()
            }

        await sample()
        return sample

    return measure


def _unknown_groups():
    for n in count():
        groups = tuple(f"unknown-{n}-{place}" for place in range(ASSERTED - 1))
        paths = dict.fromkeys(["source", "destination"], "/projects/0-0/a.txt")
        yield Call("guest", "copy", (*groups, f"team-{n % 2}" if n % 3 else "unknown"), paths)


def _new_objects():
    for n in count():
        folder, domain = ("0-0", "acme") if n % 2 else (f"other-{n}", f"other-{n}")
        paths = {"source": f"/projects/0-0/{n}/a.txt", "destination": f"/projects/{folder}/{n}"}
        places = {"url": f"https://host-{n}.{domain}.example", "to": f"user-{n}@{domain}.example"}
        yield Call("guest", "copy", ("team-0",), paths)
        yield Call("guest", "share", ("team-0",), places)


def _memory(make_calls):
    """Resident size after each tenth of the calls, some allowed and some refused."""

    async def measure(lab, _):
        async def sample():
            sizes, calls = [], make_calls()
            observed = ("--metrics", "127.0.0.1:0", "--decision-log", os.devnull)
            async with _server(lab, *observed) as server:
                for _ in range(10):
                    some = list(islice(calls, lab.scale.novelties // 10))
                    await run_pass(server, "check", some[: len(some) // 5], IN_FLIGHT)
                    await run_pass(server, "batch", some[len(some) // 5 :], 4, BATCH)
                    sizes.append(server.megabytes())
            return {"growth": max(sizes) / sizes[0], "sizes": sizes}

        return sample

    return measure


unknown_groups, new_objects = _memory(_unknown_groups), _memory(_new_objects)

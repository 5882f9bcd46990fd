"""A program written against the release: `checks.py ADDRESS USER CALLS`, with CALLS in JSON.

It prints the verdicts by each client, before and after a list of tools has told it what they bind.
"""

import asyncio
import json
import sys

import rolegate
from rolegate.client import AsyncClient, Caller, Client
from tests.support.processes import ADMIN_TOKEN


async def main(address, caller, calls):
    passes, settings = [], {"token": ADMIN_TOKEN, "timeout": 20}
    with Client(address, **settings) as client:
        async with AsyncClient(address, **settings) as streaming:
            for _ in range(2):
                passes.append([client.check(caller, "acme", *call) for call in calls])
                passes.append([await streaming.check(caller, "acme", *call) for call in calls])
                client.list_tools(caller, "acme")
                await streaming.list_tools(caller, "acme")
    return [["allowed" if each else each.refusal.code for each in one] for one in passes]


if __name__ == "__main__":
    address, user, calls = sys.argv[1:]
    passes = asyncio.run(main(address, Caller(user), json.loads(calls)))
    print(json.dumps({"code": rolegate.__file__, "passes": passes}))

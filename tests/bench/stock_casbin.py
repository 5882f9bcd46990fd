"""pycasbin as it comes: one enforcer for each model, on the same files, in the caller's process."""

from contextlib import asynccontextmanager

import casbin

from rolegate.store.shipped import SHIPPED
from tests.bench.meter import Contender
from tests.bench.workload import TOOLS


class StockCasbin(Contender):
    def __init__(self, workload, folder):
        self.workload = workload
        self._roles, self._addresses = (
            casbin.Enforcer(str(SHIPPED / f"{name}.conf"), str(folder / f"{name}.csv"))
            for name in ("roles", "addresses")
        )

    def processes(self):
        return []

    async def warm(self):
        """It keeps no verdicts, and a check in each workspace would take minutes."""

    async def check(self, check):
        user, workspace, name, address, scopes, *_ = check
        if (tool := TOOLS.get(name)) is None:
            return False
        for permission in tool.requires:
            if scopes is not None and permission not in scopes:
                return False
            if not self._roles.enforce(user, workspace, permission):
                return False
        return not tool.access or self._addresses.enforce(
            user, workspace, address or "", tool.access
        )


@asynccontextmanager
async def stock_casbin(workload, folder):
    yield StockCasbin(workload, folder)

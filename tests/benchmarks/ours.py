"""rolegate and the do-nothing server, both called through rolegate's own client."""

import sys
from contextlib import AsyncExitStack, asynccontextmanager

from rolegate.client import AsyncClient, Caller
from rolegate.store.credentials.keys import create
from rolegate.store.credentials.restrictions import Restrictions
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.v1 import policy_pb2 as pb
from tests.benchmarks.meter import BATCH, IN_FLIGHT, Contender, run_pass
from tests.benchmarks.programs import running
from tests.benchmarks.workload import ARGUMENT
from tests.support.postgres import free_port
from tests.support.processes import Server

PATIENCE = 300


class Rolegate(Contender):
    def __init__(self, workload, pid, clients, postgres=None, keys=None, admin=None):
        self.workload = workload
        self.pid = pid
        self._clients = clients
        self.client = admin  # with the admin token
        self._postgres = postgres
        self._keys = keys or {}

    def database_processes(self):
        return self._postgres.processes() if self._postgres else []

    async def warm(self):
        for client in self._clients if self.decides else ():
            worker = Rolegate(self.workload, self.pid, [client])
            await run_pass(worker, "tools", list(self.workload.every_role()), IN_FLIGHT)
            await run_pass(worker, "batch", list(self.workload.every_address()), 4, BATCH)

    async def check(self, check):
        key = self._keys.get(check[:2], "")
        decision = await self._client(check.workspace).check(
            Caller("" if key else check.user, token=key, scopes=check.scopes),
            check.workspace,
            check.tool,
            check.address and {ARGUMENT: check.address},
        )
        return "allowed" if decision else decision.refusal.code

    async def unary(self, check):
        client = self._client(check.workspace)
        request = self.fill(pb.CheckInvokeRequest(), check)
        return _verdict(await client.call(client.policy.CheckInvoke, request))

    async def batch(self, checks):
        client, request = self._client(checks[0].workspace), pb.BatchCheckInvokeRequest()
        for check in checks:
            self.fill(request.checks.add(), check)
        response = await client.call(client.policy.BatchCheckInvoke, request)
        return [_verdict(result) for result in response.results]

    async def tools(self, asker):
        user, workspace = asker
        listed = await self._client(workspace).list_tools(Caller(user), workspace)
        return [tool.name for tool in listed.tools]

    async def admin(self, method, request):
        return await self.client.call(getattr(self.client.admin, method), request)

    def _client(self, workspace):
        return self._clients[hash(workspace) % len(self._clients)]

    def fill(self, request, check):
        request.caller.user, request.workspace, request.tool = check[:3]
        if check.scopes is not None:
            request.caller.scopes.SetInParent()
            request.caller.scopes.permissions.extend(check.scopes)
        if check.address:
            request.arguments.fields[ARGUMENT].string_value = check.address
        return request


def _verdict(response):
    return "allowed" if response.allowed else response.refusal.code


@asynccontextmanager
async def rolegate(
    workload,
    home,
    *arguments,
    workers=1,
    token=None,
    postgres=None,
    keys=None,
    kind=Rolegate,
    **settings,
):
    server = Server(
        home,
        *arguments,
        "--workers",
        workers,
        forked=False,
        ROLEGATE_FRONTEND_TOKEN=token,
        **settings,
    )
    async with AsyncExitStack() as cleanup:
        cleanup.push(server).start(PATIENCE)
        clients = {}
        contender = Rolegate(workload, server.process.pid, [], postgres)
        # The kernel deals connections to workers by chance, so go on until each has one.
        for _ in range(50):
            before = _connections(contender)
            client = server.async_client(token, timeout=PATIENCE)
            await cleanup.enter_async_context(client)
            await client.check(Caller("nobody"), "nowhere", "nothing")
            port = server.address.rpartition(":")[2]
            taken = (pid for pid, at, _ in _connections(contender) - before if str(at) == port)
            clients.setdefault(next(taken, None), client)
            if len(clients) == workers:
                break
        assert len(clients) == workers, "a worker takes no connections"
        admin = await cleanup.enter_async_context(server.async_client(timeout=PATIENCE))
        yield kind(workload, server.process.pid, list(clients.values()), postgres, keys, admin)


def give_keys(workload, url):
    """A key for each member, by user and workspace."""
    author = Author("CreateApiKey", "cli", revision="none")
    with Database(url) as database:
        database.migrate()
        with database.writing() as connection:
            return {
                who: create(connection, author, *who, "key", Restrictions())[0]
                for who in workload.people
            }


def _connections(server):
    return {
        (process.pid, connection.laddr.port, connection.raddr.port)
        for process in server.processes()
        for connection in process.net_connections("tcp")
        if connection.raddr
    }


@asynccontextmanager
async def do_nothing(workload, home):
    port = free_port()
    command = [sys.executable, "-m", "tests.benchmarks.do_nothing", str(port)]
    with running(command, port, home) as pid:
        async with AsyncClient(f"127.0.0.1:{port}", timeout=PATIENCE) as client:
            server = Rolegate(workload, pid, [client])
            server.decides = False
            await server.tools(workload.people[0])
            yield server

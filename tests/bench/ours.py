"""rolegate by each way in, and the do-nothing server."""

import sys
from contextlib import AsyncExitStack, asynccontextmanager, closing

import psutil

from rolegate.client import AsyncClient, Caller
from rolegate.embedded import Engine
from rolegate.v1 import policy_pb2 as pb
from tests.bench.http_client import Connection
from tests.bench.meter import BATCH, IN_FLIGHT, Contender, run_pass
from tests.bench.programs import running
from tests.bench.workload import ARGUMENT
from tests.support.postgres import free_port
from tests.support.processes import Server, eventually

PATIENCE = 300


class Rolegate(Contender):
    """Over gRPC, through rolegate's own client."""

    def __init__(self, workload, pid, clients, postgres=None, admin=None, events=None):
        self.workload = workload
        self.pid = pid
        self._clients = clients
        self.client = admin  # with the admin token
        self._postgres = postgres
        self.events = events  # those of its log, by name

    def database_processes(self):
        return self._postgres.processes() if self._postgres else []

    async def warm(self):
        for client in self._clients if self.decides else ():
            worker = Rolegate(self.workload, self.pid, [client])
            await run_pass(worker, "tools", list(self.workload.every_role()), IN_FLIGHT)
            await run_pass(worker, "batch", list(self.workload.every_address()), 4, BATCH)

    async def check(self, check, call_id=""):
        return _code(await self._client(check.workspace).check(*_arguments(check), call_id=call_id))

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
        request.workspace, request.tool = check.workspace, check.tool
        if check.token:
            request.caller.token = check.token
        else:
            request.caller.user = check.user
        if check.groups:
            request.caller.groups.extend(check.groups)
        if check.scopes is not None:
            request.caller.scopes.SetInParent()
            request.caller.scopes.permissions.extend(check.scopes)
        if check.address:
            request.arguments.fields[ARGUMENT].string_value = check.address
        return request


class Embedded(Contender):
    def __init__(self, workload, engine):
        self.workload = workload
        self._engine = engine

    def processes(self):
        return [psutil.Process()]

    async def warm(self):
        await run_pass(self, "tools", list(self.workload.every_role()), 1)
        await run_pass(self, "check", list(self.workload.every_address()), 1)

    async def tools(self, asker):
        user, workspace = asker
        return [tool.name for tool in self._engine.list_tools(Caller(user), workspace).tools]

    async def check(self, check):
        return _code(self._engine.check(*_arguments(check)))


class OverHttp(Contender):
    """AuthZEN, one check at a time."""

    def __init__(self, server, connection):
        self.workload = server.workload
        self.pid = server.pid
        self._server = server
        self._connection = connection

    async def warm(self):
        await self._server.warm()  # the same worker answers gRPC, where batches are quicker

    async def settle(self):
        self._connection.close()  # or the server would, while the others have their turns

    async def check(self, check):
        subject = {"type": "token" if check.token else "user", "id": check.token or check.user}
        if check.groups:
            subject["properties"] = {"groups": check.groups}
        if check.scopes is not None:
            subject.setdefault("properties", {})["scopes"] = check.scopes
        action = {"name": "tools/call"}
        if check.address:
            action["properties"] = {"arguments": {ARGUMENT: check.address}}
        answer = self._connection.post(
            f"/{check.workspace}/access/v1/evaluation",
            {"subject": subject, "action": action, "resource": {"type": "tool", "id": check.tool}},
        )
        return "allowed" if answer["decision"] is True else answer["context"]["code"]


def _arguments(check):
    """Those of a client's `check`."""
    if check.token:
        caller = Caller(token=check.token)
    else:
        caller = Caller(check.user, scopes=check.scopes, groups=check.groups)
    return caller, check.workspace, check.tool, check.address and {ARGUMENT: check.address}


def _code(decision):
    return "allowed" if decision else decision.refusal.code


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
        yield kind(
            workload, server.process.pid, list(clients.values()), postgres, admin, server.events
        )


@asynccontextmanager
async def embedded(workload, folder, database):
    with Engine(folder, database=database, timeout=PATIENCE) as engine:
        yield Embedded(workload, engine)


@asynccontextmanager
async def over_http(workload, home, *arguments):
    async with rolegate(workload, home, *arguments, "--http", "127.0.0.1:0") as server:
        (event,) = eventually(lambda: server.events("serving http"))
        with closing(Connection(int(event["address"].rpartition(":")[2]))) as connection:
            yield OverHttp(server, connection)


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
    command = [sys.executable, "-m", "tests.bench.do_nothing", str(port)]
    with running(command, port, home) as pid:
        async with AsyncClient(f"127.0.0.1:{port}", timeout=PATIENCE) as client:
            server = Rolegate(workload, pid, [client])
            server.decides = False
            await server.tools(workload.people[0])
            yield server

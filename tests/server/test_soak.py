"""Edits, restarts and dropped connections under load: no wrong allow, and no call left hanging.

The seed fixes the policy, the edits and the order of the blows, but not how they fall among calls.
"""

import asyncio
import copy
import shutil
from contextlib import AsyncExitStack
from functools import partial
from random import Random

import pytest

from rolegate.client import AsyncClient
from tests.bench.ours import Rolegate
from tests.bench.workload import ROLES, Workload
from tests.server.soak_load import PATIENCE, Load
from tests.support.cable import Cable
from tests.support.processes import eventually
from tests.support.services import apply, sql

CONNECTIONS = 3
METHODS = ("check", "check", "check", "unary", "batch", "tools")
QUIET_EDITS = 10
IN_THE_GATE = pytest.mark.soak(gate=True)


class Files:
    def __init__(self, folder):
        self._folder = folder
        self.arguments = ("--policies", folder)
        self.blows = []

    def save(self, draft, member, in_place):
        for name in ("roles.csv", "addresses.csv"):
            if (draft / name).read_bytes() != (self._folder / name).read_bytes():
                (shutil.copyfile if in_place else shutil.move)(draft / name, self._folder / name)


class Tables:
    def __init__(self, folder, url):
        self._url = apply(url, folder)
        self.arguments = ("--rules", "database", "--database", url)
        self.blows = [self._drop_connections]

    def save(self, draft, member, in_place):
        if in_place and member:
            user, role = member
            sql(self._url, f"UPDATE casbin_rule SET v1 = 'role:{role}' WHERE v0 = '{user}'")
        else:
            apply(self._url, draft)

    def _drop_connections(self):
        sql(
            self._url,
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid != pg_backend_pid()",
        )


def edited(workload, random):
    """With one member's role or one address changed; and (user, role) if it was the role."""
    workload = copy.deepcopy(workload)
    user, workspace = random.choice(workload.people)
    member = workload.member(user, workspace)
    if random.random() < 0.6:
        member.role = random.choice([role for role in ROLES if role != member.role])
        return workload, (user, member.role)
    address = random.choice(list(member.addresses))
    member.addresses[address] = "read" if member.addresses[address] == "write" else "write"
    return workload, None


def restart(server):
    assert server.stop() == 0
    server.start()


def kill_and_start(server):
    server.kill()
    server.start()


def kill_a_worker(server):
    replaced = len(server.events("worker replaced"))
    server.workers()[0].kill()
    eventually(lambda: len(server.events("worker replaced")) > replaced, PATIENCE)


@pytest.mark.soak
@pytest.mark.anyio
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("seed", "source", "workers", "restarts"),
    [
        (1, "files", 1, [restart, kill_and_start]),
        pytest.param(2, "files", 2, [restart, kill_a_worker], marks=IN_THE_GATE),
        pytest.param(3, "postgresql", 1, [restart], marks=IN_THE_GATE),
        (4, "postgresql", 2, [kill_a_worker]),
    ],
    ids=["files", "files-workers", "postgresql", "postgresql-workers"],
)
async def test_no_wrong_allow_and_no_hanging_call(
    request, serve, tmp_path, seed, source, workers, restarts
):
    random, load = Random(seed), Load(Workload(3, members=4, seed=seed))
    folder = load.workload.write(tmp_path / "policies")
    if source == "files":
        rules = Files(folder)
    else:
        rules = Tables(folder, request.getfixturevalue("postgres").new_database())
    server = serve(*rules.arguments, "--workers", workers)

    async def edit(number):
        workload, member = edited(load.workload, random)
        draft = workload.write(tmp_path / f"draft-{number}")
        await load.edit(workload, partial(rules.save, draft, member, random.random() < 0.5))

    async with AsyncExitStack() as stack:
        cable = await stack.enter_async_context(Cable(server.address))
        clients = [AsyncClient(cable.address, timeout=PATIENCE) for _ in range(CONNECTIONS)]
        for client in clients:
            await stack.enter_async_context(client)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for client in clients:
            for method in METHODS:
                load.add(tasks, Rolegate(load.workload, None, [client]), method)
        await load.all_answered()

        steps = [*[None] * QUIET_EDITS, *["cut"] * 4, *rules.blows * 2]
        steps += [partial(step, server) for step in restarts]
        random.shuffle(steps)
        for number, step in enumerate(steps):
            if step in rules.blows:  # before the edit, whose own connection it would drop
                await asyncio.to_thread(step)
            editing = tasks.create_task(edit(number))
            if step == "cut":
                cable.cut()
            elif step and step not in rules.blows:
                await asyncio.to_thread(step)
            await editing
            await load.all_answered()
        load.stop()

    assert all(load.seen[outcome] for outcome in ("allowed", "revoked", "failed")), load.seen
    assert server.events("internal error") == []

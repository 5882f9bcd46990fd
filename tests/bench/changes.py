"""Measures of what a change costs, to whoever made it and to everyone else.

At full scale the large workspace has 50,000 members, and the user in `in_bulk` has 10,000
addresses. Each figure of `in_bulk` is the median of three runs. A file edit's figure is the median
of five, and its load is the median of three readings of the whole folder.
"""

import asyncio
import statistics
import time
from collections import defaultdict
from itertools import cycle

import sqlalchemy as sa

from rolegate.changes.base import Edit
from rolegate.model.rules import Grant
from rolegate.store.files.folder import read_folder
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_transaction import RuleTransaction
from rolegate.v1 import admin_pb2
from tests.bench.meter import milliseconds, timed
from tests.bench.oracle import expect
from tests.bench.workload import PERMISSIONS, TOOLS, Check, Workload
from tests.support.policies import append, edit

REPEATS = 5


async def after_a_change(lab, name):
    """A member's role is changed by plain SQL, and the next check must already show it."""
    server = await lab.server(name)
    database = lab.enter_context(Database(lab.databases[name]))
    workload = server.workload
    update = sa.text("UPDATE casbin_rule SET v1 = :role WHERE id = :id")
    rows = sa.text("SELECT id, v0, v2 FROM casbin_rule WHERE ptype = 'g' AND v1 = 'role:Admin'")
    with database.reading() as connection:
        admins = connection.execute(rows).all()[:5]

    async def sample():
        extra = []
        for row, user, workspace in admins:
            member, as_admin = workload.member(user, workspace), workload.tools_of(user, workspace)
            for role in ("Viewer", "Admin"):
                member.role = "Viewer"
                tool = min(set(as_admin) - set(workload.tools_of(user, workspace)))
                check = Check(user, workspace, tool, next(iter(member.addresses)))
                member.role = role
                with database.writing(Lock.RULES) as connection:
                    connection.execute(update, {"role": f"role:{role}", "id": row})
                first = await milliseconds(server, check)
                extra.append(first - await milliseconds(server, check))
        return {"extra_ms": statistics.median(extra)}

    await sample()
    return sample


def _admins_check(workload, user, workspace):
    """One that is allowed to an Admin, and not to a Viewer."""
    roles = workload.workspaces[workspace].roles
    tool = next(
        name
        for name, tool in TOOLS.items()
        if roles["Admin"].issuperset(tool.requires)
        and not roles["Viewer"].issuperset(tool.requires)
    )
    return Check(user, workspace, tool, next(iter(workload.member(user, workspace).addresses)))


async def set_member(lab, name):
    server, _ = await lab.crowded(name)
    workload, roles = server.workload, cycle(["Viewer", "Admin"])

    async def change(workspace, role):
        user = next(iter(workload.workspaces[workspace].members))
        request = admin_pb2.SetMemberRequest(workspace=workspace, user=user, roles=[role])
        workload.member(user, workspace).role = role
        spent, _ = await timed(server.admin("SetMember", request))
        return spent + await milliseconds(server, _admins_check(workload, user, workspace))

    async def sample():
        times = defaultdict(list)
        for _ in range(REPEATS):
            role = next(roles)
            for field, workspace in (("large_ms", "crowd"), ("small_ms", "w0")):
                times[field].append(await change(workspace, role))
        return _medians(times)

    await sample()
    return sample


async def in_bulk(lab, name):
    """One user's many addresses come and go. Then plain SQL changes most of a large workspace."""
    server, url = await lab.crowded(name)
    database, workload = lab.enter_context(Database(url)), server.workload
    count = lab.scale.crowd * 2
    grants = {Grant("hoarder", "w1", "address", f"box{n}@w1.example", "read") for n in range(count)}
    removal = admin_pb2.RemoveMemberRequest(workspace="w1", user="hoarder")
    members = workload.workspaces["crowd"].members
    checks = {
        "others_ms": _admins_check(workload, next(iter(workload.workspaces["w2"].members)), "w2"),
        "own_ms": _admins_check(workload, list(members)[1], "crowd"),
    }

    def write(work):
        started = time.perf_counter()
        with database.writing(Lock.RULES) as connection:
            work(connection)
        return (time.perf_counter() - started) * 1000

    def add(connection):
        RuleTransaction(connection, Author("Add", "cli")).commit("w1", Edit(grants), None, None)

    def loaded():
        return server.admin("GetStatus", admin_pb2.GetStatusRequest())

    async def sample():
        times = defaultdict(list)
        for role in ("Viewer", "Admin", "Support"):
            times["add_ms"].append(write(add))
            await loaded()
            times["remove_ms"].append((await timed(server.admin("RemoveMember", removal)))[0])
            await loaded()

            update = f"UPDATE casbin_rule SET v1 = 'role:{role}' WHERE ptype = 'g' AND v2 = 'crowd'"
            write(lambda connection: connection.exec_driver_sql(update))  # noqa: B023
            for member in members.values():
                member.role = role
            loading, waits = asyncio.ensure_future(timed(loaded())), defaultdict(list)
            while not (loading.done() and waits):
                for field, check in checks.items():
                    waits[field].append(await milliseconds(server, check))
                await asyncio.sleep(0.02)
            times["load_ms"].append(loading.result()[0])
            for field, some in waits.items():
                times[field].append(max(some))
        return _medians(times)

    return sample


async def after_an_edit(lab, name):
    """Each edit changes an answer, and the next check must already show it."""

    async def sample():
        workload = Workload(lab.scale.size(name), seed=lab.seed)
        folder = workload.write(lab.home() / "policy")
        times = defaultdict(list)
        for _ in range(3):
            started = time.perf_counter()
            read_folder(folder)
            times["load_ms"].append((time.perf_counter() - started) * 1000)
        user, workspace = workload.people[0]
        place, role = workload.workspaces[workspace], workload.member(user, workspace).role
        tool = next(name for name in workload.tools_of(user, workspace) if not TOOLS[name].access)

        async with lab.fresh(workload, folder) as server:

            async def measure(field, check, expected):
                first, found = await timed(server.unary(check))
                expect(found, expected)
                times[field].append(first - (await timed(server.unary(check)))[0])
                # Which waits for the search for likely mistakes, so that no edit overlaps it.
                await server.admin("GetStatus", admin_pb2.GetStatusRequest())

            for n in range(REPEATS):
                append(folder / "roles.csv", f"g, newcomer-{n}, role:{role}, {workspace}")
                await measure("member_ms", Check(f"newcomer-{n}", workspace, tool), "allowed")
                append(folder / "catalog.toml", f"[tools.new{n}]", "public = true")
                await measure("catalog_ms", Check(user, workspace, f"new{n}"), "allowed")
                lacking = next(p for p in PERMISSIONS if p not in place.roles["Viewer"])
                viewer = next(u for u, member in place.members.items() if member.role == "Viewer")
                line, opened = f"p, role:Viewer, *, {lacking}", f"tool{PERMISSIONS.index(lacking)}"
                check = Check(
                    viewer, workspace, opened, next(iter(place.members[viewer].addresses))
                )
                append(folder / "roles.csv", line)
                await measure("shared_ms", check, "allowed")
                edit(folder / "roles.csv", f"{line}\n", "")
                await measure("unshared_ms", check, "missing_permission")
        figures = _medians(times)
        return figures | {"slowest_ms": max(v for f, v in figures.items() if f != "load_ms")}

    return sample


def _medians(times):
    return {field: statistics.median(some) for field, some in times.items()}

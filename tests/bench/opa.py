"""Open Policy Agent, over its Data API, with the workload as its data.

Its policy is look-ups by key, and a batch is one query over a list. For the rich workload it gets
roles and stored groups already flattened into bit masks, and holds the tokens in memory. It is then
called as rolegate's HTTP server is, by one blocking client on a kept connection. "Tuned for speed"
adds --optimize-store-for-read-speed and GOGC=400.
"""

import json
from contextlib import asynccontextmanager, closing
from hashlib import sha256
from pathlib import Path

from tests.bench.http_client import Connection, Pool
from tests.bench.meter import Contender, run_pass
from tests.bench.programs import find, output, running
from tests.bench.rich import FUTURE, RichWorkload
from tests.bench.workload import PERMISSIONS, TOOLS
from tests.support.postgres import free_port

_BITS = {permission: 1 << place for place, permission in enumerate(PERMISSIONS)}
_LEVELS = {None: 0, "read": 1, "write": 2}


class Opa(Contender):
    def __init__(self, workload, pid, http, version):
        self.workload = workload
        self.pid = pid
        self.version = version
        self._http = http

    async def check(self, check):
        return await self._query("allow", _input(check))

    async def batch(self, checks):
        return await self._query("batch", [_input(check) for check in checks])

    async def tools(self, asker):
        return await self._query("tools", {"user": asker[0], "workspace": asker[1]})

    async def _query(self, rule, value):
        return (await self._http.post(f"/v1/data/gate/{rule}", {"input": value}))["result"]


class RichOpa(Opa):
    """It answers only `check`, and one at a time."""

    async def warm(self):
        await run_pass(self, "check", self.workload.checks(len(self.workload.workspaces)), 1)

    async def _query(self, rule, value):
        return self._http.post(f"/v1/data/gate/{rule}", {"input": value})["result"]


def _input(check):
    sent = {"token": check.token} if check.token else {"user": check.user}
    sent["workspace"], sent["tool"] = check.workspace, check.tool
    if check.address:
        sent["address"] = check.address
    if check.scopes is not None:
        sent["scopes"] = check.scopes
    if check.groups:
        sent["groups"] = check.groups
    return sent


def _data(workload):
    return {
        "public": {name: True for name, tool in TOOLS.items() if not tool.requires},
        "tools": {name: tool._asdict() for name, tool in TOOLS.items() if tool.requires},
        "workspaces": {
            name: {
                "roles": {role: dict.fromkeys(held, True) for role, held in place.roles.items()},
                "members": {user: vars(member) for user, member in place.members.items()},
            }
            for name, place in workload.workspaces.items()
        },
    }


def _rich_data(workload):
    """Whatever can be worked out ahead is, and OPA is not charged for that."""

    def mask(permissions):
        return sum(_BITS[permission] for permission in permissions)

    def holding(rights):
        return mask(rights.permissions), {a: _LEVELS[how] for a, how in rights.addresses.items()}

    return {
        "tools": {name: (mask(t.requires), _LEVELS[t.access]) for name, t in TOOLS.items()},
        "requires": {name: {p: _BITS[p] for p in t.requires} for name, t in TOOLS.items()},
        "members": {
            name: {user: holding(workload.rights(user, name)) for user in place.members}
            for name, place in workload.workspaces.items()
        },
        "groups": {
            name: {group: holding(workload.rights("", name, (group,))) for group in groups}
            for name, groups in workload.groups.items()
        },
        "tokens": {
            sha256(secret.encode()).hexdigest(): (
                token.workspace,
                token.user,
                mask(token.scopes or PERMISSIONS),
                int((token.ends or FUTURE).timestamp()) * 10**9,
            )
            for secret, token in workload.tokens.items()
        },
    }


@asynccontextmanager
async def opa(workload, home, tuned):
    """`tuned` spends memory on speed, so it must not be the OPA that memory is compared with."""
    program, port, data = find("opa"), free_port(), home / "data.json"
    if isinstance(workload, RichWorkload):
        kind, http, policy, values = (
            RichOpa,
            Connection(port),
            "opa_rich.rego",
            _rich_data(workload),
        )
    else:
        kind, http, policy, values = Opa, Pool(port), "opa.rego", _data(workload)
    data.write_text(json.dumps(values, separators=(",", ":")))
    command = [program, "run", "--server", "--addr", f"127.0.0.1:{port}", "--log-level", "error"]
    command += ["--skip-version-check", *(["--optimize-store-for-read-speed"] if tuned else [])]
    command += [Path(__file__).with_name(policy), data]
    with running(command, port, home, GOGC=400 if tuned else 100) as pid, closing(http):
        yield kind(workload, pid, http, output(program, "version").split()[1])

"""Cerbos, over gRPC, with a scoped policy for each workspace.

Cerbos keeps no members, so each request brings the member's role and addresses with it. Looking
them up is work that rolegate and OPA are charged for, and Cerbos is not.

A request has one principal, so there is no figure for batches.
"""

import json
from contextlib import asynccontextmanager

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.bench.meter import Contender
from tests.bench.programs import find, output, running
from tests.bench.workload import ROLES, TOOLS, Check
from tests.support.postgres import free_port

SERVICE = "cerbos.svc.v1.CerbosService"
EFFECT_ALLOW = 1
OUTSIDER = "Outsider"
WITHIN_REACH = (
    "(!has(P.attr.scopes) || R.attr.requires.all(p, p in P.attr.scopes))"
    " && (!has(R.attr.address) || R.attr.address in P.attr.addresses)"
)


class Cerbos(Contender):
    def __init__(self, workload, pid, channel, method, version):
        self.workload = workload
        self.pid = pid
        self.version = version
        self._request = GetMessageClass(method.input_type)
        self._send = channel.unary_unary(
            f"/{SERVICE}/{method.name}",
            self._request.SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )

    async def check(self, check):
        return bool(await self._allowed(check, [check.tool]))

    async def tools(self, asker):
        return await self._allowed(Check(*asker, tool=""), TOOLS)

    async def _allowed(self, check, actions):
        member, tool = self.workload.member(check.user, check.workspace), TOOLS.get(check.tool)
        request = self._request()
        principal, resource = request.principal, request.resources.add(actions=actions).resource
        principal.id = check.user
        principal.roles.append(member.role if member else OUTSIDER)
        resource.kind, resource.id, resource.scope = "workspace", check.workspace, check.workspace
        if tool and check.scopes is not None:
            principal.attr["scopes"].list_value.extend(check.scopes)
            resource.attr["requires"].list_value.extend(tool.requires)
        if tool and tool.access and member:
            usable = [a for a, held in member.addresses.items() if held in (tool.access, "write")]
            principal.attr["addresses"].list_value.extend(usable)
            resource.attr["address"].string_value = check.address or ""
        (result,) = (await self._send(request)).results
        return [action for action, effect in result.actions.items() if effect == EFFECT_ALLOW]


def _policy(scope, rules):
    policy = {"resource": "workspace", "version": "default", "scope": scope, "rules": rules}
    return json.dumps({"apiVersion": "api.cerbos.dev/v1", "resourcePolicy": policy})


def _allow(actions, roles):
    return {"actions": actions, "roles": roles, "effect": "EFFECT_ALLOW"}


def _write_policies(workload, folder):
    """With no wildcards: one in each workspace makes Cerbos many times slower."""
    folder.mkdir()
    public = [name for name, tool in TOOLS.items() if not tool.requires]
    (folder / "everywhere.json").write_text(_policy("", [_allow(public, [*ROLES, OUTSIDER])]))
    condition = {"condition": {"match": {"expr": WITHIN_REACH}}}
    rules = {name: [] for name in workload.workspaces}
    for user, name in workload.every_role():
        if actions := workload.tools_of(user, name):
            rules[name].append(_allow(actions, [workload.member(user, name).role]) | condition)
    for name, some in rules.items():
        (folder / f"{name}.json").write_text(_policy(name, some))
    return folder


@asynccontextmanager
async def cerbos(workload, home):
    program, port, settings = find("cerbos"), free_port(), home / "cerbos.json"
    address, policies = f"127.0.0.1:{port}", _write_policies(workload, home / "policies")
    server = {
        "grpcListenAddr": address,
        "httpListenAddr": f"127.0.0.1:{free_port()}",
        "metricsEnabled": False,
        "requestLimits": {"maxActionsPerResource": len(TOOLS)},
    }
    storage = {"driver": "disk", "disk": {"directory": str(policies), "watchForChanges": False}}
    settings.write_text(
        json.dumps({"server": server, "storage": storage, "telemetry": {"disabled": True}})
    )
    command = [program, "server", "--config", settings, "--log-level", "error"]
    with running(command, port, home, CERBOS_NO_TELEMETRY=1) as pid:
        with grpc.insecure_channel(address) as channel:
            grpc.channel_ready_future(channel).result(300)
            service = DescriptorPool(ProtoReflectionDescriptorDatabase(channel)).FindServiceByName(
                SERVICE
            )
        version = output(program, "--version", CERBOS_NO_TELEMETRY=1).split()[0]
        async with grpc.aio.insecure_channel(address) as channel:
            yield Cerbos(workload, pid, channel, service.methods_by_name["CheckResources"], version)

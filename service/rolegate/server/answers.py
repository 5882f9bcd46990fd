"""PolicyService's answers, given a fresh policy and a known caller. No I/O."""

from functools import lru_cache

from rolegate.decision.decide import NO_ARGUMENTS, credential_refusal, decide, listed
from rolegate.decision.identity import identify
from rolegate.decision.policy import Policy
from rolegate.decision.refusals import Refusal
from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Kind
from rolegate.model.errors import Malformed
from rolegate.server import wire
from rolegate.v1 import policy_pb2 as pb

KINDS: dict[int, Kind] = {
    pb.KIND_UNSPECIFIED: "tool",
    pb.KIND_TOOL: "tool",
    pb.KIND_PROMPT: "prompt",
    pb.KIND_RESOURCE: "resource",
}


def check(
    policy: Policy, caller: Caller, request: pb.CheckInvokeRequest, response: pb.CheckInvokeResponse
) -> Refusal | None:
    """Fills in `response`, or raises Malformed and leaves it as it was."""
    tool, kind, resolved = request.tool, KINDS.get(request.kind), request.resolved_addresses
    workspace = request.workspace
    if not tool or kind is None:
        raise Malformed("kind is unknown" if tool else "tool is empty")
    refusal = decide(
        policy,
        caller,
        workspace if workspace in policy.workspaces else names.workspace(workspace),
        tool,
        wire.read_arguments(request.arguments)
        if wire.check_has(request, "arguments")
        else NO_ARGUMENTS,
        wire.read_resolved(resolved) if resolved else (),
        kind,
    )
    response.allowed = refusal is None
    response.user = caller.user
    response.revision = policy.revision
    if refusal is not None:
        wire.write_refusal(response.refusal, refusal)
    return refusal


def list_tools(policy: Policy, caller: Caller, workspace: str) -> bytes:
    """A ListAllowedToolsResponse. Encoded messages can be joined, so a list is encoded once."""
    response = pb.ListAllowedToolsResponse()
    response.revision, response.user = policy.revision, caller.user
    if refusal := credential_refusal(policy, caller, names.workspace(workspace)):
        wire.write_refusal(response.refusal, refusal)
        return response.SerializeToString()
    listing = listed(policy, caller, workspace)
    if listing.encoded is None:
        sections = zip(("tools", "prompts", "resources"), listing, strict=True)
        listing.encoded = b"".join(_encoded(field, e) for field, some in sections for e in some)
    return listing.encoded + response.SerializeToString()


@lru_cache(maxsize=8192)
def _encoded(field: str, entry: Entry) -> bytes:
    response = pb.ListAllowedToolsResponse()
    getattr(response, field).append(wire.tool_message(entry))
    return response.SerializeToString()


def who_am_i(policy: Policy, caller: Caller, workspace: str) -> pb.WhoAmIResponse:
    me = identify(policy, caller, workspace and names.workspace(workspace))
    catalog, credential = policy.catalog, caller.credential
    response = pb.WhoAmIResponse(
        user=caller.user,
        workspace=me.workspace,
        roles=me.roles,
        tools=map(wire.tool_message, me.tools),
        revision=policy.revision,
        refusal=wire.refusal_message(me.refusal) if me.refusal else None,
        default_workspace=me.default_workspace,
        app=credential.id if credential and credential.kind == "app" else "",
        key_id=credential.id if credential and credential.kind == "key" else "",
        workspace_noun=catalog.workspace_noun,
    )
    for name in me.permissions:
        label = catalog.permissions[name]
        response.permissions.add(name=name, label=label, read_only=name in catalog.read_only)
    for pattern, access in me.addresses.items():
        response.addresses.add(address=pattern, access=wire.ACCESS_NUMBERS[access])
    for name, roles in me.memberships.items():
        response.memberships.add(workspace=name, roles=roles)
    for name, refusal in me.hidden.items():
        response.hidden_tools.add(name=name, refusal=wire.refusal_message(refusal))
    return response

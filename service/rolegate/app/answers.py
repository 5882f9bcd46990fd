"""Builds PolicyService's responses from a fresh policy and a known caller."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import compress

from rolegate.analysis.subjects import entries_of
from rolegate.app import messages
from rolegate.common.metering import METERED_CODES
from rolegate.decision.decide import caller_refusal, granted_among
from rolegate.decision.identity import Listing, ListingCache, identify, try_allowlist
from rolegate.decision.partial import PolicyView
from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.decision import Decision
from rolegate.model.request import ObjectAccess
from rolegate.v1 import policy_pb2 as pb


def check(decision: Decision, response: pb.CheckInvokeResponse) -> pb.CheckInvokeResponse:
    """Fills in `response`, which may be one result of a batch."""
    response.allowed = decision.allowed
    request = decision.request
    response.user = request.caller.user
    if request.resolved:
        response.resolved_object_count = len(request.resolved) - request.resolved_addresses
    response.revision = decision.revision
    if request.empty and request.drops_empty:
        response.empty_selectors.extend(request.empty)
    entry, refusal = decision.entry, decision.refusal
    if entry and entry.is_metered:
        response.preliminary = request.preliminary
        response.metered = refusal is None or refusal.code in METERED_CODES
    if refusal is not None:
        messages.write_refusal(response.refusal, refusal)
    return response


def filtered(policy: PolicyView, caller: Caller, request: pb.FilterRequest) -> pb.FilterResponse:
    kind, access = request.kind, messages.read_access(request.access)
    objects = (ObjectAccess(kind, value, access) for value in request.values)
    refusal, granted = granted_among(policy, caller, request.workspace, objects)
    response = pb.FilterResponse(user=caller.user, revision=policy.revision)
    if refusal:
        messages.write_refusal(response.refusal, refusal)
    else:
        policy.catalog.type_of(kind)  # a misspelled kind is an error even with no values
        response.values.extend(compress(request.values, granted))
    return response


def list_tools(policy: PolicyView, caller: Caller, workspace: str) -> bytes:
    """Returns an encoded ListAllowedToolsResponse. The list is encoded once, and appended."""
    response = pb.ListAllowedToolsResponse()
    response.revision, response.user = policy.revision, caller.user
    if refusal := caller_refusal(policy, caller, names.workspace(workspace)):
        messages.write_refusal(response.refusal, refusal)
        return response.SerializeToString()
    return _ENCODED_LISTS.get(policy, caller, workspace) + response.SerializeToString()


def _encode_list(listed: Listing) -> bytes:
    return b"".join(_encoded(f"{kind}s", e) for kind, entries in listed.items() for e in entries)


_ENCODED_LISTS = ListingCache(_encode_list)


@lru_cache(maxsize=8192)
def _encoded(field: str, entry: Entry) -> bytes:
    response = pb.ListAllowedToolsResponse()
    getattr(response, field).append(messages.tool_message(entry))
    return response.SerializeToString()


def who_am_i(
    policy: PolicyView,
    caller: Caller,
    workspace: str,
    memberships: bool = True,
    access: bool = True,
    grants: bool = True,
    allowlist: Mapping[str, str] | None = None,  # as `read_allowlist` returns it
) -> pb.WhoAmIResponse:
    workspace = workspace and names.workspace(workspace)
    me = identify(policy, caller, workspace, memberships, access, grants)
    catalog, credential = policy.catalog, caller.credential
    response = pb.WhoAmIResponse(
        user=caller.user,
        workspace=me.workspace,
        roles=me.roles,
        permissions=permissions(catalog, me.permissions),
        tools=map(messages.tool_message, me.tools),
        revision=policy.revision,
        refusal=messages.refusal_message(me.refusal) if me.refusal else None,
        default_workspace=me.default_workspace,
        app=credential.id if credential and credential.kind == "app" else "",
        key_id=credential.id if credential and credential.kind == "key" else "",
        workspace_noun=catalog.workspace_noun,
        groups=me.groups,
        objects=map(messages.object_message, me.objects),
        protected_objects=map(messages.object_message, me.protected),
    )
    for line in me.ending:
        _, holder, held, *_ = line.cells()
        response.expiries.add(holder=holder, held=held, expire_time=line.until)
    if allowlist is not None:
        me.addresses, useless = try_allowlist(me.addresses, set(allowlist.values()))
        response.ungranted_addresses.extend(
            sent for sent, one in allowlist.items() if one in useless
        )
    for pattern, granted in me.addresses.items():
        response.addresses.add(address=pattern, access=messages.ACCESS_NUMBERS[granted])
    for name, roles in me.memberships.items():
        response.memberships.add(workspace=name, roles=roles, suspended=not roles)
    for name, refusal in me.hidden.items():
        tool, why = catalog.tools[name], messages.refusal_message(refusal)
        response.hidden_tools.add(
            name=name, refusal=why, selectors=tool.selectors, confirm=tool.confirm
        )
    return response


def permissions(catalog: Catalog, selected: Iterable[str]) -> Iterator[pb.Permission]:
    for name in selected:
        yield pb.Permission(
            name=name,
            label=catalog.permissions[name],
            read_only=name in catalog.read_only,
            former_names=catalog.former_names.get(name),
        )


def path_protection(policy: PolicyView) -> pb.GetPathProtectionResponse:
    # A name that is not UTF-8 fits in no message, and so in no call either.
    paths = (path.encode(errors="replace").decode() for path in policy.protected.paths)
    response = pb.GetPathProtectionResponse(protected_paths=paths)
    for (kind, name), entry in entries_of(policy.catalog):
        for binding in entry.objects:
            if policy.catalog.type_of(binding.kind).family == "path":
                response.bindings.add(
                    kind=messages.KIND_NUMBERS[kind],
                    entry=name,
                    selector=binding.selector,
                    shallow=binding.depth == "shallow",
                )
    return response

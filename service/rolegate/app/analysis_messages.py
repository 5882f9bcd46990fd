"""Converts the results of analyses into the messages of analysis.proto."""

from collections.abc import Iterator

from rolegate.analysis.explain import explain
from rolegate.analysis.remedies import remedies
from rolegate.analysis.subjects import entries_of, listed
from rolegate.analysis.who_can import Allowed
from rolegate.app import answers, messages
from rolegate.app.accounts import scopes_message
from rolegate.app.paging import Page
from rolegate.decision.decide import decide
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.formats.rule_file import write_rule
from rolegate.model.catalog import KINDS, Entry
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS
from rolegate.model.request import Request
from rolegate.v1 import analysis_pb2 as pb


def explanation(policy: Policy, request: Request, for_remedies: Request) -> pb.ExplainResponse:
    decision = decide(policy, request, traced=True)
    response = pb.ExplainResponse(allowed=decision.allowed, revision=policy.revision)
    if decision.refusal:
        messages.write_refusal(response.refusal, decision.refusal)
    for about, passed, words, rules, absent in dict.fromkeys(explain(policy, decision)):
        lines = map(write_rule, rules)
        response.steps.add(about=about, passed=passed, message=words, lines=lines, absent=absent)
    if request.caller.rejected:  # no rule can help
        return response
    if for_remedies is not request:
        decision = decide(policy, for_remedies, traced=True)
    for way in remedies(policy, decision):
        response.remedies.add(
            lines=map(write_rule, way.rules),
            sufficient=way.sufficient,
            other_tool_count=way.other_entries,
            other_member_count=way.other_people,
            group_count=way.groups,
            wide_patterns=way.wide_patterns,
        )
    return response


def holder(one: Allowed) -> pb.Holder:
    name, is_group = one.subject
    message = pb.Holder(
        user="" if is_group else name,
        group=name if is_group else "",
        roles=one.roles,
        through=one.through,
        granted=map(messages.object_message, one.granted),
        conditional=one.conditional,
        scopes=one.credential and scopes_message(one.credential.scopes),
    )
    for field, time in (("expire", one.until), ("start", one.start), ("end", one.end)):
        if time:
            getattr(message, f"{field}_time").FromDatetime(time)
    if issued := one.credential:
        setattr(message, "key_id" if issued.kind == "key" else "app", issued.id)
        if issued.addresses is not None:
            message.address_allowlist.SetInParent()
            message.address_allowlist.addresses.extend(sorted(issued.addresses))
    return message


def matrix(policy: PolicyView, workspace: str, search: str, page: Page) -> pb.GetMatrixResponse:
    catalog, definitions = policy.catalog, policy.workspace_for(workspace).definitions
    shared = {rule.role for rule in policy.definitions(ANY)}
    custom = {rule.role for rule in policy.definitions(workspace) if rule.workspace != ANY}

    def role(name: str) -> pb.MatrixRole:
        held = definitions.role_set((name,))
        message = pb.MatrixRole(name=name, shared=name in shared, custom=name in custom)
        message.permissions.extend(filter(held.has, catalog.permissions))
        opened = listed(catalog, held)
        for kind in KINDS:
            entries = (entry for entry in catalog.section(kind) if (kind, entry) in opened)
            getattr(message, f"{kind}s").extend(entries)
        return message

    found = (name for name in sorted(shared | custom) if search in name.casefold())
    later = (role(name) for name in found if name > page.after)
    roles, token = page.fill(later, lambda role: role.name)
    response = pb.GetMatrixResponse(roles=roles, revision=policy.revision, next_page_token=token)
    response.permissions.extend(answers.list_permissions(catalog).permissions)
    for (kind, name), entry in entries_of(catalog):
        response.entries.add(
            name=name,
            kind=messages.KIND_NUMBERS[kind],
            requires=entry.requires,
            confirm=entry.confirm,
            disabled=entry.disabled,
            bindings=_bindings(entry),
        )
    return response


def _bindings(entry: Entry) -> Iterator[pb.Binding]:
    number = messages.ACCESS_NUMBERS
    for argument, access in entry.addresses:
        yield pb.Binding(argument=argument, kind=ADDRESS, access=number[access])
    for selector, _, kind, access, _ in entry.objects:
        yield pb.Binding(argument=selector, selector=True, kind=kind, access=number[access])

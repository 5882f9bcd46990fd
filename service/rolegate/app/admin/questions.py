"""The RPCs that explain a workspace's policy. They can take long, so they work in a thread."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice

from rolegate.analysis.access_test import Allowed
from rolegate.analysis.explain import explain
from rolegate.analysis.remedies import remedies
from rolegate.analysis.subjects import (
    Issued,
    Subject,
    entries_of,
    listed,
    protections_of,
    role_grants,
)
from rolegate.analysis.who_can import Answer, Question, Search
from rolegate.analysis.who_could import PastSearch, Position
from rolegate.app import answers, messages
from rolegate.app.admin.conditions import MOST_PATTERNS, approval_message, protected_messages
from rolegate.app.admin.credentials import allowlist_in
from rolegate.app.admin.gate import Gate, WorkspaceRequest
from rolegate.app.admin.past import PastQuestions
from rolegate.app.context import CallContext
from rolegate.app.paging import BadPageToken, Page
from rolegate.decision.decide import decide
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.formats.rule_file import write_rule
from rolegate.model import names
from rolegate.model.callers import Caller, Credential
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import KINDS, Entry
from rolegate.model.decision import Refused, UseStep
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS
from rolegate.model.request import Request
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.sql.database import Database
from rolegate.v1 import analysis_pb2 as pb
from rolegate.v1 import policy_pb2

_STAMP = "%Y%m%d%H%M%S%f"


class Questions:
    def __init__(
        self, gate: Gate, database: Database | None, store: CredentialStore | None
    ) -> None:
        self._store = store
        self._gate = gate
        self._past = PastQuestions(gate, database)

    async def Explain(self, request: pb.ExplainRequest, context: CallContext) -> pb.ExplainResponse:
        call = _read_call(request)
        credentials: list[Issued] | None = None
        if request.key_id or request.app:  # before the policy, as for a check
            credentials = await self._credentials(request, context, [request.user], held=True)
        policy = _at_this_instant(await self._gate.whole_workspace(request, context, "view"))

        def answer() -> pb.ExplainResponse:
            if credentials is None:
                return _explanation(policy, call, call, plain=request.plain_words)
            calls = _with_credential(policy, call, request, credentials)
            return _explanation(policy, *calls, plain=request.plain_words)

        return await self._gate.in_thread(answer)

    async def WhoCan(self, request: pb.WhoCanRequest, context: CallContext) -> pb.WhoCanResponse:
        workspace, page = names.workspace(request.workspace), Page(request)
        if not request.tool:
            raise Malformed("tool is empty")
        if request.object_kind and not request.object:
            raise Malformed("object_kind needs an object")
        question = Question(request.tool, request.object or None, request.object_kind)
        question = question._replace(section="permission") if request.is_permission else question
        first = _read_position(page.after) if page.after else Position()
        if request.HasField("time"):

            def page_of(search: PastSearch) -> pb.WhoCanResponse:
                response = _page_of(search.answer(first), page)
                for code, message in search.doubts.items():
                    response.uncertainties.add(code=code, message=message)
                return response

            return await self._past.answer(request, context, question, page_of)
        if request.HasField("end_time") or request.include_former:
            raise Malformed("end_time and include_former need a time")

        policy = _at_this_instant(await self._gate.whole_workspace(request, context, "view"))

        def find() -> tuple[Search, list[Subject]]:
            """Finds enough subjects for a page, even if the first was all on the page before."""
            tool, target = question.by(policy.catalog)
            search = Search(policy, tool, workspace, target)
            return search, list(islice(search.subjects(first.subject), page.fetch + 1))

        search, subjects = await self._gate.in_thread(find)
        users = [subject.name for subject in subjects if not subject.is_group]
        try:
            credentials, omitted = await self._credentials(request, context, users), False
        except Refused:
            credentials, omitted = [], True

        def describe() -> pb.WhoCanResponse:
            user = first.subject.name
            later = (one for one in credentials if one.user != user or one[1:3] >= first.credential)
            return _page_of(search.answer(subjects, later), page)

        response = await self._gate.in_thread(describe)
        response.revision, response.credentials_omitted = policy.revision, omitted
        return response

    async def GetMatrix(
        self, request: pb.GetMatrixRequest, context: CallContext
    ) -> pb.GetMatrixResponse:
        workspace, page = names.workspace_or_any(request.workspace), Page(request)
        policy = await self._gate.policy(request, context, "view")
        search = messages.read_search(request.search)
        return await self._gate.in_thread(lambda: _matrix(policy, workspace, search, page))

    async def _credentials(
        self, request: WorkspaceRequest, context: CallContext, users: list[str], held: bool = False
    ) -> list[Issued]:
        async def read() -> list[Issued]:
            store = self._store
            return await store.issued(request.workspace, users, held=held) if store else []

        return await self._gate.read(request, context, "credentials", read)


def _at_this_instant(policy: Policy) -> Policy:
    """Fixes the time, so that no role ends halfway through an answer, and drops invalid rows."""
    return replace(policy, problems={}, at=datetime.now(UTC))


def _read_call(request: pb.ExplainRequest) -> Request:
    if sum(map(bool, (request.key_id, request.app, request.groups))) > 1:
        raise Malformed("set at most one of key_id, app and groups")
    scopes = request.scopes if request.HasField("scopes") else None
    caller = policy_pb2.Caller(user=names.user(request.user), scopes=scopes, groups=request.groups)
    check = policy_pb2.CheckInvokeRequest(
        caller=caller,
        workspace=names.workspace(request.workspace),
        tool=request.tool,
        arguments=request.arguments,
        kind=request.kind,
        all_arguments=True,
        confirmed=request.confirmed,
        resolved_objects=request.resolved_objects,
        drops_empty=True,  # as the guard and the proxy do
    )
    return replace(messages.read_check(check), approved=request.approved)


def _with_credential(
    policy: Policy, call: Request, request: pb.ExplainRequest, credentials: Iterable[Issued]
) -> tuple[Request, Request]:
    """Returns the call made with a key or app: once to explain it, and once to try remedies."""
    user, workspace = call.caller.user, call.workspace
    which = (user, "key", request.key_id) if request.key_id else (user, "app", request.app)
    found = next((issued for issued in credentials if issued[:3] == which), None)
    if found is None or (found.expire_time and policy.at and found.expire_time <= policy.at):
        rejected = Caller(user, rejected="invalid_token" if request.key_id else "app_not_approved")
        return (replace(call, caller=rejected),) * 2

    if found.held:
        held = Credential(user, found.kind, found.id, (), None, None, held=(workspace,))
        key = Caller(user, rejected="invalid_token", dead=held)
        return (replace(call, caller=key if request.key_id else Caller.holding(held)),) * 2

    def within(allowlist: frozenset[str] | None) -> Request:
        credential = Credential(user, found.kind, found.id, (workspace,), found.scopes, allowlist)
        return replace(call, caller=Caller.holding(credential, call.caller.scopes))

    if found.kind == "key" or found.addresses is None:
        return (within(found.addresses),) * 2
    # The answer must not depend on what the allowlist holds for the app's other workspaces. So an
    # address that the owner lacks here is refused as not granted, and no remedy counts on it.
    here = frozenset(allowlist_in(policy.workspace(workspace), user, found.addresses))
    steps = decide(policy, within(None), traced=True).trace
    lacking = (s.use.value for s in steps if isinstance(s, UseStep) and s.obstacle == "not granted")
    return within(here.union(filter(None, lacking))), within(here)


def _page_of(answer: Answer, page: Page) -> pb.WhoCanResponse:
    holders = map(_holder, answer.holders)
    found, token = page.fill((one for one in holders if _position(one) > page.after), _position)
    return pb.WhoCanResponse(
        holders=found,
        anyone=answer.anyone,
        disabled=answer.disabled,
        confirm=answer.confirm,
        limits=map(str, answer.rates),
        approval=approval_message(answer.approval),
        protected_patterns=protected_messages(answer.protected),
        suspended_count=len(answer.suspended),
        workspace_suspended=answer.workspace_suspended,
        next_page_token=token,
    )


def _position(one: pb.Holder) -> str:
    subject = f"group\t{one.group}" if one.group else f"user\t{one.user}"
    credential = f"key\t{one.key_id}" if one.key_id else one.app and f"app\t{one.app}"
    return f"{subject}\t{credential}\t{one.start_time.ToDatetime():{_STAMP}}"


def _read_position(position: str) -> Position:
    try:
        kind, name, *credential, start = position.split("\t")
        time = datetime.strptime(start, _STAMP).replace(tzinfo=UTC)
    except ValueError:
        raise BadPageToken from None
    if kind not in ("group", "user"):
        raise BadPageToken
    return Position(Subject(name, kind == "group"), tuple(filter(None, credential)), time)


def _explanation(
    policy: Policy, request: Request, for_remedies: Request, *, plain: bool
) -> pb.ExplainResponse:
    decision = decide(policy, request, traced=True)
    response = pb.ExplainResponse(allowed=decision.allowed, revision=policy.revision)
    if decision.refusal:
        messages.write_refusal(response.refusal, decision.refusal)
    for about, passed, words, rules, absent in dict.fromkeys(explain(policy, decision, plain)):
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
            role_grant_count=way.role_grants,
        )
    return response


def _holder(one: Allowed) -> pb.Holder:
    (name, is_group), issued = one.subject, one.credential
    return pb.Holder(
        user="" if is_group else name,
        group=name if is_group else "",
        key_id=issued.id if issued and issued.kind == "key" else "",
        app=issued.id if issued and issued.kind == "app" else "",
        scopes=issued and messages.scopes_message(issued.scopes),
        address_allowlist=issued and messages.allowlist_message(issued.addresses),
        roles=one.roles,
        through=one.through,
        places=(
            pb.GroupPlace(group=group, source=messages.GROUP_SOURCE_NUMBERS[source])
            for group, source in one.sources
        ),
        managed_by_scim=one.managed,
        granted=map(messages.object_message, one.granted),
        conditional=one.conditional,
        expire_time=messages.time_message(one.until),
        start_time=messages.time_message(one.start),
        end_time=messages.time_message(one.end),
    )


def _matrix(policy: PolicyView, workspace: str, search: str, page: Page) -> pb.GetMatrixResponse:
    catalog, definitions = policy.catalog, policy.workspace_for(workspace).definitions
    shared = {rule.role for rule in policy.definitions(ANY)}
    custom = {rule.role for rule in policy.definitions(workspace) if rule.workspace != ANY}

    def role(name: str) -> pb.MatrixRole:
        held = definitions.role_set((name,))
        message = pb.MatrixRole(name=name, shared=name in shared, custom=name in custom)
        message.permissions.extend(filter(held.has, catalog.permissions))
        message.object_count = len(objects := role_grants(held))
        message.objects.extend(map(messages.object_message, objects[:MOST_PATTERNS]))
        opened = listed(catalog, held)
        for kind in KINDS:
            entries = (entry for entry in catalog.section(kind) if (kind, entry) in opened)
            getattr(message, f"{kind}s").extend(entries)
        return message

    found = (name for name in sorted(shared | custom) if search in name.casefold())
    later = (role(name) for name in cancellable(found) if name > page.after)
    roles, token = page.fill(later, lambda role: role.name)
    response = pb.GetMatrixResponse(roles=roles, revision=policy.revision, next_page_token=token)
    response.permissions.extend(answers.permissions(catalog, catalog.permissions))
    response.protected_patterns.extend(protected_messages(protections_of(catalog)))
    for (kind, name), entry in entries_of(catalog):
        response.entries.add(
            name=name,
            kind=messages.KIND_NUMBERS[kind],
            requires=entry.requires,
            confirm=entry.confirm,
            disabled=entry.disabled,
            bindings=_bindings(entry),
            limits=map(str, entry.rates),
            approval=approval_message(entry.approval),
        )
    return response


def _bindings(entry: Entry) -> Iterator[pb.Binding]:
    number = messages.ACCESS_NUMBERS
    for argument, access in entry.addresses:
        yield pb.Binding(argument=argument, kind=ADDRESS, access=number[access])
    for selector, _, kind, access, _ in entry.objects:
        yield pb.Binding(argument=selector, selector=True, kind=kind, access=number[access])

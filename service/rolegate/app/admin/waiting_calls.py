"""The RPCs by which a second person sees, approves and denies waiting calls."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from rolegate.app import messages
from rolegate.app.admin.gate import Gate
from rolegate.app.context import CallContext
from rolegate.app.paging import BadPageToken, Page
from rolegate.app.spending import waiting_message
from rolegate.common.selectors import Fault, Tree
from rolegate.common.text import printable
from rolegate.decision.approvers import ONLY_A_PERSON, approver_refusal, is_person, rule_of
from rolegate.decision.partial import PolicyView
from rolegate.model import names
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry
from rolegate.model.decision import Refused
from rolegate.model.errors import FailedPrecondition, Malformed, NotFound
from rolegate.model.waiting_calls import CallApproved, CallDenied, WaitingCall, shown
from rolegate.store.calls.store import NOT_WAITING, CallStore, DecideCall
from rolegate.store.calls.waiting import Position
from rolegate.store.credentials.store import CredentialStore, OnBehalf
from rolegate.store.sql.history import Author
from rolegate.v1 import waiting_call_pb2 as pb

_IN_HISTORY = 2000  # characters of a call's arguments

_Decide = pb.ApproveCallRequest | pb.DenyCallRequest


class WaitingCalls:
    def __init__(self, gate: Gate, calls: CallStore | None, store: CredentialStore | None) -> None:
        self._gate = gate
        self._stores = (calls, store) if calls and store else None

    async def ListWaitingCalls(
        self, request: pb.ListWaitingCallsRequest, context: CallContext
    ) -> pb.ListWaitingCallsResponse:
        calls, _ = self._require_database()
        workspace, page = names.workspace(request.workspace), Page(request)
        if request.HasField("on_behalf_of"):
            _read_person(request)
        policy, caller = await self._gate.authorize(request, context, None, ())
        rules = {name: one.approval for name, one in policy.catalog.tools.items() if one.approval}
        user = caller.user if caller else ""
        tools = {
            tool
            for tool, rule in rules.items()
            if not (caller and approver_refusal(policy, caller, workspace, rule))
        }

        def cut(found: Iterator[WaitingCall]) -> tuple[list[pb.WaitingCall], str]:
            return page.fill((waiting_message(one, rules[one.tool]) for one in found), _position)

        after = _read_position(page.after)
        listed, token = await calls.page(
            cut, workspace=workspace, after=after, tools=tools, user=user, own_tools=[*rules]
        )
        if caller:  # the name may have passed to another customer meanwhile
            await self._gate.authorize(request, context, None, ())
            for call in listed:
                call.decidable = call.user != user
        return pb.ListWaitingCallsResponse(calls=listed, next_page_token=token)

    async def ApproveCall(
        self, request: pb.ApproveCallRequest, context: CallContext
    ) -> pb.ApproveCallResponse:
        return pb.ApproveCallResponse(call=await self._decide(request, context, None))

    async def DenyCall(
        self, request: pb.DenyCallRequest, context: CallContext
    ) -> pb.DenyCallResponse:
        reason = names.label(request.reason, "reason").strip()
        return pb.DenyCallResponse(call=await self._decide(request, context, reason))

    async def _decide(
        self, request: _Decide, context: CallContext, denial: str | None
    ) -> pb.WaitingCall:
        """Approves the call, or denies it with the reason `denial`."""
        calls, store = self._require_database()
        if not request.HasField("on_behalf_of"):
            raise Malformed("on_behalf_of must name the person who decides")
        caller = _read_person(request)
        call = await calls.get(names.name(request.id, "id"))
        if call is None or request.workspace not in ("", call.workspace):
            raise NotFound(NOT_WAITING)
        workspace = request.workspace = call.workspace  # for the gate, here and in `add_profiles`

        # Judge once without a lock, so that a refused request takes none, and again in the commit.
        policy, _ = await self._gate.authorize(request, context, None, ())
        rule = _authorize(call, policy, caller)
        needs_groups = approver_refusal(policy, replace(caller, groups=()), workspace, rule)
        groups = sorted(caller.groups) if needs_groups else []
        event = _event(call, policy.catalog.tools[call.tool], rule, denial)

        def authorize(policy: PolicyView, caller: Caller) -> None:
            _authorize(call, policy, caller)

        on_behalf = OnBehalf(caller, workspace, "", authorize)
        change = DecideCall(event, caller.user, groups)
        author = Author("ApproveCall" if denial is None else "DenyCall", context.sender)
        return waiting_message(await store.commit(change, author, on_behalf), rule)

    def _require_database(self) -> tuple[CallStore, CredentialStore]:
        if self._stores is None:
            raise FailedPrecondition("waiting calls are kept in a database, and none was given")
        return self._stores


def _read_person(request: _Decide | pb.ListWaitingCallsRequest) -> Caller:
    if not is_person(caller := messages.read_caller(request.on_behalf_of)):
        raise Refused(ONLY_A_PERSON)
    return caller


def _authorize(call: WaitingCall, policy: PolicyView, caller: Caller) -> ApprovalRule:
    """Returns the rule under which the caller may decide the call, or raises."""
    if (rule := rule_of(policy.catalog, call.tool)) is None:
        raise NotFound(NOT_WAITING)
    if refusal := approver_refusal(policy, caller, call.workspace, rule, call.user):
        raise Refused(refusal)
    return rule


def _event(
    call: WaitingCall, entry: Entry, rule: ApprovalRule, denial: str | None
) -> CallApproved | CallDenied:
    arguments, named = json.loads(call.contents.arguments), {}
    selected = {one.selector: one.steps for one in rule.over}
    selected |= {one.selector: one.steps for one in entry.bindings}
    for selector, steps in selected.items():
        found: list[tuple[Fault | None, object]] = []
        Tree([steps]).select(steps, arguments, found)
        if values := [value for fault, value in found if not fault]:
            named[selector] = values[0] if len(values) == 1 else values
    texts = call.contents.arguments, shown(named) if named else ""
    whole, part = (printable(text, _IN_HISTORY) for text in texts)
    fields = call.workspace, call.id, call.user, call.tool, whole, part, call.contents.objects
    return CallApproved(*fields) if denial is None else CallDenied(*fields, denial)


def _position(call: pb.WaitingCall) -> str:
    return f"{call.create_time.ToDatetime().isoformat()} {call.id}"


def _read_position(text: str) -> Position | None:
    time, _, id_ = text.partition(" ")
    try:
        return (datetime.fromisoformat(time).replace(tzinfo=UTC), id_) if text else None
    except ValueError:
        raise BadPageToken from None

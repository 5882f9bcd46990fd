"""Decides who may approve or deny a waiting call."""

from rolegate.decision.decide import why_hidden
from rolegate.decision.partial import PolicyView
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.decision import Refusal

ONLY_A_PERSON = Refusal(
    "beyond_own_access",
    "only a person can see or decide waiting calls, and not a key, an app or a token with scopes",
)
OWN_CALL = Refusal("beyond_own_access", "you made this call, so another person must decide it")


def is_person(caller: Caller) -> bool:
    """Returns False for what an agent could hold."""
    return not (caller.claim or caller.credential or caller.rejected) and caller.scopes is None


def rule_of(catalog: Catalog, tool: str) -> ApprovalRule | None:
    entry = catalog.tools.get(tool)
    return entry.approval if entry else None


def approver_refusal(
    policy: PolicyView, caller: Caller, workspace: str, rule: ApprovalRule, asker: str = ""
) -> Refusal | None:
    """Returns why the caller may not decide a call that `asker` made under this rule."""
    if not is_person(caller):
        return ONLY_A_PERSON
    if caller.user == asker:
        return OWN_CALL
    return why_hidden(policy, caller, workspace, Entry("", rule.by))

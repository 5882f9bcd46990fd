"""Decides whether a caller may do an admin task in a workspace."""

from rolegate.decision.delegation import Delegate
from rolegate.decision.policy import Policy
from rolegate.model.callers import Caller
from rolegate.model.catalog import Task
from rolegate.model.decision import Refused


def authorize(
    policy: Policy, caller: Caller, workspace: str, task: Task, *, peer: str = ""
) -> None:
    delegate = Delegate(policy, caller, workspace, task)
    if peer:
        delegate.require_peer(peer)


def is_peer(policy: Policy, caller: Caller, workspace: str, user: str) -> bool:
    try:
        Delegate(policy, caller, workspace, None).require_peer(user)
    except Refused:
        return False
    return True

"""Puts refusals and errors into words for admins. Templates reach these through `_words`."""

import re

from rolegate.client import AdminRefused, RolegateError

_CODES = {
    "invalid_token": "The key or token is unknown, expired, revoked or on hold",
    "app_not_approved": "The app is not approved",
    "workspace_not_allowed": "The key or app does not reach here",
    "suspended": "Access is suspended",
    "unknown_tool": "There is no such tool",
    "tool_disabled": "The tool is switched off",
    "not_a_member": "Not a member",
    "missing_permission": "The role lacks a permission",
    "missing_scope": "The key or app lacks a permission",
    "address_required": "An address is missing",
    "invalid_address": "An address is not valid",
    "address_not_granted": "The address is not granted",
    "object_required": "An argument is missing",
    "invalid_object": "An argument is not valid",
    "object_not_granted": "The object is not granted",
    "confirmation_required": "The person had to confirm",
    "approval_required": "A second person had to approve",
    "approval_denied": "The second person denied the call",
    "rate_limited": "The person had used up the tool's limit",
}
# These codes are reported by a front end, and not by a check, so Why? cannot explain them.
_REPORTED = {
    "no_workspace": "The call did not say where it should run",
    "tool_changed": "The tool has changed, so its arguments cannot be checked",
    "upstream_unavailable": "The server could not be reached",
    "account_not_connected": "The person has not connected their account at that server",
    "not_provisioned": "The identity provider has not added the person",
    "invalid_request": "The request was not valid",
    "task_closed": "Nobody may do this here",
    "beyond_own_access": "The change goes beyond the person's own access",
    "last_owner": "The change would leave no owner",
}
_ADVICE = {
    "invalid_token": "They need a new key or, if this one is on hold, to have it restored.",
    "app_not_approved": "They need to connect the app again.",
    "workspace_not_allowed": "The app has to be restored if it is on hold, or else connected here.",
    "suspended": "The suspension has to be lifted. The person's page says who can do that.",
    "unknown_tool": "An operator has to add the tool.",
    "tool_disabled": "An operator has to switch the tool on again.",
    "missing_scope": "They need a wider key, or to connect the app again and allow it more.",
    "address_not_granted": "They need a key or an app that may use this address.",
    "confirmation_required": "The person has to agree when the agent asks.",
    "approval_required": "Another person has to approve the call, under Approvals.",
    "approval_denied": "Activity's list of changes says who denied the call.",
    "rate_limited": "They have to wait, or an operator has to raise the tool's limit.",
}
_TASK_CLOSED = "No role lets anyone do this here. Only the operator can change that."
_PLAIN_WORD = re.compile(
    r"(a|an|at|the|there|roles|this|these|that|you|your|no|only|say|role|user|group|name|unknown"
    r"|members|reason|pattern) "
)


def sentence(error: RolegateError | str) -> str:
    """Returns an error or a warning as a sentence. A name at its start keeps its letter case."""
    if isinstance(error, AdminRefused) and error.refusal.code == "task_closed":
        return _TASK_CLOSED
    text = error if isinstance(error, str) else error.plain_message
    text = text[0].upper() + text[1:] if _PLAIN_WORD.match(text) else text
    return text if text.endswith((".", "?")) else f"{text}."


def reason(code: str) -> str:
    return _CODES.get(code) or _REPORTED.get(code, "Refused")


def has_steps(code: str) -> bool:
    return code in _CODES


def advice(code: str) -> str:
    """Returns what to do about a refusal that no new rule can lift."""
    return _ADVICE.get(code, "The call itself has to be different.")

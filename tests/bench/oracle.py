"""The right answers, worked out from the workload with nothing of rolegate or Casbin."""

from datetime import UTC, datetime

from tests.bench.workload import TOOLS


class WrongAnswer(Exception):
    pass


def verdict(workload, check):
    """The refusal's code, or "allowed"."""
    user, scopes = check.user, check.scopes
    if check.token:
        token = workload.tokens.get(check.token)
        if token is None or (token.ends and token.ends < datetime.now(UTC)):
            return "invalid_token"
        if token.workspace != check.workspace:
            return "workspace_not_allowed"
        user, scopes = token.user, token.scopes
    tool = TOOLS.get(check.tool)
    if tool is None:
        is_member = workload.rights(user, check.workspace, check.groups) is not None
        return "unknown_tool" if is_member else "not_a_member"
    if not tool.requires:
        return "allowed"
    rights = workload.rights(user, check.workspace, check.groups)
    if rights is None:
        return "not_a_member"
    if not rights.permissions.issuperset(tool.requires):
        return "missing_permission"
    if scopes is not None and not set(scopes).issuperset(tool.requires):
        return "missing_scope"
    if tool.access is None:
        return "allowed"
    if check.address is None:
        return "address_required"
    _, at, domain = check.address.partition("@")
    if not at:
        return "invalid_address"
    granted = {rights.addresses.get(pattern) for pattern in (check.address, f"*@{domain}", "*")}
    return "allowed" if granted & {tool.access, "write"} else "address_not_granted"


def tools(workload, asker):
    rights = workload.rights(*asker)
    held = rights.permissions if rights else frozenset()
    return {name for name, tool in TOOLS.items() if held.issuperset(tool.requires)}


def compare(server, requests, answers):
    """Raises WrongAnswer. A peer says only yes or no; rolegate's reason must be right too."""
    for request, answer in zip(requests, answers, strict=True):
        if isinstance(answer, list):
            answer, right = sorted(answer), sorted(tools(server.workload, request))
        else:
            right = server.verdict(request)
            if isinstance(answer, bool):
                right = right == "allowed"
        if answer != right:
            raise WrongAnswer(f"{type(server).__name__} gave {answer}, not {right}, to {request}")


def expect(found, expected):
    """For a question about something that the workload does not hold."""
    if found != expected:
        raise WrongAnswer(f"rolegate gave {found}, not {expected}")

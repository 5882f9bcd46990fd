"""The right answers, worked out from the workload with nothing of rolegate or Casbin."""

from tests.benchmarks.workload import TOOLS


class WrongAnswer(Exception):
    pass


def verdict(workload, check):
    """The refusal's code, or "allowed"."""
    tool = TOOLS.get(check.tool)
    if tool is None:
        return "unknown_tool"
    if not tool.requires:
        return "allowed"
    member = workload.member(check.user, check.workspace)
    if member is None:
        return "not_a_member"
    if not workload.workspaces[check.workspace].roles[member.role].issuperset(tool.requires):
        return "missing_permission"
    if check.scopes is not None and not set(check.scopes).issuperset(tool.requires):
        return "missing_scope"
    if tool.access is None:
        return "allowed"
    if check.address is None:
        return "address_required"
    _, at, domain = check.address.partition("@")
    if not at:
        return "invalid_address"
    granted = {member.addresses.get(check.address), member.addresses.get(f"*@{domain}")}
    return "allowed" if granted & {tool.access, "write"} else "address_not_granted"


def tools(workload, asker):
    member = workload.member(*asker)
    held = workload.workspaces[asker[1]].roles[member.role] if member else frozenset()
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

"""The guard refuses the methods of tasks, so it does not let a server advertise them."""

from rolegate.mcp.guard.lists import Wire

_EXTENSION = "io.modelcontextprotocol/tasks"


def not_advertised(capabilities: Wire) -> Wire:
    kept = {name: offered for name, offered in capabilities.items() if name != "tasks"}
    if extensions := kept.get("extensions"):
        kept["extensions"] = {name: each for name, each in extensions.items() if name != _EXTENSION}
    return kept


def runs_only_as_task(tool: Wire) -> bool:
    execution = tool.get("execution")
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def as_plain_call(tool: Wire) -> Wire:
    return {name: value for name, value in tool.items() if name != "execution"}

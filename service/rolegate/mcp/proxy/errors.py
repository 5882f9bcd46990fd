"""Gives an upstream's error the code that it has in the client's protocol revision.

Revision 2026-07-28 forbids -32002 and -32042, and keeps the codes from -32020 to -32099 for
meanings of its own. Any other error passes as it is.
"""

from mcp import MCPError, types

from rolegate.mcp.guard.protocol import Context, Json, is_modern
from rolegate.mcp.proxy.upstream.messages import ErrorResponse

_RESOURCE_NOT_FOUND = -32002
_RESERVED = range(-32099, -32019)
URL_NEEDED = "rolegate.url."  # how the key of each question made by `as_input_required` begins


def for_client(error: ErrorResponse, ctx: Context) -> MCPError:
    code, data = error.code, error.data
    details = data if isinstance(data, dict) else {}
    if not is_modern(ctx):
        # 2026-07-28 has no code for a missing resource, but such an error names the URI.
        is_missing = error.modern and code == types.INVALID_PARAMS and "uri" in details
        if is_missing and ctx.method == "resources/read":
            code = _RESOURCE_NOT_FOUND
        elif error.modern and code == types.HEADER_MISMATCH:  # the headers were the proxy's own
            code = types.INTERNAL_ERROR
    elif code == _RESOURCE_NOT_FOUND:  # older servers also use it for faults of their own
        is_about_resource = ctx.method.startswith("resources/")
        code = types.INVALID_PARAMS if is_about_resource else types.INTERNAL_ERROR
    elif code == types.MISSING_REQUIRED_CLIENT_CAPABILITY and "requiredCapabilities" in details:
        pass
    elif code in _RESERVED and not (error.modern and code == types.HEADER_MISMATCH):
        code = types.INTERNAL_ERROR
    return MCPError(code, error.message, data)


def as_input_required(error: ErrorResponse, capabilities: Json) -> Json | None:
    """Turns -32042, by which an older server has a person visit URLs, into a modern result.

    Both make the client repeat the call. Raises MCPError if the client cannot open a URL.
    """
    match error.code, error.data:
        case types.URL_ELICITATION_REQUIRED, {"elicitations": [_, *_] as elicitations}:
            if "url" not in capabilities.get("elicitation", ()):
                data = error.data | {"requiredCapabilities": {"elicitation": {"url": {}}}}
                raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, error.message, data)
            requests = {
                f"{URL_NEEDED}{number}": {"method": "elicitation/create", "params": params}
                for number, params in enumerate(elicitations)
            }
            return {"resultType": "input_required", "inputRequests": requests}
    return None

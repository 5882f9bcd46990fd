"""A stdio MCP server that serves what a JSON file says at that moment. It needs no SDK.

`modern` and `plain` in the file replace its other keys on revision 2026-07-28, and for a client
with no capabilities, and `apps` for one with extensions. A call to any tool with {"notify": true}
announces that the lists changed.
"""

import json
import sys
import time
from pathlib import Path

META = "io.modelcontextprotocol/"


def write(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(method, params, capabilities):
    served, meta = json.loads(Path(sys.argv[1]).read_text()), params.get("_meta", {})
    print(served.get("stderr", ""), end="", file=sys.stderr, flush=True)
    if "exit" in served:
        sys.exit(served["exit"])
    time.sleep(served.get("sleep", 0))
    if f"{META}protocolVersion" in meta:
        served |= served.get("modern", {})
    if not (declared := meta.get(f"{META}clientCapabilities", capabilities)):
        served |= served.get("plain", {})
    if "extensions" in declared:
        served |= served.get("apps", {})
    handshake = {
        "capabilities": {"tools": {"listChanged": True}, "prompts": {"listChanged": True}},
        "instructions": served.get("instructions"),
    }
    handshake["capabilities"] |= served.get("offers", {})
    match method.split("/"):
        case ["initialize"]:
            info = {"name": "changing", "version": "1"}
            return handshake | {"protocolVersion": "2025-11-25", "serverInfo": info}
        case ["server", "discover"] if "modern" in served:
            return handshake | {"supportedVersions": ["2026-07-28"]}
        case [section, "list"]:
            return {section: served.get(section, [])}
        case ["prompts", "get"]:
            return {"messages": []}
        case ["tools", "call"]:
            if params.get("arguments", {}).get("notify"):
                write(method="notifications/tools/list_changed")
                write(method="notifications/prompts/list_changed")
            return {"content": [{"type": "text", "text": "done"}]}
    return None


def main():
    capabilities = {}
    for message in map(json.loads, sys.stdin):
        params = message.get("params") or {}
        capabilities = params.get("capabilities", capabilities)
        if "id" not in message:
            continue
        if (result := answer(message["method"], params, capabilities)) is None:
            write(id=message["id"], error={"code": -32601, "message": "Method not found"})
        else:
            write(id=message["id"], result=result)


if __name__ == "__main__":
    main()

"""A stdio MCP server without an SDK, to stand behind the proxy. It logs all it reads to a file."""

import json
import os
import sys
import time

TOOLS = ["listContacts", "sendEmail", "createRule", "setActiveConnection", "dumpSecrets"]
PROMPTS = ["draftReply", "uncatalogued"]


def write(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(params):
    """The argument `do` says how to behave."""
    match params.get("arguments", {}).get("do"):
        case "progress":
            token = params["_meta"]["progressToken"]
            for step in (1, 2):
                progress = {"progressToken": token, "progress": step, "total": 2, "message": "on"}
                write(method="notifications/progress", params=progress)
        case "hang":
            return None
        case "error":
            return {"error": {"code": 4711, "message": "out of paper", "data": {"tray": 2}}}
        case "fail":
            return {"result": {"content": [{"type": "text", "text": "no luck"}], "isError": True}}
        case "babble":
            return {"result": {"content": "not a list"}}
        case "crash":
            sys.exit(1)
        case "grow":
            write(method="notifications/tools/list_changed")
    report = {"pid": os.getpid(), "env": sorted(os.environ)}
    return {"result": {"content": [{"type": "text", "text": "done"}], "structuredContent": report}}


def answer(method, params):
    match method:
        case "initialize":
            while os.path.exists(sys.argv[1] + ".hold"):
                time.sleep(0.01)
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
                "serverInfo": {"name": "backend", "version": "1"},
                "instructions": "Be brief.",
            }
        case "tools/list" if "--babble" in sys.argv:
            result = {"tools": [{"name": "noSchema"}]}
        case "tools/list":
            result = {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in TOOLS]}
        case "tools/call":
            return call(params)
        case "prompts/list":
            result = {"prompts": [{"name": name} for name in PROMPTS]}
        case "prompts/get":
            result = {"messages": [], "description": params["name"]}
        case "resources/list":
            result = {"resources": [{"uri": "mail://invoices", "name": "invoices"}]}
        case "resources/read":
            result = {"contents": [{"uri": params["uri"], "text": "paid"}]}
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": result}


with open(sys.argv[1], "a", buffering=1) as log:
    for line in sys.stdin:
        log.write(line)
        request = json.loads(line)
        if "id" in request and (reply := answer(request["method"], request.get("params") or {})):
            write(id=request["id"], **reply)
if "--linger" in sys.argv:
    time.sleep(100)

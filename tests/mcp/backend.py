"""A stdio MCP server without an SDK, to stand behind the proxy. It logs all it reads to a file."""

import json
import os
import subprocess
import sys
import time

TOOLS = ["listContacts", "sendEmail", "createRule", "setActiveConnection", "dumpSecrets"]
PROMPTS = ["draftReply", "uncatalogued"]


def write(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def script():
    """Answers that a test has put in place of the usual ones, by method or by cursor."""
    with open(sys.argv[1] + ".script") as file:
        return json.load(file)


def call(request_id, params):
    """The argument `do` says how to behave."""
    arguments = params.get("arguments", {})
    match arguments.get("do"):
        case "ask":  # the answer becomes the call's result
            write(id=f"for {request_id}", **arguments["question"])
            return None
        case "notify":
            for _ in range(arguments.get("times", 1)):
                for notification in arguments["notifications"]:
                    write(**notification)
        case "write":  # each piece is some text and how often to repeat it
            for piece, times in arguments["pieces"]:
                piece = piece.replace("$ID", str(request_id)).encode("latin-1")
                sys.stdout.buffer.write(piece * times)
            sys.stdout.flush()
            return None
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
        case "abandon":  # it leaves a child that holds its pipes
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
            sys.exit(1)
        case "grow":
            write(method="notifications/tools/list_changed")
    report = {"pid": os.getpid(), "env": sorted(os.environ)}
    return {"result": {"content": [{"type": "text", "text": "done"}], "structuredContent": report}}


def answer(request_id, method, params):
    if scripted := script().get(params.get("cursor") or method):
        return sys.exit(3) if scripted == "exit" else scripted.get("reply")
    match method:
        case "initialize":
            while os.path.exists(sys.argv[1] + ".hold"):
                time.sleep(0.01)
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {
                    "tools": {},
                    "prompts": {},
                    "resources": {"subscribe": True},
                    "logging": {},
                    "tasks": {"requests": {"tools": {"call": {}}}},
                },
                "serverInfo": {"name": "backend", "version": "1"},
                "instructions": "Be brief.",
            }
        case "tools/list":
            result = {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in TOOLS]}
        case "tools/call":
            return call(request_id, params)
        case "prompts/list":
            result = {"prompts": [{"name": name} for name in PROMPTS]}
        case "prompts/get":
            result = {"messages": [], "description": params["name"]}
        case "resources/list":
            result = {"resources": [{"uri": "mail://invoices", "name": "invoices"}]}
        case "resources/read":
            result = {"contents": [{"uri": params["uri"], "text": "paid"}]}
        case "resources/subscribe" | "resources/unsubscribe" | "logging/setLevel":
            result = {}
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": result}


with open(sys.argv[1], "a", buffering=1) as log:
    for line in sys.stdin:
        message = json.loads(line)
        log.write(json.dumps(message | {"pid": os.getpid()}) + "\n")
        if "method" not in message:
            result = {"content": [{"type": "text", "text": "told"}], "structuredContent": message}
            write(id=int(message["id"].removeprefix("for ")), result=result)
        elif "id" in message:
            reply = answer(message["id"], message["method"], message.get("params") or {})
            if reply:
                write(id=message["id"], **reply)
if "--linger" in sys.argv:
    time.sleep(100)

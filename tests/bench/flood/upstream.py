"""The gateway benchmark's server, with a tool that hangs and resources that keep changing.

python -S -m tests.bench.flood.upstream
"""

import json
import sys
import threading
import time

from tests.bench.gateway import server

TOOLS = 200
HANG = "hang"  # a call with this text gets no answer
_UPDATE_EVERY = 0.01  # seconds, for each subscribed resource

_plain_answer = server.answer
_subscribed = set()


def answer(line, tools):
    """It speaks only the older revision, in which a subscription needs no stream."""
    message = json.loads(line) if len(line) < 1000 else {}
    params = message.get("params", {})
    match message.get("method"):
        case "server/discover":
            return server.reply_to(message, error={"code": -32601, "message": "Method not found"})
        case "initialize":
            offers = {"capabilities": {"tools": {}, "resources": {"subscribe": True}}}
            return server.reply_to(
                message, result=json.loads(_plain_answer(line, []))["result"] | offers
            )
        case "resources/list":
            return server.reply_to(message, result={"resources": []})
        case "resources/templates/list":
            return server.reply_to(message, result={"resourceTemplates": []})
        case "resources/subscribe":
            _subscribed.add(params["uri"])
            return server.reply_to(message, result={})
        case "resources/unsubscribe":
            _subscribed.discard(params["uri"])
            return server.reply_to(message, result={})
        case "tools/call" if params["arguments"]["text"] == HANG:
            return b""
    return _plain_answer(line, tools)


def send_updates():
    while True:
        time.sleep(_UPDATE_EVERY)
        for uri in list(_subscribed):
            update = {"method": "notifications/resources/updated", "params": {"uri": uri}}
            sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0"} | update).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    server.answer = answer
    threading.Thread(target=send_updates, daemon=True).start()
    server.serve_stdio([server.tool(number) for number in range(TOOLS)])

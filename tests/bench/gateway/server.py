"""An MCP server whose tools only give their text back. It speaks both revisions.

    python -S server.py TOOLS [PORT]

It serves stdio, or HTTP if it has a port. It uses no SDK, so that it adds little to a call's
latency, and so that twenty of them for each person start quickly.
"""

import json
import sys

OLD, NEW = "2025-11-25", "2026-07-28"
VERSION = "io.modelcontextprotocol/protocolVersion"

_INFO = {"name": "echo", "version": "1"}
_OFFERS = {"capabilities": {"tools": {}}}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


def tool(number):
    """Returns a definition of about 600 bytes."""
    return {
        "name": f"tool{number}",
        "description": f"Gives back the text that it is sent, as tool {number} of this server. "
        "Use it to see that a call arrives whole, with its line breaks and its quotes. It keeps "
        "nothing, and opens no file, even when it is given a path.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "The text to give back, of any length."},
                "path": {"type": "string", "description": "The absolute path of some file."},
            },
            "required": ["text"],
        },
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    }


def answer(line, tools):
    """Returns the answer to a message, which is empty for a notification."""
    message = json.loads(line)
    if "id" not in message:
        return b""
    params = message.get("params", {})
    is_new = VERSION in params.get("_meta", {})
    match message["method"]:
        case "tools/call":
            result = {"content": [{"type": "text", "text": params["arguments"]["text"]}]}
        case "tools/list":
            result = {"tools": tools} | (_UNCACHED if is_new else {})
        case "initialize":
            result = {"protocolVersion": OLD, "serverInfo": _INFO} | _OFFERS
        case "server/discover":
            named = {"_meta": {"io.modelcontextprotocol/serverInfo": _INFO}}
            result = {"supportedVersions": [NEW, OLD]} | _OFFERS | _UNCACHED | named
        case "ping":
            result = {}
        case _:
            return reply_to(message, error={"code": -32601, "message": "Method not found"})
    return reply_to(message, result=result | ({"resultType": "complete"} if is_new else {}))


def reply_to(message, **fields):
    return json.dumps({"jsonrpc": "2.0", "id": message["id"]} | fields, ensure_ascii=False).encode()


def serve_stdio(tools):
    for line in sys.stdin.buffer:
        if reply := answer(line, tools):
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.buffer.flush()


def serve_http(tools, port):
    # Imported late, since it would triple the time that a server on stdio takes to start.
    from socketserver import StreamRequestHandler, ThreadingTCPServer

    class Handler(StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self):
            while start := self.rfile.readline():
                length = 0
                while header := self.rfile.readline().strip().lower():
                    if header.startswith(b"content-length:"):
                        length = int(header.partition(b":")[2])
                status, reply = b"405 Method Not Allowed", b""
                if start.startswith(b"POST"):
                    reply = answer(self.rfile.read(length), tools)
                    status = b"200 OK" if reply else b"202 Accepted"
                head = (
                    b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
                )
                self.wfile.write(head % (status, len(reply)) + reply)

    ThreadingTCPServer.request_queue_size = 1024  # or a crowd's connections would be reset
    ThreadingTCPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    definitions = [tool(number) for number in range(int(sys.argv[1]))]
    if sys.argv[2:]:
        serve_http(definitions, int(sys.argv[2]))
    else:
        serve_stdio(definitions)

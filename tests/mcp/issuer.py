"""An identity provider on loopback: its keys, and a code flow in which mina agrees to anything."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt

from tests.mcp.proxy.test_proxy_http import SIGNING_KEY, signed


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, parts = self.server.url, urlsplit(self.path)
        query = dict(parse_qsl(parts.query))
        match parts.path:
            case "/keys":
                self.server.agents.append(self.headers["User-Agent"])
                key = jwt.algorithms.ECAlgorithm.to_jwk(SIGNING_KEY.public_key(), as_dict=True)
                self._answer(200, {"keys": self.server.keys or [key | {"kid": "one"}]})
            case "/.well-known/oauth-authorization-server":
                names = {"authorization": "authorize", "token": "token", "registration": "register"}
                metadata = {f"{name}_endpoint": f"{url}/{path}" for name, path in names.items()}
                metadata |= {"issuer": url, "response_types_supported": ["code"]}
                self._answer(200, metadata | {"code_challenge_methods_supported": ["S256"]})
            case "/authorize":
                self.server.asked.append(set(query["scope"].split()))
                back = urlencode({"code": query["scope"], "state": query["state"]})
                self._answer(302, {}, Location=f"{query['redirect_uri']}?{back}")
            case _:
                self._answer(404, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/register":
            self._answer(201, json.loads(body) | {"client_id": "app"})
        else:
            token = signed(iss=self.server.url, scope=dict(parse_qsl(body))["code"])
            self._answer(200, {"access_token": token, "token_type": "Bearer"})

    def _answer(self, status, body, **headers):
        self.send_response(status)
        for header in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def identity_provider():
    """It has a `url`, the scopes `asked` at each sign-in, and the `agents` that fetched keys."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.asked, server.agents = f"http://127.0.0.1:{server.server_port}", [], []
        server.keys = None  # to publish in place of the usual one
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()

"""An HTTP proxy on loopback that records what it is asked for, and passes nothing on."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class RecordingProxy:
    """`variables` make it the environment's proxy for everything."""

    def __enter__(self):
        requests = self.requests = []

        class Handler(BaseHTTPRequestHandler):
            def refuse(self):
                requests.append(f"{self.command} {self.path}")
                self.rfile.read(int(self.headers["Content-Length"] or 0))
                self.send_error(403)

            do_CONNECT = do_GET = do_POST = refuse

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.variables = {f"{kind}_proxy": url for kind in ("grpc", "http", "https", "all")}
        self.variables |= {"no_proxy": "", "NO_PROXY": "", "no_grpc_proxy": ""}
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

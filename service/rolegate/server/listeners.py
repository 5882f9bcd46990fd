"""The addresses on which the service listens: HOST:PORT or unix:PATH."""

import socket
from dataclasses import dataclass
from pathlib import Path

from rolegate.common.sockets import is_loopback
from rolegate.model.errors import Error
from rolegate.model.names import quoted


@dataclass(frozen=True, slots=True)
class Listener:
    host: str = ""
    port: int = 0
    path: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "Listener":
        if text.startswith("unix:") and (path := text.removeprefix("unix:").removeprefix("//")):
            return cls(path=Path(path).absolute())
        host, _, port = text.rpartition(":")
        if not host or not (port.isascii() and port.isdigit() and int(port) < 2**16):
            raise Error(f"{quoted(text)} is not HOST:PORT or unix:PATH")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return self.path is not None or is_loopback(self.host)

    def bind(self, *, shared: bool = False) -> socket.socket:
        """Returns a bound TCP socket. It reserves the port, but does not listen yet."""
        bound = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        try:
            bound.bind((self.host, self.port))
        except OSError as error:
            bound.close()
            raise Error(f"cannot listen on {self}: {error.strerror}") from None
        return bound

    def require_free(self) -> None:
        """Raises Error if the address cannot be used.

        gRPC itself would take over another server's socket file, and gives no cause when it fails.
        """
        if self.path is None:
            self.bind().close()
        elif not self.path.parent.is_dir():
            raise Error(f"cannot listen on {self}: there is no such folder")
        elif self.path.exists():
            with socket.socket(socket.AF_UNIX) as other:
                if not self.path.is_socket() or other.connect_ex(str(self.path)) == 0:
                    raise Error(f"cannot listen on {self}: it is in use")

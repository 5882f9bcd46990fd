"""Where the service listens (HOST:PORT or unix:PATH), and the TLS files that it listens with."""

import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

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


@dataclass(frozen=True, slots=True)
class Pem:
    cert: bytes
    key: bytes = field(repr=False)
    client_ca: bytes | None


class Certificates:
    """The last valid contents of the TLS files, as bytes in `pem` and as an SSL `context`.

    If the files are invalid at the start, it uses `last_good`, or raises Error if there is none.
    """

    def __init__(
        self, cert: Path, key: Path, client_ca: Path | None = None, last_good: Pem | None = None
    ) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._fault = ""
        try:
            self._load()
        except Error:
            if last_good is None:
                raise
            self.pem, self.context = last_good, _context_of(last_good)

    def follow(self, report: Callable[[str], object]) -> bool:
        """Loads the files if they have changed, and returns whether it did.

        Invalid files are reported once, and the previous certificate stays in use.
        """
        before, fault = self.pem, ""
        try:
            if self._read() != before:
                self._load()
        except Error as error:
            if (fault := str(error)) != self._fault:
                report(fault)
        self._fault = fault
        return self.pem is not before

    def _load(self) -> None:
        pem = self._read()
        try:  # validate them here, since gRPC would say only that it cannot bind
            context = _context(self._cert, self._key, self._client_ca)
        except OSError as error:
            raise Error(
                f"the TLS files must be in PEM, with the certificate's own unencrypted key: {error}"
            ) from None
        if self._read() == pem:
            self.pem, self.context = pem, context
        else:  # the files changed meanwhile, so `ssl` may have validated other contents
            self._load()

    def _read(self) -> Pem:
        try:
            clients = self._client_ca.read_bytes() if self._client_ca else None
            return Pem(self._cert.read_bytes(), self._key.read_bytes(), clients)
        except OSError as error:
            raise Error(f"cannot read {error.filename}: {error.strerror}") from None


def _context(cert: Path, key: Path, client_ca: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key, password="")
    if client_ca:
        context.load_verify_locations(client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _context_of(pem: Pem) -> ssl.SSLContext:
    with TemporaryDirectory() as folder:  # only this user can read it
        cert, key, client_ca = (Path(folder, name) for name in ("cert", "key", "client_ca"))
        for path, content in ((cert, pem.cert), (key, pem.key), (client_ca, pem.client_ca)):
            path.write_bytes(content or b"")
        return _context(cert, key, client_ca if pem.client_ca else None)

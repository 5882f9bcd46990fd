"""Loads the service's TLS files, and loads them again when they are renewed."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from rolegate.model.errors import Error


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

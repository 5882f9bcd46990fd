from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rolegate.client import Caller, Tls
from tests.cli.in_process import run
from tests.support.processes import ADMIN_TOKEN, rolegate
from tests.support.rpc import fails, verdict


def self_signed(folder, name):
    """A certificate for 127.0.0.1, which is its own CA, and its key."""
    key, subject = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string(f"CN={name}"),
    )
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, paths = serialization.Encoding.PEM, (folder / f"{name}.crt", folder / f"{name}.key")
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


@pytest.mark.anyio
async def test_a_tls_listener_serves_only_clients_that_use_tls_and_trust_it(serve, tmp_path):
    (cert, key), (other, _) = self_signed(tmp_path, "server"), self_signed(tmp_path, "other")
    server = serve("--tls-cert", cert, "--tls-key", key)
    assert verdict(server.client(tls=Tls(ca=cert)), "mina") == "allowed"
    async with server.async_client(tls=Tls(ca=cert)) as client:
        assert await client.check(Caller("mina"), "acme", "whoAmI")
    for tls in (None, Tls(), Tls(ca=other)):
        with fails("UNAVAILABLE"):
            verdict(server.client(tls=tls), "mina")


def test_a_client_certificate_is_needed_as_well_as_a_token(serve, tmp_path):
    (ca, server_key), (cert, key), stranger = (self_signed(tmp_path, n) for n in "abc")
    flags = ("--tls-cert", ca, "--tls-key", server_key, "--tls-client-ca", cert)
    server = serve(*flags, ROLEGATE_FRONTEND_TOKEN="front")
    known = Tls(ca=ca, cert=cert, key=key)
    assert verdict(server.client("front", tls=known), "mina") == "allowed"
    with fails("UNAUTHENTICATED"):
        verdict(server.client(None, tls=known), "mina")
    for tls in (Tls(ca=ca), Tls(ca=ca, cert=stranger[0], key=stranger[1])):
        with fails("UNAVAILABLE"):
            verdict(server.client("front", tls=tls), "mina")
    flags = ("--server", server.address, "--server-ca", ca, "--client-cert", cert)
    assert run("status", *flags, "--client-key", key, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN).code == 0


def test_a_key_that_is_not_the_certificates_is_named_as_the_cause(tmp_path):
    (cert, _), (_, key) = self_signed(tmp_path, "server"), self_signed(tmp_path, "other")
    flags = ("--listen", "127.0.0.1:0", "--state", tmp_path)
    ran = rolegate("serve", *flags, "--tls-cert", cert, "--tls-key", key)
    assert (ran.returncode, "certificate's own" in ran.stderr) == (2, True)

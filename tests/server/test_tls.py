import os
import shutil
from pathlib import Path
from tempfile import mkdtemp

import pytest

from rolegate.client import Caller, Tls
from rolegate.server.listeners import Certificates
from tests.cli.in_process import run
from tests.support.certificates import self_signed
from tests.support.processes import ADMIN_TOKEN, eventually, rolegate
from tests.support.rpc import fails, verdict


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
    # gRPC's own complaints would go straight to standard error, and wait if nobody reads it.
    assert "Handshake failed" not in server.log()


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


def test_a_key_that_is_not_the_certificates_is_named_as_the_cause(tmp_path, policies):
    (cert, _), (_, key) = self_signed(tmp_path, "server"), self_signed(tmp_path, "other")
    flags = ("--listen", "127.0.0.1:0", "--state", tmp_path, "--policies", policies)
    ran = rolegate("serve", *flags, "--tls-cert", cert, "--tls-key", key)
    assert (ran.returncode, "certificate's own" in ran.stderr) == (2, True)


def publish(folder, cert, key, clients):
    """As Kubernetes changes a mounted secret: by turning one link to a new folder."""
    version = Path(mkdtemp(dir=folder))
    for name, source in {"cert": cert, "key": key, "clients": clients}.items():
        shutil.copy(source, version / name)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version)
    (folder / "..next").replace(folder / "..data")


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.soak(gate=True))])
def test_renewed_files_are_served_and_broken_ones_change_nothing(serve, tmp_path, workers):
    old, new, old_client, new_client = (self_signed(tmp_path, name) for name in "abcd")
    publish(tmp_path, *old, old_client[0])
    files = {"--tls-cert": "cert", "--tls-key": "key", "--tls-client-ca": "clients"}
    flags = [f"{flag}={tmp_path / name}" for flag, name in files.items()]
    server = serve(*flags, "--listen", "127.0.0.1:0", "--workers", workers)
    eventually(lambda: len(server.events("listening")) == 2)

    def ask(trusted, client):
        tls = Tls(ca=trusted[0], cert=client[0], key=client[1])
        targets = [event["address"] for event in server.events("listening")] * workers**2
        return {verdict(server.client(target=target, tls=tls), "mina") for target in targets}

    publish(tmp_path, new[0], old[1], new_client[0])
    eventually(lambda: len(server.events("TLS files refused")) == workers)
    assert ask(old, old_client) == {"allowed"}

    publish(tmp_path, *new, new_client[0])
    eventually(lambda: len(server.events("TLS files renewed")) == workers)
    assert ask(new, new_client) == {"allowed"}
    for pairs in ((old, new_client), (new, old_client)):
        with fails("UNAVAILABLE"):
            ask(*pairs)

    if workers > 1:
        eventually(lambda: server.events("TLS files kept for later workers"))
        (tmp_path / "key").unlink()
        for worker in server.workers():
            worker.kill()
        eventually(lambda: len(server.events("worker replaced")) == workers, 60)
        assert ask(new, new_client) == {"allowed"}


@pytest.mark.parametrize("fault", ["missing", "empty", "cut short"])
@pytest.mark.parametrize("which", range(3), ids=["cert", "key", "clients"])
def test_a_broken_file_is_reported_once(tmp_path, which, fault):
    files = [*self_signed(tmp_path, "server"), self_signed(tmp_path, "client")[0]]
    certificates, reports = Certificates(*files), []
    good = certificates.pem
    if fault == "missing":
        files[which].unlink()
    else:
        os.truncate(files[which], 0 if fault == "empty" else 100)
    assert [certificates.follow(reports.append) for _ in "12"] == [False, False]
    assert (certificates.pem, len(reports)) == (good, 1)

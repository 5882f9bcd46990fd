"""The transport itself: paths, tokens, TLS, limits and workers."""

import json
import socket
import ssl
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.authzen import HTTP, Pdp, http_address, tool_call
from tests.support.certificates import self_signed
from tests.support.processes import ADMIN_TOKEN, eventually, rolegate
from tests.support.rpc import verdict

JSON = {"Content-Type": "application/json"}
START = b"POST /acme/access/v1/evaluation HTTP/1.1\r\nHost: localhost\r\n"
START_JSON = START + b"Content-Type: application/json\r\n"
SUMMARY = {
    "subject": {"type": "user", "id": "kim"},
    "action": {"name": "prompts/get"},
    "resource": {"type": "prompt", "id": "summary"},
}


@contextmanager
def sent(server, data):
    host, _, port = http_address(server).partition(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(data)
        yield connection


def status_of(server, data):
    with sent(server, data) as connection:
        return int(connection.recv(1000).split()[1])


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/acme/access/v1/evaluation?x=1", 200),
        ("POST", "/access/v1/evaluation", 404),
        ("POST", "//access/v1/evaluation", 404),
        ("POST", "/acme/access/v1/evaluation/", 404),
        ("POST", "/other/acme/access/v1/evaluation", 404),
        ("POST", "/%2A/access/v1/evaluation", 400),
        ("POST", "/acme%20/access/v1/evaluation", 400),
        ("POST", "/acme%FF/access/v1/evaluation", 400),
        ("GET", "/acme/access/v1/evaluation", 405),
        ("GET", "/.well-known/authzen-configuration", 404),
        ("POST", "/.well-known/authzen-configuration/acme", 405),
    ],
)
def test_a_path_names_exactly_one_workspace(firm, method, path, status):
    response = firm.request(method, firm.origin + path, json=SUMMARY)
    assert (response.status_code, "decision" in response.json()) == (status, status == 200)


def test_any_workspace_can_be_spelled_in_a_path(firm):
    known = firm.get(f"{firm.origin}/.well-known/authzen-configuration/north%2Fs%C3%BCd").json()
    answer = firm.ask(known["access_evaluation_endpoint"], SUMMARY)
    assert answer["context"]["roles"] == ["Reader"]


@pytest.mark.parametrize(
    "body",
    [
        json.dumps(SUMMARY).replace('"id": "kim"', '"id": "zoe", "id": "kim"').encode(),
        json.dumps(SUMMARY | {"more": float("nan")}).encode(),
        json.dumps(SUMMARY).encode("utf-16"),
        json.dumps(SUMMARY).replace("kim", "\\ud800").encode(),
        b"[" * 100_000,
        b"[]",
    ],
    ids=["repeated key", "NaN", "UTF-16", "surrogate", "deep", "list"],
)
def test_json_that_could_be_read_in_two_ways_is_400(firm, body):
    firm.headers.update(JSON)
    assert firm.refuses("evaluation", body)[0] == 400


def test_a_body_may_reach_the_limit_but_not_pass_it(firm_server, firm):
    def post(size, chunked):
        body = json.dumps(SUMMARY).encode().ljust(size)
        content = iter([body[:1000], body[1000:]]) if chunked else body
        return firm.post("evaluation", content=content, headers=JSON).status_code

    for chunked in (False, True):
        assert (post(2**20, chunked), post(2**20 + 1, chunked)) == (200, 413)
    assert status_of(firm_server, START_JSON + b"Content-Length: 9999999999\r\n\r\n") == 413


def test_endless_headers_are_refused(firm_server):
    assert status_of(firm_server, START + b"X-Long: " + b"a" * 66_000) == 400


def test_an_offer_of_another_protocol_is_ignored(firm_server):
    body = json.dumps(SUMMARY).encode()
    upgrade = b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: %d\r\n\r\n" % len(body)
    assert status_of(firm_server, START_JSON + upgrade + body) == 200


def test_only_headers_count_against_their_limit(firm_server):
    def status(headers, body=json.dumps(SUMMARY).encode()):  # noqa: B008
        return status_of(firm_server, START_JSON + headers + b"\r\n\r\n" + body)

    length = b"Content-Length: %b%d" % (b"0" * 5000, len(json.dumps(SUMMARY)))
    assert status(b"X-Long: %b\r\n%b" % (b"a" * 60_000, length)) == 200
    assert status(b"X-Long: %b\r\n%b" % (b"a" * 61_000, length)) == 400
    padded = json.dumps(SUMMARY).encode() + b" " * 20_000
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in padded)
    assert status(b"Transfer-Encoding: chunked", chunks + b"0\r\n\r\n") == 200


@pytest.mark.soak(gate=True)
def test_a_request_that_never_ends_is_dropped(firm_server):
    half = START_JSON + b"Content-Length: 9\r\n\r\n{"
    with sent(firm_server, START) as head, sent(firm_server, half) as body:
        assert (head.recv(1), body.recv(1)) == (b"", b"")


def test_without_a_token_only_a_loopback_name_is_served(firm):
    def status(host):
        return firm.post("evaluation", json=SUMMARY, headers={"Host": host}).status_code

    hosts = ["localhost:1", "[::1]", "rebound.example", "127.0.0.1.example", 'a"b', "localhost:1"]
    assert [*map(status, hosts)] == [200, 200, 403, 403, 400, 200]


def test_the_front_end_token_is_needed_and_follows_its_file(serve, tmp_path):
    (file := tmp_path / "token").write_text("old")
    server = serve(*HTTP, ROLEGATE_FRONTEND_TOKEN_FILE=file)

    def status(authorization, endpoint="evaluation"):
        headers = {"Authorization": authorization, "Host": "pdp.example"}
        return pdp.post(endpoint, json=tool_call("mina"), headers=headers).status_code

    with Pdp(server) as pdp:
        assert pdp.post("evaluation").headers["www-authenticate"].startswith("Bearer")
        assert {status(x, "search/subject") for x in ("", "old", "Bearer new", "Basic old")} == {
            401
        }
        assert status("Bearer old") == status(f"bearer {ADMIN_TOKEN}") == 200
        file.write_text("new")
        eventually(lambda: status("Bearer old") == 401 and status("Bearer new") == 200)


def test_client_certificates_are_needed_and_renewed(serve, tmp_path):
    (cert, key), old, new = (self_signed(tmp_path, name) for name in "abc")
    (clients := tmp_path / "clients").write_bytes(old[0].read_bytes())
    server = serve(*HTTP, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", clients)

    def served(pair, scheme="https"):
        context = ssl.create_default_context(cafile=cert)
        if pair:
            context.load_cert_chain(*pair)
        try:
            with Pdp(server, scheme=scheme, verify=context) as pdp:
                return pdp.verdict(tool_call("mina")) == "allowed"
        except httpx2.TransportError:
            return False

    assert [served(old), served(new), served(None), served(None, "http")] == [True] + [False] * 3
    clients.write_bytes(new[0].read_bytes())
    eventually(lambda: server.events("TLS files renewed"))
    assert [served(old), served(new)] == [False, True]


def test_workers_share_the_port_and_finish_a_request_before_they_stop(serve):
    server = serve(*HTTP, "--workers", 2)
    server.workers()[0].kill()
    eventually(lambda: server.events("worker replaced"), 60)
    for _ in range(8):
        with Pdp(server) as pdp:
            assert pdp.verdict(tool_call("mina")) == "allowed"
    assert verdict(server.client(), "mina") == "allowed"

    body = json.dumps(tool_call("mina")).encode()
    head = START_JSON + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
    with sent(server, head) as connection:
        assert b"100 Continue" in connection.recv(1000)
        server.process.send_signal(15)
        eventually(lambda: len(server.events("stopping")) == 2)
        connection.sendall(body)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("0.0.0.0:0", "beyond loopback needs a token"),
        ("unix:/tmp/rolegate.sock", "takes HOST:PORT"),
        ("127.0.0.1:50051", "a port of its own"),
    ],
)
def test_an_unsafe_or_impossible_address_is_refused(tmp_path, policies, address, words):
    ran = rolegate("serve", "--state", tmp_path, "--policies", policies, "--http", address)
    assert (ran.returncode, words in ran.stderr) == (2, True), ran.stderr

"""Starting, stopping, sockets and workers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import psycopg
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from rolegate.client import Caller, Unavailable
from rolegate.store.shipped import SHIPPED
from tests.support.metrics import scrape
from tests.support.policies import append, edit
from tests.support.processes import eventually, rolegate
from tests.support.rpc import call, verdict
from tests.support.services import apply, health, sql


def refused_start(tmp_path, *flags, listen="127.0.0.1:0"):
    flags = ("--state", tmp_path / "other", "--listen", listen, *flags)
    ran = rolegate("serve", *flags, forked=False, ROLEGATE_POLICIES=SHIPPED)
    assert (ran.returncode, "Traceback" in ran.stderr) == (2, False), ran.stderr
    return ran.stderr


@pytest.mark.parametrize("count", [1, 2])
def test_the_service_does_not_start_on_an_invalid_folder(tmp_path, policies, count):
    append(policies / "roles.csv", "g, zoe, role:Veiwer, acme")
    said = refused_start(tmp_path, "--policies", policies, "--workers", count)
    assert said.count('roles.csv:51: unknown role "role:Veiwer"') == 1


def test_a_second_server_cannot_take_a_unix_socket_but_a_restart_can(serve, tmp_path, socket_path):
    server = serve(listen=f"unix:{socket_path}")
    assert "in use" in refused_start(tmp_path, listen=server.address)
    server.kill()
    assert verdict(server.start().client(token=None), "mina") == "allowed"


@pytest.mark.anyio
async def test_a_stop_finishes_calls_in_flight_and_does_not_wait_for_idle_streams(serve, postgres):
    url = apply(postgres.new_database(), SHIPPED)
    server = serve("--rules", "database", "--database", url)
    change = {"workspace": "acme", "user": "zoe", "roles": ["Viewer"]}
    async with server.async_client() as streaming:
        assert await streaming.check(Caller("mina"), "acme", "whoAmI")
        with ThreadPoolExecutor() as threads, psycopg.connect(url) as blocker:
            blocker.execute("DELETE FROM casbin_rule WHERE v0 = 'adam'")
            in_flight = threads.submit(call, server.client(), "SetMember", **change)
            eventually(lambda: sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: server.events("stopping"))
            with pytest.raises(Unavailable):
                await streaming.check(Caller("mina"), "acme", "whoAmI")
        assert in_flight.result().changed
        assert server.process.wait(30) == 0


def test_liveness_holds_through_an_outage_and_a_stop(serve, policies):
    server = serve("--policies", policies)
    with grpc.insecure_channel(server.address) as channel:
        live, ready = (
            HealthStub(channel).Watch(HealthCheckRequest(service=name), timeout=60)
            for name in ("liveness", "")
        )
        assert next(live).status == next(ready).status == HealthCheckResponse.SERVING
        (policies / "roles.csv").rename(policies / "away")
        assert (health(server), health(server, "liveness")) == ("NOT_SERVING", "SERVING")
        assert next(ready).status == HealthCheckResponse.NOT_SERVING
        (policies / "away").rename(policies / "roles.csv")
        assert health(server) == "SERVING"
        assert next(ready).status == HealthCheckResponse.SERVING

        server.process.send_signal(signal.SIGTERM)
        assert next(ready).status == HealthCheckResponse.NOT_SERVING
        server.kill()
        with pytest.raises(grpc.RpcError):  # and no other status before it
            next(live)


def test_workers_share_the_ports_the_metrics_and_the_log_and_a_dead_one_is_replaced(
    serve, tmp_path, policies, socket_path
):
    log = tmp_path / "decisions.log"
    flags = ("--workers", 2, "--metrics", "127.0.0.1:0", "--decision-log", log)
    server = serve("--policies", policies, "--listen", f"unix:{socket_path}", *flags)
    assert "in use" in refused_start(tmp_path, "--workers", 2, listen=server.address)

    def ask_everywhere(user):
        targets = (server.address, f"unix:{socket_path}") * 5
        return {verdict(server.client(target=target), user) for target in targets}

    assert ask_everywhere("mina") == {"allowed"}
    # A worker that starts beside a typo must still know the last good policy.
    append(policies / "roles.csv", "g, zoe role:Owner, acme", "g, vera, role:Member, acme")
    edit(policies / "roles.csv", "g, mina, role:Member, acme\n", "")
    for worker in server.workers():
        worker.kill()
    eventually(lambda: len(server.events("worker replaced")) == 2, 60)
    assert ask_everywhere("mina") == {"not_a_member"}
    assert ask_everywhere("vera") == {"missing_permission"}
    assert ask_everywhere("olga") == {"allowed"}

    figures = scrape(server)
    assert (figures["rolegate_decisions_total", "allowed"], figures["rolegate_workers",]) == (20, 2)
    verdicts = [json.loads(line)["allowed"] for line in log.read_text().splitlines()]
    assert verdicts.count(True) == 20

    left = server.workers()
    assert server.stop() == 0
    assert [worker for worker in left if worker.is_running()] == []


def test_workers_do_not_outlive_their_supervisor(serve):
    server = serve("--workers", 2)
    client = server.client()
    assert verdict(client, "mina") == "allowed"
    server.kill()
    eventually(lambda: len(server.events("stopping")) == 2)
    with pytest.raises(Unavailable):
        eventually(lambda: verdict(client, "mina") != "allowed")

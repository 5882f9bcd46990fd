import json
import subprocess
import sys

import psutil
import pytest

from tests.bench import scim
from tests.bench.gateway import passes, relays
from tests.bench.gateway.server import NEW, OLD
from tests.bench.lab import SCALES, Lab
from tests.bench.meter import run_pass
from tests.bench.oracle import WrongAnswer
from tests.bench.programs import running
from tests.bench.scaling import __main__ as scaling
from tests.bench.workload import MIX
from tests.support.postgres import free_port
from tests.support.processes import ROOT, clean_env, eventually, has_ended


@pytest.mark.soak
def test_a_tiny_run_agrees_with_the_oracle_and_names_the_peer_that_is_missing(tmp_path):
    command = [sys.executable, "-m", "tests.bench", "--scale", "tiny", "--out", tmp_path]
    command += ["--servers", "files", "opa", "files-rich", "engine-rich", "--sections", "checks"]
    command += ["batches", "unary", "lists", "groups", "new-objects", "lone", "tokens-32"]
    env = clean_env(OPA=tmp_path / "absent")
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["mix"].keys() - MIX.keys() == {"invalid_token", "workspace_not_allowed"}
    assert results["medians"]["lone engine-rich p50"] > 0
    assert results["medians"]["tokens-32 files-rich app_cpu"] > 0
    assert results["medians"]["checks files cpu"] > 0
    assert results["medians"]["groups files groups_cpu"] > 0
    assert results["not_run"].keys() == {"OPA"}
    assert "| Checks, against OPA | not run |" in run.stdout
    assert "rolegate, files" in (tmp_path / "results.svg").read_text()


@pytest.mark.soak
def test_a_tiny_sync_by_scim_gives_everyone_the_right_access(tmp_path):
    scim.run(SCALES["tiny"], 1, tmp_path, write_docs=False, stores=["sqlite"])

    assert "The sync of 200 people in 8 groups took" in (tmp_path / "scim.md").read_text()
    rows = json.loads((tmp_path / "scim.json").read_text())["sqlite"]["rows"]
    assert min(rows["CPU for a single check, against no directory"][1]) > 0


@pytest.mark.soak
def test_every_list_and_page_gives_the_right_answer_at_a_tiny_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "ROW_SECONDS", (60,))
    scaling.run("tiny", tmp_path, write_docs=False)

    table = (tmp_path / "scaling-sqlite.md").read_text()
    assert all(f"| {title}" in table for title in scaling.ALWAYS_SHOWN)
    assert "timed out" not in table


@pytest.mark.anyio
async def test_calls_through_the_gateway_are_measured_and_a_refusal_fails_the_pass(tmp_path):
    with relays.gateway(tmp_path, {"s0": None}, tools=3) as gateway:
        for revision in (OLD, NEW):
            client = await gateway.client(revision)
            assert (await passes.calls(gateway, client, 2, passes.UNICODE, 2))["cpu"] > 0
        assert [process.pid for process in gateway.processes()] == [gateway.pid]

        with pytest.raises(WrongAnswer, match="not its text"):
            await passes.calls(gateway, client, 1, tool=gateway.name(relays.FORBIDDEN))
        with pytest.raises(WrongAnswer, match="a list is wrong about 1 of 1"):
            await passes.lists(gateway, client, 1, {gateway.name(relays.PLAIN)})


def test_a_peer_behind_a_launcher_is_measured_itself_and_is_not_left_running(tmp_path):
    port = free_port()
    peer = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "-d", tmp_path, str(port)]
    with running(["sh", "-c", '"$@"; exit', "launcher", *peer], port, tmp_path) as pid:
        process = psutil.Process(pid)
        assert process.cmdline()[1:3] == ["-m", "http.server"]
    eventually(lambda: has_ended(process))


@pytest.mark.anyio
async def test_a_wrong_answer_fails_the_pass():
    async with Lab(SCALES["tiny"], seed=1) as lab:
        server = await lab.server("files")
        check = next(server.workload.every_address())
        await run_pass(server, "check", [check], 1)

        server.workload.member(check.user, check.workspace).addresses.clear()
        with pytest.raises(WrongAnswer, match="gave allowed, not address_not_granted"):
            await run_pass(server, "check", [check], 1)

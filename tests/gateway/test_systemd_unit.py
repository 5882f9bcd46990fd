"""The unit in docs/deploy. No systemd runs here, so its commands are run by themselves."""

import re
import shlex
import subprocess
import sys

import httpx2

from tests.gateway.support import Gateway
from tests.support.needs import program
from tests.support.processes import ROOT, eventually

UNIT = ROOT / "docs/deploy/rolegate-gateway.service"


def installed(folder):
    """The unit's text, with this venv and `folder` in place of its own."""
    text = UNIT.read_text().replace("/opt/rolegate", sys.prefix)
    return re.sub("/var/(lib|cache)/rolegate-gateway", str(folder), text)


def test_systemd_finds_no_fault_in_it(tmp_path):
    (unit := tmp_path / UNIT.name).write_text(installed(tmp_path))
    verify = [program("systemd-analyze"), "verify", "--recursive-errors=no", unit]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def test_its_commands_start_reload_and_stop_the_gateway(tmp_path):
    gateway = Gateway(tmp_path, servers={})
    unit = dict(re.findall(r"^(\w+)=(.*)", installed(gateway.folder), re.MULTILINE))
    env = dict(each.split("=") for each in unit["Environment"].split())
    with (tmp_path / "gateway.log").open("w") as log:
        start = shlex.split(unit["ExecStart"])
        gateway.process = subprocess.Popen(start, cwd="/", env=env, stdout=log, stderr=log)
    try:
        [listening] = eventually(lambda: gateway.events("listening"), 60)
        ready = f"http://{listening['address']}/readyz"
        eventually(lambda: httpx2.get(ready, trust_env=False).is_success)
        before = len(gateway.events("files read"))
        reload = unit["ExecReload"].replace("$MAINPID", str(gateway.process.pid))
        subprocess.run(shlex.split(reload), check=True)
        eventually(lambda: len(gateway.events("files read")) > before)
    finally:
        gateway.stop()

"""A gateway's folder, the real `rolegate gateway run` process, and the official client.

    with Gateway(tmp_path) as gateway:  # servers `crm` and `mail`, which are tests/mcp/backend.py
        async with gateway.connect(gateway.key("mina")) as client:
            await client.call_tool("crm_listContacts", {})

Keywords replace keys of gateway.toml, and None leaves one out.
"""

import json
import re
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

import httpx2
import tomlkit

from rolegate.embedded import Engine
from tests.mcp.proxies import Backend
from tests.mcp.support import connect
from tests.support.forked import Forked
from tests.support.processes import clean_env, eventually
from tests.support.rpc import call
from tests.support.templates import migrated

CATALOG = """\
workspace_noun = "workspace"
groups = true
read_only = ["crm:read", "mail:read"]

[permissions]
"crm:read" = "Read the CRM"
"mail:read" = "Read mail"
"mail:send" = "Send mail"
"members:manage" = "Manage members"

[admin]
owner_role = "Admin"
view = "members:manage"
members = "members:manage"

[tools]
"crm/listContacts" = { requires = ["crm:read"] }
"mail/listContacts" = { requires = ["mail:read"] }
"mail/sendEmail" = { requires = ["mail:send"] }
"""
ROLES = """\
p, role:Admin, *, *
p, role:Viewer, *, crm:read
g, mina, role:Admin, acme
g, mina, role:Admin, globex
g, vera, role:Viewer, acme
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def write_policy(folder, catalog=CATALOG, roles=ROLES):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "catalog.toml").write_text(catalog)
    (folder / "roles.csv").write_text(roles)
    return folder


class Gateway:
    """Its files are in `home`/gateway. It must stop cleanly.

    `variables` go into its environment. Without `servers`, `backends` has the two usual ones.
    """

    def __init__(self, home, *, catalog=CATALOG, roles=ROLES, variables=(), **settings):
        self.folder = Path(home, "gateway")
        self.file, self._log = self.folder / "gateway.toml", Path(home, "gateway.log")
        self.policies = write_policy(self.folder / "policy", catalog, roles)
        self.variables, self.backends, self.process = dict(variables), {}, None
        if "servers" not in settings:
            for name in ("crm", "mail"):
                Path(home, name).mkdir()
                self.backends[name] = Backend(Path(home, name))
            settings["servers"] = {n: {"command": b.command} for n, b in self.backends.items()}
        self.settings = {"listen": "127.0.0.1:0", "workspace": "acme"}
        if "server" not in settings:
            self.settings["policies"] = "policy"
            if "database" not in settings:
                self.settings["database"] = migrated(f"sqlite:///{self.folder}/rolegate.db")
        self.write(**settings)

    def write(self, **settings):
        """Changes gateway.toml, by a rename."""
        self.settings = {k: v for k, v in (self.settings | settings).items() if v is not None}
        draft = self.file.with_suffix(".draft")
        draft.write_text(tomlkit.dumps(self.settings))
        draft.replace(self.file)

    def start(self):
        """Sets `url`, which is the origin that it listens at."""
        self._log.write_text("")
        command = ["gateway", "run", self.file]
        self.process = Forked(command, clean_env(**self.variables), self._log)

        def listening():
            assert self.process.poll() is None, self.log()
            return re.search(r"Serving \S+\n", self.log()) and self.events("listening")

        scheme = "https" if "tls_cert" in self.settings else "http"
        self.url = f"{scheme}://{eventually(listening, 60)[0]['address']}"
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            assert self.process.wait(40) == 0, self.log()
        finally:
            self.process.kill()

    def reload(self, **settings):
        """Changes gateway.toml, and waits until the gateway has read it."""
        before = len(self.events("files read"))
        self.write(**settings)
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(self.events("files read")) > before)

    def log(self):
        return self._log.read_text()

    def events(self, name):
        lines = (line for line in self.log().splitlines() if line[:1] + line[-1:] == "{}")
        return [event for event in map(json.loads, lines) if event.get("event") == name]

    @contextmanager
    def engine(self):
        """Another engine on the gateway's policy and database."""
        rules = self.settings.get("rules", "files")
        policies = self.policies if rules == "files" else None
        database = self.settings["database"]
        with Engine(policies, database=database, rules=rules, decision_log="database") as engine:
            yield engine

    def key(self, user="mina", workspace="acme"):
        with self.engine() as engine:
            return new_key(engine, user, workspace)

    def connect(self, token, path="/mcp", revision="2026-07-28", **settings):
        return connect(self.url + path, revision, token=token, **settings)

    def http(self, **settings):
        return httpx2.AsyncClient(base_url=self.url, trust_env=False, timeout=30, **settings)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def new_key(client, user="mina", workspace="acme"):
    made = call(client, "CreateApiKey", user=user, workspace=workspace, name="k")
    return made.token

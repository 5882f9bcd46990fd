"""A gateway with servers whose definitions a test can change."""

import json
import sys
from pathlib import Path

from tests.cli.in_process import run
from tests.gateway.support import Gateway

CATALOG = """\
workspace_noun = "workspace"
[permissions]
"use" = "Use"
[tools."notes/read"]
requires = ["use"]
[tools."notes/write"]
requires = ["use"]
[prompts."notes/greet"]
requires = ["use"]
"""


def tool(name, description="Does its job.", **more):
    return {"name": name, "description": description, "inputSchema": {"type": "object"}, **more}


NOTES = {
    "tools": [tool("read"), tool("write")],
    "prompts": [{"name": "greet", "arguments": [{"name": "who"}]}],
    "instructions": "Be brief.",
}


class LockedGateway(Gateway):
    """It starts out with the server `notes`, and no lock."""

    def __init__(self, home, **settings):
        roles = "p, role:User, *, use\ng, mina, role:User, acme\n"
        super().__init__(home, catalog=CATALOG, roles=roles, servers={}, **settings)
        self._home, self.lock_file = home, self.file.with_suffix(".lock")
        self.add("notes")

    def command(self, name):
        server = Path(__file__).with_name("changing_server.py")
        return [sys.executable, "-IS", str(server), str(self._home / f"{name}.json")]

    def add(self, name, **served):
        self.serve(name, **served)
        self.set(name, command=self.command(name))

    def set(self, name, **keys):
        servers = self.settings["servers"]
        self.write(servers=servers | {name: servers.get(name, {}) | keys})

    def serve(self, name="notes", **served):
        draft = self._home / "draft"
        draft.write_text(json.dumps(NOTES | served))
        draft.replace(self._home / f"{name}.json")

    def lock(self, *flags, **settings):
        return run("gateway", "lock", self.file, *flags, **settings)

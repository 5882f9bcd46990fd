"""A gateway's folder, with servers whose definitions a test can change."""

import json
import sys
from pathlib import Path

from tests.cli.in_process import run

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


class Folder:
    def __init__(self, home, top=""):
        self.home, self.file, self.lock_file = home, home / "gateway.toml", home / "gateway.lock"
        self.policy = home / "policy"
        self.policy.mkdir()
        (self.policy / "catalog.toml").write_text(CATALOG)
        (self.policy / "roles.csv").write_text("p, role:User, *, use\ng, mina, role:User, acme\n")
        self.file.write_text(f'workspace = "acme"\npolicies = "policy"\n{top}\n')
        self.add("notes")

    def command(self, name):
        server = Path(__file__).with_name("changing_server.py")
        return [sys.executable, "-IS", str(server), str(self.home / f"{name}.json")]

    def add(self, name, settings="", **served):
        self.serve(name, **served)
        self.append(f"[servers.{name}]\ncommand = {json.dumps(self.command(name))}\n{settings}")

    def append(self, text):
        self.file.write_text(f"{self.file.read_text()}{text}\n")

    def serve(self, name="notes", **served):
        draft = self.home / "draft"
        draft.write_text(json.dumps(NOTES | served))
        draft.replace(self.home / f"{name}.json")

    def lock(self, *flags, **settings):
        return run("gateway", "lock", self.file, *flags, **settings)

"""Makes a gateway's folder from an MCP client's settings."""

import getpass
import os
import re
import shlex
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from string import Template

from rolegate.cli.gateway import drafts
from rolegate.cli.gateway.client_file import Imported, read_servers
from rolegate.cli.gateway.variables import Variables
from rolegate.cli.scan.catalog_draft import merge
from rolegate.cli.scan.listing import entries
from rolegate.cli.shared.admin import acting
from rolegate.cli.shared.gateway_scan import ScanFlags
from rolegate.cli.shared.output import out, print_table, say, warn
from rolegate.common.own_files import own_files
from rolegate.common.protected import Protected
from rolegate.common.text import printable
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.formats.rule_file import FILES
from rolegate.gateway.lock_file import lock_text
from rolegate.gateway.settings import Server, Settings
from rolegate.gateway.settings_file import InvalidSettings, SettingsFile
from rolegate.mcp.proxy.protection import paths_in
from rolegate.mcp.proxy.upstream.inventory import Inventory
from rolegate.model.errors import Error
from rolegate.model.wording import counted
from rolegate.store.files.writer import write_folder

_SETTINGS, _LOCK, _ENV, _POLICY = "gateway.toml", "gateway.lock", "gateway.env", "policy"
_OTHERWISE = "name another folder"


def create(folder: Path, source: Path, workspace: str, seconds: int) -> bool:
    """Returns whether every server that was in use could be taken over."""
    file = folder / _SETTINGS
    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder} is not a folder")
    if taken := [n for n in (_SETTINGS, _LOCK, _ENV, _POLICY) if os.path.lexists(folder / n)]:
        raise Error(
            f"{folder} already has {', '.join(taken)}, so nothing was written; {_OTHERWISE}"
        )

    # 1. Convert each server, and read it back as the gateway will.
    variables, settings = Variables(), Settings(file=file.absolute())
    servers = read_servers(source, variables)
    for server in servers:
        if server.disabled:
            server.problem = f"it is disabled in {source.name}"
        elif not server.problem:
            _ask_for_inputs(server, variables)
            text = f'policies = "{_POLICY}"\n{drafts.server_table(server)}'
            try:
                read = SettingsFile(file, text, variables.values()).read()
                settings.servers.update(read.servers)
                settings.secrets.extend(read.secrets)
            except InvalidSettings as error:
                found = (f"{each.message}; {each.fix}".rstrip("; ") for each in error.problems)
                server.problem = ". ".join(dict.fromkeys(found))

    # 2. Scan. Commands start in the folder, so it must exist.
    was_there = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    say(f"Scanning {counted(len(settings.servers), 'server')}. A first start can take a minute.")
    scan = ScanFlags(timeout=seconds).scan(settings, ())

    # 3. Draft the catalog.
    catalog, locks = drafts.CATALOG_START + drafts.PLACEHOLDER, {}
    for server in servers:
        name, failure = server.name, scan.failures.get(server.name)
        if inventory := scan.inventories.get(name):
            try:
                catalog = merge(catalog, entries(inventory, name), name, trust_hints=False).text
                locks[name] = inventory.definitions
                _report(server, inventory, _folder_advice(settings.servers[name], folder))
            except Error as error:
                server.problem = str(error)
        elif failure:  # it stays out of the file, since it may hold a secret that is not known
            server.problem = _advice(server, failure)
        if server.problem:
            warn(f"{name}: left out, since {server.problem}" + (f": {failure}" if failure else ""))
    if not locks and all("auth" not in server.table for server in servers):
        if not was_there:
            with suppress(OSError):  # a server may have left a file in it
                folder.rmdir()
        raise Error("no server could be scanned, so nothing was written")

    # 4. Write. The secrets are ignored by git before they exist, and gateway.toml comes last.
    user = re.sub(r"[^\w.@-]", "", acting("")) or "you"
    permissions = [p for p in read_catalog(catalog).permissions if p.endswith((":read", ":write"))]
    policy = {
        CATALOG: catalog.replace(drafts.PLACEHOLDER, "") if permissions else catalog,
        FILES["roles"]: drafts.roles_text(user, workspace, permissions),
    }
    texts = {_LOCK: lock_text(locks), _SETTINGS: drafts.settings_text(workspace, servers)}
    secrets = variables.file_text().encode()
    _ignore(folder)
    if variables.found:
        with open(folder / _ENV, "xb", opener=lambda path, how: os.open(path, how, 0o600)) as env:
            env.write(secrets)
    write_folder(folder / _POLICY, policy, overwrite=False, otherwise=_OTHERWISE)
    write_folder(folder, texts, overwrite=False, otherwise=_OTHERWISE)

    say(f"Wrote {_SETTINGS}, {_LOCK} and {_POLICY}/ in {folder}.")
    say(f"Read {_SETTINGS} before you share it: a secret in an argument can go unnoticed.")
    _print_variables(variables, folder / _ENV, source)
    left_out = any(server.problem and not server.disabled for server in servers)
    _print_next_steps(file, user, workspace, left_out)
    return not left_out


def _ask_for_inputs(server: Imported, variables: Variables) -> None:
    """Asks on a terminal for the values that are not set, as VS Code does for its inputs."""
    if not (sys.stdin and sys.stdin.isatty()):
        return
    for name, variable in variables.found.items():
        if variable.server == server.name and not (variable.value or os.environ.get(name)):
            question = f"{server.name} needs {name}, for {variable.place} (Enter skips it): "
            with suppress(EOFError):
                variable.value = getpass.getpass(printable(question, 300)).strip() or None


def _advice(server: Imported, failure: str) -> str:
    """Returns what to do about a failed scan. A server that wants sign-in is given `auth`."""
    if not failure.startswith("it answered HTTP 401"):
        return "it could not be scanned"
    if "headers" in server.table or isinstance(server.table.get("url"), Template):
        return 'it refused its secret (correct that, or use auth = "oauth" in its place)'
    server.table["auth"] = "oauth"
    return 'it needs each person\'s own account (set up [sign_in], and use auth = "oauth")'


def _folder_advice(server: Server, home: Path) -> str:
    """Returns what to do if the server is given a folder that holds rolegate's own files."""
    own = own_files(home / _SETTINGS).paths
    for given in paths_in(server.source(home)):
        if held := next(filter(Protected([given]).holds, own), None):
            return (
                f"It is given {given}, which holds rolegate's own {held}, so the gateway will not "
                "start it. Give it a narrower folder, move the gateway's files out of that one, or "
                f"uncomment [objects] and its tools' `objects` in {_POLICY}/{CATALOG} and grant "
                "paths. If its tools open no files, set unsafe_any_folder = true."
            )
    return ""


def _ignore(folder: Path) -> None:
    """Adds to .gitignore what it lacks."""
    with (folder / ".gitignore").open("ab+") as file:
        file.seek(0)
        before = file.read()
        if missing := [line for line in drafts.IGNORED if line.encode() not in before.splitlines()]:
            lines = ["# The gateway's secrets and data.", *missing, ""]
            file.write(b"\n" * bool(before) + "\n".join(lines).encode())


def _report(server: Imported, inventory: Inventory, advice: str) -> None:
    kinds = Counter(entry.kind for entry in entries(inventory, None))
    counts = ", ".join(counted(number, kind) for kind, number in kinds.items())
    if inventory.partial:
        server.notes.append("It listed only a part of what it has, and the rest is refused.")
    say(" ".join([f"{server.name}: {counts or 'no tools'}.", *server.notes]))
    if advice:
        server.notes.append(advice)
        warn(f"{server.name}: {advice}", "red")


def _print_variables(variables: Variables, file: Path, source: Path) -> None:
    if not variables.found:
        return
    out.print()
    say(f"The gateway reads these variables from its environment, or else from {file}:")
    rows = []
    for name, each in variables.found.items():
        state = "set it wherever the gateway runs" if os.environ.get(name) else "NOT SET"
        if each.value:
            state = "saved, but your environment overrides it" if os.environ.get(name) else "saved"
        rows.append([name, each.server, each.place, state])
    print_table(["VARIABLE", "SERVER", "FROM", "VALUE"], rows)
    if variables.values():
        say(f"{source} is unchanged, and so still holds its secrets.")


def _print_next_steps(file: Path, user: str, workspace: str, left_out: bool) -> None:
    def show(*words: object) -> None:
        command = shlex.join(["rolegate", *map(str, words)])
        out.print(f"  {printable(command, 2000)}", style="cyan")

    out.print()
    roles = file.with_name(_POLICY) / FILES["roles"]
    say(f'Nobody has access yet. In {roles}, uncomment "g, {user}, role:Owner, {workspace}". Then:')
    show("keys", "create", user, workspace, "laptop", "--gateway", file)
    show("gateway", "run", file)
    say("Give a client the URL that this prints, with the key as its bearer token.")
    if left_out:
        say(f"To add a server that was left out, correct and uncomment it in {file}. Then:")
        show("gateway", "lock", file, "--add-to-catalog")

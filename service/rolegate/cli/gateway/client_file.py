"""Reads the servers in an MCP client's JSON file, as tables for `gateway.toml`."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import json5

from rolegate.cli.gateway.variables import Text, Variables
from rolegate.gateway import checks
from rolegate.gateway.settings_file import is_server_name, read_variables, text_of
from rolegate.model.errors import Error
from rolegate.model.names import quoted

_Json = dict[str, Any]
_LONGEST_WITH_COMMENTS = 2**20  # characters; that parser is slow
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_READ = {"command", "args", "env", "envFile", "cwd", "headers", "type", "transport", *_URL_KEYS}
_READ |= {"disabled", "enabled"}
_RUNNERS = {"npx", "bunx", "uvx", "pipx", "docker", "podman"}
_is_mcp_remote = re.compile(r"(.*/)?mcp-remote(@.*)?").fullmatch
_looks_relative = re.compile(r"-m$|\.|(?![/@~-])(?!.*://)[^@]*(/|\.[A-Za-z]\w*$)").match


@dataclass
class Imported:
    name: str
    table: dict[str, Text | list[Text] | dict[str, Text]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problem: str = ""  # why it is left out
    disabled: bool = False
    old_transport: bool = False  # HTTP with SSE


def read_servers(file: Path, variables: Variables) -> list[Imported]:
    """Returns the file's servers. Their secrets are moved to `variables`."""
    document = _parse(file)
    project = file.absolute().parent
    project = project.parent if project.name in (".vscode", ".cursor") else project
    found = list(_entries(document, Path(os.path.normpath(project)), variables))
    if not found:
        raise Error(f'{file} names no servers under "mcpServers" or "servers"')
    servers = []
    for (given, entry, folder), name in zip(
        found, _names([each[0] for each in found]), strict=True
    ):
        servers.append(server := Imported(name))
        if name != given:
            server.notes.append(f"It is {quoted(given)} in {file.name}.")
        try:
            _Entry(server, entry, folder, variables).read()
        except Error as error:
            server.problem = str(error)
    return servers


def _parse(file: Path) -> object:
    if not file.is_file():
        raise Error(f"there is no file at {file}")
    text = text_of(file)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_WITH_COMMENTS:
        raise Error(f"{file} is over 1 MiB, so it must be plain JSON; copy its servers to a file")
    try:
        return json5.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.match(r"<string>(:\d+)", str(error))
        fix = "look for a missing or curly quote, or a missing comma or bracket"
        fix = "remove the Markdown fence" if "```" in text[:10] else fix
        raise Error(f"{file}{line[1] if line else ''}: not valid JSON; {fix}") from None


def _entries(
    document: object, project: Path, variables: Variables
) -> Iterator[tuple[str, object, Path]]:
    """Yields each server's name and entry, with the folder in which its client starts it."""
    if not isinstance(document, dict):
        return
    for each in document["inputs"] if isinstance(document.get("inputs"), list) else ():
        match each:
            case {"id": str(name), "default": str(default)}:
                variables.defaults[name] = default
    for key in ("mcpServers", "servers", "mcp.servers"):
        if isinstance(document.get(key), dict):
            yield from ((name, entry, project) for name, entry in document[key].items())
    for key in ("mcp", "settings"):  # VS Code's settings, and its workspace files
        yield from _entries(document.get(key), project, variables)
    if isinstance(projects := document.get("projects"), dict):  # Claude Code's own file
        yield from _entries(projects.get(os.getcwd()), Path.cwd(), variables)


def _names(given: list[str]) -> Iterator[str]:
    """Yields valid and distinct names. One that is valid already is kept, if it comes first."""
    kept: dict[str, int] = {}
    for index, name in enumerate(given):
        if is_server_name(name):
            kept.setdefault(name.lower(), index)
    for index, name in enumerate(given):
        if kept.get(name.lower()) != index:
            words = re.findall("[a-z0-9_]+", name.rpartition("/")[2].lower())
            base = "-".join(words if words and words[0][0].isalpha() else ["server", *words])
            name, number = base[:32].rstrip("-"), 1
            while name in kept:
                name = f"{base[:26].rstrip('-')}-{(number := number + 1)}"
            kept[name] = index
        yield name


class _Entry:
    def __init__(self, server: Imported, entry: object, project: Path, variables: Variables):
        if not isinstance(entry, dict):
            raise Error("its entry is not an object")
        self._entry: _Json = {key: value for key, value in entry.items() if value is not None}
        self._server, self._project, self._variables = server, project, variables

    def read(self) -> None:
        entry, server = self._entry, self._server
        server.disabled = entry.get("disabled") is True or entry.get("enabled") is False
        if ignored := [key for key in entry if key not in _READ and entry[key]]:
            server.notes.append(f"Not carried over: {', '.join(map(quoted, ignored))}.")
        kind = entry.get("type") or entry.get("transport")
        command, url = self._command(), next(filter(None, map(entry.get, _URL_KEYS)), None)
        if command and url:
            raise Error("it has both a command and a URL")
        if url:
            self._read_url(_scalar(url, "url"), self._map("headers"), kind)
        elif not command:
            raise Error("it has no command and no URL")
        elif any(map(_is_mcp_remote, command[:5])):
            self._unwrap(command)
        else:
            self._read_command(command)

    def _command(self) -> list[str]:
        program, arguments = self._entry.get("command") or [], self._entry.get("args", [])
        if not isinstance(arguments, list):
            raise Error('its "args" is not a list')
        if not isinstance(program, list):
            program = [line := _scalar(program, "command")]
            if not os.path.exists(self._project / self._expanded(line)) and (
                not arguments or "/" not in line.partition(" ")[0]
            ):
                with suppress(ValueError):  # Cursor takes a whole command line
                    program = shlex.split(line)
        words = [_scalar(word, "args") for word in [*program, *arguments]] if program else []
        return words[2:] if [word.lower() for word in words[:2]] == ["cmd", "/c"] else words

    def _map(self, key: str) -> dict[str, str]:
        if not isinstance(given := self._entry.get(key, {}), dict):
            raise Error(f'its "{key}" is not an object')
        return {name: _scalar(value, key) for name, value in given.items() if value is not None}

    def _expanded(self, text: str) -> str:
        """Replaces the placeholders that stand for folders."""
        values = dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(self._project))
        values |= dict.fromkeys(("userHome", "HOME", "env:HOME"), os.path.expanduser("~"))
        values |= {"workspaceFolderBasename": self._project.name, "pathSeparator": "/", "/": "/"}
        values["CLAUDE_PROJECT_DIR"] = str(self._project)
        return re.sub(r"\$\{([^{}]*?)(:-[^{}]*)?\}", lambda m: values.get(m[1], m[0]), text)

    def _path(self, key: str) -> Path:
        text = self._expanded(_scalar(self._entry[key], key))
        if "${" in text:
            raise Error(f'its "{key}" holds a variable')
        return Path(os.path.normpath(self._project / os.path.expanduser(text)))

    def _env(self) -> Iterator[tuple[str, str, str]]:
        """Yields each variable's name and value, and where that is written."""
        env = self._map("env")
        if self._entry.get("envFile"):
            for name, value in read_variables(file := self._path("envFile")).items():
                if name not in env:
                    yield name, value, f"{name} in {file}"
        for name, value in env.items():
            yield name, self._expanded(value), f"env {name}"

    def _read_command(self, command: list[str]) -> None:
        name, table, moved = self._server.name, self._server.table, self._variables
        words = [self._expanded(word) for word in command]
        words[0] = os.path.expanduser(words[0])
        table["command"] = [
            moved.argument(name, word, words[at - 1] if at else "", f"argument {at}")
            for at, word in enumerate(words)
        ]
        env = list(self._env())
        if env:
            table["env"] = {key: moved.value(name, key, text, place) for key, text, place in env}
        # Relative paths keep their meaning if the command starts where its client started it.
        parts = [word.rpartition("=")[2] for word in [*words[1:], *(text for _, text, _ in env)]]
        relative = (
            _looks_relative(part) or (part[0] != "/" and os.path.exists(self._project / part))
            for part in filter(None, parts)
        )
        anywhere = os.path.isabs(words[0]) or words[0] in _RUNNERS
        if self._entry.get("cwd"):
            table["cwd"] = str(self._path("cwd"))
        elif not anywhere or any(relative) or (self._project / "node_modules").is_dir():
            table["cwd"] = str(self._project)

    def _unwrap(self, command: list[str]) -> None:
        """Reads a command that runs mcp-remote, which would share one person's sign-in with all."""
        rest = command[next(at for at, word in enumerate(command) if _is_mcp_remote(word)) + 1 :]
        env = {name: value for name, value, _ in self._env()}
        rest = [re.sub(r"\$\{(\w+)\}", lambda m: env.get(m[1], m[0]), word) for word in rest]
        pairs = list(zip(["", *rest], rest, strict=False))
        urls = [word for flag, word in pairs if flag != "--resource" and word.startswith("http")]
        if not (url := next(iter(urls or rest), "")):
            raise Error("mcp-remote is given no URL")
        headers = (word.partition(":") for flag, word in pairs if flag == "--header")
        self._server.notes.append("The gateway reaches it without mcp-remote.")
        kind = "sse" if "sse-only" in rest else None
        self._read_url(url, {name.strip(): value.strip() for name, _, value in headers}, kind)

    def _read_url(self, url: str, headers: dict[str, str], kind: object) -> None:
        server, moved = self._server, self._variables
        newer = re.sub(r"/sse/?(?=\?|$)", "/mcp", url := self._expanded(url.strip()))
        if kind == "sse" or (kind is None and newer != url):
            server.old_transport = True
            if newer != url:
                server.notes.append("Its URL ends in /mcp, since /sse is for the older transport.")
                url = newer
        server.table["url"] = moved.url(server.name, url)
        kept = {}
        for name, value in headers.items():
            if not checks.is_header(name):  # it may be the secret itself
                raise Error("a header's name is not valid")
            if not value.strip():
                continue
            with suppress(Error):  # the gateway sets some itself
                checks.check_header("a header", name)
                kept[name] = moved.value(server.name, name, self._expanded(value), f"header {name}")
        if kept:
            server.table["headers"] = kept


def _scalar(value: object, key: str) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    if isinstance(value, dict | list) or re.search("[\0\ud800-\udfff]", text):
        raise Error(f'its "{key}" holds something that is not text')
    return text

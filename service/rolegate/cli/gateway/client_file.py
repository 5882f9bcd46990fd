"""Reads the servers in an MCP client's JSON file, as tables for `gateway.toml`."""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import json5
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from rolegate.cli.gateway.variables import Text, Variables
from rolegate.gateway import checks
from rolegate.gateway.setting_values import read_variables, text_of
from rolegate.gateway.settings_file import is_server_name
from rolegate.model.errors import Error
from rolegate.model.names import quoted

_LONGEST_WITH_COMMENTS = 2**20  # characters; that parser is slow
_RUNNERS = {"npx", "bunx", "uvx", "pipx", "docker", "podman"}  # they fetch what they run
_is_mcp_remote = re.compile(r"(.*/)?mcp-remote(@.*)?").fullmatch
# Clients also take a number, true or false where text belongs.
_Word = Annotated[
    str,
    Field(pattern="^[^\0]*$"),
    BeforeValidator(lambda value: json.dumps(value) if isinstance(value, int | float) else value),
]


class _Entry(BaseModel, extra="allow"):
    """A server as the clients write it."""

    command: _Word | list[_Word] = ""
    args: list[_Word] = []
    env: dict[_Word, _Word | None] = {}
    env_file: _Word = Field(default="", alias="envFile")
    cwd: _Word = ""
    url: _Word = Field(default="", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[_Word, _Word | None] = {}
    type: object = None  # the command or the URL tells it
    disabled: bool = False
    enabled: bool = True


@dataclass
class Imported:
    name: str
    table: dict[str, Text | list[Text] | dict[str, Text]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problem: str = ""  # why it is left out
    disabled: bool = False


def read_servers(file: Path, variables: Variables) -> list[Imported]:
    """Returns the file's servers. Their secrets are moved to `variables`."""
    project = Path(os.path.abspath(file)).parent
    project = project.parent if project.name in (".vscode", ".cursor") else project
    servers: list[Imported] = []
    for given, entry, folder in _entries(_parse(file), project, variables):
        servers.append(server := Imported(_name(given, {each.name.lower() for each in servers})))
        if server.name != given:
            server.notes.append(f"It is {quoted(given)} in {file.name}.")
        try:
            _Converter(server, _validated(entry), folder, variables).convert()
        except Error as error:
            server.problem = str(error)
    if not servers:
        raise Error(f'{file} names no servers under "mcpServers" or "servers"')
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
        fix = "look for a missing or curly quote, a missing comma or bracket, or a Markdown fence"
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


def _name(given: str, taken: Collection[str]) -> str:
    """Returns a valid name that is not taken in any case."""
    if not is_server_name(base := given):
        words = re.findall("[a-z0-9_]+", given.rpartition("/")[2].lower())
        base = "-".join(words if words and words[0][0].isalpha() else ["server", *words])[:32]
    name, number = base, 1
    while name.lower() in taken:
        name = f"{base[:26]}-{(number := number + 1)}"
    return name


def _validated(entry: object) -> _Entry:
    if not isinstance(entry, dict):
        raise Error("its entry is not an object")
    try:
        return _Entry.model_validate({k: v for k, v in entry.items() if v is not None})
    except ValidationError as error:
        key = "".join(map(str, error.errors()[0]["loc"][:1]))
        raise Error(f"its {quoted(key)} is not as clients write it") from None


@dataclass
class _Converter:
    server: Imported
    entry: _Entry
    project: Path
    variables: Variables

    def convert(self) -> None:
        entry, command = self.entry, self._command()
        self.server.disabled = entry.disabled or not entry.enabled
        if ignored := [key for key, value in (entry.model_extra or {}).items() if value]:
            self.server.notes.append(f"Not carried over: {', '.join(map(quoted, ignored))}.")
        if bool(command) == bool(entry.url):
            raise Error("it must have either a command or a URL")
        if entry.url:
            self._convert_url(entry.url, entry.headers)
        elif any(map(_is_mcp_remote, command[:5])):
            self._unwrap(command)
        else:
            self._convert_command(command)

    def _command(self) -> list[str]:
        program, arguments = self.entry.command, self.entry.args
        if isinstance(line := program, str):
            program = [line] if line else []
            is_path = "/" in line.partition(" ")[0] and arguments
            if not (is_path or os.path.exists(self.project / self._expanded(line))):
                with suppress(ValueError):  # Cursor takes a whole command line
                    program = shlex.split(line)
        words = [self._expanded(word) for word in [*program, *arguments]] if program else []
        return words[2:] if [word.lower() for word in words[:2]] == ["cmd", "/c"] else words

    def _expanded(self, text: str) -> str:
        """Replaces the placeholders that stand for folders."""
        roots = "workspaceFolder", "workspaceRoot", "cwd", "CLAUDE_PROJECT_DIR"
        values = dict.fromkeys(roots, str(self.project))
        values |= dict.fromkeys(("userHome", "HOME", "env:HOME"), os.path.expanduser("~"))
        values |= {"workspaceFolderBasename": self.project.name, "pathSeparator": "/", "/": "/"}
        return re.sub(r"\$\{([^{}]*?)(:-[^{}]*)?\}", lambda m: values.get(m[1], m[0]), text)

    def _path(self, text: str) -> Path:
        if "${" in (text := self._expanded(text)):
            raise Error('its "cwd" or "envFile" holds a variable')
        return Path(os.path.normpath(self.project / os.path.expanduser(text)))

    def _env(self) -> dict[str, str]:
        env = read_variables(self._path(self.entry.env_file)) if self.entry.env_file else {}
        return env | {k: self._expanded(v) for k, v in self.entry.env.items() if v is not None}

    def _convert_command(self, words: list[str]) -> None:
        name, table, env = self.server.name, self.server.table, self._env()
        words[0] = os.path.expanduser(words[0])
        if not all(map(checks.is_variable, env)):  # it may be the secret itself
            raise Error("a variable's name is not valid")
        table["command"] = [
            self.variables.argument(name, word, before, f"argument {at}")
            for at, (before, word) in enumerate(pairwise(["", *words]))
        ]
        if env:
            table["env"] = {k: self.variables.value(name, k, v, f"env {k}") for k, v in env.items()}
        # Relative paths keep their meaning if the command starts where its client started it.
        parts = (word.rpartition("=")[2] for word in [*words[1:], *env.values(), "node_modules"])
        relative = (part for part in parts if part and not os.path.isabs(part))
        is_local = any(part[0] == "." or os.path.exists(self.project / part) for part in relative)
        if self.entry.cwd or is_local or words[0] not in _RUNNERS:
            table["cwd"] = str(self._path(self.entry.cwd))

    def _unwrap(self, command: list[str]) -> None:
        """Reads a command that runs mcp-remote, which would share one person's sign-in with all."""
        rest = command[next(at for at, word in enumerate(command) if _is_mcp_remote(word)) :]
        env = self._env()
        rest = [re.sub(r"\$\{(\w+)\}", lambda m: env.get(m[1], m[0]), word) for word in rest]
        urls = [w for flag, w in pairwise(rest) if flag != "--resource" and w.startswith("http")]
        if not (urls := urls or rest[1:]):
            raise Error("mcp-remote is given no URL")
        headers = (word.partition(":") for flag, word in pairwise(rest) if flag == "--header")
        self.server.notes.append("The gateway reaches it without mcp-remote.")
        self._convert_url(urls[0], {name.strip(): value for name, _, value in headers})

    def _convert_url(self, url: str, headers: dict[str, str | None]) -> None:
        server, url = self.server, self._expanded(url.strip())
        if (newer := re.sub(r"/sse/?(?=\?|$)", "/mcp", url)) != url:
            server.notes.append("Its URL ends in /mcp, since /sse is for the older transport.")
        if not all(map(checks.is_header, headers)):  # it may be the secret itself
            raise Error("a header's name is not valid")
        server.table["url"] = self.variables.url(server.name, newer)
        kept = {
            name: self.variables.value(server.name, name, text, f"header {name}")
            for name, value in headers.items()
            if (text := self._expanded(value or "").strip()) and not checks.is_own_header(name)
        }
        if kept:
            server.table["headers"] = kept

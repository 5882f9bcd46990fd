"""Reads `gateway.toml`, and reports all of its mistakes at once. No report shows a secret."""

import io
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Annotated, Any, get_args

from dotenv import dotenv_values
from pydantic import BaseModel, SecretStr, TypeAdapter, ValidationError

from rolegate.app.logs.common import DATABASE, log_settings
from rolegate.client.channel import is_local
from rolegate.formats.lines import shown
from rolegate.formats.toml_file import Keys, TomlFile
from rolegate.gateway import checks
from rolegate.gateway.settings import Server, Settings, SignIn
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.model.names import quoted
from rolegate.model.problems import InvalidPolicy, Problem
from rolegate.server.listeners import Listener
from rolegate.server.tokens import TokenSource
from rolegate.store.files.folder import read_text
from rolegate.store.sql.urls import absolute_url, parse_url

is_server_name = re.compile("[A-Za-z][A-Za-z0-9_-]{0,31}").fullmatch

_Table = dict[str, Any]
_TOP_KEYS = [key for key in Settings.model_fields if key not in ("file", "secret_files")]
_SECRET = 'write { env = "VARIABLE" } or { file = "PATH" }'  # noqa: S105
_PLAINTEXT = "use https, or set unsafe_plaintext = true if something else encrypts the connection"
# The keys that other programs use for the same things.
_INSTEAD = {
    "args": 'put the arguments in command, as in ["npx", "-y", "some-server"]',
    "type": "remove it, since command or url tells the type",
    "mcpServers": "write [servers.NAME] for each server",
    "host": 'write listen = "HOST:PORT"',
    "port": 'write listen = "HOST:PORT"',
}
# Each row is: these keys, and the key without which they would be ignored.
_NEEDS: dict[type[BaseModel], list[tuple[str, str]]] = {
    Settings: [
        ("server_token server_tls server_ca client_cert unsafe_server_plaintext", "server"),
        ("tls_cert", "tls_key"),
        ("tls_key", "tls_cert"),
        ("client_cert", "client_key"),
        ("client_key", "client_cert"),
    ],
    SignIn: [("jwt_scopes", "audience")],
    Server: [
        ("env cwd unsafe_any_folder", "command"),
        ("headers auth unsafe_plaintext", "url"),
        ("client_secret", "client_id"),
    ],
}
# Each row is: these keys, the key that they cannot go with, and why.
_EXCLUDES: dict[type[BaseModel], list[tuple[str, str, str]]] = {
    Settings: [
        ("policies rules database", "server", "the service holds the policy and the database"),
        ("decision_log decision_log_objects decision_retention_days", "server", "the service logs"),
    ],
    SignIn: [],
    Server: [
        ("url", "command", "a server is either started or reached"),
        ("auth max_upstreams idle_seconds", "shared", "all callers then have one upstream"),
    ],
}

_KEYS = "|".join({*_TOP_KEYS, *SignIn.model_fields, *Server.model_fields})
_PRIVATE = "command|env|headers|url|issuer|database|servers|sign_in|.*?(?:secret|token)"
# The start of a line, as far as it certainly holds no secret.
_HARMLESS = re.compile(
    rf"""\s*+(?:
        \[++\s*+[A-Za-z][^\]=\#]*+\]*+
        | (?!{_PRIVATE})(?:{_KEYS})\s*+=[^\#]*+
        | [\w."'-]++\s*+=(?=\s|["'{{\[])\s*+(?:
            \{{\s*+(?:env\s*+=\s*+"[A-Z0-9_]*+"|file\s*+=\s*+"[^"]*+")\s*+\}}
            | "(?:\w++:/++|(?=\w++\.[a-z]++[/"]))[a-z0-9.:-]*+(?:/[a-z.]{{0,12}})*+"
            | true\b | false\b
        )?
    )?""",
    re.VERBOSE,
)


class InvalidSettings(InvalidPolicy):
    summary = "the gateway's settings are invalid"


class _MistakeError(Error):
    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.fix = fix


def read_variables(file: Path) -> dict[str, str]:
    """Returns the NAME=VALUE lines of an environment file."""
    found = dotenv_values(stream=io.StringIO(text_of(file)), interpolate=False)
    return {name: value for name, value in found.items() if value is not None}


def text_of(file: Path) -> str:
    """Decodes a file as a policy's files are, but quotes no line of it in an error."""
    try:
        return read_text(file)
    except InvalidPolicy as error:
        problem = error.problems[0]
        fix = problem.fix.partition(" (")[0]  # without its advice about spreadsheets
        raise Error(str(replace(problem, source=str(file), fix=fix))) from None


class SettingsFile:
    def __init__(
        self, file: Path, text: str | None = None, variables: Mapping[str, str] | None = None
    ) -> None:
        """`text` and `variables` stand in for the file and its environment file."""
        if text is None and not file.is_file():
            fix = "`rolegate gateway init DIR` writes DIR/gateway.toml"
            raise Error(f"there is no file at {file}; {fix}")
        self._toml = TomlFile(str(file), text_of(file) if text is None else text)
        self._defaults = Settings(file=file.absolute())
        self._folder = self._defaults.file.parent
        self._secret_files: list[Path] = []
        self._given_variables = variables

    def read(self, without: Collection[str] = ()) -> Settings:
        try:
            document = self._toml.parse()
            values = self._settings(document, without)
            self._toml.finish()
        except InvalidPolicy as error:
            raise InvalidSettings(map(self._masked, error.problems)) from None
        return Settings(file=self._defaults.file, secret_files=self._secret_files, **values)

    def _masked(self, problem: Problem) -> Problem:
        line = self._toml.lines[problem.line - 1].rstrip() if problem.line else ""
        start = _HARMLESS.match(line)[0]  # type: ignore[index]  # it can match nothing
        return replace(problem, text=shown(line if start == line else f"{start}…"))

    # The tables

    def _settings(self, document: _Table, without: Collection[str]) -> _Table:
        table = {key: value for key, value in document.items() if key not in without}
        values = self._values((), table, Settings)
        self._check_listening(table, values)
        if "server" in table:
            values["decision_log"] = None
            self._check_service(table, values)
        else:
            self._check_engine(table, values)
        if "workspace" in values:
            with self._at("workspace", fix="choose another name"):
                values["workspace"] = names.workspace(values["workspace"])
        if "secret_key" in values:
            with self._at("secret_key", fix="make one with `openssl rand -hex 32`"):
                checks.check_key("secret_key", values["secret_key"].get_secret_value())
        if "sign_in" in values:
            values["sign_in"] = self._sign_in(values["sign_in"], document)
        servers = values.get("servers", {})
        values["servers"] = {name: self._server(name, servers[name], document) for name in servers}
        return values

    def _check_listening(self, table: _Table, values: _Table) -> None:
        with self._at("listen", fix='write it as in "127.0.0.1:8000"'):
            listener = Listener.parse(values.get("listen", self._defaults.listen))
            if listener.path:
                raise Error("listen is not HOST:PORT")
            if not listener.is_local and not ("tls_cert" in table or table.get("unsafe_plaintext")):
                fix = "set tls_cert and tls_key, or unsafe_plaintext = true if a balancer ends TLS"
                self._toml.report(("listen",), "beyond loopback, the gateway needs TLS", fix)
            if not listener.is_local and "url" not in table:
                fix = 'add the one that clients use, as in url = "https://mcp.example.com"'
                raise _MistakeError("beyond loopback, the gateway needs a url", fix)
        if url := values.get("url"):
            with self._at("url", fix='write it as in "https://mcp.example.com"'):
                checks.check_url("url", url, plaintext=False, fix="use https")
                if not re.fullmatch("[^/]*//[^/?#@]*/?", url):
                    raise Error("url may hold only a scheme, a host and a port")
                values["url"] = checks.origin("url", url)
        with self._at("allow_origins", fix="list each origin"):
            given = values.get("allow_origins", [])
            values["allow_origins"] = [checks.origin("allow_origins", each) for each in given]

    def _check_service(self, table: _Table, values: _Table) -> None:
        server = values.get("server", "")
        if server.startswith("unix:"):
            values["server"] = f"unix:{self._path(server[5:].removeprefix('//'))}"
        elif server.startswith(("http://", "https://")):
            self._toml.report(("server",), "server is a URL", "write the service's gRPC HOST:PORT")
        elif server and not is_local(server):
            secured = "server_tls", "server_ca", "client_cert", "unsafe_server_plaintext"
            if not any(map(table.get, secured)):
                fix = "set server_tls = true or server_ca, or else unsafe_server_plaintext = true"
                self._toml.report(("server",), "the service is on another machine", fix)

    def _check_engine(self, table: _Table, values: _Table) -> None:
        if table.get("rules") == "database" and "policies" in table:
            fix = "keep one; `rolegate apply` loads a folder into the database"
            self._toml.report(("policies",), 'policies does not go with rules = "database"', fix)
        elif table.get("rules", "files") == "files" and "policies" not in table:
            fix = 'add policies = "policy", rules = "database" or server = "HOST:PORT" at the top'
            self._toml.report((), "no policy is named", fix)
        with self._at("database", fix="correct it"):
            url = values.get("database", "sqlite:///rolegate.db")
            if isinstance(table.get("database"), str) and (
                (parsed := parse_url(url)).password or "password" in parsed.query
            ):
                raise _MistakeError("database holds a password", _SECRET)
            values["database"] = absolute_url(url, self._folder)
        if (log := values.get("decision_log", DATABASE)) not in (None, DATABASE):
            values["decision_log"] = str(self._path(log))
        if log == "-":
            fix = 'write "database", false, or the name of a file'
            self._toml.report(("decision_log",), "decision_log cannot be standard output", fix)
        with self._at("decision_retention_days", fix="correct or remove it"):
            log_settings(log, False, values.get("decision_retention_days"))
        with self._at("decision_log_objects", fix="remove it"):
            log_settings(log, values.get("decision_log_objects", False), None)

    def _sign_in(self, table: _Table, top: _Table) -> _Table:
        keys = ("sign_in",)
        values = self._values(keys, table, SignIn)
        for key in ("issuer", "client_id"):
            if key not in table:
                self._toml.report(keys, f"sign_in has no {key}", "add it, as the provider gives it")
        if issuer := values.get("issuer"):
            with self._at(*keys, "issuer", fix='write it as in "https://login.example.com"'):
                checks.check_url("issuer", issuer, plaintext=False, fix="use https")
                if "/.well-known/" in issuer:
                    fix = "leave out /.well-known/ and what follows it"
                    raise _MistakeError("issuer names the discovery document", fix)
        if "groups_claim" in table and "workspace" not in top:
            fix = "set workspace, or let SCIM give each workspace its groups"
            message = "groups_claim would put people in groups of every workspace"
            self._toml.report((*keys, "groups_claim"), message, fix)
        return values

    def _server(self, name: str, table: object, top: _Table) -> _Table:
        keys = ("servers", name)
        if not isinstance(table, dict):
            self._toml.report(keys, f"{quoted(name)} is not a server", "put it in [servers.NAME]")
            return {}
        if not is_server_name(name):
            fix = 'use up to 32 letters, digits, "_" and "-", starting with a letter'
            self._toml.report(keys, f"{quoted(name)} cannot be a server's name", fix)
        values = self._values(keys, table, Server)
        if not table.keys() & {"command", "url"}:
            self._toml.report(keys, f"{quoted(name)} has no command and no url", "add one of them")
        auth, secret_url = table.get("auth"), isinstance(table.get("url"), dict)
        if "url" in values:
            has_password = re.match("[^/]*//[^/]*@", values["url"])
            private = auth or secret_url or has_password or table.get("headers")
            with self._at(*keys, "url", fix='write it as in "https://example.com/mcp"'):
                plaintext = table.get("unsafe_plaintext") is True or not private
                checks.check_url("url", values["url"], plaintext=plaintext, fix=_PLAINTEXT)
                if auth and secret_url:
                    raise _MistakeError("with auth, url is shown to others", "write it as text")
        if auth and "authorization" in values.get("headers", ()):
            self._toml.report((*keys, "auth"), "auth sets the Authorization header", "keep one")
        if auth == "oauth" and "sign_in" not in top:
            fix = "add [sign_in], since people connect their accounts in a browser"
            self._toml.report((*keys, "auth"), 'auth = "oauth" needs sign-in', fix)
        if issuer := values.get("issuer"):
            with self._at(*keys, "issuer", fix='write it as in "https://login.example.com"'):
                plaintext = table.get("unsafe_plaintext") is True
                checks.check_url("issuer", issuer, plaintext=plaintext, fix=_PLAINTEXT)
        for key in ("client_id", "scopes", "issuer"):
            if key in table and auth != "oauth":
                self._toml.report((*keys, key), f'{key} needs auth = "oauth"', "add or remove it")
        return values

    def _values(self, keys: Keys, table: _Table, model: type[BaseModel]) -> _Table:
        """Returns the values that are valid by themselves, and reports keys that do not fit."""
        known = _TOP_KEYS if model is Settings else list(model.model_fields)
        values = {}
        for key, value in table.items():
            with self._at(*keys, key):
                if key not in known:
                    raise _MistakeError(f"unknown key {quoted(key)}", self._fix_for(key, known))
                values[key] = self._value((*keys, key), value, model)
        given = {key for key in table if table[key] not in (False, {})}
        for some, other in _NEEDS[model]:
            for key in given.intersection(some.split()) if other not in given else ():
                self._toml.report((*keys, key), f"{key} needs {other}", f"add that or remove {key}")
        for some, other, why in _EXCLUDES[model]:
            for key in given.intersection(some.split()) if other in given else ():
                message = f"{key} does not go with {other}, since {why}"
                self._toml.report((*keys, key), message, "remove one of them")
        return values

    def _fix_for(self, key: str, known: list[str]) -> str:
        if key in _TOP_KEYS:
            return "move it above the first [table]"
        fix = _INSTEAD.get(key) or self._toml.did_you_mean(key, known)
        return fix or f"the keys here are {', '.join(known)}"

    # The values

    def _value(self, keys: Keys, value: Any, model: type[BaseModel]) -> Any:
        key = str(keys[-1])
        field = model.model_fields[key]
        kinds = get_args(field.annotation)
        if key in ("sign_in", "servers", "env", "headers"):
            if not isinstance(value, dict):
                name = ".".join(map(str, keys)) + (".NAME" if key == "servers" else "")
                raise _MistakeError(f"{key} is not a table", f"write [{name}]")
            return self._texts(keys, value) if model is Server else value
        if key == "command":
            if not (isinstance(value, list) and value and value[0]):
                fix = 'write it as in ["npx", "-y", "some-server"]'
                raise _MistakeError("command is not a list of a program and its arguments", fix)
            return [self._text(keys, word) for word in value]
        if SecretStr in kinds:
            if not isinstance(value, dict):
                raise _MistakeError(f"{key} is a secret, which does not belong here", _SECRET)
            return SecretStr(self._secret(keys, value))
        if value in ("", []):
            raise _MistakeError(f"{key} is empty", "give it a value, or leave it out")
        if key == "database" or (key == "url" and model is Server):
            return self._text(keys, value)
        if key == "decision_log" and isinstance(value, bool):
            return DATABASE if value else None
        if key == "audience" and isinstance(value, str):
            value = [value]
        kind: Any = str if Path in kinds else Annotated[field.annotation, None, *field.metadata]
        try:
            value = TypeAdapter(kind).validate_python(value, strict=True)
        except ValidationError as error:
            raise _wrong_type(key, error) from None
        if isinstance(value, list) and not all(re.fullmatch(r"\S+", word) for word in value):
            raise _MistakeError(f"an item of {key} is not one word", 'write it as in ["a", "b"]')
        return self._path(value) if Path in kinds else value

    def _texts(self, keys: Keys, table: _Table) -> dict[str, SecretStr]:
        """Reads `env` or `headers`."""
        texts: dict[str, SecretStr] = {}
        headers = keys[-1] == "headers"
        for name, value in table.items():
            with self._at(*keys, name, fix="remove it"):
                if not (checks.is_header if headers else checks.is_variable)(name):
                    raise _MistakeError(f"a name in {keys[-1]} is not valid", 'write NAME = "TEXT"')
                text = self._text((*keys, name), value)
                if headers:
                    checks.check_header("a header", name)
                    if name.lower() in texts:
                        raise _MistakeError(f"{name} is given twice", "keep one")
                    if not checks.is_header_value(text := text.strip()):
                        raise _MistakeError(f"{name} is not one line of ASCII", "correct its value")
                else:
                    checks.check_variable("a variable", name)
                texts[name.lower() if headers else name] = SecretStr(text)
        return texts

    def _text(self, keys: Keys, value: object) -> str:
        """Reads plain text or a secret."""
        text = self._secret(keys, value) if isinstance(value, dict) else value
        if not isinstance(text, str):
            raise _MistakeError(f"{keys[-1]} holds something that is not text", "put it in quotes")
        if "\0" in text:
            raise _MistakeError(f"{keys[-1]} holds a NUL character", "remove it")
        return text

    def _secret(self, keys: Keys, table: _Table) -> str:
        match list(table.items()):
            case [("env", str(name))]:
                return self._variable(keys, name)
            case [("file", str(name))]:
                self._secret_files.append(file := self._path(name))
                if text := TokenSource(f"the file of {keys[-1]}", file=file).whole().strip():
                    return text
                raise _MistakeError(f"{file} is empty", "put the secret in it")
            case [("template", str(text))] if (template := Template(text)).is_valid():
                wanted = template.get_identifiers()
                return template.substitute({name: self._variable(keys, name) for name in wanted})
        fix = _SECRET + ' or { template = "Bearer ${VARIABLE}" }'
        raise _MistakeError(f"{keys[-1]} does not say where its secret is", fix)

    def _variable(self, keys: Keys, name: str) -> str:
        if keys[0] == "servers":
            checks.check_variable("a server's secret", name)
        if value := os.environ.get(name) or self._variables.get(name):
            return value
        # Any other name may be the secret itself, written there by mistake.
        which = name if re.fullmatch("[A-Z0-9_]+", name) else f"the variable of {keys[-1]}"
        fix = f"set it in the environment, or in {self._defaults.env_file}"
        raise _MistakeError(f"{which} is not set", fix)

    @cached_property
    def _variables(self) -> Mapping[str, str]:
        if self._given_variables is not None:
            return self._given_variables
        if not os.path.lexists(file := self._defaults.env_file):
            return {}
        self._secret_files.append(file)
        return read_variables(file)

    def _path(self, text: str) -> Path:
        if "\0" in text:
            raise _MistakeError("a path holds a NUL character", "remove it")
        return self._folder / os.path.expanduser(text)

    @contextmanager
    def _at(self, *keys: str | int, fix: str = "correct it") -> Iterator[None]:
        """Reports an Error that the block raises at these keys, with `fix` if it brings none."""
        try:
            yield
        except Error as error:
            fix = error.fix if isinstance(error, _MistakeError) else fix
            has_fix = not isinstance(error, _MistakeError) and re.search("; |: use ", str(error))
            self._toml.report(keys, str(error), "" if has_fix else fix)


def _wrong_type(key: str, error: ValidationError) -> _MistakeError:
    first = error.errors()[0]
    what = f"an item of {key}" if first["loc"] else key
    message = first["msg"].replace("Input", what).replace("a valid", "a").replace("'", '"')
    fix = {
        "string_type": "put it in double quotes",
        "bool_type": "write true or false, with no quotes",
        "list_type": 'write it as in ["a", "b"]',
        "int_type": "write a whole number, with no quotes",
        "float_type": "write a number, with no quotes",
    }
    return _MistakeError(
        message.replace("a integer", "an integer"), fix.get(first["type"], "change it")
    )

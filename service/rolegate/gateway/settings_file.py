"""Reads `gateway.toml`, and reports its mistakes with their lines. No report shows a secret.

The models check each value by itself. This module then checks that the values go together.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rolegate.app.logs.common import DATABASE, log_settings
from rolegate.app.webhook import Webhook
from rolegate.client.channel import is_local
from rolegate.formats.toml_file import Keys, TomlFile
from rolegate.gateway import checks
from rolegate.gateway.setting_values import AS_A_SECRET, Sources, text_of
from rolegate.gateway.settings import Server, Settings, SignIn, TopTable
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.model.names import quoted
from rolegate.model.problems import InvalidPolicy
from rolegate.server.listeners import Listener
from rolegate.store.sql.urls import absolute_url, parse_url

# The keys that only a running gateway needs. The others say where it and its policy are.
SERVING = ("servers", "sign_in", "secret_key", "metrics_token", "webhook_url", "webhook_secret")

is_server_name = re.compile("[A-Za-z][A-Za-z0-9_-]{0,31}").fullmatch

_PLAINTEXT = "use https, or set unsafe_plaintext = true if something else encrypts the connection"
# The keys that other programs use for the same things.
_INSTEAD = {
    "args": 'put the arguments in command, as in ["npx", "-y", "some-server"]',
    "type": "remove it, since command or url tells the type",
    "mcpServers": "write [servers.NAME] for each server",
    "host": 'write listen = "HOST:PORT"',
    "port": 'write listen = "HOST:PORT"',
}
# For each type of pydantic's errors, what is wrong with the key and what to do.
_MISTAKES = {
    "missing": "is missing; add it",
    "string_type": "is not text; put it in double quotes",
    "string_too_short": "is empty; give it a value, or leave it out",
    "bool_type": "is not true or false; write one of them, with no quotes",
    "int_type": "is not a whole number; write one, with no quotes",
    "float_type": "is not a number; write one, with no quotes",
    "model_type": "is not a table; write [sign_in] or [servers.NAME]",
    "dict_type": "is not a table; write [servers.NAME]",
}
# Each row is: these keys, and the key without which they would be ignored.
_NEEDS = [
    ("server_token server_tls server_ca client_cert unsafe_server_plaintext", "server"),
    ("tls_cert", "tls_key"),
    ("tls_key", "tls_cert"),
    ("client_cert", "client_key"),
    ("client_key", "client_cert"),
    ("webhook_url", "webhook_secret"),
    ("webhook_secret", "webhook_url"),
    ("jwt_scopes", "audience"),
    ("env cwd unsafe_any_folder", "command"),
    ("headers auth", "url"),
    ("client_secret", "client_id"),
]
# Each row is: these keys, the key that they cannot go with, and why.
_EXCLUDES = [
    ("policies rules database", "server", "the service holds the policy and the database"),
    ("decision_log decision_log_objects decision_retention_days", "server", "the service logs"),
    ("webhook_url webhook_secret", "server", "the service sends the webhook"),
    ("url unsafe_plaintext", "command", "a server is either started or reached"),
    ("auth max_upstreams idle_seconds", "shared", "all callers then have one upstream"),
]


class InvalidSettings(InvalidPolicy):
    summary = "the gateway's settings are invalid"


def read_settings(file: Path, *, without: Collection[str] = ()) -> Settings:
    """Raises Error, with the place and a fix for each mistake.

    The keys in `without` are read as absent, so their secrets need not be set.
    """
    if not file.is_file():
        fix = "`rolegate gateway init DIR` writes DIR/gateway.toml"
        raise Error(f"there is no file at {file}; {fix}")
    return SettingsFile(file, text_of(file)).read(without)


class SettingsFile:
    def __init__(self, file: Path, text: str, variables: Mapping[str, str] | None = None) -> None:
        """`variables` stand in for the environment file."""
        self._file, self._toml = file.absolute(), TomlFile(str(file), text)
        self._sources = Sources(Settings(file=self._file).env_file, variables)
        self._written: dict[str, Any] = {}

    def read(self, without: Collection[str] = ()) -> Settings:
        try:
            self._written = self._toml.parse()
            top = self._validated({k: v for k, v in self._written.items() if k not in without})
            self._check_keys((), self._written)
            values: dict[str, Any] = dict(top) | self._listening(top)
            values |= self._service(top.server) if top.server else self._engine(top)
            if top.secret_key:
                with self._at("secret_key", fix="make one with `openssl rand -hex 32`"):
                    checks.check_key("secret_key", top.secret_key.get_secret_value())
            self._check_webhook(top)
            if top.sign_in:
                self._check_sign_in(top.sign_in)
            for name, server in top.servers.items():
                self._check_server(name, server)
            self._toml.finish()
        except InvalidPolicy as error:  # without the lines' text, since any may hold a secret
            raise InvalidSettings(replace(each, text="") for each in error.problems) from None
        sources = self._sources
        return Settings.model_construct(
            file=self._file, secret_files=sources.files, secrets=sources.secrets, **values
        )

    def _validated(self, table: dict[str, Any]) -> TopTable:
        try:
            return TopTable.model_validate(table, strict=True, context=self._sources)
        except ValidationError as error:
            for each in error.errors():
                self._toml.report(each["loc"], self._explained(each), "")
            self._toml.finish()
            raise

    def _explained(self, error: ErrorDetails) -> str:
        key = str(error["loc"][-1])
        if error["type"] == "value_error":
            return str(error["ctx"]["error"])
        if error["type"] != "extra_forbidden":
            general = error["msg"].removeprefix("Input ").replace("'", '"')
            return f"{key} {_MISTAKES.get(error['type'], general)}"
        models: list[type[BaseModel]] = [TopTable, SignIn, Server]  # by their depth in the file
        known = list(models[len(error["loc"]) - 1].model_fields)
        fix = _INSTEAD.get(key) or self._toml.did_you_mean(key, known)
        fix = "move it above the first [table]" if key in TopTable.model_fields else fix
        return f"unknown key {quoted(key)}; {fix or 'the keys here are ' + ', '.join(known)}"

    def _check_keys(self, keys: Keys, table: dict[str, Any]) -> None:
        given = {key for key, value in table.items() if value}
        for some, other in _NEEDS:
            for key in given.intersection(some.split()) if other not in given else ():
                self._toml.report((*keys, key), f"{key} needs {other}", f"add that or remove {key}")
        for some, other, why in _EXCLUDES:
            for key in given.intersection(some.split()) if other in given else ():
                message = f"{key} does not go with {other}, since {why}"
                self._toml.report((*keys, key), message, "remove one of them")

    def _listening(self, top: TopTable) -> dict[str, object]:
        """Checks what clients connect to, and returns the origins as a browser writes them."""
        values: dict[str, object] = {}
        with self._at("listen", fix='write it as in "127.0.0.1:8000"'):
            if (listener := Listener.parse(top.listen)).path:
                raise Error("listen is not HOST:PORT")
            if not (listener.is_local or top.tls_cert or top.unsafe_plaintext):
                fix = "set tls_cert and tls_key, or unsafe_plaintext = true if a balancer ends TLS"
                self._toml.report(("listen",), "beyond loopback, the gateway needs TLS", fix)
            if not (listener.is_local or top.url):
                fix = 'add the one that clients use, as in url = "https://mcp.example.com"'
                self._toml.report(("listen",), "beyond loopback, the gateway needs a url", fix)
        if top.url:
            with self._at("url", fix='write it as in "https://mcp.example.com"'):
                checks.check_url("url", top.url, plaintext=False, fix="use https")
                if not re.fullmatch("[^/]*//[^/?#@]*/?", top.url):
                    raise Error("url may hold only a scheme, a host and a port")
                values["url"] = checks.origin("url", top.url)
        with self._at("allow_origins", fix="list each origin"):
            values["allow_origins"] = [checks.origin("allow_origins", o) for o in top.allow_origins]
        if top.workspace:
            with self._at("workspace", fix="choose another name"):
                names.workspace(top.workspace)
        return values

    def _service(self, server: str) -> dict[str, object]:
        secured = "server_tls", "server_ca", "client_cert", "unsafe_server_plaintext"
        with self._at("server"):
            if server.startswith("unix:"):
                server = f"unix:{self._sources.path('server', server[5:].removeprefix('//'))}"
            elif server.startswith(("http://", "https://")):
                raise Error("server is a URL; write the service's gRPC HOST:PORT")
            elif not (is_local(server) or any(map(self._written.get, secured))):
                fix = "set server_tls = true or server_ca, or else unsafe_server_plaintext = true"
                raise Error(f"the service is on another machine; {fix}")
        return {"server": server, "decision_log": None}

    def _engine(self, top: TopTable) -> dict[str, object]:
        if top.rules == "database" and top.policies:
            fix = "keep one; `rolegate apply` loads a folder into the database"
            self._toml.report(("policies",), 'policies does not go with rules = "database"', fix)
        elif top.rules == "files" and not top.policies:
            fix = 'add policies = "policy", rules = "database" or server = "HOST:PORT" at the top'
            self._toml.report((), "no policy is named", fix)
        url, log = top.database or "sqlite:///rolegate.db", top.decision_log
        with self._at("database"):
            parsed, is_plain = parse_url(url), url == self._written.get("database")
            if is_plain and (parsed.password or "password" in parsed.query):
                raise Error(f"database holds a password; {AS_A_SECRET}")
            url = absolute_url(url, self._file.parent)
        with self._at("decision_log", fix='write "database", false, or the name of a file'):
            if log == "-":
                raise Error("decision_log cannot be standard output")
            log = log if log in (None, DATABASE) else str(self._sources.path("decision_log", log))
        with self._at("decision_retention_days", fix="correct or remove it"):
            log_settings(log, False, top.decision_retention_days)
        with self._at("decision_log_objects", fix="remove it"):
            log_settings(log, top.decision_log_objects, None)
        return {"database": url, "decision_log": log}

    def _check_webhook(self, top: TopTable) -> None:
        if top.webhook_url and top.webhook_secret:
            try:
                Webhook(top.webhook_url.get_secret_value(), top.webhook_secret.get_secret_value())
            except ValueError as error:
                self._toml.report(("webhook_url",), str(error), "")

    def _check_sign_in(self, sign_in: SignIn) -> None:
        self._check_keys(("sign_in",), self._written["sign_in"])
        with self._at("sign_in", "issuer", fix='write it as in "https://login.example.com"'):
            checks.check_url("issuer", sign_in.issuer, plaintext=False, fix="use https")
            if "/.well-known/" in sign_in.issuer:
                raise Error("issuer names the discovery document; end it before /.well-known/")
        if sign_in.groups_claim and "workspace" not in self._written:
            fix = "set workspace, or let SCIM give each workspace its groups"
            message = "groups_claim would put people in groups of every workspace"
            self._toml.report(("sign_in", "groups_claim"), message, fix)
        if sign_in.groups_separator and not sign_in.groups_claim:
            message, fix = "groups_separator has no claim to split", "set groups_claim"
            self._toml.report(("sign_in", "groups_separator"), message, fix)

    def _check_server(self, name: str, server: Server) -> None:
        keys, written = ("servers", name), self._written["servers"][name]
        self._check_keys(keys, written)
        if not is_server_name(name):
            fix = 'use up to 32 letters, digits, "_" and "-", starting with a letter'
            self._toml.report(keys, f"{quoted(name)} cannot be a server's name", fix)
        if not (server.command or server.url):
            self._toml.report(keys, f"{quoted(name)} has no command and no url", "add one of them")
        if server.url:
            is_secret, has_user = server.url != written["url"], re.match(".*?//[^/]*@", server.url)
            private = server.auth or server.headers or is_secret or has_user
            with self._at(*keys, "url", fix='write it as in "https://example.com/mcp"'):
                plaintext = server.unsafe_plaintext or not private
                checks.check_url("url", server.url, plaintext=plaintext, fix=_PLAINTEXT)
                if server.auth and (is_secret or has_user):
                    raise Error("with auth, url is shown to others; write it with no secret")
        with self._at(*keys, "auth"):
            if server.auth and "authorization" in server.headers:
                raise Error("auth sets the Authorization header; keep one")
            if server.auth == "oauth" and "sign_in" not in self._written:
                fix = "add [sign_in], since people connect their accounts in a browser"
                raise Error(f'auth = "oauth" needs sign-in; {fix}')
        if issuer := server.issuer:
            with self._at(*keys, "issuer", fix='write it as in "https://login.example.com"'):
                plaintext = server.unsafe_plaintext
                checks.check_url("issuer", issuer, plaintext=plaintext, fix=_PLAINTEXT)
        for key in ("client_id", "scopes", "issuer"):
            if key in written and server.auth != "oauth":
                self._toml.report((*keys, key), f'{key} needs auth = "oauth"', "add or remove it")

    @contextmanager
    def _at(self, *keys: str, fix: str = "") -> Iterator[None]:
        """Reports an Error that the block raises at these keys, with `fix` if it brings none."""
        try:
            yield
        except Error as error:
            self._toml.report(keys, str(error), "" if re.search("; |: use ", str(error)) else fix)

"""The kinds of value in `gateway.toml`, and where its secrets come from. No error shows one."""

import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr, ValidationInfo

from rolegate.gateway import checks
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy
from rolegate.server.tokens import TokenSource
from rolegate.store.files.folder import read_text

AS_A_SECRET = 'write { env = "VARIABLE" } or { file = "PATH" }'  # noqa: S105


@dataclass
class Sources:
    """Finds the paths and secrets that one file names, and remembers the secrets."""

    env_file: Path  # it is beside that file
    variables: Mapping[str, str] | None = None  # of `env_file`, which is read when first needed
    files: list[Path] = field(default_factory=list)
    secrets: list[SecretStr] = field(default_factory=list)

    def path(self, key: str, value: object) -> Path:
        if not (isinstance(value, str) and value) or "\0" in value:
            raise Error(f"{key} is not a path; write one in double quotes")
        return self.env_file.parent / os.path.expanduser(value)

    def secret(self, key: str, value: object) -> SecretStr:
        if not isinstance(value, dict):
            raise Error(f"{key} is a secret, which does not belong here; {AS_A_SECRET}")
        return SecretStr(self.text(key, value))

    def text(self, key: str, value: object) -> str:
        """Reads plain text or a secret."""
        match list(value.items()) if isinstance(value, dict) else value:
            case str(text):
                pass
            case [("env", str(name))]:
                text = self._variable(key, name)
            case [("file", str(name))]:
                self.files.append(file := self.path(key, name))
                if not (text := TokenSource(f"the file of {key}", file=file).whole().strip()):
                    raise Error(f"{file} is empty; put the secret in it")
                self.secrets.append(SecretStr(text))
            case [("template", str(text))] if (template := Template(text)).is_valid():
                wanted = template.get_identifiers()
                text = template.substitute({name: self._variable(key, name) for name in wanted})
            case _ if isinstance(value, dict):
                fix = AS_A_SECRET + ' or { template = "Bearer ${VARIABLE}" }'
                raise Error(f"{key} does not say where its secret is; {fix}")
            case _:
                raise Error(f"{key} holds something that is not text; put it in quotes")
        if "\0" in text:
            raise Error(f"{key} holds a NUL character; remove it")
        return text

    def _variable(self, key: str, name: str) -> str:
        if key in ("command", "env", "url", "headers"):  # these go to a server
            checks.check_variable("a server's secret", name)
        if not os.environ.get(name) and self.variables is None and os.path.lexists(self.env_file):
            self.files.append(self.env_file)
            self.variables = read_variables(self.env_file)
        if not (value := os.environ.get(name) or (self.variables or {}).get(name)):
            # Any other name may be the secret itself, written there by mistake.
            which = name if re.fullmatch("[A-Z0-9_]+", name) else f"the variable of {key}"
            raise Error(f"{which} is not set; set it in the environment, or in {self.env_file}")
        self.secrets.append(SecretStr(value))
        return value


def read_by(read: Callable[[Sources, str, Any], object]) -> BeforeValidator:
    """Applies `read` to a file's key and value. A model that code builds has its values already."""

    def validate(value: object, info: ValidationInfo) -> object:
        try:
            return read(info.context, info.field_name or "", value) if info.context else value
        except Error as error:
            raise ValueError(error) from None

    return BeforeValidator(validate)


def _command(sources: Sources, key: str, value: object) -> list[str]:
    if not (isinstance(value, list) and value and value[0]):
        fix = 'write it as in ["npx", "-y", "some-server"]'
        raise Error(f"command is not a list of a program and its arguments; {fix}")
    return [sources.text(key, word) for word in value]


def _words(_: Sources, key: str, value: object) -> list[str]:
    words: list[Any] = value if isinstance(value, list) else [value]
    if not words:
        raise Error(f"{key} is empty; give it a value, or leave it out")
    if not all(isinstance(word, str) and re.fullmatch(r"\S+", word) for word in words):
        raise Error(f'{key} is not a list of single words; write it as in ["a", "b"]')
    return words


def _variables(sources: Sources, key: str, table: object) -> dict[str, SecretStr]:
    if not (isinstance(table, dict) and all(map(checks.is_variable, table))):
        raise Error('env is not a table of variables; write it as in { LOG_LEVEL = "warn" }')
    for name in table:
        checks.check_variable("a variable", name)
    return {name: SecretStr(sources.text(key, value)) for name, value in table.items()}


def _headers(sources: Sources, key: str, table: object) -> dict[str, SecretStr]:
    if not (isinstance(table, dict) and all(map(checks.is_header, table))):
        raise Error('headers is not a table of headers; write it as in { X-Team = "sales" }')
    headers = {}
    for name, value in table.items():
        checks.check_header("a header", name)
        if name.lower() in headers:
            raise Error(f"{name} is given twice; keep one")
        if not checks.is_header_value(text := sources.text(key, value).strip()):
            raise Error(f"{name} is not one line of ASCII; correct its value")
        headers[name.lower()] = SecretStr(text)
    return headers


File = Annotated[Path, read_by(Sources.path)]
Secret = Annotated[SecretStr, read_by(Sources.secret)]
TextOrSecret = Annotated[str, Field(min_length=1), read_by(Sources.text)]
Command = Annotated[list[str], read_by(_command)]
Words = Annotated[list[str], read_by(_words)]  # the file may give one word without a list
Variables = Annotated[dict[str, SecretStr], read_by(_variables)]
Headers = Annotated[dict[str, SecretStr], read_by(_headers)]  # by names in lower case


def read_variables(file: Path) -> dict[str, str]:
    """Returns the NAME=VALUE lines of an environment file."""
    from dotenv import dotenv_values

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

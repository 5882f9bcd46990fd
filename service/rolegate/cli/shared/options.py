"""Flags that several commands share. Every flag has a ROLEGATE_… variable of the same name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import wraps
from importlib.util import find_spec
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import platformdirs
import typer

from rolegate.model.errors import Error

if TYPE_CHECKING:
    from rolegate.gateway.settings import Settings

Command = Callable[..., None]


def flag(usage: str, help: str, *, envvar: str = "", **settings: Any) -> Any:
    """Declares a flag, such as "--server-ca FILE", and its variable, ROLEGATE_SERVER_CA."""
    name, _, metavar = usage.partition(" ")
    envvar = envvar or "ROLEGATE_" + name.removeprefix("--").upper().replace("-", "_")
    return typer.Option(name, help=help, metavar=metavar or None, envvar=envvar, **settings)


DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_STATE = platformdirs.user_state_path("rolegate")

Json = Annotated[bool, flag("--json", "Print JSON.")]
Csv = Annotated[bool, flag("--csv", "Print CSV, for a spreadsheet.")]
Policies = Annotated[
    Path | None, flag("--policies DIR", "The policy folder. `rolegate init DIR` writes one.")
]
Database = Annotated[
    str | None,
    flag("--database URL", "The database: sqlite:///FILE or postgresql://USER@HOST/NAME."),
]
# The same two flags, for the commands whose answers depend on the directory.
PoliciesToAsk = Annotated[
    Path | None,
    flag(
        "--policies DIR",
        "The policy folder. Without --database, the answer knows of no suspension and no "
        "directory group, so it may differ from the service's.",
    ),
]
DatabaseToAsk = Annotated[
    str | None,
    flag(
        "--database URL",
        "The database: sqlite:///FILE or postgresql://USER@HOST/NAME. It gives the suspensions "
        "and directory groups and, without --policies, the rules.",
    ),
]
State = Annotated[
    Path,
    flag("--state DIR", "The folder that holds the default SQLite database and the admin token."),
]
OnlyUser = Annotated[str, flag("--user USER", "Only this user.")]
ExpiresIn = Annotated[
    str | None,
    flag(
        "--expires-in TIME",
        "Expire after this long, such as 90d, 12h or 15m. Default: set no new expiry.",
    ),
]
Server = Annotated[
    str, flag("--server ADDRESS", "The address of a running service: HOST:PORT or unix:PATH.")
]
GatewayFile = Annotated[Path, typer.Argument(help="The gateway.toml.", metavar="FILE")]
Gateway = Annotated[
    Path | None,
    flag(
        "--gateway FILE",
        "Use the policy and database, or the service, that this gateway.toml names. The gateway "
        "need not be running.",
    ),
]
UnsafePlaintext = Annotated[
    bool, flag("--unsafe-plaintext", "Allow connections to another machine without TLS.")
]
TargetFolder = Annotated[Path, typer.Argument(help="The folder to write.", metavar="DIR")]
Yes = Annotated[bool, flag("--yes", "Do not ask for confirmation.")]
OverwriteFiles = Annotated[bool, flag("--force", "Overwrite the policy files in DIR.")]
Everything = Annotated[
    bool, flag("--all", "List every name and change. By default, long lists are cut short.")
]


def require_gateway() -> None:
    """Raises Error unless the packages of the `gateway` extra are installed."""
    if not all(map(find_spec, ("mcp", "uvloop", "scim2_models", "authlib", "json5", "dotenv"))):
        raise Error("the gateway needs more packages: install rolegate with its extra, [gateway]")


def gateway_settings(file: Path) -> "Settings":
    """Returns what --gateway names. The servers' secrets, and those of sign-in, need not be set."""
    require_gateway()
    from rolegate.gateway.settings_file import SERVING, read_settings

    return read_settings(file, without=SERVING)


def no_policy(*others: str) -> Error:
    """Returns the error for a missing --policies. `others` are the flags that could replace it."""
    choices = " or ".join(["--policies DIR", *others])
    return Error(f"no policy is named: give {choices}; `rolegate init DIR` writes a starter folder")


def flags_of(function: Callable[..., object]) -> list[Parameter]:
    """Returns the function's parameters, with the fields of each dataclass in its place."""
    flags = []
    for parameter in signature(function).parameters.values():
        if _is_group(parameter):
            flags += flags_of(parameter.annotation)
        else:
            flags.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
    return flags


def with_flag_groups(command: Command, flags: Sequence[Parameter] = (), **fixed: object) -> Command:
    """Lets a command take a group of flags as one parameter, whose type is a dataclass.

    Typer sees each field as a flag, so no two fields of one command may share a name. Pass `flags`
    to reorder them or leave some out. `fixed` gives the values of those that are left out.
    """

    @wraps(command)
    def run(**given: object) -> None:
        _call(command, given | fixed)

    flags = flags or flags_of(command)
    run.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flags}
    return run


def _call(function: Callable[..., object], values: Mapping[str, object]) -> object:
    arguments = {
        name: _call(parameter.annotation, values) if _is_group(parameter) else values[name]
        for name, parameter in signature(function).parameters.items()
    }
    return function(**arguments)


def _is_group(parameter: Parameter) -> bool:
    return is_dataclass(parameter.annotation)


def typed(context: typer.Context, parameter: str) -> bool:
    """Returns whether a flag was given on the command line, and not by its variable."""
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "COMMANDLINE"


def refuse_typed(context: typer.Context, parameters: Iterable[str], needed: str) -> None:
    """Raises Error if one of these flags was typed. Call it when the flag `needed` is absent."""
    for name in parameters:
        if typed(context, name):
            raise Error(f"--{name.replace('_', '-')} needs {needed}")

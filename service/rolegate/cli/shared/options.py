"""Flags that several commands share. Every flag has a ROLEGATE_… variable of the same name."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from rolegate.model.errors import Error


def flag(usage: str, help: str, *, envvar: str = "", **settings: Any) -> Any:
    """Declares a flag, such as "--server-ca FILE", and its variable, ROLEGATE_SERVER_CA."""
    name, _, metavar = usage.partition(" ")
    envvar = envvar or "ROLEGATE_" + name.removeprefix("--").upper().replace("-", "_")
    return typer.Option(name, help=help, metavar=metavar or None, envvar=envvar, **settings)


def refuse_empty(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Raises Error if an argument or a ROLEGATE_ variable is empty.

    `--tls-client-ca "$CA"` with CA unset must fail, and not turn client certificates off.
    """
    own = list(takewhile("--".__ne__, arguments))
    empty = [
        name for name, value in environment.items() if name.startswith("ROLEGATE_") and not value
    ]
    for before, argument in pairwise(["", *own]):
        if not argument:
            empty.append(before if before.startswith("--") else "an argument")
        elif argument.startswith("--") and argument.partition("=")[1:] == ("=", ""):
            empty.append(argument[:-1])
    if empty:
        raise Error(f"{empty[0]} is empty; give it a value, or leave it out")


def typed(context: typer.Context, parameter: str) -> bool:
    """Returns whether a flag was given on the command line, and not by its variable."""
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "COMMANDLINE"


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
State = Annotated[
    Path,
    flag("--state DIR", "The folder that holds the default SQLite database and the admin token."),
]

# How to reach a running service.
Server = Annotated[
    str, flag("--server ADDRESS", "The address of a running service: HOST:PORT or unix:PATH.")
]
ServerTls = Annotated[
    bool, flag("--server-tls", "Connect to the service with TLS, and trust the usual public CAs.")
]
ServerCa = Annotated[
    Path | None,
    flag("--server-ca FILE", "Connect to the service with TLS, and trust this CA (PEM)."),
]
ClientCert = Annotated[
    Path | None,
    flag("--client-cert FILE", "The client certificate to present to the service (PEM)."),
]
ClientKey = Annotated[
    Path | None, flag("--client-key FILE", "The private key of --client-cert (PEM).")
]
UnsafePlaintext = Annotated[
    bool, flag("--unsafe-plaintext", "Allow connections to another machine without TLS.")
]
As = Annotated[
    str, flag("--as USER", "Act as this user, with only the admin rights that they have.")
]

TargetFolder = Annotated[Path, typer.Argument(help="The folder to write.", metavar="DIR")]


Everything = Annotated[
    bool, flag("--all", "List every name and change. By default, long lists are cut short.")
]


def require_one_form(as_csv: bool, json: bool) -> None:
    if as_csv and json:
        raise Error("give --csv or --json, not both")


def no_policy(*others: str) -> Error:
    """Returns the error for a missing --policies. `others` are the flags that could replace it."""
    choices = " or ".join(["--policies DIR", *others])
    return Error(f"no policy is named: give {choices}; `rolegate init DIR` writes a starter folder")


def database_url(database: str | None, state: Path) -> str:
    from rolegate.store.sql.urls import default_url

    return database or default_url(state)

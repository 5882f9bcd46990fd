"""Gathers the commands. Each module imports what is slow or optional inside its commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from rolegate.cli import (
    addresses,
    apply,
    apps,
    check,
    credentials,
    decisions,
    demo,
    diff,
    disable,
    explain,
    export,
    groups,
    history,
    import_,
    init,
    keys,
    matrix,
    members,
    objects,
    proxy,
    replay,
    roles,
    scan,
    serve,
    status,
    test,
    tools,
    validate,
    who_can,
    whoami,
    workspaces,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from rolegate.store.shipped import loaded_casbin

        print(f"rolegate {version('rolegate')} ({loaded_casbin()})")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Print the version, and which Casbin is loaded.",
        ),
    ] = False,
) -> None:
    """Authorization for MCP servers: an agent never reaches further than its person."""


for _command in (
    serve.serve,
    check.check,
    tools.tools,
    whoami.whoami,
    status.status,
    init.init,
    validate.validate,
    explain.explain,
    diff.diff,
    test.test,
    who_can.who_can,
    matrix.matrix,
    replay.replay,
    apply.apply,
    export.export,
    history.history,
    decisions.decisions,
    disable.disable,
    disable.enable,
):
    app.command()(_command)
for _command in (proxy.proxy, scan.scan):
    # Whatever follows the first word of COMMAND is the command's own, even without "--".
    app.command(context_settings={"allow_interspersed_args": False})(_command)
app.command()(demo.demo)
app.add_typer(import_.import_, name="import")
app.add_typer(workspaces.workspaces, name="workspaces")
app.add_typer(roles.roles, name="roles")
app.add_typer(members.members, name="members")
app.add_typer(groups.groups, name="groups")
app.add_typer(addresses.addresses, name="addresses")
app.add_typer(objects.objects, name="objects")
app.add_typer(keys.keys, name="keys")
app.add_typer(apps.apps, name="apps")
app.add_typer(credentials.credentials, name="credentials")

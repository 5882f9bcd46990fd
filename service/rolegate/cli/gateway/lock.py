"""`rolegate gateway lock`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rolegate.cli.shared import options
from rolegate.cli.shared.gateway_scan import ScanFlags
from rolegate.cli.shared.options import flag, with_flag_groups
from rolegate.cli.shared.output import agreed, say, warn
from rolegate.formats.catalog_file import CATALOG
from rolegate.model.errors import Error

Servers = Annotated[
    list[str] | None,
    flag(
        "--server NAME",
        "Only this server. The others keep their part of the lock. May be repeated.",
        envvar="ROLEGATE_LOCK_SERVER",  # ROLEGATE_SERVER is the address of a service
    ),
]
AddToCatalog = Annotated[
    bool,
    flag("--add-to-catalog", "Also draft the entries that the catalog lacks, as scan --into does."),
]


@with_flag_groups
def lock(
    file: options.GatewayFile,
    scanning: ScanFlags,
    server: Servers = None,
    add_to_catalog: AddToCatalog = False,
    yes: options.Yes = False,
) -> None:
    """Show how the servers' definitions have changed, and accept them.

    It compares each server's tools, prompts and instructions with the lock beside FILE, and asks
    before it writes. A running gateway takes up the new lock by itself. Characters that you would
    not see are shown as escapes, such as \\u200b.

    It exits 1 if a server could not be scanned, or if a difference was not accepted. Without a
    terminal and without --yes it accepts nothing, so it can run in CI.
    """
    options.require_gateway()
    from rolegate.cli.gateway.lock_report import add_entries, print_changes, print_uncatalogued
    from rolegate.gateway.lock_file import read_lock, write_lock
    from rolegate.gateway.scanning import read_scan_settings

    settings = read_scan_settings(file)
    policies = settings.policies or file.with_name("policy")  # which `apply` then loads
    if add_to_catalog and not (policies / CATALOG).exists():
        raise Error(f"--add-to-catalog needs {policies / CATALOG}; `rolegate export` can write it")
    path = file.with_name(settings.lock_file.name)
    before = read_lock(path) or {}

    # 1. Scan. A server that fails keeps its part, and one that needs no lock loses it.
    scan = scanning.scan(settings, server or ())
    wanted = {name for name, each in settings.servers.items() if not each.unsafe_unlocked}
    found = {name: each.definitions for name, each in scan.inventories.items() if name in wanted}
    changed = {
        name: each
        for name, each in found.items()
        if name not in before or each.differences(before[name])
    }
    removed = [name for name in before if name not in wanted and (not server or name in server)]

    # 2. Show the differences.
    print_changes(before, found, removed)
    for name, inventory in scan.inventories.items():
        if name not in wanted:
            say(f"{name}: not locked, since it has unsafe_unlocked")
        elif inventory.partial - {"resources"}:
            warn(f"{name} listed only a part of what it has, and the rest stays refused.")
    for name, why in scan.failures.items():
        kept = "keeps its part of the lock" if name in before else "is not locked"
        warn(f"{name} could not be scanned, and {kept}: {why}", "red")

    # 3. Ask, and write.
    if changed or removed:
        if not (yes or _agreed(path)):
            raise typer.Exit(1)
        # Someone may have locked another server while this command waited.
        latest = (read_lock(path) or {}) | changed
        write_lock(path, {name: each for name, each in latest.items() if name not in removed})
        say(f"Wrote {path}.")

    # 4. A tool also needs an entry in the catalog.
    if add_to_catalog:
        add_entries(policies, scan.inventories)
        if scan.inventories and not settings.policies:
            say(f"The gateway does not read {policies}, so load it with `rolegate apply`.")
    else:
        news = {name: scan.inventories[name] for name in changed}
        print_uncatalogued(file, settings.policies, news, before)
    raise typer.Exit(1 if scan.failures else 0)


def _agreed(path: Path) -> bool:
    if sys.stdin and sys.stdin.isatty():
        return agreed(f"Accept these definitions, and write {path}?")
    warn("Nothing was changed, since there is no terminal to ask on. --yes accepts without asking.")
    return False

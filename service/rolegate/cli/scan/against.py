"""`rolegate scan --against`: compares servers with a catalog, and with a gateway's lock."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

from rolegate.cli.scan.catalog_draft import catalog_text
from rolegate.cli.scan.catalog_drift import Difference, drift, print_drift
from rolegate.cli.scan.listing import entries
from rolegate.cli.shared import options, upstreams
from rolegate.cli.shared.gateway_scan import ScanFlags
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.gateway.lock_file import read_lock
from rolegate.gateway.scanning import read_scan_settings
from rolegate.mcp.proxy.lock import INSTRUCTIONS, ServerLock
from rolegate.mcp.proxy.upstream.inventory import read_inventory
from rolegate.model.errors import Error

_FILE, _LOCK = "gateway.toml", "gateway.lock"
_MEANINGS = {
    "new": "the lock lacks it, so the gateway hides it",
    "changed": "it differs from the lock, so the gateway hides it",
    "gone": "the lock has it, and the server does not",
}


def compare(
    path: Path, upstream: upstreams.UpstreamFlags, flags: ScanFlags, *, plaintext: bool, json: bool
) -> bool:
    """Prints the differences, and returns whether there are any."""
    name, found = upstream.name, []

    # 1. Read the catalog and the lock, so that a fault in either is found before a server starts.
    if file := _gateway_file(path):
        options.require_gateway()
    settings = read_scan_settings(file) if file else None
    policy = settings.policies if settings else path
    text = catalog_text(policy) if policy else ""
    catalog = read_catalog(text) if policy else None
    if settings:
        locks = read_lock(settings.lock_file) or {}
        exempt = {each for each, server in settings.servers.items() if server.unsafe_unlocked}
        locked = set([name] if name else settings.servers) - exempt
    else:  # the catalog may also serve a proxy, which has no lock
        locks = (read_lock(_lock_beside(path)) if name else None) or {}
        locked = set(locks)

    # 2. Scan the gateway's own servers, or else the one that the flags describe.
    if settings and upstream == upstreams.UpstreamFlags(name=name):
        scan = flags.scan(settings, [name] if name else [])
        inventories = scan.inventories
        found += [Difference("not_scanned", "server", *each) for each in scan.failures.items()]
    else:
        if settings and not name:
            raise Error("give the server's name in the gateway with --name")
        source = upstream.settings(plaintext=plaintext)
        reading = read_inventory(source, for_lock=name in locked)
        inventories = {name or "": upstreams.run(reading, name)}

    # 3. Compare.
    for server, inventory in inventories.items():
        if catalog is not None:
            found += drift(entries(inventory, server), catalog, text, server, inventory.partial)
        if server in locked:
            found += _lock_drift(server, inventory.definitions, locks.get(server))
    servers = "server" if len(inventories) == 1 else "servers"
    if locked.isdisjoint(inventories):
        matching = "The catalog matches" if policy else "No catalog or lock describes"
    else:
        matching = "The catalog and the lock match" if policy else "The lock matches"
    print_drift(found, json, f"{matching} the {servers}.")
    return bool(found)


def _gateway_file(path: Path) -> Path | None:
    """Returns the gateway's file, if the path is its folder, or the file under any name."""
    if path.is_dir():
        return path / _FILE if (path / _FILE).exists() and not (path / CATALOG).exists() else None
    if path.name == _FILE:
        return path
    try:  # a pipe can be read only once, so it is taken for a catalog
        return path if path.is_file() and "servers" in tomllib.loads(catalog_text(path)) else None
    except (ValueError, RecursionError):  # the catalog's reader will say what is wrong
        return None


def _lock_beside(policy: Path) -> Path:
    """Returns where a gateway would keep its lock, given its policy folder or its catalog."""
    folder = policy.resolve() if policy.is_dir() else policy.resolve().parent
    return folder / _LOCK if (folder / _LOCK).exists() else folder.parent / _LOCK


def _lock_drift(server: str, found: ServerLock, lock: ServerLock | None) -> Iterator[Difference]:
    if lock is None:
        why = "the lock does not cover it; run `rolegate gateway lock`"
        yield Difference("unlocked", "server", server, why)
        return
    for key, change in found.differences(lock).items():
        section, name = key
        what = (section, server) if key == INSTRUCTIONS else (section[:-1], f"{server}/{name}")
        why = f"{_MEANINGS[change]}; `rolegate gateway lock` shows the change"
        yield Difference("lock_differs", *what, why)

"""Reads the lists of a gateway's servers, in the way that the running gateway reaches them."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from tempfile import TemporaryFile

from mcp import MCPError

from rolegate.gateway.settings import Settings
from rolegate.mcp.proxy.upstream.inventory import Inventory, read_inventory
from rolegate.mcp.proxy.upstream.settings import UpstreamError, one_line
from rolegate.model.errors import Error
from rolegate.model.names import quoted

_LAST_OUTPUT = 1000  # bytes of a failed command's standard error


@dataclass
class Scan:
    """Each server's inventory, or else why it has none."""

    inventories: dict[str, Inventory] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # may hold the server's own text


async def scan_servers(
    settings: Settings, names: Sequence[str], *, seconds: float, user: str, workspace: str
) -> Scan:
    """Scans the named servers at once, or all if none is named. Each has `seconds` to finish."""
    for name in names:
        if name not in settings.servers:
            known = ", ".join(settings.servers) or "none"
            raise Error(f"{settings.file.name} has no server {quoted(name)}; it has {known}")
    names = sorted(set(names or settings.servers))
    results = await asyncio.gather(*(_scan(settings, name, seconds) for name in names))
    scan = Scan()
    for name, result in zip(names, results, strict=True):
        if isinstance(result, Inventory):
            scan.inventories[name] = result
        else:
            scan.failures[name] = result
    return scan


async def _scan(settings: Settings, name: str, seconds: float) -> Inventory | str:
    source = settings.servers[name].source(settings.file.parent)
    # A command that could write to the terminal could conceal the differences shown there.
    with TemporaryFile() as stderr:
        try:
            async with asyncio.timeout(seconds):
                return await read_inventory(replace(source, stderr=stderr.fileno()))
        except TimeoutError:
            why = f"it did not finish in {seconds:g} seconds"
        except UpstreamError as error:
            why = f"it {error.what}" + (f": {one_line(error.why)}" if error.why else "")
        except MCPError as error:
            why = f"it answered with an error: {one_line(error)}"
        stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _LAST_OUTPUT))
        lines = dict.fromkeys(stderr.read(_LAST_OUTPUT).decode(errors="replace").splitlines())
        said = " | ".join(filter(None, map(str.strip, lines)))  # once, though each start said it
        return f"{why}; its last output was: {said}" if said else why

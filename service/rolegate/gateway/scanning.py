"""Reads the lists of a gateway's servers, in the way that the running gateway reaches them."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import httpx2
from mcp import MCPError

from rolegate.client import RolegateError
from rolegate.gateway.keys import Keys
from rolegate.gateway.settings import Settings
from rolegate.gateway.settings_file import read_settings
from rolegate.mcp._failures import Refused
from rolegate.mcp.proxy.settings import Person
from rolegate.mcp.proxy.upstream.inventory import Inventory, read_inventory
from rolegate.mcp.proxy.upstream.settings import UpstreamError, log_label, one_line
from rolegate.model.errors import Error
from rolegate.model.names import quoted

_LAST_OUTPUT = 1000  # characters of a failed command's standard error
_SEARCHED = 2**16  # bytes of it
_OWN_SECRETS = ("sign_in", "metrics_token", "secret_key", "database", "server_token")


class Scan(NamedTuple):
    """Each server's inventory, or else why it has none."""

    inventories: dict[str, Inventory]
    failures: dict[str, str]  # may hold the server's own text, without known secrets


def read_scan_settings(file: Path) -> Settings:
    """Reads the file without the gateway's own secrets, so that CI need not have them."""
    return read_settings(file, without=_OWN_SECRETS)


async def scan_servers(
    settings: Settings,
    names: Sequence[str],
    person: Person,
    seconds: float,
    on_waiting: Callable[[Sequence[str]], None],
) -> Scan:
    """Scans the named servers at once, or all if none is named. Each has `seconds` to finish.

    A server with `auth = "oauth"` is read with the account that `person` has connected.
    `on_waiting` is told which servers are yet to finish.
    """
    for name in names:
        if name not in settings.servers:
            known = ", ".join(settings.servers) or "none"
            raise Error(f"{settings.file.name} has no server {quoted(name)}; it has {known}")
    waiting = sorted(set(names or settings.servers))

    async def scan(name: str) -> tuple[str, Inventory | str]:
        result = await _scan(settings, name, person, seconds)
        waiting.remove(name)
        on_waiting(waiting)
        return name, result

    on_waiting(waiting)
    found = dict(await asyncio.gather(*map(scan, waiting)))
    return Scan(
        {name: each for name, each in found.items() if isinstance(each, Inventory)},
        {name: each for name, each in found.items() if isinstance(each, str)},
    )


async def _scan(settings: Settings, name: str, person: Person, seconds: float) -> Inventory | str:
    log_label.set(label := f"[{name}] ")
    source = replace(settings.servers[name].source(settings.file.parent), label=label)
    hide = settings.redacted
    # A command that could write to the terminal could conceal the differences shown there.
    with TemporaryFile() as stderr:
        try:
            async with _auth(settings, name, person) as auth, asyncio.timeout(seconds):
                return await read_inventory(replace(source, auth=auth, stderr=stderr.fileno()))
        except TimeoutError:
            why = f"it did not finish in {seconds:g} seconds"
        except Refused:
            why = f"{person.user} has no account connected for it in {person.workspace}"
            why += "; they connect one at the running gateway's /account/servers"
        except UpstreamError as error:
            why = f"it {error.what}" + (f": {one_line(hide(error.why))}" if error.why else "")
        except MCPError as error:
            why = f"it answered with an error: {one_line(hide(str(error)))}"
        except (Error, RolegateError) as error:
            why = str(error)
        # Secrets are taken out before the text is cut, since a part of one would not be found.
        stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _SEARCHED))
        output = hide(stderr.read(_SEARCHED).decode(errors="replace"))
        lines = dict.fromkeys(output[-_LAST_OUTPUT:].splitlines())
        said = " | ".join(filter(None, map(str.strip, lines)))  # once, though each start said it
        return f"{why}; its last output was: {said}" if said else why


@asynccontextmanager
async def _auth(settings: Settings, name: str, person: Person) -> AsyncIterator[httpx2.Auth | None]:
    server = settings.servers[name]
    if not server.auth:
        yield None
        return
    # These load the engine and the web pages, which are slow to import.
    from rolegate.gateway.accounts import Accounts
    from rolegate.gateway.connection import open_client, read_secret_key
    from rolegate.gateway.endpoints import public_url
    from rolegate.gateway.identity import Identities
    from rolegate.gateway.vault import Vault
    from rolegate.server.listeners import Listener

    if server.auth == "oauth" and not all(person[:2]):
        flags = "--as USER" if person.workspace else "--as USER --workspace WORKSPACE"
        raise Error(f"it needs the account of someone who has connected one; give {flags}")
    settings = read_settings(settings.file)  # with the gateway's own secrets
    if not settings.secret_key and not settings.key_file.exists():
        raise Error(f"it needs the gateway's {settings.key_file.name}; run the gateway first")
    keys = Keys(read_secret_key(settings))
    url = public_url(settings, Listener.parse(settings.listen))
    async with open_client(settings) as client:
        if server.auth == "identity":
            yield Identities(client, url, keys).auth(server.url).auth_for(None)
            return
        accounts = Accounts(
            client,
            settings,
            url,
            keys,
            Vault(client, keys, settings.url),
            signed_in=_nobody,
            session_id=_nobody,
            sign_in_url=url,
            on_change=lambda *owner: None,
        )
        async with aclosing(accounts):
            await accounts.auth(name).require(person)
            yield accounts.auth(name).auth_for(person)


async def _nobody(request: object) -> None:
    """No browser is signed in, since a scan serves no pages."""
